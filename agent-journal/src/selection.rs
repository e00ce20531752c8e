//! Streams the events that a filter wants. It reads a slice at a time and holds no lock in between, as a
//! reader that stalls would otherwise make the write-ahead log grow without end.

use std::{
    collections::{HashMap, VecDeque, hash_map},
    sync::Arc,
};

use agent_api::{Change, Details};
use rusqlite::{Connection, params};

use super::{
    Entry, Error, Filter, Reader,
    candidates::Candidates,
    chain::{Chain, ChainId, Class, Hash, SandboxKey},
    reader::{Extent, container_detail, descriptions, fullest, sandbox_keys},
    record::{Description, Record, nanoseconds, timestamp},
};

const SLICE: usize = 512;
/// Reading this many of the latest records is cheaper than looking at every sandbox.
const SHORT_TAIL: u64 = 5000;

pub struct Selection<'a> {
    /// The journal as it was when the selection was made.
    pub extent: Extent,
    db: &'a Connection,
    filter: &'a Filter,
    candidates: Candidates,
    /// Everything up to this id has been read.
    reached: u64,
    ready: VecDeque<Entry>,
    /// The descriptions of those that are wanted, and none for the others.
    sandboxes: HashMap<SandboxKey, Vec<(u64, Description)>>,
    policies: HashMap<Hash, Arc<serde_json::Value>>,
}

impl<'a> Selection<'a> {
    pub(super) fn new(reader: &'a Reader, filter: &'a Filter, after: u64) -> Result<Self, Error> {
        let _snapshot = reader.db.unchecked_transaction()?;
        let mut selection = Self {
            extent: reader.extent()?,
            db: &reader.db,
            filter,
            candidates: Candidates::default(),
            reached: after,
            ready: VecDeque::new(),
            sandboxes: HashMap::new(),
            policies: HashMap::new(),
        };
        selection.candidates = selection.find_candidates()?;
        Ok(selection)
    }

    /// Bounds the work: of the events to come, only so many at either end are read. Gives how many are not.
    pub fn keep_ends(&mut self, first: usize, last: usize) -> usize {
        self.candidates.keep_ends(first, last)
    }

    fn find_candidates(&mut self) -> Result<Candidates, Error> {
        let (db, filter, after, last) = (self.db, self.filter, self.reached, self.extent.last_id);
        if last.saturating_sub(after) <= SHORT_TAIL {
            let all = after.saturating_add(1)..last.saturating_add(1);
            return Ok(Candidates::new([all].into()));
        }
        let mut query = db.prepare_cached(
            "SELECT id, span FROM records WHERE chain = ? AND id > ? AND time BETWEEN ? AND ?",
        )?;
        let (since, until) =
            (filter.since.map_or(i64::MIN, nanoseconds), filter.until.map_or(i64::MAX, nanoseconds));
        let mut runs = Vec::new();
        for key in sandbox_keys(db)? {
            if self.descriptions(key)?.is_empty() {
                continue;
            }
            for class in Class::ALL.into_iter().filter(|&class| filter.may_want(class)) {
                // A gap and a burst are stored under the time of their end, and may have begun in time.
                let until = match class {
                    Class::Violation => i64::MAX,
                    Class::Activity => until.saturating_add(Change::EARLIEST.into()),
                    _ => until,
                };
                for row in
                    query.query_map(params![key.chain(class).0, after, since, until], |row| row.try_into())?
                {
                    let (id, span): (u64, u16) = row?;
                    // A record has the id of its last event.
                    runs.push(id.saturating_sub(span.max(1).into()).max(after) + 1..id + 1);
                }
            }
        }
        Ok(Candidates::new(runs))
    }

    /// A sandbox is wanted as a whole if any of its descriptions is.
    fn descriptions(&mut self, key: SandboxKey) -> Result<&[(u64, Description)], Error> {
        let slot = match self.sandboxes.entry(key) {
            hash_map::Entry::Occupied(known) => return Ok(known.into_mut()),
            hash_map::Entry::Vacant(slot) => slot,
        };
        let mut known = descriptions(self.db, key)?;
        let is_wanted = |(_, known): &(u64, Description)| {
            known.sandbox.is_nobody()
                || (self.filter.key.is_none_or(|only| only == key)
                    && self.filter.wants_sandbox(&known.sandbox))
        };
        if !known.iter().any(is_wanted) {
            known = Vec::new();
        }
        // An engine may have told of the container only after the first events.
        if let Some(fullest) = fullest(&known).map(|fullest| fullest.sandbox.clone()) {
            for (_, early) in known
                .iter_mut()
                .filter(|(_, early)| container_detail(&early.sandbox) < container_detail(&fullest))
            {
                early.sandbox.container.clone_from(&fullest.container);
            }
        }
        Ok(slot.insert(known))
    }

    fn read_slice(&mut self) -> Result<(), Error> {
        let db = self.db;
        let _snapshot = db.unchecked_transaction()?;
        let ids: Vec<_> = self.candidates.by_ref().take(SLICE).collect();
        let end = ids.last().copied().filter(|_| !self.candidates.is_empty());
        let mut query = db.prepare_cached("SELECT * FROM records WHERE id >= ? ORDER BY id LIMIT 1")?;
        let (mut entries, mut left) = (Vec::new(), &ids[..]);
        while let Some(first) = left.first() {
            let mut rows = query.query([first])?;
            let Some(record) = rows.next()?.map(Record::from_row).transpose()? else { break };
            if record.id < *first {
                return Err(Error::Damaged(format!("record {} is out of order", record.id)));
            }
            let wanted;
            (wanted, left) = left.split_at(left.partition_point(|&id| id <= record.id));
            if wanted.last().is_some_and(|&last| last + record.span.max(1) > record.id) {
                entries.extend(
                    self.entries(&record)?
                        .into_iter()
                        .filter(|entry| wanted.binary_search(&entry.id).is_ok()),
                );
            }
        }
        // The last slice also takes in what was pruned since the selection was made.
        let mut query = db.prepare_cached(
            "SELECT * FROM chains WHERE pruned_id > 0 AND pruned_id > ? AND pruned_id <= ?",
        )?;
        for row in query.query_map([self.reached, end.unwrap_or(i64::MAX as u64)], Chain::from_row)? {
            let (id, chain) = row?;
            entries.extend(self.pruning(id, &chain)?);
        }
        entries.retain(|entry| self.filter.wants_act(&entry.event));
        entries.sort_by_key(|entry| entry.id);
        self.ready = entries.into();
        self.reached = end.unwrap_or(self.extent.last_id);
        Ok(())
    }

    fn entries(&mut self, record: &Record) -> Result<Vec<Entry>, Error> {
        if !self.filter.may_want(record.chain.class())
            || self.descriptions(record.chain.sandbox())?.is_empty()
        {
            return Ok(Vec::new());
        }
        let damaged = |part| Error::Damaged(format!("the {part} of record {} is missing", record.id));
        let known =
            self.descriptions(record.chain.sandbox())?.iter().find(|(id, _)| *id == record.description);
        let (_, description) = known.ok_or_else(|| damaged("sandbox"))?;
        let (mut event, boot) = (record.event(description)?, description.boot.clone());
        if let (Some(Details::Policy { policy, .. }), Some(hash)) = (&mut event.details, record.policy) {
            *policy = self.policy(hash)?.ok_or_else(|| damaged("policy"))?;
        }
        let events = event.expand().into_iter().rev().zip((0..=record.id).rev());
        Ok(events.map(|(event, id)| Entry { id, boot: boot.clone(), event }).collect())
    }

    fn policy(&mut self, hash: Hash) -> Result<Option<Arc<serde_json::Value>>, Error> {
        if !self.policies.contains_key(&hash) {
            let body: Option<String> =
                self.db.query_row("SELECT (SELECT body FROM policies WHERE hash = ?)", [hash], |row| {
                    row.get(0)
                })?;
            self.policies.extend(body.and_then(|body| Some((hash, serde_json::from_str(&body).ok()?))));
        }
        Ok(self.policies.get(&hash).cloned())
    }

    /// The gap that stands for a chain's pruned records.
    fn pruning(&mut self, id: ChainId, chain: &Chain) -> Result<Option<Entry>, Error> {
        let stage = id.class().pruning_stage();
        let Some(stage) = stage.filter(|_| !(self.filter.without_activity && id.class() == Class::Activity))
        else {
            return Ok(None);
        };
        let description = match id.sandbox() {
            // Names repeat, so one that is forgotten may have had the name that is asked for.
            SandboxKey::FORGOTTEN => self.filter.key.is_none().then(|| Description::of_node("", "")),
            key => fullest(self.descriptions(key)?).cloned(),
        };
        let trace = chain.pruned;
        Ok(description.map(|description| Entry {
            id: trace.id.min(self.extent.last_id),
            event: description.gap(stage, trace.count, timestamp(trace.from), timestamp(trace.until)),
            boot: description.boot,
        }))
    }
}

impl Iterator for Selection<'_> {
    type Item = Result<Entry, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && self.reached < self.extent.last_id {
            if let Err(error) = self.read_slice() {
                self.reached = self.extent.last_id;
                return Some(Err(error));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}
