//! Writes compiled policies and enrolments to the maps, in an order that never opens a gap.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use agent_common::{
    files::NameKey,
    hosts::{HostKey, table},
    network::{Address, PortKey, PrefixKey},
    sandbox::{CgroupPath, Enrolment, PolicyKey},
    violation::Tally,
};

use crate::{
    kernel::{Error, Maps},
    model::padded,
    policy::Compiled,
    sys,
};

pub struct Rules {
    pub maps: Maps,
}

impl Rules {
    pub fn install(&mut self, policy: &Compiled) -> Result<(), Error> {
        let (maps, key) = (&mut self.maps, policy.key());
        if maps.totals.get(policy.settings.ledger)?.is_none() {
            maps.totals.insert(policy.settings.ledger, Tally::ZERO)?;
        }
        if maps.policies.get(key)?.is_some() {
            return Ok(());
        }
        for (&edge, &node) in &policy.names.edges {
            maps.names.insert(NameKey { policy: key, ..edge }, node)?;
        }
        for (&(bits, prefix), &route) in &policy.routes.prefixes {
            maps.prefixes.insert(bits, PrefixKey { policy: under(key, prefix.policy), ..prefix }, route)?;
        }
        for (&(bits, ports), &route) in &policy.routes.ports {
            maps.ports.insert(bits, PortKey { policy: under(key, ports.policy), ..ports }, route)?;
        }
        for (&(bits, host), &route) in &policy.hosts.routes {
            maps.hosts.insert(bits, HostKey { policy: key.to_ne_bytes(), ..host }, route)?;
        }
        // Written last and removed first, so that it vouches for the rest after a crash.
        maps.policies.insert(key, policy.settings)
    }

    /// For a policy that no cgroup has any more. Its totals stay.
    pub fn uninstall(&mut self, policy: &Compiled) -> Result<(), Error> {
        let (maps, key) = (&mut self.maps, policy.key());
        maps.policies.remove(key)?;
        for &edge in policy.names.edges.keys() {
            maps.names.remove(NameKey { policy: key, ..edge })?;
        }
        for &(bits, prefix) in policy.routes.prefixes.keys() {
            maps.prefixes.remove(bits, PrefixKey { policy: under(key, prefix.policy), ..prefix })?;
        }
        for &(bits, ports) in policy.routes.ports.keys() {
            maps.ports.remove(bits, PortKey { policy: under(key, ports.policy), ..ports })?;
        }
        for &(bits, host) in policy.hosts.routes.keys() {
            maps.hosts.remove(bits, HostKey { policy: key.to_ne_bytes(), ..host })?;
        }
        Ok(())
    }

    /// Removes every policy that no cgroup or path refers to, whether this process knows it or not.
    /// Those `in_force` stay, as a container may come that they match.
    pub fn remove_unenrolled(&mut self, in_force: &[Arc<Compiled>]) -> Result<(), Error> {
        let enrolments = [self.maps.selectors.values()?, self.maps.enrolled.values()?].concat();
        let keys: BTreeSet<_> = enrolments
            .iter()
            .flat_map(|enrolment| [enrolment.own, enrolment.children])
            .chain(in_force.iter().map(|policy| policy.key()))
            .collect();
        let is_kept = |key: [u8; 8]| keys.contains(&(PolicyKey::from_ne_bytes(key) & !table::MASK));
        // A program that read an old key just now must still find its rules.
        sys::wait_for_running_programs();
        self.maps.policies.retain(|key| keys.contains(key))?;
        self.maps.names.retain(|edge| keys.contains(&edge.policy))?;
        self.maps.hosts.retain(|host| is_kept(host.policy))?;
        self.maps.prefixes.retain(|prefix| is_kept(prefix.policy))?;
        self.maps.ports.retain(|ports| is_kept(ports.policy))
    }

    /// Enrols a path, and the cgroup that is there now, if any.
    pub fn enrol(&mut self, path: &str, enrolment: Enrolment, id: Option<u64>) -> Result<(), Error> {
        self.maps.selectors.insert(padded(path), enrolment)?;
        id.map_or(Ok(()), |id| self.maps.enrolled.insert(id, enrolment))
    }

    /// For a path whose cgroup has been removed.
    pub fn forget(&mut self, path: &str) -> Result<(), Error> {
        self.maps.selectors.remove(padded(path))
    }

    pub fn enrol_existing(&mut self, id: u64, enrolment: Enrolment) -> Result<(), Error> {
        self.maps.enrolled.insert(id, enrolment)
    }

    /// `existing` finds the cgroups that the wanted selectors name.
    pub fn enrol_only(
        &mut self,
        wanted: &BTreeMap<String, Enrolment>,
        existing: impl Fn() -> Result<BTreeMap<u64, Enrolment>, super::Error>,
    ) -> Result<(), super::Error> {
        // Paths come first: from then on the kernel enrols whatever the search below might miss.
        for (path, &enrolment) in wanted {
            self.maps.selectors.insert(padded(path), enrolment)?;
        }
        let search = |maps: &mut Maps| -> Result<BTreeSet<u64>, super::Error> {
            let found = existing()?;
            found.iter().try_for_each(|(&id, &enrolment)| maps.enrolled.insert(id, enrolment))?;
            Ok(found.into_keys().collect())
        };
        search(&mut self.maps)?;

        // Only now does anything old go. Once the kernel adds no more entries from old paths, they
        // are listed, and before the second search, so that no new one is taken for stale.
        let paths: BTreeSet<CgroupPath> = wanted.keys().map(|path| padded(path)).collect();
        self.maps.selectors.retain(|path| paths.contains(path))?;
        sys::wait_for_running_programs();
        let listed = BTreeSet::from_iter(self.maps.enrolled.keys()?);
        let ids = search(&mut self.maps)?;
        Ok(listed.difference(&ids).try_for_each(|&id| self.maps.enrolled.remove(id))?)
    }

    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let wanted: BTreeSet<_> =
            addresses.iter().map(|&address| Address::from(address).unwrapped()).collect();
        self.maps.node_addresses.set_keys(&wanted)
    }
}

/// The key of one of a policy's tables of addresses.
fn under(policy: PolicyKey, table: [u8; 8]) -> [u8; 8] {
    (policy | PolicyKey::from_ne_bytes(table)).to_ne_bytes()
}
