//! Attaches tc filters to gVisor's network devices. Until then, the BPF programs let it send nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    sync::Mutex,
};

use agent_common::{proxy::TO_PROXY_MARK, runtime::FilteredNetwork};
use agent_sys::{OnFile, lock};

use crate::{
    Binding, Cgroup, CgroupTree, Cgroups, ProgramSet, Result,
    host::{self, NetworkNamespace},
    lineage,
    loader::{DEVICE_HOOKS, detach_from_device},
    maps::Maps,
};

#[derive(Clone)]
pub struct GvisorState {
    /// If its devices have no filter, the reason.
    pub unfiltered: Option<String>,
    /// Whether its gofer has served a file, which shows that the file hooks see its volumes.
    pub serves_files: bool,
}

/// For each of gVisor's cgroups, the network namespaces that have filters, or why they have none.
#[derive(Default)]
pub struct Filters(Mutex<BTreeMap<u64, Result<Vec<u32>, String>>>);

pub fn network_entry(cgroups: &Cgroups, cgroup: &Cgroup) -> Result<FilteredNetwork> {
    let mut network = FilteredNetwork { cgroup: cgroup.id, ancestors: [0; _], is_routed_to_proxy: 0 };
    for (slot, path) in network.ancestors.iter_mut().zip(lineage(&cgroup.path)) {
        *slot = cgroups.get(path)?.map_or(0, |ancestor| ancestor.id);
    }
    Ok(network)
}

impl Filters {
    pub fn state(&self, maps: &Maps, cgroups: &Cgroups, sandbox: &Cgroup) -> Result<Option<GvisorState>> {
        let mut state = None;
        for cgroup in if maps.may_be_gvisor.at(0)? == 0 { Vec::new() } else { cgroups.tree(sandbox) } {
            let Some(gvisor) = maps.gvisors.get(cgroup.id)? else { continue };
            let state = state.get_or_insert(GvisorState { unfiltered: None, serves_files: true });
            state.serves_files &= gvisor.has_served != 0;
            match lock(&self.0).get(&cgroup.id) {
                Some(Ok(_)) => {}
                Some(Err(cause)) => state.unfiltered = Some(cause.clone()),
                None => state.unfiltered = Some("it has not started yet".to_owned()),
            }
        }
        Ok(state)
    }

    /// Attaches the missing filters, and returns whether any gVisor is running. The BPF programs remove a network
    /// namespace from `filtered_networks` when it gets new devices.
    pub fn attach(
        &self,
        set: &ProgramSet,
        maps: &Maps,
        cgroups: &Cgroups,
        sandboxes: impl FnOnce() -> Result<Vec<Binding>>,
    ) -> Result<bool> {
        let (registered, gvisors) =
            (maps.filtered_networks.entries()?, BTreeSet::from_iter(maps.gvisors.keys()?));
        let mut stale = registered.iter().filter(|(_, entry)| !gvisors.contains(&entry.cgroup));
        stale.try_for_each(|(&namespace, _)| maps.filtered_networks.remove(namespace))?;

        let mut outcomes = lock(&self.0);
        outcomes.retain(|cgroup, _| gvisors.contains(cgroup));
        let has_filters = |cgroup: &u64| {
            let is_registered =
                |namespace| registered.get(namespace).is_some_and(|entry| entry.cgroup == *cgroup);
            matches!(outcomes.get(cgroup), Some(Ok(done)) if !done.is_empty() && done.iter().all(is_registered))
        };
        let waiting = BTreeSet::from_iter(gvisors.iter().filter(|cgroup| !has_filters(cgroup)));
        drop(outcomes);

        let sandboxes = if waiting.is_empty() { Vec::new() } else { sandboxes()? };
        let inside = sandboxes.iter().flat_map(|binding| cgroups.tree(&binding.sandbox));
        for cgroup in inside.filter(|cgroup| waiting.contains(&cgroup.id)) {
            let outcome = attach_to_devices(set, maps, cgroups, &cgroup).map_err(|error| error.to_string());
            if let Err(cause) = &outcome {
                tracing::error!(
                    "gVisor in {:?} has no tc filter, so it cannot send packets in enforce mode: {cause}",
                    cgroup.path
                );
            }
            lock(&self.0).insert(cgroup.id, outcome);
        }
        Ok(!gvisors.is_empty())
    }
}

fn attach_to_devices(set: &ProgramSet, maps: &Maps, cgroups: &Cgroups, cgroup: &Cgroup) -> Result<Vec<u32>> {
    let (entry, mut filtered) = (network_entry(cgroups, cgroup)?, Vec::new());
    let networks = NetworkNamespace::of_all(cgroups.processes(&cgroup.path));
    for network in networks.on_file("find the network namespaces of", &cgroup.path)? {
        let attach_to_all = |devices: &[String]| -> Result<Option<bool>> {
            for device in devices {
                DEVICE_HOOKS.iter().try_for_each(|&hook| set.attach_to_device(hook, device))?;
            }
            Ok(devices.iter().min().map(|device| {
                route_to_proxy(device).unwrap_or_else(|cause| {
                    tracing::error!(
                        "gVisor in {:?} has no route to the transparent proxy: {cause}",
                        cgroup.path
                    );
                    false
                })
            }))
        };
        let outcome =
            network.run_inside(attach_to_all).on_file("enter a network namespace of", &cgroup.path)?;
        if let Some(is_routed) = outcome? {
            let entry = FilteredNetwork { is_routed_to_proxy: is_routed.into(), ..entry };
            maps.filtered_networks.insert(network.inode, entry)?;
            filtered.push(network.inode);
        }
    }
    Ok(filtered)
}

/// Lets the proxy serve gVisor in this thread's network namespace. Returns false if gVisor has no packet socket
/// there: with `--network=host` it uses the namespace's own stack, whose connections the connect hooks redirect.
fn route_to_proxy(device: &str) -> io::Result<bool> {
    let has_packet_socket = fs::read_to_string("/proc/thread-self/net/packet")?.lines().count() > 1;
    if has_packet_socket {
        agent_sys::route_marked_packets_locally(TO_PROXY_MARK, device)?;
    }
    Ok(has_packet_socket)
}

/// Detaches the filters from the devices of these network namespaces.
pub fn detach(namespaces: &BTreeSet<u32>) {
    if namespaces.is_empty() {
        return;
    }
    let networks = NetworkNamespace::of_all(host::pids()).into_iter().flatten();
    for network in networks.filter(|network| namespaces.contains(&network.inode)) {
        if let Err(error) =
            network.run_inside(|devices| devices.iter().for_each(|device| detach_from_device(device)))
        {
            tracing::warn!("cannot detach the tc filters from a gVisor network namespace: {error}");
        }
    }
}
