//! The events that the user selected. Each pass reads them again, so memory use does not depend on their number.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use agent_api::{Category, Details, Event, SandboxId};
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Error,
    attempt::{Attempt, Inconclusive},
};
use crate::Policy;

pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// A source of recorded events. Each event comes with its boot id, in the order in which it was stored. Every pass
/// yields the same events.
pub trait EventSource {
    /// Visits the events that the user selected.
    fn each_selected(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError>;

    /// Visits all lifecycle events of the selected sandboxes, regardless of the other filters, including those before `since`.
    fn each_lifecycle(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError>;

    /// The start of the selected time range.
    fn since(&self) -> Option<Timestamp>;

    /// Whether earlier events are in a damaged journal.
    fn follows_damage(&self) -> bool;

    /// After a pass that found nothing, the error that may have hidden the selected events.
    fn why_empty(&self) -> Option<SourceError> {
        None
    }
}

pub struct History {
    source: Box<dyn EventSource>,
    policy_name: Option<String>,
    pub sandboxes: usize,
    pub from: Timestamp,
    pub until: Timestamp,
    pub(super) policy_names: BTreeSet<String>,
    /// Each version that was in force, the latest last.
    pub(super) policies: Vec<Policy>,
    /// Warnings about what is missing from the journal, as sentences.
    pub(super) caveats: Vec<String>,
}

/// A boot id, and a sandbox id within that boot.
type Identity = (String, SandboxId);

/// Whether the event happened under the named policy. A gap that may concern any sandbox counts for every policy.
fn is_under(policy_name: &Option<String>, event: &Event) -> bool {
    event.sandbox.is_unspecified() || policy_name.as_ref().is_none_or(|name| *name == event.sandbox.policy)
}

impl History {
    /// With a `policy_name`, the history includes only what happened under that policy.
    pub fn new(source: impl EventSource + 'static, policy_name: Option<String>) -> Result<Self, Error> {
        let (mut seen, mut policy_names) = (HashSet::new(), BTreeSet::new());
        let (mut from, mut until) = (Timestamp::MAX, Timestamp::MIN);
        source.each_selected(&mut |boot, event| {
            if !event.sandbox.is_unspecified() && is_under(&policy_name, &event) {
                seen.insert((boot, event.sandbox.id));
                (from, until) = (from.min(event.time), until.max(event.time));
                policy_names.insert(event.sandbox.policy);
            }
        })?;
        if seen.is_empty() {
            return Err(source.why_empty().map_or(Error::Empty, Error::Source));
        }
        let (source, sandboxes, policies, caveats) = (Box::new(source), seen.len(), Vec::new(), Vec::new());
        let mut history =
            Self { source, policy_name, sandboxes, from, until, policy_names, policies, caveats };
        history.read_lifecycle(&seen)?;
        Ok(history)
    }

    /// Visits the attempts that `policy` has a say in. The programs that ran are among them only if it has rules on those.
    pub(super) fn each_attempt(
        &self,
        policy: &Policy,
        mut visit: impl FnMut(&Event, Result<Attempt, Inconclusive>),
    ) -> Result<(), Error> {
        Ok(self.source.each_selected(&mut |_, event| {
            if is_under(&self.policy_name, &event)
                && !(event.control == Category::Process && policy.exec.is_unset())
                && let Some(attempt) = Attempt::of(&event)
            {
                visit(&event, attempt);
            }
        })?)
    }

    fn read_lifecycle(&mut self, seen: &HashSet<Identity>) -> Result<(), Error> {
        let (since, mut order) = (self.source.since(), 0_u64);
        let (mut in_force, mut gaps) = (HashMap::<_, Vec<_>>::new(), BTreeMap::<String, u64>::new());
        self.source.each_lifecycle(&mut |boot, event| {
            let (identity, is_early) =
                ((boot, event.sandbox.id), since.is_some_and(|since| event.time < since));
            order += 1;
            match &event.details {
                _ if !is_under(&self.policy_name, &event) => {}
                Some(Details::Policy { digest, policy }) if seen.contains(&identity) => {
                    let versions = in_force.entry(identity).or_default();
                    if is_early {
                        versions.clear();
                    }
                    versions.push((order, digest.clone(), policy.clone()));
                }
                Some(Details::Gap { .. }) if !is_early => {
                    let lost = gaps.entry(event.target.to_string()).or_default();
                    *lost = lost.saturating_add(event.count);
                }
                _ => {}
            }
        })?;

        for (stage, lost) in gaps {
            let lost = if lost == 0 { "an unknown number of".to_owned() } else { format!("at least {lost}") };
            self.caveats.push(format!("The history has a gap: {lost} events are missing ({stage})."));
        }
        let mut is_known = in_force.len() == seen.len();
        let (mut versions, mut digests) = (Vec::from_iter(in_force.into_values().flatten()), HashSet::new());
        versions.sort_by_key(|(order, ..)| *order);
        for (_, _, policy) in versions.iter().rev().filter(|(_, digest, _)| digests.insert(digest)) {
            match Policy::deserialize(&**policy) {
                Ok(policy) => self.policies.insert(0, policy),
                Err(_) => is_known = false,
            }
        }
        let is_off = |is_on: fn(&Policy) -> bool| !self.policies.iter().all(is_on);
        let caveats = [
            (!is_known, "The journal lacks the policy that some of these sandboxes ran under."),
            (
                is_off(|it| it.record.files),
                "The policy's `record.files` was off: allowed changes to files are missing.",
            ),
            (
                is_off(|it| it.record.network),
                "The policy's `record.network` was off: allowed DNS lookups and connections are missing.",
            ),
            (
                is_off(|it| it.record.processes || it.exec.is_unset()),
                "The policy's `record.processes` was off: the programs that were allowed to run are missing.",
            ),
            (self.source.follows_damage(), "An earlier journal was damaged, and was not read."),
        ];
        self.caveats.extend(caveats.iter().filter(|(holds, _)| *holds).map(|(_, text)| (*text).to_owned()));
        Ok(())
    }
}
