//! Writes compiled policies and enrolments to the maps, in an order that never opens a gap.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use agent_api::padded;
use agent_common::{
    globs::GlobKey,
    hosts::{HostKey, table},
    network::{Address, PortKey, PrefixKey},
    sandbox::{CgroupPath, Enrolment, NO_POLICY, PolicyKey, Settings},
    shortcuts::place_of_settings,
    violation::Tally,
};
use agent_policy::Compiled;

use super::names;
use crate::kernel::{Error, Maps};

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
        names::add(maps, policy)?;
        for (&place, &glob) in &policy.names.globs {
            maps.globs.insert(GlobKey { policy: key, ..place }, glob)?;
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
        maps.policies.insert(key, policy.settings)?;
        let place = place_of_settings(key);
        if maps.settings_copies.get(place)?.key == NO_POLICY {
            maps.settings_copies.set(place, policy.settings)?;
        }
        Ok(())
    }

    fn remove_settings(&mut self, key: PolicyKey) -> Result<(), Error> {
        if self.maps.settings_copies.get(place_of_settings(key))?.key == key {
            self.maps.settings_copies.set(place_of_settings(key), Settings::NOTHING_ALLOWED)?;
        }
        self.maps.policies.remove(key)
    }

    /// For a policy that no cgroup has any more. Its totals stay.
    pub fn uninstall(&mut self, policy: &Compiled) -> Result<(), Error> {
        self.remove_settings(policy.key())?;
        let (maps, key) = (&mut self.maps, policy.key());
        policy.names.edges.keys().try_for_each(|edge| names::remove(maps, edge.under(key)))?;
        policy
            .names
            .globs
            .keys()
            .try_for_each(|&place| maps.globs.remove(GlobKey { policy: key, ..place }))?;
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
        agent_sys::wait_for_running_programs();
        let mut stale = self.maps.policies.keys()?.into_iter().filter(|key| !keys.contains(key));
        stale.try_for_each(|key| self.remove_settings(key))?;
        names::retain(&mut self.maps, |policy| keys.contains(&policy))?;
        self.maps.globs.retain(|place| keys.contains(&place.policy))?;
        self.maps.hosts.retain(|host| is_kept(host.policy))?;
        self.maps.prefixes.retain(|prefix| is_kept(prefix.policy))?;
        self.maps.ports.retain(|ports| is_kept(ports.policy))
    }

    /// Has the programs forget what they remember of cgroups and of datagrams' peers.
    fn begin_epoch(&mut self) -> Result<(), Error> {
        self.maps.epoch.set(0, agent_sys::time_since_boot().as_nanos() as u64)
    }

    /// Enrols a path, and the cgroup that is there now, if any.
    pub fn enrol(&mut self, path: &str, enrolment: Enrolment, id: Option<u64>) -> Result<(), Error> {
        self.maps.selectors.insert(padded(path), enrolment)?;
        id.map_or(Ok(()), |id| self.enrol_existing(id, enrolment))
    }

    /// For a path whose cgroup has been removed.
    pub fn forget(&mut self, path: &str) -> Result<(), Error> {
        self.maps.selectors.remove(padded(path))
    }

    pub fn enrol_existing(&mut self, id: u64, enrolment: Enrolment) -> Result<(), Error> {
        self.maps.enrolled.insert(id, enrolment)?;
        self.begin_epoch()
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
        let search = |rules: &mut Self| -> Result<BTreeSet<u64>, super::Error> {
            let found = existing()?;
            found.iter().try_for_each(|(&id, &enrolment)| rules.enrol_existing(id, enrolment))?;
            Ok(found.into_keys().collect())
        };
        search(self)?;

        // Only now does anything old go. Once the kernel adds no more entries from old paths, they
        // are listed, and before the second search, so that no new one is taken for stale.
        let paths: BTreeSet<CgroupPath> = wanted.keys().map(|path| padded(path)).collect();
        self.maps.selectors.retain(|path| paths.contains(path))?;
        agent_sys::wait_for_running_programs();
        let listed = BTreeSet::from_iter(self.maps.enrolled.keys()?);
        let ids = search(self)?;
        listed.difference(&ids).try_for_each(|&id| self.maps.enrolled.remove(id))?;
        Ok(self.begin_epoch()?)
    }

    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let wanted: BTreeSet<_> =
            addresses.iter().map(|&address| Address::from(address).unwrapped()).collect();
        let has_changed = self.maps.node_addresses.set_keys(&wanted);
        if !matches!(has_changed, Ok(false)) {
            // A program that judged by the old addresses must not note its verdict under the new epoch.
            agent_sys::wait_for_running_programs();
            self.begin_epoch()?;
        }
        has_changed.map(drop)
    }
}

/// The key of one of a policy's tables of addresses.
fn under(policy: PolicyKey, table: [u8; 8]) -> [u8; 8] {
    (policy | PolicyKey::from_ne_bytes(table)).to_ne_bytes()
}
