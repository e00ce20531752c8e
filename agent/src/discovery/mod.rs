//! Facts about the host that change while Paddock runs: its cgroups and its addresses.

mod cgroups;

use std::{io, net::IpAddr};

pub use self::cgroups::{Cgroup, Cgroups, cgroup_of};

/// Loopback is left out: it has rules of its own.
pub fn node_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?
        .iter()
        .map(if_addrs::Interface::ip)
        .filter(|address| !address.is_loopback())
        .collect())
}
