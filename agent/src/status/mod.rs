//! Builds the daemon's status from a snapshot. The cost is linear in the number of sandboxes, and building it blocks
//! nothing else.

pub mod findings;
mod policies;
mod sandboxes;

use std::collections::BTreeMap;

use agent_api::{ContainerRef, ControlState, NotCovered, Status};
use anyhow::Result;

pub use self::policies::of_policies;
use crate::{
    engines,
    events::{Counters, SinkStatus},
    reconciler::{Reconciler, State},
};

/// What the daemon's other components report about themselves.
pub struct ComponentStatus {
    pub counters: Counters,
    /// By the name of their policy.
    pub credentials: BTreeMap<String, Vec<agent_api::CredentialStatus>>,
    /// By the id of the sandbox's cgroup.
    pub proxy_faults: BTreeMap<u64, String>,
    pub sinks: SinkStatus,
    pub policy_rejected: Option<String>,
    pub kubernetes: Option<agent_api::ClusterStatus>,
    pub faults: BTreeMap<String, Option<String>>,
    pub requests: Vec<agent_api::AccessRequest>,
}

pub fn build(
    reconciler: &Reconciler,
    findings: &findings::Findings,
    components: ComponentStatus,
) -> Result<Status> {
    let ComponentStatus {
        counters,
        mut credentials,
        mut proxy_faults,
        sinks,
        policy_rejected,
        kubernetes,
        faults,
        requests,
    } = components;
    let (snapshot, node) = (reconciler.snapshot()?, reconciler.dataplane.node_counters()?);
    let (state, mut not_covered) = (&snapshot.state, reconciler.not_covered(&snapshot)?);
    let mut sandboxes = sandboxes::of_all(reconciler, &snapshot, &counters)?;
    findings.add_to(&mut sandboxes);
    for entry in &mut sandboxes {
        if let Some(fault) = entry.sandbox.id.cgroup().and_then(|id| proxy_faults.remove(&id)) {
            sandboxes::add_caveat(entry, fault);
        }
    }
    for entry in sandboxes
        .iter()
        .filter(|entry| entry.controls.values().all(|&holds| holds == ControlState::NotCovered))
    {
        not_covered.push(NotCovered {
            sandbox: entry.sandbox.clone(),
            cause: entry.caveat.clone().unwrap_or_default(),
        });
    }
    let (self_test, not_ready) = (&state.health.self_test, reconciler.readiness().err());
    let mut policies = of_policies(reconciler, &snapshot, &counters)?;
    policies
        .iter_mut()
        .for_each(|policy| policy.credentials = credentials.remove(&policy.name).unwrap_or_default());
    Ok(Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        node: agent_sys::node_name(),
        ready: not_ready.is_none(),
        not_ready,
        cannot_enforce: reconciler.dataplane.cannot_enforce().map(str::to_owned),
        faults,
        proven_at: self_test.time,
        backend: reconciler.dataplane.backend().map_or("", |backend| backend.name()).to_owned(),
        skipped_runs: node.skipped_runs,
        fork_counter: self_test.fork_counter().to_owned(),
        controls: self_test.controls(),
        hooks_repaired: state.health.hooks_repaired,
        failed_inserts: node.failed_inserts,
        policies,
        policy_rejected,
        sandboxes,
        grants: reconciler.grant_statuses(state)?,
        requests,
        events_lost: node.events_lost.into_iter().chain(sinks.events_lost).collect(),
        activity_lost: counters.activity_lost,
        engines: state.workloads.engines.to_vec(),
        start_warnings: start_warnings(state),
        not_covered,
        gaps: state.unconfined.recent.iter().cloned().collect(),
        journal: Some(sinks.journal),
        otlp: sinks.otlp,
        alerts: sinks.alerts,
        kubernetes,
    })
}

fn start_warnings(state: &State) -> Vec<String> {
    if !state.policies.selection.matches_containers() {
        return Vec::new();
    }
    let seen = state.workloads.last_not_held.iter().map(|ContainerRef { engine, name, .. }| {
        format!("the {engine} container {name} started without the runtime wrapper or the OCI hook")
    });
    engines::warnings().into_iter().chain(seen).collect()
}
