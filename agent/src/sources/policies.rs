//! Keeps the reconciler's policies up to date with the files, the cluster, and the host's resolvers and home
//! directories. It reads and compiles policies on a separate thread.

use std::{io, sync::Arc, thread, time::Duration};

use agent_api::Printable;
use agent_policy::{Compiled, Homes, ResolvConf};
use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{error, info, warn};

use super::{kubernetes::ClusterPolicies, path_watch::PathWatch, policy_files::PolicyFiles};
use crate::{
    proxy::{self, ProxyService},
    reconciler::{PolicySet, Reconciler},
    status,
    worker::{ExitOnPanic, Worker},
};

const POLL_EVERY: Duration = Duration::from_secs(2);
const RESCAN_HOMES_EVERY: Duration = Duration::from_secs(10);

/// What compiling a policy takes from the host.
#[derive(PartialEq)]
struct HostInputs(Arc<Homes>, ResolvConf);

impl HostInputs {
    fn read() -> Self {
        Self(Homes::of_host(), ResolvConf::of_host())
    }
}

/// The policies of the files, as they were read before the kernel was touched.
pub struct InitialPolicies {
    files: PolicyFiles,
    policies: Vec<Arc<Compiled>>,
    rejection: Option<String>,
    inputs: HostInputs,
}

impl InitialPolicies {
    pub fn read(mut files: PolicyFiles) -> Result<Self> {
        let resolv_conf = ResolvConf::of_host();
        let (policies, rejection) = files.read_or_fall_back()?;
        Ok(Self { files, policies, rejection, inputs: HostInputs(Homes::of_host(), resolv_conf) })
    }
}

pub struct PolicySource {
    reconciler: Arc<Reconciler>,
    proxy: Arc<ProxyService>,
    files: PolicyFiles,
    /// The policies from the files that are in force.
    good: Vec<Arc<Compiled>>,
    /// Why the current files were rejected.
    rejection: Option<String>,
    inputs: HostInputs,
    /// Why the policies could not be updated after a change of `inputs`.
    staleness: Option<String>,
    cluster: Option<ClusterPolicies>,
}

#[derive(Clone)]
pub struct Policies {
    reloads: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    rejection: watch::Receiver<Option<String>>,
}

impl Policies {
    /// Reloads the policy files. The reload starts at once, whether or not its outcome is awaited.
    pub fn reload(&self) -> impl Future<Output = Result<()>> + use<> {
        let (done, outcome) = oneshot::channel();
        let _ = self.reloads.send(done);
        async { outcome.await.unwrap_or_else(|_| Err(anyhow!("the daemon is stopping"))) }
    }

    /// What is wrong with the files or the resources, while the last good policies stay in force.
    pub fn rejection(&self) -> Option<String> {
        self.rejection.borrow().clone()
    }
}

impl PolicySource {
    /// Returns once the first policies are in force.
    pub async fn start(
        InitialPolicies { files, policies, rejection, inputs }: InitialPolicies,
        cluster: Option<ClusterPolicies>,
        reconciler: Arc<Reconciler>,
        proxy: Arc<ProxyService>,
    ) -> Result<Self> {
        let good = policies.clone();
        let mut source = Self { reconciler, proxy, files, good, rejection, inputs, staleness: None, cluster };
        if let Err(error) = source.apply(policies.clone()).await {
            // A daemon that exits confines no new pod.
            if !source.cluster.as_mut().is_some_and(ClusterPolicies::hold_back_pending) {
                return Err(error);
            }
            warn!("starting with the last good policies: {error:#}");
            source.apply(policies).await?;
        }
        source.files.save(&source.good).await;
        // At boot, the DHCP lease often arrives while the programs are being loaded.
        source.refresh_host_inputs(false).await;
        source.log_loaded();
        Ok(source)
    }

    /// Starts the policies thread. With `watches_files`, it applies changed files without an explicit reload.
    pub fn spawn(mut self, watches_files: bool) -> io::Result<(Policies, Worker)> {
        // Home directories are scanned on their own thread, because their file server may hang.
        thread::Builder::new().name("homes".to_owned()).spawn(|| {
            loop {
                thread::sleep(RESCAN_HOMES_EVERY);
                Homes::rescan();
            }
        })?;
        let ((reloads, mut next_reload), (rejections, rejection)) =
            (mpsc::unbounded_channel::<oneshot::Sender<_>>(), watch::channel(self.rejections()));
        let worker = Worker::start("policies", async move |mut stopped| {
            let _exit_on_panic = ExitOnPanic;
            let mut poll = tokio::time::interval(POLL_EVERY);
            let mut resolver_files =
                PathWatch::new(ResolvConf::PATHS.map(Into::into).into()).inspect_err(warn_of_slow_resolvers);
            loop {
                let mut reply = None;
                tokio::select! {
                    Some(done) = next_reload.recv() => reply = Some((done, self.reload().await)),
                    Some(()) = async { self.cluster.as_mut()?.changed(&self.reconciler).await } => self.apply_cluster().await,
                    () = resolvers_changed(&mut resolver_files) => {
                        self.reconciler.refresh_runs();
                        self.refresh_host_inputs(true).await;
                    }
                    _ = poll.tick() => {
                        self.poll(watches_files).await;
                        poll.reset();
                    }
                    _ = &mut stopped => return,
                }
                rejections.send_replace(self.rejections());
                // A client that has disconnected needs no reply.
                let _ = reply.map(|(done, outcome)| done.send(outcome));
            }
        })?;
        Ok((Policies { reloads, rejection }, worker))
    }

    fn rejections(&self) -> Option<String> {
        let of_cluster = self.cluster.iter().flat_map(ClusterPolicies::rejections);
        let all = Vec::from_iter(self.rejection.iter().chain(&self.staleness).cloned().chain(of_cluster));
        (!all.is_empty()).then(|| all.join("; "))
    }

    async fn poll(&mut self, watches_files: bool) {
        if watches_files && self.files.have_changed() {
            info!("the policy files have changed");
            drop(self.reload().await);
        }
        self.refresh_host_inputs(false).await;
        self.proxy.start_for(self.reconciler.state().in_force());
        self.follow_secrets();
        if let Some(cluster) = &mut self.cluster
            && cluster.sync_cluster(&self.reconciler).await
        {
            self.apply_cluster().await;
        }
    }

    fn follow_secrets(&self) {
        self.proxy.secrets().follow(&self.reconciler.state(), agent_sys::time_since_boot());
    }

    /// Recompiles the policies in force if the host has changed. A file that `was_written` may look unchanged although
    /// the last compilation saw it half-written.
    async fn refresh_host_inputs(&mut self, was_written: bool) {
        let inputs = HostInputs::read();
        if inputs == self.inputs && !was_written {
            return self.staleness = None;
        }
        let before = self.reconciler.state().policies;
        let policies = self.files.compile(self.good.iter().map(|compiled| compiled.policy.clone()).collect());
        let cause = match async { self.apply(policies?).await }.await {
            Ok(()) => {
                log_new_resolvers(&before.all, &self.reconciler.state().policies.all);
                return (self.inputs, self.staleness) = (inputs, None);
            }
            Err(error) => format!(
                "the policies could not be updated after a change of the DNS resolvers or the home directories: {error:#}"
            ),
        };
        if self.staleness.as_ref() != Some(&cause) {
            warn!("{cause}");
        }
        self.staleness = Some(cause);
    }

    async fn reload(&mut self) -> Result<()> {
        let (resolv_conf, policies) = (ResolvConf::of_host(), self.files.read());
        let inputs = HostInputs(Homes::of_host(), resolv_conf);
        self.proxy.secrets().refresh();
        let outcome = async { self.apply(self.check_against_runs(policies?)?).await }.await;
        self.rejection = outcome.as_ref().err().map(|error| format!("{error:#}"));
        outcome.inspect_err(|error| error!("not reloaded: {error}"))?;
        (self.inputs, self.staleness) = (inputs, None);
        self.files.save(&self.good).await;
        self.log_loaded();
        Ok(())
    }

    /// Fails if the sandbox of a `paddock run` could change what one of these policies runs as root, or the reverse.
    /// The same goes for a sandbox with a grant.
    fn check_against_runs(&self, policies: Vec<Arc<Compiled>>) -> Result<Vec<Arc<Compiled>>> {
        let state = self.reconciler.state();
        let runs = Vec::from_iter(state.workloads.runs.values().map(|run| &*run.policy));
        let own = Vec::from_iter(policies.iter().map(Arc::as_ref));
        agent_policy::check_commands_out_of_reach(&own, &runs)?;
        agent_policy::check_commands_out_of_reach(&runs, &own)?;
        agent_policy::check_commands_out_of_reach(&own, &Vec::from_iter(state.granted().map(Arc::as_ref)))?;
        Ok(policies)
    }

    async fn apply_cluster(&mut self) {
        match (self.apply(self.good.clone()).await, &mut self.cluster) {
            (Err(error), Some(cluster)) => cluster.reject(format!("{error:#}")),
            _ => self.log_loaded(),
        }
        self.cluster.iter().for_each(|cluster| cluster.clear_arrivals(&self.reconciler));
    }

    /// Puts the files' policies in force, together with the cluster's.
    async fn apply(&mut self, files: Vec<Arc<Compiled>>) -> Result<()> {
        let state = self.reconciler.state();
        let proposal = self
            .cluster
            .as_mut()
            .map(|cluster| cluster.propose(&files, &self.files.secrets, &state))
            .transpose()?;
        let policies = proposal.as_ref().map_or(&files, |proposal| &proposal.policies).clone();
        // Sandboxes that already use the proxy must not lose access to it, even briefly.
        self.proxy.start_for(policies.iter().chain(state.in_force()));
        self.reconciler.set_policies(PolicySet::new(policies)?).await?;
        self.good = files;
        self.follow_secrets();
        self.cluster.iter_mut().zip(proposal).for_each(|(cluster, proposal)| cluster.accept(proposal));
        Ok(())
    }

    fn log_loaded(&self) {
        if self.reconciler.dataplane.cannot_enforce().is_some() {
            return;
        }
        let statuses = self
            .reconciler
            .snapshot()
            .and_then(|it| status::of_policies(&self.reconciler, &it, &Default::default()));
        for policy in statuses.inspect_err(|error| warn!("{error}")).unwrap_or_default() {
            info!("policy {} is loaded in {} mode", policy.name, policy.modes.summary());
            for shadow in &policy.shadowed {
                warn!(
                    "policy {} does not govern {}: policy {} does",
                    policy.name,
                    Printable(&shadow.cgroup),
                    shadow.by
                );
            }
            for idle in policy.matches.iter().filter(|entry| entry.sandboxes == 0) {
                info!("policy {} has no sandbox at {} yet", policy.name, idle.cgroup);
            }
        }
        for compiled in &self.reconciler.state().policies.all {
            let policy = &compiled.policy;
            compiled.resolution.warning.iter().for_each(|warning| warn!("policy {}: {warning}", policy.name));
            policy.warnings(true).iter().for_each(|warning| warn!("{warning}"));
            proxy::unreadable_secrets(policy).for_each(|error| warn!("policy {}: {error}", policy.name));
        }
    }
}

/// Resolves as soon as a resolver file has been written, so that a container that starts right after a DHCP lease finds
/// its resolvers allowed. The poll still catches what inotify does not report, such as a mount.
async fn resolvers_changed(files: &mut io::Result<PathWatch>) {
    let outcome = match files {
        Ok(watch) => watch.changed().await,
        Err(_) => std::future::pending().await,
    };
    if let Err(error) = outcome {
        *files = Err(error).inspect_err(warn_of_slow_resolvers);
    }
}

fn warn_of_slow_resolvers(error: &io::Error) {
    warn!("cannot watch the host's resolver files, so a change may take {POLL_EVERY:?} to apply: {error}");
}

fn log_new_resolvers(before: &[Arc<Compiled>], after: &[Arc<Compiled>]) {
    for (old, new) in before.iter().zip(after) {
        let (name, resolution) = (&new.policy.name, &new.resolution);
        match &resolution.warning {
            _ if old.resolution.addresses == resolution.addresses => {}
            Some(warning) => warn!("policy {name}: {warning}"),
            None => info!("policy {name} now has the resolvers {:?}", resolution.addresses),
        }
    }
}
