//! The chosen events. They are read anew for each pass, so their number does not matter.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use agent_api::{Details, Event, SandboxId};
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Error,
    act::{Act, Doubt},
};
use crate::Policy;

pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// Recorded events. Each comes with the id of its boot, in the order of storing, and every pass gives the same ones.
pub trait EventSource {
    /// Those that the user chose.
    fn each_chosen(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError>;

    /// The lifecycle events of the chosen sandboxes, whichever acts were chosen, and from before `since` too.
    fn each_lifecycle(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError>;

    /// Where the chosen span of time begins.
    fn since(&self) -> Option<Timestamp>;

    /// Whether earlier events lie in a damaged journal.
    fn follows_damage(&self) -> bool;

    /// After a pass that found nothing, the fault that may have hidden the chosen events.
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
    /// What the journal lacks, in sentences.
    pub(super) caveats: Vec<String>,
}

/// A boot, and an id within it.
type Identity = (String, SandboxId);

/// A gap that may concern any sandbox is under every policy.
fn is_under(policy_name: &Option<String>, event: &Event) -> bool {
    event.sandbox.is_nobody() || policy_name.as_ref().is_none_or(|name| *name == event.sandbox.policy)
}

impl History {
    /// With a `policy_name` it has only what happened under that policy.
    pub fn new(source: impl EventSource + 'static, policy_name: Option<String>) -> Result<Self, Error> {
        let (mut seen, mut policy_names) = (HashSet::new(), BTreeSet::new());
        let (mut from, mut until) = (Timestamp::MAX, Timestamp::MIN);
        source.each_chosen(&mut |boot, event| {
            if !event.sandbox.is_nobody() && is_under(&policy_name, &event) {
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

    pub(super) fn each_act(&self, mut visit: impl FnMut(&Event, Result<Act, Doubt>)) -> Result<(), Error> {
        Ok(self.source.each_chosen(&mut |_, event| {
            if is_under(&self.policy_name, &event)
                && let Some(act) = Act::of(&event)
            {
                visit(&event, act);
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
                "Recording was turned down: allowed changes to files are missing.",
            ),
            (
                is_off(|it| it.record.network),
                "Recording was turned down: allowed look-ups and connections are missing.",
            ),
            (self.source.follows_damage(), "An earlier journal was damaged, and was not read."),
        ];
        self.caveats.extend(caveats.iter().filter(|(holds, _)| *holds).map(|(_, text)| (*text).to_owned()));
        Ok(())
    }
}
