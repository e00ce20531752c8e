//! A Kubernetes pod, and the status of the daemon's connection to its cluster.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodRef {
    pub uid: String,
    /// This field and those below are empty until the API server or the runtime has reported the pod.
    pub namespace: String,
    pub name: String,
    /// Its controller, such as `Job/nightly`.
    pub owner: String,
    pub labels: Labels,
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.is_empty() {
            true => f.write_str(&self.uid),
            false => write!(f, "{}/{}", self.namespace, self.name),
        }
    }
}

/// The status of the Kubernetes clients. The counters start with the daemon.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterStatus {
    /// Each watch, NRI and the gate, with its current error if it has one.
    pub sources: BTreeMap<String, Option<String>>,
    /// The ways in which a matched pod could start unconfined on this node.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Requests to the API server, by resource and verb.
    pub requests: BTreeMap<String, BTreeMap<String, u64>>,
    pub watches_expired: u64,
    /// Kubernetes Events that exceeded the rate limit, or that the API server did not accept.
    pub events_withheld: u64,
}
