//! Lifecycle events, which a sandbox does not perform itself: its start and end, policy changes, responses, grants
//! and gaps.

use agent_common::{
    named,
    violation::{EventCounts, Reason, Severity},
};
use jiff::Timestamp;

use super::{
    Category, Counts, Details, Disposition, Event, Operation, Response, Rule, SandboxRef, Scope, Target,
};

named! {
    /// Where the events of a gap were lost.
    GapStage {
        Violations => "violations",
        Activity => "activity",
        Upgrade => "upgrade",
        Queue => "queue",
        Disk => "disk",
        Daemon => "daemon",
        Damaged => "damaged",
        /// Reported by a reader of the journal in place of damaged records.
        Unreadable => "unreadable",
        PrunedActivity => "pruned_activity",
        PrunedRequests => "pruned_requests",
        PrunedViolations => "pruned_violations",
        PrunedLifecycle => "pruned_lifecycle",
        /// Reported only to the OTLP collector.
        Otlp => "otlp",
    }
}

pub enum Lifecycle {
    Start,
    End,
    Policy(Details),
    Response(Response, Details),
    Grant(Operation, Scope, Details),
    Gap { stage: GapStage, count: u64, from: Timestamp },
}

impl Lifecycle {
    pub fn event(self, sandbox: SandboxRef, node: &str, time: Timestamp) -> Event {
        let cgroup = || Target::Cgroup(sandbox.name.clone());
        let (control, operation, target, count, details) = match self {
            Self::Start => (Category::Sandbox, Operation::Start, cgroup(), 1, None),
            Self::End => (Category::Sandbox, Operation::End, cgroup(), 1, None),
            Self::Policy(details) => (
                Category::Sandbox,
                Operation::Policy,
                Target::Policy(sandbox.policy.clone()),
                1,
                Some(details),
            ),
            Self::Response(response, details) => {
                (Category::Response, response.operation(), cgroup(), 1, Some(details))
            }
            Self::Grant(operation, scope, details) => {
                (Category::Grant, operation, Target::Scope(scope), 1, Some(details))
            }
            Self::Gap { stage, count, from } => {
                (Category::Journal, Operation::Gap, Target::Gap(stage), count, Some(Details::Gap { from }))
            }
        };
        Event {
            version: Event::VERSION,
            seq: 0,
            time,
            node: node.to_owned(),
            sandbox,
            control,
            operation,
            action: Disposition::Noted,
            reason: Reason::Other,
            severity: if control == Category::Sandbox { Severity::Noise } else { Severity::Warning },
            target,
            host: None,
            proxy: None,
            rule: Rule::None,
            remedy: None,
            count,
            process: None,
            tool_call: None,
            details,
        }
    }
}

impl Event {
    /// Adds to a gap the kinds of violation that were dropped, so that a flood of one kind cannot hide another.
    pub fn with_dropped(self, dropped: &EventCounts) -> Self {
        Self { rule: Rule::Dropped(Counts::new(dropped, |_, _| false).violations), ..self }
    }
}
