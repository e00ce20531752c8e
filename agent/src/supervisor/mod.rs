//! An enforcer with its flow of events. The daemon has one, and so has a `run` without a daemon.

mod callers;
mod responses;
mod tripwire;

use std::collections::HashMap;

use agent_api::{ContainerRef, Event, GapStage, Lifecycle, until_zero};
use agent_common::{
    sandbox::{NO_POLICY, PolicyKey},
    violation::{Action, Kind},
};
use agent_policy::Compiled;

use self::{
    callers::Callers,
    responses::{Offence, Watch},
};
use crate::{
    discovery::{self, Cgroup, Pod},
    enforcer::{Enforcer, Error, Owner},
    gateway::Gateway,
    kernel::{Leftovers, Record, Stream},
    pipeline::{self, Context, Pipeline},
};

/// Records handled in one go, so that a flood leaves time for everything else.
const BATCH: usize = 256;
/// More than the rings hold.
const WHOLE_RING: usize = 64 * BATCH;

pub struct Supervisor {
    pub enforcer: Enforcer,
    /// Once a policy has needed the proxy.
    pub gateway: Option<Gateway>,
    callers: Callers,
    stream: Stream,
    pipeline: Pipeline,
    watches: HashMap<u64, Watch>,
    pub activity_lost: u64,
    has_backlog: bool,
    /// Whether an engine may yet tell of a container that is unknown.
    pub expects_containers: bool,
    /// The containers whose cgroups were born as sandboxes, until someone takes them.
    pub born_containers: Vec<String>,
}

struct InForce<'a>(&'a Enforcer, bool);

impl Context for InForce<'_> {
    fn policy(&self, sandbox: &str, key: PolicyKey) -> Option<&Compiled> {
        self.0.policy_of(sandbox, key)
    }

    fn sandboxes(&self) -> Vec<(Cgroup, &Compiled)> {
        self.0.sandboxes()
    }

    fn container(&self, id: &str) -> Option<&ContainerRef> {
        self.0.container(id).map(|container| &container.now)
    }

    fn pod(&self, sandbox: &str) -> Option<&Pod> {
        self.0.pods.at(sandbox)
    }

    fn cgroups_in(&self, sandbox: &Cgroup) -> Vec<Cgroup> {
        self.0.cgroups().tree(sandbox)
    }

    fn expects_containers(&self) -> bool {
        self.1
    }
}

impl Supervisor {
    pub fn new(mut enforcer: Enforcer, owner: Owner) -> Result<Self, Error> {
        let left = std::mem::take(&mut enforcer.leftovers.records);
        let mut supervisor = Self {
            stream: Stream::open(enforcer.set(), left, enforcer.taken)?,
            activity_lost: enforcer.leftovers.unreadable_activity,
            enforcer,
            gateway: None,
            callers: Callers::default(),
            pipeline: Pipeline::new(owner == Owner::Daemon),
            watches: HashMap::new(),
            has_backlog: true,
            expects_containers: false,
            born_containers: Vec::new(),
        };
        supervisor.pipeline.learn_names(&InForce(&supervisor.enforcer, false));
        Ok(supervisor)
    }

    /// The gap that a build with other records has left, if any.
    pub fn note_upgrade(&mut self) -> Vec<Event> {
        let Leftovers { unreadable_since: Some(since), unreadable_violations, unreadable_activity, .. } =
            self.enforcer.leftovers
        else {
            return Vec::new();
        };
        let gap = Lifecycle::Gap {
            stage: GapStage::Upgrade,
            count: unreadable_violations + unreadable_activity,
            from: pipeline::time(since),
        };
        self.with_pipeline(|pipeline, in_force| pipeline.take_note(gap, None, in_force))
    }

    fn with_pipeline(&mut self, work: impl FnOnce(&mut Pipeline, &InForce<'_>) -> Vec<Event>) -> Vec<Event> {
        let events = work(&mut self.pipeline, &InForce(&self.enforcer, self.expects_containers));
        events.iter().for_each(|event| self.enforcer.pods.count(event));
        events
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
            let mut offender = None;
            match &record {
                Record::Unguarded => gvisor_waits = true,
                Record::Birth(birth) => {
                    self.born_containers
                        .extend(discovery::container_id(&until_zero(&birth.path)).map(str::to_owned));
                }
                Record::End(end) => {
                    events.extend(self.take_untold(Some(end.sandbox)));
                    self.enforcer.forget_requests(end.sandbox);
                    self.watches.remove(&end.sandbox);
                }
                Record::Violation(act) => {
                    offender =
                        Some((act.sandbox, until_zero(&act.policy_name), act.verdict, act.action, act.time));
                }
                Record::Activity(..) => {}
            }
            events.extend(self.with_pipeline(|pipeline, in_force| pipeline.take(record, in_force)));
            if let Some((sandbox, ref policy, verdict, action, time)) = offender
                && let (Some(kind), Some(action)) = (verdict.kind(), Action::from_index(action))
            {
                events.extend(self.weigh(&Offence {
                    sandbox,
                    policy,
                    kind,
                    action,
                    time,
                    span: 0,
                    count: 1,
                }));
            }
            true
        });
        events.extend(self.with_pipeline(|pipeline, in_force| pipeline.end_bursts(in_force)));
        if gvisor_waits && let Err(error) = self.enforcer.guard_gvisors() {
            tracing::error!("{error}");
        }
        events
    }

    /// For the sandbox of a run, which is enrolled after its birth.
    pub fn note_start(&mut self, sandbox: &Cgroup) -> Vec<Event> {
        self.with_pipeline(|pipeline, in_force| {
            let policy = in_force.policy(&sandbox.path, NO_POLICY);
            policy.map(|policy| pipeline.start(sandbox.clone(), policy, in_force)).unwrap_or_default()
        })
    }

    pub fn flush_due(&mut self) -> Vec<Event> {
        self.callers.forget();
        let mut events = self.read(BATCH);
        events.extend(self.take_untold(None));
        events.extend(self.with_pipeline(|pipeline, in_force| pipeline.flush_due(in_force)));
        events
    }

    pub fn flush_all(&mut self) -> Vec<Event> {
        [
            self.catch_up(),
            self.take_untold(None),
            self.with_pipeline(|pipeline, in_force| pipeline.flush_all(in_force)),
        ]
        .concat()
    }

    /// Brings what is known of the sandboxes, and the proxy's verdicts, up to date. Gives the events that were waiting.
    pub fn review(&mut self) -> Vec<Event> {
        self.callers.forget();
        self.gateway.iter().for_each(Gateway::judge_again);
        let events = [
            self.catch_up(),
            self.take_untold(None),
            self.with_pipeline(|pipeline, in_force| pipeline.review(in_force)),
        ]
        .concat();
        self.watches.retain(|&sandbox, _| self.pipeline.name_of(sandbox).is_some());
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
