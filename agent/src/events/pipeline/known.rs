//! What names a sandbox, and the containers in it.

use std::collections::BTreeMap;

use agent_api::ContainerRef;

use super::Context;
use crate::workloads;
use agent_dataplane::Cgroup;

/// Kept until a sandbox's end has come through, which may be after its cgroup and its policy are gone.
#[derive(Default)]
pub struct Known {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// The digest of the last policy that was noted for it.
    pub policy: String,
    /// In a pod, the container of each cgroup, by the low half of its id.
    pub containers: BTreeMap<u32, Option<String>>,
}

impl Known {
    /// A cgroup that is gone is soon asked for no more, and ids only grow.
    const CGROUPS: usize = 256;

    pub fn add_cgroup(&mut self, id: u32, path: &str) {
        if self.containers.len() == Self::CGROUPS {
            self.containers.pop_first();
        }
        self.containers.insert(id, workloads::container_in_pod(path).map(str::to_owned));
    }

    pub fn container(&mut self, sandbox: u64, cgroup: u32, context: &impl Context) -> Option<ContainerRef> {
        context.workloads(|workloads| workloads.pod_at(&self.name).map(drop))?;
        if !self.containers.contains_key(&cgroup) {
            let inside = context.cgroups_in(&Cgroup { id: sandbox, path: self.name.clone() });
            let found = inside.into_iter().find(|found| found.id as u32 == cgroup);
            self.add_cgroup(cgroup, &found.map(|found| found.path).unwrap_or_default());
        }
        self.containers.get(&cgroup)?.as_deref().map(ContainerRef::unknown)
    }
}
