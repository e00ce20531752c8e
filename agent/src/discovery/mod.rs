//! Facts about the host that change while Paddock runs: its cgroups, containers, processes and addresses.

mod cgroups;
mod container;
mod engines;
mod networks;
mod runtimes;

use std::{fs, io, net::IpAddr};

pub use self::{
    cgroups::{Cgroup, Cgroups, cgroup_of, lineage, parent},
    container::{Container, DOCKER, PODMAN, container_id, is_container_id},
    engines::{Change, Engine, News, USUAL_SOCKETS},
    networks::Network,
    runtimes::{is_installed, running_gvisors, runtime_path, runtimes},
};

pub fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process that is exiting has no program any more, and may show in any cgroup.
pub fn is_alive(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

/// Loopback is left out: it has rules of its own.
pub fn node_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?
        .iter()
        .map(if_addrs::Interface::ip)
        .filter(|address| !address.is_loopback())
        .collect())
}
