//! Acts on a sandbox, for an operator or for a rule of its policy, and notes that.

use std::collections::HashMap;

use agent_api::{Details, Event, Lifecycle, Printable, Response, SandboxRef};
use agent_common::{
    record::Untold,
    violation::{Action, Kind},
};

use super::{Supervisor, tripwire::Tripwire};
use crate::{discovery::Cgroup, enforcer::Error};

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

impl Supervisor {
    /// Gives no event if the sandbox was like that already.
    pub fn respond(
        &mut self,
        sandbox: SandboxRef,
        response: Response,
        by: String,
        note: Option<String>,
    ) -> Result<Vec<Event>, Error> {
        let Some(id) = sandbox.id.cgroup() else { return Ok(Vec::new()) };
        let cgroup = Cgroup { id, path: sandbox.name.clone() };
        if !self.enforcer.respond(&cgroup, &sandbox.policy, response)? {
            return Ok(Vec::new());
        }
        tracing::warn!("{} of {}, by {}", response.name(), Printable(&sandbox.title()), Printable(&by));
        if matches!(response, Response::Release | Response::Kill) {
            self.watches.insert(cgroup.id, Watch { answered_until: now(), ..Watch::default() });
        }
        let note = Lifecycle::Response(response, Details::Response { by, note });
        Ok(self.with_pipeline(|pipeline, in_force| pipeline.take_note(note, Some(sandbox), in_force)))
    }

    pub(super) fn weigh(&mut self, offence: &Offence<'_>) -> Vec<Event> {
        let Some(name) = self.pipeline.name_of(offence.sandbox) else { return Vec::new() };
        let Some(policy) = self.enforcer.responder(name, offence.policy) else { return Vec::new() };
        // What an isolation refuses must not escalate it.
        let may_be_cut_off = matches!(offence.kind, Kind::NetworkOther | Kind::UnixSocket);
        if may_be_cut_off && self.enforcer.is_isolated(offence.sandbox) {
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
        let tripped = Vec::from_iter(policy.policy.respond.iter().filter(is_tripped).cloned());
        if tripped.is_empty() {
            return Vec::new();
        }
        let sandbox = self.enforcer.reference(&Cgroup { id: offence.sandbox, path: name.to_owned() }, policy);
        let mut respond = |rule: agent_policy::Response| {
            self.respond(sandbox.clone(), rule.action.response(), rule.to_string(), None)
        };
        tripped
            .into_iter()
            .flat_map(|rule| respond(rule).inspect_err(|error| tracing::warn!("{error}")))
            .flatten()
            .collect()
    }

    /// Tells of the gaps of one sandbox or of all. What was lost in them counts towards the rules too.
    pub fn take_untold(&mut self, only: Option<u64>) -> Vec<Event> {
        let untold = self.enforcer.take_untold(only).inspect_err(|error| tracing::error!("{error}"));
        let mut events = Vec::new();
        for (sandbox, untold) in untold.unwrap_or_default() {
            self.activity_lost += untold.activity;
            events.extend(
                self.with_pipeline(|pipeline, in_force| pipeline.take_untold(sandbox, &untold, in_force)),
            );
            let Untold { tally, policy_name, since, until: time, .. } = untold;
            let span = time.saturating_sub(since);
            let policy = &agent_api::until_zero(&policy_name);
            for (&kind, counts) in Kind::ALL.iter().zip(tally.violations) {
                for (&action, count) in Action::ALL.iter().zip(counts).filter(|&(_, count)| count > 0) {
                    events.extend(self.weigh(&Offence { sandbox, policy, kind, action, time, span, count }));
                }
            }
        }
        events
    }
}
