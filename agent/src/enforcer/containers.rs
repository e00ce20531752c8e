//! Confines the containers that a policy matches.

use agent_api::{ContainerRef, until_zero};
use agent_policy::Selection;

use super::{
    Enforcer, Error,
    registry::{Registered, Registry, enrolment},
};
use crate::discovery::Container;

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

    /// Takes those that the last daemon recorded, and keeps any other that it registered. Call it before `take_over`.
    pub fn recall(&mut self, recorded: Vec<Container>) {
        let registered = self.registrations().into_iter();
        let orphans = registered
            .filter_map(|(name, policy)| Container::orphan(&until_zero(&name), until_zero(&policy)));
        self.containers
            .extend(orphans.chain(recorded).map(|container| (container.now.id.clone(), container)));
    }

    pub(super) fn container_enrolments<'a>(
        &self,
        selection: &Selection,
        containers: impl Iterator<Item = &'a Container>,
    ) -> Registry {
        let entry = |container: &Container| {
            let policy = match &container.kept_under {
                Some(name) => selection.successor_of(name)?,
                None => selection.claims_on(&container.guises()).next()?,
            };
            if self.is_own(&container.now.id) {
                tracing::warn!(
                    "policy {} matches the container that Paddock runs in, which stays free",
                    policy.policy.name
                );
                return None;
            }
            Some((container.now.id.clone(), enrolment(selection, policy)))
        };
        containers.filter_map(entry).collect()
    }

    /// Notes what an engine says, and confines the containers that a policy matches.
    pub fn learn(&mut self, newer: Vec<Container>) -> Result<Registered, Error> {
        let ids = Vec::from_iter(newer.iter().map(|container| container.now.id.clone()));
        for newer in newer {
            self.containers.entry(newer.now.id.clone()).or_insert_with(|| newer.clone()).update(newer);
        }
        let mut changed =
            self.container_enrolments(&self.selection, ids.iter().map(|id| &self.containers[id]));
        changed.retain(|id, new| self.registry.get(id) != Some(new));
        self.register(changed)
    }

    pub fn note_stopped(&mut self, id: &str) {
        self.containers.entry(id.to_owned()).and_modify(|container| container.pid = None);
    }
}
