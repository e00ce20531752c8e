//! An enforcer with its flow of events. The daemon has one, and so has a `run` without a daemon.

use agent_common::{sandbox::PolicyKey, violation::Kind};

use crate::{
    discovery::Cgroup,
    enforcer::{Enforcer, Error},
    kernel::Stream,
    model::Event,
    pipeline::{Context, Pipeline},
    policy::Compiled,
};

/// Records handled in one go, so that a flood leaves time for everything else.
const BATCH: usize = 256;
/// More than the ring holds.
const WHOLE_RING: usize = 16 * BATCH;

pub struct Supervisor {
    pub enforcer: Enforcer,
    stream: Stream,
    pipeline: Pipeline,
    has_backlog: bool,
}

impl Context for Enforcer {
    fn policy(&self, key: PolicyKey) -> Option<&Compiled> {
        self.policy(key)
    }

    fn sandboxes(&self) -> Vec<Cgroup> {
        self.sandboxes().into_iter().map(|(cgroup, _)| cgroup).collect()
    }
}

impl Supervisor {
    pub fn new(enforcer: Enforcer) -> Result<Self, Error> {
        let mut pipeline = Pipeline::new();
        pipeline.learn_names(&enforcer);
        Ok(Self { stream: Stream::open(enforcer.set())?, enforcer, pipeline, has_backlog: true })
    }

    /// Waits for records, and gives the events that they make, which may be none. Safe to cancel.
    pub async fn next_events(&mut self) -> Vec<Event> {
        if self.has_backlog {
            tokio::task::yield_now().await;
        } else {
            self.stream.changed().await;
        }
        self.read(BATCH)
    }

    /// The events of the records that are waiting.
    pub fn catch_up(&mut self) -> Vec<Event> {
        self.read(WHOLE_RING)
    }

    fn read(&mut self, limit: usize) -> Vec<Event> {
        let mut events = Vec::new();
        self.has_backlog = (0..limit).all(|_| {
            self.stream
                .next()
                .map(|record| events.extend(self.pipeline.take(record, &self.enforcer)))
                .is_some()
        });
        events
    }

    /// For a sandbox that was enrolled after its birth.
    pub fn name(&mut self, sandbox: &Cgroup) {
        self.pipeline.name(sandbox.clone());
    }

    pub fn flush_due(&mut self) -> Vec<Event> {
        self.pipeline.flush_due()
    }

    pub fn flush_all(&mut self) -> Vec<Event> {
        [self.catch_up(), self.pipeline.flush_all()].concat()
    }

    /// Brings the sandboxes' names up to date, and gives the events that were waiting.
    pub fn relearn_names(&mut self) -> Vec<Event> {
        let events = self.catch_up();
        self.pipeline.relearn_names(&self.enforcer);
        events
    }

    /// The last events of an emptied sandbox, and how many violations all its events should add up to.
    pub fn settle(&mut self, sandbox: u64) -> Result<(Vec<Event>, u64), Error> {
        let tally = self.enforcer.tally(sandbox)?;
        let itemised = Kind::ALL.iter().filter(|&&kind| !Kind::ROUTINE.contains(&kind));
        let total = itemised.flat_map(|&kind| tally.violations[kind as usize]).sum();
        Ok(([self.catch_up(), self.pipeline.flush_sandbox(sandbox)].concat(), total))
    }
}
