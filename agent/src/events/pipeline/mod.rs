//! Turns the kernel's records into events: names the sandbox, describes the operation, deduplicates and redacts.

mod bursts;
mod deduplicate;
mod describe;
mod refusals;
mod requests;
mod sandbox_info;
#[cfg(test)]
mod tests;
mod tool_calls;
mod waiting;

use std::{collections::HashMap, sync::Arc, time::Instant};

use agent_common::{
    record::{Dropped, Violation},
    sandbox::{NO_POLICY, PolicyKey},
};
use jiff::Timestamp;

pub use self::describe::time;
use agent_api::{
    Category, Details, Disposition, Event, GapStage, Lifecycle, SandboxId, SandboxRef, from_nul_terminated,
    why::{Question, Refusal},
};
use agent_policy::Compiled;
use agent_proxy::Report;

use self::{
    bursts::{Burst, Bursts},
    deduplicate::Deduplicator,
    sandbox_info::SandboxInfo,
    waiting::HoldQueue,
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

/// The buffers for one class of events. Allowed activity has its own, so that it cannot displace violations.
#[derive(Default)]
struct Buffers {
    repeats: Deduplicator,
    waiting: HoldQueue,
}

pub struct Pipeline {
    node: String,
    /// Whether a journal wants lifecycle events.
    wants_lifecycle: bool,
    known: HashMap<u64, SandboxInfo>,
    buffers: [Buffers; 2],
    bursts: Bursts,
    last_seq: u64,
}

impl Pipeline {
    pub fn new(wants_lifecycle: bool) -> Self {
        Self {
            node: agent_sys::node_name(),
            wants_lifecycle,
            known: HashMap::new(),
            buffers: Default::default(),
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
        self.known.insert(sandbox.id, SandboxInfo { name: sandbox.path, labels, ..SandboxInfo::default() });
        let start = self.lifecycle_event(Lifecycle::Start, sandbox.id, name, time);
        start
            .into_iter()
            .chain(policy.and_then(|policy| self.policy_event(sandbox.id, policy, time)))
            .collect()
    }

    pub fn load_names(&mut self, context: &impl Context) {
        for Sandbox { cgroup, policy } in context.sandboxes().unwrap_or_default() {
            let known = self.known.entry(cgroup.id).or_default();
            (known.name, known.labels) = (cgroup.path, policy.policy.labels.clone());
        }
    }

    /// Forgets the sandboxes whose end record was lost, and emits an event for each changed policy. Call it only when
    /// no record is waiting.
    pub fn review(&mut self, context: &impl Context) -> Vec<Event> {
        let Some(sandboxes) = context.sandboxes() else { return Vec::new() };
        let (mut earlier, now) = (std::mem::take(&mut self.known), Timestamp::now());
        let mut events = Vec::new();
        for Sandbox { cgroup, policy } in sandboxes {
            let known = earlier.remove(&cgroup.id).unwrap_or_default();
            self.known.insert(
                cgroup.id,
                SandboxInfo { name: cgroup.path, labels: policy.policy.labels.clone(), ..known },
            );
            events.extend(self.policy_event(cgroup.id, &policy, now));
        }
        // A sandbox that has only just ended still has records to come, so it is kept until the next review.
        self.known.extend(
            earlier
                .into_iter()
                .filter(|(_, known)| !known.policy.is_empty())
                .map(|(id, known)| (id, SandboxInfo { policy: String::new(), ..known })),
        );
        self.send(Vec::new(), events, context)
    }

    fn info_of(&mut self, sandbox: u64, context: &impl Context) -> &mut SandboxInfo {
        if !self.known.contains_key(&sandbox) {
            self.load_names(context);
        }
        self.known
            .entry(sandbox)
            .or_insert_with(|| SandboxInfo { name: format!("cgroup-{sandbox}"), ..SandboxInfo::default() })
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

    /// Processes one record. File changes may be held back until `end_bursts`.
    pub fn take(&mut self, record: Record, context: &impl Context) -> Vec<Event> {
        let events = match record {
            Record::NewCgroup(created) if created.policy != NO_POLICY => {
                let sandbox = Cgroup { id: created.sandbox, path: from_nul_terminated(&created.path) };
                let policy = context.policy(&sandbox.path, created.policy);
                self.begin(
                    sandbox,
                    &from_nul_terminated(&created.policy_name),
                    policy.as_deref(),
                    time(created.header.time),
                )
            }
            Record::NewCgroup(created) => {
                if let Some(known) = self.known.get_mut(&created.within) {
                    known.add_cgroup(created.sandbox as u32, &from_nul_terminated(&created.path));
                }
                Vec::new()
            }
            Record::NeedsFilters | Record::NeedsListener => Vec::new(),
            Record::End(end) => {
                let mut events = self.end_burst(end.sandbox, context);
                events.extend(self.take_repeats(Some(end.sandbox)));
                events.extend(self.lifecycle_event(
                    Lifecycle::End,
                    end.sandbox,
                    &from_nul_terminated(&end.policy_name),
                    time(end.header.time),
                ));
                self.known.remove(&end.sandbox);
                events
            }
            Record::Violation(record) => {
                let mut events = self.end_burst(record.sandbox, context);
                events.extend(self.emit(&record, context, Self::deduplicate));
                events
            }
            Record::Activity(record) => self.take_allowed(record, context),
        };
        self.send(Vec::new(), events, context)
    }

    fn take_allowed(&mut self, record: Activity, context: &impl Context) -> Vec<Event> {
        match describe::change(&record) {
            Some((_, target)) if self.bursts.is_repeat(&record, &target) => {
                self.emit(&record.to_violation(), context, |this, event| {
                    this.buffers_for(&event).repeats.add_repeat(event, Instant::now())
                })
            }
            Some((operation, target)) => {
                let ended = self.bursts.add(record, operation, target);
                ended.map(|burst| self.emit_burst(burst, context)).unwrap_or_default()
            }
            None => {
                let (mut events, whole) = (self.end_burst(record.sandbox(), context), record.to_violation());
                events.extend(self.emit(&whole, context, |this, mut event| {
                    describe::add_process(&mut event, &whole, record.arguments());
                    if event.control == Category::Process { Some(event) } else { this.deduplicate(event) }
                }));
                events
            }
        }
    }

    /// Emits the open bursts. Call it after each batch of calls to `take`.
    pub fn end_bursts(&mut self, context: &impl Context) -> Vec<Event> {
        let events =
            self.bursts.end_all().into_iter().flat_map(|burst| self.emit_burst(burst, context)).collect();
        self.send(Vec::new(), events, context)
    }

    fn end_burst(&mut self, sandbox: u64, context: &impl Context) -> Vec<Event> {
        self.bursts.end(sandbox).map(|burst| self.emit_burst(burst, context)).unwrap_or_default()
    }

    fn emit_burst(&mut self, mut burst: Burst, context: &impl Context) -> Vec<Event> {
        let earlier = burst.take_earlier();
        let details = (!earlier.is_empty()).then_some(Details::Burst { earlier });
        self.emit(&burst.last.to_violation(), context, |_, event| Some(Event { details, ..event }))
    }

    /// Builds the record's event and passes it through `finish`. If the sandbox's policy has changed, the event for
    /// that comes first.
    fn emit(
        &mut self,
        record: &Violation,
        context: &impl Context,
        finish: impl FnOnce(&mut Self, Event) -> Option<Event>,
    ) -> Vec<Event> {
        let known = self.info_of(record.sandbox, context);
        let container = (record.process.pid != 0)
            .then(|| known.container(record.sandbox, record.process.cgroup, context));
        let (name, labels, policy) =
            (known.name.clone(), known.labels.clone(), context.policy(&known.name, record.policy));
        let Some(mut event) = describe::event(record, &self.node, &name, policy.as_deref()) else {
            return Vec::new();
        };
        (event.sandbox.labels, event.sandbox.container) = (labels, container.flatten());
        let (time, emitted) = (event.time, finish(self, event));
        let began = emitted.as_ref().map_or(time, Event::began);
        let change = policy.and_then(|policy| self.policy_event(record.sandbox, &policy, began));
        change.into_iter().chain(emitted).collect()
    }

    pub fn take_request(&mut self, report: Report, context: &impl Context) -> Vec<Event> {
        let event = self.deduplicate(requests::event(report, &self.node));
        self.send(Vec::new(), event.into_iter().collect(), context)
    }

    /// Answers a sandbox's question. Call `flush_sandbox` first, so that waiting repeats stay with their tool call.
    pub fn answer(&mut self, sandbox: u64, question: &Question, context: &impl Context) -> Vec<Refusal> {
        self.info_of(sandbox, context).answer(question)
    }

    pub fn take_dropped(&mut self, sandbox: u64, dropped: &Dropped, context: &impl Context) -> Vec<Event> {
        self.info_of(sandbox, context);
        let (policy, from) = (from_nul_terminated(&dropped.policy_name), time(dropped.since));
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

    /// Emits a lifecycle event. One without a sandbox may concern any sandbox.
    pub fn take_lifecycle(
        &mut self,
        lifecycle: Lifecycle,
        sandbox: Option<SandboxRef>,
        context: &impl Context,
    ) -> Vec<Event> {
        let event = lifecycle.event(sandbox.unwrap_or_default(), &self.node, Timestamp::now());
        // It is not held back for its container's name, because whoever ordered a response is waiting for it to be
        // stored.
        self.send(vec![waiting::enriched(event, context)], Vec::new(), context)
    }

    fn buffers_for(&mut self, event: &Event) -> &mut Buffers {
        &mut self.buffers[usize::from(event.is_activity())]
    }

    fn deduplicate(&mut self, event: Event) -> Option<Event> {
        self.buffers_for(&event).repeats.add(event, Instant::now())
    }

    fn take_repeats(&mut self, sandbox: Option<u64>) -> Vec<Event> {
        let sandbox = sandbox.map(SandboxId::from);
        self.buffers.iter_mut().flat_map(|buffers| buffers.repeats.take_of(sandbox)).collect()
    }

    /// Emits the repeats, and the events without a container's name, that have waited long enough.
    pub fn flush_due(&mut self, context: &impl Context) -> Vec<Event> {
        let now = Instant::now();
        self.bursts.expire_first_seen(agent_sys::nanos_since_boot());
        let released =
            self.buffers.iter_mut().flat_map(|buffers| buffers.waiting.release(context, Some(now))).collect();
        let repeats = self.buffers.iter_mut().flat_map(|buffers| buffers.repeats.take_due(now)).collect();
        self.send(released, repeats, context)
    }

    pub fn flush_sandbox(&mut self, sandbox: u64, context: &impl Context) -> Vec<Event> {
        let events = self.take_repeats(Some(sandbox));
        self.send(Vec::new(), events, context)
    }

    pub fn flush_all(&mut self, context: &impl Context) -> Vec<Event> {
        let repeats = self.take_repeats(None);
        let ready = self.send(Vec::new(), repeats, context);
        let held =
            self.buffers.iter_mut().flat_map(|buffers| buffers.waiting.release(context, None)).collect();
        [ready, self.send(held, Vec::new(), context)].concat()
    }

    /// Redacts and numbers `events`, and those of `fresh` that need not wait for a container's name. Every event
    /// leaves through here, so no sink can get a secret. Repeats have already been counted, by their unredacted
    /// targets.
    fn send(&mut self, mut events: Vec<Event>, fresh: Vec<Event>, context: &impl Context) -> Vec<Event> {
        for mut event in fresh {
            if event.action != Disposition::Noted
                && let Some(known) = event.sandbox.id.cgroup().and_then(|id| self.known.get_mut(&id))
            {
                known.tool_calls.attribute(&mut event);
                known.refusals.add(&event, known.tool_calls.has_open_call_of(&event));
            }
            self.buffers_for(&event).waiting.pass(event, &mut events, context, Instant::now());
        }
        events.iter_mut().for_each(agent_api::redact);
        for event in events.iter_mut().filter(|event| !event.is_activity()) {
            self.last_seq += 1;
            event.seq = self.last_seq;
        }
        events
    }
}
