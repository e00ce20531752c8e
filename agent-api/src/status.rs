//! A snapshot of what is enforced. `status` prints it, and the metrics are made from it.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use agent_common::violation::{Action, Control, EventCounts, Kind, Reason, Severity};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AccessRequest, ClusterStatus, ContainerRef, FindingSeverity, GrantStatus, Health, Modes, Response,
    Restraint, SandboxRef, by_name,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: String,
    /// Every control has passed the self-test, and no failed write to the kernel's maps is outstanding.
    pub ready: bool,
    /// Why the daemon is not ready.
    pub not_ready: Option<String>,
    /// Why the daemon could load no programs on this node, with the remedy. Only a daemon in a cluster runs on then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cannot_enforce: Option<String>,
    /// Each component that enforcement does not depend on, with its current error if it has one. The daemon keeps retrying.
    #[serde(default)]
    pub faults: BTreeMap<String, Option<String>>,
    /// When the self-test last ran.
    pub proven_at: Timestamp,
    /// How the LSM hooks are attached: `bpf_lsm` or `fmod_ret`.
    #[serde(default)]
    pub backend: String,
    /// How often the kernel skipped a hook's program, and so allowed an operation unchecked.
    #[serde(default)]
    pub skipped_runs: u64,
    /// `kprobe` or `tracepoint`.
    pub fork_counter: String,
    pub controls: Vec<ControlStatus>,
    /// The number of hooks that were removed and that this daemon attached again.
    pub hooks_repaired: u64,
    /// By BPF map, the inserts that failed because the map was full or memory was short.
    #[serde(default)]
    pub failed_inserts: BTreeMap<String, u64>,
    pub policies: Vec<PolicyStatus>,
    /// Why the policy files or resources were rejected. The last valid policies stay in force meanwhile.
    pub policy_rejected: Option<String>,
    pub sandboxes: Vec<SandboxStatus>,
    /// The grants that have not ended, the next to end first.
    #[serde(default)]
    pub grants: Vec<GrantStatus>,
    /// The requests that wait for an operator, the oldest first.
    #[serde(default)]
    pub requests: Vec<AccessRequest>,
    /// Violations that were counted but produced no event, by the stage that dropped them.
    pub events_lost: BTreeMap<String, u64>,
    /// Allowed operations that the kernel had no space to record.
    pub activity_lost: u64,
    pub engines: Vec<EngineStatus>,
    /// The ways in which a matched container can start here without waiting for the daemon, each with a remedy.
    #[serde(default)]
    pub start_warnings: Vec<String>,
    /// Workloads that a policy matches but that no control is enforced on.
    pub not_covered: Vec<NotCovered>,
    /// The latest sandboxes that ran before they were confined, or ended before they could be.
    pub gaps: Vec<Gap>,
    pub journal: Option<Health>,
    /// Only with `--otlp-endpoint`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub otlp: Option<OtlpStatus>,
    /// Only with `--alertmanager` or `--alert-webhook`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alerts: Option<AlertStatus>,
    /// Only with `--kubernetes-node`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<ClusterStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AlertStatus {
    pub endpoint: String,
    pub firing: u64,
    /// Alerts and resolutions that the receiver never accepted, since the daemon started.
    pub abandoned: u64,
    /// The error of the latest POST request, if it failed.
    pub fault: Option<String>,
}

/// The status of the OTLP exporter. The counters count events since the daemon started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OtlpStatus {
    pub endpoint: String,
    pub sent: u64,
    /// Events that the collector rejected, or that were pruned from the journal before they were sent.
    pub lost: u64,
    /// Events in the journal that have not been sent yet.
    pub backlog: u64,
    /// The error of the latest attempt, if it failed.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineStatus {
    pub socket: String,
    pub state: EngineState,
    /// The engine's name, or the error.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    Connecting,
    Connected,
    Missing,
    Failing,
    /// systemd listens on the socket, and would start the engine for a connection.
    Stopped,
}

impl EngineState {
    pub const ALL: [Self; 5] =
        [Self::Connecting, Self::Connected, Self::Missing, Self::Failing, Self::Stopped];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Connected => "connected",
            Self::Missing => "missing",
            Self::Failing => "failing",
            Self::Stopped => "stopped",
        }
    }
}

impl fmt::Display for EngineStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.socket, self.state.name())?;
        match self.state {
            EngineState::Connected | EngineState::Failing => write!(f, ": {}", self.detail),
            EngineState::Connecting | EngineState::Missing | EngineState::Stopped => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NotCovered {
    #[serde(flatten)]
    pub sandbox: SandboxRef,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gap {
    #[serde(flatten)]
    pub sandbox: SandboxRef,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GapTotals {
    /// The number of sandboxes that started unconfined.
    pub unguarded_starts: u64,
    /// The total time that they ran unconfined.
    pub unguarded_seconds: f64,
}

/// The state of one control for one sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlState {
    Enforcing,
    Auditing,
    /// Under gVisor, the host sees only the files on volumes.
    EnforcingOnVolumes,
    AuditingOnVolumes,
    /// The control has not passed the self-test.
    Unproven,
    /// gVisor's network devices have no tc filter yet, so the sandbox can send nothing.
    Blocking,
    LeftToGvisor,
    NotCovered,
}

impl ControlState {
    pub fn description(self) -> &'static str {
        match self {
            Self::Enforcing => "enforcing",
            Self::Auditing => "auditing",
            Self::EnforcingOnVolumes => "enforcing on volumes",
            Self::AuditingOnVolumes => "auditing on volumes",
            Self::Unproven => "self-test not passed",
            Self::Blocking => "blocking everything",
            Self::LeftToGvisor => "left to gVisor",
            Self::NotCovered => "NOT COVERED",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ControlStatus {
    pub control: String,
    pub up: bool,
    /// The hooks that have not passed the self-test.
    pub unproven_hooks: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyStatus {
    pub name: String,
    pub source: String,
    pub modes: Modes,
    pub matches: Vec<MatchStatus>,
    pub container_matches: Vec<ContainerMatchStatus>,
    pub pod_matches: Vec<PodMatchStatus>,
    pub shadowed: Vec<ShadowStatus>,
    /// The DNS servers whose answers the policy trusts, with `auto` expanded.
    #[serde(default)]
    pub resolvers: Vec<IpAddr>,
    /// Set while the policy has `resolvers: auto` and the host has no DNS server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolver_warning: Option<String>,
    /// The responses that were applied since the daemon started.
    pub responses: BTreeMap<Response, u64>,
    /// Proxied requests by action, if the policy needs the proxy.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub proxy_requests: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub credentials: Vec<CredentialStatus>,
    #[serde(flatten)]
    pub gaps: GapTotals,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CredentialStatus {
    pub host: String,
    /// The file, the command or the Kubernetes Secret that the secret comes from.
    pub source: String,
    /// Whether the daemon has a value to send. With a `fault`, that is the last good one.
    pub available: bool,
    /// Why the secret could not be read or refreshed.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MatchStatus {
    pub cgroup: String,
    pub sandboxes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerMatchStatus {
    pub container: String,
    pub sandboxes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodMatchStatus {
    pub pod: String,
    pub sandboxes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodContainerStatus {
    #[serde(flatten)]
    pub container: ContainerRef,
    /// The number of violations for which this daemon has produced events.
    pub violations: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShadowStatus {
    pub cgroup: String,
    pub by: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxStatus {
    #[serde(flatten)]
    pub sandbox: SandboxRef,
    pub modes: Modes,
    /// Whether it was confined at start, before any process ran in it.
    pub gated: bool,
    /// How long it ran unconfined: the age of its oldest process when it was confined, or 0 if it was confined at start.
    pub unguarded_seconds: f64,
    pub controls: BTreeMap<String, ControlState>,
    /// `gVisor` or `virtual machine`, if the host's kernel does not run its workload.
    pub kernel: Option<String>,
    pub caveat: Option<String>,
    /// The checks of `inspect` that found something; null until it has been inspected.
    pub findings: Option<BTreeMap<String, FindingSeverity>>,
    pub restraints: Vec<Restraint>,
    /// For a pod, the latest container of each name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<PodContainerStatus>,
    pub processes: u64,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Counts {
    pub forks: u64,
    pub violations: Vec<Series>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Series {
    #[serde(with = "by_name")]
    pub control: Control,
    #[serde(with = "by_name")]
    pub action: Action,
    #[serde(with = "by_name")]
    pub reason: Reason,
    #[serde(with = "by_name")]
    pub severity: Severity,
    pub count: u64,
}

impl Counts {
    /// Keeps the series that are not zero, and those that `is_possible` accepts.
    pub fn new(tally: &EventCounts, is_possible: impl Fn(Kind, Action) -> bool) -> Self {
        let mut violations = Vec::new();
        for &kind in Kind::ALL {
            for &action in Action::ALL {
                let count = tally.violations[kind as usize][action as usize];
                if count > 0 || is_possible(kind, action) {
                    let (control, reason, severity) = kind.labels();
                    violations.push(Series { control, action, reason, severity, count });
                }
            }
        }
        Self { forks: tally.forks, violations }
    }

    pub fn total(&self) -> u64 {
        self.violations.iter().map(|series| series.count).sum()
    }
}
