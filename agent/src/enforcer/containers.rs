//! Confines the containers that a policy matches.
//!
//! A container is registered under the names that its cgroup can have, so the kernel enrols it
//! wherever its engine makes it, at each start, with the agent dead too.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use agent_common::{limits, sandbox::Enrolment};

use super::{Enforcer, Error, sets};
use crate::{
    discovery::{self, Cgroup, Cgroups, Container},
    model::{ContainerRef, until_zero},
    policy::{Compiled, Selection},
};

/// Registered containers' enrolments, by id.
pub type Registry = BTreeMap<String, Enrolment>;

/// The containers that have just been registered, and for each whether that caught a run or its start.
pub type Registered = BTreeMap<String, bool>;

fn enrolment_of(selection: &Selection, container: &Container, spared: &[String]) -> Option<Enrolment> {
    let policy = match &container.kept_under {
        Some(name) => selection.successor_of(name)?,
        None => selection.claims_on(&container.guises()).next()?,
    };
    if spared.contains(&container.now.id) {
        tracing::warn!(
            "policy {} matches the container that Paddock runs in, which stays free",
            policy.policy.name
        );
        return None;
    }
    Some(Enrolment { own: policy.key(), own_rank: selection.rank(policy), ..Enrolment::NONE })
}

/// The containers that hold Paddock itself.
pub(super) fn spared() -> Result<Vec<String>, Error> {
    let own = discovery::cgroup_of("self")?;
    Ok(discovery::lineage(&own).filter_map(discovery::container_id).map(str::to_owned).collect())
}

/// What the kernel makes of a registered container's cgroup. `paths` are the selection's enrolments.
fn combined(paths: &BTreeMap<String, Enrolment>, cgroup: &str, container: &Enrolment) -> Enrolment {
    let at = |path: &str| paths.get(path).copied().unwrap_or(Enrolment::NONE);
    at(cgroup).with_container(container, &at(discovery::parent(cgroup)))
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
    if !registry.is_empty() {
        for cgroup in cgroups.of_containers(|id| registry.contains_key(id)) {
            let own = discovery::container_id(&cgroup.path).and_then(|id| registry.get(id));
            found.extend(own.map(|own| (cgroup.id, combined(paths, &cgroup.path, own))));
        }
    }
    Ok(found)
}

impl Enforcer {
    /// With its id alone, if no engine has told of it.
    pub fn container_ref(&self, id: &str) -> ContainerRef {
        self.container(id).map_or_else(|| ContainerRef::unknown(id), |container| container.now.clone())
    }

    pub fn container(&self, id: &str) -> Option<&Container> {
        self.containers.get(id)
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.values()
    }

    /// The policy that matches a container itself, whatever its cgroup's path brings.
    pub fn policy_of_container(&self, id: &str) -> Option<&Compiled> {
        self.policy(self.registry.get(id)?.own)
    }

    /// Takes those that the last daemon recorded, and keeps any other that it registered. Call it before `take_over`.
    pub fn recall(&mut self, recorded: Vec<Container>) {
        let sets = sets::predecessors(&self.set).into_iter().chain([self.set.clone()]);
        let registered = sets.flat_map(|set| set.registrations());
        let orphans = registered
            .filter_map(|(name, policy)| Container::orphan(&until_zero(&name), until_zero(&policy)));
        self.containers
            .extend(orphans.chain(recorded).map(|container| (container.now.id.clone(), container)));
    }

    /// Past the limit, those that have a cgroup come first.
    pub(super) fn registry_for(&self, selection: &Selection) -> Registry {
        let entry = |(id, container): (&String, _)| {
            Some((id.clone(), enrolment_of(selection, container, &self.spared)?))
        };
        let mut registry: Registry = self.containers.iter().filter_map(entry).collect();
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
        let live = self.cgroups.of_containers(|id| registry.contains_key(id));
        let live: BTreeSet<_> =
            live.iter().filter_map(|cgroup| discovery::container_id(&cgroup.path)).collect();
        let mut stopped: Vec<_> = registry.keys().filter(|id| !live.contains(id.as_str())).collect();
        stopped.sort_by_key(|&id| self.registered_at.get(id));
        stopped.into_iter().take(count).cloned().collect()
    }

    /// Notes what an engine says, and confines the containers that a policy matches.
    pub fn learn(&mut self, newer: Vec<Container>) -> Result<Registered, Error> {
        let mut changed = Registry::new();
        for newer in newer {
            let id = newer.now.id.clone();
            let container = self.containers.entry(id.clone()).or_insert_with(|| newer.clone());
            container.update(newer);
            let enrolment = enrolment_of(&self.selection, container, &self.spared);
            changed.extend(enrolment.filter(|new| self.registry.get(&id) != Some(new)).map(|new| (id, new)));
        }
        if changed.is_empty() {
            return Ok(Registered::new());
        }
        self.make_room(&mut changed)?;
        let is_new = |id: &&String| !self.registry.contains_key(*id);
        let mut registered: Registered =
            changed.keys().filter(is_new).map(|id| (id.clone(), false)).collect();

        // The names come first: from then on the kernel enrols whatever the search below might miss.
        for (id, &enrolment) in &changed {
            self.containers[id]
                .cgroup_names()
                .try_for_each(|name| self.rules.enrol(&name, enrolment, None))?;
        }
        let (paths, existing) =
            (self.selection.enrolments(), self.cgroups.of_containers(|id| changed.contains_key(id)));
        for (id, Cgroup { id: cgroup, path }) in
            existing.iter().filter_map(|cgroup| Some((discovery::container_id(&cgroup.path)?, cgroup)))
        {
            self.rules.enrol_existing(*cgroup, combined(&paths, path, &changed[id]))?;
            if let Some(is_caught) = registered.get_mut(id) {
                *is_caught |= self.cgroups.is_populated(path) || self.cgroups.is_unused(path);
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
            self.containers[id].cgroup_names().try_for_each(|name| self.rules.forget(&name))?;
        }
        Ok(())
    }

    pub fn note_stopped(&mut self, id: &str) {
        self.containers.entry(id.to_owned()).and_modify(|container| container.pid = None);
    }

    /// Returns those that it has forgotten. One that still has processes stays, whatever its engine says.
    pub fn forget_containers(&mut self, mut ids: Vec<String>) -> Result<Vec<String>, Error> {
        for cgroup in self.cgroups.of_containers(|found| ids.iter().any(|id| id == found)) {
            if self.cgroups.is_populated(&cgroup.path) {
                ids.retain(|id| discovery::container_id(&cgroup.path) != Some(id));
            }
        }
        for id in &ids {
            self.unregister(id)?;
            self.containers.remove(id);
        }
        Ok(ids)
    }

    /// The cgroups that are sandboxes because they are a registered container's.
    pub(super) fn container_sandboxes(&self) -> Vec<(Cgroup, &Compiled)> {
        if self.registry.is_empty() {
            return Vec::new();
        }
        let paths = self.selection.enrolments();
        let governed = |cgroup: Cgroup| {
            let own = self.registry.get(discovery::container_id(&cgroup.path)?)?;
            let is_outermost = self.selection.covering(discovery::parent(&cgroup.path)).next().is_none();
            let wins = is_outermost && combined(&paths, &cgroup.path, own).own == own.own;
            Some((
                cgroup,
                self.policies.iter().find(|policy| wins && policy.key() == own.own).map(Arc::as_ref)?,
            ))
        };
        self.cgroups
            .of_containers(|id| self.registry.contains_key(id))
            .into_iter()
            .filter_map(governed)
            .collect()
    }
}
