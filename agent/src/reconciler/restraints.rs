//! Freezes, isolates, kills and releases sandboxes. The kernel holds that state, so it survives a restart of the
//! daemon and ends with the cgroup.

use agent_api::{ControlState, Mode, Response, Restraint};
use agent_common::{
    sandbox::restraint::{FROZEN, ISOLATED},
    violation::Control,
};
use agent_dataplane::{Cgroup, Walk, lineage};

use super::{Error, Reconciler, Result, State, plan};

fn is_sandbox(state: &State, cgroup: &Cgroup) -> bool {
    plan::sandbox_of(state, &cgroup.path).is_some_and(|(path, _)| path == cgroup.path)
}

impl Reconciler {
    /// Applies a response. Returns false if the sandbox was already in that state.
    pub fn respond(&self, sandbox: &Cgroup, response: Response) -> Result<bool> {
        let failure = |cause: &str| Error::Response {
            response,
            sandbox: sandbox.path.clone(),
            cause: cause.to_owned(),
        };
        let (cgroups, state) = (self.dataplane.cgroups(), self.state());
        if cgroups.has_ended(sandbox)? {
            return Err(failure("it has ended"));
        }
        let flags = self.dataplane.restraints()?.get(&sandbox.id).copied().unwrap_or(0);
        let restrain = |bit| {
            let pending = self.pending.lock();
            if !pending.incoming.iter().chain([&self.state()]).all(|state| is_sandbox(state, sandbox)) {
                return Err(failure("a reload is releasing it"));
            }
            Ok(self.dataplane.set_restraints(sandbox.id, flags | bit)?)
        };
        match response {
            Response::Freeze if self.restraints(sandbox, flags).contains(&Restraint::Frozen) => Ok(false),
            Response::Freeze => {
                restrain(FROZEN)?;
                Ok(cgroups.set_frozen(&sandbox.path, true).map(|()| true)?)
            }
            Response::Isolate if flags & ISOLATED != 0 => Ok(false),
            Response::Isolate => {
                let coverage = self.coverage(&state, sandbox)?;
                if let ControlState::NotCovered | ControlState::Unproven =
                    coverage.holds(Control::Network, Mode::Enforce, &state.health.self_test)
                {
                    return Err(failure(
                        coverage
                            .caveat()
                            .as_deref()
                            .unwrap_or("the network hooks have not passed the self-test"),
                    ));
                }
                restrain(ISOLATED).map(|()| true)
            }
            Response::Kill => {
                // A monitor reports its container's exit to the engine, unless it is frozen. One that cannot be
                // identified is killed too.
                let monitors =
                    (!cgroups.is_frozen(&sandbox.path)).then(|| self.dataplane.monitor_cgroups(sandbox));
                self.kill_except(sandbox, &monitors.and_then(Result::ok).unwrap_or_default())
            }
            Response::Release => {
                if flags & FROZEN != 0 {
                    cgroups.set_frozen(&sandbox.path, false)?;
                }
                Ok(self.dataplane.set_restraints(sandbox.id, 0).map(|()| flags != 0)?)
            }
        }
    }

    /// Kills the processes in and below a cgroup, apart from those in `spared`. Returns whether there were any.
    fn kill_except(&self, top: &Cgroup, spared: &[Cgroup]) -> Result<bool> {
        let cgroups = self.dataplane.cgroups();
        if spared.contains(top) {
            return Ok(false);
        }
        let leads_to_spared =
            spared.iter().any(|cgroup| lineage(&cgroup.path).any(|above| above == top.path));
        let was_populated = cgroups.is_populated(&top.path);
        // The kernel kills only whole subtrees.
        if leads_to_spared && cgroups.processes(&top.path).is_empty() {
            match self.kill_children_except(top, spared) {
                Ok(had_any) => return Ok(had_any),
                Err(error) => tracing::warn!("cannot spare the monitors in {:?}: {error}", top.path),
            }
        }
        Ok(cgroups.kill(&top.path).map(|()| was_populated)?)
    }

    fn kill_children_except(&self, top: &Cgroup, spared: &[Cgroup]) -> Result<bool> {
        let mut children = Vec::new();
        self.dataplane.cgroups().walk(&top.path, &mut |child| {
            children.push(child.clone());
            Walk::Skip
        })?;
        children.iter().try_fold(false, |had_any, child| Ok(had_any | self.kill_except(child, spared)?))
    }

    /// The restraints that are in effect, given the kernel's flags. Root, or an engine's `unpause`, can thaw a
    /// sandbox without the daemon's knowledge.
    pub fn restraints(&self, sandbox: &Cgroup, flags: u64) -> Vec<Restraint> {
        let is_frozen = flags & FROZEN != 0 && self.dataplane.cgroups().is_frozen(&sandbox.path);
        is_frozen
            .then_some(Restraint::Frozen)
            .into_iter()
            .chain((flags & ISOLATED != 0).then_some(Restraint::Isolated))
            .collect()
    }

    /// Fails if a frozen or isolated sandbox would no longer be a sandbox in the state `next`, and so would be
    /// released silently.
    pub(super) fn check_restraints_kept(&self, next: &State) -> Result<()> {
        let restrained = self.dataplane.restraints()?;
        let bindings = if restrained.is_empty() { Vec::new() } else { self.dataplane.bindings()? };
        let mut sandboxes = bindings.into_iter().map(|binding| binding.sandbox);
        let released =
            sandboxes.find(|sandbox| restrained.contains_key(&sandbox.id) && !is_sandbox(next, sandbox));
        released.map_or(Ok(()), |sandbox| Err(Error::Restrained(sandbox.path)))
    }

    /// Clears the restraints of cgroups that are no longer sandboxes, as happens when a daemon starts with different
    /// policies from the previous one.
    pub(super) fn drop_stray_restraints(&self) -> Result<()> {
        let mut strays = self.dataplane.restraints()?;
        if strays.is_empty() || self.state().is_switching {
            return Ok(());
        }
        self.dataplane.bindings()?.iter().for_each(|binding| _ = strays.remove(&binding.sandbox.id));
        // The kernel removes the entry of a sandbox that ends.
        for id in self.dataplane.restraints()?.into_keys().filter(|id| strays.contains_key(id)) {
            tracing::warn!(
                "the cgroup with the id {id} is no longer a sandbox, so it is not isolated; if it was frozen, it still is"
            );
            self.dataplane.set_restraints(id, 0)?;
        }
        Ok(())
    }
}
