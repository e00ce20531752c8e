//! Writes compiled policies to the maps, and removes them.

use std::collections::BTreeSet;

use agent_common::{
    globs::GlobKey,
    hosts::{HostKey, table},
    network::{PortKey, PrefixKey, Route},
    sandbox::{NO_POLICY, PolicyKey, Settings},
    shortcuts::settings_slot,
    violation::EventCounts,
};
use agent_policy::Compiled;

use crate::{
    Result,
    maps::{Map, Maps, Plain, TrieKey, wait_for_running_programs},
    path_trie,
};

#[derive(Clone, Copy)]
enum Change {
    Insert,
    Remove,
}

impl Change {
    fn apply<K: Plain, V: Plain>(
        self,
        map: &Map<K, V>,
        mut entries: impl Iterator<Item = (K, V)>,
    ) -> Result<()> {
        entries.try_for_each(|(key, value)| match self {
            Self::Insert => map.insert(key, value),
            Self::Remove => map.remove(key),
        })
    }

    fn apply_to_globs(self, maps: &Maps, policy: &Compiled) -> Result<()> {
        let globs = policy.path_trie.globs.iter();
        self.apply(&maps.globs, globs.map(|(&key, &glob)| (GlobKey { policy: policy.key(), ..key }, glob)))
    }

    fn apply_to_network_tables(self, maps: &Maps, policy: &Compiled) -> Result<()> {
        fn entry<K>(bits: u32, data: K, route: &Route) -> (TrieKey<K>, Route) {
            (TrieKey { bits, data }, *route)
        }
        let key = policy.key();
        let under = |table| (key | PolicyKey::from_ne_bytes(table)).to_ne_bytes();
        let prefixes = (policy.routes.prefixes.iter())
            .map(|(&(bits, it), route)| entry(bits, PrefixKey { policy: under(it.policy), ..it }, route));
        let ports = (policy.routes.ports.iter())
            .map(|(&(bits, it), route)| entry(bits, PortKey { policy: under(it.policy), ..it }, route));
        let hosts = (policy.hosts.routes.iter())
            .map(|(&(bits, it), route)| entry(bits, HostKey { policy: key.to_ne_bytes(), ..it }, route));
        self.apply(&maps.prefixes, prefixes)?;
        self.apply(&maps.ports, ports)?;
        self.apply(&maps.hosts, hosts)
    }
}

pub fn load(maps: &Maps, policy: &Compiled) -> Result<()> {
    maps.totals.insert_new(policy.settings.ledger, EventCounts::ZERO)?;
    if maps.policies.get(policy.key())?.is_some() {
        return Ok(());
    }
    path_trie::add(maps, policy)?;
    Change::Insert.apply_to_globs(maps, policy)?;
    Change::Insert.apply_to_network_tables(maps, policy)?;
    for narrowed in &policy.for_programs {
        Change::Insert.apply_to_network_tables(maps, narrowed)?;
        maps.policies.insert(narrowed.key(), narrowed.settings)?;
    }
    // Written last and removed first, so that after a crash its presence shows that the other entries are complete.
    maps.policies.insert(policy.key(), policy.settings)?;
    let slot = settings_slot(policy.key());
    if maps.settings_copies.at(slot)?.key == NO_POLICY {
        maps.settings_copies.insert(slot, policy.settings)?;
    }
    Ok(())
}

fn remove_settings(maps: &Maps, key: PolicyKey) -> Result<()> {
    if maps.settings_copies.at(settings_slot(key))?.key == key {
        maps.settings_copies.insert(settings_slot(key), Settings::NOTHING_ALLOWED)?;
    }
    maps.policies.remove(key)
}

pub fn unload(maps: &Maps, policy: &Compiled) -> Result<()> {
    policy.keys().try_for_each(|key| remove_settings(maps, key))?;
    policy.path_trie.edges.keys().try_for_each(|edge| path_trie::remove(maps, edge.under(policy.key())))?;
    Change::Remove.apply_to_globs(maps, policy)?;
    policy
        .for_programs
        .iter()
        .try_for_each(|narrowed| Change::Remove.apply_to_network_tables(maps, narrowed))?;
    Change::Remove.apply_to_network_tables(maps, policy)
}

pub fn retain(maps: &Maps, keys: &BTreeSet<PolicyKey>) -> Result<()> {
    let is_kept = |key: [u8; 8]| keys.contains(&(PolicyKey::from_ne_bytes(key) & !table::MASK));
    // A running program that has just read an old key must still find its rules.
    wait_for_running_programs()?;
    let mut stale = maps.policies.keys()?.into_iter().filter(|key| !keys.contains(key));
    stale.try_for_each(|key| remove_settings(maps, key))?;
    path_trie::retain(maps, |policy| keys.contains(&policy))?;
    maps.globs.retain(|glob_key| keys.contains(&glob_key.policy))?;
    maps.hosts.retain(|host| is_kept(host.data.policy))?;
    maps.prefixes.retain(|prefix| is_kept(prefix.data.policy))?;
    maps.ports.retain(|ports| is_kept(ports.data.policy))
}
