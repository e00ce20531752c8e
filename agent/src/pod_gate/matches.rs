//! Which pods the policies match, in a form that the gate can use without the daemon.

use std::path::Path;

use agent_api::{Labels, PodRef};
use agent_policy::{PodMatch, Policy, Selector};
use agent_sys::AtomicFile;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    sources::kubernetes::STORED_RESOURCES,
    state_dir::{StateDir, read_versioned},
    workloads::{self, Pod},
};

/// The runtime may keep an earlier version of the gate running, so only add to this file's fields.
pub const FILE: &str = "kubernetes/matches.json";

/// The `pod` and `cgroup` matches of some policies, each with its policy's name.
#[derive(Default, Serialize, Deserialize)]
pub struct Matches {
    /// Paddock's own namespace.
    pub namespace: String,
    pods: Vec<(String, PodMatch)>,
    cgroups: Vec<(String, Selector)>,
}

impl Matches {
    pub fn new<'a>(namespace: &str, policies: impl IntoIterator<Item = &'a Policy>) -> Self {
        let mut matches = Self { namespace: namespace.to_owned(), ..Self::default() };
        for Policy { name, pods, selectors, .. } in policies {
            matches.pods.extend(pods.iter().map(|wanted| (name.clone(), wanted.value.clone())));
            matches.cgroups.extend(selectors.iter().map(|wanted| (name.clone(), wanted.value.clone())));
        }
        matches
    }

    /// For policies that no daemon has checked. A `cgroup` match could cover the network plugin and Paddock itself.
    pub fn by_labels_only(namespace: &str, policies: &[Policy]) -> Self {
        Self { cgroups: Vec::new(), ..Self::new(namespace, policies) }
    }

    pub fn save(&self, state_dir: &StateDir) {
        state_dir.write(FILE, json!(self), AtomicFile::PRIVATE);
    }

    /// The matches that were last in force on this node. There are none if no daemon has run here.
    pub fn read(state_dir: &Path) -> Result<Self> {
        let file = state_dir.join(FILE);
        if file.try_exists()? { read_versioned(&file) } else { Ok(Self::default()) }
    }

    /// The name of a policy that matches the pod. `stored` is the daemon's record of it, whose labels count too,
    /// because a change of labels never releases a pod.
    pub fn policy_of<'a>(&'a self, pod: &PodRef, stored: Option<&'a Pod>, cgroup: &str) -> Option<&'a str> {
        if workloads::is_paddocks(&pod.namespace, &pod.labels, &self.namespace) {
            return None;
        }
        let by_labels = |labels: &Labels| {
            self.pods.iter().find(|(_, wanted)| wanted.matches(&pod.namespace, labels)).map(|it| &it.0)
        };
        let paths = [cgroup.to_owned(), workloads::slice_path(cgroup.rsplit('/').next().unwrap_or_default())];
        let by_path = self.cgroups.iter().find(|(_, wanted)| paths.iter().any(|path| wanted.covers(path)));
        let by_record =
            stored.and_then(|it| it.kept_under.as_ref().or_else(|| by_labels(it.placed_by.as_ref()?)));
        by_path.map(|it| &it.0).or(by_record).or_else(|| by_labels(&pod.labels)).map(String::as_str)
    }
}

/// Whether the node's last daemon marks the containers that it admits. One that does not would have every matched pod
/// held for as long as it runs. An earlier version rewrites the stored resources without this field, so a rollback shows too.
pub fn daemon_marks(state_dir: &Path) -> bool {
    #[derive(Deserialize)]
    struct Stored {
        #[serde(default)]
        marks_containers: bool,
    }
    read_versioned::<Stored>(&state_dir.join(STORED_RESOURCES)).map_or(true, |stored| stored.marks_containers)
}
