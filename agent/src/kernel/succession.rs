//! Reads another set's maps, whichever build made them.

use std::os::fd::AsFd;

use agent_common::{record::Birth, succession::Standing};
use agent_sys::RawMap;
use aya::maps::{MapData, RingBuf};
use zerocopy::FromBytes;

use super::{During, Error, ProgramSet, layouts::Layout, maps, migration, vocabulary};

/// A new set uses these maps of the last one, so a build that changes the layout of one must rename it.
pub(super) const SHARED: [&str; 3] = ["LEADER", "CONNECTIONS", "HANDSHAKES"];

impl ProgramSet {
    fn with_raw<T>(
        &self,
        name: &str,
        work: impl FnOnce(&RawMap<'_>) -> std::io::Result<T>,
    ) -> Result<T, Error> {
        let step = format!("use the map {name} of {}", self.name());
        let map = MapData::from_pin(self.pin(name)).during(&step)?;
        RawMap::new(map.fd().as_fd()).and_then(|map| work(&map)).during(&step)
    }

    /// Another set's entries, in this set's layout. It has none if it lacks the map.
    fn converted(&self, other: &Self, name: &str) -> Result<Vec<Vec<u8>>, Error> {
        if !other.pin(name).exists() {
            return Ok(Vec::new());
        }
        let own = self.with_raw(name, Layout::of)?;
        other.with_raw(name, |map| {
            let theirs = Layout::of(map)?;
            Ok(map.entries()?.iter().map(|entry| own.convert(entry, &theirs)).collect())
        })
    }

    /// `K` and `V` are this build's types for the map.
    pub fn entries_of<K: FromBytes, V: FromBytes>(
        &self,
        other: &Self,
        name: &str,
    ) -> Result<Vec<(K, V)>, Error> {
        let typed = |entry: &Vec<u8>| {
            let (key, value) = K::read_from_prefix(entry).ok()?;
            Some((key, V::read_from_bytes(value).ok()?))
        };
        Ok(self.converted(other, name)?.iter().filter_map(typed).collect())
    }

    /// Takes the entries that this set lacks.
    pub fn fill_from(&self, other: &Self, name: &str) -> Result<(), Error> {
        let entries = self.converted(other, name)?;
        self.with_raw(name, |map| entries.iter().try_for_each(|entry| map.insert_new(entry).map(drop)))
    }

    /// A build that knows of no succession counts as the oldest, with nothing to inherit.
    pub fn standing(&self) -> Standing {
        let first = Standing { generation: 0, has_inherited: 1, vocabulary: 0 };
        self.first_value("STANDING").unwrap_or(first)
    }

    /// True if in doubt.
    pub fn has_policies(&self) -> bool {
        let has_entries = |name: &&str| {
            self.pin(name).exists()
                && !self.with_raw(name, |map| map.entries()).is_ok_and(|entries| entries.is_empty())
        };
        ["POLICIES", "TOTALS"].iter().any(has_entries)
    }

    pub fn leader(&self) -> u64 {
        self.first_value("LEADER").unwrap_or(0)
    }

    fn first_value<V: FromBytes>(&self, name: &str) -> Option<V> {
        let entries = self.with_raw(name, |map| map.entries()).ok()?;
        Some(V::read_from_prefix(entries.first()?.get(size_of::<u32>()..)?).ok()?.0)
    }

    /// Empties its rings. Returns how many violations they held.
    pub fn leave_to(&self, leftovers: &mut Leftovers) -> u64 {
        let [mut events, mut activity] = [maps::EVENTS, maps::ACTIVITY].map(|name| {
            let mut ring = maps::open::<RingBuf<MapData>>(self, name).ok();
            Vec::from_iter(std::iter::from_fn(|| Some(ring.as_mut()?.next()?.to_vec())))
        });
        // In every build, violations are the largest events, and each act begins with its time.
        let is_violation = |record: &[u8]| record.len() > size_of::<Birth>();
        let is_of_release = self.standing().vocabulary == migration::RELEASE_VOCABULARY;
        if is_of_release {
            let acts = events.iter_mut().filter(|record| is_violation(record)).chain(&mut activity);
            acts.for_each(|act| migration::from_release(act));
        }
        let violations = || events.iter().filter(|record| is_violation(record));
        let count = violations().count() as u64;
        if is_of_release || self.standing().vocabulary == vocabulary() {
            leftovers.records[0].extend(events);
            leftovers.records[1].extend(activity);
        } else {
            let times = violations().chain(&activity).filter_map(|act| u64::read_from_prefix(act).ok());
            leftovers.unreadable_since = times.map(|time| time.0).chain(leftovers.unreadable_since).min();
            leftovers.unreadable_violations += count;
            leftovers.unreadable_activity += activity.len() as u64;
        }
        count
    }
}

/// What the rings of earlier sets still held when they went.
#[derive(Default)]
pub struct Leftovers {
    /// Events and activity.
    pub records: [Vec<Vec<u8>>; 2],
    pub unreadable_violations: u64,
    pub unreadable_activity: u64,
    /// In nanoseconds since boot.
    pub unreadable_since: Option<u64>,
}
