//! Turns the kernel's records into events: names the sandbox, spells out the act, deduplicates, redacts.

mod bursts;
mod deduplicate;
mod describe;
mod known;
mod requests;
#[cfg(test)]
mod tests;
mod waiting;

use std::{collections::HashMap, sync::Arc, time::Instant};

use agent_common::{
    record::{Dropped, Violation},
    sandbox::{NO_POLICY, PolicyKey},
};
use jiff::Timestamp;

pub use self::describe::time;
use agent_api::{Category, Details, Event, GapStage, Lifecycle, SandboxId, SandboxRef, until_zero};
use agent_policy::Compiled;
use agent_proxy::Report;

use self::{
    bursts::{Burst, Bursts},
    deduplicate::Deduplicator,
    known::Known,
    waiting::WaitingRoom,
};
use crate::{reconciler::Sandbox, workloads::Workloads};
use agent_dataplane::{Activity, Cgroup, Record};

/// What events are enriched from. A sandbox is named by its cgroup's path.
pub trait Context {
    fn policy(&self, sandbox: &str, key: PolicyKey) -> Option<Arc<Compiled>>;
    /// `None` if they cannot be listed.
    fn sandboxes(&self) -> Option<Vec<Sandbox>>;
    fn workloads<T>(&self, look: impl FnOnce(&Workloads) -> T) -> T;
    fn cgroups_in(&self, sandbox: &Cgroup) -> Vec<Cgroup>;
}

/// Activity has its own, so that it takes no room from violations.
#[derive(Default)]
struct Lane {
    repeats: Deduplicator,
    waiting: WaitingRoom,
}

pub struct Pipeline {
    node: String,
    /// Whether a journal wants lifecycle events.
    wants_lifecycle: bool,
    known: HashMap<u64, Known>,
    lanes: [Lane; 2],
    bursts: Bursts,
    last_seq: u64,
}

impl Pipeline {
    pub fn new(wants_lifecycle: bool) -> Self {
        Self {
            node: agent_sys::node_name(),
            wants_lifecycle,
            known: HashMap::new(),
            lanes: Default::default(),
            bursts: Bursts::default(),
            last_seq: 0,
        }
    }

    pub fn name_of(&self, sandbox: u64) -> Option<&str> {
        self.known.get(&sandbox).map(|known| known.name.as_str())
    }

    fn begin(
        &mut self,
        sandbox: Cgroup,
        name: &str,
        policy: Option<&Compiled>,
        time: Timestamp,
    ) -> Vec<Event> {
        let labels = policy.map(|policy| policy.policy.labels.clone()).unwrap_or_default();
        self.known.insert(sandbox.id, Known { name: sandbox.path, labels, ..Known::default() });
        let start = self.lifecycle_event(Lifecycle::Start, sandbox.id, name, time);
        start
            .into_iter()
            .chain(policy.and_then(|policy| self.policy_event(sandbox.id, policy, time)))
            .collect()
    }

    pub fn learn_names(&mut self, context: &impl Context) {
        for Sandbox { cgroup, policy } in context.sandboxes().unwrap_or_default() {
            let known = self.known.entry(cgroup.id).or_default();
            (known.name, known.labels) = (cgroup.path, policy.policy.labels.clone());
        }
    }

    /// Forgets the sandboxes whose end was lost, and tells of each changed policy. Call it when no record is waiting.
    pub fn review(&mut self, context: &impl Context) -> Vec<Event> {
        let Some(sandboxes) = context.sandboxes() else { return Vec::new() };
        let (mut earlier, now) = (std::mem::take(&mut self.known), Timestamp::now());
        let mut events = Vec::new();
        for Sandbox { cgroup, policy } in sandboxes {
            let known = earlier.remove(&cgroup.id).unwrap_or_default();
            self.known.insert(
                cgroup.id,
                Known { name: cgroup.path, labels: policy.policy.labels.clone(), ..known },
            );
            events.extend(self.policy_event(cgroup.id, &policy, now));
        }
        // One that has only just ended still has records to come.
        self.known.extend(
            earlier
                .into_iter()
                .filter(|(_, known)| !known.policy.is_empty())
                .map(|(id, known)| (id, Known { policy: String::new(), ..known })),
        );
        self.send(Vec::new(), events, context)
    }

    fn know(&mut self, sandbox: u64, context: &impl Context) -> &mut Known {
        if !self.known.contains_key(&sandbox) {
            self.learn_names(context);
        }
        self.known
            .entry(sandbox)
            .or_insert_with(|| Known { name: format!("cgroup-{sandbox}"), ..Known::default() })
    }

    fn lifecycle_event(
        &self,
        lifecycle: Lifecycle,
        sandbox: u64,
        policy: &str,
        time: Timestamp,
    ) -> Option<Event> {
        let known = self.known.get(&sandbox);
        let sandbox = SandboxRef {
            id: sandbox.into(),
            name: known.map_or_else(|| format!("cgroup-{sandbox}"), |known| known.name.clone()),
            policy: policy.to_owned(),
            labels: known.map(|known| known.labels.clone()).unwrap_or_default(),
            ..SandboxRef::default()
        };
        self.wants_lifecycle.then(|| lifecycle.event(sandbox, &self.node, time))
    }

    fn policy_event(&mut self, sandbox: u64, policy: &Compiled, time: Timestamp) -> Option<Event> {
        let (known, Details::Policy { digest, .. }) = (self.known.get_mut(&sandbox)?, policy.details())
        else {
            return None;
        };
        if known.policy == *digest {
            return None;
        }
        known.policy.clone_from(digest);
        self.lifecycle_event(Lifecycle::Policy(policy.details().clone()), sandbox, &policy.policy.name, time)
    }

    /// Changes to files may be held back until `end_bursts`.
    pub fn take(&mut self, record: Record, context: &impl Context) -> Vec<Event> {
        let events = match record {
            Record::Birth(birth) if birth.policy != NO_POLICY => {
                let sandbox = Cgroup { id: birth.sandbox, path: until_zero(&birth.path) };
                let policy = context.policy(&sandbox.path, birth.policy);
                self.begin(
                    sandbox,
                    &until_zero(&birth.policy_name),
                    policy.as_deref(),
                    time(birth.header.time),
                )
            }
            Record::Birth(birth) => {
                if let Some(known) = self.known.get_mut(&birth.within) {
                    known.add_cgroup(birth.sandbox as u32, &until_zero(&birth.path));
                }
                Vec::new()
            }
            Record::NeedsFilters => Vec::new(),
            Record::End(end) => {
                let mut events = self.end_burst(end.sandbox, context);
                events.extend(self.take_repeats(Some(end.sandbox)));
                events.extend(self.lifecycle_event(
                    Lifecycle::End,
                    end.sandbox,
                    &until_zero(&end.policy_name),
                    time(end.header.time),
                ));
                self.known.remove(&end.sandbox);
                events
            }
            Record::Violation(act) => {
                let mut events = self.end_burst(act.sandbox, context);
                events.extend(self.tell(&act, context, Self::deduplicate));
                events
            }
            Record::Activity(act) => self.take_allowed(act, context),
        };
        self.send(Vec::new(), events, context)
    }

    fn take_allowed(&mut self, act: Activity, context: &impl Context) -> Vec<Event> {
        match describe::change(&act) {
            Some((_, target)) if self.bursts.is_repeat(&act, &target) => {
                self.tell(&act.whole(), context, |this, event| {
                    this.lane(&event).repeats.add_repeat(event, Instant::now())
                })
            }
            Some((operation, target)) => {
                let ended = self.bursts.add(act, operation, target);
                ended.map(|burst| self.tell_burst(burst, context)).unwrap_or_default()
            }
            None => {
                let (mut events, whole) = (self.end_burst(act.sandbox(), context), act.whole());
                events.extend(self.tell(&whole, context, |this, mut event| {
                    describe::add_process(&mut event, &whole, act.arguments());
                    if event.control == Category::Process { Some(event) } else { this.deduplicate(event) }
                }));
                events
            }
        }
    }

    /// Call it after each run of `take`.
    pub fn end_bursts(&mut self, context: &impl Context) -> Vec<Event> {
        let events =
            self.bursts.end_all().into_iter().flat_map(|burst| self.tell_burst(burst, context)).collect();
        self.send(Vec::new(), events, context)
    }

    fn end_burst(&mut self, sandbox: u64, context: &impl Context) -> Vec<Event> {
        self.bursts.end(sandbox).map(|burst| self.tell_burst(burst, context)).unwrap_or_default()
    }

    fn tell_burst(&mut self, mut burst: Burst, context: &impl Context) -> Vec<Event> {
        let earlier = burst.take_earlier();
        let details = (!earlier.is_empty()).then_some(Details::Burst { earlier });
        self.tell(&burst.last.whole(), context, |_, event| Some(Event { details, ..event }))
    }

    /// Gives what `finish` leaves of the act's event, behind the event of its policy if that is new.
    fn tell(
        &mut self,
        act: &Violation,
        context: &impl Context,
        finish: impl FnOnce(&mut Self, Event) -> Option<Event>,
    ) -> Vec<Event> {
        let known = self.know(act.sandbox, context);
        let container =
            (act.process.pid != 0).then(|| known.container(act.sandbox, act.process.cgroup, context));
        let (name, labels, policy) =
            (known.name.clone(), known.labels.clone(), context.policy(&known.name, act.policy));
        let Some(mut event) = describe::event(act, &self.node, &name, policy.as_deref()) else {
            return Vec::new();
        };
        (event.sandbox.labels, event.sandbox.container) = (labels, container.flatten());
        let (time, told) = (event.time, finish(self, event));
        let began = told.as_ref().map_or(time, Event::began);
        let change = policy.and_then(|policy| self.policy_event(act.sandbox, &policy, began));
        change.into_iter().chain(told).collect()
    }

    pub fn take_request(&mut self, report: Report, context: &impl Context) -> Vec<Event> {
        let event = self.deduplicate(requests::event(report, &self.node));
        self.send(Vec::new(), event.into_iter().collect(), context)
    }

    pub fn take_dropped(&mut self, sandbox: u64, dropped: &Dropped, context: &impl Context) -> Vec<Event> {
        self.know(sandbox, context);
        let (policy, from) = (until_zero(&dropped.policy_name), time(dropped.since));
        let counts = [
            (GapStage::Violations, dropped.tally.violations.as_flattened().iter().sum()),
            (GapStage::Activity, dropped.activity),
        ];
        let gaps = counts.into_iter().filter(|&(_, count)| count > 0).filter_map(|(stage, count)| {
            let gap = self.lifecycle_event(
                Lifecycle::Gap { stage, count, from },
                sandbox,
                &policy,
                time(dropped.until),
            )?;
            Some(if stage == GapStage::Violations { gap.with_dropped(&dropped.tally) } else { gap })
        });
        self.send(Vec::new(), gaps.collect(), context)
    }

    /// With no sandbox, it may concern any.
    pub fn take_lifecycle(
        &mut self,
        lifecycle: Lifecycle,
        sandbox: Option<SandboxRef>,
        context: &impl Context,
    ) -> Vec<Event> {
        let event = lifecycle.event(sandbox.unwrap_or_default(), &self.node, Timestamp::now());
        // Whoever made a response is waiting for it to be stored.
        self.send(vec![waiting::completed(event, context)], Vec::new(), context)
    }

    fn lane(&mut self, event: &Event) -> &mut Lane {
        &mut self.lanes[usize::from(event.is_activity())]
    }

    fn deduplicate(&mut self, event: Event) -> Option<Event> {
        self.lane(&event).repeats.add(event, Instant::now())
    }

    fn take_repeats(&mut self, sandbox: Option<u64>) -> Vec<Event> {
        let sandbox = sandbox.map(SandboxId::from);
        self.lanes.iter_mut().flat_map(|lane| lane.repeats.take_of(sandbox)).collect()
    }

    /// The repeats and the nameless events that have waited long enough.
    pub fn flush_due(&mut self, context: &impl Context) -> Vec<Event> {
        let now = Instant::now();
        self.bursts.forget_firsts(agent_sys::time_since_boot().as_nanos() as u64);
        let released =
            self.lanes.iter_mut().flat_map(|lane| lane.waiting.release(context, Some(now))).collect();
        let repeats = self.lanes.iter_mut().flat_map(|lane| lane.repeats.take_due(now)).collect();
        self.send(released, repeats, context)
    }

    pub fn flush_sandbox(&mut self, sandbox: u64, context: &impl Context) -> Vec<Event> {
        let events = self.take_repeats(Some(sandbox));
        self.send(Vec::new(), events, context)
    }

    pub fn flush_all(&mut self, context: &impl Context) -> Vec<Event> {
        let repeats = self.take_repeats(None);
        let ready = self.send(Vec::new(), repeats, context);
        let held = self.lanes.iter_mut().flat_map(|lane| lane.waiting.release(context, None)).collect();
        [ready, self.send(held, Vec::new(), context)].concat()
    }

    /// Redacts and numbers `events`, and those of the `fresh` ones that need not wait. Every event leaves through
    /// here, so no sink can get a secret. Repeats were counted before, by their real targets.
    fn send(&mut self, mut events: Vec<Event>, fresh: Vec<Event>, context: &impl Context) -> Vec<Event> {
        for event in fresh {
            self.lane(&event).waiting.pass(event, &mut events, context, Instant::now());
        }
        events.iter_mut().for_each(agent_api::redact);
        for event in events.iter_mut().filter(|event| !event.is_activity()) {
            self.last_seq += 1;
            event.seq = self.last_seq;
        }
        events
    }
}
