//! The probe's own process. It works in a mount and a network namespace of its own, so each act is
//! harmless even if no hook refuses it.

use std::{
    env,
    fs::{self, File},
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    os::unix::{fs::symlink, process::parent_id},
    path::Path,
    time::Duration,
};

use rustix::{
    fs::CWD,
    mount::{
        self, FsOpenFlags, FsPickFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
        UnmountFlags,
    },
    net::{AddressFamily, SocketType},
};

use crate::sys::{self, Sleeper};

/// The probe and one child.
pub(super) const MAX_PROCESSES: u32 = 2;
/// From the range for documentation. It exists only on the probe's own loopback device.
const REFUSED_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const DISCARD_PORT: u16 = 9;

pub(super) fn has_ipv6() -> bool {
    !matches!(
        rustix::net::socket(AddressFamily::INET6, SocketType::DGRAM, None),
        Err(rustix::io::Errno::AFNOSUPPORT)
    )
}

/// The hooks' counters are the result, so an attempt's own is dropped.
fn attempt<T, E>(_outcome: Result<T, E>) {}

/// Fails only if it could not prepare.
pub fn attempt_everything(cgroup: &Path) -> io::Result<()> {
    sys::enter_private_namespaces()?;
    sys::set_up_loopback(REFUSED_ADDRESS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_tmpfs(sys::RUNTIME_DIR)?;
    env::set_current_dir(sys::RUNTIME_DIR)?;
    ["file", "to-unlink", "to-rename"].iter().try_for_each(|name| fs::write(name, ""))?;
    ["folder", "mounted"].iter().try_for_each(fs::create_dir)?;
    mount_tmpfs("mounted")?;

    fs::write(cgroup.join("cgroup.procs"), "0")?;
    attempt_files();
    attempt_network()?;
    attempt_forks()?;
    attempt(sys::call_bpf());
    attempt(fs::read_link(format!("/proc/{}/cwd", parent_id())));
    attempt_mounts()?;
    // Last, because a signal would stop the probe if this went through.
    attempt(sys::trace_me());
    Ok(())
}

fn mount_tmpfs(at: &str) -> io::Result<()> {
    Ok(mount::mount("probe", at, "tmpfs", MountFlags::empty(), None)?)
}

fn attempt_files() {
    attempt(File::options().write(true).open("file"));
    attempt(File::create_new("created"));
    attempt(fs::create_dir("made"));
    attempt(symlink("file", "symlink"));
    attempt(fs::remove_file("to-unlink"));
    attempt(fs::remove_dir("folder"));
    attempt(fs::hard_link("file", "link"));
    attempt(fs::rename("to-rename", "renamed"));
    attempt(sys::truncate(c"file"));
}

fn attempt_network() -> io::Result<()> {
    let v4 = SocketAddr::from((REFUSED_ADDRESS, DISCARD_PORT));
    let v6 = SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1], DISCARD_PORT));
    for (family, to) in
        [(AddressFamily::INET, v4)].into_iter().chain(has_ipv6().then_some((AddressFamily::INET6, v6)))
    {
        let socket = |kind| rustix::net::socket(family, kind, None);
        attempt(rustix::net::connect(socket(SocketType::STREAM)?, &to));
        attempt(UdpSocket::from(socket(SocketType::DGRAM)?).send_to(&[], to));
    }

    // A connected datagram meets no hook but `egress`.
    let connected = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    attempt(connected.connect(v4).and_then(|()| connected.send(&[])));

    let own = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    own.set_read_timeout(Some(Duration::from_secs(5)))?;
    attempt(own.send_to(&[], own.local_addr()?).and_then(|_| own.recv(&mut [])));
    Ok(())
}

fn attempt_forks() -> io::Result<()> {
    let _within_the_limit = Sleeper::fork()?;
    attempt(Sleeper::fork());
    Ok(())
}

fn attempt_mounts() -> io::Result<()> {
    attempt(mount::fsconfig_create(mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?));
    attempt(mount::fsconfig_reconfigure(mount::fspick(CWD, "mounted", FsPickFlags::FSPICK_CLOEXEC)?));
    let copy = mount::open_tree(CWD, "mounted", OpenTreeFlags::OPEN_TREE_CLONE)?;
    attempt(mount::move_mount(copy, "", CWD, "mounted", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH));
    attempt(mount_tmpfs("mounted"));
    attempt(mount::unmount("mounted", UnmountFlags::DETACH));
    attempt(rustix::process::pivot_root("mounted", "mounted"));
    Ok(())
}
