//! The pinned maps of one set of programs, with their types.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    marker::PhantomData,
    sync::atomic::{AtomicU64, Ordering},
};

use agent_common::{
    dns_cache::{DnsCacheEntry, DnsCacheKey},
    files::{Node, PathKey},
    globs::{Glob, GlobKey},
    grants::{Schedule, ScheduleKey},
    handover::{HandoverState, Inherited},
    hosts::HostKey,
    network::{Endpoint, PortKey, PrefixKey, Route},
    proxy::{ProxyConnection, ProxyConnectionKey},
    record::Dropped,
    runtime::{FilteredNetwork, Gvisor, Mark, ProgramKey, ProgramStep},
    sandbox::{CgroupPath, Charge, Enrolment, PolicyKey, SandboxState, Settings},
    shortcuts::ShortEdge,
    violation::{EventCounts, ProxyCounts},
};
use agent_sys::RawMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, ProgramSet, Result, error::During};

macro_rules! declare_maps {
    ($($field:ident: $kind:ty = $name:literal,)*) => {
        pub struct Maps { $(pub $field: $kind,)* }

        impl Maps {
            pub fn open(set: &ProgramSet) -> Result<Self> {
                Ok(Self { $($field: Map::open(set, $name)?,)* })
            }

            /// The number of the agent's own inserts that the kernel refused, by map.
            pub fn failed_inserts(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$(($name, self.$field.failed_inserts.load(Ordering::Relaxed)),)*].into_iter()
            }
        }
    };
}

declare_maps! {
    policies: Map<PolicyKey, Settings> = "POLICIES",
    settings_copies: Array<Settings> = "SETTINGS_COPIES",
    path_edges: Map<PathKey, Node> = "NAMES",
    globs: Map<GlobKey, Glob> = "GLOBS",
    short_edges: Array<ShortEdge> = "SHORT_EDGES",
    edge_filter: Array<u64> = "NAME_BITS",
    prefixes: Trie<PrefixKey> = "PREFIXES",
    ports: Trie<PortKey> = "PORTS",
    hosts: Trie<HostKey> = "HOSTS",
    grants: Map<ScheduleKey, Schedule> = "GRANTS",
    proxies: Map<Endpoint, u8> = "PROXIES",
    proxy_totals: Map<u64, ProxyCounts> = "PROXY_TOTALS",
    proxy_callers: Map<ProxyConnectionKey, ProxyConnection> = "CALLS",
    redirect_port: Array<u64> = "REDIRECT_PORT",
    proxy_listeners: Map<i32, u64> = "PROXY_LISTENERS",
    proxy_networks: Map<u32, u8> = "PROXY_NETWORKS",
    listener_requests: Map<u64, u8> = "LISTENER_REQUESTS",
    node_addresses: Map<TrieKey<Endpoint>, u32> = "NODE_ADDRESSES",
    selectors: Map<CgroupPath, Enrolment> = "SELECTORS",
    enrolled: Map<u64, Enrolment> = "ENROLLED",
    engine_users: Map<u32, u8> = "ENGINE_USERS",
    failed_inserts: Array<u64> = "FAILED_INSERTS",
    epoch: Array<u64> = "EPOCH",
    runtimes: Map<ProgramKey, ProgramStep> = "RUNTIMES",
    marks: Map<u32, Mark> = "MARKS",
    gvisors: Map<u64, Gvisor> = "GVISORS",
    may_be_gvisor: Array<u64> = "MAY_BE_GVISOR",
    filtered_networks: Map<u32, FilteredNetwork> = "GUARDED_NETWORKS",
    totals: Map<u64, EventCounts> = "TOTALS",
    sandboxes: Map<u64, SandboxState> = "SANDBOXES",
    processes: Map<u32, Charge> = "PROCESSES",
    dns_cache: Map<DnsCacheKey, DnsCacheEntry> = "LEASES",
    restraints: Map<u64, u64> = "RESTRAINTS",
    may_be_isolated: Array<u64> = "MAY_BE_ISOLATED",
    dropped: Map<u64, Dropped> = "UNTOLD",
    dropped_entries_created: Array<u64> = "UNTOLD_MADE",
    self_test_hits: Array<u64> = "PROOFS",
    losses: Array<u64> = "LOSSES",
    standing: Array<HandoverState> = "STANDING",
    active_generation: Array<u64> = "LEADER",
    past_totals: Map<u64, EventCounts> = "PAST_TOTALS",
    past_sandboxes: Map<u64, Inherited> = "PAST_SANDBOXES",
    past_losses: Array<u64> = "PAST_LOSSES",
}

pub trait Plain: FromBytes + IntoBytes + Immutable + Copy {}
impl<T: FromBytes + IntoBytes + Immutable + Copy> Plain for T {}

/// A typed BPF map of any kind. Its errors include the map's name.
pub struct Map<K, V> {
    raw: RawMap,
    pub name: &'static str,
    failed_inserts: AtomicU64,
    types: PhantomData<fn(K) -> V>,
}

pub type Array<V> = Map<u32, V>;
pub type Trie<K> = Map<TrieKey<K>, Route>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct TrieKey<K> {
    pub bits: u32,
    pub data: K,
}

impl<K: Plain, V: Plain> Map<K, V> {
    pub fn open(set: &ProgramSet, name: &'static str) -> Result<Self> {
        let has_layout = |raw: &RawMap| (raw.key_bytes, raw.value_bytes) == (size_of::<K>(), size_of::<V>());
        let raw = RawMap::open(&set.pin(name)).and_then(|raw| {
            Some(raw)
                .filter(has_layout)
                .ok_or(io::Error::other("its key or value size is not the one that this build expects"))
        });
        let raw = raw.during(format_args!("open the map {name}"))?;
        Ok(Self { raw, name, failed_inserts: AtomicU64::new(0), types: PhantomData })
    }

    fn read(&self, read: impl FnOnce(&mut [u8]) -> io::Result<bool>) -> Result<Option<V>> {
        let mut value = V::new_zeroed();
        Ok(read(value.as_mut_bytes()).during(format_args!("read the map {}", self.name))?.then_some(value))
    }

    pub fn get(&self, key: K) -> Result<Option<V>> {
        self.read(|value| self.raw.get(key.as_bytes(), value))
    }

    /// Atomically removes an entry and returns its value, so it is safe while the programs are adding to the entry.
    pub fn take(&self, key: K) -> Result<Option<V>> {
        self.read(|value| self.raw.take(key.as_bytes(), value))
    }

    /// The key's value, or zeroes if the key is missing, which cannot happen in an array.
    pub fn at(&self, key: K) -> Result<V> {
        Ok(self.get(key)?.unwrap_or_else(V::new_zeroed))
    }

    fn write(&self, key: K, value: V, may_replace: bool) -> Result<bool> {
        self.raw.insert(key.as_bytes(), value.as_bytes(), may_replace).or_else(|error| {
            self.failed_inserts.fetch_add(1, Ordering::Relaxed);
            match error.raw_os_error() {
                Some(libc::E2BIG | libc::ENOSPC) => Err(Error::Full(self.name)),
                _ => Err(error).during(format_args!("write to the map {}", self.name)),
            }
        })
    }

    pub fn insert(&self, key: K, value: V) -> Result<()> {
        self.write(key, value, true).map(drop)
    }

    /// Inserts an entry unless the key exists. Returns whether it did.
    pub fn insert_new(&self, key: K, value: V) -> Result<bool> {
        self.write(key, value, false)
    }

    /// Fails if the map is full. It inserts and removes `unused_key`, which no real entry may have.
    pub fn check_capacity(&self, unused_key: K) -> Result<()> {
        self.insert_new(unused_key, V::new_zeroed()).and_then(|_| self.remove(unused_key))
    }

    /// Removes an entry. A missing key is not an error, because the programs remove entries too.
    pub fn remove(&self, key: K) -> Result<()> {
        self.raw.remove(key.as_bytes()).map(drop).during(format_args!("remove from the map {}", self.name))
    }

    pub fn keys(&self) -> Result<Vec<K>> {
        let keys = self.raw.keys().during(format_args!("list the map {}", self.name))?;
        Ok(keys.iter().filter_map(|key| K::read_from_bytes(key).ok()).collect())
    }

    pub fn entries(&self) -> Result<BTreeMap<K, V>>
    where
        K: Ord,
    {
        let entry = |key| Ok(self.get(key)?.map(|value| (key, value)));
        self.keys()?.into_iter().filter_map(|key| entry(key).transpose()).collect()
    }

    pub fn retain(&self, keep: impl Fn(K) -> bool) -> Result<()> {
        self.keys()?.into_iter().filter(|&key| !keep(key)).try_for_each(|key| self.remove(key))
    }
}

impl<K: Plain + Ord, V: Plain + PartialEq> Map<K, V> {
    /// Makes `wanted` the map's entries, and returns whether the map changed. It adds before it removes, and in
    /// descending order, so that a trie never has a prefix without the longer ones that are its exceptions.
    pub fn set_entries(&self, wanted: &BTreeMap<K, V>) -> Result<bool> {
        let present = self.entries()?;
        let mut changed = wanted.iter().rev().filter(|&(key, value)| present.get(key) != Some(value));
        changed.try_for_each(|(&key, &value)| self.insert(key, value))?;
        present.keys().filter(|key| !wanted.contains_key(key)).try_for_each(|&key| self.remove(key))?;
        Ok(present != *wanted)
    }
}

impl<K: Plain + Ord> Map<K, u8> {
    /// Makes `wanted` the keys of a map that is used as a set. Returns whether the map changed.
    pub fn set_keys(&self, wanted: &BTreeSet<K>) -> Result<bool> {
        let present = BTreeSet::from_iter(self.keys()?);
        present.difference(wanted).try_for_each(|&key| self.remove(key))?;
        wanted.difference(&present).try_for_each(|&key| self.insert(key, 1))?;
        Ok(present != *wanted)
    }
}

impl Maps {
    /// Starts a new epoch, which invalidates what the programs have cached about cgroups, routes and datagram peers.
    pub fn invalidate_caches(&self) -> Result<()> {
        self.epoch.insert(0, agent_sys::nanos_since_boot())
    }
}

pub fn wait_for_running_programs() -> Result<()> {
    agent_sys::wait_for_running_programs().during("wait for the running programs")
}
