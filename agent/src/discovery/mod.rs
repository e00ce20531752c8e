//! Facts about the host that change while Paddock runs: its cgroups, containers, pods, processes and addresses.

mod cgroups;
mod container;
mod engines;
mod host;
mod networks;
mod pod;
mod runtimes;

use std::{fs, io, net::IpAddr, path::PathBuf};

pub use self::{
    cgroups::{Cgroup, Cgroups, cgroup_of, lineage, parent},
    container::{Container, DOCKER, PODMAN, container_id, is_container_id, is_virtual_machine},
    engines::{Change, Engine, News, USUAL_SOCKETS},
    host::{is_in_container, is_in_first_namespace, join_host_cgroups, reach},
    networks::Network,
    pod::{Pod, container_in_pod, pod_cgroup_names, pod_uid},
    runtimes::{is_installed, running_gvisors, runtime_path, runtimes},
};

/// The id of the container, or the uid of the pod, whose own cgroup this is.
pub fn tenant(cgroup: &str) -> Option<String> {
    container_id(cgroup).map(str::to_owned).or_else(|| pod_uid(cgroup))
}

pub fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process that is exiting has no program any more, and may show in any cgroup.
pub fn is_alive(pid: u32) -> bool {
    program_of(pid).is_some()
}

/// The process that holds a pod's namespaces.
pub fn is_pause(pid: u32) -> bool {
    program_of(pid).is_some_and(|program| program.as_os_str() == "/pause")
}

fn program_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// Loopback is left out: it has rules of its own.
pub fn node_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?
        .iter()
        .map(if_addrs::Interface::ip)
        .filter(|address| !address.is_loopback())
        .collect())
}
