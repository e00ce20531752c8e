//! A snapshot of what is enforced. `status` prints it, and the metrics are made from it.

use std::collections::BTreeMap;

use agent_common::violation::{Action, Kind, Tally};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Modes, SandboxRef};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: String,
    /// Every control is proven.
    pub ready: bool,
    pub proven_at: Timestamp,
    /// `kprobe` or `tracepoint`.
    pub fork_counter: String,
    pub controls: Vec<ControlStatus>,
    pub policies: Vec<PolicyStatus>,
    pub sandboxes: Vec<SandboxStatus>,
    /// Violations that were counted but not itemised, by the stage that dropped them.
    pub events_lost: BTreeMap<String, u64>,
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
    pub shadowed: Vec<ShadowStatus>,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MatchStatus {
    pub cgroup: String,
    pub sandboxes: usize,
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
    /// `enforcing`, `auditing` or `unproven`, by control.
    pub controls: BTreeMap<String, String>,
    pub processes: u64,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Counts {
    pub forks: u64,
    pub violations: Vec<Series>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    pub control: String,
    pub action: String,
    pub reason: String,
    pub severity: String,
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
                    violations.push(Series {
                        control: control.name().to_owned(),
                        action: action.name().to_owned(),
                        reason: reason.name().to_owned(),
                        severity: severity.name().to_owned(),
                        count,
                    });
                }
            }
        }
        Self { forks: tally.forks, violations }
    }

    pub fn total(&self) -> u64 {
        self.violations.iter().map(|series| series.count).sum()
    }
}
