//! Talks to the API server and, as an NRI plugin, to the node's runtime.
//!
//! Each source is a task, and all send [`WatchEvent`]s down one channel. The object types hold only what Paddock
//! reads, so a pod's environment is never decoded.

mod client;
mod endpoint_slice;
mod error;
mod nri;
mod object;
mod pod;
mod policy;
mod rate_limit;
mod recorder;
mod taint;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod throttle;
mod transport;
mod watch;

use std::{net::IpAddr, path::PathBuf};

use tokio::sync::{mpsc, oneshot};

pub use self::{
    client::Client,
    error::Error,
    pod::{PodSource, PodUpdate, is_pod_uid},
    policy::{Condition, LastGood, PolicyMetadata, PolicyStatus, SandboxPolicy},
    recorder::EventRecorder,
    taint::remove_taint,
    watch::Change,
};
use self::{client::Resource, endpoint_slice::EndpointSlice, pod::Pod, watch::Watch};

const QUEUED_EVENTS: usize = 256;
/// The name of that source.
pub const NRI: &str = "nri";

#[derive(Debug)]
pub enum WatchEvent {
    Pods(Change<PodUpdate>),
    Policies(Change<SandboxPolicy>),
    ApiServers(Change<Vec<IpAddr>>),
    /// The runtime waits for the answer, and an error keeps the pod or container from starting.
    Nri(Vec<NriPod>, oneshot::Sender<Result<(), String>>),
    /// A source's name and its fault. `None` comes once its list has been sent and its watch is open.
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

    /// Starts the watches. They end when the receiver is dropped.
    pub fn watch(client: &Client, node: &str) -> (Self, mpsc::Receiver<WatchEvent>) {
        let (events, receiver) = mpsc::channel(QUEUED_EVENTS);
        Watch::new(client, Resource::PODS, None, &events)
            .fields(&format!("spec.nodeName={node}"))
            .listed_from_cache()
            .spawn(|change| WatchEvent::Pods(change.map(Pod::into_update)));
        // Never from the cache, as a stale list of policies could release pods.
        Watch::new(client, Resource::POLICIES, None, &events).spawn(WatchEvent::Policies);
        Watch::new(client, Resource::ENDPOINT_SLICES, Some("default"), &events)
            .fields("metadata.name=kubernetes")
            .spawn(|change| WatchEvent::ApiServers(change.map(EndpointSlice::into_addresses)));
        (Self(events), receiver)
    }

    /// Call it only once the receiver is being read, as the runtime waits for each answer.
    pub fn start_nri(&self, socket: PathBuf) {
        tokio::spawn(nri::serve(socket, self.0.clone()));
    }
}
