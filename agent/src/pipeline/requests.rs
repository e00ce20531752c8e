//! Puts one of the proxy's requests into words.

use agent_api::{Event, Proxied};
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
        control: control.name().to_owned(),
        operation: report.operation.to_owned(),
        action: violation.map_or(Event::ALLOWED, |(_, action)| action.name()).to_owned(),
        reason: reason.name().to_owned(),
        severity: severity.name().to_owned(),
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
        process: None,
        details: None,
    }
}
