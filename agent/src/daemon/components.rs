//! Starts the daemon's components in order, connects them, and stops them. It works with any dataplane, including the
//! fake.

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use agent_dataplane::{Cgroups, Dataplane, DeliveryCounters, SelfTest};
use agent_kubernetes::Client;
use anyhow::{Context, Result};
use tokio::sync::mpsc;

use super::{options::Options, unenforced};
use crate::{
    alerts::{self, Alerter},
    events::{Events, Sinks},
    grants::Grants,
    otlp::{self, Exporter},
    proxy::{self, ProxyService},
    reconciler::{self, Identity, Reconciler},
    server::{Services, web},
    sources::{
        docker,
        kubernetes::{self, ClusterPolicies, PodSource},
        policies::{InitialPolicies, PolicySource},
        policy_files::PolicyFiles,
    },
    state_dir::StateDir,
    status::findings::Findings,
    why,
    worker::Worker,
    workloads::Records,
};

/// How long to wait at shutdown for the journal, standard output, the OTLP exporter and the notifier to flush in
/// turn.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

/// The validated flags, and the files that they name. Errors in them are found before the kernel is touched.
pub struct ValidatedConfig {
    options: Options,
    state_dir: StateDir,
    policies: InitialPolicies,
    otlp: Option<otlp::Shipper>,
    alerts: Option<alerts::Notifier>,
    page_token: Option<web::Token>,
    upstream_proxy: Option<agent_proxy::UpstreamProxy>,
    cluster: Option<(PodSource, ClusterPolicies)>,
}

/// What the components need from the host. Tests supply fakes.
pub struct Platform {
    pub dataplane: Arc<dyn Dataplane>,
    /// The result of the self-test that ran when the programs were opened.
    pub self_test: SelfTest,
    pub delivery: DeliveryCounters,
    pub cgroups: Cgroups,
    pub own_cgroup: String,
    /// The directory that every sandbox can read.
    pub shared_directory: PathBuf,
    /// This daemon cannot enforce, but an earlier one could.
    pub has_earlier_programs: bool,
}

/// The running daemon.
pub struct Components {
    pub services: Arc<Services>,
    policy_thread: Worker,
    event_thread: Worker,
    why_thread: Option<Worker>,
}

impl ValidatedConfig {
    pub fn new(options: Options) -> Result<Self> {
        let (state_dir, has_cluster) =
            (StateDir::open(&options.state_dir)?, options.kubernetes.kubernetes_node.is_some());
        let files =
            PolicyFiles::new(options.policy.clone(), options.secrets(), has_cluster, state_dir.clone());
        Ok(Self {
            policies: InitialPolicies::read(files)?,
            otlp: options.otlp.check(&options.state_dir)?,
            page_token: options.page.given_token()?,
            alerts: options.alerts.check(&options.state_dir)?,
            upstream_proxy: options.upstream.check()?,
            cluster: None,
            state_dir,
            options,
        })
    }

    /// Connects to the Kubernetes API server. Does nothing without `--kubernetes-node`.
    pub async fn join_cluster(
        &mut self,
        connect: impl FnOnce() -> Result<Client, agent_kubernetes::Error>,
    ) -> Result<()> {
        let options = &self.options.kubernetes;
        if let Some(node) = &options.kubernetes_node {
            self.cluster = Some(kubernetes::join(connect()?, node, options, self.state_dir.clone()).await);
        }
        Ok(())
    }

    /// Starts every component. A port in use, an unwritable state directory or a failing journal does not prevent
    /// enforcement.
    pub async fn start(self, platform: Platform, output: impl Write + Send + 'static) -> Result<Components> {
        let Self { options, state_dir, policies, otlp, alerts, page_token, upstream_proxy, cluster } = self;
        let Platform {
            dataplane,
            self_test,
            delivery,
            cgroups,
            own_cgroup,
            shared_directory,
            has_earlier_programs,
        } = platform;
        let ((pods, cluster_policies), records) = (cluster.unzip(), Records(state_dir.clone()));
        let cluster = pods.as_ref().map(|pods| pods.cluster.clone());

        let mut workloads = records.read(dataplane.cgroups(), pods.is_some())?;
        workloads.inherit(dataplane.inheritance()?);
        pods.iter().for_each(|pods| pods.add_to(&mut workloads));
        let namespace =
            cluster.as_ref().map(|cluster| cluster.client.namespace().to_owned()).unwrap_or_default();
        let config = reconciler::Config {
            identity: Identity { cgroup: own_cgroup, namespace },
            self_test,
            period: Some(Duration::from_secs(options.prove_every)),
            runtimes: options.runtime.clone(),
            engine_sockets: options.engine_socket.clone(),
            records: Some(records.clone()),
        };
        let (reconciler, worker) = Reconciler::new(Arc::clone(&dataplane), workloads, config);
        worker.spawn()?;

        let (notices, (events, event_queues)) =
            (reconciler.pod_notices(), Events::new(Arc::clone(&reconciler)));
        let keys = proxy::keys_directory(&options.state_dir);
        let config = proxy::Config {
            addresses: options.proxy_listen.clone(),
            transparent_port: options.transparent_proxy_port,
            keys: Some(keys.clone()),
            trust: shared_directory.clone(),
            upstream_proxy,
            secrets: proxy::Secrets::new(&keys, cluster.as_ref().map(|cluster| cluster.client.clone())),
        };
        let proxy = Arc::new(ProxyService::new(config, Arc::clone(&reconciler), events.reporter.clone()));
        let policies =
            PolicySource::start(policies, cluster_policies, Arc::clone(&reconciler), Arc::clone(&proxy))
                .await?;
        let starts = docker::follow(&options.engine_socket, Arc::clone(&reconciler), records, events.clone());
        if let Some(pods) = pods {
            pods.spawn(Arc::clone(&reconciler), Arc::clone(&proxy), notices);
        }
        let (policies, policy_thread) = policies.spawn(!options.no_watch)?;

        let (status_requests, mut next_status_request) = mpsc::channel(1);
        let mut sinks = Sinks::new(output, delivery, &options.state_dir, options.journal);
        sinks.otlp = otlp.map(Exporter::start).transpose().context("cannot start the OTLP exporter")?;
        let alerter = alerts.map(|config| Alerter::start(config, status_requests));
        sinks.alerter = alerter.transpose().context("cannot start posting alerts")?;
        sinks.kubernetes = cluster.as_ref().map(|cluster| cluster.recorder.clone());
        let dashboard = web::Dashboard::start(sinks.subscribe().live, &options.state_dir, dataplane)?;
        let event_thread = event_queues.start(sinks).await?;
        let own_paths =
            [&options.policy[..], &[options.state_dir.clone(), agent_policy::profile_directory()]].concat();
        let grants = Arc::new(Grants::new(Arc::clone(&reconciler), events.clone(), own_paths));
        tokio::spawn(Arc::clone(&grants).follow_deadlines());
        let why_thread = why::start(
            &shared_directory,
            Arc::clone(&reconciler),
            events.reporter.clone(),
            Some(Arc::clone(&grants)),
        )
        .inspect_err(|error| {
            tracing::warn!("`paddock why` gets no answers, and agents are not told of refusals: {error:#}")
        })
        .ok();

        // The token is created only now that the policies in force hide this state directory from sandboxes.
        let token = page_token.unwrap_or_else(|| web::Token::load_or_create(&keys));
        let sockets = options.engine_socket.clone();
        let services = Arc::new(Services {
            findings: Findings::new(
                Arc::clone(&reconciler),
                cgroups.root().to_owned(),
                sockets,
                options.max_age,
            ),
            page_token: token.expose().to_owned(),
            token_life: options.token_life,
            secrets: options.secrets(),
            http: Err("the daemon is starting".to_owned()).into(),
            stop: Default::default(),
            reconciler,
            events,
            grants,
            policies,
            starts,
            proxy,
            cluster,
            state_dir,
        });
        web::start(options.listen, Arc::clone(&services), options.page.access(token), dashboard, cgroups)
            .await;
        // Where an earlier version enforced, the label would let a faulty upgrade roll on to every other node.
        report_to_cluster(&services, options.kubernetes, !has_earlier_programs);
        let for_alerts = Arc::clone(&services);
        tokio::spawn(async move {
            while let Some(reply) = next_status_request.recv().await {
                let _ = reply.send(for_alerts.status().await.map_err(|error| error.to_string()));
            }
        });
        Ok(Components { services, policy_thread, event_thread, why_thread })
    }
}

/// Tells the cluster whether this node can enforce.
fn report_to_cluster(services: &Services, options: kubernetes::Options, may_label: bool) {
    let Some((cluster, node)) = services.cluster.clone().zip(options.kubernetes_node) else { return };
    let cause = services.reconciler.dataplane.cannot_enforce().map(str::to_owned);
    if let Some(key) = options.cannot_enforce_label.filter(|_| may_label) {
        tokio::spawn(agent_kubernetes::label_node(cluster.client, node, key, cause.clone()));
    }
    if let Some(cause) = cause {
        tokio::spawn(unenforced::post_events(Arc::clone(&services.reconciler), cluster.recorder, cause));
    }
}

impl Components {
    /// Stops the components. Enforcement stays on.
    pub async fn stop(mut self) {
        drop((self.policy_thread, self.why_thread));
        self.services.reconciler.stop().await;
        self.services.state_dir.flush().await;
        self.event_thread.close(CLOSE_TIMEOUT);
    }
}
