//! Each policy's part of the status.

use std::collections::{BTreeSet, HashMap};

use agent_api::{
    ContainerMatchStatus, Counts, Disposition, MatchStatus, Mode, PodMatchStatus, PolicyStatus, ShadowStatus,
};
use agent_common::violation::{Action, Control, Kind, ProxyCounts};
use agent_dataplane::{PolicyCounters, lineage};
use agent_policy::{Policy, Shadow};

use crate::{
    events::Counters,
    reconciler::{Reconciler, Result, Snapshot, State},
};

pub fn of_policies(
    reconciler: &Reconciler,
    snapshot: &Snapshot,
    counters: &Counters,
) -> Result<Vec<PolicyStatus>> {
    let (state, counted) = (&snapshot.state, reconciler.dataplane.policy_counters()?);
    let shadows =
        [state.policies.selection.shadows.clone(), workload_shadows(reconciler, snapshot)?].concat();
    let mut governed = HashMap::<_, Vec<&str>>::new();
    for sandbox in &snapshot.sandboxes {
        governed.entry(sandbox.policy.key()).or_default().push(&sandbox.cgroup.path);
    }
    let mut names = BTreeSet::new();
    let policies =
        state.in_force().chain(state.workloads.past_runs.values()).filter(|it| names.insert(&it.policy.name));
    let statuses = policies.map(|compiled| {
        let (policy, governed) =
            (&compiled.policy, governed.get(&compiled.key()).map_or(&[][..], Vec::as_slice));
        let counted = counted.get(&compiled.settings.ledger).unwrap_or(&PolicyCounters::ZERO);
        let is_possible = |kind: Kind, action| {
            let control = kind.labels().0;
            (policy.modes.of(control) == Mode::Audit) == (action == Action::Audited)
                && (control != Control::Exec || !policy.exec.is_unset())
        };
        let shadows = shadows.iter().filter(|shadow| shadow.policy == policy.name);
        PolicyStatus {
            name: policy.name.clone(),
            source: policy.source.clone(),
            modes: policy.modes,
            matches: cgroup_matches(policy, governed),
            container_matches: container_matches(state, policy, governed),
            pod_matches: pod_matches(state, policy, governed),
            shadowed: shadows
                .map(|shadow| ShadowStatus { cgroup: shadow.cgroup.clone(), by: shadow.by.clone() })
                .collect(),
            resolvers: compiled.resolution.addresses.clone(),
            resolver_warning: compiled.resolution.warning.clone(),
            responses: counters.responses.get(&policy.name).cloned().unwrap_or_default(),
            proxy_requests: requests(&counted.proxy)
                .filter(|_| policy.needs_proxy() || counted.proxy != ProxyCounts::ZERO)
                .collect(),
            credentials: Vec::new(),
            gaps: state.unconfined.by_policy.get(&policy.name).copied().unwrap_or_default(),
            counts: Counts::new(&counted.total(), is_possible),
        }
    });
    Ok(statuses.collect())
}

/// The proxy's request counts, by action.
fn requests(counted: &ProxyCounts) -> impl Iterator<Item = (String, u64)> {
    let refused =
        |&action: &Action| (action.name(), counted.violations.iter().map(|kind| kind[action as usize]).sum());
    let all = Action::ALL.iter().map(refused).chain([(Disposition::Allowed.name(), counted.allowed)]);
    all.map(|(action, count)| (action.to_owned(), count))
}

fn cgroup_matches(policy: &Policy, governed: &[&str]) -> Vec<MatchStatus> {
    // For each path, the sandboxes below it and those at it.
    let mut counts = HashMap::<&str, [usize; 2]>::new();
    for &sandbox in governed.iter().filter(|_| !policy.selectors.is_empty()) {
        lineage(sandbox).for_each(|path| counts.entry(path).or_default()[usize::from(path == sandbox)] += 1);
    }
    let statuses = policy.selectors.iter().map(|selector| {
        let [below, at] = counts.get(selector.value.path.as_str()).copied().unwrap_or_default();
        MatchStatus {
            cgroup: selector.value.to_string(),
            sandboxes: below + if selector.value.each_child { 0 } else { at },
        }
    });
    statuses.collect()
}

fn container_matches(state: &State, policy: &Policy, governed: &[&str]) -> Vec<ContainerMatchStatus> {
    let containers = Vec::from_iter(governed.iter().filter_map(|path| state.workloads.container_at(path)));
    let statuses = policy.containers.iter().map(|wanted| ContainerMatchStatus {
        container: wanted.value.to_string(),
        sandboxes: containers
            .iter()
            .filter(|it| it.formerly.iter().chain([&it.now]).any(|it| wanted.value.matches(it)))
            .count(),
    });
    statuses.collect()
}

fn pod_matches(state: &State, policy: &Policy, governed: &[&str]) -> Vec<PodMatchStatus> {
    let pods = Vec::from_iter(governed.iter().filter_map(|path| state.workloads.pod_at(path)));
    let statuses = policy.pods.iter().map(|wanted| {
        let matches = |pod: &&&crate::workloads::Pod| {
            pod.placed_by
                .iter()
                .chain([&pod.now.labels])
                .any(|labels| wanted.value.matches(&pod.now.namespace, labels))
        };
        PodMatchStatus { pod: wanted.value.to_string(), sandboxes: pods.iter().filter(matches).count() }
    });
    statuses.collect()
}

/// Finds the policies that are shadowed on containers and pods. Which of two such matches loses shows only on a
/// running workload.
fn workload_shadows(
    reconciler: &Reconciler,
    Snapshot { state, sandboxes, .. }: &Snapshot,
) -> Result<Vec<Shadow>> {
    let (selection, mut shadows) = (&state.policies.selection, Vec::new());
    if state.policies.all.len() < 2 {
        return Ok(shadows);
    }
    let by_path = HashMap::<_, _>::from_iter(
        sandboxes.iter().map(|it| (it.cgroup.path.as_str(), &it.policy.policy.name)),
    );
    for (id, cgroup) in reconciler.workload_cgroups(state)? {
        let Some(&winner) = lineage(&cgroup.path).find_map(|path| by_path.get(path)) else { continue };
        let aliases =
            state.workloads.containers.get(&id).map(|container| container.aliases()).unwrap_or_default();
        let pod = state.workloads.pods.get(&id).into_iter();
        let by_labels = pod.flat_map(|pod| selection.matching_pod(&pod.now.namespace, &pod.now.labels));
        let claims = selection
            .matching_container(&aliases)
            .chain(by_labels)
            .chain(selection.covering(&cgroup.path).map(|it| it.1));
        // A policy that has handed a pod over is not shadowed.
        let losers =
            claims.map(|it| &it.policy).filter(|it| it.name != *winner && !it.hand_over_to.contains(winner));
        for name in BTreeSet::from_iter(losers.map(|policy| &policy.name)) {
            shadows.push(Shadow { policy: name.clone(), cgroup: cgroup.path.clone(), by: winner.clone() });
        }
    }
    Ok(shadows)
}
