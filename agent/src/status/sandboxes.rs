//! Each sandbox's part of the status.

use std::collections::BTreeMap;

use agent_api::{ContainerRef, Counts, PodContainerStatus, SandboxStatus};
use agent_common::violation::Control;

use crate::{
    events::Counters,
    reconciler::{Reconciler, Result, Sandbox, Snapshot},
    workloads::Pod,
};

pub fn of_all(
    reconciler: &Reconciler,
    snapshot: &Snapshot,
    counters: &Counters,
) -> Result<Vec<SandboxStatus>> {
    let (state, restraints) = (&snapshot.state, reconciler.dataplane.restraints()?);
    let status = |Sandbox { cgroup, policy }: &Sandbox| {
        let (counted, coverage) =
            (reconciler.dataplane.sandbox_state(cgroup.id)?, reconciler.coverage(state, cgroup)?);
        let (modes, pod) = (policy.policy.modes, state.workloads.pod_at(&cgroup.path));
        let holds = |&control: &Control| {
            (control.name().to_owned(), coverage.holds(control, modes.of(control), &state.health.self_test))
        };
        let has_rules = |control: &&Control| **control != Control::Exec || policy.needs_exec_hooks();
        let unconfined = state.ran_unconfined(cgroup, counted.ran_unconfined);
        Ok(SandboxStatus {
            sandbox: state.reference(cgroup, policy),
            modes,
            gated: unconfined.is_zero(),
            unguarded_seconds: unconfined.as_secs_f64(),
            controls: Control::ALL.iter().filter(has_rules).map(holds).collect(),
            kernel: coverage.kernel().map(str::to_owned),
            caveat: coverage.caveat().or_else(|| caveat(pod).map(str::to_owned)),
            findings: None,
            restraints: reconciler.restraints(cgroup, restraints.get(&cgroup.id).copied().unwrap_or(0)),
            containers: pod.map(|pod| containers(pod, counters)).unwrap_or_default(),
            processes: counted.processes,
            counts: Counts::new(&counters.total(cgroup.id, counted.tally), |_, _| false),
        })
    };
    snapshot.sandboxes.iter().map(status).collect()
}

pub fn add_caveat(entry: &mut SandboxStatus, caveat: String) {
    entry.caveat = Some(Vec::from_iter(entry.caveat.take().into_iter().chain([caveat])).join("; "));
}

fn caveat(pod: Option<&Pod>) -> Option<&'static str> {
    pod?.is_held.then_some("its labels have changed, and match no policy that this one lists in handOverTo")
}

/// The status of the pod's latest container of each name.
fn containers(pod: &Pod, counters: &Counters) -> Vec<PodContainerStatus> {
    let status = |(name, container): (&String, &ContainerRef)| PodContainerStatus {
        container: container.clone(),
        violations: counters
            .containers
            .get(&pod.now.uid)
            .and_then(|by_name| by_name.get(name))
            .copied()
            .unwrap_or(0),
    };
    BTreeMap::from_iter(pod.containers.iter().map(|container| (&container.name, container)))
        .into_iter()
        .map(status)
        .collect()
}
