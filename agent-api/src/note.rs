//! The events that are no act of a sandbox's: its start and end, its policy, responses and gaps.

use agent_common::violation::{Reason, Severity, Tally};
use jiff::Timestamp;

use super::{Counts, Details, Event, Response, SandboxRef};

pub enum Note<'a> {
    Start,
    End,
    Policy(Details),
    Response(Response, Details),
    Gap { stage: &'a str, count: u64, from: Timestamp },
}

impl Note<'_> {
    pub fn event(self, sandbox: SandboxRef, node: &str, time: Timestamp) -> Event {
        let name = sandbox.name.as_str();
        let (control, operation, target, count, details) = match self {
            Self::Start => ("sandbox", "start", name, 1, None),
            Self::End => ("sandbox", "end", name, 1, None),
            Self::Policy(details) => ("sandbox", "policy", sandbox.policy.as_str(), 1, Some(details)),
            Self::Response(response, details) => ("response", response.name(), name, 1, Some(details)),
            Self::Gap { stage, count, from } => ("journal", "gap", stage, count, Some(Details::Gap { from })),
        };
        let severity = if control == "sandbox" { Severity::Noise } else { Severity::Warning };
        Event {
            version: Event::VERSION,
            seq: 0,
            time,
            node: node.to_owned(),
            control: control.to_owned(),
            operation: operation.to_owned(),
            action: Event::NOTED.to_owned(),
            reason: Reason::Other.name().to_owned(),
            severity: severity.name().to_owned(),
            target: target.to_owned(),
            sandbox,
            host: None,
            proxy: None,
            rule: String::new(),
            remedy: None,
            count,
            process: None,
            details,
        }
    }
}

impl Event {
    /// For a gap: a flood of one kind must not hide that there was another.
    pub fn with_kinds(self, lost: &Tally) -> Self {
        let kinds = Counts::new(lost, |_, _| false).violations.into_iter();
        let kinds =
            kinds.map(|kind| format!("{} {} {} ({})", kind.count, kind.action, kind.control, kind.reason));
        Self { rule: Vec::from_iter(kinds).join(", "), ..self }
    }
}
