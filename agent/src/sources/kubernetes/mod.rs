//! Kubernetes as a source. Pods go to the reconciler from here, and SandboxPolicy resources go through `policies`.

mod gate;
mod nri;
mod policies;
mod resources;

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use agent_api::ClusterStatus;
use agent_kubernetes::{Change, Client, EventRecorder, NRI, PodUpdate, SandboxPolicy, Sources, WatchEvent};
use agent_policy::resource::Spec;
use ipnet::IpNet;
use jiff::Timestamp;
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::{Instant, timeout_at},
};
use tracing::{info, warn};

use self::policies::Input;
pub use self::policies::{ClusterPolicies, STORED_RESOURCES};
use crate::{
    proxy::ProxyService,
    reconciler::{PodNotice, Reconciler},
    state_dir::StateDir,
    worker::spawn_critical,
    workloads::Workloads,
};

/// How long a start waits for the API server, if it has stored policies to fall back on.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run as a DaemonSet pod on this node: match the node's pods, and apply SandboxPolicy resources
    #[arg(long, value_name = "NAME")]
    pub kubernetes_node: Option<String>,
    /// The runtime's NRI socket, through which a pod is confined before it starts
    #[arg(long, value_name = "PATH", requires = "kubernetes_node")]
    pub nri_socket: Option<PathBuf>,
    /// Expect the chart's gate, which holds matched pods while the daemon is away. DIR is the node's own path of the
    /// state directory
    #[arg(long, value_name = "DIR", requires = "nri_socket")]
    pub nri_gate: Option<PathBuf>,
    /// The node's directory of NRI plugins. The gate is installed there, so that the runtime starts it after a reboot
    #[arg(long, value_name = "DIR", requires = "nri_gate")]
    pub nri_plugin_dir: Option<PathBuf>,
    /// The key of a taint to remove from the node once the daemon is enforcing
    #[arg(long, value_name = "KEY", requires = "kubernetes_node")]
    pub startup_taint: Option<String>,
    /// The key of a label that the node has for as long as it cannot enforce. An annotation with that key gives the cause
    #[arg(long, value_name = "KEY", requires = "kubernetes_node")]
    pub cannot_enforce_label: Option<String>,
    /// A public address range of pods, services or nodes that must be treated as private; repeatable
    #[arg(long, value_name = "CIDR", value_parser = agent_policy::parse_prefix, requires = "kubernetes_node")]
    pub cluster_network: Vec<IpNet>,
}

/// The connection to the API server, and its health.
#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub recorder: EventRecorder,
    /// What is wrong with each source.
    faults: watch::Sender<BTreeMap<String, Option<String>>>,
    /// Why the runtime will not start the gate after a reboot.
    boot_fault: watch::Sender<Option<String>>,
}

impl Cluster {
    pub fn status(&self) -> ClusterStatus {
        let sources = self.faults.borrow().clone();
        let warnings = gate::warnings(&sources, self.boot_fault.borrow().as_deref());
        ClusterStatus { sources, warnings, ..self.client.counters() }
    }

    fn is_current(&self) -> bool {
        Sources::WATCHED.iter().all(|&name| self.faults.borrow()[name].is_none())
    }

    fn set_fault(&self, source: &str, fault: Option<String>) {
        self.faults.send_modify(|faults| {
            match (faults.insert(source.to_owned(), fault.clone()).flatten(), fault) {
                (Some(_), None) => info!("following {source}"),
                (before, Some(fault)) if before.as_ref() != Some(&fault) => {
                    warn!("cannot follow {source}, but confined pods stay confined: {fault}")
                }
                _ => {}
            }
        });
    }
}

pub struct PodSource {
    pub cluster: Cluster,
    sources: Sources,
    options: Options,
    state_dir: StateDir,
    events: mpsc::Receiver<WatchEvent>,
    to_policies: mpsc::UnboundedSender<Input>,
    /// The pod changes that arrived before the reconciler existed.
    early: Vec<Change<PodUpdate>>,
    is_first_start: bool,
    /// How often the resources have changed.
    arrivals: u64,
}

/// The policy that a SandboxPolicy's spec describes, without its profiles, if it is valid by itself.
pub fn parse_spec(name: &str, spec: &str) -> Option<agent_policy::Policy> {
    Spec::new(name, &serde_json::from_str(spec).ok()?).without_profiles().ok()
}

/// Starts watching the cluster. If no policies are stored, it waits for the API server indefinitely, because starting
/// without the policies would release their pods.
pub async fn join(
    client: Client,
    node: &str,
    options: &Options,
    state_dir: StateDir,
) -> (PodSource, ClusterPolicies) {
    let names = Sources::WATCHED.into_iter().chain(options.nri_socket.as_ref().map(|_| NRI));
    let names = names.chain(options.nri_gate.as_ref().map(|_| gate::SOURCE));
    let faults =
        watch::Sender::new(names.map(|name| (name.to_owned(), Some("connecting".to_owned()))).collect());
    let ((sources, events), (to_policies, inputs)) =
        (Sources::watch(&client, node), mpsc::unbounded_channel());
    let recorder = EventRecorder::start(client.clone(), node.to_owned());
    let boot_fault =
        watch::Sender::new(Some("the gate is not installed among the runtime's plugins".to_owned()));
    let cluster = Cluster { client, recorder, faults, boot_fault };
    let (mut policies, is_first_start) =
        ClusterPolicies::open(cluster.clone(), node, options, state_dir.clone(), inputs);
    let mut pods = PodSource {
        cluster,
        sources,
        options: options.clone(),
        state_dir,
        events,
        to_policies,
        early: Vec::new(),
        is_first_start,
        arrivals: 0,
    };

    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while !pods.cluster.is_current() {
        let event = match is_first_start {
            true => pods.events.recv().await,
            false => timeout_at(deadline, pods.events.recv()).await.ok().flatten(),
        };
        match event {
            Some(WatchEvent::Pods(change)) => pods.early.push(change),
            Some(WatchEvent::Policies(change)) => _ = policies.take(Input::Resources(change)),
            Some(WatchEvent::ApiServers(change)) => _ = policies.take(Input::ApiServers(change)),
            Some(WatchEvent::SourceState(source, fault)) => pods.cluster.set_fault(source, fault),
            Some(WatchEvent::Nri(..)) => {}
            None => {
                warn!("starting with the stored policies and pods, because the API server is unavailable");
                break;
            }
        }
    }
    (pods, policies)
}

fn updates<T>(change: &Change<T>) -> &[T] {
    match change {
        Change::Listed(all) => all,
        Change::Applied(one) | Change::Deleted(one) => std::slice::from_ref(one),
    }
}

impl PodSource {
    /// Adds the pods that are there already, which the first policies must not release.
    pub fn add_to(&self, workloads: &mut Workloads) {
        for update in self.early.iter().flat_map(updates) {
            workloads.merge_pod(update);
            // What ended before Paddock was installed does not count as unconfined.
            if let Some(pod) = workloads.pods.get_mut(&update.pod.uid).filter(|_| self.is_first_start) {
                pod.reviewed_until = Some(Timestamp::now());
            }
        }
    }

    /// Starts feeding pods to the reconciler, which must already have its first policies. `notices` must have been
    /// subscribed before it got them.
    pub fn spawn(
        mut self,
        reconciler: Arc<Reconciler>,
        proxy: Arc<ProxyService>,
        mut notices: broadcast::Receiver<PodNotice>,
    ) {
        std::mem::take(&mut self.early).iter().for_each(|change| self.take(&reconciler, change));
        self.options.nri_socket.iter().for_each(|socket| self.sources.start_nri(socket.clone()));
        gate::supervise(&self.cluster, &self.options, &self.state_dir);
        spawn_critical(async move {
            loop {
                tokio::select! {
                    Some(event) = self.events.recv() => self.handle(&reconciler, &proxy, event),
                    notice = notices.recv() => if let Ok(PodNotice { pod, reason, message }) = notice {
                        self.cluster.recorder.post(&pod, reason, || message);
                    },
                }
            }
        });
    }

    fn handle(&mut self, reconciler: &Arc<Reconciler>, proxy: &Arc<ProxyService>, event: WatchEvent) {
        match event {
            WatchEvent::Pods(change) => self.take(reconciler, &change),
            WatchEvent::Policies(change) => self.forward_policies(reconciler, change),
            WatchEvent::ApiServers(change) => _ = self.to_policies.send(Input::ApiServers(change)),
            WatchEvent::SourceState(source, fault) => self.cluster.set_fault(source, fault),
            WatchEvent::Nri(pods, answer) => {
                for update in pods.iter().map(|pod| &pod.update) {
                    // It counts as removed until the API server reports it. A running pod is never forgotten.
                    if !reconciler.state().workloads.pods.contains_key(&update.pod.uid) {
                        reconciler.annotate(|workloads| workloads.set_removed(&update.pod.uid, true));
                    }
                    self.update(reconciler, update);
                }
                let (reconciler, proxy) = (Arc::clone(reconciler), Arc::clone(proxy));
                // A runtime that has timed out needs no reply.
                tokio::spawn(async move { answer.send(nri::admit(reconciler, proxy, pods).await) });
            }
        }
    }

    /// Forwards a change to the policies thread. Until that has processed a resource, a pod that only this resource
    /// matches is not admitted.
    fn forward_policies(&mut self, reconciler: &Reconciler, change: Change<SandboxPolicy>) {
        self.arrivals += 1;
        let arrived = if matches!(change, Change::Deleted(_)) { &[] } else { updates(&change) };
        let policies = arrived.iter().filter_map(|object| parse_spec(&object.metadata.name, &object.spec));
        let policies = Vec::from_iter(policies.map(|policy| (self.arrivals, Arc::new(policy))));
        reconciler.annotate(|workloads| workloads.arriving.extend(policies));
        let _ = self.to_policies.send(Input::Resources(change));
        let _ = self.to_policies.send(Input::Arrived(self.arrivals));
    }

    fn take(&self, reconciler: &Reconciler, change: &Change<PodUpdate>) {
        updates(change).iter().for_each(|update| self.update(reconciler, update));
        reconciler.annotate(|workloads| match change {
            Change::Applied(one) => workloads.set_removed(&one.pod.uid, false),
            Change::Deleted(one) => workloads.set_removed(&one.pod.uid, true),
            Change::Listed(all) => {
                let listed = HashSet::<_>::from_iter(all.iter().map(|update| &update.pod.uid));
                workloads
                    .pods
                    .clone()
                    .keys()
                    .for_each(|uid| workloads.set_removed(uid, !listed.contains(uid)));
            }
        });
    }

    fn update(&self, reconciler: &Reconciler, update: &PodUpdate) {
        reconciler.update_pod(update);
        let _ = self.to_policies.send(Input::Namespace(update.pod.namespace.clone()));
    }
}
