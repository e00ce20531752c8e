//! Confines the containers that a policy matches.
//!
//! A container is registered under the names that its cgroup can have, so the kernel enrols it
//! wherever its engine makes it, at each start, with the agent dead too.

use std::{collections::BTreeMap, sync::Arc};

use agent_common::{limits, sandbox::Enrolment};

use super::{Enforcer, Error};
use crate::{
    discovery::{self, Cgroup, Cgroups, Container},
    model::ContainerRef,
    policy::{Compiled, Selection},
};

/// Registered containers' enrolments, by id.
pub type Registry = BTreeMap<String, Enrolment>;

fn enrolment_of(selection: &Selection, container: &Container, spared: &[String]) -> Option<Enrolment> {
    let guises = container.guises();
    let policy = selection.claims_on(&guises).next()?;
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

    /// Whether a container that has just been registered is in the middle of a run, or at its start.
    pub fn has_caught(&self, id: &str) -> bool {
        let cgroups = self.cgroups.of_containers(|found| found == id);
        cgroups
            .iter()
            .any(|cgroup| self.cgroups.is_populated(&cgroup.path) || self.cgroups.is_unused(&cgroup.path))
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

    /// For those that the last daemon knew. Call it before `take_over`.
    pub fn recall(&mut self, containers: Vec<Container>) {
        self.containers.extend(containers.into_iter().map(|container| (container.now.id.clone(), container)));
    }

    pub(super) fn registry_for(&self, selection: &Selection) -> Registry {
        let entry = |(id, container): (&String, _)| {
            Some((id.clone(), enrolment_of(selection, container, &self.spared)?))
        };
        self.containers.iter().filter_map(entry).collect()
    }

    /// Notes what an engine says, and confines the container if a policy matches it.
    pub fn learn(&mut self, newer: Container) -> Result<(), Error> {
        let id = newer.now.id.clone();
        let container = self.containers.entry(id.clone()).or_insert_with(|| newer.clone());
        container.update(newer);
        let Some(enrolment) = enrolment_of(&self.selection, container, &self.spared) else { return Ok(()) };
        match self.registry.get(&id) {
            Some(registered) if *registered == enrolment => return Ok(()),
            None if self.registry.len() >= limits::CONTAINERS => return Err(Error::TooManyContainers),
            _ => {}
        }
        // The names come first: from then on the kernel enrols whatever the search below might miss.
        container.cgroup_names().try_for_each(|name| self.rules.enrol(&name, enrolment, None))?;
        let (paths, existing) =
            (self.selection.enrolments(), self.cgroups.of_containers(|found| found == id));
        for cgroup in &existing {
            self.rules.enrol_existing(cgroup.id, combined(&paths, &cgroup.path, &enrolment))?;
        }
        self.registry.insert(id, enrolment);
        if existing.is_empty() { Ok(()) } else { self.adopt() }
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
            if let Some(container) = self.containers.remove(id)
                && self.registry.remove(id).is_some()
            {
                container.cgroup_names().try_for_each(|name| self.rules.forget(&name))?;
            }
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
