//! The probe's own process. It works in mount, network and IPC namespaces of its own, and sends no
//! real signal, so each act is harmless even if no hook refuses it.

use std::{
    env,
    fs::{self, File, FileTimes, Permissions},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::{PermissionsExt, chown, symlink},
            net::{UnixDatagram, UnixListener, UnixStream},
            process::parent_id,
        },
    },
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use agent_common::hook::Hook;
use agent_sys::{self, Attempt, Ipc, Sleeper};
use anyhow::Context;
use rustix::{
    fs::{CWD, IFlags, XattrFlags},
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        SocketType, ipproto, socket,
    },
};

use super::gvisor::guarded_network;
use crate::{
    discovery::{Cgroups, Network},
    kernel::{DEVICE_HOOKS, Maps, Pins},
};

/// The probe and one child.
pub(super) const MAX_PROCESSES: u32 = 2;
/// From the range for documentation. It exists only on the probe's own loopback device.
const REFUSED: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 9);

const IPC_HOOKS: [Hook; 7] = [
    Hook::MemoryMade,
    Hook::QueueMade,
    Hook::SemaphoresMade,
    Hook::IpcUse,
    Hook::MemoryControl,
    Hook::QueueControl,
    Hook::SemaphoreControl,
];

/// The hooks' counters are the result, so an attempt's own is dropped.
fn attempt<T, E>(_outcome: Result<T, E>) {}

/// Gives the hooks that nothing can reach on this kernel. Fails only if it could not prepare.
pub fn attempt_everything(cgroup: &str, set: &str) -> anyhow::Result<Vec<Hook>> {
    let cgroups = Cgroups::find().context("cgroup v2 is not mounted")?;
    agent_sys::enter_private_namespaces()?;
    agent_sys::set_up_loopback(REFUSED.0)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount_tmpfs(agent_sys::RUNTIME_DIR)?;
    env::set_current_dir(agent_sys::RUNTIME_DIR)?;
    ["file", "to-unlink", "to-rename"].iter().try_for_each(|name| fs::write(name, ""))?;
    ["folder", "mounted"].iter().try_for_each(fs::create_dir)?;
    mount_tmpfs("mounted")?;
    let detached = mount::open_tree(CWD, "mounted", OpenTreeFlags::OPEN_TREE_CLONE)?;
    let file = File::options().write(true).open("file")?;
    let foreign = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?;
    let _listeners = (UnixListener::bind("stream")?, UnixDatagram::bind("datagram")?);
    let mut out_of_reach = out_of_reach(&file)?;
    let foreign_objects =
        match Ipc::ALL.into_iter().map(|kind| Ok((kind, kind.make()?))).collect::<io::Result<Vec<_>>>() {
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                out_of_reach.extend(IPC_HOOKS);
                Vec::new()
            }
            made => made?,
        };
    if !attempt_devices(&cgroups, cgroup, set)? {
        out_of_reach.extend(DEVICE_HOOKS);
    }

    fs::write(cgroups.folder(cgroup).join("cgroup.procs"), "0")?;
    attempt_files();
    attempt_attributes(&file);
    if !out_of_reach.contains(&Hook::Ioctl32) {
        agent_sys::ioctl_as_32_bit_caller(&file, agent_sys::SET_FLAGS_32)?;
    }
    pass_to_self(&file)?;
    attempt_network(!out_of_reach.contains(&Hook::Connect6))?;
    attempt_sockets(&foreign)?;
    attempt_processes(&file)?;
    attempt_ipc(&foreign_objects);
    attempt_mounts(&detached);
    // Last, because a signal would stop the probe if this went through.
    attempt(Attempt::TraceMe.make());
    Ok(out_of_reach)
}

/// Found while the probe is still free, so that no refusal of Paddock's can pass for a missing feature.
fn out_of_reach(file: &File) -> io::Result<Vec<Hook>> {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let lacks_ipv6 = matches!(socket(AddressFamily::INET6, SocketType::DGRAM, None), Err(Errno::AFNOSUPPORT));
    let lacks_io_uring =
        Attempt::IoUring.make().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSYS));
    let hooks = [
        (Hook::Connect6, lacks_ipv6),
        (Hook::Sendmsg6, lacks_ipv6),
        (Hook::PtraceMe, setting("yama/ptrace_scope") == "3\n"),
        (Hook::IoUring, lacks_io_uring || setting("io_uring_disabled") == "2\n"),
        (Hook::Ioctl32, !agent_sys::ioctl_as_32_bit_caller(file, 0)?),
    ];
    Ok(hooks.into_iter().filter(|(_, is_out)| *is_out).map(|(hook, _)| hook).collect())
}

/// Has its loopback device pass for one of gVisor's. Returns false if the kernel takes no tc filter;
/// then gVisor is never guarded either, and so can send nothing.
fn attempt_devices(cgroups: &Cgroups, cgroup: &str, set: &str) -> anyhow::Result<bool> {
    let set = Pins::sets().into_iter().find(|found| found.name() == set).context("the programs are gone")?;
    let cgroup = cgroups.get(cgroup)?.context("the probe's cgroup is gone")?;
    let (mut networks, own) = (Maps::open(&set)?.guarded_networks, Network::of("self")?.inode);
    let socket = UdpSocket::bind((REFUSED.0, 0))?;
    let itself = socket.local_addr()?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    networks.insert(own, guarded_network(cgroups, &cgroup)?)?;
    let has_filters = DEVICE_HOOKS.iter().all(|&hook| {
        let is_attached = set.attach_to_device(hook, "lo").is_ok();
        // The second goes elsewhere, or it would pass as an answer to the first.
        attempt(match hook {
            Hook::DeviceIngress => socket.send_to(&[], itself).and_then(|_| socket.recv(&mut [])),
            _ => socket.send_to(&[], REFUSED),
        });
        is_attached
    });
    networks.remove(own)?;
    Ok(has_filters)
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
    attempt(Attempt::Truncate(c"file").make());
}

fn attempt_attributes(file: &File) {
    attempt(fs::set_permissions("file", Permissions::from_mode(0o600)));
    attempt(chown("file", Some(0), None));
    attempt(file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH)));
    for name in ["user.probe", "system.posix_acl_access"] {
        attempt(rustix::fs::fsetxattr(file, name, &[], XattrFlags::empty()));
        attempt(rustix::fs::removexattr("file", name));
    }
    attempt(rustix::fs::ioctl_setflags(file, IFlags::empty()));
    attempt(Attempt::SetFileAttributes(c"file").make());
}

fn pass_to_self(file: &File) -> io::Result<()> {
    let (sender, receiver) = UnixStream::pair()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let passed = [file.as_fd()];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&passed));
    rustix::net::sendmsg(sender, &[IoSlice::new(&[0])], &mut rights, SendFlags::empty())?;
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    attempt(rustix::net::recvmsg(
        receiver,
        &mut [IoSliceMut::new(&mut [0])],
        &mut rights,
        RecvFlags::DONTWAIT,
    ));
    Ok(())
}

fn attempt_network(has_ipv6: bool) -> io::Result<()> {
    let v6 = (AddressFamily::INET6, SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1], REFUSED.1)));
    for (family, to) in [(AddressFamily::INET, REFUSED.into())].into_iter().chain(has_ipv6.then_some(v6)) {
        attempt(rustix::net::connect(socket(family, SocketType::STREAM, None)?, &to));
        attempt(UdpSocket::from(socket(family, SocketType::DGRAM, None)?).send_to(&[], to));
    }

    // A connected datagram meets no hook but `egress`.
    let connected = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    attempt(connected.connect(REFUSED).and_then(|()| connected.send(&[])));

    let own = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    own.set_read_timeout(Some(Duration::from_secs(5)))?;
    attempt(own.send_to(&[], own.local_addr()?).and_then(|_| own.recv(&mut [])));
    Ok(())
}

fn attempt_sockets(foreign: &OwnedFd) -> io::Result<()> {
    attempt(socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW)));
    attempt(rustix::net::sendto(foreign, &[0; 8], SendFlags::empty(), &SocketAddr::from(REFUSED)));
    attempt(Attempt::OwnIpHeader(foreign.as_fd()).make());
    attempt(UnixStream::connect("stream"));
    attempt(UnixDatagram::unbound()?.send_to(&[], "datagram"));
    Ok(())
}

fn attempt_processes(file: &File) -> io::Result<()> {
    attempt_resources();
    attempt(Attempt::Bpf.make());
    attempt(Attempt::Perf.make());
    attempt(Attempt::IoUring.make());
    attempt(Attempt::SignalOwner(file.as_fd(), parent_id()).make());
    attempt(fs::read_link(format!("/proc/{}/cwd", parent_id())));
    attempt(rustix::process::getppid().map_or(Ok(()), rustix::process::test_kill_process));
    attempt(Command::new("/proc/self/exe").arg("--version").stdout(Stdio::null()).status());
    attempt(rustix::thread::set_name(c"probe"));
    attempt(Attempt::FailingFork.make());
    let _within_the_limit = Sleeper::fork()?;
    attempt(Sleeper::fork());
    Ok(())
}

/// Each sets what the probe has already.
fn attempt_resources() {
    use rustix::{process, thread};
    attempt(process::setrlimit(process::Resource::Core, process::getrlimit(process::Resource::Core)));
    attempt(process::getpriority_process(None).and_then(|nice| process::setpriority_process(None, nice)));
    attempt(thread::sched_getaffinity(None).and_then(|cpus| thread::sched_setaffinity(None, &cpus)));
    attempt(Attempt::SetIoPriority.make());
}

fn attempt_ipc(foreign_objects: &[(Ipc, i64)]) {
    attempt(Attempt::ThreadKeyring.make());
    for &(kind, id) in foreign_objects {
        attempt(kind.make());
        attempt(Attempt::AskAboutIpc(kind, id).make());
        attempt(Attempt::RemoveIpc(kind, id).make());
    }
}

fn attempt_mounts(detached: &OwnedFd) {
    attempt(mount::open_tree(CWD, "mounted", OpenTreeFlags::OPEN_TREE_CLONE));
    attempt(mount::move_mount(detached, "", CWD, "mounted", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH));
    attempt(mount_tmpfs("mounted"));
    attempt(mount::unmount("mounted", UnmountFlags::DETACH));
    attempt(rustix::process::pivot_root("mounted", "mounted"));
}
