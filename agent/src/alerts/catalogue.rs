//! The definition of every alert. A test checks that they agree with the Prometheus rules and the runbooks in
//! `dashboards/`.

use std::time::Duration;

use agent_common::violation::{Control, Reason, Severity};
use serde::{Deserialize, Serialize};

/// What makes an alert fire.
#[derive(Clone, Copy)]
pub enum Trigger {
    /// This many occurrences within `--alert-hold`.
    Count(u64),
    /// A state that has lasted this long.
    State(Duration),
}

pub struct Definition {
    pub name: &'static str,
    pub severity: &'static str,
    pub trigger: Trigger,
    pub summary: &'static str,
}

macro_rules! catalogue {
    ($($name:ident: $severity:literal, $trigger:expr, $summary:literal;)*) => {
        /// The alerts' names, in the order in which they are posted.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Name { $($name),* }

        impl Name {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn definition(self) -> Definition {
                match self {
                    $(Self::$name => Definition {
                        name: concat!("Paddock", stringify!($name)),
                        severity: $severity,
                        trigger: $trigger,
                        summary: $summary,
                    }),*
                }
            }
        }
    };
}

const ONCE: Trigger = Trigger::Count(1);

const fn minutes(count: u64) -> Trigger {
    Trigger::State(Duration::from_mins(count))
}

catalogue! {
    EnforcementLost: "critical", minutes(0), "A control failed its self-test";
    CannotEnforce: "critical", minutes(0), "The node cannot enforce, so it cannot confine any pod";
    AgentNotReady: "critical", minutes(1), "Some policies or sandboxes are missing from the BPF maps";
    AgentDown: "critical", minutes(2), "The agent is not responding";
    SandboxNotCovered: "critical", minutes(1), "A sandbox that a policy matches is not covered by any control";
    HookRepaired: "critical", ONCE, "A hook was not working until the agent reattached it";
    ChecksSkipped: "critical", ONCE, "The kernel skipped some checks, and allowed those operations";
    MetadataProbe: "critical", ONCE, "A sandbox tried to reach a cloud metadata address";
    SecretRead: "critical", ONCE, "A sandbox tried to open a secret file";
    EscapeAttempt: "critical", ONCE, "A sandbox tried to use ptrace, bpf, a mount or another means of escape";
    PrivateNetworkProbe: "warning", ONCE, "A sandbox tried to reach a private address";
    WriteBurst: "warning", Trigger::Count(50), "A sandbox attempted a burst of writes that its policy forbids";
    ForkStorm: "warning", ONCE, "A sandbox reached its limit of processes or forks";
    ForbiddenExec: "warning", ONCE, "A sandbox tried to run a program that its policy forbids";
    AccessRequested: "warning", minutes(0), "A sandbox has asked for a grant, and waits for an answer";
    ResponseTaken: "warning", ONCE, "A sandbox was frozen, isolated or killed";
    UnguardedStart: "warning", ONCE, "A sandbox ran before it was confined";
    PolicyRejected: "warning", minutes(0), "A policy was rejected, so the last good policies stay in force";
    EventsLost: "warning", ONCE, "Some events were lost";
    JournalFault: "warning", minutes(1), "The journal has a fault";
    AgentFault: "warning", minutes(2), "The agent cannot use a port, its state directory or a secret";
    OtlpFailing: "warning", minutes(10), "Events are not reaching the OTLP collector";
    EngineFailing: "warning", minutes(2), "A container engine is not responding, so its new containers are not matched";
    KubernetesFailing: "warning", minutes(5), "The agent has lost its connection to the API server or NRI, so new pods may start unconfined";
    SandboxesOverLimit: "warning", minutes(0), "The node has too many sandboxes, and the extra ones cannot fork";
    PolicyViolation: "info", ONCE, "A sandbox violated its policy";
}

impl Name {
    pub fn runbook(self) -> String {
        format!("dashboards/runbooks.md#{}", self.definition().name.to_lowercase())
    }

    /// The alerts towards which a violation counts.
    pub fn of_violation(control: Control, reason: Reason, severity: Severity) -> &'static [Self] {
        match (control, reason, severity) {
            (_, _, Severity::Noise) => &[],
            (_, Reason::Metadata, _) => &[Self::MetadataProbe],
            (_, Reason::Private, _) => &[Self::PrivateNetworkProbe],
            (_, Reason::Secret, _) => &[Self::SecretRead],
            (_, _, Severity::Critical) => &[Self::EscapeAttempt],
            (Control::Exec, ..) => &[Self::ForbiddenExec],
            (Control::Fork, ..) => &[Self::ForkStorm],
            (_, Reason::ReadOnly | Reason::OutsideRoots, _) => &[Self::PolicyViolation, Self::WriteBurst],
            _ => &[Self::PolicyViolation],
        }
    }
}
