//! What is in force, and for which sandboxes. Nothing here changes the kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use agent_api::SandboxRef;
use agent_common::{runtime::Family, sandbox::PolicyKey, violation::Tally};
use agent_policy::{Compiled, OWN_CGROUP, Selection};

use super::{Enforcer, Error, Proof};
use crate::{
    discovery::{self, Cgroup, Cgroups},
    kernel::ProgramSet,
};

impl Enforcer {
    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    pub fn set(&self) -> &ProgramSet {
        &self.set
    }

    pub fn cgroups(&self) -> &Cgroups {
        &self.cgroups
    }

    pub fn policies(&self) -> &[Arc<Compiled>] {
        &self.policies
    }

    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    pub fn policy(&self, key: PolicyKey) -> Option<&Compiled> {
        self.in_force().find(|policy| policy.key() == key).map(Arc::as_ref)
    }

    /// Runs with equal rules share a key.
    pub fn policy_of(&self, sandbox: &str, key: PolicyKey) -> Option<&Compiled> {
        self.runs.get(sandbox).map(Arc::as_ref).or_else(|| self.policy(key))
    }

    pub fn tally(&self, sandbox: u64) -> Result<Tally, Error> {
        Ok(self.with_proxied(sandbox, self.state(sandbox)?.tally))
    }

    pub(super) fn with_proxied(&self, sandbox: u64, tally: Tally) -> Tally {
        self.proxied.get(&sandbox).map_or(tally, |proxied| proxied.added_to(tally))
    }

    /// The sandboxes that exist now, each with the policy that governs it.
    pub fn sandboxes(&self) -> Vec<(Cgroup, &Compiled)> {
        let mut found = BTreeMap::new();
        let (parents, exact): (Vec<_>, Vec<_>) =
            self.selection.governing.iter().partition(|(selector, _)| selector.each_child);
        for (selector, policy) in parents {
            found.extend(
                self.cgroups.children(&selector.path).into_iter().map(|child| (child.id, (child, &**policy))),
            );
        }
        for (path, policy) in
            exact.into_iter().map(|(selector, policy)| (&selector.path, policy)).chain(&self.runs)
        {
            found
                .extend(self.cgroups.get(path).ok().flatten().map(|cgroup| (cgroup.id, (cgroup, &**policy))));
        }
        let containers = self.tenant_sandboxes();
        let outer: BTreeSet<_> = containers.iter().map(|(cgroup, _)| cgroup.path.as_str()).collect();
        found.retain(|_, (cgroup, _)| !discovery::lineage(&cgroup.path).any(|path| outer.contains(path)));
        found.extend(containers.iter().map(|sandbox| (sandbox.0.id, sandbox.clone())));
        found.into_values().collect()
    }

    /// Whether a cgroup is a sandbox or lies in one.
    pub fn is_sandboxed(&self, cgroup: &str) -> bool {
        self.selection.covering(cgroup).next().is_some()
            || cgroup.starts_with(&format!("{OWN_CGROUP}/"))
            || discovery::lineage(cgroup)
                .filter_map(discovery::tenant)
                .any(|id| self.registry.contains_key(&id))
    }

    /// A sandbox's processes, without those of a runtime that is setting it up.
    pub fn workload(&self, sandbox: &str) -> Result<Vec<u32>, Error> {
        let Some(sandbox) = self.cgroups.get(sandbox)? else { return Ok(Vec::new()) };
        let mut pids = Vec::new();
        for pid in self.cgroups.tree(&sandbox).iter().flat_map(|cgroup| self.cgroups.processes(&cgroup.path))
        {
            if !self
                .rules
                .maps
                .marks
                .get(pid)?
                .is_some_and(|mark| mark.counts_in(sandbox.id) && !mark.is(Family::Gvisor))
            {
                pids.push(pid);
            }
        }
        Ok(pids)
    }

    pub fn reference(&self, sandbox: &Cgroup, policy: &Compiled) -> SandboxRef {
        SandboxRef {
            id: sandbox.id.into(),
            name: sandbox.path.clone(),
            policy: policy.policy.name.clone(),
            container: discovery::container_id(&sandbox.path).map(|id| self.container_ref(id)),
            pod: self.pods.at(&sandbox.path).map(|pod| Box::new(pod.now.clone())),
            labels: policy.policy.labels.clone(),
        }
    }

    pub(super) fn in_force(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.policies.iter().chain(self.runs.values())
    }
}
