//! The gate's decisions during one connection to the runtime.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use agent_api::PodRef;
use agent_kubernetes::{Gatekeeper, is_pod_uid};
use agent_policy::PodMatch;
use agent_sys::RangeLock;
use rustix::process::{FlockType, fcntl_getlk};
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::{
    installation::Installation,
    matches::{Matches, daemon_marks},
    view::View,
};
use crate::workloads;

/// The gate's pod holds a shared lock on this file while it is connected.
const POD_LOCK: &str = "kubernetes/gate.lock";
const GATE_LABEL: (&str, &str) = ("app.kubernetes.io/component", "gate");
/// How long the installed copy holds pods on a node that shows no sign of Paddock. The kubelet creates the gate's pod
/// far sooner, unless Paddock has been uninstalled or no longer selects the node.
pub const ABANDONED_AFTER: Duration = Duration::from_mins(2);

/// Whether the gate's pod is connected to the runtime. The installed copy does not count, as it learns of no new policy
/// and gives up when it is alone.
pub fn is_connected(state_dir: &Path) -> bool {
    let holder = |file| fcntl_getlk(file, &FlockType::WriteLock.into()).ok().flatten();
    File::open(state_dir.join(POD_LOCK)).ok().and_then(holder).is_some()
}

pub enum Role {
    /// The gate's pod. `connected` is notified once the runtime calls it for each container.
    Pod { view: watch::Receiver<View>, connected: Arc<Notify> },
    /// The copy that the runtime starts.
    Installed(Installation),
}

pub struct Keeper {
    state_dir: PathBuf,
    role: Role,
    lock: Option<File>,
    /// The runtime's pods that are labelled as the gate's, by the id of their sandbox.
    gate_pods: BTreeMap<String, PodRef>,
    /// When it first held a container after the last sign of Paddock on the node.
    alone_since: Option<Instant>,
}

impl Keeper {
    pub fn new(state_dir: PathBuf, role: Role) -> Self {
        Self { state_dir, role, lock: None, gate_pods: BTreeMap::new(), alone_since: None }
    }

    pub fn has_connected(&self) -> bool {
        self.lock.is_some()
    }

    pub fn check_at(&mut self, pod: &PodRef, cgroup: &str, now: Instant) -> Result<(), String> {
        // The daemon does not admit static pods, and its own start may depend on them.
        if !is_pod_uid(&pod.uid) {
            return Ok(());
        }
        let (cause, namespace) = match Matches::read(&self.state_dir) {
            Ok(matches) => (self.matching_policy(&matches, pod, cgroup), Some(matches.namespace)),
            Err(error) => {
                (may_be_matched(pod).then(|| format!("a policy may match this pod ({error:#})")), None)
            }
        };
        match cause {
            Some(cause) if !self.stands_down(namespace.as_deref(), now) && daemon_marks(&self.state_dir) => {
                Err(format!("{cause}, so it waits until the daemon is running"))
            }
            _ => Ok(()),
        }
    }

    fn matching_policy(&self, matches: &Matches, pod: &PodRef, cgroup: &str) -> Option<String> {
        let view = match &self.role {
            Role::Pod { view, .. } => Some(view.borrow()),
            Role::Installed(_) => None,
        };
        let (view, stored) = (view.as_deref(), workloads::stored_pods(&self.state_dir));
        let stored = stored.iter().find(|stored| stored.now.uid == pod.uid);
        let policy_of = |pod| {
            let mut all = [matches].into_iter().chain(view.into_iter().flat_map(View::matches));
            all.find_map(|it| it.policy_of(pod, stored, cgroup))
        };
        let policy = [pod].into_iter().chain(view.and_then(|view| view.pod(&pod.uid))).find_map(policy_of);
        policy.map(|name| format!("policy {name} matches this pod"))
    }

    /// Removes the installed copy once Paddock has left the node, as nothing else would release the pods. `namespace`
    /// is Paddock's, if that is known.
    fn stands_down(&mut self, namespace: Option<&str>, now: Instant) -> bool {
        let is_own = |pod: &PodRef| {
            workloads::is_paddocks(&pod.namespace, &pod.labels, namespace.unwrap_or(&pod.namespace))
        };
        let Role::Installed(installation) = &self.role else { return false };
        // An older runtime does not tell this copy of the pods that were there before it.
        if self.gate_pods.values().any(is_own) || is_connected(&self.state_dir) {
            self.alone_since = None;
            return false;
        }
        let is_abandoned = now >= *self.alone_since.get_or_insert(now) + ABANDONED_AFTER;
        if is_abandoned {
            // Nobody reads this copy's log. If the files stay, the next boot repeats the wait.
            let _ = installation.remove();
        }
        is_abandoned
    }

    fn show_connected(&mut self) {
        info!("the gate is connected to the runtime");
        let lock = || -> io::Result<File> {
            let path = self.state_dir.join(POD_LOCK);
            let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
            RangeLock::Shared.try_set(&file, 0..1).map(|_| file)
        };
        self.lock = lock().inspect_err(|error| warn!("cannot lock {POD_LOCK} for the daemon: {error}")).ok();
    }
}

/// Whether a pod is held while the matches are unreadable. Those that the daemon needs in order to start are not.
fn may_be_matched(pod: &PodRef) -> bool {
    PodMatch::default().reaches(&pod.namespace)
        && !workloads::is_paddocks(&pod.namespace, &pod.labels, &pod.namespace)
}

impl Gatekeeper for Keeper {
    fn synchronized(&mut self) {
        if let Role::Pod { connected, .. } = &self.role {
            connected.notify_one();
            self.show_connected();
        }
    }

    fn admitted(&mut self) {
        self.alone_since = None;
    }

    fn pod_added(&mut self, id: &str, pod: &PodRef) {
        if pod.labels.get(GATE_LABEL.0).is_some_and(|value| value == GATE_LABEL.1) {
            self.gate_pods.insert(id.to_owned(), pod.clone());
            self.alone_since = None;
        }
    }

    fn pod_removed(&mut self, id: &str) {
        self.gate_pods.remove(id);
    }

    fn check(&mut self, pod: &PodRef, cgroup: &str) -> Result<(), String> {
        self.check_at(pod, cgroup, Instant::now())
    }
}
