//! Brings the daemon to the point where its policies are in force, taking over from the last one.

use std::sync::Arc;

use agent_policy::Compiled;
use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
};
use tracing::warn;

use super::{
    Accounts, Daemon, Lock, Options,
    cluster::Cluster,
    containers::Containers,
    gates::Gates,
    inspections::Inspections,
    outlets::Outlets,
    privileges, proxying,
    records::Records,
    runs::Runs,
    sources::{self, Sources},
};
use crate::{
    alerts::Courier,
    control::Page,
    discovery::{Cgroups, News},
    enforcer::{Enforcer, Owner},
    kernel::Requirement,
    otlp::Exporter,
    supervisor::Supervisor,
    web,
};

/// What was opened or checked before the kernel was touched, and is of use once the daemon serves.
pub struct Entrances {
    pub http: TcpListener,
    pub access: web::Access,
    pub alerts: Option<Courier>,
    pub cgroups: Cgroups,
    pub next_news: mpsc::Receiver<(usize, News)>,
    pub hangup: Signal,
    pub lock: Lock,
}

impl Daemon {
    pub(super) async fn start(options: Options) -> Result<(Entrances, Self)> {
        // Huge pages would fill in again what the heap gives back. A kernel without them has nothing to turn off.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
        // Whatever can be wrong without the kernel is found first, so that nothing is half applied.
        let mut sources = Sources::default();
        sources.good = sources.read_or_recall(&options)?;
        let otlp = options.otlp.check(&options.state_dir)?;
        let given_token = options.page.given_token()?;
        let alerts = options.alerts.check(&options.state_dir)?;
        Requirement::Root.check()?;
        let cgroups = Requirement::cgroups()?;
        Requirement::HostNamespaces.check()?;
        privileges::reduce(options.listens_on_low_port()).context("cannot give up capabilities")?;
        let lock = Lock::take()?.context("another daemon is running")?;
        let http = TcpListener::bind(options.listen)
            .await
            .with_context(|| format!("cannot listen on {}", options.listen))?;
        let (runs, surviving_runs) = Runs::recover(&options.state_dir, &cgroups)?;
        let records = Records::open(&options.state_dir)?;
        let known_containers = records.read_all()?;
        let mut cluster = Cluster::join(&options).await?;
        let start_proxy = |policies: &[Arc<Compiled>]| {
            let mut all = policies.iter().map(Arc::as_ref).chain(surviving_runs.iter().map(|(_, run)| run));
            anyhow::Ok(
                all.any(|compiled| compiled.policy.needs_proxy())
                    .then(|| options.start_proxy())
                    .transpose()?,
            )
        };
        let gateway = match &mut cluster {
            Some(cluster) => cluster
                .with_fallback(|cluster| start_proxy(&cluster.propose(&sources.good, &options)?.policies))?,
            None => start_proxy(&sources.good)?,
        };
        let hangup = signal(SignalKind::hangup())?;

        let mut enforcer = Enforcer::start(Owner::Daemon)?;
        let (accounts, lost) = Accounts::open()?;
        enforcer.taken = Some(accounts.unwritten);
        enforcer.set_runtimes(&options.runtime)?;
        enforcer.recall(known_containers);
        enforcer.recall_runs(surviving_runs);
        // Sandboxes that use the proxy already must not lose their way to it for a moment.
        enforcer.open_proxy(gateway.as_ref().map_or(&[], |gateway| &gateway.addresses))?;
        match &mut cluster {
            Some(cluster) => cluster.take_over(&mut enforcer, &sources.good, &options)?,
            None => enforcer.take_over(sources.good.clone())?,
        }
        sources::remember(&sources.good, &options);
        // Only now do the policies in force hide this state directory.
        let token =
            given_token.unwrap_or_else(|| web::Token::kept_in(&proxying::keys_folder(&options.state_dir)));
        let page = Page { address: http.local_addr()?, token: token.expose().to_owned() };
        let access = options.page.access(token);
        let lost = accounts.write_off(enforcer.leftovers.unreadable_violations) + lost;
        if lost > 0 {
            warn!(
                "{lost} violations were counted, but their events went with the last daemon or its programs"
            );
        }
        let (containers, next_news) = Containers::follow(&options.engine_socket, records, &enforcer);
        let mut daemon = Daemon {
            containers,
            cluster,
            otlp: otlp.map(Exporter::start).transpose().context("cannot start the OTLP exporter")?,
            gates: Gates::default(),
            board: Arc::default(),
            page,
            inspections: Inspections::new(options.engine_socket.clone(), options.max_age),
            complaint: watch::Sender::new(None),
            supervisor: Supervisor::new(enforcer, Owner::Daemon)?,
            outlets: Outlets::new(accounts, &options.state_dir, options.journal),
            sources,
            runs,
            options,
        };
        daemon.board.follow(daemon.outlets.subscribe().live, &daemon.options.state_dir)?;
        daemon.board.count(daemon.supervisor.enforcer.ledgers()?);
        daemon.supervisor.gateway = gateway;
        daemon.outlets.publish(daemon.supervisor.note_upgrade());

        Ok((Entrances { lock, http, access, alerts, cgroups, next_news, hangup }, daemon))
    }
}
