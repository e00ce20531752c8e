//! Asks for the admission of a pod that the runtime is about to start, or to start a container in.

use std::{sync::Arc, time::Duration};

use agent_api::Injection;
use agent_kubernetes::NriPod;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{
    proxy::ProxyService,
    reconciler::{Reconciler, Result},
    workloads::slice_path,
};

/// How long to wait for a policy that arrived just before its pod. The runtime drops a plugin after two seconds.
const POLICY_WAIT: Duration = Duration::from_millis(500);

/// Returns what to add to the container, if one is starting.
pub async fn admit(
    reconciler: Arc<Reconciler>,
    proxy: Arc<ProxyService>,
    pods: Vec<NriPod>,
) -> Result<Option<Injection>, String> {
    let starting = || pods.iter().filter(|pod| pod.starts_in.is_some()).map(|pod| &pod.update.pod.uid);
    // After the timeout the pod is refused, and the kubelet tries again.
    drop(
        timeout(
            POLICY_WAIT,
            reconciler.watch().wait_for(|state| !starting().any(|uid| state.awaits_policy(uid))),
        )
        .await,
    );
    let admitted = spawn_blocking(move || admit_starting(&reconciler, &proxy, &pods)).await;
    admitted.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
}

/// The runtime starts one pod or container at a time.
fn admit_starting(
    reconciler: &Reconciler,
    proxy: &ProxyService,
    pods: &[NriPod],
) -> anyhow::Result<Option<Injection>> {
    let starting = pods.iter().find_map(|pod| Some((&pod.update, pod.starts_in.as_ref()?)));
    let Some((update, given)) = starting else { return Ok(None) };
    let uid = &update.pod.uid;
    let cgroup = locate(reconciler, uid, given)?;
    if cgroup.is_none() && reconciler.state().policy_for(uid).is_none() {
        return Ok(None);
    }
    reconciler.admit(Some(uid), cgroup.as_deref())?;
    match reconciler.policy_of(uid, cgroup.as_deref()) {
        Some(compiled) if !update.containers.is_empty() => Ok(proxy.injection(&compiled.policy)?),
        _ => Ok(None),
    }
}

/// The path of the cgroup that the runtime names. `None` for one of the pod's own that the kubelet has yet to create.
fn locate(reconciler: &Reconciler, uid: &str, given: &str) -> Result<Option<String>> {
    let (state, name) = (reconciler.state(), given.rsplit('/').next().unwrap_or_default());
    for path in [given.to_owned(), slice_path(name)] {
        if path.starts_with('/') && reconciler.dataplane.cgroups().get(&path)?.is_some() {
            return Ok(Some(path));
        }
    }
    if state.policy_for(uid).is_none() || !state.cgroup_names(uid).iter().any(|own| own == name) {
        return Ok(Some(given.to_owned()));
    }
    // A kubelet in a cgroup namespace gives a path relative to that namespace.
    Ok(reconciler.find_cgroup(uid)?.map(|cgroup| cgroup.path))
}
