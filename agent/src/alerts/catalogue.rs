//! Every alert. A test holds these to the Prometheus rules and the runbooks in `dashboards/`.

use std::time::Duration;

use agent_common::violation::{Control, Reason, Severity};
use serde::{Deserialize, Serialize};

/// What makes an alert fire.
#[derive(Clone, Copy)]
pub enum Trigger {
    /// This many acts within the hold.
    Acts(u64),
    /// A state that has lasted this long.
    State(Duration),
}

pub struct Facts {
    pub name: &'static str,
    pub severity: &'static str,
    pub trigger: Trigger,
    pub summary: &'static str,
}

macro_rules! catalogue {
    ($($name:ident: $severity:literal, $trigger:expr, $summary:literal;)*) => {
        /// In the order in which they are posted.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Name { $($name),* }

        impl Name {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn facts(self) -> Facts {
                match self {
                    $(Self::$name => Facts {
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

const ONCE: Trigger = Trigger::Acts(1);

const fn minutes(count: u64) -> Trigger {
    Trigger::State(Duration::from_mins(count))
}

catalogue! {
    EnforcementLost: "critical", minutes(0), "A control failed its proof";
    AgentNotReady: "critical", minutes(1), "The kernel does not hold every policy and sandbox";
    AgentDown: "critical", minutes(2), "The agent does not answer";
    SandboxNotCovered: "critical", minutes(1), "No control holds for a matched sandbox";
    HookRepaired: "critical", ONCE, "A hook was off until the agent put it back";
    MetadataProbe: "critical", ONCE, "A sandbox tried a cloud metadata address";
    SecretRead: "critical", ONCE, "A sandbox tried to open a secret file";
    EscapeAttempt: "critical", ONCE, "A sandbox tried ptrace, bpf, a mount or another way out";
    PrivateNetworkProbe: "warning", ONCE, "A sandbox tried a private address";
    WriteBurst: "warning", Trigger::Acts(50), "A burst of writes that the policy forbids";
    ForkStorm: "warning", ONCE, "A sandbox reached its limit of processes or forks";
    ResponseTaken: "warning", ONCE, "A sandbox was frozen, isolated or killed";
    UnguardedStart: "warning", ONCE, "A sandbox ran before it was confined";
    PolicyRejected: "warning", minutes(0), "The policy files are wrong, and the last good ones are in force";
    EventsLost: "warning", ONCE, "Some events were lost";
    JournalFault: "warning", minutes(1), "The journal has a fault";
    AgentFault: "warning", minutes(2), "The agent cannot use a port or its state directory";
    OtlpFailing: "warning", minutes(10), "Events do not reach the OTLP collector";
    EngineFailing: "warning", minutes(2), "A container engine does not answer, so its new containers are not matched";
    KubernetesFailing: "warning", minutes(5), "The agent does not follow the API server or NRI, so new pods may start unconfined";
    SandboxesOverLimit: "warning", minutes(0), "The node has too many sandboxes, and the extra ones cannot fork";
    PolicyViolation: "info", ONCE, "A sandbox broke its policy";
}

impl Name {
    pub fn runbook(self) -> String {
        format!("dashboards/runbooks.md#{}", self.facts().name.to_lowercase())
    }

    /// The alerts towards which a violation counts.
    pub fn of_violation(control: Control, reason: Reason, severity: Severity) -> &'static [Self] {
        match (control, reason, severity) {
            (_, _, Severity::Noise) => &[],
            (_, Reason::Metadata, _) => &[Self::MetadataProbe],
            (_, Reason::Private, _) => &[Self::PrivateNetworkProbe],
            (_, Reason::Secret, _) => &[Self::SecretRead],
            (_, _, Severity::Critical) => &[Self::EscapeAttempt],
            (Control::Fork, ..) => &[Self::ForkStorm],
            (_, Reason::ReadOnly | Reason::OutsideRoots, _) => &[Self::PolicyViolation, Self::WriteBurst],
            _ => &[Self::PolicyViolation],
        }
    }
}
