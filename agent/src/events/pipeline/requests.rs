//! Builds the event for a request to the proxy.

use agent_api::{Disposition, Event, Proxied};
use agent_common::violation::{Control, Reason, Severity};
use agent_proxy::{Outcome, Report};
use jiff::Timestamp;

pub fn event(report: Report, node: &str) -> Event {
    let violation = report.outcome.violation();
    let (control, reason, severity) =
        violation.map_or((Control::Network, Reason::Other, Severity::Noise), |(kind, _)| kind.labels());
    let (rule, remedy) = match report.outcome {
        Outcome::Allowed { rule } => (rule, None),
        Outcome::Denied(refusal) | Outcome::Audited(refusal) => (refusal.rule, refusal.remedy),
    };
    Event {
        version: Event::VERSION,
        seq: 0,
        time: Timestamp::now(),
        node: node.to_owned(),
        sandbox: report.sandbox,
        control: control.into(),
        operation: report.operation,
        action: violation.map_or(Disposition::Allowed, |(_, action)| action.into()),
        reason,
        severity,
        target: report.target,
        host: report.host,
        proxy: Some(Proxied {
            status: report.status,
            credentials: report.credentials,
            failure: report.failure,
        }),
        rule,
        remedy,
        count: 1,
        process: report.process.as_deref().cloned(),
        tool_call: None,
        details: None,
    }
}
