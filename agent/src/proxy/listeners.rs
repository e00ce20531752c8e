//! Keeps the transparent proxy listening in each network namespace of the sandboxes that need it.
//!
//! The kernel redirects a connection to the loopback device of its own namespace, so no route, firewall or network
//! policy lies between a sandbox and the proxy. A listener keeps its namespace alive, and so must be closed again.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    io,
    net::TcpListener,
    sync::{Arc, Mutex},
    time::Duration,
};

use agent_dataplane::{Cgroup, Dataplane, LOOPBACKS, host::NetworkNamespace};
use agent_proxy::Proxy;
use agent_sys::lock;
use rustix::io::Errno;
use tokio::{
    sync::Notify,
    task::{JoinSet, spawn_blocking},
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{
    callers::Callers,
    sandboxes::{Sandboxes, or_log},
};

/// How often every sandbox is scanned, which finds the namespaces that a sandbox has left while it still runs.
const SCAN_PERIOD: Duration = Duration::from_secs(60);
/// The pause after a scan, as a multiple of its duration. A sandbox can ask for scans without end.
const PAUSE_FACTOR: u32 = 3;
/// A sandbox with `mount: nested` can create any number of namespaces.
const NAMESPACES_PER_SANDBOX: usize = 256;

/// By sandbox, why the proxy does not listen in one of its namespaces.
pub type Faults = Arc<Mutex<BTreeMap<u64, String>>>;

/// Listens on both loopback addresses of this thread's network namespace. Port 0 picks a free one.
pub fn listen(dataplane: &dyn Dataplane, mut port: u16) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for address in LOOPBACKS {
        match agent_sys::listen_transparently((address, port).into()) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) => {}
            listener => listeners.push(listener?),
        }
        port = listeners.first().ok_or(Errno::AFNOSUPPORT)?.local_addr()?.port();
    }
    listeners
        .iter()
        .try_for_each(|listener| dataplane.register_proxy_listener(listener))
        .map_err(io::Error::other)?;
    Ok(listeners)
}

pub struct Listeners {
    sandboxes: Arc<Sandboxes>,
    proxy: Arc<Proxy<Callers>>,
    port: u16,
    /// This process's namespace, in which the proxy always listens.
    own: u32,
    /// The accept loops of each other namespace.
    namespaces: BTreeMap<u32, JoinSet<()>>,
    /// The cgroup and the namespaces of each sandbox that has any.
    users: BTreeMap<u64, (Cgroup, BTreeSet<u32>)>,
    faults: Faults,
}

impl Listeners {
    pub fn new(
        sandboxes: Arc<Sandboxes>,
        proxy: Arc<Proxy<Callers>>,
        port: u16,
        faults: Faults,
    ) -> io::Result<Self> {
        let own = NetworkNamespace::of("self")?.inode;
        Ok(Self { sandboxes, proxy, port, own, namespaces: BTreeMap::new(), users: BTreeMap::new(), faults })
    }

    /// Follows the sandboxes for ever. `changes` says that one has asked for a listener, or has ended.
    pub async fn follow(mut self, changes: Arc<Notify>) {
        // After a restart, the sandboxes are known only once the first policies are in force.
        drop(self.sandboxes.reconciler.watch().wait_for(|state| state.revision > 0).await);
        let mut scans = interval(SCAN_PERIOD);
        scans.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let scans_all = tokio::select! {
                _ = scans.tick() => true,
                () = changes.notified() => false,
            };
            let started = Instant::now();
            let Ok(updated) = spawn_blocking(move || self.update(scans_all)).await else { return };
            self = updated;
            if !scans_all {
                sleep(started.elapsed() * PAUSE_FACTOR).await;
            }
        }
    }

    fn update(mut self, scans_all: bool) -> Self {
        let dataplane = Arc::clone(&self.sandboxes.reconciler.dataplane);
        // The requests are taken before the scan, so that a later namespace causes a new one.
        let mut wanted = or_log(dataplane.take_listener_requests()).unwrap_or_default();
        if scans_all {
            wanted = self.sandboxes.refresh();
            wanted.extend(self.users.keys());
        } else if !wanted.iter().all(|&id| self.sandboxes.is_known(id)) {
            self.sandboxes.refresh();
        }
        BTreeSet::from_iter(wanted).into_iter().for_each(|id| self.scan(id));

        let has_ended = |cgroup: &Cgroup| dataplane.cgroups().has_ended(cgroup).unwrap_or(false);
        self.users.retain(|_, (cgroup, _)| !has_ended(cgroup));
        lock(&self.faults).retain(|id, _| self.users.contains_key(id));
        let mut used =
            BTreeSet::from_iter(self.users.values().flat_map(|(_, namespaces)| namespaces).copied());
        self.namespaces.retain(|namespace, _| used.contains(namespace));
        used.insert(self.own);
        or_log(dataplane.set_proxy_networks(&used));
        self
    }

    /// Opens the listeners that a sandbox lacks, and records which namespaces it is in.
    fn scan(&mut self, id: u64) {
        self.users.remove(&id);
        let Some(cgroup) = self.sandboxes.get(id).map(|sandbox| sandbox.cgroup) else { return };
        let cgroups = self.sandboxes.reconciler.dataplane.cgroups();
        let processes =
            Vec::from_iter(cgroups.tree(&cgroup).iter().flat_map(|below| cgroups.processes(&below.path)));
        let (mut found, mut cause) = (BTreeSet::new(), None);
        for namespace in processes.into_iter().flat_map(NetworkNamespace::of) {
            if namespace.inode == self.own || found.contains(&namespace.inode) {
                continue;
            }
            if found.len() == NAMESPACES_PER_SANDBOX {
                cause = Some(format!("it has over {NAMESPACES_PER_SANDBOX} network namespaces"));
                break;
            }
            found.insert(namespace.inode);
            if let Err(error) = self.open(&namespace) {
                cause =
                    Some(format!("the proxy cannot listen on loopback port {} there: {error}", self.port));
            }
        }
        self.report(&cgroup, cause);
        if !found.is_empty() {
            self.users.insert(id, (cgroup, found));
        }
    }

    fn open(&mut self, namespace: &NetworkNamespace) -> io::Result<()> {
        let (dataplane, port) = (&*self.sandboxes.reconciler.dataplane, self.port);
        if let Entry::Vacant(entry) = self.namespaces.entry(namespace.inode) {
            let mut tasks = JoinSet::new();
            for listener in namespace.run_inside(|_| listen(dataplane, port)).flatten()? {
                tasks.spawn(Arc::clone(&self.proxy).serve(tokio::net::TcpListener::from_std(listener)?));
            }
            entry.insert(tasks);
        }
        Ok(())
    }

    fn report(&self, sandbox: &Cgroup, cause: Option<String>) {
        let mut faults = lock(&self.faults);
        let Some(cause) = cause else { return drop(faults.remove(&sandbox.id)) };
        let fault = format!("connections that need the proxy will time out, because {cause}");
        if faults.insert(sandbox.id, fault.clone()).is_none() {
            tracing::error!("in {:?}, {fault}", sandbox.path);
        }
    }
}
