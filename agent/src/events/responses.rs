//! Acts on a sandbox, for an operator or for a rule of its policy, and makes an event of that.

use std::{collections::HashMap, sync::Arc};

use agent_api::{Details, Event, Lifecycle, Printable, Response, SandboxRef, until_zero};
use agent_common::{
    record::Dropped,
    sandbox::restraint::ISOLATED,
    violation::{Action, Kind},
};
use agent_dataplane::Cgroup;
use agent_policy::Compiled;

use super::{Processor, tripwire::Tripwire};
use crate::reconciler::{Result, State};

#[derive(Default)]
pub struct Watch {
    /// By the rule's words, so that a reload keeps the counts.
    wires: HashMap<String, Tripwire>,
    /// What it did before its last release or kill has been answered.
    answered_until: u64,
}

/// Violations of one kind, by one sandbox.
pub struct Offence<'a> {
    pub sandbox: u64,
    pub policy: &'a str,
    pub kind: Kind,
    pub action: Action,
    pub time: u64,
    /// How long before `time` the first was.
    pub span: u64,
    pub count: u64,
}

pub fn now() -> u64 {
    agent_sys::time_since_boot().as_nanos() as u64
}

/// The sandbox's policy, if that has rules in `respond`.
fn responder(state: &State, sandbox: &str, policy: &str) -> Option<Arc<Compiled>> {
    let by_name = || state.policies.all.iter().find(|compiled| compiled.policy.name == policy);
    let compiled = state.workloads.runs.get(sandbox).map(|run| &run.policy).or_else(by_name)?;
    (!compiled.policy.respond.is_empty()).then(|| Arc::clone(compiled))
}

impl Processor {
    /// Gives no event if the sandbox was like that already.
    pub(super) fn respond(
        &mut self,
        sandbox: SandboxRef,
        response: Response,
        by: String,
        note: Option<String>,
    ) -> Result<Vec<Event>> {
        let Some(id) = sandbox.id.cgroup() else { return Ok(Vec::new()) };
        if !self.reporter.reconciler.respond(&Cgroup { id, path: sandbox.name.clone() }, response)? {
            return Ok(Vec::new());
        }
        *self
            .reporter
            .counters()
            .responses
            .entry(sandbox.policy.clone())
            .or_default()
            .entry(response)
            .or_default() += 1;
        tracing::warn!("{} of {}, by {}", response.name(), Printable(&sandbox.title()), Printable(&by));
        if matches!(response, Response::Release | Response::Kill) {
            self.watches.insert(id, Watch { answered_until: now(), ..Watch::default() });
        }
        let event = Lifecycle::Response(response, Details::Response { by, note });
        Ok(self.with_pipeline(|pipeline, context| pipeline.take_lifecycle(event, Some(sandbox), context)))
    }

    pub(super) fn weigh(&mut self, offence: &Offence<'_>) -> Vec<Event> {
        let reconciler = &self.reporter.reconciler;
        let Some(name) = self.pipeline.name_of(offence.sandbox) else { return Vec::new() };
        let Some(policy) = reconciler.read(|state| responder(state, name, offence.policy)) else {
            return Vec::new();
        };
        // What an isolation refuses must not escalate it.
        let is_isolated = || {
            reconciler
                .dataplane
                .restraints()
                .is_ok_and(|all| all.get(&offence.sandbox).is_some_and(|held| held & ISOLATED != 0))
        };
        if matches!(offence.kind, Kind::NetworkOther | Kind::UnixSocket) && is_isolated() {
            return Vec::new();
        }
        let watch = self.watches.entry(offence.sandbox).or_default();
        let is_tripped = |rule: &&agent_policy::Response| {
            offence.time > watch.answered_until
                && rule.counts(offence.kind, offence.action)
                && watch.wires.entry(rule.as_written()).or_default().add(
                    rule,
                    offence.time,
                    offence.span,
                    offence.count,
                )
        };
        let (tripped, mut events) =
            (Vec::from_iter(policy.policy.respond.iter().filter(is_tripped)), Vec::new());
        let cgroup = Cgroup { id: offence.sandbox, path: name.to_owned() };
        for rule in tripped {
            let sandbox = self.reporter.reconciler.read(|state| state.reference(&cgroup, &policy));
            let outcome = self.respond(sandbox, rule.action.response(), rule.to_string(), None);
            events.extend(outcome.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default());
        }
        events
    }

    /// Tells of the gaps of one sandbox or of all. What was dropped in them counts towards the rules too.
    pub(super) fn take_dropped(&mut self, only: Option<u64>) -> Vec<Event> {
        let (all, mut events) =
            (self.records.take_dropped(only).inspect_err(|error| tracing::error!("{error}")), Vec::new());
        for (sandbox, dropped) in all.unwrap_or_default() {
            self.reporter.counters().activity_lost += dropped.activity;
            events.extend(
                self.with_pipeline(|pipeline, context| pipeline.take_dropped(sandbox, &dropped, context)),
            );
            let Dropped { tally, policy_name, since, until: time, .. } = dropped;
            let (span, policy) = (time.saturating_sub(since), &until_zero(&policy_name));
            for (&kind, counts) in Kind::ALL.iter().zip(tally.violations) {
                for (&action, count) in Action::ALL.iter().zip(counts).filter(|&(_, count)| count > 0) {
                    events.extend(self.weigh(&Offence { sandbox, policy, kind, action, time, span, count }));
                }
            }
        }
        events
    }
}
