//! Takes the start-up taint off the node.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::api::{Api, Error, Verb};

pub async fn remove_taint(api: Arc<Api>, node: String, key: String) {
    for failures in 1.. {
        match try_to_remove(&api, &node, &key).await {
            Ok(()) => return,
            Err(error) => tracing::warn!("cannot take the taint {key} off the node: {error}"),
        }
        sleep(agent_sys::backoff(failures)).await;
    }
}

async fn try_to_remove(api: &Api, node: &str, key: &str) -> Result<(), Error> {
    let route = format!("/api/v1/nodes/{node}");
    let node: Value = api.ask("nodes", Verb::Get, &route).await?;
    let taints = node["spec"]["taints"].as_array().map_or(&[][..], Vec::as_slice);
    // The test fails the patch if another controller has changed the list meanwhile.
    let steps = (0..taints.len()).rev().filter(|&at| taints[at]["key"] == key).flat_map(|at| {
        let path = format!("/spec/taints/{at}");
        [
            json!({ "op": "test", "path": format!("{path}/key"), "value": key }),
            json!({ "op": "remove", "path": path }),
        ]
    });
    let steps = Vec::from_iter(steps);
    if !steps.is_empty() {
        api.ask::<Value>("nodes", Verb::Patch(&steps.into()), &route).await?;
        tracing::info!("took the taint {key} off the node");
    }
    Ok(())
}
