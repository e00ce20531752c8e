//! Keeps the reconciler's policies up to date with the files, the cluster, and what they take from the host.
//! It reads and compiles on a thread of its own.

use std::{io, sync::Arc, thread, time::Duration};

use agent_api::Printable;
use agent_policy::{Compiled, Homes, ResolvConf};
use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{error, info, warn};

use super::{kubernetes::ClusterPolicies, policy_files::PolicyFiles};
use crate::{
    proxy::{self, ProxyService},
    reconciler::{PolicySet, Reconciler},
    status,
    worker::{Vital, Worker},
};

const LOOK_EVERY: Duration = Duration::from_secs(2);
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
pub struct Initial {
    files: PolicyFiles,
    policies: Vec<Arc<Compiled>>,
    rejection: Option<String>,
    inputs: HostInputs,
}

impl Initial {
    pub fn read(mut files: PolicyFiles) -> Result<Self> {
        let resolv_conf = ResolvConf::of_host();
        let (policies, rejection) = files.read_or_recall()?;
        Ok(Self { files, policies, rejection, inputs: HostInputs(Homes::of_host(), resolv_conf) })
    }
}

pub struct PolicySource {
    reconciler: Arc<Reconciler>,
    proxy: Arc<ProxyService>,
    files: PolicyFiles,
    /// Those of the files that are in force.
    good: Vec<Arc<Compiled>>,
    /// Why the files are not what is in force.
    rejection: Option<String>,
    inputs: HostInputs,
    /// Why the policies do not follow a change of the inputs.
    staleness: Option<String>,
    cluster: Option<ClusterPolicies>,
}

#[derive(Clone)]
pub struct Policies {
    reloads: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    rejection: watch::Receiver<Option<String>>,
}

impl Policies {
    /// It is begun at once, whether or not its outcome is awaited.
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
        Initial { files, policies, rejection, inputs }: Initial,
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
        source.files.remember(&source.good).await;
        source.announce();
        Ok(source)
    }

    /// With `watches_files`, a change of the files needs no reload.
    pub fn spawn(mut self, watches_files: bool) -> io::Result<(Policies, Worker)> {
        // A home's file server may hang.
        thread::Builder::new().name("homes".to_owned()).spawn(|| {
            loop {
                thread::sleep(RESCAN_HOMES_EVERY);
                Homes::rescan();
            }
        })?;
        let ((reloads, mut next_reload), (rejections, rejection)) =
            (mpsc::unbounded_channel::<oneshot::Sender<_>>(), watch::channel(self.rejections()));
        let worker = Worker::start("policies", async move |mut stopped| {
            let _vital = Vital;
            let mut look = tokio::time::interval(LOOK_EVERY);
            loop {
                let mut reply = None;
                tokio::select! {
                    Some(done) = next_reload.recv() => reply = Some((done, self.reload().await)),
                    Some(()) = async { self.cluster.as_mut()?.changed(&self.reconciler).await } => self.apply_cluster().await,
                    _ = look.tick() => {
                        self.look(watches_files).await;
                        look.reset();
                    }
                    _ = &mut stopped => return,
                }
                rejections.send_replace(self.rejections());
                // A client that has left needs no answer.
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

    async fn look(&mut self, watches_files: bool) {
        if watches_files && self.files.have_changed() {
            info!("the policy files have changed");
            drop(self.reload().await);
        }
        self.follow_host().await;
        self.proxy.start_for(self.reconciler.state().in_force());
        if let Some(cluster) = &mut self.cluster
            && cluster.tend(&self.reconciler).await
        {
            self.apply_cluster().await;
        }
    }

    async fn follow_host(&mut self) {
        let inputs = HostInputs::read();
        if inputs == self.inputs {
            return self.staleness = None;
        }
        let policies = self.files.compile(self.good.iter().map(|compiled| compiled.policy.clone()).collect());
        let cause = match async { self.apply(policies?).await }.await {
            Ok(()) => return (self.inputs, self.staleness) = (inputs, None),
            Err(error) => format!(
                "the policies do not follow a change of the resolvers or the home directories: {error:#}"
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
        let outcome = async { self.apply(policies?).await }.await;
        self.rejection = outcome.as_ref().err().map(|error| format!("{error:#}"));
        outcome.inspect_err(|error| error!("not reloaded: {error}"))?;
        (self.inputs, self.staleness) = (inputs, None);
        self.files.remember(&self.good).await;
        self.announce();
        Ok(())
    }

    async fn apply_cluster(&mut self) {
        match (self.apply(self.good.clone()).await, &mut self.cluster) {
            (Err(error), Some(cluster)) => cluster.reject(format!("{error:#}")),
            _ => self.announce(),
        }
        self.cluster.iter().for_each(|cluster| cluster.settle_arrivals(&self.reconciler));
    }

    /// Puts these in force, with the cluster's.
    async fn apply(&mut self, files: Vec<Arc<Compiled>>) -> Result<()> {
        let state = self.reconciler.state();
        let proposal = self
            .cluster
            .as_mut()
            .map(|cluster| cluster.propose(&files, &self.files.secrets, &state))
            .transpose()?;
        let policies = proposal.as_ref().map_or(&files, |proposal| &proposal.policies).clone();
        // Sandboxes that use the proxy already must not lose their way to it for a moment.
        self.proxy.start_for(policies.iter().chain(state.in_force()));
        self.reconciler.set_policies(PolicySet::new(policies)?).await?;
        self.good = files;
        self.cluster.iter_mut().zip(proposal).for_each(|(cluster, proposal)| cluster.accept(proposal));
        Ok(())
    }

    fn announce(&self) {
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
        for policy in self.reconciler.state().policies.all.iter().map(|compiled| &compiled.policy) {
            policy.warnings(true).iter().for_each(|warning| warn!("{warning}"));
            proxy::unreadable_secrets(policy).for_each(|error| warn!("policy {}: {error}", policy.name));
        }
    }
}
