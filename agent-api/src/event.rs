//! One violation or proxied request, or a run of the same one.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use agent_common::violation::Action;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ContainerRef, Details, PodRef, Printable};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub version: u32,
    pub seq: u64,
    pub time: Timestamp,
    pub node: String,
    pub sandbox: SandboxRef,
    pub control: String,
    pub operation: String,
    pub action: String,
    pub reason: String,
    pub severity: String,
    pub target: String,
    /// The name that was asked for, or that last led the sandbox to the address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Only for what went to the proxy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxied>,
    pub rule: String,
    /// The change to the policy that would allow it, if there is one.
    pub remedy: Option<String>,
    pub count: u64,
    pub process: Option<ProcessRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxRef {
    /// Its cgroup's id, which is not used again before a reboot.
    pub id: String,
    /// Its cgroup's path.
    pub name: String,
    pub policy: String,
    /// In a pod, the one whose process acted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<PodRef>>,
    /// Those of `run --label`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proxied {
    /// What the client was answered.
    pub status: Option<u16>,
    /// The files whose secrets were added.
    pub credentials: Vec<String>,
    /// Why it came to nothing, though no rule refused it.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessRef {
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub comm: String,
    /// In nanoseconds since boot. With the pid it names one process, however often the pid is used.
    #[serde(default)]
    pub started: u64,
    #[serde(default)]
    pub parent_started: u64,
}

impl Event {
    pub const VERSION: u32 = 1;
    pub const ALLOWED: &str = "allowed";
    /// The action of what is no act of the sandbox's.
    pub const NOTED: &str = "noted";

    pub fn is_violation(&self) -> bool {
        self.action != Self::ALLOWED && self.action != Self::NOTED
    }

    /// Whether it is more than a violation or a proxied request, and so is shown only when asked for.
    pub fn is_activity(&self) -> bool {
        !self.is_violation() && self.proxy.is_none()
    }

    pub fn is_gap(&self) -> bool {
        matches!(self.details, Some(Details::Gap { .. }))
    }

    /// Whether it is a gap that hides no violation and no request, as its stage's name tells.
    pub fn is_gap_in_activity(&self) -> bool {
        self.is_gap() && (self.target.contains("activity") || self.target == "pruned_lifecycle")
    }

    /// Only a gap and a burst begin before their `time`.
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

impl SandboxRef {
    /// For a container that has no sandbox, or had none.
    pub fn without_cgroup(policy: &str, container: ContainerRef) -> Self {
        Self { policy: policy.to_owned(), container: Some(container), ..Self::default() }
    }

    /// The same for a pod.
    pub fn of_pod(policy: &str, pod: &PodRef) -> Self {
        Self { policy: policy.to_owned(), pod: Some(Box::new(pod.clone())), ..Self::default() }
    }

    /// As in a gap that may concern any sandbox.
    pub fn is_nobody(&self) -> bool {
        self.id.is_empty() && self.container.is_none() && self.pod.is_none()
    }

    /// Only if the sandbox is that container. Those of a pod have names that other pods use too.
    pub fn container_name(&self) -> Option<&str> {
        let container = self.container.as_ref().filter(|_| self.pod.is_none());
        container.map(|container| container.name.as_str()).filter(|name| !name.is_empty())
    }

    /// What a person would call it.
    pub fn title(&self) -> Cow<'_, str> {
        match &self.pod {
            Some(pod) => pod.to_string().into(),
            None => self.container_name().unwrap_or(&self.name).into(),
        }
    }

    /// By id, by name, by the end of its name, by its container's name or id, as engines shorten it,
    /// or by its pod's uid or name, with or without the namespace.
    pub fn is_called(&self, wanted: &str) -> bool {
        const SHORT_ID_DIGITS: usize = 12;
        let has_id =
            |container: &ContainerRef| wanted.len() >= SHORT_ID_DIGITS && container.id.starts_with(wanted);
        self.id == wanted
            || self.name == wanted
            || self.name.strip_suffix(wanted).is_some_and(|rest| rest.ends_with('/'))
            || self.container_name() == Some(wanted)
            || self.container.as_ref().is_some_and(has_id)
            || self.pod.as_ref().is_some_and(|pod| {
                [&pod.uid, &pod.name, &pod.to_string()].map(String::as_str).contains(&wanted)
            })
    }
}

/// What, who, which rule, and what would allow it.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome =
            if self.action == Action::Audited.name() { "audited (not stopped)" } else { &self.action };
        write!(f, "{outcome} {} {}", self.operation, Printable(&self.target))?;
        if let Some(host) = self.host.as_ref().filter(|&host| !self.target.contains(host)) {
            write!(f, " ({})", Printable(host))?;
        }
        if let Some(process) = &self.process {
            write!(f, " by {} (pid {})", Printable(&process.comm), process.pid)?;
        }
        if self.count > 1 {
            write!(f, ", {} times", self.count)?;
        }
        if let Some(failure) = self.proxy.as_ref().and_then(|proxied| proxied.failure.as_ref()) {
            write!(f, "; failed: {}", Printable(failure))?;
        }
        if !self.rule.is_empty() {
            write!(f, "; rule: {}", Printable(&self.rule))?;
        }
        match &self.remedy {
            Some(remedy) => write!(f, "; to allow it, {}", Printable(remedy)),
            None if self.is_violation() => f.write_str("; no policy line allows it"),
            None => Ok(()),
        }
    }
}
