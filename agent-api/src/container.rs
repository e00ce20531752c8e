//! A container, as its engine describes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ContainerRef {
    pub id: String,
    /// `docker`, `podman` or `kubernetes`. This and the rest are empty while no engine has answered for the id.
    pub engine: String,
    pub name: String,
    pub image: String,
    pub labels: BTreeMap<String, String>,
}

impl ContainerRef {
    pub fn unknown(id: &str) -> Self {
        Self { id: id.to_owned(), ..Self::default() }
    }
}

/// What was asked of the engine. For a runtime with a kernel of its own, the host's /proc cannot tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    /// The engine's name for the OCI runtime.
    pub runtime: String,
    pub privileged: bool,
    /// As in `--user`; empty means root.
    pub user: String,
    pub read_only_root: bool,
    pub added_capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
    pub host_network: bool,
    /// The names of the variables that are not empty. Their values are never kept.
    pub environment: Vec<String>,
    /// Each path on the host, and where it appears inside.
    pub mounts: Vec<(String, String)>,
}
