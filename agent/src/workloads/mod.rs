//! The store of workloads: the containers, pods and runs that the sources have reported.
//!
//! Its maps are persistent data structures, so a copy is cheap and no reader blocks a writer.

mod container;
mod grants;
mod placement;
mod pod;
mod records;

use std::{sync::Arc, time::Instant};

use agent_api::{ContainerRef, EngineState, EngineStatus, PodRef};
use agent_dataplane::Inheritance;
use agent_kubernetes::PodUpdate;
use agent_policy::{Compiled, Policy};

pub use self::{
    container::{Container, DOCKER, PODMAN, container_id, is_container_id, is_virtual_machine},
    grants::{Grant, SandboxGrants},
    placement::{Placement, is_paddocks, place},
    pod::{Pod, container_in_pod, pod_cgroup_names, pod_uid, slice_path},
    records::{Records, stored_pods},
};

pub type Map<V> = rpds::RedBlackTreeMapSync<String, V>;

/// A sandbox of `paddock run`, which brings its own policy.
#[derive(Clone)]
pub struct Run {
    pub policy: Arc<Compiled>,
    /// Its launcher is gone, so nobody will report its end. It stays confined for as long as it has processes.
    pub is_abandoned: bool,
}

#[derive(Clone, Default)]
pub struct Workloads {
    /// By id.
    pub containers: Map<Container>,
    /// By uid.
    pub pods: Map<Pod>,
    /// By cgroup path.
    pub runs: Map<Run>,
    /// By cgroup path. Only the reconciler's worker changes them.
    pub grants: Map<SandboxGrants>,
    /// The latest policy of each name that a run has used, so that its counters outlast it.
    pub past_runs: Map<Arc<Compiled>>,
    /// When each container or pod was found to be gone. It is kept a while for its last events.
    pub removed: Map<Instant>,
    pub engines: Arc<Vec<EngineStatus>>,
    /// The last matched container that started without the runtime wrapper or the OCI hook.
    pub last_not_held: Option<ContainerRef>,
    pub inherited: Arc<Inheritance>,
    /// Policies that have arrived from the cluster and may not be in force yet, each with its number in the order of arrival.
    pub arriving: Vec<(u64, Arc<Policy>)>,
    last_sequence: u64,
}

/// The id of the container, or the uid of the pod, whose own cgroup this is.
pub fn workload_id(cgroup: &str) -> Option<String> {
    container_id(cgroup).map(str::to_owned).or_else(|| pod_uid(cgroup))
}

impl Workloads {
    /// The ids of the containers and the uids of the pods.
    pub fn ids(&self) -> impl Iterator<Item = &String> {
        self.containers.keys().chain(self.pods.keys())
    }

    pub fn pod_at(&self, cgroup: &str) -> Option<&Pod> {
        self.pods.get(&pod_uid(cgroup)?)
    }

    pub fn container_at(&self, cgroup: &str) -> Option<&Container> {
        self.containers.get(container_id(cgroup)?)
    }

    /// Describes a container. The result has only the id if no engine has reported it.
    pub fn container_ref(&self, id: &str) -> ContainerRef {
        self.containers.get(id).map_or_else(|| ContainerRef::unknown(id), |container| container.now.clone())
    }

    /// Whether an engine may still report a container that is unknown so far.
    pub fn expects_containers(&self) -> bool {
        self.engines
            .iter()
            .any(|engine| matches!(engine.state, EngineState::Connecting | EngineState::Connected))
    }

    /// Stores a container, and makes it the last to be evicted when there are too many.
    pub fn put_container(&mut self, container: Container) {
        self.last_sequence += 1;
        self.containers
            .insert_mut(container.now.id.clone(), Container { sequence: self.last_sequence, ..container });
    }

    pub fn merge_pod(&mut self, update: &PodUpdate) {
        let mut pod = self.pods.get(&update.pod.uid).cloned().unwrap_or_default();
        pod.update(update);
        self.pods.insert_mut(update.pod.uid.clone(), pod);
    }

    /// Marks a workload as removed, or as present. A repeated removal keeps the time of the first.
    pub fn set_removed(&mut self, id: &str, is_removed: bool) {
        if !is_removed {
            self.removed.remove_mut(id);
        } else if !self.removed.contains_key(id) {
            self.removed.insert_mut(id.to_owned(), Instant::now());
        }
    }

    /// A policy that matches the pod, and that the kernel may not have yet.
    pub fn arriving_for(&self, uid: &str) -> Option<&Policy> {
        let PodRef { namespace, labels, .. } = &self.pods.get(uid)?.now;
        let matches =
            |policy: &&Policy| policy.pods.iter().any(|wanted| wanted.value.matches(namespace, labels));
        self.arriving.iter().map(|(_, policy)| &**policy).find(matches)
    }

    /// Takes over what the previous daemon left in the kernel. A workload whose record is lost keeps the policy that
    /// the kernel has for its cgroup name.
    pub fn inherit(&mut self, mut inheritance: Inheritance) {
        let names = std::mem::take(&mut inheritance.names);
        self.inherited = Arc::new(inheritance);
        for (name, policy) in names {
            if let Some(orphan) = Pod::orphan(&name, policy.clone()) {
                let pod = self.pods.get(&orphan.now.uid).cloned().unwrap_or(orphan);
                self.pods.insert_mut(
                    pod.now.uid.clone(),
                    Pod { confined_since: Some(jiff::Timestamp::MIN), ..pod },
                );
            } else if let Some(orphan) = Container::orphan(&name, policy)
                && !self.containers.contains_key(&orphan.now.id)
            {
                self.put_container(orphan);
            }
        }
    }
}
