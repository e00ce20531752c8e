//! The client of the Kubernetes API server, and the NRI plugins for the node's container runtime.
//!
//! Each source (a watch, or NRI) is a task, and all send [`WatchEvent`]s on one channel. The object types hold only the
//! fields that Paddock reads, so a pod's environment is never decoded from the API server.

mod client;
mod endpoint_slice;
mod error;
mod node_label;
mod nri;
mod object;
mod pod;
mod policy;
mod rate_limit;
mod recorder;
mod secret;
mod taint;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;
mod watch;

use std::{net::IpAddr, path::PathBuf};

use agent_api::Injection;
use tokio::sync::{mpsc, oneshot};

pub use self::{
    client::Client,
    error::Error,
    node_label::label_node,
    nri::{GATE_FILE_NAME, Gatekeeper, serve_gate},
    pod::{PodSource, PodUpdate, is_pod_uid},
    policy::{Condition, LastGood, PolicyMetadata, PolicyStatus, SandboxPolicy},
    recorder::EventRecorder,
    secret::{SecretUpdate, SecretWatch},
    taint::remove_taint,
    watch::Change,
};
use self::{client::Resource, endpoint_slice::EndpointSlice, pod::Pod, watch::Watch};

const QUEUED_EVENTS: usize = 256;
/// The NRI source's name in `WatchEvent::SourceState`.
pub const NRI: &str = "nri";

#[derive(Debug)]
pub enum WatchEvent {
    Pods(Change<PodUpdate>),
    Policies(Change<SandboxPolicy>),
    ApiServers(Change<Vec<IpAddr>>),
    /// Pods reported through NRI. The runtime waits for the reply, and an error keeps the pod or container from
    /// starting. Otherwise the reply has what to add to the container, if one is starting.
    Nri(Vec<NriPod>, oneshot::Sender<Result<Option<Injection>, String>>),
    /// A source's name and its current error. The error is `None` once its list has been sent and its watch is open.
    SourceState(&'static str, Option<String>),
}

/// A pod as the runtime reports it.
#[derive(Debug)]
pub struct NriPod {
    pub update: PodUpdate,
    /// The pod's cgroup, if one of its containers is about to start there.
    pub starts_in: Option<String>,
}

/// The sources of one node.
pub struct Sources(mpsc::Sender<WatchEvent>);

impl Sources {
    pub const WATCHED: [&str; 3] =
        [Resource::PODS.plural, Resource::POLICIES.plural, Resource::ENDPOINT_SLICES.plural];

    pub const WATCHED_BY_GATE: [&str; 2] = [Resource::PODS.plural, Resource::POLICIES.plural];

    /// Starts the watches. They end when the receiver is dropped.
    pub fn watch(client: &Client, node: &str) -> (Self, mpsc::Receiver<WatchEvent>) {
        let (Self(events), receiver) = Self::watch_for_gate(client, node);
        Watch::new(client, Resource::ENDPOINT_SLICES, Some("default"), &events)
            .fields("metadata.name=kubernetes")
            .spawn(|change| WatchEvent::ApiServers(change.map(EndpointSlice::into_addresses)));
        (Self(events), receiver)
    }

    /// Starts only the watches of the node's pods and of the policies.
    pub fn watch_for_gate(client: &Client, node: &str) -> (Self, mpsc::Receiver<WatchEvent>) {
        let (events, receiver) = mpsc::channel(QUEUED_EVENTS);
        Watch::new(client, Resource::PODS, None, &events)
            .fields(&format!("spec.nodeName={node}"))
            .listed_from_cache()
            .spawn(|change| WatchEvent::Pods(change.map(Pod::into_update)));
        // Policies are never listed from the watch cache, as a stale list could leave pods unconfined.
        Watch::new(client, Resource::POLICIES, None, &events).spawn(WatchEvent::Policies);
        (Self(events), receiver)
    }

    /// Starts the NRI plugin. Start reading the receiver first, because the runtime waits for each reply.
    pub fn start_nri(&self, socket: PathBuf) {
        tokio::spawn(nri::serve(socket, self.0.clone()));
    }
}
