//! Admission for `paddock hook` and `paddock wrap`, which may know only a container's id. This identifies the workload,
//! waiting for its engine or the API server if necessary, and then asks the reconciler to admit it.

use std::{sync::Arc, time::Duration};

use agent_api::EngineState;
use agent_dataplane::lineage;
use agent_policy::Compiled;
use anyhow::{Result, anyhow, bail};
use tokio::task::spawn_blocking;

use crate::{
    reconciler::{Reconciler, State},
    workloads::pod_uid,
};

/// How long to wait for the workload to be reported. An engine sends its event before it calls the runtime, so this
/// expires only if something is wrong.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for a policy that arrived just before its pod.
const POLICY_WAIT: Duration = Duration::from_secs(10);

/// Whether enough is known of a container to say which policy it gets.
fn is_described(state: &State, id: &str) -> bool {
    let (selection, workloads) = (&state.policies.selection, &state.workloads);
    let Some(container) = workloads.containers.get(id).filter(|known| known.kept_under.is_none()) else {
        return !selection.matches_containers();
    };
    // Its labels and image never change, but it may have been renamed while its engine was unavailable.
    state.policy_for(id).is_some()
        || !selection.matches_container_names()
        || workloads
            .engines
            .iter()
            .any(|engine| engine.socket == container.socket && engine.state == EngineState::Connected)
}

#[derive(Default)]
pub struct Start {
    pub id: String,
    pub pid: Option<u32>,
    /// The cgroup that its spec asks for.
    pub cgroup: Option<String>,
    /// Its engine's record of it has just been stored, so it is no pod and nothing more is to be waited for.
    pub is_described: bool,
}

/// Returns the container's policy, if it has one.
pub async fn admit(reconciler: Arc<Reconciler>, start: Start) -> Result<Option<Arc<Compiled>>> {
    let Start { id: container, pid, cgroup: planned, is_described: is_recorded } = start;
    let dataplane = Arc::clone(&reconciler.dataplane);
    let cgroup = match pid {
        Some(pid) => Some(spawn_blocking(move || dataplane.cgroups().cgroup_of(pid)).await??),
        None => None,
    };
    let pod =
        match (reconciler.state().policies.selection.for_pods().next().filter(|_| !is_recorded), &cgroup) {
            (None, _) => None,
            (Some(_), Some(cgroup)) => lineage(cgroup).find_map(pod_uid),
            (Some(_), None) => bail!("the wrapper cannot tell which pod it is in; use `paddock hook`"),
        };
    let is_known = |state: &State| {
        pod.as_ref().map_or_else(
            || is_recorded || is_described(state, &container),
            |uid| state.workloads.pods.contains_key(uid),
        )
    };
    if tokio::time::timeout(WAIT_TIMEOUT, reconciler.watch().wait_for(is_known)).await.is_err() {
        let engines = Vec::from_iter(reconciler.state().workloads.engines.iter().map(ToString::to_string));
        return Err(match pod {
            Some(_) => anyhow!("its pod has not been reported to the daemon"),
            None => anyhow!("no container engine has reported it to the daemon ({})", engines.join("; ")),
        });
    }
    if let Some(uid) = &pod {
        drop(
            tokio::time::timeout(POLICY_WAIT, reconciler.watch().wait_for(|state| !state.awaits_policy(uid)))
                .await,
        );
    }
    let workload = pod.unwrap_or(container);
    let policy = reconciler.policy_of(&workload, cgroup.as_deref().or(planned.as_deref()));
    // No policy can match it, so it may start even while the daemon is not ready.
    if policy.is_none() && cgroup.is_none() && planned.is_some() {
        return Ok(None);
    }
    spawn_blocking(move || reconciler.admit(Some(&workload), cgroup.as_deref())).await??;
    Ok(policy)
}
