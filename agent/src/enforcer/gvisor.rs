//! Guards gVisor's network devices. The kernel lets it send nothing until that is done.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use agent_common::runtime::{Family, GuardedNetwork, Mark};

use super::{Enforcer, Error, sets};
use crate::{
    discovery::{self, Cgroup, Cgroups, Network},
    kernel::{self, DEVICE_HOOKS, ProgramSet},
    sys::OnFile,
};

/// How each of gVisor's cgroups fared, with the cause if it is not guarded.
pub type Guards = BTreeMap<u64, Result<(), String>>;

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

    /// Guards what is not guarded yet, and the cgroups that have `asked` for it, which may have new devices.
    pub fn guard_gvisors(&mut self, asked: &[u64]) -> Result<(), Error> {
        let gvisors = self.rules.maps.gvisors.keys()?;
        self.guards
            .retain(|cgroup, outcome| outcome.is_ok() && gvisors.contains(cgroup) && !asked.contains(cgroup));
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

    fn guard(&mut self, cgroup: &Cgroup) -> Result<(), Error> {
        let entry = guarded_network(&self.cgroups, cgroup)?;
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
            }
        }
        Ok(())
    }

    /// A new set of programs did not see gVisor enter. The last set did; failing that, nothing was
    /// confined until now, and a process that runs runsc as gVisor's kernel is taken at its word.
    pub(super) fn find_earlier_gvisors(&mut self, runtimes: &BTreeMap<PathBuf, Family>) -> Result<(), Error> {
        let predecessors = sets::predecessors(&self.set);
        let mut found: Vec<_> = predecessors.iter().flat_map(ProgramSet::gvisors).collect();
        let identity = |path: &PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let runsc = runtimes.iter().filter(|(_, family)| **family == Family::Gvisor);
        let runsc: Vec<_> = runsc.filter_map(|(path, _)| identity(path)).collect();
        if predecessors.is_empty() && !runsc.is_empty() {
            for pid in discovery::pids() {
                if let Some(program) =
                    identity(&format!("/proc/{pid}/exe").into()).filter(|file| runsc.contains(file))
                    && fs::read(format!("/proc/{pid}/cmdline"))
                        .is_ok_and(|line| line.starts_with(b"runsc-sandbox\0"))
                    && let Ok(Some(cgroup)) =
                        discovery::cgroup_of(pid).and_then(|path| self.cgroups.get(&path))
                {
                    found.push((
                        cgroup.id,
                        Mark { program: program.1, family: Family::Gvisor as u32, ..Mark::NONE },
                    ));
                }
            }
        }
        Ok(found.into_iter().try_for_each(|(cgroup, mark)| self.rules.maps.gvisors.insert(cgroup, mark))?)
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
