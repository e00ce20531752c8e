//! Identifies the sandbox that an event or a status entry is about.

use std::{borrow::Cow, collections::BTreeMap, fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{ContainerRef, PodRef};

/// The label that holds the name from `run --name`.
pub const NAME_LABEL: &str = "paddock.internal/name";

/// The id of a sandbox's cgroup, which is not used again before a reboot. As text and in JSON it is a decimal string,
/// and empty for [`Self::NONE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SandboxId(u64);

impl SandboxId {
    /// No cgroup has the id 0.
    pub const NONE: Self = Self(0);

    pub fn cgroup(self) -> Option<u64> {
        (self != Self::NONE).then_some(self.0)
    }
}

impl From<u64> for SandboxId {
    fn from(cgroup: u64) -> Self {
        Self(cgroup)
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cgroup().map_or(Ok(()), |id| id.fmt(f))
    }
}

impl FromStr for SandboxId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() { Ok(Self::NONE) } else { text.parse().map(Self) }
    }
}

impl Serialize for SandboxId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A version 1 journal could hold any text here. Text that is not a number becomes `NONE`, so that the journal stays readable.
impl<'de> Deserialize<'de> for SandboxId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.parse().unwrap_or(Self::NONE))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxRef {
    pub id: SandboxId,
    /// Its cgroup's path.
    pub name: String,
    pub policy: String,
    /// For a pod, this is the container whose process caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<PodRef>>,
    /// The labels given with `run --label`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl SandboxRef {
    /// A reference to a container that has, or had, no sandbox.
    pub fn without_cgroup(policy: &str, container: ContainerRef) -> Self {
        Self { policy: policy.to_owned(), container: Some(container), ..Self::default() }
    }

    /// A reference to a pod that has, or had, no sandbox.
    pub fn of_pod(policy: &str, pod: &PodRef) -> Self {
        Self { policy: policy.to_owned(), pod: Some(Box::new(pod.clone())), ..Self::default() }
    }

    /// Whether it refers to no particular sandbox, as in a gap that may concern any of them.
    pub fn is_unspecified(&self) -> bool {
        self.id == SandboxId::NONE && self.container.is_none() && self.pod.is_none()
    }

    /// The container's name, if the sandbox is that container. `None` in a pod, where container names are not unique
    /// across pods.
    pub fn container_name(&self) -> Option<&str> {
        let container = self.container.as_ref().filter(|_| self.pod.is_none());
        container.map(|container| container.name.as_str()).filter(|name| !name.is_empty())
    }

    pub fn run_name(&self) -> Option<&str> {
        self.labels.get(NAME_LABEL).map(String::as_str)
    }

    /// Whether it has all these labels, from `run`, its container or its pod.
    pub fn has_labels(&self, labels: &[(String, String)]) -> bool {
        labels.iter().all(|(key, value)| {
            let of_container = self.container.as_ref().and_then(|container| container.labels.get(key));
            let of_pod = self.pod.as_ref().and_then(|pod| pod.labels.get(key));
            [self.labels.get(key), of_container, of_pod].contains(&Some(value))
        })
    }

    /// The name to display: that of the pod, the container, the run or the cgroup.
    pub fn title(&self) -> Cow<'_, str> {
        match &self.pod {
            Some(pod) => pod.to_string().into(),
            None => self.container_name().or(self.run_name()).unwrap_or(&self.name).into(),
        }
    }

    /// Whether `wanted` identifies this sandbox. It may be the id, the cgroup's path or its last components, the
    /// run's name, the container's name or id (which may be shortened as engines do), or the pod's uid or name, with or without the
    /// namespace.
    pub fn is_identified_by(&self, wanted: &str) -> bool {
        const SHORT_ID_DIGITS: usize = 12;
        let has_id =
            |container: &ContainerRef| wanted.len() >= SHORT_ID_DIGITS && container.id.starts_with(wanted);
        self.id.to_string() == wanted
            || self.name == wanted
            || self.name.strip_suffix(wanted).is_some_and(|rest| rest.ends_with('/'))
            || self.container_name() == Some(wanted)
            || self.run_name() == Some(wanted)
            || self.container.as_ref().is_some_and(has_id)
            || self.pod.as_ref().is_some_and(|pod| {
                [&pod.uid, &pod.name, &pod.to_string()].map(String::as_str).contains(&wanted)
            })
    }
}

/// The sandboxes that a command was given, by a name and by labels. Each part that is set must match.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SandboxChoice {
    pub name: Option<String>,
    pub labels: Vec<(String, String)>,
}

impl SandboxChoice {
    pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
        text.split_once('=')
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .ok_or("expected KEY=VALUE")
    }

    pub fn includes(&self, sandbox: &SandboxRef) -> bool {
        self.name.as_ref().is_none_or(|name| sandbox.is_identified_by(name))
            && sandbox.has_labels(&self.labels)
    }
}

/// It completes "no sandbox is ...".
impl fmt::Display for SandboxChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.iter().map(|name| format!("called {name:?}"));
        let labels =
            self.labels.iter().map(|(key, value)| format!("labelled {:?}", format!("{key}={value}")));
        f.write_str(&Vec::from_iter(name.chain(labels)).join(" and "))
    }
}
