//! Writes compiled policies and enrolments to the maps, in an order that never opens a gap.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use agent_common::{
    files::NameKey,
    network::{Address, PortKey, PrefixKey},
    sandbox::{CgroupPath, Enrolment, PolicyKey},
    violation::Tally,
};

use crate::{
    discovery::Cgroups,
    kernel::{Error, Maps},
    policy::Compiled,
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
            maps.prefixes.insert(bits, PrefixKey { policy: key.to_ne_bytes(), ..prefix }, route)?;
        }
        for (&(bits, ports), &route) in &policy.routes.ports {
            maps.ports.insert(bits, PortKey { policy: key.to_ne_bytes(), ..ports }, route)?;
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
            maps.prefixes.remove(bits, PrefixKey { policy: key.to_ne_bytes(), ..prefix })?;
        }
        for &(bits, ports) in policy.routes.ports.keys() {
            maps.ports.remove(bits, PortKey { policy: key.to_ne_bytes(), ..ports })?;
        }
        Ok(())
    }

    /// Removes every other policy, known to this process or not. Of `retired` ones the totals stay.
    pub fn keep_only(&mut self, in_use: &[&Arc<Compiled>], retired: &[&Arc<Compiled>]) -> Result<(), Error> {
        let keys: BTreeSet<_> = in_use.iter().map(|policy| policy.key()).collect();
        let is_kept = |key: [u8; 8]| keys.contains(&PolicyKey::from_ne_bytes(key));
        self.maps.policies.retain(|key| keys.contains(key))?;
        self.maps.names.retain(|edge| keys.contains(&edge.policy))?;
        self.maps.prefixes.retain(|prefix| is_kept(prefix.policy))?;
        self.maps.ports.retain(|ports| is_kept(ports.policy))?;
        self.maps
            .totals
            .retain(|ledger| in_use.iter().chain(retired).any(|policy| policy.settings.ledger == *ledger))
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

    pub fn enrol_only(
        &mut self,
        wanted: &BTreeMap<String, Enrolment>,
        cgroups: &Cgroups,
    ) -> Result<(), super::Error> {
        // Paths come first: from then on the kernel enrols whatever the search below might miss.
        for (path, &enrolment) in wanted {
            self.maps.selectors.insert(padded(path), enrolment)?;
        }
        // Listed before the search, so that an entry which the kernel adds meanwhile is not taken for stale.
        let mut stale = BTreeSet::from_iter(self.maps.enrolled.keys()?);
        for (path, &enrolment) in wanted {
            if let Some(cgroup) = cgroups.get(path)? {
                self.maps.enrolled.insert(cgroup.id, enrolment)?;
                stale.remove(&cgroup.id);
            }
        }
        let paths: BTreeSet<_> = wanted.keys().map(|path| padded(path)).collect();
        self.maps.selectors.retain(|path| paths.contains(path))?;
        Ok(stale.into_iter().try_for_each(|id| self.maps.enrolled.remove(id))?)
    }

    pub fn set_node_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let wanted: BTreeSet<_> =
            addresses.iter().map(|&address| Address::from(address).unwrapped()).collect();
        let present = BTreeSet::from_iter(self.maps.node_addresses.keys()?);
        present.difference(&wanted).try_for_each(|&address| self.maps.node_addresses.remove(address))?;
        wanted.difference(&present).try_for_each(|&address| self.maps.node_addresses.insert(address, 1))
    }
}

fn padded(path: &str) -> CgroupPath {
    let mut key: CgroupPath = [0; _];
    key.iter_mut().zip(path.bytes()).for_each(|(slot, byte)| *slot = byte);
    key
}
