//! Information about the host, which is the system whose PID 1 this process sees. It also works from a container that
//! shares the host's PID namespace.

mod addresses;
mod networks;
mod node;
mod root_only;
mod runtimes;
mod securityfs;
mod wsl;

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

pub use self::addresses::node_addresses;
pub use self::networks::NetworkNamespace;
pub(crate) use self::node::is_in_initial_pid_namespace;
pub use self::node::{Node, NotOnNode, join_host_cgroups};
pub use self::runtimes::{installed_runtimes, is_gofer, is_installed, runtime_path};
pub use self::wsl::is_wsl_kernel;
pub(crate) use self::{
    root_only::WILDCARD,
    runtimes::{Runtime, running_gvisors, runtimes},
    securityfs::security_setting,
};

const HOST_ROOT: &str = "/proc/1/root";

/// Whether this process shares the host's PID namespace but has a different root directory.
pub fn is_in_container() -> bool {
    let identity = |path| fs::metadata(path).ok().map(|root| (root.dev(), root.ino()));
    (is_in_initial_pid_namespace() || Node::is_nested())
        && identity(HOST_ROOT).is_some_and(|host| Some(host) != identity("/"))
}

/// Resolves a path's symlinks on the host.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    if !is_in_container() {
        return path.canonicalize();
    }
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let found = openat2(File::open(HOST_ROOT)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
}

/// The path by which this process can access a host path. The host path must contain no symlinks.
pub fn accessible_path(path: &Path) -> PathBuf {
    if is_in_container() {
        Path::new(HOST_ROOT).join(path.strip_prefix("/").unwrap_or(path))
    } else {
        path.to_owned()
    }
}

pub fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
