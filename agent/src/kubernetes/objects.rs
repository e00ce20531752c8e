//! The parts of the API server's objects that Paddock reads.

use std::net::IpAddr;

use agent_api::{Labels, PodRef};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::discovery::PodNews;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    pub generation: u64,
    pub resource_version: String,
    namespace: String,
    labels: Labels,
    annotations: Annotations,
    owner_references: Vec<Owner>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    runtime_class_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    image: String,
    /// With the runtime's name as a scheme.
    #[serde(rename = "containerID")]
    id: String,
    state: State,
    last_state: State,
}

#[derive(Default, Deserialize)]
struct State {
    running: Option<Value>,
    terminated: Option<Run>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
}

impl PodObject {
    pub fn news(self) -> PodNews {
        let Metadata { name, uid, namespace, labels, annotations, owner_references, .. } = self.metadata;
        let owner = owner_references.iter().find(|owner| owner.controller).or(owner_references.first());
        let owner = owner.map(|owner| format!("{}/{}", owner.kind, owner.name)).unwrap_or_default();
        let mut news = PodNews {
            pod: PodRef { uid, namespace, name, owner, labels },
            runtime_class: self.spec.runtime_class_name,
            is_static: annotations.mirror.is_some(),
            ..PodNews::default()
        };
        let PodStatus { init_container_statuses, container_statuses, ephemeral_container_statuses } =
            self.status;
        for container in
            [init_container_statuses, container_statuses, ephemeral_container_statuses].into_iter().flatten()
        {
            let runs = [container.last_state.terminated, container.state.terminated].into_iter().flatten();
            news.runs.extend(runs.filter_map(|run| run.started_at.zip(run.finished_at)));
            if let Some((_, id)) = container.id.split_once("://") {
                news.containers.push(PodNews::container(id, &container.name, &container.image));
                news.running.extend(container.state.running.map(|_| id.to_owned()));
            }
        }
        news
    }
}

#[derive(Deserialize)]
pub struct EndpointSlice {
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

impl EndpointSlice {
    pub fn addresses(self) -> Vec<IpAddr> {
        let endpoints = self.endpoints.into_iter().flatten();
        endpoints.flat_map(|endpoint| endpoint.addresses).flat_map(|address| address.parse()).collect()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PolicyObject {
    pub metadata: Metadata,
    pub spec: Value,
    #[serde(deserialize_with = "or_nothing")]
    pub status: PolicyState,
}

/// One odd status must not keep all policies from being read.
fn or_nothing<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<PolicyState, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(deserializer)?).unwrap_or_default())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyState {
    pub conditions: Vec<Condition>,
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_good: Option<LastGood>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: u64,
    pub last_transition_time: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastGood {
    pub generation: u64,
    /// As JSON, since a patch would merge an object with the one before it.
    pub spec: String,
}
