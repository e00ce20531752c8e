//! The hooks on the network. `egress` is the authority; the others make a refusal instant.

use agent_common::{
    hook::Hook,
    network::{Address, Endpoint, Flow, TCP, UDP},
    rule::Verdict,
    sandbox::Settings,
    sockets::{SOCK_DGRAM, SOCK_RAW, SOCK_STREAM},
};
use aya_ebpf::{
    bindings::BPF_TCP_SYN_SENT,
    helpers::generated as helper,
    macros::{cgroup_skb, cgroup_sock_addr},
    programs::{SkBuffContext, SockAddrContext},
};

use crate::{
    flows::History,
    kernel::{self, Task},
    packets::{DISGUISED, NOWHERE, Skb, UNREAD, judge},
    report::Destination,
    sandbox::Sandbox,
    sockets::{Receiver, Socket},
};

const PASS: i32 = 1;
const REFUSE: i32 = 0;
const LOOPBACK_INTERFACE: u32 = 1;

impl Skb {
    #[inline(always)]
    fn socket(self) -> Option<Socket> {
        // SAFETY: this is the program's context, and the helper gets a socket that is not null.
        let sock = unsafe {
            let sock = (*self.0).__bindgen_anon_2.sk;
            if sock.is_null() { sock } else { helper::bpf_sk_fullsock(sock) }
        };
        Socket::new(self.0.cast(), sock)
    }

    #[inline(always)]
    fn is_on_loopback(self) -> bool {
        // SAFETY: this is the program's context.
        unsafe { (*self.0).ifindex == LOOPBACK_INTERFACE }
    }
}

#[cgroup_skb(egress)]
fn egress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    let Some(sandbox) = Sandbox::of_packet(skb.0) else { return PASS };
    // The sandbox was found through this socket.
    let Some(socket) = skb.socket() else { return REFUSE };
    let mut packet = UNREAD;
    let verdict = if skb.parse(&mut packet) {
        // Only the opening of a connection is judged, so inbound ones get their replies.
        if socket.is_tcp() && socket.state != BPF_TCP_SYN_SENT as u16 {
            return PASS;
        }
        judge(&sandbox, &packet.to)
    } else {
        DISGUISED
    };
    // Neighbour discovery, multicast reports, resets and ICMP errors come from the kernel's raw sockets.
    if verdict.allows() || (socket.kind == SOCK_RAW && socket.sock.belongs_to_kernel()) {
        return PASS;
    }
    if !packet.disguised && skb.is_on_loopback() && stays_inside(&sandbox, &socket, &packet.from, &packet.to)
    {
        return PASS;
    }
    match socket.history(&packet.to) {
        History::Heard if !packet.disguised => PASS,
        // The connect hook or an earlier segment has reported this connection.
        History::Refused if socket.is_tcp() => {
            if sandbox.policy.has(Settings::AUDIT_NETWORK) {
                PASS
            } else {
                REFUSE
            }
        }
        _ => {
            let sent_by_current = sandbox.contains(Task::current().cgroup());
            refuse(&sandbox, &socket, Hook::Egress, verdict, &Destination { to: &packet.to, sent_by_current })
        }
    }
}

/// Notes who sends datagrams to a sandbox, so that it may answer them.
#[cgroup_skb(ingress)]
fn ingress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    let Some(socket) =
        skb.socket().filter(|socket| socket.kind == SOCK_DGRAM && socket.protocol == UDP.into())
    else {
        return PASS;
    };
    let Some(sandbox) = Sandbox::of_packet(skb.0) else { return PASS };
    sandbox.proves(Hook::Ingress);
    let mut packet = UNREAD;
    if !skb.parse(&mut packet) || judge(&sandbox, &packet.from).allows() {
        return PASS;
    }
    // A sandbox can send itself a datagram from any source that it likes.
    let is_local = packet.from.address.is_loopback() || packet.from.address.same(&packet.to.address);
    if skb.is_on_loopback()
        && !(is_local && socket.receiver(&sandbox, &packet.to, &packet.from) == Receiver::Outside)
    {
        return PASS;
    }
    if socket.history(&packet.from) != History::Refused {
        socket.remember(&packet.from, Flow { heard_at: kernel::now() });
    }
    PASS
}

/// Whether a packet for this machine reaches only what the sandbox may call its own.
#[inline(always)]
fn stays_inside(sandbox: &Sandbox, socket: &Socket, from: &Endpoint, to: &Endpoint) -> bool {
    if !to.address.is_loopback() {
        return false;
    }
    if !socket.sock.is_on_host_network() {
        return true;
    }
    match to.protocol as u8 {
        _ if to.is_echo_request() => true,
        _ if socket.kind == SOCK_RAW => false,
        // A closed port answers as it would without Paddock, so waiting for one's own server works.
        // The connect hook cannot see a listener that is tied to the device, as systemd-resolved's
        // is on 127.0.0.53, so only the two usual addresses get that benefit.
        TCP => match socket.receiver(sandbox, from, to) {
            Receiver::Nobody => to.address.same(&Address::V4_LOOPBACK) || !to.address.is_v4(),
            receiver => receiver == Receiver::Inside,
        },
        // Posing as an outsider would earn the right to answer it.
        UDP => {
            socket.receiver(sandbox, from, to) != Receiver::Outside
                && socket.receiver(sandbox, to, from) != Receiver::Outside
        }
        _ => false,
    }
}

#[inline(always)]
fn refuse(sandbox: &Sandbox, socket: &Socket, hook: Hook, verdict: Verdict, target: &Destination<'_>) -> i32 {
    let refused = sandbox.reports(Settings::AUDIT_NETWORK, hook, verdict, target);
    // Only these come back: a segment as a retransmission, and what was let through as an answer.
    if !refused || (hook == Hook::Egress && socket.is_tcp()) {
        socket.remember(target.to, Flow::OUTBOUND);
    }
    if refused { REFUSE } else { PASS }
}

#[cgroup_sock_addr(connect4)]
fn connect4(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Connect4, v4_address(&context))
}

#[cgroup_sock_addr(connect6)]
fn connect6(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Connect6, v6_address(&context))
}

#[cgroup_sock_addr(sendmsg4)]
fn sendmsg4(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Sendmsg4, v4_address(&context))
}

#[cgroup_sock_addr(sendmsg6)]
fn sendmsg6(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Sendmsg6, v6_address(&context))
}

#[inline(always)]
fn v4_address(context: &SockAddrContext) -> Address {
    // SAFETY: this is the program's context.
    Address::v4(unsafe { (*context.sock_addr).user_ip4 })
}

#[inline(always)]
fn v6_address(context: &SockAddrContext) -> Address {
    // SAFETY: this is the program's context. Volatile, so that each word is one plain load.
    let word = |index: usize| unsafe { (&raw const (*context.sock_addr).user_ip6[index]).read_volatile() };
    Address { words: [word(0), word(1), word(2), word(3)] }
}

#[inline(always)]
fn check_address(context: &SockAddrContext, hook: Hook, address: Address) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return PASS };
    // SAFETY: this is the program's context.
    let (sock, port) = unsafe { ((*context.sock_addr).__bindgen_anon_1.sk, (*context.sock_addr).user_port) };
    let Some(socket) = Socket::new(context.sock_addr.cast(), sock) else { return REFUSE };
    let protocol = if socket.kind == SOCK_STREAM { TCP.into() } else { socket.protocol };
    let to = Endpoint { address: address.routed(), port: u16::from_be(port as u16), protocol };
    let verdict = judge(&sandbox, &to);
    if verdict.allows() || stays_inside(&sandbox, &socket, &NOWHERE, &to) {
        return PASS;
    }
    if socket.kind != SOCK_STREAM {
        // Connecting a datagram socket sends nothing, and resolvers do it to choose a source address.
        // An audited datagram goes on to `egress`, which counts it. That hook never sees a socket
        // that was made outside the sandbox.
        let egress_decides =
            matches!(hook, Hook::Connect4 | Hook::Connect6) || sandbox.policy.has(Settings::AUDIT_NETWORK);
        if (egress_decides && sandbox.contains(socket.sock.cgroup())) || socket.history(&to) == History::Heard
        {
            return PASS;
        }
    }
    refuse(&sandbox, &socket, hook, verdict, &Destination { to: &to, sent_by_current: true })
}
