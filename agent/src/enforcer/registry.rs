//! The tenants, containers and pods, that a policy matches.
//!
//! One is registered under the names that its cgroup can have, so the kernel enrols it
//! wherever its runtime makes it, at each start, with the agent dead too.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use agent_common::{
    limits,
    sandbox::{CgroupPath, Enrolment, PolicyName},
};
use agent_policy::{Compiled, Selection};

use super::{Enforcer, Error, sets};
use crate::discovery::{self, Cgroup, Cgroups};

/// Enrolments, by a container's id or a pod's uid.
pub type Registry = BTreeMap<String, Enrolment>;

/// Those that have just been registered, and for each whether that caught a run or its start.
pub type Registered = BTreeMap<String, bool>;

pub fn enrolment(selection: &Selection, policy: &Compiled) -> Enrolment {
    Enrolment { own: policy.key(), own_rank: selection.rank(policy), ..Enrolment::NONE }
}

/// What the kernel makes of a registered tenant's cgroup. `paths` are the selection's enrolments.
fn combined(paths: &BTreeMap<String, Enrolment>, cgroup: &str, tenant: &Enrolment) -> Enrolment {
    let at = |path: &str| paths.get(path).copied().unwrap_or(Enrolment::NONE);
    at(cgroup).with_container(tenant, &at(discovery::parent(cgroup)))
}

/// The cgroups of these tenants, each with its tenant.
pub(super) fn cgroups_of(cgroups: &Cgroups, registry: &Registry) -> Vec<(String, Cgroup)> {
    let found =
        if registry.is_empty() { Vec::new() } else { cgroups.of_tenants(|id| registry.contains_key(id)) };
    found.into_iter().filter_map(|cgroup| Some((discovery::tenant(&cgroup.path)?, cgroup))).collect()
}

/// The enrolment of each cgroup that exists now, by its id.
pub(super) fn existing(
    cgroups: &Cgroups,
    paths: &BTreeMap<String, Enrolment>,
    registry: &Registry,
) -> Result<BTreeMap<u64, Enrolment>, Error> {
    let mut found = BTreeMap::new();
    for (path, &enrolment) in paths {
        found.extend(cgroups.get(path)?.map(|cgroup| (cgroup.id, enrolment)));
    }
    for (id, cgroup) in cgroups_of(cgroups, registry) {
        found.insert(cgroup.id, combined(paths, &cgroup.path, &registry[&id]));
    }
    Ok(found)
}

impl Enforcer {
    /// Whether the tenant holds Paddock itself.
    pub(super) fn is_own(&self, id: &str) -> bool {
        discovery::lineage(&self.own_cgroup).filter_map(discovery::tenant).any(|own| own == id)
    }

    pub(super) fn cgroup_names(&self, id: &str) -> Vec<String> {
        match self.containers.get(id) {
            Some(container) => container.cgroup_names().collect(),
            None => discovery::pod_cgroup_names(id, &self.own_cgroup),
        }
    }

    /// The policy that matches the tenant itself, whatever its cgroup's path brings.
    pub fn policy_of_tenant(&self, id: &str) -> Option<&Compiled> {
        self.policy(self.registry.get(id)?.own)
    }

    /// The names that the kernel has from earlier daemons.
    pub(super) fn registrations(&self) -> Vec<(CgroupPath, PolicyName)> {
        let sets = sets::predecessors(&self.set).into_iter().chain([self.set.clone()]);
        sets.flat_map(|set| set.registrations()).collect()
    }

    /// Past the limit, those that have a cgroup come first.
    pub(super) fn registry_for(&self, selection: &Selection) -> Registry {
        let mut registry = self.container_enrolments(selection, self.containers.values());
        registry.extend(self.pod_enrolments(selection, self.pods.known.values()));
        for id in self.stopped_among(&registry, registry.len().saturating_sub(limits::CONTAINERS)) {
            registry.remove(&id);
        }
        registry
    }

    /// Up to `count` that have no cgroup, those first that this daemon registered longest ago.
    fn stopped_among(&self, registry: &Registry, count: usize) -> Vec<String> {
        if count == 0 {
            return Vec::new();
        }
        let live = BTreeSet::from_iter(cgroups_of(&self.cgroups, registry).into_iter().map(|found| found.0));
        let mut stopped: Vec<_> = registry.keys().filter(|&id| !live.contains(id)).collect();
        stopped.sort_by_key(|&id| self.registered_at.get(id));
        stopped.into_iter().take(count).cloned().collect()
    }

    pub(super) fn register(&mut self, mut changed: Registry) -> Result<Registered, Error> {
        if changed.is_empty() {
            return Ok(Registered::new());
        }
        self.make_room(&mut changed)?;
        let is_new = |id: &&String| !self.registry.contains_key(*id);
        let mut registered: Registered =
            changed.keys().filter(is_new).map(|id| (id.clone(), false)).collect();

        // The names come first: from then on the kernel enrols whatever the search below might miss.
        for (id, &enrolment) in &changed {
            self.cgroup_names(id).iter().try_for_each(|name| self.rules.enrol(name, enrolment, None))?;
        }
        let (paths, existing) = (self.selection.enrolments(), cgroups_of(&self.cgroups, &changed));
        for (id, Cgroup { id: cgroup, path }) in &existing {
            self.rules.enrol_existing(*cgroup, combined(&paths, path, &changed[id]))?;
            if let Some(is_caught) = registered.get_mut(id) {
                // In the other order, a process that enters between the two reads would look like a run that has ended.
                *is_caught |= self.cgroups.is_unused(path) || self.cgroups.is_populated(path);
            }
        }
        self.registered_at.extend(registered.keys().map(|id| (id.clone(), Instant::now())));
        self.registry.extend(changed);
        if !existing.is_empty() {
            self.adopt()?;
        }
        Ok(registered)
    }

    /// Those registered before go first. A listing may also be over the limit by itself.
    fn make_room(&mut self, coming: &mut Registry) -> Result<(), Error> {
        let excess = |registry: &Registry, coming: &Registry| {
            (registry.len() + coming.keys().filter(|&id| !registry.contains_key(id)).count())
                .saturating_sub(limits::CONTAINERS)
        };
        self.stopped_among(&self.registry, excess(&self.registry, coming))
            .iter()
            .try_for_each(|id| self.unregister(id))?;
        for id in self.stopped_among(coming, excess(&self.registry, coming)) {
            coming.remove(&id);
        }
        Ok(())
    }

    fn unregister(&mut self, id: &str) -> Result<(), Error> {
        self.registered_at.remove(id);
        if self.registry.remove(id).is_some() {
            self.cgroup_names(id).iter().try_for_each(|name| self.rules.forget(name))?;
        }
        Ok(())
    }

    /// Returns those that it has forgotten. One that still has processes stays, whatever its runtime says.
    pub fn forget_tenants(&mut self, mut ids: Vec<String>) -> Result<Vec<String>, Error> {
        for cgroup in self.cgroups.of_tenants(|found| ids.iter().any(|id| id == found)) {
            if self.cgroups.is_populated(&cgroup.path) {
                ids.retain(|id| discovery::tenant(&cgroup.path).as_ref() != Some(id));
            }
        }
        for id in &ids {
            self.unregister(id)?;
            self.containers.remove(id);
            self.pods.known.remove(id);
        }
        Ok(ids)
    }

    /// The cgroups that are sandboxes because they are a registered tenant's.
    pub(super) fn tenant_sandboxes(&self) -> Vec<(Cgroup, &Compiled)> {
        let paths = self.selection.enrolments();
        let governed = |(id, cgroup): (String, Cgroup)| {
            let own = &self.registry[&id];
            let is_outermost = self.selection.covering(discovery::parent(&cgroup.path)).next().is_none();
            let wins = is_outermost && combined(&paths, &cgroup.path, own).own == own.own;
            Some((
                cgroup,
                self.policies.iter().find(|policy| wins && policy.key() == own.own).map(Arc::as_ref)?,
            ))
        };
        cgroups_of(&self.cgroups, &self.registry).into_iter().filter_map(governed).collect()
    }
}
