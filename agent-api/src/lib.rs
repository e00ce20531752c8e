//! What Paddock tells the world: events and status, and how to show a sandbox's text safely.

mod activity;
mod burst;
mod container;
mod event;
mod inspection;
mod journal;
mod note;
mod pod;
mod redact;
mod response;
mod status;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod text;
mod units;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    activity::Details,
    burst::Change,
    container::{ContainerRef, Declared},
    event::{Event, ProcessRef, Proxied, SandboxRef},
    inspection::{Finding, Gravity, Inspection},
    journal::{Head, Health, Synced},
    note::Note,
    pod::{ClusterStatus, Labels, PodRef},
    redact::{redact, redact_text},
    response::{Response, Restraint},
    status::{
        AlertStatus, ContainerMatchStatus, ControlStatus, Counts, EngineState, EngineStatus, Gap, GapTotals,
        Holds, MatchStatus, NotCovered, OtlpStatus, PodContainerStatus, PodMatchStatus, PolicyStatus,
        SandboxStatus, Series, ShadowStatus, Status,
    },
    text::{Printable, from_bytes, hex, json_line, padded, until_zero},
    units::{parse_age, parse_size},
};

/// What a sandbox holds in place of a secret.
pub const PLACEHOLDER: &str = "paddock-placeholder";
/// The user in the proxy's URL, whose password is the sandbox's token.
pub const PROXY_USER: &str = "paddock";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modes {
    pub files: Mode,
    pub network: Mode,
    pub process: Mode,
}

impl Modes {
    pub fn of(self, control: agent_common::violation::Control) -> Mode {
        use agent_common::violation::Control;
        match control {
            Control::File => self.files,
            Control::Network | Control::Socket => self.network,
            _ => self.process,
        }
    }

    pub fn summary(self) -> &'static str {
        match [self.files, self.network, self.process] {
            [Mode::Enforce, Mode::Enforce, Mode::Enforce] => "enforce",
            [Mode::Audit, Mode::Audit, Mode::Audit] => "audit",
            _ => "mixed",
        }
    }
}
