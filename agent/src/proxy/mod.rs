//! Runs the proxy on a thread of its own, once a policy needs it.

mod callers;
mod injection;
mod listeners;
mod rules;
mod sandboxes;
mod secrets;
mod upstream;
mod variables;

use std::{
    collections::BTreeMap,
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Once, OnceLock},
    thread,
};

use agent_dataplane::ProxyListeners;
use agent_policy::Compiled;
use agent_proxy::{Keys, Proxy, UpstreamProxy};
use agent_sys::lock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{callers::Callers, listeners::Listeners, sandboxes::Sandboxes};
pub use self::{
    rules::unreadable_secrets, secrets::Secrets, upstream::UpstreamOptions, variables::Variables,
};
use crate::{events::Reporter, reconciler::Reconciler};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the proxy cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("the transparent proxy cannot listen on loopback port {0}: {1}")]
    ListenTransparently(u16, io::Error),
    #[error("cannot start the proxy: {0}")]
    Thread(#[from] io::Error),
    #[error(transparent)]
    Proxy(#[from] agent_proxy::Error),
    #[error(transparent)]
    File(#[from] agent_sys::FileError),
}

pub struct Config {
    pub addresses: Vec<SocketAddr>,
    /// The loopback port that connections are redirected to. 0 picks a free one.
    pub transparent_port: u16,
    /// The directory of the proxy's keys. Without one, the keys last only as long as this process.
    pub keys: Option<PathBuf>,
    /// Where sandboxes find the CA's certificate.
    pub trust: PathBuf,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub secrets: Arc<Secrets>,
}

/// The directory of the proxy's keys. The web UI's token is also kept here, because every release hides this
/// directory, so a sandbox that an older release started cannot read the token either.
pub fn keys_directory(state_dir: &Path) -> PathBuf {
    state_dir.join("proxy")
}

pub struct ProxyService {
    config: Config,
    reconciler: Arc<Reconciler>,
    reporter: Reporter,
    running: OnceLock<Running>,
    /// Held while the proxy starts.
    starting: Mutex<()>,
    fault: Mutex<Option<String>>,
    listener_faults: listeners::Faults,
    binary_published: Once,
}

pub struct Running {
    keys: Arc<Keys>,
    addresses: Vec<SocketAddr>,
    trust: PathBuf,
}

impl ProxyService {
    pub fn new(config: Config, reconciler: Arc<Reconciler>, reporter: Reporter) -> Self {
        let (running, starting, fault, listener_faults) = Default::default();
        config.secrets.attach(&reconciler);
        Self {
            config,
            reconciler,
            reporter,
            running,
            starting,
            fault,
            listener_faults,
            binary_published: Once::new(),
        }
    }

    pub fn secrets(&self) -> &Arc<Secrets> {
        &self.config.secrets
    }

    /// Why the proxy is not running although a policy needs it. Meanwhile that policy's sandboxes cannot reach the
    /// proxy's addresses.
    pub fn fault(&self) -> Option<String> {
        lock(&self.fault).clone()
    }

    /// By cgroup id, why a sandbox cannot reach the running proxy.
    pub fn sandbox_faults(&self) -> BTreeMap<u64, String> {
        lock(&self.listener_faults).clone()
    }

    /// Starts the proxy if one of the policies needs it. A failure does not keep them from being enforced.
    pub fn start_for<'a>(&self, policies: impl Iterator<Item = &'a Arc<Compiled>>) {
        let policies = Vec::from_iter(policies.map(|compiled| &compiled.policy));
        if policies.iter().any(|policy| policy.matches_images()) {
            self.publish_binary();
        }
        let is_needed = policies.iter().any(|policy| policy.needs_proxy());
        let fault = is_needed.then(|| self.running().err()).flatten().map(|error| error.to_string());
        let before = std::mem::replace(&mut *lock(&self.fault), fault.clone());
        if let Some(cause) = fault.filter(|cause| before.as_ref() != Some(cause)) {
            tracing::error!(
                "enforcement continues, but requests that need the proxy will fail until it starts: {cause}"
            );
        }
    }

    /// Returns the running proxy, starting it if necessary.
    pub fn running(&self) -> Result<&Running, Error> {
        let _guard = lock(&self.starting);
        match self.running.get() {
            Some(running) => Ok(running),
            None => self.start().map(|running| self.running.get_or_init(|| running)),
        }
    }

    fn start(&self) -> Result<Running, Error> {
        let listen = |&address: &SocketAddr| {
            agent_sys::listen_saving_syns(address).map_err(|cause| Error::Listen(address, cause))
        };
        let listeners = self.config.addresses.iter().map(listen).collect::<Result<Vec<_>, _>>()?;
        let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
        let port = self.config.transparent_port;
        let transparent = listeners::listen(&*self.reconciler.dataplane, port)
            .map_err(|cause| Error::ListenTransparently(port, cause))?;
        let port = transparent[0].local_addr()?.port();
        let keys = Arc::new(self.config.keys.as_deref().map_or_else(Keys::ephemeral, Keys::open)?);
        keys.publish(&self.config.trust)?;

        let sandboxes = Arc::new(Sandboxes::new(Arc::clone(&self.reconciler)));
        let proxy = Proxy::new(
            Arc::clone(&keys),
            Callers::new(Arc::clone(&sandboxes), self.reporter.clone(), Arc::clone(self.secrets())),
            self.config.upstream_proxy.clone(),
        )?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for listener in listeners.into_iter().chain(transparent) {
            let _inside = runtime.enter();
            runtime.spawn(Arc::clone(&proxy).serve(tokio::net::TcpListener::from_std(listener)?));
        }
        let changes = Arc::clone(&self.reporter.listener_changes);
        let faults = Arc::clone(&self.listener_faults);
        runtime.spawn(Listeners::new(sandboxes, Arc::clone(&proxy), port, faults)?.follow(changes));
        let mut states = self.reconciler.watch();
        // Closes the open connections that a sandbox's new policy refuses.
        let follow_policies = async move {
            let mut checked = 0;
            while let Ok(revision) =
                states.wait_for(|state| state.revision != checked).await.map(|state| state.revision)
            {
                checked = revision;
                proxy.recheck_connections();
            }
        };
        thread::Builder::new().name("proxy".to_owned()).spawn(move || runtime.block_on(follow_policies))?;

        // Each connection through it takes two descriptors.
        let maximum = getrlimit(Resource::Nofile).maximum;
        if let Some(Err(error)) = self
            .config
            .keys
            .as_ref()
            .map(|_| setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }))
        {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        addresses.iter().for_each(|address| tracing::info!("the proxy listens on {address}"));
        if let Some(upstream) = &self.config.upstream_proxy {
            tracing::info!("the proxy connects through {}", upstream.endpoint());
        }
        self.reconciler.set_proxy_listeners(ProxyListeners {
            explicit: addresses.clone(),
            transparent_port: Some(port),
        });
        Ok(Running { keys, addresses, trust: self.config.trust.clone() })
    }
}
