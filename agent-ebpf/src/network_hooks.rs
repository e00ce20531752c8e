//! The hooks on the network. `egress` is the authority; the others make a refusal instant.

use agent_common::{
    dns,
    hook::Hook,
    limits,
    network::{Address, Endpoint, Flow, TCP, UDP},
    packet::Packet,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    sockets::{SOCK_RAW, SOCK_STREAM},
    succession::Role,
    violation::Kind,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_TCP_SYN_SENT},
    helpers::generated as helper,
    macros::{cgroup_skb, cgroup_sock_addr},
    programs::{SkBuffContext, SockAddrContext},
};

use crate::{
    activity::{self, REFUSAL},
    answers::{self, Delivery},
    connections::{self, ACCEPTED, AUDITED, CUT, DUE},
    flows::History,
    isolation,
    kernel::{self, Task},
    lookups::{self, Exchange, Query},
    packets::{DISGUISED, NOWHERE, Skb, TcpHeader, UNREAD, by_names, judge, judge_sender},
    proxy,
    report::{Destination, Target},
    sandbox::Sandbox,
    sockets::{Receiver, Socket},
    succession,
};

const PASS: i32 = 1;
const REFUSE: i32 = 0;
/// TCP takes this for congestion in its own host, and gives up within seconds.
const DROP_AS_CONGESTED: i32 = 2;
/// No verdict yet: the address may be reached, but the packet may be DNS.
const REACHABLE: i32 = -1;
const QUERY: i32 = -2;
const AUDITED_QUERY: i32 = -3;
const UNNOTED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::Internal.id());
const LOOPBACK_INTERFACE: u32 = 1;

impl Skb {
    #[inline(always)]
    fn socket(self) -> Option<Socket> {
        Socket::new(self.0.cast(), self.sock())
    }

    #[inline(always)]
    fn is_on_loopback(self) -> bool {
        // SAFETY: this is the program's context.
        unsafe { (*self.0).ifindex == LOOPBACK_INTERFACE }
    }
}

/// Each step reads the packet for itself, as the stack has no room for both at once.
#[cgroup_skb(egress)]
fn egress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    let Some(sandbox) = Sandbox::of_packet(skb.0) else { return PASS };
    match if sandbox.is_isolated() { cut_off(&sandbox, skb) } else { check_destination(&sandbox, skb) } {
        QUERY => check_query(&sandbox, skb),
        AUDITED_QUERY => overhear(&sandbox, skb),
        PASS => PASS,
        DROP_AS_CONGESTED => DROP_AS_CONGESTED,
        _ => REFUSE,
    }
}

#[inline(never)]
fn cut_off(sandbox: &Sandbox, skb: Skb) -> i32 {
    let Some(socket) = skb.socket().filter(|socket| !socket.sock.belongs_to_kernel()) else { return REFUSE };
    let mut packet = UNREAD;
    skb.parse(&mut packet);
    if !socket.is_tcp() || activity::is_first_lately(&raw mut packet.to, socket.cookie(), REFUSAL) == 1 {
        sandbox.report_isolated(Hook::Egress, Kind::NetworkOther, &destination(sandbox, &packet.to));
    }
    if socket.is_tcp() { DROP_AS_CONGESTED } else { REFUSE }
}

#[inline(never)]
fn check_destination(sandbox: &Sandbox, skb: Skb) -> i32 {
    // The sandbox was found through this socket.
    let Some(socket) = skb.socket() else { return REFUSE };
    let mut packet = UNREAD;
    let is_plain = skb.parse(&mut packet);
    // TCP is judged at its opening and at each change of policy. Inbound connections never are.
    let is_open = is_plain && socket.is_tcp() && socket.state != BPF_TCP_SYN_SENT as u16;
    let standing =
        if is_open { connections::review(&raw mut packet.from, skb.0, sandbox.policy.key) } else { DUE };
    if standing == CUT {
        return DROP_AS_CONGESTED;
    }
    if standing == ACCEPTED && !packet.to.address.is_loopback() {
        activity::answer(sandbox, &packet.to, || socket.cookie());
    }
    if standing == DUE {
        let outcome = judge_destination(sandbox, &socket, skb, &mut packet, is_open);
        if outcome == PASS && socket.is_udp() && packet.to.port == dns::PORT {
            return AUDITED_QUERY;
        }
        if outcome != REACHABLE {
            return outcome;
        }
    }
    if lookups::poses_as_resolver(sandbox, &packet.from) {
        let target = &destination(sandbox, &packet.to);
        return refuse_packet(sandbox, &socket, lookups::FORGED, &packet.to, target);
    }
    if lookups::is_name_server(&packet.to) && !is_own_name_server(sandbox, &socket, skb, &packet) {
        QUERY
    } else {
        PASS
    }
}

/// For a query to a server that the policy would refuse. Its answer opens nothing, but lets events name hosts.
#[inline(never)]
fn overhear(sandbox: &Sandbox, skb: Skb) -> i32 {
    if let Some(socket) = skb.socket() {
        let mut exchange =
            Exchange::new(sandbox.id, socket.cookie(), skb.0, Packet::transport(&skb), UDP.into());
        lookups::judge_query(&raw mut exchange, skb.0, sandbox.policy.key);
    }
    PASS
}

#[inline(never)]
fn check_query(sandbox: &Sandbox, skb: Skb) -> i32 {
    let Some(socket) = skb.socket() else { return REFUSE };
    let mut packet = UNREAD;
    skb.parse(&mut packet);
    let mut exchange =
        Exchange::new(sandbox.id, socket.cookie(), skb.0, Packet::transport(&skb), packet.to.protocol);
    let verdict = Verdict::from_bits(judge_queries(
        &raw mut exchange,
        sandbox.policy_pointer(),
        skb.0,
        socket.is_tcp().into(),
    ));
    match lookups::filtered(sandbox, verdict) {
        filtered if filtered.allows() => {
            activity::lookup(sandbox, verdict, &packet.to, &exchange, skb.0);
            PASS
        }
        lookups::UNFINISHED => enforced(sandbox),
        verdict => refuse_query(sandbox, &socket, verdict, &packet.to, &exchange),
    }
}

#[inline(never)]
fn refuse_query(
    sandbox: &Sandbox,
    socket: &Socket,
    verdict: Verdict,
    to: &Endpoint,
    exchange: &Exchange,
) -> i32 {
    let query = Query { skb: socket.context.cast(), exchange, server: destination(sandbox, to) };
    refuse_packet(sandbox, socket, verdict, to, &query)
}

#[inline(always)]
fn judge_destination(
    sandbox: &Sandbox,
    socket: &Socket,
    skb: Skb,
    packet: &mut Packet,
    is_open: bool,
) -> i32 {
    let is_plain = !packet.disguised;
    // Neighbour discovery, multicast reports, resets and ICMP errors come from the kernel's raw sockets.
    if socket.kind == SOCK_RAW && socket.sock.belongs_to_kernel() {
        return PASS;
    }
    let mut verdict = if is_plain { judge(sandbox, &packet.to) } else { DISGUISED };
    if is_open {
        // An earlier build may have opened it, and left no note.
        verdict = by_names(sandbox, &packet.to, verdict, || 0);
    }
    if is_plain && !verdict.allows() && sandbox.policy.has(Settings::HOSTS) {
        let (to, policy) = (&raw mut packet.to, sandbox.policy_pointer());
        verdict = Verdict::from_bits(connections::judge_by_own_name(to, policy, skb.0, verdict.bits()));
    }
    if verdict == proxy::OPEN && !is_open {
        proxy::announce(&raw mut packet.from, skb.tcp_header(Packet::transport(&skb)).sequence, sandbox.id);
    }
    let passes = verdict.allows() || (is_plain && is_own_or_answer(sandbox, socket, skb, packet));
    let lasts = socket.is_tcp() || (verdict.allows() && socket.is_udp() && packet.to.port != dns::PORT);
    if !passes || (lasts && !connections::admit(sandbox, skb, &packet.to)) {
        let verdict = if passes { UNNOTED } else { verdict };
        return refuse_opening(sandbox, socket, skb, verdict, &packet.to, is_open);
    }
    if verdict.allows() && !is_open {
        activity::packet(sandbox, verdict, &packet.to, || socket.cookie());
    } else if !verdict.allows() && !packet.to.address.is_loopback() {
        activity::answer(sandbox, &packet.to, || socket.cookie());
    }
    REACHABLE
}

verified_once! {
    /// What is judged must be what the server reads: no batch, no urgent byte, nothing that can still change.
    fn judge_queries(exchange: &mut Exchange, policy: &mut Settings; context: *mut __sk_buff, is_tcp: u32) -> u32 {
        let (skb, packet): (Skb, _) = (Skb(context), kernel::address_of(context));
        if is_tcp == 0 {
            let is_fixed = !skb.is_batch() && !kernel::has_pages(packet);
            return if is_fixed { lookups::judge_query(exchange, context, policy.key) } else { lookups::UNREADABLE.bits() };
        }
        let header = skb.tcp_header(Packet::transport(&skb));
        let sock = skb.sock();
        // SAFETY: the helper gets a socket that is not null, and the verifier tracks its result.
        let tcp = if sock.is_null() { None } else { unsafe { helper::bpf_tcp_sock(sock).as_ref() } };
        let was_sent = tcp.is_some_and(|tcp| header.sequence.wrapping_sub(tcp.snd_nxt).cast_signed() < 0);
        if exchange.is_empty() || (was_sent && !header.opens()) {
            lookups::PASSES.bits()
        } else if header.flags & TcpHeader::URGENT != 0 || kernel::shares_pages(packet) {
            exchange.start += lookups::LENGTH_BYTES;
            lookups::UNREADABLE.bits()
        } else {
            let sandbox = &Sandbox { id: exchange.sandbox, policy };
            lookups::judge_segment(exchange, context, sandbox).bits()
        }
    }
}

/// Such a query does not leave. With no resolver set, the C library sends its queries there.
#[inline(always)]
fn is_own_name_server(sandbox: &Sandbox, socket: &Socket, skb: Skb, packet: &Packet) -> bool {
    skb.is_on_loopback()
        && packet.to.address.is_loopback()
        && packet.to.port == dns::PORT
        && !lookups::is_resolver(sandbox, &packet.to)
        && socket.receiver(sandbox, &packet.from, &packet.to) != Receiver::Outside
}

#[inline(always)]
fn is_own_or_answer(sandbox: &Sandbox, socket: &Socket, skb: Skb, packet: &Packet) -> bool {
    (skb.is_on_loopback() && stays_inside(sandbox, socket, &packet.from, &packet.to))
        || socket.history(&packet.to) == History::Heard
}

#[inline(always)]
fn destination<'a>(sandbox: &Sandbox, to: &'a Endpoint) -> Destination<'a> {
    Destination { to, sent_by_current: sandbox.contains(Task::current().cgroup()) }
}

#[inline(always)]
fn enforced(sandbox: &Sandbox) -> i32 {
    if sandbox.policy.has(Settings::AUDIT_NETWORK) || succession::role() == Role::Heir {
        PASS
    } else {
        REFUSE
    }
}

/// A connection that was open already is reported once, however many segments follow.
#[inline(always)]
fn refuse_opening(
    sandbox: &Sandbox,
    socket: &Socket,
    skb: Skb,
    verdict: Verdict,
    to: &Endpoint,
    is_open: bool,
) -> i32 {
    let standing = if sandbox.policy.has(Settings::AUDIT_NETWORK) { AUDITED } else { CUT };
    let is_news = !socket.is_tcp() || connections::refuse(sandbox, skb, to, standing);
    // The connect hook or an earlier SYN may have reported it.
    let was_reported =
        if is_open { !is_news } else { socket.is_tcp() && socket.history(to) == History::Refused };
    if was_reported {
        return enforced(sandbox);
    }
    refuse(sandbox, socket, Hook::Egress, verdict, to, &destination(sandbox, to))
}

#[inline(always)]
fn refuse_packet(
    sandbox: &Sandbox,
    socket: &Socket,
    verdict: Verdict,
    to: &Endpoint,
    target: &impl Target,
) -> i32 {
    // The connect hook or an earlier segment has reported this connection.
    if socket.is_tcp() && socket.history(to) == History::Refused {
        return enforced(sandbox);
    }
    refuse(sandbox, socket, Hook::Egress, verdict, to, target)
}

/// Learns from a resolver's answers, and notes who sends datagrams to a sandbox, so that it may answer them.
#[cgroup_skb(ingress)]
fn ingress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    if isolation::may_be_any() && Sandbox::of_packet(skb.0).is_some_and(|sandbox| sandbox.is_isolated()) {
        return REFUSE;
    }
    let Some(socket) = skb.socket() else { return PASS };
    let is_udp = socket.is_udp();
    if !(is_udp || (socket.is_tcp() && socket.peer_port == dns::PORT)) {
        return PASS;
    }
    let Some(sandbox) = Sandbox::of_packet(skb.0) else { return PASS };
    sandbox.proves(Hook::Ingress);
    let mut packet = UNREAD;
    if !skb.parse(&mut packet) {
        return PASS;
    }
    // A sandbox can send itself a datagram from any source that it likes.
    let is_local = packet.from.address.is_loopback() || packet.from.address.same(&packet.to.address);
    let is_trusted = (is_local || !skb.is_on_loopback()) && lookups::is_resolver(&sandbox, &packet.from);
    if is_trusted || (is_udp && packet.from.port == dns::PORT && sandbox.policy.has(Settings::AUDIT_NETWORK))
    {
        let transport = Packet::transport(&skb);
        let exchange = Exchange::new(sandbox.id, socket.cookie(), skb.0, transport, packet.from.protocol);
        let delivery = &mut Delivery::new(&sandbox, exchange, skb.is_on_loopback());
        delivery.opens &= u32::from(is_trusted);
        if is_udp {
            answers::learn_answer(delivery, skb.0);
        } else {
            answers::learn_segment(delivery, skb.0, &skb.tcp_header(transport));
        }
    }
    let answers = |from: &mut Endpoint| from.port != dns::PORT && connections::hear(from, skb.0) == 1;
    if !is_udp || answers(&mut packet.from) || judge_sender(&sandbox, &packet.from).allows() {
        return PASS;
    }
    if skb.is_on_loopback()
        && !(is_local && socket.receiver(&sandbox, &packet.to, &packet.from) == Receiver::Outside)
    {
        return PASS;
    }
    if socket.history(&packet.from) != History::Refused {
        socket.remember(&packet.from, Flow { heard_at: kernel::now() }, sandbox.id);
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
fn refuse(
    sandbox: &Sandbox,
    socket: &Socket,
    hook: Hook,
    verdict: Verdict,
    to: &Endpoint,
    target: &impl Target,
) -> i32 {
    let refused = sandbox.reports(Settings::AUDIT_NETWORK, hook, verdict, target);
    // Only these come back: a segment as a retransmission, and what was let through as an answer.
    if (!refused || (hook == Hook::Egress && socket.is_tcp())) && succession::role() != Role::Heir {
        socket.remember(to, Flow::OUTBOUND, sandbox.id);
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
    if sandbox.is_isolated() {
        sandbox.report_isolated(hook, Kind::NetworkOther, &Destination { to: &to, sent_by_current: true });
        return REFUSE;
    }
    let verdict = judge(&sandbox, &to);
    let connects = matches!(hook, Hook::Connect4 | Hook::Connect6);
    if connects && socket.is_tcp() && lookups::holds_back(&sandbox) && lookups::is_name_server(&to) {
        give_up_when_stuck(context);
    }
    if verdict.allows() || stays_inside(&sandbox, &socket, &NOWHERE, &to) {
        return PASS;
    }
    if socket.kind != SOCK_STREAM {
        // Connecting a datagram socket sends nothing, and resolvers do it to choose a source address.
        // An audited datagram goes on to `egress`, which counts it. That hook never sees a socket
        // that was made outside the sandbox.
        let egress_decides =
            connects || sandbox.policy.has(Settings::AUDIT_NETWORK) || connections::was_opened_to(sock, &to);
        if (egress_decides && sandbox.contains(socket.sock.cgroup())) || socket.history(&to) == History::Heard
        {
            return PASS;
        }
    }
    refuse(&sandbox, &socket, hook, verdict, &to, &Destination { to: &to, sent_by_current: true })
}

/// A refused segment brings its sender no error, and TCP would go on trying for minutes.
#[inline(always)]
fn give_up_when_stuck(context: &SockAddrContext) {
    const TCP_USER_TIMEOUT: i32 = 18;
    let mut limit = limits::STUCK_QUERY_MILLISECONDS;
    // SAFETY: this is the program's context, and the size is that of the value.
    unsafe {
        helper::bpf_setsockopt(
            context.sock_addr.cast(),
            TCP.into(),
            TCP_USER_TIMEOUT,
            (&raw mut limit).cast(),
            4,
        )
    };
}
