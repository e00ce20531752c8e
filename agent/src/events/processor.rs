//! Reads the ring buffers and the proxy's reports, and turns them into events.

use std::{collections::HashMap, future::poll_fn, sync::Arc, time::Duration};

use agent_api::{Event, GapStage, Lifecycle, from_nul_terminated};
use agent_common::{
    sandbox::PolicyKey,
    violation::{Action, Kind},
};
use agent_dataplane::{Cgroup, Record, Records};
use agent_policy::Compiled;
use agent_proxy::Report;
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior},
};

use super::{
    Reporter,
    counters::Message,
    pipeline::{self, Context, Pipeline},
    responses::{RuleCounters, Violations},
};
use crate::{
    reconciler::{Reconciler, Result, Sandbox},
    workloads::{self, Workloads},
};

/// The most records handled at a time, so that a flood leaves time for other work.
const BATCH: usize = 256;
/// More records than the ring buffers hold.
const DRAIN_ALL: usize = 64 * BATCH;
const FLUSH_EVERY: Duration = Duration::from_millis(500);

pub struct Processor {
    pub(super) reporter: Reporter,
    pub(super) records: Box<dyn Records>,
    requests: mpsc::Receiver<Message>,
    pub(super) pipeline: Pipeline,
    pub(super) rule_counters: HashMap<u64, RuleCounters>,
    flush: Interval,
    has_backlog: bool,
    /// The state's revision when the sandboxes' policies were last reviewed.
    reviewed: u64,
    pub(super) created_containers: Vec<String>,
}

impl Context for Reconciler {
    fn policy(&self, sandbox: &str, key: PolicyKey) -> Option<Arc<Compiled>> {
        self.read(|state| state.policy(sandbox, key).cloned())
    }

    fn sandboxes(&self) -> Option<Vec<Sandbox>> {
        Some(self.snapshot().inspect_err(|error| tracing::warn!("{error}")).ok()?.sandboxes)
    }

    fn workloads<T>(&self, look: impl FnOnce(&Workloads) -> T) -> T {
        self.read(|state| look(&state.workloads))
    }

    fn cgroups_in(&self, sandbox: &Cgroup) -> Vec<Cgroup> {
        self.dataplane.cgroups().tree(sandbox)
    }
}

impl Processor {
    /// Must be called inside a tokio runtime. Only a journal has a use for lifecycle events.
    pub fn open(
        reporter: Reporter,
        requests: mpsc::Receiver<Message>,
        wants_lifecycle: bool,
    ) -> Result<Self> {
        let (records, mut pipeline) =
            (reporter.reconciler.dataplane.records()?, Pipeline::new(wants_lifecycle));
        reporter.counters().activity_lost = records.unreadable().map_or(0, |unreadable| unreadable.activity);
        pipeline.load_names(&*reporter.reconciler);
        let mut flush = tokio::time::interval(FLUSH_EVERY);
        flush.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (rule_counters, created_containers) = Default::default();
        Ok(Self {
            reporter,
            records,
            requests,
            pipeline,
            rule_counters,
            flush,
            has_backlog: true,
            reviewed: 0,
            created_containers,
        })
    }

    /// Returns a gap event if the previous build left records that this one cannot decode.
    pub(super) fn report_upgrade(&mut self) -> Vec<Event> {
        let Some(lost) = self.records.unreadable() else { return Vec::new() };
        let gap = Lifecycle::Gap {
            stage: GapStage::Upgrade,
            count: lost.violations + lost.activity,
            from: pipeline::time(lost.since),
        };
        self.with_pipeline(|pipeline, context| pipeline.take_lifecycle(gap, None, context))
    }

    pub(super) fn with_pipeline(
        &mut self,
        work: impl FnOnce(&mut Pipeline, &Reconciler) -> Vec<Event>,
    ) -> Vec<Event> {
        let events = work(&mut self.pipeline, &self.reporter.reconciler);
        events
            .iter()
            .filter(|event| event.sandbox.pod.is_some())
            .for_each(|event| self.reporter.counters().count(event));
        events
    }

    /// Waits for something to happen, and returns its events, which may be none. Cancel-safe.
    pub async fn next_events(&mut self) -> Vec<Event> {
        tokio::select! {
            () = tokio::task::yield_now(), if self.has_backlog => self.read(BATCH),
            () = poll_fn(|context| self.records.poll_changed(context)) => self.read(BATCH),
            Some(message) = self.requests.recv() => {
                // The sandbox's earlier records, including its creation, come first.
                let earlier = self.read_records(BATCH);
                [earlier, self.take_message(message)].concat()
            }
            _ = self.flush.tick() => self.flush_due(),
        }
    }

    /// Processes everything that is waiting, and returns its events.
    pub fn catch_up(&mut self) -> Vec<Event> {
        let revision = self.reporter.reconciler.read(|state| state.revision);
        let mut events = self.read(DRAIN_ALL);
        if std::mem::replace(&mut self.reviewed, revision) != revision {
            events.extend(self.review());
        }
        events
    }

    fn read(&mut self, limit: usize) -> Vec<Event> {
        let mut events = self.read_records(limit);
        for message in Vec::from_iter(std::iter::from_fn(|| self.requests.try_recv().ok()).take(limit)) {
            events.extend(self.take_message(message));
        }
        events
    }

    fn read_records(&mut self, limit: usize) -> Vec<Event> {
        let mut events = Vec::new();
        self.has_backlog = (0..limit)
            .all(|_| self.records.next().map(|record| self.take_record(record, &mut events)).is_some());
        events.extend(self.with_pipeline(|pipeline, context| pipeline.end_bursts(context)));
        events
    }

    fn take_record(&mut self, record: Record, events: &mut Vec<Event>) {
        let mut violation = None;
        match &record {
            Record::NeedsFilters => self.reporter.reconciler.attach_gvisor_filters(),
            Record::NeedsListener => self.reporter.listener_changes.notify_one(),
            Record::NewCgroup(created) => self
                .created_containers
                .extend(workloads::container_id(&from_nul_terminated(&created.path)).map(str::to_owned)),
            Record::End(end) => {
                events.extend(self.take_dropped(Some(end.sandbox)));
                self.reporter.counters().proxied.remove(&end.sandbox);
                self.rule_counters.remove(&end.sandbox);
                self.reporter.listener_changes.notify_one();
            }
            Record::Violation(it) => {
                let kind = it.verdict.kind().zip(Action::from_index(it.action));
                violation =
                    kind.map(|kind| (it.sandbox, from_nul_terminated(&it.policy_name), kind, it.header.time));
            }
            Record::Activity(..) => {}
        }
        events.extend(self.with_pipeline(|pipeline, context| pipeline.take(record, context)));
        if let Some((sandbox, ref policy, (kind, action), time)) = violation {
            events.extend(self.apply_response_rules(&Violations {
                sandbox,
                policy,
                kind,
                action,
                time,
                span: 0,
                count: 1,
            }));
        }
    }

    fn take_message(&mut self, message: Message) -> Vec<Event> {
        match message {
            Message::Request(report) => self.take_request(*report),
            Message::Question { sandbox, question, reply } => {
                let earlier = self.read_records(DRAIN_ALL);
                let repeats =
                    self.with_pipeline(|pipeline, context| pipeline.flush_sandbox(sandbox, context));
                // A sandbox that has disconnected needs no reply.
                let _ = reply.send(self.pipeline.answer(sandbox, &question, &*self.reporter.reconciler));
                [earlier, repeats].concat()
            }
        }
    }

    fn take_request(&mut self, report: Report) -> Vec<Event> {
        let (id, policy, violation) =
            (report.sandbox.id, report.sandbox.policy.clone(), report.outcome.violation());
        let mut events = self.with_pipeline(|pipeline, context| pipeline.take_request(report, context));
        if let Some((sandbox, (kind, action))) = id.cgroup().zip(violation) {
            events.extend(self.apply_response_rules(&Violations {
                sandbox,
                policy: &policy,
                kind,
                action,
                time: agent_sys::nanos_since_boot(),
                span: 0,
                count: 1,
            }));
        }
        events
    }

    fn flush_due(&mut self) -> Vec<Event> {
        let has_changed = self.reporter.reconciler.read(|state| state.revision) != self.reviewed;
        let mut events = if has_changed { self.catch_up() } else { self.read(BATCH) };
        events.extend(self.take_dropped(None));
        events.extend(self.with_pipeline(|pipeline, context| pipeline.flush_due(context)));
        events
    }

    pub(super) fn flush_all(&mut self) -> Vec<Event> {
        [
            self.catch_up(),
            self.take_dropped(None),
            self.with_pipeline(|pipeline, context| pipeline.flush_all(context)),
        ]
        .concat()
    }

    /// Brings what is known of the sandboxes up to date. No record may be waiting.
    fn review(&mut self) -> Vec<Event> {
        let events =
            [self.take_dropped(None), self.with_pipeline(|pipeline, context| pipeline.review(context))]
                .concat();
        let (pods, is_known) =
            (self.reporter.reconciler.state().workloads.pods, |id| self.pipeline.name_of(id).is_some());
        self.rule_counters.retain(|&sandbox, _| is_known(sandbox));
        self.reporter.counters().containers.retain(|uid, _| pods.contains_key(uid));
        events
    }

    /// Returns the last events of a sandbox that has no processes left, and how many violations its events should add
    /// up to.
    pub fn finish_sandbox(&mut self, sandbox: u64) -> Result<(Vec<Event>, u64)> {
        let counted = self.reporter.reconciler.dataplane.sandbox_state(sandbox)?.tally;
        let tally = self.reporter.counters().total(sandbox, counted);
        let itemised = Kind::ALL.iter().filter(|&&kind| !Kind::ROUTINE.contains(&kind));
        let events = [
            self.catch_up(),
            self.with_pipeline(|pipeline, context| pipeline.flush_sandbox(sandbox, context)),
        ];
        Ok((events.concat(), itemised.flat_map(|&kind| tally.violations[kind as usize]).sum()))
    }
}
