//! The chosen part of a journal. It is read anew for each pass, so its size does not matter.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::Path,
};

use agent_api::{Details, Disposition, Event, SandboxId};
use agent_journal::{Entry, Filter, Reader};
use agent_policy::Policy;
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    Error,
    act::{Act, Doubt},
};

pub struct History {
    reader: Reader,
    filter: Filter,
    policy_name: Option<String>,
    /// Every pass ends here, though the daemon goes on writing.
    last_id: u64,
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

fn identity(entry: &Entry) -> Identity {
    (entry.boot.clone(), entry.event.sandbox.id)
}

impl History {
    pub fn open(state_dir: &Path, filter: Filter, policy_name: Option<String>) -> Result<Self, Error> {
        let reader = Reader::open(state_dir)?;
        let mut history = Self {
            last_id: reader.extent()?.last_id,
            sandboxes: 0,
            from: Timestamp::MAX,
            until: Timestamp::MIN,
            policy_names: BTreeSet::new(),
            policies: Vec::new(),
            caveats: Vec::new(),
            reader,
            filter,
            policy_name,
        };
        let (mut seen, mut names, mut from, mut until) =
            (HashSet::new(), BTreeSet::new(), history.from, history.until);
        history.each(&history.filter, |entry| {
            if !entry.event.sandbox.is_nobody() {
                seen.insert(identity(&entry));
                (from, until) = (from.min(entry.event.time), until.max(entry.event.time));
                names.insert(entry.event.sandbox.policy);
            }
        })?;
        if seen.is_empty() {
            let damage =
                agent_journal::Error::Damaged("no chosen event is among what can be read".to_owned());
            return Err(if history.reader.has_met_damage() { damage.into() } else { Error::Empty });
        }
        (history.sandboxes, history.policy_names, history.from, history.until) =
            (seen.len(), names, from, until);
        history.read_notes(&seen)?;
        Ok(history)
    }

    fn each(&self, filter: &Filter, mut visit: impl FnMut(Entry)) -> Result<(), Error> {
        Ok(self.reader.each(filter, |entry| {
            let sandbox = &entry.event.sandbox;
            let is_chosen = self.policy_name.as_ref().is_none_or(|name| *name == sandbox.policy);
            if (is_chosen || sandbox.is_nobody()) && (entry.id <= self.last_id || entry.event.is_gap()) {
                visit(entry);
            }
        })?)
    }

    pub(super) fn each_act(&self, mut visit: impl FnMut(&Event, Result<Act, Doubt>)) -> Result<(), Error> {
        self.each(&self.filter, |Entry { event, .. }| {
            if let Some(act) = Act::of(&event) {
                visit(&event, act);
            }
        })
    }

    /// Policies and gaps count, whichever acts were chosen.
    fn read_notes(&mut self, seen: &HashSet<Identity>) -> Result<(), Error> {
        let Filter { sandbox, label, since, until, .. } = self.filter.clone();
        let notes = Filter { sandbox, label, until, action: vec![Disposition::Noted], ..Filter::default() };
        let is_early = |event: &Event| since.is_some_and(|since| event.time < since);
        let (mut in_force, mut gaps) = (HashMap::<_, Vec<_>>::new(), BTreeMap::<String, u64>::new());
        self.each(&notes, |entry| match &entry.event.details {
            Some(Details::Policy { digest, policy }) if seen.contains(&identity(&entry)) => {
                let versions = in_force.entry(identity(&entry)).or_default();
                if is_early(&entry.event) {
                    versions.clear();
                }
                versions.push((entry.id, digest.clone(), policy.clone()));
            }
            Some(Details::Gap { .. }) if !is_early(&entry.event) => {
                let lost = gaps.entry(entry.event.target.to_string()).or_default();
                *lost = lost.saturating_add(entry.event.count);
            }
            _ => {}
        })?;

        for (stage, lost) in gaps {
            let lost = if lost == 0 { "an unknown number of".to_owned() } else { format!("at least {lost}") };
            self.caveats.push(format!("The history has a gap: {lost} events are missing ({stage})."));
        }
        let mut is_known = in_force.len() == seen.len();
        let (mut versions, mut digests) = (Vec::from_iter(in_force.into_values().flatten()), HashSet::new());
        versions.sort_by_key(|(id, ..)| *id);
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
            (!self.reader.predecessors().is_empty(), "An earlier journal was damaged, and was not read."),
        ];
        self.caveats.extend(caveats.iter().filter(|(holds, _)| *holds).map(|(_, text)| (*text).to_owned()));
        Ok(())
    }
}
