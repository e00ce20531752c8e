//! A snapshot of what is enforced. `status` prints it, and the metrics are made from it.

use std::{collections::BTreeMap, fmt};

use agent_common::violation::{Action, Control, Kind, Reason, Severity, Tally};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ClusterStatus, ContainerRef, Gravity, Health, Modes, Response, Restraint, SandboxRef, by_name};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: String,
    /// Every control has passed the self-test, and no failed write to the kernel's maps is outstanding.
    pub ready: bool,
    /// Why not.
    pub not_ready: Option<String>,
    /// Each part that enforcement can do without, with what is wrong with it. The daemon keeps trying.
    #[serde(default)]
    pub faults: BTreeMap<String, Option<String>>,
    pub proven_at: Timestamp,
    /// `kprobe` or `tracepoint`.
    pub fork_counter: String,
    pub controls: Vec<ControlStatus>,
    /// Hooks that were removed, and that this daemon put back.
    pub hooks_repaired: u64,
    /// By BPF map, the entries that it had no room or no memory for.
    #[serde(default)]
    pub failed_inserts: BTreeMap<String, u64>,
    pub policies: Vec<PolicyStatus>,
    /// What is wrong with the policy files or resources, while the last good policies stay in force.
    pub policy_rejected: Option<String>,
    pub sandboxes: Vec<SandboxStatus>,
    /// Violations that were counted but not itemised, by the stage that dropped them.
    pub events_lost: BTreeMap<String, u64>,
    /// Allowed acts that the kernel had no room to record.
    pub activity_lost: u64,
    pub engines: Vec<EngineStatus>,
    /// What a policy matches and no control holds for.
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
    /// Alerts, or their ends, that the receiver never took, since the daemon started.
    pub abandoned: u64,
    /// What went wrong with the latest post.
    pub fault: Option<String>,
}

/// The counts are of events, since the daemon started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OtlpStatus {
    pub endpoint: String,
    pub sent: u64,
    /// Rejected, or gone from the journal before their turn.
    pub lost: u64,
    /// Those in the journal whose turn is yet to come.
    pub backlog: u64,
    /// What went wrong with the latest attempt.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineStatus {
    pub socket: String,
    pub state: EngineState,
    /// The engine's name, or what is wrong.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineState {
    Connecting,
    Connected,
    Missing,
    Failing,
}

impl EngineState {
    pub const ALL: [Self; 4] = [Self::Connecting, Self::Connected, Self::Missing, Self::Failing];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Connected => "connected",
            Self::Missing => "missing",
            Self::Failing => "failing",
        }
    }
}

impl fmt::Display for EngineStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.socket, self.state.name())?;
        match self.state {
            EngineState::Connected | EngineState::Failing => write!(f, ": {}", self.detail),
            EngineState::Connecting | EngineState::Missing => Ok(()),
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
    pub unguarded_starts: u64,
    pub unguarded_seconds: f64,
}

/// What a control does for one sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holds {
    Enforcing,
    Auditing,
    /// The host sees none of the files that gVisor keeps to itself.
    EnforcingOnVolumes,
    AuditingOnVolumes,
    Unproven,
    /// gVisor's devices have no filter yet, so it can send nothing at all.
    Blocking,
    LeftToGvisor,
    NotCovered,
}

impl Holds {
    pub fn words(self) -> &'static str {
        match self {
            Self::Enforcing => "enforcing",
            Self::Auditing => "auditing",
            Self::EnforcingOnVolumes => "enforcing on volumes",
            Self::AuditingOnVolumes => "auditing on volumes",
            Self::Unproven => "unproven",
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
    /// Since the daemon started.
    pub responses: BTreeMap<Response, u64>,
    /// By their action, if the policy needs the proxy.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub proxy_requests: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub gaps: GapTotals,
    #[serde(flatten)]
    pub counts: Counts,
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
    /// Those that this daemon has made events of.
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
    /// No process ran in it before it was confined.
    pub gated: bool,
    /// The age of its oldest process when it was confined; 0 if it is gated.
    pub unguarded_seconds: f64,
    pub controls: BTreeMap<String, Holds>,
    /// `gVisor` or `virtual machine`, if the host's kernel does not run its workload.
    pub kernel: Option<String>,
    pub caveat: Option<String>,
    /// The checks of `inspect` that found something; null until it has been inspected.
    pub findings: Option<BTreeMap<String, Gravity>>,
    pub restraints: Vec<Restraint>,
    /// A pod's containers, the latest of each name.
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
    /// The series that have counted something, and those that `is_possible` says could.
    pub fn new(tally: &Tally, is_possible: impl Fn(Kind, Action) -> bool) -> Self {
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
