//! An event: one violation or proxied request, or several identical ones with a count.

use std::{fmt, sync::Arc};

use agent_common::{
    record::Process,
    violation::{Reason, Severity},
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Category, Details, Disposition, GapStage, Operation, Printable, Rule, SandboxRef, Series, Target,
    ToolCall, by_name, from_nul_terminated, json,
};

/// An event. It serializes as the JSON that users see, with its target and its rule as text. See [`json`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Event {
    pub version: u32,
    pub seq: u64,
    pub time: Timestamp,
    pub node: String,
    pub sandbox: SandboxRef,
    #[serde(with = "by_name")]
    pub control: Category,
    #[serde(with = "by_name")]
    pub operation: Operation,
    #[serde(with = "by_name")]
    pub action: Disposition,
    #[serde(with = "by_name")]
    pub reason: Reason,
    #[serde(with = "by_name")]
    pub severity: Severity,
    #[serde(with = "json::as_text")]
    pub target: Target,
    /// The DNS name that was requested, or that most recently resolved to the address for this sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Set only for traffic that went to the proxy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxied>,
    #[serde(with = "json::as_text")]
    pub rule: Rule,
    /// The change to the policy that would allow it, if there is one.
    pub remedy: Option<String>,
    pub count: u64,
    pub process: Option<ProcessRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call: Option<Arc<ToolCall>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proxied {
    /// The HTTP status that the client received.
    pub status: Option<u16>,
    /// The files whose secrets were added.
    pub credentials: Vec<String>,
    /// Why the request failed, if no rule refused it.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessRef {
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub comm: String,
    /// The start time, in nanoseconds since boot. Together with the pid it identifies a process even when pids are reused.
    pub started: u64,
    pub parent_started: u64,
}

impl From<&Process> for ProcessRef {
    fn from(process: &Process) -> Self {
        Self {
            pid: process.pid,
            ppid: process.parent_pid,
            uid: process.uid,
            comm: from_nul_terminated(&process.comm),
            started: process.started,
            parent_started: process.parent_started,
        }
    }
}

impl Event {
    pub const VERSION: u32 = 1;

    pub fn is_violation(&self) -> bool {
        self.action.violation().is_some()
    }

    /// The counter that a violation increments, and by how much. `None` for other events.
    pub fn series(&self) -> Option<Series> {
        let Self { control: Category::Control(control), action, reason, severity, count, .. } = *self else {
            return None;
        };
        Some(Series { control, action: action.violation()?, reason, severity, count })
    }

    /// Whether it is neither a violation nor a proxied request. Such events are shown only on request.
    pub fn is_activity(&self) -> bool {
        !self.is_violation() && self.proxy.is_none()
    }

    pub fn is_gap(&self) -> bool {
        matches!(self.details, Some(Details::Gap { .. }))
    }

    /// Whether it is a gap in which no violation and no proxied request was lost.
    pub fn is_gap_in_activity(&self) -> bool {
        matches!(
            self.target,
            Target::Gap(GapStage::Activity | GapStage::PrunedActivity | GapStage::PrunedLifecycle)
        )
    }

    /// When the event began. Only a gap and a burst begin before their `time`.
    pub fn began(&self) -> Timestamp {
        match &self.details {
            Some(Details::Gap { from }) => *from,
            Some(Details::Burst { earlier }) => {
                earlier.first().map_or(self.time, |first| self.time_of(first))
            }
            _ => self.time,
        }
    }
}

/// One line: what happened, which process did it, which rule decided, and what would allow it.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome =
            if self.action == Disposition::Audited { "audited (not stopped)" } else { self.action.name() };
        let target = self.target.text();
        write!(f, "{outcome} {} {}", self.operation, Printable(&target))?;
        if let Some(host) = self.host.as_ref().filter(|&host| !target.contains(host)) {
            write!(f, " ({})", Printable(host))?;
        }
        if let Some(process) = &self.process {
            write!(f, " by {} (pid {})", Printable(&process.comm), process.pid)?;
        }
        if let Some(call) = &self.tool_call {
            write!(f, " in claimed tool call {}", Printable(&call.id))?;
        }
        if self.count > 1 {
            write!(f, ", {} times", self.count)?;
        }
        if let Some(failure) = self.proxy.as_ref().and_then(|proxied| proxied.failure.as_ref()) {
            write!(f, "; failed: {}", Printable(failure))?;
        }
        if !self.rule.is_none() {
            write!(f, "; rule: {}", Printable(&self.rule.to_string()))?;
        }
        match &self.remedy {
            Some(remedy) => write!(f, "; to allow it, {}", Printable(remedy)),
            None if self.is_violation() => f.write_str("; no policy line allows it"),
            None => Ok(()),
        }
    }
}
