//! An enforcer with its flow of events. The daemon has one, and so has a `run` without a daemon.

mod callers;

use std::{collections::BTreeMap, sync::atomic::AtomicU64};

use agent_common::{sandbox::PolicyKey, violation::Kind};

use self::callers::Callers;
use crate::{
    discovery::{self, Cgroup},
    enforcer::{Enforcer, Error},
    gateway::Gateway,
    kernel::{Record, Stream},
    model::{ContainerRef, Event, until_zero},
    pipeline::{Context, Pipeline},
    policy::Compiled,
};

/// Records handled in one go, so that a flood leaves time for everything else.
const BATCH: usize = 256;
/// More than the ring holds.
const WHOLE_RING: usize = 16 * BATCH;

pub struct Supervisor {
    pub enforcer: Enforcer,
    /// Once a policy has needed the proxy.
    pub gateway: Option<Gateway>,
    callers: Callers,
    stream: Stream,
    pipeline: Pipeline,
    has_backlog: bool,
    /// Whether an engine may yet tell of a container that is unknown.
    pub expects_containers: bool,
    /// The containers whose cgroups were born as sandboxes, until someone takes them.
    pub born_containers: Vec<String>,
}

struct InForce<'a>(&'a Enforcer, bool);

impl Context for InForce<'_> {
    fn policy(&self, key: PolicyKey) -> Option<&Compiled> {
        self.0.policy(key)
    }

    fn sandboxes(&self) -> Vec<Cgroup> {
        self.0.sandboxes().into_iter().map(|(cgroup, _)| cgroup).collect()
    }

    fn container(&self, id: &str) -> Option<&ContainerRef> {
        self.0.container(id).map(|container| &container.now)
    }

    fn labels(&self, sandbox: &str) -> Option<&BTreeMap<String, String>> {
        self.0.labels(sandbox)
    }

    fn expects_containers(&self) -> bool {
        self.1
    }
}

impl Supervisor {
    pub fn new(enforcer: Enforcer) -> Result<Self, Error> {
        let mut supervisor = Self {
            stream: Stream::open(enforcer.set())?,
            enforcer,
            gateway: None,
            callers: Callers::default(),
            pipeline: Pipeline::new(),
            has_backlog: true,
            expects_containers: false,
            born_containers: Vec::new(),
        };
        supervisor.with_pipeline(|pipeline, in_force| pipeline.learn_names(in_force));
        Ok(supervisor)
    }

    /// Has each violation counted there as it comes in.
    pub fn count_taken_in(&mut self, taken: &'static AtomicU64) {
        self.stream.taken = Some(taken);
    }

    fn with_pipeline<T>(&mut self, work: impl FnOnce(&mut Pipeline, &InForce<'_>) -> T) -> T {
        work(&mut self.pipeline, &InForce(&self.enforcer, self.expects_containers))
    }

    /// Waits for records, and gives the events that they make, which may be none. Safe to cancel.
    pub async fn next_events(&mut self) -> Vec<Event> {
        if self.has_backlog {
            tokio::task::yield_now().await;
        } else {
            let asked = async { self.gateway.as_mut()?.asks.recv().await };
            tokio::select! {
                () = self.stream.changed() => {}
                Some(ask) = asked => return self.answer(ask),
            }
        }
        self.read(BATCH)
    }

    /// The events of the records that are waiting.
    pub fn catch_up(&mut self) -> Vec<Event> {
        self.read(WHOLE_RING)
    }

    fn read(&mut self, limit: usize) -> Vec<Event> {
        let (mut events, mut gvisor_waits) = (self.answer_waiting(limit), false);
        self.has_backlog = (0..limit).all(|_| {
            let Some(record) = self.stream.next() else { return false };
            match &record {
                Record::Unguarded => gvisor_waits = true,
                Record::Birth(birth) => {
                    self.born_containers
                        .extend(discovery::container_id(&until_zero(&birth.path)).map(str::to_owned));
                }
                Record::End(end) => self.enforcer.forget_requests(end.sandbox),
                Record::Violation(_) => {}
            }
            events.extend(self.with_pipeline(|pipeline, in_force| pipeline.take(record, in_force)));
            true
        });
        if gvisor_waits && let Err(error) = self.enforcer.guard_gvisors() {
            tracing::error!("{error}");
        }
        events
    }

    /// For a sandbox that was enrolled after its birth.
    pub fn name(&mut self, sandbox: &Cgroup) {
        self.pipeline.name(sandbox.clone());
    }

    pub fn flush_due(&mut self) -> Vec<Event> {
        self.callers.forget();
        self.with_pipeline(|pipeline, in_force| pipeline.flush_due(in_force))
    }

    pub fn flush_all(&mut self) -> Vec<Event> {
        [self.catch_up(), self.with_pipeline(|pipeline, in_force| pipeline.flush_all(in_force))].concat()
    }

    /// Brings the sandboxes' names and the proxy's verdicts up to date, and gives the events that were waiting.
    pub fn relearn_names(&mut self) -> Vec<Event> {
        self.callers.forget();
        self.gateway.iter().for_each(Gateway::judge_again);
        let events = self.catch_up();
        self.with_pipeline(|pipeline, in_force| pipeline.relearn_names(in_force));
        events
    }

    /// The last events of an emptied sandbox, and how many violations all its events should add up to.
    pub fn settle(&mut self, sandbox: u64) -> Result<(Vec<Event>, u64), Error> {
        let mut events = self.answer_waiting(WHOLE_RING);
        let tally = self.enforcer.tally(sandbox)?;
        let itemised = Kind::ALL.iter().filter(|&&kind| !Kind::ROUTINE.contains(&kind));
        let total = itemised.flat_map(|&kind| tally.violations[kind as usize]).sum();
        events.extend(self.catch_up());
        events.extend(self.with_pipeline(|pipeline, in_force| pipeline.flush_sandbox(sandbox, in_force)));
        Ok((events, total))
    }
}
