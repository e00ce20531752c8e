//! Freezes, isolates, kills and releases. The kernel holds the result, so it outlasts the daemon and ends with the cgroup.

use std::{mem::replace, sync::Arc};

use agent_api::{Holds, Mode, Modes, Response, Restraint};
use agent_common::{
    sandbox::restraint::{FROZEN, ISOLATED},
    violation::Control,
};
use agent_policy::Compiled;

use super::{Enforcer, Error};
use crate::discovery::Cgroup;

impl Enforcer {
    /// Returns false if the sandbox was like that already.
    pub fn respond(&mut self, sandbox: &Cgroup, policy: &str, response: Response) -> Result<bool, Error> {
        let failure = |cause: &str| Error::Response {
            response,
            sandbox: sandbox.path.clone(),
            cause: cause.to_owned(),
        };
        // A later sandbox may have the same path.
        if self.cgroups.get(&sandbox.path)?.as_ref() != Some(sandbox) {
            return Err(failure("it has ended"));
        }
        let held = self.rules.maps.restraints.get(sandbox.id)?.unwrap_or(0);
        let is_news = match response {
            Response::Freeze if self.restraints(sandbox)?.contains(&Restraint::Frozen) => false,
            Response::Freeze => {
                self.rules.maps.restraints.insert(sandbox.id, held | FROZEN)?;
                self.cgroups.freeze(&sandbox.path)?;
                true
            }
            Response::Isolate if held & ISOLATED != 0 => false,
            Response::Isolate => {
                let gvisors = self.rules.maps.gvisors.keys()?;
                let coverage = self.coverage(
                    sandbox,
                    Modes { files: Mode::Enforce, network: Mode::Enforce, process: Mode::Enforce },
                    &self.proof.controls(),
                    &gvisors,
                );
                if let Some(Holds::NotCovered | Holds::Unproven) =
                    coverage.controls.get(Control::Network.name())
                {
                    return Err(failure(
                        coverage.caveat.as_deref().unwrap_or("the network hooks are not proven"),
                    ));
                }
                self.rules.maps.may_be_isolated.set(0, 1)?;
                self.rules.maps.restraints.insert(sandbox.id, held | ISOLATED)?;
                true
            }
            Response::Kill => {
                let was_populated = self.cgroups.is_populated(&sandbox.path);
                self.cgroups.kill(&sandbox.path)?;
                was_populated
            }
            Response::Release => {
                if held & FROZEN != 0 {
                    self.cgroups.thaw(&sandbox.path)?;
                }
                self.rules.maps.restraints.remove(sandbox.id)?;
                self.announce_isolation()?;
                held != 0
            }
        };
        if is_news {
            *self.responses.entry(policy.to_owned()).or_default().entry(response).or_default() += 1;
        }
        Ok(is_news)
    }

    pub fn is_isolated(&self, sandbox: u64) -> bool {
        matches!(self.rules.maps.restraints.get(sandbox), Ok(Some(held)) if held & ISOLATED != 0)
    }

    /// Fails if a frozen or isolated sandbox would be none under these policies, and so be let go unnoticed.
    pub(super) fn keep_restrained(&mut self, policies: &[Arc<Compiled>]) -> Result<(), Error> {
        let restrained = self.rules.maps.restraints.keys()?;
        if restrained.is_empty() {
            return Ok(());
        }
        let held = |enforcer: &Self| {
            Vec::from_iter(
                enforcer
                    .sandboxes()
                    .into_iter()
                    .map(|found| found.0)
                    .filter(|cgroup| restrained.contains(&cgroup.id)),
            )
        };
        let (before, selection) = (held(self), Self::select(policies)?);
        let registry = self.registry_for(&selection);
        let present = (
            replace(&mut self.policies, policies.to_vec()),
            replace(&mut self.selection, selection),
            replace(&mut self.registry, registry),
        );
        let after = held(self);
        (self.policies, self.selection, self.registry) = present;
        before
            .into_iter()
            .find(|cgroup| !after.contains(cgroup))
            .map_or(Ok(()), |cgroup| Err(Error::Restrained(cgroup.path)))
    }

    /// At a start there are no earlier policies to keep.
    pub(super) fn drop_stray_restraints(&mut self) -> Result<(), Error> {
        let mut strays = self.rules.maps.restraints.keys()?;
        if !strays.is_empty() {
            let sandboxes = self.sandboxes();
            strays.retain(|&id| sandboxes.iter().all(|(cgroup, _)| cgroup.id != id));
        }
        for id in strays {
            tracing::warn!(
                "the cgroup with the id {id} is no sandbox any more, so it is not isolated; if it was frozen, it still is"
            );
            self.rules.maps.restraints.remove(id)?;
        }
        self.announce_isolation()
    }

    /// The sandbox's policy, if that has rules in `respond`.
    pub fn responder(&self, sandbox: &str, policy: &str) -> Option<&Compiled> {
        let by_name = || self.policies.iter().find(|compiled| compiled.policy.name == policy);
        self.runs
            .get(sandbox)
            .or_else(by_name)
            .filter(|compiled| !compiled.policy.respond.is_empty())
            .map(|compiled| &**compiled)
    }

    /// Root, or an engine's `unpause`, can thaw it without asking.
    pub(super) fn restraints(&self, sandbox: &Cgroup) -> Result<Vec<Restraint>, Error> {
        let held = self.rules.maps.restraints.get(sandbox.id)?.unwrap_or(0);
        let frozen =
            (held & FROZEN != 0 && self.cgroups.is_frozen(&sandbox.path)).then_some(Restraint::Frozen);
        Ok(frozen.into_iter().chain((held & ISOLATED != 0).then_some(Restraint::Isolated)).collect())
    }

    pub(super) fn announce_isolation(&mut self) -> Result<(), Error> {
        let is_any = self.rules.maps.restraints.values()?.iter().any(|held| held & ISOLATED != 0);
        Ok(self.rules.maps.may_be_isolated.set(0, is_any.into())?)
    }
}
