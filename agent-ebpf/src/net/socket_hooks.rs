//! The hooks on sockets that the network hooks never see, and on descriptors that come from outside.

use agent_common::{
    files::Access,
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    sockets::{self, AF_INET, AF_INET6, AF_NETLINK, AF_PACKET, AF_UNIX, SOCK_DGRAM},
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use crate::{
    events::{
        targets::{AbstractName, FileAccess, Number, Target},
        violations::{self, refuse_privilege, report_isolated},
    },
    fs::{path_trie, verdicts},
    kernel::{self, EPERM, File, S_IFSOCK, Sock, Task, argument},
    maps::{GIVEN_STREAMS, GivenStream},
    net::{gvisor::filters, requested::syscalls},
    process::escape_hooks::IO_URING,
    runtime::marks::{self, is_gvisor},
    sandbox::{self, Sandbox, isolation, proxy_listeners, quota::is_within_rate_budget},
};

const CREATED_OUTSIDE: Verdict = Verdict::refuse(Kind::SocketOther, Fixed::ForeignSocket.id());
const NOT_ALLOWED: Verdict = Verdict::refuse(Kind::UnixSocket, Fixed::UnixSocket.id());

#[inline(always)]
fn refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, target: &impl Target) -> i32 {
    if !verdict.allows()
        && violations::report_unless_exempt(sandbox, Settings::AUDIT_NETWORK, hook, verdict, target)
    {
        EPERM
    } else {
        0
    }
}

#[inline(always)]
fn described(family: u32, kind: u32, protocol: u32) -> Number {
    Number(u64::from(family as u16) << 48 | u64::from(kind as u16) << 32 | u64::from(protocol))
}

#[inline(always)]
fn describe(sock: Sock) -> Number {
    described(sock.family().into(), sock.kind().into(), sock.protocol().into())
}

#[lsm(hook = "socket_create")]
fn socket_create(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let (family, kind, protocol, is_kernels) =
        (context.arg(0), context.arg(1), context.arg(2), context.arg::<i32>(3));
    if is_kernels != 0 {
        return 0;
    }
    refuse(
        &sandbox,
        Hook::SocketCreate,
        sockets::verdict(family, kind, protocol),
        &described(family, kind, protocol),
    )
}

/// Refuses `IP_HDRINCL`. A crafted header could show one destination while the packet is routed to another.
#[lsm(hook = "socket_setsockopt")]
fn socket_setsockopt(context: LsmContext) -> i32 {
    const IP_HDRINCL: (u32, u32) = (0, 3);
    const IPV6_HDRINCL: (u32, u32) = (41, 36);
    const IPV6_HDRINCL_ON_RAW: (u32, u32) = (255, 36);
    if !matches!((context.arg(1), context.arg(2)), IP_HDRINCL | IPV6_HDRINCL | IPV6_HDRINCL_ON_RAW) {
        return 0;
    }
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let verdict = Verdict::refuse(Kind::SocketOther, Fixed::SocketKind.id());
    refuse(&sandbox, Hook::SocketOption, verdict, &describe(Sock::of(argument(context.as_ptr(), 0))))
}

/// Records the requested destination. The connect hooks decide.
#[lsm(hook = "socket_connect")]
fn socket_connect(context: LsmContext) -> i32 {
    if kernel::is_tcp_or_udp(context.arg(0))
        && let Some(sandbox) = Sandbox::current()
    {
        sandbox.record_self_test(Hook::SocketConnect);
        syscalls::record(
            Sock::of(argument(context.as_ptr(), 0)),
            || argument(context.as_ptr(), 1),
            Sock::has_other_connect_programs,
        );
    }
    0
}

/// Refuses a send on a socket that was created outside the sandbox, which the egress hook misses because it
/// goes by the socket's own cgroup. For TCP and UDP the address hooks cover that, and this hook records the
/// requested destination for them.
#[lsm(hook = "socket_sendmsg")]
fn socket_sendmsg(context: LsmContext) -> i32 {
    let is_tcp_or_udp = kernel::is_tcp_or_udp(context.arg(0));
    if is_tcp_or_udp {
        if !kernel::has_name(context.arg(1)) {
            syscalls::forget(|| kernel::is_datagram_socket(context.arg(0)) && Sandbox::current().is_some());
        } else if Sandbox::current().is_some() {
            let (sock, message) = (Sock::of(argument(context.as_ptr(), 0)), argument(context.as_ptr(), 1));
            syscalls::record(sock, || kernel::name_of_message(message), Sock::has_other_sendmsg_programs);
        }
        if !isolation::may_be_any() {
            return 0;
        }
    }
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let sock = Sock::of(argument(context.as_ptr(), 0));
    let family = u32::from(sock.family());
    if family == AF_UNIX && kernel::has_control_data(argument(context.as_ptr(), 1)) {
        record_given_streams(&sandbox);
    }
    if sandbox.is_isolated() && leads_outside(sock.0, sandbox.id) == 1 {
        report_isolated(&sandbox, Hook::SocketSend, Kind::UnixSocket, &describe(sock));
        return EPERM;
    }
    let has_other_hooks = match family {
        AF_UNIX | AF_NETLINK => true,
        AF_PACKET if is_gvisor(Task::current(), sandbox.id) => {
            return filters::block_until_attached(&sandbox, sock);
        }
        _ => is_tcp_or_udp,
    };
    // The kernel sends for whoever is current, as a network file system does.
    if has_other_hooks || sock.belongs_to_kernel() || sandbox.contains(sock.cgroup()) {
        return 0;
    }
    refuse(&sandbox, Hook::SocketSend, CREATED_OUTSIDE, &describe(sock))
}

global_function! {
    /// Returns 1 for a connection that no other hook can cut. A Unix socket that the sandbox was given may be
    /// its output.
    fn leads_outside(; sock: u64, sandbox: u64) -> u32 {
        let sock = Sock(sock);
        let is_own = sandbox::id_of(sock.cgroup()) == sandbox;
        match sock.family().into() {
            // An accepted socket has its client's cgroup, and its listener's name.
            AF_UNIX => {
                (is_own || (sock.has_name() && !marks::is_runtime(Task::current(), sandbox)))
                    && !marks::is_setting_up(Task::current(), sandbox)
                    && u32::from(sock.kind()) != SOCK_DGRAM
                    && sandbox::id_of(sock.peer().cgroup()) != sandbox
            }
            AF_INET | AF_INET6 => !is_own && !sock.belongs_to_kernel(),
            _ => false,
        }
        .into()
    }
}

#[lsm(hook = "unix_stream_connect")]
fn unix_stream_connect(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_peer(&sandbox, Hook::UnixConnect, Sock(argument(context.as_ptr(), 1)))
}

#[lsm(hook = "unix_may_send")]
fn unix_may_send(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_peer(&sandbox, Hook::UnixSend, Sock::of(argument(context.as_ptr(), 1)))
}

/// Checks a Unix socket's peer by the address that it was bound to, as the path that the caller gave could be
/// a symlink.
#[inline(always)]
fn check_peer(sandbox: &Sandbox, hook: Hook, peer: Sock) -> i32 {
    // A monitor's sockets are not the workload's own. A listener's peer is the process that listens.
    let may_be_monitors = || match hook {
        Hook::UnixConnect => marks::is_on_monitors_side(peer.peer(), sandbox.id),
        _ => sandbox.is_isolated() && is_bound_by_other_container(peer.0) == 1,
    };
    if sandbox.contains(peer.cgroup()) && !may_be_monitors() {
        return 0;
    }
    let path = peer.bound_path();
    if sandbox.is_isolated() && !marks::is_setting_up(Task::current(), sandbox.id) {
        if path.dentry.0 == 0 {
            let (name, length) = peer.abstract_name();
            report_isolated(sandbox, hook, Kind::UnixSocket, &AbstractName { name, length });
        } else {
            report_isolated(sandbox, hook, Kind::UnixSocket, &FileAccess(&path, Access::Connect));
        }
        return EPERM;
    }
    if path.dentry.0 != 0 {
        let verdict = path_trie::evaluate(sandbox, &path, Access::Connect);
        if verdict.allows() {
            return 0;
        }
        let verdict = if verdict.is_about_name_service() { verdict } else { NOT_ALLOWED };
        let audit_flag = if verdict.rule() == Fixed::UnseenLookup.id() { 0 } else { Settings::AUDIT_NETWORK };
        let target = &FileAccess(&path, Access::Connect);
        return if violations::report_unless_exempt(sandbox, audit_flag, hook, verdict, target) {
            EPERM
        } else {
            0
        };
    }
    let (name, length) = peer.abstract_name();
    if path_trie::allows_abstract_socket(sandbox.policy.key, name, length) == 1 {
        return 0;
    }
    refuse(sandbox, hook, NOT_ALLOWED, &AbstractName { name, length })
}

global_function! {
    /// Returns 1 if a socket was bound to a file in another cgroup or mount namespace than the current task's. A
    /// datagram socket does not record its process, so this stands in for a monitor's, which relays to systemd.
    fn is_bound_by_other_container(; sock: u64) -> u32 {
        let (task, sock) = (Task::current(), Sock(sock));
        let path = sock.bound_path();
        (path.dentry.0 != 0 && (sock.cgroup() != task.cgroup() || path.mount.namespace() != task.mount_namespace())).into()
    }
}

/// A descriptor from `SCM_RIGHTS` or `pidfd_getfd` is checked as if it were opened now.
#[lsm(hook = "file_receive")]
fn file_receive(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let file = File(argument(context.as_ptr(), 0));
    if was_given(sandbox.id, file.0) == 1 {
        return 0;
    }
    let mut path = file.path();
    if !path.mount.is_internal() {
        // It gets files from runsc, and from its gofer, whose open has been checked.
        if is_gvisor(Task::current(), sandbox.id) {
            return 0;
        }
        let (access, verdict) = verdicts::evaluate_file(&sandbox, file, file.wanted_mode(), &mut path);
        return verdicts::refuse(&sandbox, Hook::Receive, verdict, &FileAccess(&path, access));
    }
    if file.inode().kind() == S_IFSOCK
        && is_for_gvisor(sandbox.id, Sock::of_file(file).0) == 0
        && !sandbox.contains(Sock::of_file(file).cgroup())
    {
        return refuse(&sandbox, Hook::Receive, CREATED_OUTSIDE, &describe(Sock::of_file(file)));
    }
    if kernel::is_text(path.dentry.name(), b"[io_uring]\0") {
        return refuse_privilege(&sandbox, Hook::Receive, IO_URING, &Number(0));
    }
    0
}

global_function! {
    /// Returns 1 for the sockets that runsc hands to gVisor: its devices, and channels to itself.
    fn is_for_gvisor(; sandbox: u64, sock: u64) -> u32 {
        let family = u32::from(Sock(sock).family());
        let is_expected = matches!(family, AF_PACKET | AF_UNIX) && is_gvisor(Task::current(), sandbox);
        if is_expected && family == AF_PACKET {
            filters::request(Sock(sock));
            Sandbox::current().iter().for_each(proxy_listeners::prepare);
        }
        is_expected.into()
    }
}

global_function! {
    fn was_given(; sandbox: u64, file: u64) -> u32 {
        GIVEN_STREAMS.get_ptr(given(sandbox, File(file))).is_some().into()
    }
}

/// Records the current process's standard streams. It may pass them to another process inside, as tmux does,
/// wherever they lead.
#[inline(always)]
fn record_given_streams(sandbox: &Sandbox) {
    for descriptor in 0..3 {
        let stream = &given(sandbox.id, Task::current().file(descriptor));
        if GIVEN_STREAMS.get_ptr(stream).is_none() && is_within_rate_budget(sandbox.id) == 1 {
            // A failure only means that the stream cannot be passed on.
            let _ = GIVEN_STREAMS.insert(stream, 1, 0);
        }
    }
}

#[inline(always)]
fn given(sandbox: u64, file: File) -> GivenStream {
    let inode = file.inode();
    GivenStream { sandbox, file: file.0, inode: inode.0, inode_number: inode.number() }
}
