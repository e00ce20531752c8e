//! Puts grants into the kernel, takes them out, and reads back which are in force.
//!
//! The kernel ends a grant by the clock. Removing one that has expired only frees its policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use agent_api::{GrantStatus, Printable, SandboxRef, Scope};
use agent_common::{grants::ScheduleKey, limits};
use agent_dataplane::Cgroup;
use agent_policy::{Compiled, PathPattern, check_commands_out_of_reach};
use agent_sys::nanos_since_boot;

use super::{Error, Reconciler, Result, Sandbox, State, Worker, plan};
use crate::workloads::{Grant, Map, SandboxGrants};

/// How many different paths one sandbox may be granted to write during its life.
const WRITE_ROOTS: usize = 64;

/// The grants that have ended, and whether the kernel's maps show that yet.
type Ended = (Vec<(SandboxRef, Grant)>, Result<()>);

fn policy_of<'a>(state: &'a State, sandbox: &str) -> Option<&'a Arc<Compiled>> {
    plan::sandbox_of(state, sandbox).filter(|(path, _)| *path == sandbox).map(|(_, policy)| policy)
}

/// The state's grants, each compiled for its sandbox's policy in that state.
pub(super) fn recompiled(state: &State) -> Map<SandboxGrants> {
    let mut all = state.workloads.grants.clone();
    for (path, grants) in &state.workloads.grants {
        let base = policy_of(state, path);
        if base.map(Arc::as_ptr) != grants.widened.as_ref().map(|widened| Arc::as_ptr(&widened.base)) {
            let widened = base.map(|base| Arc::new(grants.widen(base)));
            all.insert_mut(path.clone(), SandboxGrants { widened, ..grants.clone() });
        }
    }
    all
}

/// A sandbox's grants with these added. Fails unless its policy allows every one.
fn extended(state: &State, sandbox: &Cgroup, added: &[Grant]) -> Result<SandboxGrants, String> {
    let base = policy_of(state, &sandbox.path).ok_or("it is no longer a sandbox")?;
    let earlier = state.workloads.grants.get(&sandbox.path).filter(|it| it.sandbox == sandbox.id);
    let mut grants =
        earlier.cloned().unwrap_or(SandboxGrants { sandbox: sandbox.id, ..SandboxGrants::default() });
    if grants.live.len() + added.len() > limits::GRANTS_PER_SANDBOX {
        return Err(format!("a sandbox takes at most {} grants at a time", limits::GRANTS_PER_SANDBOX));
    }
    if state.workloads.grants.values().map(|it| it.live.len()).sum::<usize>() + added.len() > limits::GRANTS {
        return Err(format!("a node takes at most {} grants at a time", limits::GRANTS));
    }
    for grant in added {
        let is_new = |root: &PathPattern| !grants.was_writable.iter().any(|known| known.covers(root));
        let root =
            matches!(grant.scope, Scope::Write(_)).then(|| PathPattern::literal(grant.scope.target()).ok());
        grants.was_writable.extend(root.flatten().filter(is_new));
        grants.live.push(grant.clone());
    }
    if grants.was_writable.len() > WRITE_ROOTS {
        return Err(format!("a sandbox takes grants to write at most {WRITE_ROOTS} different paths"));
    }
    grants.live.sort_by_key(|grant| grant.deadline);

    let widened = grants.widen(base);
    let had_fault = |id: &String| grants.widened.as_ref().is_some_and(|it| it.faults.contains_key(id));
    let mut faults = grants.live.iter().filter(|grant| !had_fault(&grant.id));
    if let Some((grant, cause)) = faults.find_map(|grant| Some((grant, widened.faults.get(&grant.id)?))) {
        return Err(format!("{}: {cause}", grant.scope));
    }
    let owners = Vec::from_iter(state.in_force().map(Arc::as_ref));
    let widest = Vec::from_iter(widened.periods.first().map(|(_, policy)| &**policy));
    check_commands_out_of_reach(&owners, &widest).map_err(|error| error.to_string())?;
    Ok(SandboxGrants { widened: Some(Arc::new(widened)), ..grants })
}

fn refused(sandbox: &Cgroup, cause: &str) -> Error {
    Error::Grant { sandbox: Printable(&sandbox.path).to_string(), cause: Printable(cause).to_string() }
}

impl Reconciler {
    /// Widens a sandbox by all of the grants, or by none.
    pub async fn grant(&self, sandbox: Cgroup, grants: Vec<Grant>) -> Result<()> {
        self.on_worker(move |worker| worker.grant(&sandbox, &grants)).await?
    }

    /// Ends the grants that `is_chosen` picks, given their sandbox.
    pub async fn end_grants(
        &self,
        is_chosen: impl Fn(&SandboxRef, &Grant) -> bool + Send + 'static,
    ) -> Result<Ended> {
        // The proxy checks its connections again now, however long the worker is busy.
        self.change(|state| state.revision += 1);
        self.on_worker(move |worker| worker.end_grants(is_chosen)).await
    }

    /// The policy that the kernel applies to a sandbox at this moment, with its grants.
    pub fn granted_policy(&self, sandbox: &Sandbox) -> Result<Arc<Compiled>> {
        let Some(grants) = self.read(|state| state.workloads.grants.get(&sandbox.cgroup.path).cloned())
        else {
            return Ok(Arc::clone(&sandbox.policy));
        };
        let schedule = self
            .dataplane
            .schedule(ScheduleKey { sandbox: sandbox.cgroup.id, policy: sandbox.policy.key() })?;
        let key = schedule.and_then(|schedule| schedule.policy_at(nanos_since_boot()));
        let state = self.state();
        let found = grants.policies().chain(state.replaced.iter()).find(|policy| Some(policy.key()) == key);
        Ok(Arc::clone(found.unwrap_or(&sandbox.policy)))
    }

    /// The grants that have not ended, each with a fault unless the kernel holds it.
    pub fn grant_statuses(&self, state: &State) -> Result<Vec<GrantStatus>> {
        let mut all = Vec::new();
        for (path, grants) in &state.workloads.grants {
            let Some(sandbox) = self.sandbox_at(path)?.filter(|it| it.cgroup.id == grants.sandbox) else {
                continue;
            };
            let is_held = match grants.schedule().filter(|(key, _)| key.policy == sandbox.policy.key()) {
                Some((key, schedule)) => self.dataplane.schedule(key)? == Some(schedule),
                None => false,
            };
            for grant in grants.live.iter().filter(|grant| grant.deadline > nanos_since_boot()) {
                let fault =
                    grants.widened.as_ref().and_then(|widened| widened.faults.get(&grant.id)).cloned();
                all.push(GrantStatus {
                    id: grant.id.clone(),
                    sandbox: state.reference(&sandbox.cgroup, &sandbox.policy),
                    scope: grant.scope.clone(),
                    until: grant.until(),
                    by: grant.by.clone(),
                    note: grant.note.clone(),
                    fault: fault.or_else(|| (!is_held).then(|| "it is missing from the BPF maps".to_owned())),
                });
            }
        }
        all.sort_by_key(|grant| grant.until);
        Ok(all)
    }

    /// Writes the schedules that the kernel lacks, each after its policies.
    pub(super) fn load_grants(&self, all: &Map<SandboxGrants>) -> Result<()> {
        let load = |grants: &SandboxGrants| {
            let Some((key, schedule)) = grants.schedule() else { return Ok(()) };
            grants.policies().try_for_each(|policy| self.dataplane.load_policy(policy))?;
            if self.dataplane.schedule(key)? != Some(schedule) {
                self.dataplane.set_schedule(key, Some(schedule))?;
            }
            Ok(())
        };
        all.values().map(load).fold(Ok(()), Result::and)
    }

    /// Removes the schedules that the state does not have.
    pub(super) fn remove_stale_schedules(&self, state: &State) -> Result<()> {
        let wanted = BTreeMap::from_iter(state.workloads.grants.values().filter_map(SandboxGrants::schedule));
        let mut stale =
            self.dataplane.schedules()?.into_iter().filter(|(key, held)| wanted.get(key) != Some(held));
        Ok(stale.try_for_each(|(key, _)| self.dataplane.set_schedule(key, None))?)
    }
}

impl Worker {
    pub(super) fn grant(&mut self, sandbox: &Cgroup, added: &[Grant]) -> Result<()> {
        self.reconciler.readiness().map_err(Error::NotReady)?;
        self.maintain_grants();
        if self.reconciler.dataplane.cgroups().has_ended(sandbox)? {
            return Err(refused(sandbox, "it has ended"));
        }
        let state = self.reconciler.state();
        let grants = extended(&state, sandbox, added).map_err(|cause| refused(sandbox, &cause))?;
        let earlier = state.workloads.grants;
        self.set_grants(earlier.insert(sandbox.path.clone(), grants))
            .inspect_err(|_| _ = self.set_grants(earlier))
    }

    pub(super) fn end_grants(&mut self, is_chosen: impl Fn(&SandboxRef, &Grant) -> bool) -> Ended {
        let (mut state, mut ended) = (self.reconciler.state(), Vec::new());
        for (path, grants) in &state.workloads.grants.clone() {
            let cgroup = Cgroup { id: grants.sandbox, path: path.clone() };
            let sandbox = match &grants.widened {
                Some(widened) => state.reference(&cgroup, &widened.base),
                None => SandboxRef { id: cgroup.id.into(), name: cgroup.path, ..SandboxRef::default() },
            };
            let (chosen, live): (Vec<_>, Vec<_>) =
                grants.live.iter().cloned().partition(|it| is_chosen(&sandbox, it));
            if live.is_empty() && grants.was_writable.is_empty() {
                state.workloads.grants.remove_mut(path);
            } else if !chosen.is_empty() {
                state
                    .workloads
                    .grants
                    .insert_mut(path.clone(), SandboxGrants { live, widened: None, ..grants.clone() });
            }
            ended.extend(chosen.into_iter().map(|grant| (sandbox.clone(), grant)));
        }
        let outcome = if ended.is_empty() { Ok(()) } else { self.set_grants(recompiled(&state)) };
        (ended, outcome)
    }

    /// Forgets the grants of sandboxes that have ended, and follows a sandbox that has come under another policy.
    pub(super) fn maintain_grants(&mut self) {
        let mut state = self.reconciler.state();
        let before = state.workloads.grants.clone();
        for (path, grants) in &before {
            let sandbox = Cgroup { id: grants.sandbox, path: path.clone() };
            if self.reconciler.dataplane.cgroups().has_ended(&sandbox).unwrap_or(false) {
                state.workloads.grants.remove_mut(path);
            }
        }
        let after = recompiled(&state);
        if !after.ptr_eq(&before)
            && let Err(error) = self.set_grants(after)
        {
            tracing::warn!("cannot update the grants: {error}");
        }
    }

    /// Makes these the grants. If that fails, no sandbox keeps a schedule that it should have lost.
    fn set_grants(&mut self, grants: Map<SandboxGrants>) -> Result<()> {
        let reconciler = Arc::clone(&self.reconciler);
        self.config.records.iter().for_each(|records| records.write_grants(&grants));
        let kept =
            BTreeSet::from_iter(grants.values().flat_map(SandboxGrants::policies).map(|policy| policy.key()));
        self.replaced_at = std::time::Instant::now();
        reconciler.change(|state| {
            let earlier = state.granted().filter(|policy| !kept.contains(&policy.key()));
            state.replaced = Arc::new(
                earlier.chain(state.replaced.iter()).take(limits::POLICY_ENTRIES).cloned().collect(),
            );
            state.workloads.grants = grants.clone();
        });
        let loaded = reconciler.load_grants(&grants).inspect_err(|_| self.has_stray_rules = true);
        let removed = self.remove_unused_policies();
        reconciler.change(|state| state.revision += 1);
        loaded.and(removed).inspect_err(|_| reconciler.pending.lock().needs_resync = true)
    }
}
