//! The host agent: one loop that owns the enforcer, with the servers as tasks around it.

mod lock;
mod outlets;
mod runs;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    time::{Instant, Interval, MissedTickBehavior},
};
use tracing::{error, info, warn};

pub use self::lock::Lock;
use self::{outlets::Outlets, runs::Runs};
use crate::{
    control::{Command, Server},
    discovery::Cgroup,
    enforcer::{self, Enforcer, Owner},
    kernel::Requirement,
    model::Status,
    policy::{self, Compiled, Policy, Selection},
    supervisor::Supervisor,
    web,
};

const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// Also how long a new address of the node may go unnoticed.
const TIDY_EVERY: Duration = Duration::from_secs(2);
const QUEUED_COMMANDS: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// A policy file, or a folder of them; repeatable
    #[arg(long, required = true, value_name = "PATH")]
    policy: Vec<PathBuf>,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:9744", value_name = "ADDR:PORT")]
    listen: SocketAddr,
    /// Where to keep what a restarted daemon needs
    #[arg(long, default_value = "/var/lib/paddock", value_name = "DIR")]
    state_dir: PathBuf,
    /// How often to prove the controls again
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    prove_every: u64,
}

struct Daemon {
    options: Options,
    supervisor: Supervisor,
    runs: Runs,
    outlets: Outlets,
    selection: watch::Sender<Selection>,
    complaint: watch::Sender<Option<String>>,
}

pub async fn run(options: Options) -> Result<()> {
    // Whatever can be wrong without the kernel is found first, so that nothing is half applied.
    let policies = read_policies(&options)?;
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    Requirement::HostNamespaces.check()?;
    Enforcer::select(&policies)?;
    let _lock = Lock::take()?.context("another daemon is running")?;
    let http = TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {}", options.listen))?;
    let (runs, surviving_runs) = Runs::recover(&options.state_dir, &cgroups)?;
    let mut hangup = signal(SignalKind::hangup())?;

    let mut enforcer = Enforcer::start(Owner::Daemon)?;
    enforcer.take_over(policies, surviving_runs)?;
    let mut daemon = Daemon {
        selection: watch::Sender::new(enforcer.selection().clone()),
        complaint: watch::Sender::new(None),
        supervisor: Supervisor::new(enforcer)?,
        outlets: Outlets::new(),
        runs,
        options,
    };

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (commands, mut next_command) = mpsc::channel(QUEUED_COMMANDS);
    let (status, mut next_scrape) = mpsc::channel(QUEUED_COMMANDS);
    let server =
        Server { commands, selection: daemon.selection.subscribe(), missed: daemon.outlets.missed() };
    tokio::spawn(server.serve(Server::bind()?));
    let address = http.local_addr()?;
    tokio::spawn(web::serve(http, web::Source { status, complaint: daemon.complaint.subscribe() }));
    daemon.announce_policies()?;
    info!("ready: every control is proven; metrics are at http://{address}/metrics");

    let (mut flush, mut tidy) = (every(FLUSH_EVERY), every(TIDY_EVERY));
    let mut prove = every(Duration::from_secs(daemon.options.prove_every));
    loop {
        tokio::select! {
            events = daemon.supervisor.next_events() => daemon.outlets.publish(events),
            _ = flush.tick() => daemon.outlets.publish(daemon.supervisor.flush_due()),
            _ = tidy.tick() => daemon.tidy(),
            _ = prove.tick() => {
                daemon.prove();
                prove.reset();
            }
            Some(answer) = next_scrape.recv() => daemon.obey(Command::Status(answer)),
            Some(command) = next_command.recv() => match command {
                Command::Stop => break,
                command => daemon.obey(command),
            },
            _ = hangup.recv() => drop(daemon.reload()),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    daemon.outlets.publish(daemon.supervisor.flush_all());
    daemon.outlets.close();
    info!("stopped; enforcement stays on until `paddock unload`");
    Ok(())
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

fn read_policies(options: &Options) -> Result<Vec<Arc<Compiled>>, policy::Error> {
    policy::load(&options.policy)?.into_iter().map(|policy| Compiled::new(policy).map(Arc::new)).collect()
}

impl Daemon {
    fn obey(&mut self, command: Command) {
        fn answer<T>(to: tokio::sync::oneshot::Sender<Result<T, String>>, outcome: Result<T>) {
            // A client that has left needs no answer.
            let _ = to.send(outcome.map_err(|error| format!("{error:#}")));
        }
        match command {
            Command::Status(to) => answer(to, self.status()),
            Command::Subscribe(to) => {
                self.outlets.publish(self.supervisor.catch_up());
                answer(to, Ok(self.outlets.subscribe()));
            }
            Command::Reload(to) => answer(to, self.reload()),
            Command::StartRun(policy, to) => answer(to, self.start_run(*policy)),
            Command::FinishRun(cgroup, to) => answer(to, self.finish_run(&cgroup)),
            Command::AbandonRun(cgroup) => self.runs.abandon(cgroup),
            Command::Stop => {}
        }
    }

    fn status(&self) -> Result<Status> {
        let mut status = self.supervisor.enforcer.status()?;
        status.events_lost.extend(self.outlets.losses());
        Ok(status)
    }

    fn announce_policies(&self) -> Result<()> {
        for policy in self.status()?.policies {
            info!("policy {} is loaded in {} mode", policy.name, policy.modes.summary());
            for shadow in &policy.shadowed {
                warn!("policy {} does not govern {}: policy {} does", policy.name, shadow.cgroup, shadow.by);
            }
            for idle in policy.matches.iter().filter(|entry| entry.sandboxes == 0) {
                info!("policy {} has no sandbox at {} yet", policy.name, idle.cgroup);
            }
        }
        for warning in
            self.supervisor.enforcer.policies().iter().flat_map(|compiled| compiled.policy.warnings(true))
        {
            warn!("{warning}");
        }
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        // Records that are waiting name rules of the policies that are about to go.
        self.outlets.publish(self.supervisor.catch_up());
        let policies = read_policies(&self.options).map_err(enforcer::Error::from);
        let outcome = policies.and_then(|policies| self.supervisor.enforcer.apply(policies));
        self.selection.send_replace(self.supervisor.enforcer.selection().clone());
        outcome.inspect_err(|error| error!("not reloaded: {error}"))?;
        self.outlets.publish(self.supervisor.relearn_names());
        self.announce_policies()
    }

    fn start_run(&mut self, policy: Policy) -> Result<Cgroup> {
        if let Some(complaint) = &*self.complaint.borrow() {
            anyhow::bail!("the daemon is not enforcing: {complaint}");
        }
        let compiled = Compiled::new(Policy { selectors: Vec::new(), ..policy })?;
        let name = self.runs.record(&compiled.policy)?;
        let cgroup =
            self.supervisor.enforcer.start_run(&name, compiled).inspect_err(|_| self.runs.forget(&name))?;
        self.supervisor.name(&cgroup);
        Ok(cgroup)
    }

    fn finish_run(&mut self, cgroup: &Cgroup) -> Result<u64> {
        let (events, violations) = self.supervisor.settle(cgroup.id)?;
        self.outlets.publish(events);
        self.supervisor.enforcer.end_run(&cgroup.path)?;
        self.runs.forget(&cgroup.path);
        Ok(violations)
    }

    fn tidy(&mut self) {
        if let Err(error) = self.supervisor.enforcer.refresh_node_addresses() {
            warn!("{error}");
        }
        for cgroup in self.runs.ended(self.supervisor.enforcer.cgroups()) {
            if let Err(error) = self.finish_run(&cgroup) {
                warn!("{error:#}");
            }
        }
    }

    fn prove(&mut self) {
        let proof = self.supervisor.enforcer.prove_again();
        let complaint = (!proof.is_complete()).then(|| proof.complaint());
        match (&complaint, self.complaint.send_replace(complaint.clone())) {
            (Some(complaint), _) => error!("NOT enforcing: {complaint}"),
            (None, Some(_)) => info!("every control is proven again"),
            (None, None) => {}
        }
        self.outlets.publish(self.supervisor.relearn_names());
        enforcer::remove_abandoned(self.supervisor.enforcer.cgroups());
    }
}
