//! A pod of Kubernetes, and how the daemon stands with its cluster.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodRef {
    pub uid: String,
    /// This and the rest are empty while neither the API server nor the runtime has told of the pod.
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

/// The counts are since the daemon started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterStatus {
    /// Each watch, and NRI, with what is wrong with it.
    pub sources: BTreeMap<String, Option<String>>,
    /// By resource and verb.
    pub requests: BTreeMap<String, BTreeMap<String, u64>>,
    pub watches_expired: u64,
    /// Kubernetes Events that were over the rate, or that the API server did not take.
    pub events_withheld: u64,
}
