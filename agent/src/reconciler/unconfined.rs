//! Counts unconfined starts: the sandboxes that ran before they were confined, and for how long.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
    sync::Arc,
    time::Duration,
};

use agent_api::{Gap, GapTotals, Printable, SandboxRef};
use agent_dataplane::{Binding, Cgroup};
use agent_kubernetes::PodUpdate;
use jiff::Timestamp;

use super::{PodNotice, Reconciler, Result, State};

const MAX_RECENT: usize = 100;

#[derive(Clone, Default)]
pub struct UnconfinedStarts {
    pub by_policy: BTreeMap<String, GapTotals>,
    pub recent: VecDeque<Gap>,
    /// The live sandboxes that have been counted.
    counted: BTreeSet<u64>,
}

impl State {
    /// How long a sandbox's workload ran unconfined. `measured` is the kernel's measurement, in nanoseconds.
    pub fn ran_unconfined(&self, sandbox: &Cgroup, measured: u64) -> Duration {
        let pod = self.workloads.pod_at(&sandbox.path);
        let was_only_pause =
            pod.is_some_and(|pod| pod.pause_only_nanos == measured && !pod.has_run_unconfined());
        Duration::from_nanos(if was_only_pause { 0 } else { measured })
    }
}

/// runc and crun run from a sealed copy of themselves. That is a memfd, or a mount that shows as `/` or by its name.
fn is_pause_or_runtime(program: &Path) -> bool {
    let program = program.to_string_lossy();
    ["/pause", "/", "/runc", "/crun"].contains(&&*program)
        || ["/memfd:runc_cloned:", "/memfd:crun_cloned:"].iter().any(|memfd| program.starts_with(memfd))
}

impl Reconciler {
    /// Finishes confining the cgroups that already existed when they were enrolled, if there are any.
    pub(super) fn count_processes(&self) -> Result<()> {
        let (moves, counted) =
            Some(self.pending.lock()).map(|it| (it.moves, it.moves_counted)).unwrap_or_default();
        if moves == counted {
            return Ok(());
        }
        self.dataplane.count_processes()?;
        let (mut ended, bindings) = (self.state().unconfined.counted.clone(), self.dataplane.bindings()?);
        for binding in &bindings {
            ended.remove(&binding.sandbox.id);
            self.review_start(binding)?;
        }
        self.change(|state| Arc::make_mut(&mut state.unconfined).counted.retain(|id| !ended.contains(id)));
        self.pending.lock().moves_counted = moves;
        Ok(self.dataplane.attach_gvisor_filters()?)
    }

    /// Counts the sandbox if the task iterator has found that it ran unconfined.
    pub(super) fn review_start(&self, Binding { sandbox, policy }: &Binding) -> Result<()> {
        let (measured, state) = (self.dataplane.sandbox_state(sandbox.id)?.ran_unconfined, self.state());
        if measured == 0 || state.unconfined.counted.contains(&sandbox.id) {
            return Ok(());
        }
        // Admission holds back a pod's containers, but not its pause container, which is not part of the workload. If
        // such a pod turns out to have run, `review_ended_containers` counts that.
        if let Some(pod) = state.workloads.pod_at(&sandbox.path) {
            if !pod.has_run_unconfined() && pod.pause_only_nanos != measured {
                self.excuse_pause_container(&pod.now.uid, sandbox, measured)?;
            }
            // Since the state was copied, admission may have found only the pause container and let a container
            // start.
            if self
                .state()
                .workloads
                .pod_at(&sandbox.path)
                .is_some_and(|pod| pod.pause_only_nanos == measured)
            {
                return Ok(());
            }
        }
        if let Some(policy) = state.policy(&sandbox.path, *policy)
            && self.change(|state| Arc::make_mut(&mut state.unconfined).counted.insert(sandbox.id))
        {
            self.record_unconfined_start(state.reference(sandbox, policy), Duration::from_nanos(measured));
        }
        Ok(())
    }

    /// Excuses a pod that has no process outside its pause container. A runtime may still be setting that up, and has
    /// no mark if it started before the programs were attached.
    ///
    /// A workload can give its program any name, and under CRI-O a pod may have no pause process, so the cgroup must
    /// not be a container's either. The API server's list of running containers is no guide, as it outlasts a reboot.
    fn excuse_pause_container(&self, uid: &str, sandbox: &Cgroup, measured: u64) -> Result<()> {
        let (cgroups, pids) = (self.dataplane.cgroups(), self.dataplane.workload_processes(sandbox)?);
        let mut containers = BTreeSet::from_iter(pids.iter().flat_map(|&pid| cgroups.cgroup_of(pid)));
        let mut programs = pids.iter().filter_map(|&pid| cgroups.program_of(pid));
        let only = containers.pop_first();
        if containers.is_empty() && programs.all(|program| is_pause_or_runtime(&program)) {
            self.annotate(|workloads| {
                let pod = workloads.pods.get_mut(uid);
                let pod = pod.filter(|pod| !only.as_ref().is_some_and(|cgroup| pod.has_container_at(cgroup)));
                pod.map(|pod| (pod.pause_only_nanos, pod.pause_cgroup) = (measured, only))
            });
        }
        Ok(())
    }

    /// Counts a pod whose supposed pause container has since been reported as one of its own containers.
    pub(super) fn review_pause_container(&self, update: &PodUpdate) {
        let (state, uid) = (self.state(), &update.pod.uid);
        let Some(pod) = state.workloads.pods.get(uid).filter(|pod| !pod.has_run_unconfined()) else { return };
        if pod.pause_cgroup.as_ref().is_some_and(|cgroup| pod.has_container_at(cgroup))
            && let Some(policy) = state.policy_for(uid)
        {
            self.annotate(|workloads| workloads.pods.get_mut(uid).map(|pod| pod.pause_cgroup = None));
            let span = Duration::from_nanos(pod.pause_only_nanos);
            self.record_unconfined_start(SandboxRef::of_pod(&policy.policy.name, &pod.now), span);
        }
    }

    /// Counts a pod whose containers started and ended before it was confined, which the kernel never saw.
    pub(super) fn review_ended_containers(&self, update: &PodUpdate) {
        let (state, uid) = (self.state(), &update.pod.uid);
        let Some(pod) = state.workloads.pods.get(uid).filter(|_| !update.runs.is_empty()) else { return };
        let (booted, reviewed) = (agent_sys::booted_at(), pod.reviewed_until);
        let latest = update.runs.iter().map(|run| run.1).max().max(reviewed);
        self.annotate(|workloads| workloads.pods.get_mut(uid).map(|pod| pod.reviewed_until = latest));
        let was_unconfined = |&&(start, end): &&(Timestamp, Timestamp)| {
            let began_before = |since| start + Duration::from_secs(1) <= since;
            Some(end) > reviewed && start >= booted && pod.confined_since.is_some_and(began_before)
        };
        let spans = update
            .runs
            .iter()
            .filter(was_unconfined)
            .map(|(start, end)| end.duration_since(*start).unsigned_abs());
        if let Some((longest, policy)) = spans.max().zip(state.policy_for(uid)) {
            self.record_unconfined_start(SandboxRef::of_pod(&policy.policy.name, &update.pod), longest);
        }
    }

    pub fn record_unconfined_start(&self, sandbox: SandboxRef, span: Duration) {
        let (seconds, policy) = (span.as_secs_f64(), sandbox.policy.clone());
        tracing::warn!(
            "{} ran unconfined for {seconds:.3} s before policy {policy} applied",
            Printable(&sandbox.title())
        );
        self.change(|state| {
            if let Some(pod) = sandbox.pod.as_ref().and_then(|pod| state.workloads.pods.get_mut(&pod.uid)) {
                // So that the end of the same run is not counted again.
                (pod.confined_since, pod.ran_unconfined_at) = (Some(Timestamp::MIN), Some(Timestamp::now()));
                let message = format!("ran for {seconds:.3} s before policy {policy} confined it");
                let _ =
                    self.pod_notices.send(PodNotice { pod: pod.now.clone(), reason: "NotGated", message });
            }
            let starts = Arc::make_mut(&mut state.unconfined);
            let totals = starts.by_policy.entry(policy).or_default();
            (totals.unguarded_starts, totals.unguarded_seconds) =
                (totals.unguarded_starts + 1, totals.unguarded_seconds + seconds);
            if starts.recent.len() == MAX_RECENT {
                starts.recent.pop_front();
            }
            starts.recent.push_back(Gap { sandbox, seconds });
        });
    }
}
