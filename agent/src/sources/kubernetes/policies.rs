//! Builds policies from the SandboxPolicy resources, adapts those from files to the cluster, and writes the
//! resources' statuses.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use agent_api::Printable;
use agent_common::limits;
use agent_kubernetes::{Change, SandboxPolicy};
use agent_policy::{Compiled, Policy, Selection};
use agent_sys::AtomicFile;
use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tracing::{error, warn};

use super::{Cluster, Options, resources::Resources};
use crate::{
    pod_gate::Matches,
    reconciler::{Reconciler, State},
    sources::policy_files::{OwnSecrets, check_host_not_matched},
    state_dir::StateDir,
};

/// The stored resources, with which a daemon can start while the API server is unavailable.
pub const STORED_RESOURCES: &str = "kubernetes/policies.json";
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct File {
    content: Stored,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    resources: Resources,
    api_servers: Vec<IpAddr>,
}

pub enum Input {
    Resources(Change<SandboxPolicy>),
    ApiServers(Change<Vec<IpAddr>>),
    /// Sent after the resources that have this number in `Workloads::arriving`.
    Arrived(u64),
    /// The namespace of a pod on this node.
    Namespace(String),
}

pub struct ClusterPolicies {
    cluster: Cluster,
    node: String,
    networks: Vec<IpNet>,
    state_dir: StateDir,
    inputs: mpsc::UnboundedReceiver<Input>,
    stored: Stored,
    /// Why the latest policies could not be loaded into the kernel, and when.
    failure: Option<(String, Instant)>,
    /// Resources that the daemon could not start with.
    held_back: Vec<SandboxPolicy>,
    /// The namespaces whose DNS search suffixes have been added to the policies that need them.
    namespaces: BTreeSet<String>,
    taint: Option<String>,
    last_arrival: u64,
    /// Whether the daemon marks the containers that it admits, which takes NRI. The gate reads it.
    marks_containers: bool,
}

/// A set of policies, and the resources' verdicts that apply once it is in force.
pub struct Proposal {
    pub policies: Vec<Arc<Compiled>>,
    resources: Resources,
}

impl ClusterPolicies {
    /// Loads the stored resources. Also returns true if there were none, which means that this is the first start.
    pub(super) fn open(
        cluster: Cluster,
        node: &str,
        options: &Options,
        state_dir: StateDir,
        inputs: mpsc::UnboundedReceiver<Input>,
    ) -> (Self, bool) {
        let stored = state_dir.read::<File>(STORED_RESOURCES).map(|file| file.content);
        let is_first_start = stored.is_none();
        let policies = Self {
            cluster,
            node: node.to_owned(),
            networks: options.cluster_network.clone(),
            state_dir,
            inputs,
            stored: stored.unwrap_or_default(),
            failure: None,
            held_back: Vec::new(),
            namespaces: BTreeSet::new(),
            last_arrival: 0,
            taint: options.startup_taint.clone(),
            marks_containers: options.nri_socket.is_some(),
        };
        (policies, is_first_start)
    }

    /// Sets aside all but the last good specs until `changed` is called. Returns whether any was set aside.
    pub fn hold_back_pending(&mut self) -> bool {
        self.held_back = self.stored.resources.take_pending();
        !self.held_back.is_empty()
    }

    /// Resolves when the policies must be rebuilt. Cancel-safe.
    pub async fn changed(&mut self, reconciler: &Reconciler) -> Option<()> {
        let held_back = std::mem::take(&mut self.held_back).into_iter();
        let mut is_due = held_back
            .fold(false, |is_due, object| self.stored.resources.take(Change::Applied(object)) | is_due);
        // All that is waiting goes into one change.
        while let Some(input) =
            if is_due { self.inputs.try_recv().ok() } else { Some(self.inputs.recv().await?) }
        {
            is_due |= match input {
                Input::Arrived(number) => {
                    self.last_arrival = number;
                    if !is_due {
                        self.clear_arrivals(reconciler);
                    }
                    false
                }
                Input::Namespace(name) => {
                    self.namespaces.insert(name.clone()) && needs_suffix(&reconciler.state(), &name)
                }
                input => self.take(input),
            };
        }
        Some(())
    }

    /// Removes the resources that `changed` has consumed from `Workloads::arriving`. Call it once they are in force
    /// or rejected.
    pub fn clear_arrivals(&self, reconciler: &Reconciler) {
        reconciler.annotate(|workloads| workloads.arriving.retain(|&(number, _)| number > self.last_arrival));
    }

    /// Applies an input, and returns whether the policies must be rebuilt.
    pub(super) fn take(&mut self, input: Input) -> bool {
        let mut addresses = match input {
            Input::Resources(change) => return self.stored.resources.take(change),
            Input::ApiServers(Change::Listed(slices)) => slices.concat(),
            Input::ApiServers(Change::Applied(slice)) => slice,
            Input::ApiServers(Change::Deleted(_)) | Input::Namespace(_) | Input::Arrived(_) => Vec::new(),
        };
        // Addresses are kept, because a restarting server briefly leaves the list and must not be reachable when it
        // returns.
        addresses.retain(|address| !self.stored.api_servers.contains(address));
        self.stored.api_servers.extend(&addresses);
        let excess = self.stored.api_servers.len().saturating_sub(limits::API_SERVERS);
        self.stored.api_servers.drain(..excess);
        !addresses.is_empty()
    }

    /// Builds the policies of the files and of the resources, each adapted to this cluster.
    pub fn propose(
        &mut self,
        files: &[Arc<Compiled>],
        secrets: &OwnSecrets,
        state: &State,
    ) -> Result<Proposal> {
        self.namespaces = state.workloads.pods.values().map(|pod| pod.now.namespace.clone()).collect();
        let servers = self.stored.api_servers.iter().copied().chain(self.cluster.client.address());
        let servers = servers.map(|address| (address.into(), "the API server".to_owned()));
        let ranges = self.networks.iter().map(|&range| (range, "the cluster's network".to_owned()));
        let cluster_networks = Vec::from_iter(BTreeSet::from_iter(servers.chain(ranges)));
        let hidden = secrets.with(files.iter().map(|compiled| &compiled.policy));
        let compile = |policy: Policy| {
            let namespaces = self
                .namespaces
                .iter()
                .filter(|namespace| needs_suffix_of(&policy, namespace))
                .cloned()
                .collect();
            Compiled::new(Policy {
                namespaces,
                cluster_networks: cluster_networks.clone(),
                hidden: hidden.clone(),
                ..policy
            })
            .map(Arc::new)
        };
        let mut policies = files.iter().map(|file| compile(file.policy.clone())).collect::<Result<_, _>>()?;
        let resources = self.stored.resources.add_to(&mut policies, |others, policy| {
            check_name_and_limit(others, &policy)?;
            let compiled = compile(policy)?;
            check_host_not_matched(&Selection::new(&[others, &[Arc::clone(&compiled)]].concat())?)
                .map(|()| compiled)
        });
        Ok(Proposal { policies, resources })
    }

    /// Records that a proposal's policies are in force.
    pub fn accept(&mut self, proposal: Proposal) {
        let before = BTreeSet::from_iter(self.stored.resources.rejections());
        (self.stored.resources, self.failure) = (proposal.resources, None);
        let rejections = self.stored.resources.rejections().filter(|it| !before.contains(it));
        rejections.for_each(|rejection| error!("not accepted: {}", Printable(&rejection)));
        Matches::new(self.cluster.client.namespace(), proposal.policies.iter().map(|it| &it.policy))
            .save(&self.state_dir);
        let file = json!({ "content": self.stored, "marks_containers": self.marks_containers });
        self.state_dir.write(STORED_RESOURCES, file, AtomicFile::PRIVATE);
    }

    pub fn reject(&mut self, cause: String) {
        if self.failure.as_ref().is_none_or(|(before, _)| *before != cause) {
            error!("the cluster's policies are not applied: {cause}");
        }
        self.stored.resources.reject_pending(&cause);
        self.failure = Some((cause, Instant::now()));
    }

    pub fn rejections(&self) -> impl Iterator<Item = String> {
        self.failure.iter().map(|(cause, _)| cause.clone()).chain(self.stored.resources.rejections())
    }

    /// Writes the statuses that are due, and removes the startup taint. Returns whether to retry the policies.
    pub async fn sync_cluster(&mut self, reconciler: &Reconciler) -> bool {
        let due = if self.cluster.is_current() {
            self.stored.resources.due(&self.node, Instant::now())
        } else {
            Vec::new()
        };
        for (name, version, status) in due {
            let client = self.cluster.client.clone();
            tokio::spawn(async move {
                // A conflict means that another node was first.
                if let Some(error) = client
                    .set_policy_status(&name, &version, &status)
                    .await
                    .err()
                    .filter(|it| !it.is_conflict())
                {
                    warn!("cannot write the status of {name}: {error}");
                }
            });
        }
        // The taint is removed only once every source is connected, including NRI and the gate.
        let is_connected = self.taint.is_some()
            && self.failure.is_none()
            && self.cluster.faults.borrow().values().all(Option::is_none);
        let is_enforcing =
            is_connected && reconciler.settled().await.is_ok() && reconciler.readiness().is_ok();
        if let Some(key) = self.taint.take_if(|_| is_enforcing) {
            tokio::spawn(agent_kubernetes::remove_taint(self.cluster.client.clone(), self.node.clone(), key));
        }
        self.failure.as_ref().is_some_and(|(_, at)| at.elapsed() > RETRY_AFTER)
    }
}

fn needs_suffix_of(policy: &Policy, namespace: &str) -> bool {
    policy.needs_suffixes() && policy.pods.iter().any(|wanted| wanted.value.reaches(namespace))
}

fn needs_suffix(state: &State, namespace: &str) -> bool {
    state.policies.all.iter().any(|compiled| needs_suffix_of(&compiled.policy, namespace))
}

fn check_name_and_limit(others: &[Arc<Compiled>], policy: &Policy) -> Result<(), agent_policy::Error> {
    match others.iter().find(|other| other.policy.name == policy.name) {
        Some(file) => {
            Err(policy
                .error(policy.position, format_args!("the name is also used in {}", file.policy.source)))
        }
        None if others.len() >= limits::POLICIES => {
            Err(policy.error(None, format_args!("a node takes at most {} policies", limits::POLICIES)))
        }
        None => Ok(()),
    }
}
