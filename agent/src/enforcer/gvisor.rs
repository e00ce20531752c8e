//! Guards gVisor's network devices. The kernel lets it send nothing until that is done.

use std::collections::{BTreeMap, BTreeSet};

use agent_common::runtime::GuardedNetwork;
use agent_sys::OnFile;

use super::{Enforcer, Error};
use crate::{
    discovery::{self, Cgroup, Cgroups, Network},
    kernel::{self, DEVICE_HOOKS},
};

/// How each of gVisor's cgroups fared: the network namespaces that are guarded, or why they are not.
pub type Guards = BTreeMap<u64, Result<Vec<u32>, String>>;

pub fn guarded_network(cgroups: &Cgroups, cgroup: &Cgroup) -> Result<GuardedNetwork, Error> {
    let mut network = GuardedNetwork { cgroup: cgroup.id, ancestors: [0; _] };
    for (slot, path) in network.ancestors.iter_mut().zip(discovery::lineage(&cgroup.path)) {
        *slot = cgroups.get(path)?.map_or(0, |ancestor| ancestor.id);
    }
    Ok(network)
}

impl Enforcer {
    /// The cgroups in a sandbox that gVisor has entered.
    pub(super) fn gvisors_in(&self, sandbox: &Cgroup, gvisors: &[u64]) -> Vec<Cgroup> {
        if gvisors.is_empty() {
            return Vec::new();
        }
        self.cgroups.tree(sandbox).into_iter().filter(|cgroup| gvisors.contains(&cgroup.id)).collect()
    }

    /// Guards what is not guarded yet. The kernel takes a network off the list when it gets new devices.
    pub fn guard_gvisors(&mut self) -> Result<(), Error> {
        let (gvisors, listed) = (self.rules.maps.gvisors.keys()?, &self.rules.maps.guarded_networks);
        self.guards.retain(|cgroup, outcome| {
            let is_listed = |namespace: &u32| matches!(listed.get(*namespace), Ok(Some(entry)) if entry.cgroup == *cgroup);
            gvisors.contains(cgroup) && outcome.as_ref().is_ok_and(|guarded| !guarded.is_empty() && guarded.iter().all(is_listed))
        });
        for namespace in self.rules.maps.guarded_networks.keys()? {
            if self
                .rules
                .maps
                .guarded_networks
                .get(namespace)?
                .is_some_and(|entry| !gvisors.contains(&entry.cgroup))
            {
                self.rules.maps.guarded_networks.remove(namespace)?;
            }
        }
        if gvisors.iter().all(|cgroup| self.guards.contains_key(cgroup)) {
            return Ok(());
        }
        let sandboxes = self.sandboxes().into_iter();
        for cgroup in
            sandboxes.flat_map(|(sandbox, _)| self.gvisors_in(&sandbox, &gvisors)).collect::<Vec<_>>()
        {
            if !self.guards.contains_key(&cgroup.id) {
                let outcome = self.guard(&cgroup).map_err(|error| error.to_string());
                if let Err(cause) = &outcome {
                    tracing::error!(
                        "gVisor in {:?} is not guarded, and cannot send if enforced: {cause}",
                        cgroup.path
                    );
                }
                self.guards.insert(cgroup.id, outcome);
            }
        }
        Ok(())
    }

    fn guard(&mut self, cgroup: &Cgroup) -> Result<Vec<u32>, Error> {
        let (entry, mut guarded) = (guarded_network(&self.cgroups, cgroup)?, Vec::new());
        let networks = Network::of_all(self.cgroups.processes(&cgroup.path));
        for network in networks.on_file("find the networks of", &cgroup.path)? {
            let attach_to_all = |devices: &[String]| -> Result<bool, kernel::Error> {
                for device in devices {
                    DEVICE_HOOKS.iter().try_for_each(|&hook| self.set.attach_to_device(hook, device))?;
                }
                Ok(!devices.is_empty())
            };
            if network.visit(attach_to_all).on_file("enter a network of", &cgroup.path)?? {
                self.rules.maps.guarded_networks.insert(network.inode, entry)?;
                guarded.push(network.inode);
            }
        }
        Ok(guarded)
    }
}

/// Takes the programs off the devices of these network namespaces.
pub fn unguard(namespaces: &BTreeSet<u32>) {
    if namespaces.is_empty() {
        return;
    }
    let networks = Network::of_all(discovery::pids()).into_iter().flatten();
    for network in networks.filter(|network| namespaces.contains(&network.inode)) {
        if let Err(error) =
            network.visit(|devices| devices.iter().for_each(|device| kernel::detach_from_device(device)))
        {
            tracing::warn!("cannot take the filters off a network of gVisor's: {error}");
        }
    }
}
