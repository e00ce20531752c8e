//! Applies a response to a sandbox, for an operator or for a `respond` rule of its policy, and emits an event for it.

use std::{collections::HashMap, sync::Arc};

use agent_api::{Details, Event, Lifecycle, Printable, Response, SandboxRef, from_nul_terminated};
use agent_common::{
    record::Dropped,
    sandbox::restraint::ISOLATED,
    violation::{Action, Kind},
};
use agent_dataplane::Cgroup;
use agent_policy::Compiled;

use super::{Processor, window_counter::WindowCounter};
use crate::reconciler::{Result, State};

/// One sandbox's progress towards triggering its `respond` rules.
#[derive(Default)]
pub struct RuleCounters {
    /// Keyed by the rule's text, so that a reload keeps the counts.
    counters: HashMap<String, WindowCounter>,
    /// The time of its last release or kill. Violations up to then no longer count.
    handled_until: u64,
}

/// Violations of one kind, by one sandbox.
pub struct Violations<'a> {
    pub sandbox: u64,
    pub policy: &'a str,
    pub kind: Kind,
    pub action: Action,
    pub time: u64,
    /// How long before `time` the first of them happened.
    pub span: u64,
    pub count: u64,
}

/// The sandbox's policy, if that has rules in `respond`.
fn policy_with_responses(state: &State, sandbox: &str, policy: &str) -> Option<Arc<Compiled>> {
    let by_name = || state.policies.all.iter().find(|compiled| compiled.policy.name == policy);
    let compiled = state.workloads.runs.get(sandbox).map(|run| &run.policy).or_else(by_name)?;
    (!compiled.policy.respond.is_empty()).then(|| Arc::clone(compiled))
}

impl Processor {
    /// Applies a response. Returns no event if the sandbox was already in that state.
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
            self.rule_counters.insert(
                id,
                RuleCounters { handled_until: agent_sys::nanos_since_boot(), ..RuleCounters::default() },
            );
        }
        let event = Lifecycle::Response(response, Details::Response { by, note });
        Ok(self.with_pipeline(|pipeline, context| pipeline.take_lifecycle(event, Some(sandbox), context)))
    }

    /// Counts the violations towards the sandbox's `respond` rules, and applies the rules that they trigger.
    pub(super) fn apply_response_rules(&mut self, violations: &Violations<'_>) -> Vec<Event> {
        let reconciler = &self.reporter.reconciler;
        let Some(name) = self.pipeline.name_of(violations.sandbox) else { return Vec::new() };
        let Some(policy) = reconciler.read(|state| policy_with_responses(state, name, violations.policy))
        else {
            return Vec::new();
        };
        // Connections that are refused because of an isolation must not trigger a further response.
        let is_isolated = || {
            reconciler
                .dataplane
                .restraints()
                .is_ok_and(|all| all.get(&violations.sandbox).is_some_and(|held| held & ISOLATED != 0))
        };
        if matches!(violations.kind, Kind::NetworkOther | Kind::UnixSocket) && is_isolated() {
            return Vec::new();
        }
        let progress = self.rule_counters.entry(violations.sandbox).or_default();
        let is_triggered = |rule: &&agent_policy::Response| {
            violations.time > progress.handled_until
                && rule.counts(violations.kind, violations.action)
                && progress.counters.entry(rule.as_written()).or_default().add(
                    rule,
                    violations.time,
                    violations.span,
                    violations.count,
                )
        };
        let (triggered, mut events) =
            (Vec::from_iter(policy.policy.respond.iter().filter(is_triggered)), Vec::new());
        let cgroup = Cgroup { id: violations.sandbox, path: name.to_owned() };
        for rule in triggered {
            let sandbox = self.reporter.reconciler.read(|state| state.reference(&cgroup, &policy));
            let outcome = self.respond(sandbox, rule.action.response(), rule.to_string(), None);
            events.extend(outcome.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default());
        }
        events
    }

    /// Emits gap events for the dropped records of one sandbox, or of all. Dropped violations count towards the
    /// `respond` rules too.
    pub(super) fn take_dropped(&mut self, only: Option<u64>) -> Vec<Event> {
        let (all, mut events) =
            (self.records.take_dropped(only).inspect_err(|error| tracing::error!("{error}")), Vec::new());
        for (sandbox, dropped) in all.unwrap_or_default() {
            self.reporter.counters().activity_lost += dropped.activity;
            events.extend(
                self.with_pipeline(|pipeline, context| pipeline.take_dropped(sandbox, &dropped, context)),
            );
            let Dropped { tally, policy_name, since, until: time, .. } = dropped;
            let (span, policy) = (time.saturating_sub(since), &from_nul_terminated(&policy_name));
            for (&kind, counts) in Kind::ALL.iter().zip(tally.violations) {
                for (&action, count) in Action::ALL.iter().zip(counts).filter(|&(_, count)| count > 0) {
                    events.extend(self.apply_response_rules(&Violations {
                        sandbox,
                        policy,
                        kind,
                        action,
                        time,
                        span,
                        count,
                    }));
                }
            }
        }
        events
    }
}
