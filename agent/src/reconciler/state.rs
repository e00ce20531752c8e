//! The desired state, and the reconciler's health. A copy is cheap and immutable.

use std::{collections::BTreeMap, sync::Arc};

use agent_api::SandboxRef;
use agent_common::sandbox::{Enrolment, PolicyKey};
use agent_dataplane::{Cgroup, HostConfig, SelfTest, lineage};
use agent_policy::{Compiled, Selection};

use super::unconfined::UnconfinedStarts;
use crate::workloads::{self, Placement, Pod, SandboxGrants, Workloads};

/// The policies from the files and from the cluster, with their conflicts resolved.
#[derive(Default)]
pub struct PolicySet {
    pub all: Vec<Arc<Compiled>>,
    pub selection: Selection,
    /// By cgroup path.
    pub paths: BTreeMap<String, Enrolment>,
}

impl PolicySet {
    pub fn new(all: Vec<Arc<Compiled>>) -> Result<Self, agent_policy::Error> {
        let selection = Selection::new(&all)?;
        Ok(Self { paths: selection.enrolments(), selection, all })
    }
}

/// Where Paddock itself runs. No policy confines that.
#[derive(Clone, Default)]
pub struct Identity {
    pub cgroup: String,
    /// Empty outside Kubernetes.
    pub namespace: String,
}

#[derive(Clone)]
pub struct Health {
    pub self_test: SelfTest,
    pub hooks_repaired: u64,
    /// Why the kernel may not match the desired state. The worker keeps retrying.
    pub fault: Option<String>,
    /// Why the programs could not track another sandbox.
    pub no_capacity: Option<String>,
    /// The value of `Dataplane::missed_enrolments` before the last successful resync.
    pub missed_enrolments_repaired: u64,
}

#[derive(Clone)]
pub struct State {
    pub policies: Arc<PolicySet>,
    pub workloads: Workloads,
    pub host: Arc<HostConfig>,
    pub identity: Arc<Identity>,
    /// Recently replaced policies. The kernel may still have them, and unread records refer to their rules.
    pub replaced: Arc<Vec<Arc<Compiled>>>,
    /// Some sandboxes may still have a replaced policy.
    pub is_switching: bool,
    /// Grows whenever a sandbox may have come under another policy.
    pub revision: u64,
    pub health: Arc<Health>,
    pub unconfined: Arc<UnconfinedStarts>,
}

impl State {
    pub(super) fn new(workloads: Workloads, identity: Identity, self_test: SelfTest) -> Self {
        Self {
            policies: Arc::default(),
            workloads,
            host: Arc::default(),
            identity: Arc::new(identity),
            replaced: Arc::default(),
            is_switching: false,
            revision: 0,
            health: Arc::new(Health {
                self_test,
                hooks_repaired: 0,
                fault: None,
                no_capacity: None,
                missed_enrolments_repaired: 0,
            }),
            unconfined: Arc::default(),
        }
    }

    pub fn in_force(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.policies.all.iter().chain(self.workloads.runs.values().map(|run| &run.policy))
    }

    /// The policies that grants make of those in force.
    pub fn granted(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.workloads.grants.values().flat_map(SandboxGrants::policies)
    }

    /// The policy that the kernel knows by this key. Runs with equal rules share a key, and differ in their labels.
    pub fn policy(&self, sandbox: &str, key: PolicyKey) -> Option<&Arc<Compiled>> {
        let own = self.workloads.runs.get(sandbox).map(|run| &run.policy);
        let earlier = self.replaced.iter().rev().chain(self.workloads.past_runs.values());
        let granted = self.workloads.grants.get(sandbox).into_iter().flat_map(SandboxGrants::policies);
        let mut all = own.into_iter().chain(self.in_force()).chain(granted).chain(earlier);
        all.find(|policy| policy.keys().any(|own| own == key))
    }

    /// Whether the container or the pod holds Paddock itself.
    pub fn is_own(&self, id: &str) -> bool {
        lineage(&self.identity.cgroup).filter_map(workloads::workload_id).any(|own| own == id)
    }

    /// Which policy a pod is under. A static pod is never matched, because anyone who may create pods can forge its
    /// mirror pod in the API server.
    pub fn placement(&self, pod: &Pod) -> Option<Placement<'_>> {
        workloads::place(&self.policies.selection, pod, &self.identity.namespace)
            .filter(|_| !pod.is_static && !self.is_own(&pod.now.uid))
    }

    /// The policy that matches a container or a pod itself, regardless of any match on its cgroup's path.
    pub fn policy_for(&self, id: &str) -> Option<&Arc<Compiled>> {
        let Some(container) = self.workloads.containers.get(id) else {
            return Some(self.placement(self.workloads.pods.get(id)?)?.policy);
        };
        let policy = match &container.kept_under {
            Some(name) => self.policies.selection.fallback_for_container(name),
            None => self.policies.selection.matching_container(&container.aliases()).next(),
        };
        policy.filter(|_| !self.is_own(id))
    }

    /// Whether the only policy that matches a pod is one that is not in force yet.
    pub fn awaits_policy(&self, uid: &str) -> bool {
        self.workloads.arriving_for(uid).is_some() && self.policy_for(uid).is_none()
    }

    /// Every last component that the cgroup of a container or a pod can have.
    pub fn cgroup_names(&self, id: &str) -> Vec<String> {
        match self.workloads.containers.get(id) {
            Some(container) => container.cgroup_names().collect(),
            None => workloads::pod_cgroup_names(id, &self.identity.cgroup),
        }
    }

    pub fn reference(&self, sandbox: &Cgroup, policy: &Compiled) -> SandboxRef {
        SandboxRef {
            id: sandbox.id.into(),
            name: sandbox.path.clone(),
            policy: policy.policy.name.clone(),
            container: workloads::container_id(&sandbox.path).map(|id| self.workloads.container_ref(id)),
            pod: self.workloads.pod_at(&sandbox.path).map(|pod| Box::new(pod.now.clone())),
            labels: policy.policy.labels.clone(),
        }
    }
}
