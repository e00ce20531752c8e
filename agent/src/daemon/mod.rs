//! The host agent: one loop that owns the enforcer, with the servers as tasks around it.

mod cluster;
mod containers;
mod gates;
mod inspections;
mod life;
mod lock;
mod options;
mod orders;
mod outlets;
mod privileges;
mod proxying;
mod readiness;
mod records;
mod runs;
mod sources;
mod start;
mod upkeep;
mod versioned;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    time::{Instant, Interval, MissedTickBehavior},
};
use tracing::{error, info, warn};

use self::{
    cluster::Cluster, containers::Containers, gates::Gates, inspections::Inspections, outlets::Outlets,
    runs::Runs, sources::Sources, start::Entrances,
};
pub use self::{lock::Lock, options::Options, outlets::Accounts};
use agent_api::{Printable, Status};
use agent_policy::{Compiled, Policy};

use crate::{
    alerts::Alerter,
    control::{Command, Page, Server},
    discovery::{Cgroup, News},
    gateway::{self, Variables},
    otlp::Exporter,
    supervisor::Supervisor,
    web,
};

const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// Also how long a new address of the node may go unnoticed.
const TIDY_EVERY: Duration = Duration::from_secs(2);
const QUEUED_COMMANDS: usize = 64;

struct Daemon {
    options: Options,
    supervisor: Supervisor,
    sources: Sources,
    runs: Runs,
    outlets: Outlets,
    containers: Containers,
    cluster: Option<Cluster>,
    gates: Gates,
    inspections: Inspections,
    board: Arc<web::Board>,
    page: Page,
    complaint: watch::Sender<Option<String>>,
    otlp: Option<Exporter>,
}

pub async fn run(options: Options) -> Result<()> {
    // The lock comes first, so that it is dropped last.
    let (Entrances { lock: _lock, http, access, alerts, cgroups, mut next_news, mut hangup }, mut daemon) =
        Daemon::start(options).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (commands, mut next_command) = mpsc::channel(QUEUED_COMMANDS);
    let (questions, mut next_question) = mpsc::channel(QUEUED_COMMANDS);
    let alerter = alerts.map(|courier| Alerter::start(courier, questions.clone()));
    daemon.outlets.alerter = alerter.transpose().context("cannot start posting alerts")?;
    daemon.outlets.notices = daemon.cluster.as_ref().map(|cluster| cluster.notices.clone());
    let server = Server { commands, missed: daemon.outlets.missed() };
    tokio::spawn(server.serve(Server::bind()?));
    let address = http.local_addr()?;
    let source = web::Source { questions, complaint: daemon.complaint.subscribe() };
    tokio::spawn(web::serve(http, source, access, Arc::clone(&daemon.board), cgroups));
    if daemon.cluster.as_mut().is_some_and(|cluster| cluster.plug_in(&daemon.options)) {
        daemon.apply_cluster();
    }
    daemon.announce_policies()?;
    sources::keep_scanning_homes();
    agent_sys::return_free_memory();
    info!(
        "ready: every control is proven; metrics are at http://{address}/metrics, and `paddock ui` prints a link to the live page"
    );
    readiness::announce();

    let (mut flush, mut tidy) = (every(FLUSH_EVERY), every(TIDY_EVERY));
    let mut prove = every(Duration::from_secs(daemon.options.prove_every));
    loop {
        daemon.supervisor.expects_containers = daemon.containers.expects_news();
        daemon.gates.settle(&mut daemon.supervisor.enforcer, &daemon.containers.engines);
        tokio::select! {
            Some((source, news)) = next_news.recv() => daemon.hear(source, news),
            Some(news) = async { daemon.cluster.as_mut()?.next_news.recv().await } => daemon.hear_of_cluster(news),
            events = daemon.supervisor.next_events() => daemon.outlets.publish(events),
            _ = flush.tick() => daemon.outlets.publish(daemon.supervisor.flush_due()),
            _ = tidy.tick() => daemon.tidy(),
            _ = prove.tick() => {
                daemon.prove();
                prove.reset();
            }
            Some(question) = next_question.recv() => daemon.obey(question),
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
            Command::Sync(to) => {
                self.outlets.publish(self.supervisor.catch_up());
                self.outlets.publish(self.supervisor.take_untold(None));
                self.outlets.sync(to);
            }
            Command::Reload(to) => answer(to, self.reload()),
            Command::StartRun(policy, to) => answer(to, self.start_run(*policy)),
            Command::Variables(newcomer, to) => answer(to, self.variables_of(&newcomer)),
            Command::FinishRun(cgroup, to) => answer(to, self.finish_run(&cgroup)),
            Command::AbandonRun(cgroup) => self.runs.abandon(cgroup),
            Command::IsSandboxed(cgroup, to) => {
                answer(to, Ok(self.supervisor.enforcer.is_sandboxed(&cgroup)))
            }
            Command::Respond(order, to) => answer(to, self.carry_out(order)),
            Command::Gate(start, to) => self.gates.add(start, to),
            Command::Inspect(question, to) => {
                self.inspections.answer(&self.supervisor.enforcer, question, to)
            }
            Command::Page(to) => answer(to, Ok(self.page.clone())),
            Command::PolicyOf(id, to) => answer(to, self.policy_of(id)),
            Command::Stop => {}
        }
    }

    fn hear(&mut self, source: usize, news: News) {
        // The kernel's records tell whether a container that has ended was a sandbox.
        self.outlets.publish(self.supervisor.catch_up());
        self.containers.note_births(std::mem::take(&mut self.supervisor.born_containers));
        self.containers.take(source, news, &mut self.supervisor.enforcer);
    }

    fn status(&mut self) -> Result<Status> {
        let mut status = self.supervisor.enforcer.status()?;
        self.inspections.add_to(&mut status, &self.supervisor.enforcer)?;
        status.policy_rejected.clone_from(&self.sources.rejection);
        status.activity_lost = self.supervisor.activity_lost;
        self.otlp.iter().for_each(|exporter| exporter.add_to(&mut status));
        status.engines.clone_from(&self.containers.engines);
        self.cluster.iter().for_each(|cluster| cluster.add_to(&mut status));
        self.outlets.add_to(&mut status);
        Ok(status)
    }

    fn policy_of(&self, id: agent_api::SandboxId) -> Result<Box<Policy>> {
        let sandboxes = self.supervisor.enforcer.sandboxes();
        let found = sandboxes.into_iter().find(|(cgroup, _)| Some(cgroup.id) == id.cgroup());
        Ok(Box::new(found.context("it is no longer a sandbox")?.1.policy.clone()))
    }

    fn announce_policies(&self) -> Result<()> {
        for policy in self.supervisor.enforcer.status()?.policies {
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
        for policy in self.supervisor.enforcer.policies().iter().map(|compiled| &compiled.policy) {
            policy.warnings(true).iter().for_each(|warning| warn!("{warning}"));
            gateway::unreadable_secrets(policy).for_each(|error| warn!("policy {}: {error}", policy.name));
        }
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        let outcome = self.sources.read(&self.options).and_then(|files| self.apply(files));
        self.sources.rejection = outcome.as_ref().err().map(|error| format!("{error:#}"));
        outcome.inspect_err(|error| error!("not reloaded: {error}"))?;
        sources::remember(&self.sources.good, &self.options);
        self.supervisor.enforcer.set_runtimes(&self.options.runtime)?;
        self.announce_policies()
    }

    /// Puts these in force, with the cluster's.
    fn apply(&mut self, files: Vec<Arc<Compiled>>) -> Result<()> {
        // Records that are waiting name rules of the policies that are about to go.
        self.outlets.publish(self.supervisor.catch_up());
        let proposal =
            self.cluster.as_ref().map(|cluster| cluster.propose(&files, &self.options)).transpose()?;
        let policies = proposal.as_ref().map_or(&files, |proposal| &proposal.policies).clone();
        self.start_proxy_for(policies.iter().map(|compiled| &compiled.policy))?;
        self.supervisor.enforcer.apply(policies)?;
        self.sources.good = files;
        if let Some((cluster, proposal)) = self.cluster.as_mut().zip(proposal) {
            cluster.accept(proposal, &mut self.supervisor.enforcer);
        }
        self.outlets.publish(self.supervisor.review());
        Ok(())
    }

    fn start_run(&mut self, policy: Policy) -> Result<(Cgroup, Variables)> {
        if let Some(complaint) = &*self.complaint.borrow() {
            anyhow::bail!("the daemon is not enforcing: {complaint}");
        }
        let hidden =
            self.options.secrets(self.supervisor.enforcer.policies().iter().map(|compiled| &compiled.policy));
        let policy =
            Policy { selectors: Vec::new(), containers: Vec::new(), pods: Vec::new(), hidden, ..policy };
        let compiled = Compiled::new(policy.clone())?;
        self.start_proxy_for([&policy].into_iter())?;
        let name = self.runs.record(&policy)?;
        let cgroup =
            self.supervisor.enforcer.start_run(&name, compiled).inspect_err(|_| self.runs.forget(&name))?;
        self.outlets.publish(self.supervisor.note_start(&cgroup));
        let variables = self.variables_of_run(&policy, &cgroup.path);
        Ok((cgroup, variables))
    }

    fn finish_run(&mut self, cgroup: &Cgroup) -> Result<u64> {
        let (events, violations) = self.supervisor.settle(cgroup.id)?;
        self.outlets.publish(events);
        self.supervisor.enforcer.end_run(&cgroup.path)?;
        self.runs.forget(&cgroup.path);
        Ok(violations)
    }
}
