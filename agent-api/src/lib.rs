//! The types that Paddock exposes, such as events and status, and helpers that safely display text chosen by a sandbox.

mod activity;
mod burst;
pub mod by_name;
mod category;
mod container;
mod event;
mod grant;
mod host;
mod injection;
mod inspection;
mod journal;
mod json;
mod lifecycle;
mod pod;
mod protocol;
mod redact;
mod response;
mod rule;
mod sandbox;
mod status;
mod target;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod text;
mod tool_call;
mod units;
pub mod v1;
pub mod why;

pub use agent_common::hook::Operation;
use agent_common::violation::{Control, Section};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    activity::Details,
    burst::Change,
    category::{Category, Disposition},
    container::{ContainerRef, Declared},
    event::{Event, ProcessRef, Proxied},
    grant::{
        AccessRequest, GrantStatus, RequestState, Scope, ScopeKind, check_grant_duration,
        parse_grant_duration,
    },
    host::{Host, HostError, HostPort, Origin, check_host_name},
    injection::{BindMount, Injection, JAVA_OPTIONS},
    inspection::{Finding, FindingSeverity, Inspection},
    journal::{Head, Health, Synced},
    json::with_types,
    lifecycle::{GapStage, Lifecycle},
    pod::{ClusterStatus, Labels, PodRef},
    protocol::Protocol,
    redact::{redact, redact_text},
    response::{Response, Restraint},
    rule::Rule,
    sandbox::{NAME_LABEL, SandboxChoice, SandboxId, SandboxRef},
    status::{
        AlertStatus, ContainerMatchStatus, ControlState, ControlStatus, Counts, CredentialStatus,
        EngineState, EngineStatus, Gap, GapTotals, MatchStatus, NotCovered, OtlpStatus, PodContainerStatus,
        PodMatchStatus, PolicyStatus, SandboxStatus, Series, ShadowStatus, Status,
    },
    target::Target,
    text::{Printable, clip, from_bytes, from_nul_terminated, hex, json_line, padded},
    tool_call::ToolCall,
    units::{parse_duration, parse_size},
};

/// The value that a sandbox is given in place of a secret.
pub const PLACEHOLDER: &str = "paddock-placeholder";
/// The user name in the proxy's URL. The password is the sandbox's token.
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
    pub fn of(self, control: Control) -> Mode {
        match control.section() {
            Section::Files => self.files,
            Section::Network => self.network,
            Section::Process => self.process,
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
