//! The open journal, as its one writer sees it. After an error it no longer mirrors the file, and is dropped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    sync::Arc,
};

use jiff::Timestamp;
use rusqlite::{Connection, params};

use super::{
    Error, Limits,
    chain::{Chain, ChainId, Class, Hash, SandboxKey, hash_of},
    files::{self, Folder},
    mask,
    reader::descriptions,
    record::{Body, Description, Record, identity, nanoseconds, timestamp, to_json},
    schema::{self, MIGRATIONS},
    seal::{Header, Mark, Seals},
};
use crate::model::{Details, Event, Head};

pub const PAGE_BYTES: u64 = 4096;

pub struct Store {
    pub(super) db: Connection,
    pub(super) limits: Limits,
    pub(super) chains: BTreeMap<ChainId, Chain>,
    /// The chains that the next seal must mark.
    pub(super) grown: BTreeSet<ChainId>,
    pub(super) cut: BTreeSet<ChainId>,
    /// This boot's, by their identity.
    pub(super) sandboxes: HashMap<String, Known>,
    /// The stored ones, by the digest that events give.
    pub(super) policies: HashMap<String, Hash>,
    pub(super) pruned_events: u64,
    boot: String,
    seals: Seals,
    /// The next seal's.
    header: Header,
}

pub struct Known {
    pub key: SandboxKey,
    /// Read when they are needed, and dropped at its end. They are most of what a sandbox takes in memory.
    descriptions: Vec<(u64, Description)>,
}

impl Store {
    pub fn open(folder: &Folder, limits: Limits, boot: &str, check_first: bool) -> Result<Self, Error> {
        let db = folder.open_to_write()?;
        if check_first {
            files::check(&db, "quick_check")?;
        }
        if !schema::is_unaltered(&db)? {
            return Err(Error::Damaged("its tables were altered".to_owned()));
        }
        let (chains, seals) = (Chain::load_all(&db)?, Seals::load(&db)?);
        let mut sandboxes = HashMap::new();
        for key in chains.keys().filter(|id| id.class() == Class::Description).map(|id| id.sandbox()) {
            let descriptions = descriptions(&db, key)?;
            if let Some((_, first)) = descriptions.first().filter(|(_, first)| first.boot == boot) {
                sandboxes
                    .insert(identity(&first.sandbox).to_owned(), Known { key, descriptions: Vec::new() });
            }
        }

        db.pragma_update(None, "journal_mode", "WAL")?;
        // A head that has left the node must outlast a power cut, or the journal would look cut short.
        db.pragma_update(None, "synchronous", "FULL")?;
        db.pragma_update(None, "wal_autocheckpoint", limits.room_for_log() / PAGE_BYTES)?;
        db.pragma_update(None, "journal_size_limit", limits.room_for_log())?;
        // Enough for all the pages of a commit, so that none is written twice.
        db.pragma_update(None, "cache_size", 4096)?;
        schema::migrate(&db, MIGRATIONS)?;
        let of_events = chains.iter().filter(|(id, _)| id.class() != Class::Description);
        Ok(Self {
            pruned_events: of_events.fold(0, |sum, (_, chain)| chain.pruned.count.saturating_add(sum)),
            header: seals.latest.header,
            boot: boot.to_owned(),
            grown: BTreeSet::new(),
            cut: BTreeSet::new(),
            policies: HashMap::new(),
            db,
            limits,
            chains,
            sandboxes,
            seals,
        })
    }

    pub fn head(&self) -> Head {
        self.seals.latest.head()
    }

    pub fn stored(&self) -> u64 {
        self.header.events.get().saturating_sub(self.pruned_events)
    }

    /// The time of the last event, if whoever wrote last did not close the journal.
    pub fn interrupted_at(&self) -> Option<Timestamp> {
        let Header { is_closing, events, last_event_time, time, .. } = self.header;
        let time = if events == 0 { time } else { last_event_time };
        (self.seals.latest.id > 0 && is_closing == 0).then(|| timestamp(time.get()))
    }

    pub fn sealed_at(&self) -> Timestamp {
        timestamp(self.header.time.get())
    }

    pub fn begin(&self) -> Result<(), Error> {
        Ok(self.db.execute_batch("BEGIN IMMEDIATE")?)
    }

    pub fn append(&mut self, mut event: Event) -> Result<(), Error> {
        mask(&mut event);
        let (class, time) = (Class::of(&event), nanoseconds(event.time));
        let (key, description) = self.describe(&event)?;
        if class == Class::Life
            && event.operation == "end"
            && let Some(known) = self.sandboxes.get_mut(identity(&event.sandbox))
        {
            known.descriptions = Vec::new();
        }
        let mut body = Body::of(event);
        let policy = match &mut body.details {
            Some(Details::Policy { digest, policy }) => Some(self.keep_policy(digest, mem::take(policy))?),
            _ => None,
        };
        self.link(Record {
            id: self.next_id(),
            chain: key.chain(class),
            time,
            description,
            policy,
            body: &to_json(&body),
        })?;
        self.header.events += 1;
        self.header.activity += u64::from(class == Class::Activity);
        self.header.last_event_time = time.into();
        Ok(())
    }

    fn next_id(&self) -> u64 {
        self.header.last_record.get().saturating_add(1)
    }

    fn link(&mut self, record: Record) -> Result<(), Error> {
        let chain = self.chains.entry(record.chain).or_default();
        chain.tip = record.hash_after(&chain.tip);
        chain.length += 1;
        chain.bytes += record.bytes();
        self.grown.insert(record.chain);
        self.header.last_record = record.id.into();
        Ok(record.insert(&self.db, &chain.tip)?)
    }

    fn describe(&mut self, event: &Event) -> Result<(SandboxKey, u64), Error> {
        let fits =
            |(_, known): &&(u64, Description)| known.sandbox == event.sandbox && known.node == event.node;
        if let Some(known) = self.sandboxes.get_mut(identity(&event.sandbox)) {
            if known.descriptions.is_empty() {
                known.descriptions = descriptions(&self.db, known.key)?;
            }
            if let Some(&(id, _)) = known.descriptions.iter().rfind(fits) {
                return Ok((known.key, id));
            }
        }
        let id = self.next_id();
        let description =
            Description { boot: self.boot.clone(), node: event.node.clone(), sandbox: event.sandbox.clone() };
        let body = &to_json(&description);
        let known = self
            .sandboxes
            .entry(identity(&event.sandbox).to_owned())
            .or_insert(Known { key: SandboxKey(id), descriptions: Vec::new() });
        known.descriptions.push((id, description));
        let (key, time) = (known.key, nanoseconds(event.time));
        self.link(Record {
            id,
            chain: key.chain(Class::Description),
            time,
            description: id,
            policy: None,
            body,
        })?;
        Ok((key, id))
    }

    fn keep_policy(&mut self, digest: &str, policy: Arc<serde_json::Value>) -> Result<Hash, Error> {
        if let Some(hash) = self.policies.get(digest) {
            return Ok(*hash);
        }
        let body = to_json(&policy);
        let hash = hash_of(&[body.as_bytes()]);
        self.db
            .prepare_cached("INSERT OR IGNORE INTO policies VALUES (?, ?)")?
            .execute(params![hash, body])?;
        self.policies.insert(digest.to_owned(), hash);
        Ok(hash)
    }

    /// Seals what has changed, and returns once it is on the disk.
    pub fn commit(&mut self, now: Timestamp, is_closing: bool) -> Result<(), Error> {
        let (grown, cut) = (mem::take(&mut self.grown), mem::take(&mut self.cut));
        let mut marks = Vec::new();
        for &id in grown.union(&cut) {
            let Some(chain) = self.chains.get(&id) else {
                self.db.prepare_cached("DELETE FROM chains WHERE id = ?")?.execute([id.0])?;
                marks.push(Mark::gone(id));
                continue;
            };
            chain.save(&self.db, id)?;
            marks.extend(grown.contains(&id).then(|| Mark::tip(id, chain)));
            marks.extend(cut.contains(&id).then(|| Mark::pruned(id, chain)).flatten());
        }
        if !marks.is_empty() || self.seals.latest.id == 0 || self.header.is_closing != u8::from(is_closing) {
            let header =
                Header { time: nanoseconds(now).into(), is_closing: is_closing.into(), ..self.header };
            self.seals.add(&self.db, header, marks, &self.chains, &self.limits)?;
            self.header = self.seals.latest.header;
        }
        Ok(self.db.execute_batch("COMMIT")?)
    }

    /// The cache of pages is worth its room only while commits follow each other.
    pub fn rest(&self) {
        // A failure only leaves it as it is.
        let _ = self.db.execute_batch("PRAGMA shrink_memory");
    }

    /// Moves the log into the database, unless a reader is in the way.
    pub fn empty_log(&self) -> Result<(), Error> {
        self.db.busy_timeout(std::time::Duration::from_millis(100))?;
        Ok(self.db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}
