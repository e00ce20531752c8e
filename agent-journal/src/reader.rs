//! Reads a journal, whether its daemon runs or not, and changes nothing in it. Of a damaged one it gives what is left.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
};

use agent_api::{Event, GapStage, Head, SandboxRef, Target};
use jiff::Timestamp;
use rusqlite::Connection;

use super::{
    Error, Filter,
    chain::{Chain, ChainId, Class, SandboxKey},
    checkpoint::Checkpoint,
    files::Directory,
    record::{Description, Record, identity, timestamp},
    salvage::{scan, unless_damaged},
    selection::Selection,
    survey::Survey,
};

pub struct Reader {
    pub(super) db: Connection,
    directory: Directory,
    inodes: [Option<u64>; 2],
    has_met_damage: Cell<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// It rises in the order of storing.
    pub id: u64,
    /// Sandboxes' ids and processes' start times are unique only within one boot.
    pub boot: String,
    pub event: Event,
}

impl Entry {
    /// Whether it is no record, but the gap that stands where damaged ones are.
    pub fn is_unreadable(&self) -> bool {
        self.event.target == Target::Gap(GapStage::Unreadable)
    }

    /// Whether it is no record, but the gap that stands where pruned ones were.
    pub fn is_pruning(&self) -> bool {
        Class::ALL
            .iter()
            .filter_map(|class| class.pruning_stage())
            .any(|stage| self.event.target == Target::Gap(stage))
    }
}

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub key: SandboxKey,
    pub boot: String,
    pub node: String,
    /// The fullest description of it.
    pub sandbox: SandboxRef,
    /// The times of its first and last events.
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Sandbox {
    fn new(key: SandboxKey, description: &Description, (first, last): (i64, i64)) -> Self {
        let Description { boot, node, sandbox } = description.clone();
        let sandbox =
            SandboxRef { container: sandbox.container.filter(|_| sandbox.pod.is_none()), ..sandbox };
        Self { key, boot, node, sandbox, first: timestamp(first), last: timestamp(last) }
    }

    /// `ID@BOOT`, which no other sandbox has, though names and ids repeat.
    pub fn handle(&self) -> String {
        handle(&self.sandbox, &self.boot)
    }
}

pub fn handle(sandbox: &SandboxRef, boot: &str) -> String {
    format!("{}@{boot:.8}", identity(sandbox))
}

/// How far a journal has got.
#[derive(Clone, Debug)]
pub struct Extent {
    pub head: Head,
    /// It differs in a journal that has replaced this one.
    pub began: Timestamp,
    pub last_id: u64,
    /// How many events were ever stored, and how many of them `Filter::without_activity` leaves out.
    pub events: u64,
    pub activity: u64,
}

impl From<Checkpoint> for Extent {
    fn from(checkpoint: Checkpoint) -> Self {
        Self {
            head: checkpoint.head(),
            began: timestamp(checkpoint.header.began.get()),
            last_id: checkpoint.header.last_record.get(),
            events: checkpoint.header.events.get(),
            activity: checkpoint.header.activity.get(),
        }
    }
}

impl Reader {
    /// Takes a state directory, or the directory of a journal.
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        let directory = Directory::find(state_dir);
        let ([database, _], db) = (directory.inodes(), directory.open_to_read()?);
        // Opening may have made the index.
        let [_, index] = directory.inodes();
        Ok(Self { inodes: [database, index], has_met_damage: Cell::new(false), db, directory })
    }

    /// Visits the wanted events, in the order in which they were stored.
    pub fn each(&self, filter: &Filter, mut visit: impl FnMut(Entry)) -> Result<(), Error> {
        self.select(filter, 0)?.try_for_each(|entry| entry.map(&mut visit))
    }

    /// The wanted events that are stored by now, with ids above `after`.
    pub fn select<'a>(&'a self, filter: &'a Filter, after: u64) -> Result<Selection<'a>, Error> {
        Selection::new(self, filter, after)
    }

    pub fn extent(&self) -> Result<Extent, Error> {
        match self.tolerate(Checkpoint::latest(&self.db))? {
            Some(latest) => Ok(latest.into()),
            None => self.extent_without_head(),
        }
    }

    /// Its head is the latest that can be read. The chains count every record, and the records tell at least their last id.
    fn extent_without_head(&self) -> Result<Extent, Error> {
        let mut latest = Checkpoint::none();
        scan(&self.db, "SELECT id, hash, header FROM seals", "id", |row| {
            latest = Checkpoint::from_row(row)?;
            Ok(())
        })?;
        let mut lengths = [0_u64; Class::ALL.len()];
        scan(&self.db, "SELECT * FROM chains", "id", |row| {
            let (id, chain) = Chain::from_row(row)?;
            lengths[id.class() as usize] = lengths[id.class() as usize].saturating_add(chain.length);
            Ok(())
        })?;
        let (earlier, survey) = (Extent::from(latest), Survey::of(&self.db)?);
        let records = lengths.into_iter().fold(0, u64::saturating_add).min(i64::MAX as u64);
        let last_found = survey.last_id.max(survey.lost.last().map_or(0, |&id| id.max(1)));
        Ok(Extent {
            last_id: earlier.last_id.max(records).max(last_found),
            events: earlier.events.max(records.saturating_sub(lengths[Class::Description as usize])),
            activity: earlier.activity.max(lengths[Class::Activity as usize]),
            ..earlier
        })
    }

    /// Those that the filter's `sandbox` and `label` choose, the oldest first.
    pub fn sandboxes(&self, filter: &Filter) -> Result<Vec<Sandbox>, Error> {
        let _snapshot = self.db.unchecked_transaction()?;
        if let Some(found) = self.tolerate(self.indexed_sandboxes(filter))? {
            return Ok(found);
        }
        let found = Survey::of(&self.db)?.sandboxes.into_iter().filter_map(|(key, remains)| {
            let description = wanted(&remains.descriptions, filter)?;
            Some(Sandbox::new(key, description, remains.times.unwrap_or_default()))
        });
        Ok(found.collect())
    }

    fn indexed_sandboxes(&self, filter: &Filter) -> Result<Vec<Sandbox>, Error> {
        let mut end_of_chain = self.db.prepare(
            "SELECT coalesce((SELECT time FROM records WHERE chain = ?1 ORDER BY id DESC LIMIT 1),
                             (SELECT pruned_until FROM chains WHERE id = ?1))",
        )?;
        let mut found = Vec::new();
        for key in sandbox_keys(&self.db)? {
            let known = descriptions(&self.db, key)?;
            let Some(description) = wanted(&known, filter) else { continue };
            let first =
                self.db.query_row("SELECT time FROM records WHERE id = ?", [key.0], |row| row.get(0))?;
            let mut last = first;
            for class in Class::ALL {
                let end: Option<i64> = end_of_chain.query_row([key.chain(class).0], |row| row.get(0))?;
                last = end.unwrap_or(last).max(last);
            }
            found.push(Sandbox::new(key, description, (first, last)));
        }
        Ok(found)
    }

    /// `None` where the journal is damaged. Files that were replaced only seem so to a reader of the old ones.
    pub(super) fn tolerate<T>(&self, outcome: Result<T, impl Into<Error>>) -> Result<Option<T>, Error> {
        let value = unless_damaged(outcome)?;
        if value.is_none() && !self.has_met_damage.get() && self.is_stale() {
            return Err(Error::Disturbed);
        }
        self.has_met_damage.set(self.has_met_damage.get() || value.is_none());
        Ok(value)
    }

    /// Whether what it did not find may be missing for that reason.
    pub fn has_met_damage(&self) -> bool {
        self.has_met_damage.get()
    }

    /// Whether it must be opened again. [`Extent::began`] then tells if the journal is the same.
    pub fn is_stale(&self) -> bool {
        self.directory.inodes() != self.inodes
            || matches!(Checkpoint::latest(&self.db).map_err(Error::from), Err(Error::Disturbed))
    }

    /// The damaged journals that came before this one.
    pub fn predecessors(&self) -> Vec<PathBuf> {
        self.directory.set_aside_so_far()
    }
}

pub fn sandbox_keys(db: &Connection) -> Result<Vec<SandboxKey>, Error> {
    let mut query = db.prepare_cached("SELECT id FROM chains WHERE id & 7 = ? ORDER BY id")?;
    let keys = query.query_map([Class::Description as u8], |row| Ok(ChainId(row.get(0)?).sandbox()))?;
    Ok(keys.collect::<Result<_, _>>()?)
}

/// Each comes with its record's id.
pub fn descriptions(db: &Connection, key: SandboxKey) -> Result<Vec<(u64, Description)>, Error> {
    db.prepare_cached("SELECT * FROM records WHERE chain = ? ORDER BY id")?
        .query_and_then([key.chain(Class::Description).0], |row| {
            let record = Record::from_row(row)?;
            Ok((record.id, record.parse()?))
        })?
        .collect()
}

/// The fullest description of a sandbox that the filter chooses by any of them.
fn wanted<'a>(known: &'a [(u64, Description)], filter: &Filter) -> Option<&'a Description> {
    let is_chosen = known.iter().any(|(_, known)| filter.wants_sandbox(&known.sandbox));
    fullest(known).filter(|fullest| is_chosen && !fullest.sandbox.is_nobody())
}

/// The latest of those that say the most about its container.
pub fn fullest(descriptions: &[(u64, Description)]) -> Option<&Description> {
    descriptions.iter().map(|(_, known)| known).max_by_key(|known| container_detail(&known.sandbox))
}

/// `None` for a pod, which is no one container.
pub fn container_detail(sandbox: &SandboxRef) -> Option<bool> {
    sandbox.container.as_ref().filter(|_| sandbox.pod.is_none()).map(|container| !container.engine.is_empty())
}
