//! The gate's decisions during one connection to the runtime.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use agent_api::PodRef;
use agent_kubernetes::{Gatekeeper, is_pod_uid};
use agent_policy::PodMatch;
use agent_sys::RangeLock;
use rustix::process::{FlockType, fcntl_getlk};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    installation::Installation,
    matches::{Matches, Resources},
};
use crate::workloads;

/// Each connected gate holds a shared lock on this file.
const LOCK_FILE: &str = "kubernetes/gate.lock";
const GATE_LABEL: (&str, &str) = ("app.kubernetes.io/component", "gate");
/// How long the installed copy holds pods on a node that has no pod of the gate. The kubelet creates one far sooner,
/// unless Paddock has been uninstalled or no longer selects the node.
pub const ABANDONED_AFTER: Duration = Duration::from_mins(2);

/// Whether any gate is connected to the runtime.
pub fn is_connected(state_dir: &Path) -> bool {
    let holder = |file| fcntl_getlk(file, &FlockType::WriteLock.into()).ok().flatten();
    File::open(state_dir.join(LOCK_FILE)).ok().and_then(holder).is_some()
}

pub struct Keeper {
    state_dir: PathBuf,
    resources: watch::Receiver<Resources>,
    /// Set if this is the installed copy.
    installation: Option<Installation>,
    lock: Option<File>,
    /// The runtime's pods that are labelled as the gate's, by the id of their sandbox.
    gate_pods: BTreeMap<String, PodRef>,
    /// When it first held a container while the node had no pod of the gate.
    alone_since: Option<Instant>,
}

impl Keeper {
    pub fn new(
        state_dir: PathBuf,
        resources: watch::Receiver<Resources>,
        installation: Option<Installation>,
    ) -> Self {
        Self { state_dir, resources, installation, lock: None, gate_pods: BTreeMap::new(), alone_since: None }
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
            Some(cause) if !self.stands_down(namespace.as_deref(), now) => {
                Err(format!("{cause}, so it waits until the daemon is running"))
            }
            _ => Ok(()),
        }
    }

    fn matching_policy(&self, matches: &Matches, pod: &PodRef, cgroup: &str) -> Option<String> {
        let (resources, stored) = (self.resources.borrow(), workloads::stored_pods(&self.state_dir));
        let stored = stored.iter().find(|stored| stored.now.uid == pod.uid);
        let policy =
            [matches].into_iter().chain(resources.all()).find_map(|it| it.policy_of(pod, stored, cgroup));
        policy.map(|name| format!("policy {name} matches this pod"))
    }

    /// Removes the installed copy once Paddock has left the node, as nothing else would release the pods. `namespace`
    /// is Paddock's, if that is known.
    fn stands_down(&mut self, namespace: Option<&str>, now: Instant) -> bool {
        let is_own = |pod: &PodRef| {
            workloads::is_paddocks(&pod.namespace, &pod.labels, namespace.unwrap_or(&pod.namespace))
        };
        let Some(installation) = self.installation.as_ref().filter(|_| !self.gate_pods.values().any(is_own))
        else {
            return false;
        };
        let is_abandoned = now >= *self.alone_since.get_or_insert(now) + ABANDONED_AFTER;
        if is_abandoned {
            // Nobody reads this copy's log. If the files stay, the next boot repeats the wait.
            let _ = installation.remove();
            self.lock = None;
        }
        is_abandoned
    }

    fn take_lock(&self) -> io::Result<File> {
        let path = self.state_dir.join(LOCK_FILE);
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        RangeLock::Shared.try_set(&file, 0..1).map(|_| file)
    }
}

/// Whether a pod is held while the matches are unreadable. Those that the daemon needs in order to start are not.
fn may_be_matched(pod: &PodRef) -> bool {
    PodMatch::default().reaches(&pod.namespace)
        && !workloads::is_paddocks(&pod.namespace, &pod.labels, &pod.namespace)
}

impl Gatekeeper for Keeper {
    fn connected(&mut self) {
        info!("the gate is connected to the runtime");
        self.lock = self
            .take_lock()
            .inspect_err(|error| warn!("cannot lock {LOCK_FILE} for the daemon: {error}"))
            .ok();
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
