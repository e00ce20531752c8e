//! The pinned maps of one set of programs, with their types.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    os::fd::AsFd,
};

use agent_common::{
    files::{NameKey, Node},
    globs::{Glob, GlobKey},
    hosts::{CallKey, HostKey},
    leases::{Lease, LeaseKey},
    network::{Address, Endpoint, PortKey, PrefixKey, Route},
    record::Untold,
    runtime::{GuardedNetwork, Gvisor, Mark, ProgramKey, ProgramStep},
    sandbox::{CgroupPath, Enrolment, PolicyKey, PolicyName, SandboxState, Settings},
    shortcuts::ShortEdge,
    succession::{Inherited, Standing},
    violation::{ProxyTally, Tally},
};
use agent_sys::RawMap;
use aya::maps::{self, IterableMap, Map, MapData, MapError, lpm_trie::Key};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{During, Error, Plain, ProgramSet};

pub(super) const EVENTS: &str = "EVENTS";
pub(super) const ACTIVITY: &str = "ACTIVITY";

macro_rules! declare_maps {
    ($($field:ident: $kind:ty = $name:literal,)*) => {
        pub struct Maps { $(pub $field: $kind,)* }

        impl Maps {
            pub fn open(set: &ProgramSet) -> Result<Self, Error> {
                Ok(Self { $($field: Named { map: open(set, $name)?, name: $name },)* })
            }
        }
    };
}

declare_maps! {
    policies: Hash<PolicyKey, Settings> = "POLICIES",
    settings_copies: List<Settings> = "SETTINGS_COPIES",
    names: Edges = "NAMES",
    globs: Hash<GlobKey, Glob> = "GLOBS",
    short_edges: List<ShortEdge> = "SHORT_EDGES",
    name_bits: List<u64> = "NAME_BITS",
    prefixes: Trie<PrefixKey> = "PREFIXES",
    ports: Trie<PortKey> = "PORTS",
    hosts: Trie<HostKey> = "HOSTS",
    proxies: Hash<Endpoint, u8> = "PROXIES",
    proxy_totals: Hash<u64, ProxyTally> = "PROXY_TOTALS",
    calls: Hash<CallKey, u64> = "CALLS",
    node_addresses: Hash<Address, u8> = "NODE_ADDRESSES",
    selectors: Hash<CgroupPath, Enrolment> = "SELECTORS",
    enrolled: Hash<u64, Enrolment> = "ENROLLED",
    epoch: List<u64> = "EPOCH",
    runtimes: Hash<ProgramKey, ProgramStep> = "RUNTIMES",
    marks: Hash<u32, Mark> = "MARKS",
    gvisors: Hash<u64, Gvisor> = "GVISORS",
    may_be_gvisor: List<u64> = "MAY_BE_GVISOR",
    guarded_networks: Hash<u32, GuardedNetwork> = "GUARDED_NETWORKS",
    totals: Hash<u64, Tally> = "TOTALS",
    sandboxes: Hash<u64, SandboxState> = "SANDBOXES",
    leases: Hash<LeaseKey, Lease> = "LEASES",
    restraints: Hash<u64, u64> = "RESTRAINTS",
    may_be_isolated: List<u64> = "MAY_BE_ISOLATED",
    untold: Hash<u64, Untold> = "UNTOLD",
    untold_made: List<u64> = "UNTOLD_MADE",
    proofs: List<u64> = "PROOFS",
    losses: List<u64> = "LOSSES",
    standing: List<Standing> = "STANDING",
    leader: List<u64> = "LEADER",
    past_totals: Hash<u64, Tally> = "PAST_TOTALS",
    past_sandboxes: Hash<u64, Inherited> = "PAST_SANDBOXES",
    past_losses: List<u64> = "PAST_LOSSES",
}

/// Another build's set may lack these maps, and then has nothing in them.
impl ProgramSet {
    fn entries<K: Bytes, V: Bytes>(&self, name: &'static str) -> Vec<(K, V)> {
        let Ok(map) = open(self, name).map(|map| Hash::<K, V> { map, name }) else { return Vec::new() };
        map.keys().into_iter().flatten().filter_map(|key| Some((key, map.get(key).ok()??))).collect()
    }

    pub fn follows_runtimes(&self) -> bool {
        self.pin("MARKS").exists()
    }

    pub fn sandbox_ids(&self) -> Vec<u64> {
        self.entries::<u64, SandboxState>("SANDBOXES").into_iter().map(|entry| entry.0).collect()
    }

    /// The names under which containers are registered, each with its policy's name.
    pub fn registrations(&self) -> Vec<(CgroupPath, PolicyName)> {
        let policies = BTreeMap::from_iter(self.entries::<PolicyKey, Settings>("POLICIES"));
        let selectors = self.entries::<CgroupPath, Enrolment>("SELECTORS").into_iter();
        let names = selectors.filter(|(name, _)| name[0] != b'/');
        names
            .map(|(name, enrolment)| {
                (name, policies.get(&enrolment.own).map_or([0; _], |policy| policy.name))
            })
            .collect()
    }

    pub fn restraints_of(&self, sandbox: u64) -> u64 {
        self.entries::<u64, u64>("RESTRAINTS")
            .into_iter()
            .find(|entry| entry.0 == sandbox)
            .map_or(0, |entry| entry.1)
    }

    pub fn guarded_networks(&self) -> BTreeSet<u32> {
        self.entries::<u32, GuardedNetwork>("GUARDED_NETWORKS").into_iter().map(|entry| entry.0).collect()
    }
}

pub(super) fn open<M: TryFrom<Map, Error = MapError>>(set: &ProgramSet, name: &str) -> Result<M, Error> {
    let map = MapData::from_pin(set.pin(name)).and_then(Map::from_map_data).and_then(M::try_from);
    map.during(format_args!("open the map {name}"))
}

pub trait Bytes: FromBytes + IntoBytes + Copy + 'static {}
impl<T: FromBytes + IntoBytes + Copy + 'static> Bytes for T {}

/// A map whose errors say which it is.
pub struct Named<M> {
    map: M,
    name: &'static str,
}

pub type Hash<K, V> = Named<maps::HashMap<MapData, Plain<K>, Plain<V>>>;
pub type Trie<K> = Named<maps::LpmTrie<MapData, Plain<K>, Plain<Route>>>;
/// A `NameKey` begins with the number of bits, as each key of a trie does.
pub type Edges = Named<maps::LpmTrie<MapData, Plain<[u32; 11]>, Plain<Node>>>;
pub type List<V> = Named<maps::Array<MapData, Plain<V>>>;

impl<M> Named<M> {
    fn reading<T>(&self, outcome: Result<T, MapError>) -> Result<T, Error> {
        outcome.during(format_args!("read the map {}", self.name))
    }

    fn writing(&self, outcome: Result<(), MapError>) -> Result<(), Error> {
        outcome.during(format_args!("write to the map {}, which may be full", self.name))
    }

    /// The programs remove entries too, so one may be gone already.
    fn removing(&self, outcome: Result<(), MapError>) -> Result<(), Error> {
        match outcome {
            Err(MapError::SyscallError(error)) if error.io_error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.during(format_args!("remove from the map {}", self.name)),
        }
    }
}

impl<K: Bytes, V: Bytes> Hash<K, V> {
    pub fn get(&self, key: K) -> Result<Option<V>, Error> {
        match self.map.get(&Plain(key), 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            other => self.reading(other).map(|value| Some(value.0)),
        }
    }

    pub fn insert(&mut self, key: K, value: V) -> Result<(), Error> {
        let outcome = self.map.insert(Plain(key), Plain(value), 0);
        self.writing(outcome)
    }

    /// Returns false if the key is there already.
    pub fn insert_new(&mut self, key: K, value: V) -> Result<bool, Error> {
        const NO_EXIST: u64 = 1;
        match self.map.insert(Plain(key), Plain(value), NO_EXIST) {
            Err(MapError::SyscallError(error)) if error.io_error.kind() == ErrorKind::AlreadyExists => {
                Ok(false)
            }
            other => self.writing(other).map(|()| true),
        }
    }

    pub fn remove(&mut self, key: K) -> Result<(), Error> {
        let outcome = self.map.remove(&Plain(key));
        self.removing(outcome)
    }

    /// Removes it and gives its value in one step, so that the programs may be adding to it.
    pub fn take(&mut self, key: K) -> Result<Option<V>, Error>
    where
        K: Immutable,
    {
        let value = RawMap::new(self.map.map().fd().as_fd()).and_then(|map| map.take(key.as_bytes()));
        let value = value.during(format_args!("take from the map {}", self.name))?;
        Ok(value.and_then(|bytes| V::read_from_bytes(&bytes).ok()))
    }

    pub fn keys(&self) -> Result<Vec<K>, Error> {
        self.reading(self.map.keys().map(|key| Ok(key?.0)).collect())
    }

    pub fn values(&self) -> Result<Vec<V>, Error> {
        self.keys()?.into_iter().filter_map(|key| self.get(key).transpose()).collect()
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) -> Result<(), Error> {
        self.keys()?.into_iter().filter(|key| !keep(key)).try_for_each(|key| self.remove(key))
    }
}

impl<K: Bytes + Ord> Hash<K, u8> {
    /// For a map that is a set. Returns whether it has changed.
    pub fn set_keys(&mut self, wanted: &BTreeSet<K>) -> Result<bool, Error> {
        let present = BTreeSet::from_iter(self.keys()?);
        present.difference(wanted).try_for_each(|&key| self.remove(key))?;
        wanted.difference(&present).try_for_each(|&key| self.insert(key, 1))?;
        Ok(present != *wanted)
    }
}

impl<K: Bytes> Trie<K> {
    pub fn insert(&mut self, bits: u32, key: K, route: Route) -> Result<(), Error> {
        let outcome = self.map.insert(&Key::new(bits, Plain(key)), Plain(route), 0);
        self.writing(outcome)
    }

    pub fn remove(&mut self, bits: u32, key: K) -> Result<(), Error> {
        let outcome = self.map.remove(&Key::new(bits, Plain(key)));
        self.removing(outcome)
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) -> Result<(), Error> {
        let keys: Vec<_> = self.reading(self.map.keys().collect())?;
        keys.iter()
            .filter(|key| !keep(&key.data().0))
            .try_for_each(|key| self.remove(key.prefix_len(), key.data().0))
    }
}

impl Edges {
    fn key(edge: NameKey) -> Key<Plain<[u32; 11]>> {
        let [bits, rest @ ..]: [u32; 12] = zerocopy::transmute!(edge);
        Key::new(bits, Plain(rest))
    }

    pub fn insert(&mut self, edge: NameKey, node: Node) -> Result<(), Error> {
        let outcome = self.map.insert(&Self::key(edge), Plain(node), 0);
        self.writing(outcome)
    }

    pub fn remove(&mut self, edge: NameKey) -> Result<(), Error> {
        let outcome = self.map.remove(&Self::key(edge));
        self.removing(outcome)
    }

    pub fn keys(&self) -> Result<Vec<NameKey>, Error> {
        let edge = |key: Key<Plain<[u32; 11]>>| {
            let mut words = [key.prefix_len(); 12];
            words[1..].copy_from_slice(&key.data().0);
            zerocopy::transmute!(words)
        };
        self.reading(self.map.keys().map(|key| key.map(edge)).collect())
    }
}

impl<V: Bytes> List<V> {
    pub fn read(&self) -> Result<Vec<V>, Error> {
        self.reading(self.map.iter().map(|value| Ok(value?.0)).collect())
    }

    pub fn get(&self, index: u32) -> Result<V, Error> {
        self.reading(self.map.get(&index, 0)).map(|value| value.0)
    }

    pub fn set(&mut self, index: u32, value: V) -> Result<(), Error> {
        let outcome = self.map.set(index, Plain(value), 0);
        self.writing(outcome)
    }
}
