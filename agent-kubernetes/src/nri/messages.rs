//! The fields of ttrpc's and NRI's messages that Paddock uses.

use std::collections::BTreeMap;

use agent_api::PodRef;
use prost::Message;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Status {
    /// A gRPC status code.
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct RegisterPluginRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Two digits, which order the plugins.
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Message)]
pub struct ConfigureResponse {
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Clone, Copy)]
pub enum Event {
    RunPodSandbox = 1,
    RemovePodSandbox = 3,
    CreateContainer = 4,
}

impl ConfigureResponse {
    pub fn subscribing_to(events: &[Event]) -> Self {
        Self { events: events.iter().map(|&event| 1 << (event as i32 - 1)).sum() }
    }
}

#[derive(Message)]
pub struct SynchronizeRequest {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub containers: Vec<Container>,
    #[prost(bool, tag = "3")]
    pub has_more: bool,
}

#[derive(Message)]
pub struct SynchronizeResponse {
    #[prost(bool, tag = "2")]
    pub has_more: bool,
}

/// The request of `RunPodSandbox`, `RemovePodSandbox` and `CreateContainer`.
#[derive(Message)]
pub struct StartRequest {
    #[prost(message, optional, tag = "1")]
    pub pod: Option<Pod>,
    #[prost(message, optional, tag = "2")]
    pub container: Option<Container>,
}

/// Older runtimes send this in place of `RunPodSandbox` and `RemovePodSandbox`.
#[derive(Message)]
pub struct StateChange {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, optional, tag = "2")]
    pub pod: Option<Pod>,
}

#[derive(Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(message, optional, tag = "8")]
    pub linux: Option<LinuxPod>,
}

impl Pod {
    pub fn reference(&self) -> PodRef {
        let mut labels = self.labels.clone();
        // The kubelet and containerd add these.
        labels.retain(|key, _| !key.starts_with("io.kubernetes.") && !key.starts_with("io.cri-containerd."));
        let [uid, namespace, name] = [&self.uid, &self.namespace, &self.name].map(String::clone);
        PodRef { uid, namespace, name, owner: String::new(), labels }
    }

    pub fn cgroup(&self) -> &str {
        self.linux.as_ref().map_or("", |linux| &linux.cgroup)
    }
}

#[derive(Message)]
pub struct LinuxPod {
    #[prost(string, tag = "3")]
    pub cgroup: String,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub pod: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    /// Each entry is `NAME=VALUE`, and may be a secret.
    #[prost(string, repeated, tag = "8")]
    pub env: Vec<String>,
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
}

#[derive(Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Message)]
pub struct CreateContainerResponse {
    #[prost(message, optional, tag = "1")]
    pub adjustment: Option<Adjustment>,
}

#[derive(Message)]
pub struct Adjustment {
    #[prost(btree_map = "string, string", tag = "2")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<KeyValue>,
}
