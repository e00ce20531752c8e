//! Admission: the single check before any workload starts, which verifies that the kernel binds its cgroup to its
//! policy.

use std::sync::Arc;

use agent_common::{limits, runtime::Family, sandbox::Enrolment};
use agent_dataplane::{Binding, Key, lineage};
use agent_policy::Compiled;

use super::{Error, Pending, Reconciler, Result, State, plan};

impl State {
    /// The policy that a workload gets, by the cgroup in which it is about to run or else by its id.
    fn governing(&self, workload: Option<&str>, cgroup: Option<&str>) -> Option<&Arc<Compiled>> {
        let by_path = cgroup.and_then(|cgroup| plan::sandbox_of(self, cgroup));
        by_path.map(|found| found.1).or_else(|| self.policy_for(workload?))
    }
}

impl Reconciler {
    /// Decides whether a workload may start. `workload` is a container's id or a pod's uid. `cgroup` is where it is
    /// about to run, if that exists already.
    ///
    /// It fails closed for a workload that a policy matches or may match. Any other workload is never blocked.
    pub fn admit(&self, workload: Option<&str>, cgroup: Option<&str>) -> Result<()> {
        let mut pending = self.pending.lock();
        let state = self.state();
        let Some(policy) = state.governing(workload, cgroup) else {
            drop(pending);
            if let Some(policy) = workload.and_then(|uid| state.workloads.arriving_for(uid)) {
                let cause = "that policy is not in force yet".to_owned();
                return Err(Error::NotConfined { policy: policy.name.clone(), cause });
            }
            let may_match_by_path = cgroup.is_none() && !state.policies.paths.is_empty();
            return if may_match_by_path { self.can_confine().map_err(Error::NotReady) } else { Ok(()) };
        };
        let refusal = |cause: String| Error::NotConfined { policy: policy.policy.name.clone(), cause };
        let confined = self.confine(&mut pending, &state, workload, cgroup);
        let has_uncounted_processes = pending.moves > pending.moves_counted;
        drop(pending);

        self.check_capacity();
        self.readiness().map_err(Error::NotReady)?;
        let binding = confined.map_err(|error| refusal(error.to_string()))?.map_err(refusal)?;
        // If the processes were counted after the start, they would be mistaken for processes that ran unconfined.
        if let Some(binding) = binding.filter(|_| has_uncounted_processes) {
            self.dataplane.count_processes()?;
            self.review_start(&binding)?;
        }
        Ok(())
    }

    /// The policy that a workload has, or will have, in this cgroup.
    pub fn policy_of(&self, workload: &str, cgroup: Option<&str>) -> Option<Arc<Compiled>> {
        self.state().governing(Some(workload), cgroup).cloned()
    }

    /// Writes the missing map entries, and reads them back. The inner error says how the kernel differs from the
    /// plan.
    fn confine(
        &self,
        pending: &mut Pending,
        state: &State,
        workload: Option<&str>,
        cgroup: Option<&str>,
    ) -> Result<Result<Option<Binding>, String>> {
        if let Some(id) = workload {
            // A stopped container's entries may have been evicted. Mark it as the most recent, so that they are not
            // evicted again now.
            self.annotate(|workloads| {
                workloads.containers.get(id).cloned().map(|it| workloads.put_container(it))
            });
            self.register(pending, id)?;
        }
        let Some(cgroup) = cgroup else {
            // The kernel has the workload's cgroup names, and will enrol the cgroup if the map has capacity.
            let capacity = self.dataplane.check_enrolment_capacity().inspect_err(|_| {
                pending.needs_resync = true;
                self.wake();
            });
            return Ok(capacity.map(|()| Ok(None))?);
        };
        let Some((sandbox, policy)) = plan::sandbox_of(state, cgroup) else {
            return Ok(Err(match lineage(cgroup).count() > limits::CGROUP_DEPTH as usize {
                true => format!("its cgroup {cgroup:?} is more than {} levels deep", limits::CGROUP_DEPTH),
                false => format!("its cgroup {cgroup:?} is not its own"),
            }));
        };
        self.enrol_lineage(pending, state, workload, sandbox)?;
        let is_wanted = |binding: &Binding| {
            let is_planned = (binding.sandbox.path.as_str(), binding.policy) == (sandbox, policy.key());
            is_planned
                || (state.is_switching && state.policy(&binding.sandbox.path, binding.policy).is_some())
        };
        Ok(match self.dataplane.binding(cgroup)?.filter(is_wanted) {
            Some(binding) if self.dataplane.has_policy(binding.policy)? => Ok(Some(binding)),
            _ => Err(format!("the kernel does not have its cgroup {cgroup:?} under that policy")),
        })
    }

    fn enrol_lineage(
        &self,
        pending: &mut Pending,
        state: &State,
        workload: Option<&str>,
        sandbox: &str,
    ) -> Result<()> {
        for path in lineage(sandbox) {
            let wanted = plan::of_cgroup(state, path);
            if let Some(found) = self.dataplane.cgroups().get(path)?.filter(|_| wanted != Enrolment::NONE)
                && self.write_now(pending, Key::Cgroup(found.id), Some(wanted))?
            {
                workload.into_iter().for_each(|id| self.mark_found_live(id));
                self.change(|state| state.revision += 1);
            }
        }
        Ok(())
    }

    /// Enrols the cgroups in which the engines report that these containers run, even if others have created cgroups
    /// with the same names.
    pub(super) fn enrol_running<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<()> {
        let enrol_running = |id: &String| {
            let matched = self.read(|state| {
                state.workloads.containers.get(id).filter(|_| state.policy_for(id).is_some()).cloned()
            });
            let Some(container) = matched else { return Ok(()) };
            // The PID of an engine in another PID namespace may name an unrelated process here.
            let cgroup = container.pid.and_then(|pid| self.dataplane.cgroups().cgroup_of(pid).ok());
            let Some(cgroup) = cgroup.filter(|cgroup| container.is_named_in(cgroup)) else { return Ok(()) };
            if !container.was_seen_on_node {
                self.annotate(|workloads| {
                    workloads.containers.get_mut(id).map(|it| it.was_seen_on_node = true)
                });
            }
            if self.dataplane.binding(&cgroup)?.is_some() {
                return Ok(());
            }
            let (mut pending, state) = (self.pending.lock(), self.state());
            match plan::sandbox_of(&state, &cgroup) {
                Some((sandbox, _)) => self.enrol_lineage(&mut pending, &state, Some(id), sandbox),
                None => Ok(()),
            }
        };
        ids.map(enrol_running).fold(Ok(()), Result::and)
    }

    /// Whether a process in a sandbox's cgroup was run by a monitor on the host's side, as an OCI hook is. False if in
    /// doubt.
    pub fn is_monitors_helper(&self, pid: u32, cgroup: &str) -> bool {
        let Ok(Some(binding)) = self.dataplane.binding(cgroup) else { return false };
        matches!(self.dataplane.runtime_family(pid, binding.sandbox.id), Ok(Some(Family::Helper)))
    }

    /// Whether a cgroup lies in a sandbox, or should. True if in doubt.
    pub fn is_sandboxed(&self, cgroup: &str) -> bool {
        cgroup.strip_prefix(self.dataplane.cgroups().own_cgroup()).is_some_and(|rest| rest.starts_with('/'))
            || plan::sandbox_of(&self.state(), cgroup).is_some()
            || !matches!(self.dataplane.binding(cgroup), Ok(None))
    }
}
