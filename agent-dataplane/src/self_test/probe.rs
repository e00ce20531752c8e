//! The self-test's probe process. It runs in its own mount, network and IPC namespaces and sends no real signal, so
//! each operation is harmless even if no hook refuses it.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    net::UdpSocket,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixListener},
    },
    time::Duration,
};

use agent_common::hook::Hook;
use agent_sys::{self, Attempt, Ipc, arch::CompatIoctl};
use anyhow::Context;
use rustix::{
    fs::CWD,
    io::Errno,
    mount::{self, MountPropagationFlags, OpenTreeFlags},
    net::{AddressFamily, SocketType, ipproto, socket},
};

use super::attempts::{Fixtures, PROGRAM, REFUSED, attempt, mount_tmpfs};
use crate::{
    CgroupTree, Cgroups, Pins, gvisor::network_entry, host::NetworkNamespace, loader::DEVICE_HOOKS,
    maps::Maps,
};

/// The probe and one child.
pub(super) const MAX_PROCESSES: u32 = 2;

const IPC_HOOKS: [Hook; 7] = [
    Hook::MemoryCreated,
    Hook::QueueCreated,
    Hook::SemaphoresCreated,
    Hook::IpcUse,
    Hook::MemoryControl,
    Hook::QueueControl,
    Hook::SemaphoreControl,
];

/// Attempts every forbidden operation. Returns the hooks that nothing can trigger on this kernel. Fails only if the
/// setup fails.
pub fn run_probe(cgroup: &str, set: &str) -> anyhow::Result<Vec<Hook>> {
    let cgroups = Cgroups::find().context("cgroup v2 is not mounted")?;
    agent_sys::enter_private_namespaces()?;
    agent_sys::set_up_loopback(REFUSED.0)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_tmpfs(agent_sys::RUNTIME_DIR)?;
    env::set_current_dir(agent_sys::RUNTIME_DIR)?;
    ["file", "to-unlink", "to-rename", PROGRAM].iter().try_for_each(|name| fs::write(name, ""))?;
    ["directory", "mounted"].iter().try_for_each(fs::create_dir)?;
    mount_tmpfs("mounted")?;
    let detached = mount::open_tree(CWD, "mounted", OpenTreeFlags::OPEN_TREE_CLONE)?;
    let file = File::options().write(true).open("file")?;
    fs::set_permissions(PROGRAM, Permissions::from_mode(0o700))?;
    let program = File::open(PROGRAM)?;
    let foreign_socket = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?;
    let _listeners = (UnixListener::bind("stream")?, UnixDatagram::bind("datagram")?);
    let compat_ioctl = CompatIoctl::prepare(&file, agent_sys::RUNTIME_DIR.as_ref())?;
    let mut unreachable_hooks = unreachable_hooks(&compat_ioctl)?;
    let foreign_objects =
        match Ipc::ALL.into_iter().map(|kind| Ok((kind, kind.create()?))).collect::<io::Result<Vec<_>>>() {
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                unreachable_hooks.extend(IPC_HOOKS);
                Vec::new()
            }
            created => created?,
        };
    if !attempt_devices(&cgroups, cgroup, set)? {
        unreachable_hooks.extend(DEVICE_HOOKS);
    }

    fs::write(cgroups.directory(cgroup).join("cgroup.procs"), "0")?;
    let fixtures = Fixtures { file, program, compat_ioctl, foreign_socket, foreign_objects, detached };
    let mut hooks = Vec::from_iter(Hook::ALL.iter().filter(|hook| !unreachable_hooks.contains(hook)));
    // PTRACE_TRACEME goes last: if it were allowed, any later signal would stop the probe.
    hooks.sort_by_key(|&&hook| hook == Hook::PtraceMe);
    hooks.into_iter().try_for_each(|&hook| fixtures.attempt(hook))?;
    Ok(unreachable_hooks)
}

/// The hooks that nothing can trigger on this kernel. This runs while the probe is still unconfined, so that a refusal
/// by Paddock cannot be mistaken for a missing feature.
fn unreachable_hooks(compat_ioctl: &CompatIoctl) -> io::Result<Vec<Hook>> {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let lacks_ipv6 = matches!(socket(AddressFamily::INET6, SocketType::DGRAM, None), Err(Errno::AFNOSUPPORT));
    let lacks_io_uring =
        Attempt::IoUring.run().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSYS));
    let hooks = [
        (Hook::Connect6, lacks_ipv6),
        (Hook::Sendmsg6, lacks_ipv6),
        (Hook::PtraceMe, setting("yama/ptrace_scope") == "3\n"),
        (Hook::IoUring, lacks_io_uring || setting("io_uring_disabled") == "2\n"),
        (Hook::Ioctl32, !compat_ioctl.attempt()?),
    ];
    Ok(hooks.into_iter().filter(|(_, is_unreachable)| *is_unreachable).map(|(hook, _)| hook).collect())
}

/// Tests the tc hooks by registering the probe's loopback device as a gVisor device. Returns false if the kernel
/// accepts no tc filter. In that case gVisor gets none either, and so can send nothing.
fn attempt_devices(cgroups: &Cgroups, cgroup: &str, set: &str) -> anyhow::Result<bool> {
    let set = Pins::sets().into_iter().find(|found| found.name() == set).context("the programs are gone")?;
    let cgroup = cgroups.get(cgroup)?.context("the probe's cgroup is gone")?;
    let (networks, own) = (Maps::open(&set)?.filtered_networks, NetworkNamespace::of("self")?.inode);
    let socket = UdpSocket::bind((REFUSED.0, 0))?;
    let itself = socket.local_addr()?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    networks.insert(own, network_entry(cgroups, &cgroup)?)?;
    let has_filters = DEVICE_HOOKS.iter().all(|&hook| {
        let is_attached = set.attach_to_device(hook, "lo").is_ok();
        // The second datagram goes to another port, or it would be allowed as a reply to the first.
        attempt(match hook {
            Hook::DeviceIngress => socket.send_to(&[], itself).and_then(|_| socket.recv(&mut [])),
            _ => socket.send_to(&[], REFUSED),
        });
        is_attached
    });
    networks.remove(own)?;
    Ok(has_filters)
}
