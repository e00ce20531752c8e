//! The daemon's part in a cluster: its start, and the policies that come from there.

mod pods;
mod resources;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use agent_api::{ClusterStatus, Printable, Status};
use agent_common::limits;
use agent_kubernetes::{Change, Client, EventRecorder, NRI, PodUpdate, SandboxPolicy, Sources, WatchEvent};
use agent_policy::{self, Compiled, Policy, Selection};
use agent_sys::WholeFile;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::timeout_at};
use tracing::{info, warn};

use self::{resources::Resources, store::Store};
use super::Options;
use crate::enforcer::{self, Enforcer};

/// How long a start waits for the API server, if it has stored policies to fall back on.
const PATIENCE: Duration = Duration::from_secs(10);
const CONNECTING: &str = "connecting";

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    resources: Resources,
    api_servers: Vec<IpAddr>,
}

pub struct Cluster {
    api: Client,
    node: String,
    sources: Sources,
    pub next_news: mpsc::Receiver<WatchEvent>,
    /// What is wrong with each source.
    faults: BTreeMap<String, Option<String>>,
    stored: Stored,
    policy_store: Store,
    pod_store: Store,
    /// Why the kernel did not take the latest policies.
    pub failure: Option<String>,
    /// The pods that were listed before the programs were there.
    listed: Vec<PodUpdate>,
    is_first_start: bool,
    /// Resources that the daemon could not start with.
    held_back: Vec<SandboxPolicy>,
    /// When each pod was found to be gone from the API server.
    removed: HashMap<String, Instant>,
    /// Those whose search suffixes the policies know.
    namespaces: BTreeSet<String>,
    pub notices: EventRecorder,
    taint: Option<String>,
}

/// A set of policies, and the verdicts that stand once it is in force.
pub struct Proposal {
    pub policies: Vec<Arc<Compiled>>,
    resources: Resources,
}

impl Cluster {
    /// With nothing stored it waits for the API server, since to start without the policies would release their pods.
    pub async fn join(options: &Options) -> Result<Option<Self>> {
        let Some(node) = options.kubernetes.kubernetes_node.clone() else { return Ok(None) };
        let api = Client::in_cluster()?;
        let policy_store = Store::new(&options.state_dir, "policies.json", WholeFile::PRIVATE)?;
        let (stored, (sources, next_news)) = (policy_store.read(), Sources::watch(&api, &node));
        let names = Sources::WATCHED.into_iter().chain(options.kubernetes.nri_socket.as_ref().map(|_| NRI));
        let mut cluster = Self {
            notices: EventRecorder::start(api.clone(), node.clone()),
            faults: names.map(|name| (name.to_owned(), Some(CONNECTING.to_owned()))).collect(),
            is_first_start: stored.is_none(),
            stored: stored.unwrap_or_default(),
            pod_store: Store::new(&options.state_dir, "pods.json", WholeFile::UNSYNCED)?,
            taint: options.kubernetes.startup_taint.clone(),
            failure: None,
            listed: Vec::new(),
            held_back: Vec::new(),
            removed: HashMap::new(),
            namespaces: BTreeSet::new(),
            api,
            node,
            sources,
            next_news,
            policy_store,
        };
        let deadline = tokio::time::Instant::now() + PATIENCE;
        while !cluster.is_current() {
            let news = match cluster.is_first_start {
                true => cluster.next_news.recv().await,
                false => timeout_at(deadline, cluster.next_news.recv()).await.ok().flatten(),
            };
            match news {
                Some(WatchEvent::Pods(Change::Listed(all))) => cluster.listed = all,
                Some(WatchEvent::Pods(Change::Applied(one) | Change::Deleted(one))) => {
                    cluster.listed.push(one)
                }
                Some(news) => drop(cluster.take(news)),
                None => {
                    warn!("starting with the stored policies and pods, as the API server is away");
                    break;
                }
            }
        }
        Ok(Some(cluster))
    }

    /// Tries a step of the start again with only the last good specs, since a daemon that exits confines no new pod.
    pub fn with_fallback<T>(&mut self, mut step: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        step(self).or_else(|error| {
            let pending = self.stored.resources.take_pending();
            if pending.is_empty() {
                return Err(error);
            }
            warn!("starting with the last good policies: {error:#}");
            self.held_back.extend(pending);
            step(self)
        })
    }

    fn is_current(&self) -> bool {
        Sources::WATCHED.iter().all(|&name| self.faults[name].is_none())
    }

    /// Takes news that is not of pods. Returns whether the policies must be made anew.
    fn take(&mut self, news: WatchEvent) -> bool {
        match news {
            WatchEvent::Policies(change) => return self.stored.resources.take(change),
            WatchEvent::ApiServers(change) => {
                let mut addresses = match change {
                    Change::Listed(slices) => slices.concat(),
                    Change::Applied(slice) => slice,
                    Change::Deleted(_) => Vec::new(),
                };
                // A server that restarts leaves the list for a moment, and must not be open when it is back.
                addresses.retain(|address| !self.stored.api_servers.contains(address));
                self.stored.api_servers.extend(&addresses);
                let excess = self.stored.api_servers.len().saturating_sub(limits::API_SERVERS);
                self.stored.api_servers.drain(..excess);
                return !addresses.is_empty();
            }
            WatchEvent::SourceState(source, fault) => {
                match (self.faults.insert(source.to_owned(), fault.clone()).flatten(), fault) {
                    (Some(_), None) => info!("following {source}"),
                    (before, Some(fault)) if before.as_ref() != Some(&fault) => {
                        warn!("cannot follow {source}, and what is confined stays so: {fault}")
                    }
                    _ => {}
                }
            }
            WatchEvent::Pods(_) | WatchEvent::Nri(..) => {}
        }
        false
    }

    /// The files' policies and the resources', each fitted to this cluster.
    pub fn propose(&self, files: &[Arc<Compiled>], options: &Options) -> Result<Proposal> {
        let servers = self.stored.api_servers.iter().copied().chain(self.api.address());
        let servers = servers.map(|address| (address.into(), "the API server".to_owned()));
        let ranges = options
            .kubernetes
            .cluster_network
            .iter()
            .map(|&range| (range, "the cluster's network".to_owned()));
        let cluster_networks = Vec::from_iter(BTreeSet::from_iter(servers.chain(ranges)));
        let hidden = options.secrets(files.iter().map(|compiled| &compiled.policy));
        let compile = |policy: Policy| {
            let is_in_reach =
                |namespace: &&String| policy.pods.iter().any(|wanted| wanted.value.reaches(namespace));
            let namespaces = self
                .namespaces
                .iter()
                .filter(|_| policy.needs_suffixes())
                .filter(is_in_reach)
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
            let selection = Selection::new(&[others, &[Arc::clone(&compiled)]].concat())?;
            match Enforcer::spare_the_host(&selection) {
                Err(enforcer::Error::Policy(error)) => Err(error),
                _ => Ok(compiled),
            }
        });
        Ok(Proposal { policies, resources })
    }

    /// Call it once the proposal's policies are in force.
    pub fn accept(&mut self, proposal: Proposal, enforcer: &mut Enforcer) {
        let before = BTreeSet::from_iter(self.stored.resources.rejections());
        (self.stored.resources, self.failure) = (proposal.resources, None);
        self.stored.resources.rejections().filter(|it| !before.contains(it)).for_each(|rejection| {
            tracing::error!("not accepted: {}", Printable(&rejection));
        });
        self.policy_store.write(&self.stored);
        self.record(enforcer);
    }

    /// Call it once the daemon can answer. Returns whether the policies must be made anew.
    pub fn plug_in(&mut self, options: &Options) -> bool {
        options.kubernetes.nri_socket.iter().for_each(|socket| self.sources.start_nri(socket.clone()));
        let held_back = std::mem::take(&mut self.held_back).into_iter();
        held_back.fold(false, |is_due, object| self.stored.resources.take(Change::Applied(object)) | is_due)
    }

    fn write_states(&mut self) {
        if !self.is_current() {
            return;
        }
        for (name, version, state) in self.stored.resources.due(&self.node, Instant::now()) {
            let api = self.api.clone();
            tokio::spawn(async move {
                match api.set_policy_status(&name, &version, &state).await {
                    // Another node was first.
                    Err(error) if !error.is_conflict() => {
                        warn!("cannot write the status of {name}: {error}")
                    }
                    _ => {}
                }
            });
        }
    }

    /// Only once every source is there, NRI included.
    fn lift_taint(&mut self, enforcer: &Enforcer) {
        let is_enforcing = enforcer.proof().is_complete()
            && self.faults.values().all(Option::is_none)
            && self.failure.is_none();
        if let Some(key) = self.taint.take_if(|_| is_enforcing) {
            tokio::spawn(agent_kubernetes::remove_taint(self.api.clone(), self.node.clone(), key));
        }
    }

    pub fn add_to(&self, status: &mut Status) {
        let rejections = status.policy_rejected.take().into_iter().chain(self.failure.clone());
        let rejections = Vec::from_iter(rejections.chain(self.stored.resources.rejections()));
        status.policy_rejected = (!rejections.is_empty()).then(|| rejections.join("; "));
        status.kubernetes = Some(ClusterStatus { sources: self.faults.clone(), ..self.api.counters() });
    }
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
