//! Makes policies of the SandboxPolicy resources, fits those of the files to the cluster, and reports back to it.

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
use agent_sys::WholeFile;
use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tracing::{error, warn};

use super::{Cluster, Options, resources::Resources};
use crate::{
    reconciler::{Reconciler, State},
    sources::policy_files::{OwnSecrets, spare_the_host},
    state_dir::StateDir,
};

/// So that a daemon can start while the API server is away.
const FILE: &str = "kubernetes/policies.json";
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
    /// It follows the resources that have this number in `Workloads::arriving`.
    Arrived(u64),
    /// That of a pod on this node.
    Namespace(String),
}

pub struct ClusterPolicies {
    cluster: Cluster,
    node: String,
    networks: Vec<IpNet>,
    state_dir: StateDir,
    inputs: mpsc::UnboundedReceiver<Input>,
    stored: Stored,
    /// Why the kernel did not take the latest policies, and when.
    failure: Option<(String, Instant)>,
    /// Resources that the daemon could not start with.
    held_back: Vec<SandboxPolicy>,
    /// Those whose search suffixes the policies have, as far as they need them.
    namespaces: BTreeSet<String>,
    taint: Option<String>,
    last_arrival: u64,
}

/// A set of policies, and the verdicts that stand once it is in force.
pub struct Proposal {
    pub policies: Vec<Arc<Compiled>>,
    resources: Resources,
}

impl ClusterPolicies {
    /// Also returns whether nothing was stored.
    pub(super) fn open(
        cluster: Cluster,
        node: &str,
        options: &Options,
        state_dir: StateDir,
        inputs: mpsc::UnboundedReceiver<Input>,
    ) -> (Self, bool) {
        let stored = state_dir.read::<File>(FILE).map(|file| file.content);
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
        };
        (policies, is_first_start)
    }

    /// Leaves only the last good specs until `changed` is called. Returns whether that makes a difference.
    pub fn hold_back_pending(&mut self) -> bool {
        self.held_back = self.stored.resources.take_pending();
        !self.held_back.is_empty()
    }

    /// Resolves when the policies must be made anew. Safe to cancel.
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
                        self.settle_arrivals(reconciler);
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

    /// For when the resources that `changed` has taken are in force, or rejected.
    pub fn settle_arrivals(&self, reconciler: &Reconciler) {
        reconciler.annotate(|workloads| workloads.arriving.retain(|&(number, _)| number > self.last_arrival));
    }

    /// Returns whether the policies must be made anew.
    pub(super) fn take(&mut self, input: Input) -> bool {
        let mut addresses = match input {
            Input::Resources(change) => return self.stored.resources.take(change),
            Input::ApiServers(Change::Listed(slices)) => slices.concat(),
            Input::ApiServers(Change::Applied(slice)) => slice,
            Input::ApiServers(Change::Deleted(_)) | Input::Namespace(_) | Input::Arrived(_) => Vec::new(),
        };
        // A server that restarts leaves the list for a moment, and must not be open when it is back.
        addresses.retain(|address| !self.stored.api_servers.contains(address));
        self.stored.api_servers.extend(&addresses);
        let excess = self.stored.api_servers.len().saturating_sub(limits::API_SERVERS);
        self.stored.api_servers.drain(..excess);
        !addresses.is_empty()
    }

    /// The files' policies and the resources', each fitted to this cluster.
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
            fit_beside(others, &policy)?;
            let compiled = compile(policy)?;
            spare_the_host(&Selection::new(&[others, &[Arc::clone(&compiled)]].concat())?).map(|()| compiled)
        });
        Ok(Proposal { policies, resources })
    }

    /// For a proposal whose policies are in force.
    pub fn accept(&mut self, proposal: Proposal) {
        let before = BTreeSet::from_iter(self.stored.resources.rejections());
        (self.stored.resources, self.failure) = (proposal.resources, None);
        let rejections = self.stored.resources.rejections().filter(|it| !before.contains(it));
        rejections.for_each(|rejection| error!("not accepted: {}", Printable(&rejection)));
        self.state_dir.write(FILE, json!({ "content": self.stored }), WholeFile::PRIVATE);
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

    /// Writes the statuses that are due, and takes the taint off. Returns whether to try the policies again.
    pub async fn tend(&mut self, reconciler: &Reconciler) -> bool {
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
        // Only once every source is there, NRI included.
        let is_whole = self.taint.is_some()
            && self.failure.is_none()
            && self.cluster.faults.borrow().values().all(Option::is_none);
        let is_enforcing = is_whole && reconciler.settled().await.is_ok() && reconciler.readiness().is_ok();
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

fn fit_beside(others: &[Arc<Compiled>], policy: &Policy) -> Result<(), agent_policy::Error> {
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
