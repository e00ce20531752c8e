//! What the daemon does on a Kubernetes node that cannot enforce. If it exited, nothing would stop or report the pods
//! that a policy matches. So it runs on without programs, and never becomes ready.

use std::{collections::HashMap, sync::Arc, time::Duration};

use agent_dataplane::{Dataplane, DeliveryCounters, Kernel, Owner, Unavailable};
use agent_kubernetes::EventRecorder;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tracing::{error, info};

use super::components::Platform;
use crate::{reconciler::Reconciler, workloads};

/// The API server deletes an Event after an hour.
const REPEAT_EVENTS_AFTER: Duration = Duration::from_mins(20);
const CHECK_EVERY: Duration = Duration::from_mins(1);

/// `has_earlier_programs` says that an earlier daemon's programs are still pinned.
pub fn platform(error: &anyhow::Error, has_earlier_programs: bool) -> Platform {
    error!("this node cannot enforce: {error:#}");
    // A verifier's log follows the first line.
    let mut cause = format!("{error:#}").lines().next().unwrap_or_default().to_owned();
    if has_earlier_programs {
        cause += ". An earlier daemon's programs are still loaded, for the pods that it knew";
    }
    let unavailable = Unavailable::new(cause);
    Platform {
        self_test: unavailable.self_test(),
        delivery: DeliveryCounters::in_memory(),
        cgroups: unavailable.cgroups.clone(),
        own_cgroup: agent_dataplane::cgroup_of("self").unwrap_or_default(),
        shared_directory: agent_sys::TRUST_DIR.into(),
        dataplane: Arc::new(unavailable),
        has_earlier_programs,
    }
}

/// Resolves once the programs load after all. It tries as often as the kubelet would restart a crashing container.
pub async fn until_programs_load() {
    for failures in 1.. {
        sleep(10 * agent_sys::backoff(failures)).await;
        match spawn_blocking(|| Kernel::open(Owner::Daemon).map(drop).map_err(|error| error.to_string()))
            .await
        {
            Ok(Ok(())) => return info!("this node can enforce now, so the daemon exits to be restarted"),
            Ok(Err(cause)) => {
                error!("this node cannot enforce: {}", cause.lines().next().unwrap_or_default())
            }
            Err(panic) => error!("this node cannot enforce: {panic}"),
        }
    }
}

/// Posts the cause as an Event on Paddock's own pod, and on each matched pod that has run.
pub async fn post_events(reconciler: Arc<Reconciler>, recorder: EventRecorder, cause: String) {
    let (mut changes, mut posted) = (reconciler.watch(), HashMap::<String, Instant>::new());
    loop {
        let state = changes.borrow_and_update().clone();
        let pods = &state.workloads.pods;
        posted.retain(|uid, at| pods.contains_key(uid) && at.elapsed() < REPEAT_EVENTS_AFTER);
        let own = pods
            .values()
            .filter(|pod| {
                workloads::is_paddocks(&pod.now.namespace, &pod.now.labels, &state.identity.namespace)
            })
            .map(|pod| (pod, "CannotEnforce", format!("this node cannot enforce: {cause}")));
        let have_run =
            state.matched_pods().filter(|(pod, _)| !pod.running.is_empty() || pod.has_run_unconfined());
        let matched = have_run.map(|(pod, policy)| {
            (
                pod,
                "NotConfined",
                format!("policy {policy} matches this pod, but its node cannot enforce: {cause}"),
            )
        });
        for (pod, reason, message) in own.chain(matched) {
            posted.entry(pod.now.uid.clone()).or_insert_with(|| {
                recorder.post(&pod.now, reason, || message);
                Instant::now()
            });
        }
        drop(timeout(CHECK_EVERY, changes.changed()).await);
    }
}
