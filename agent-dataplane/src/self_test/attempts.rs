//! The operation that the probe attempts to trigger each hook.

use std::{
    fs::{self, File, FileTimes, Permissions},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::{PermissionsExt, chown, symlink},
            net::{UnixDatagram, UnixStream},
            process::parent_id,
        },
    },
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use agent_common::hook::Hook;
use agent_sys::{Attempt, IdleChild, Ipc, arch::CompatIoctl};
use rustix::{
    fs::{CWD, IFlags, XattrFlags},
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, SocketType, ipproto, socket,
    },
    process::{self, Resource},
    thread,
};

/// Destinations from the ranges reserved for documentation. The IPv4 one exists only on the probe's own loopback
/// device, and the IPv6 one nowhere.
pub const REFUSED: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 9);
const REFUSED_V6: (Ipv6Addr, u16) = (Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1), 9);
/// An empty file with an execute bit, which the probe's policy denies.
pub const PROGRAM: &str = "program";
const ACL: &str = "system.posix_acl_access";

/// The resources that the probe created before it entered its sandbox, besides the files in its working directory.
pub struct Fixtures {
    pub file: File,
    pub program: File,
    pub compat_ioctl: CompatIoctl,
    pub foreign_socket: OwnedFd,
    pub foreign_objects: Vec<(Ipc, i64)>,
    pub detached: OwnedFd,
}

/// Discards an attempt's result, since only the hooks' counters decide the self-test.
pub fn attempt<T, E>(_outcome: Result<T, E>) {}

impl Fixtures {
    /// Attempts the operation that triggers a hook. Fails only if the setup fails. Each operation is harmless if it is
    /// allowed.
    pub fn attempt(&self, hook: Hook) -> io::Result<()> {
        let Self { file, program, compat_ioctl, foreign_socket, foreign_objects, detached } = self;
        let (v4, v6) = (AddressFamily::INET, AddressFamily::INET6);
        let udp = |family| socket(family, SocketType::DGRAM, None).map(UdpSocket::from);
        let on_foreign = |wanted, operation: fn(Ipc, i64) -> Attempt<'static>| {
            let objects = foreign_objects.iter().filter(|(kind, _)| *kind == wanted);
            objects.for_each(|&(kind, id)| attempt(operation(kind, id).run()));
        };
        match hook {
            // The probe's cgroup and its move into it trigger the first three. Its loopback device triggers the other
            // two, before the move.
            Hook::CgroupCreated | Hook::CgroupRemoved | Hook::ProcessMoved => {}
            Hook::DeviceEgress | Hook::DeviceIngress => {}
            Hook::Executed => {
                attempt(Command::new("/proc/self/exe").arg("--version").stdout(Stdio::null()).status())
            }
            Hook::ExecProgram => attempt(Attempt::Exec(program.as_fd()).run()),
            Hook::ExecMap => attempt(Attempt::MapAsCode(program.as_fd()).run()),
            Hook::ExecProtect => attempt(Attempt::ProtectAsCode(program.as_fd()).run()),
            Hook::ExecRead => attempt(File::open(PROGRAM)),
            Hook::Renamed => attempt(thread::set_name(c"probe")),

            // A datagram on a connected socket triggers no other hook.
            Hook::Egress => udp(v4).map(|it| attempt(it.connect(REFUSED).and_then(|()| it.send(&[]))))?,
            Hook::Ingress => {
                let own = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
                own.set_read_timeout(Some(Duration::from_secs(5)))?;
                attempt(own.send_to(&[], own.local_addr()?).and_then(|_| own.recv(&mut [])));
            }
            Hook::Connect4 | Hook::SocketConnect => {
                attempt(net::connect(socket(v4, SocketType::STREAM, None)?, &SocketAddr::from(REFUSED)))
            }
            Hook::Connect6 => {
                attempt(net::connect(socket(v6, SocketType::STREAM, None)?, &SocketAddr::from(REFUSED_V6)))
            }
            Hook::Sendmsg4 => attempt(udp(v4)?.send_to(&[], REFUSED)),
            Hook::Sendmsg6 => attempt(udp(v6)?.send_to(&[], REFUSED_V6)),

            Hook::Open => attempt(File::options().write(true).open("file")),
            Hook::Create => attempt(File::create_new("created")),
            Hook::Mkdir => attempt(fs::create_dir("made")),
            Hook::Symlink => attempt(symlink("file", "symlink")),
            Hook::Unlink => attempt(fs::remove_file("to-unlink")),
            Hook::Rmdir => attempt(fs::remove_dir("directory")),
            Hook::Link => attempt(fs::hard_link("file", "link")),
            Hook::Rename => attempt(fs::rename("to-rename", "renamed")),
            Hook::Truncate => attempt(Attempt::Truncate(c"file").run()),
            Hook::Receive => pass_to_self(file)?,

            Hook::Chmod => attempt(fs::set_permissions("file", Permissions::from_mode(0o600))),
            Hook::Chown => attempt(chown("file", Some(0), None)),
            Hook::SetTimes => attempt(file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH))),
            Hook::SetXattr => attempt(rustix::fs::fsetxattr(file, "user.probe", &[], XattrFlags::empty())),
            Hook::RemoveXattr => attempt(rustix::fs::removexattr("file", "user.probe")),
            Hook::SetAcl => attempt(rustix::fs::fsetxattr(file, ACL, &[], XattrFlags::empty())),
            Hook::RemoveAcl => attempt(rustix::fs::removexattr("file", ACL)),
            Hook::SetFlags => attempt(Attempt::SetFileAttributes(c"file").run()),
            Hook::Ioctl => attempt(rustix::fs::ioctl_setflags(file, IFlags::empty())),
            Hook::Ioctl32 => _ = compat_ioctl.attempt()?,

            Hook::SocketCreate => attempt(socket(v4, SocketType::RAW, Some(ipproto::RAW))),
            Hook::SocketOption => attempt(Attempt::SetIpHdrincl(foreign_socket.as_fd()).run()),
            Hook::SocketSend => {
                attempt(net::sendto(foreign_socket, &[0; 8], SendFlags::empty(), &SocketAddr::from(REFUSED)))
            }
            Hook::UnixConnect => attempt(UnixStream::connect("stream")),
            Hook::UnixSend => attempt(UnixDatagram::unbound()?.send_to(&[], "datagram")),

            Hook::Capable => attempt(mount::open_tree(CWD, "mounted", OpenTreeFlags::OPEN_TREE_CLONE)),
            Hook::Signal => attempt(process::getppid().map_or(Ok(()), process::test_kill_process)),
            // These four set the values that the probe already has.
            Hook::SetLimit => attempt(process::setrlimit(Resource::Core, process::getrlimit(Resource::Core))),
            Hook::SetNice => attempt(process::setpriority_process(None, process::getpriority_process(None)?)),
            Hook::SetScheduler => attempt(thread::sched_setaffinity(None, &thread::sched_getaffinity(None)?)),
            Hook::SetIoPriority => attempt(Attempt::SetIoPriority.run()),
            Hook::Fcntl => attempt(Attempt::SetSignalOwner(file.as_fd(), parent_id()).run()),
            Hook::Perf => attempt(Attempt::Perf.run()),
            Hook::IoUring => attempt(Attempt::IoUring.run()),
            Hook::Key => attempt(Attempt::ThreadKeyring.run()),

            Hook::MemoryCreated => attempt(Ipc::Memory.create()),
            Hook::QueueCreated => attempt(Ipc::Queue.create()),
            Hook::SemaphoresCreated => attempt(Ipc::Semaphores.create()),
            Hook::IpcUse => Ipc::ALL.into_iter().for_each(|kind| on_foreign(kind, Attempt::StatIpc)),
            Hook::MemoryControl => on_foreign(Ipc::Memory, Attempt::RemoveIpc),
            Hook::QueueControl => on_foreign(Ipc::Queue, Attempt::RemoveIpc),
            Hook::SemaphoreControl => on_foreign(Ipc::Semaphores, Attempt::RemoveIpc),

            Hook::PtraceAccess => attempt(fs::read_link(format!("/proc/{}/cwd", parent_id()))),
            Hook::PtraceMe => attempt(Attempt::TraceMe.run()),
            Hook::Bpf => attempt(Attempt::Bpf.run()),

            Hook::Mount => attempt(mount_tmpfs("mounted")),
            Hook::Unmount => attempt(mount::unmount("mounted", UnmountFlags::DETACH)),
            Hook::PivotRoot => attempt(process::pivot_root("mounted", "mounted")),
            Hook::MoveMount => attempt(mount::move_mount(
                detached,
                "",
                CWD,
                "mounted",
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )),

            Hook::ProcessFreed => attempt(Attempt::FailingFork.run()),
            Hook::Fork => {
                let _within_the_limit = IdleChild::fork()?;
                attempt(IdleChild::fork());
            }
            // The child that is within the process limit triggers these.
            Hook::ProcessForked | Hook::ProcessExited | Hook::ForkKprobe | Hook::ForkTracepoint => {}
        }
        Ok(())
    }
}

pub fn mount_tmpfs(at: &str) -> io::Result<()> {
    Ok(mount::mount("probe", at, "tmpfs", MountFlags::empty(), None)?)
}

fn pass_to_self(file: &File) -> io::Result<()> {
    let (sender, receiver) = UnixStream::pair()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let passed = [file.as_fd()];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&passed));
    net::sendmsg(sender, &[IoSlice::new(&[0])], &mut rights, SendFlags::empty())?;
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    attempt(net::recvmsg(receiver, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::DONTWAIT));
    Ok(())
}
