//! The cgroup egress hook, which has the final verdict on every IP packet that a sandbox's socket sends.

use agent_common::{
    dns,
    hook::Hook,
    network::{Endpoint, UDP},
    packet::Packet,
    rule::Verdict,
    sandbox::Settings,
    sockets::SOCK_RAW,
    violation::Kind,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_TCP_SYN_SENT},
    helpers::generated as helper,
    macros::cgroup_skb,
    programs::SkBuffContext,
};

use super::{
    common::{DROP_AS_CONGESTED, NO_SOCKET_STORAGE, PASS, REFUSE, destination, refuse},
    loopback, sni_check,
};
use crate::{
    dns::{
        backends,
        message::{self, Exchange},
        queries, resolvers,
    },
    events::{targets::Target, violations::report_isolated},
    handover,
    kernel::{self, Tuple},
    net::{
        activity::{self, REFUSAL},
        connections::{self, ACCEPTED, AUDITED, BLOCKED, NEEDS_VERDICT},
        flows::History,
        programs, proxy,
        requested::packets as requested,
        sni,
        sockets::Socket,
        targets::Query,
        verdicts::{DISGUISED, evaluate, with_host_rules},
    },
    packet::skb::{Skb, TcpHeader, UNPARSED},
    sandbox::{Sandbox, nesting::is_in_nested_network},
};

/// No verdict yet: the address may be reached, but the packet may be DNS.
const REACHABLE: i32 = -1;
const QUERY: i32 = -2;
const AUDITED_QUERY: i32 = -3;

/// Checks an outgoing packet. Each step parses the packet for itself, as the stack has no space for two steps
/// at once.
#[cgroup_skb(egress)]
fn egress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    let Some(sandbox) = Sandbox::of_packet(skb.0) else { return PASS };
    let sandbox = programs::for_packet(sandbox, skb);
    loopback::tag(&sandbox, skb);
    match if sandbox.is_isolated() {
        refuse_isolated(&sandbox, skb)
    } else {
        check_destination(&sandbox, skb)
    } {
        QUERY => check_query(&sandbox, skb),
        AUDITED_QUERY => track_audited_query(&sandbox, skb),
        PASS if sandbox.policy.has(Settings::HOSTS) && sni_check::may_need_check(skb) => {
            sni_check::check(&sandbox, skb)
        }
        PASS => PASS,
        DROP_AS_CONGESTED => DROP_AS_CONGESTED,
        _ => REFUSE,
    }
}

#[inline(never)]
fn refuse_isolated(sandbox: &Sandbox, skb: Skb) -> i32 {
    let Some(socket) = Socket::of_packet(skb).filter(|socket| !socket.sock.belongs_to_kernel()) else {
        return REFUSE;
    };
    let mut packet = UNPARSED;
    requested::parse(sandbox, skb, &mut packet);
    if !socket.is_tcp() || activity::is_first_in_interval(&raw mut packet.to, socket.cookie(), REFUSAL) == 1 {
        report_isolated(sandbox, Hook::Egress, Kind::NetworkOther, &destination(sandbox, &packet.to));
    }
    if socket.is_tcp() { DROP_AS_CONGESTED } else { REFUSE }
}

#[inline(never)]
fn check_destination(sandbox: &Sandbox, skb: Skb) -> i32 {
    // The sandbox was found through this socket.
    let Some(socket) = Socket::of_packet(skb) else { return REFUSE };
    let mut packet = UNPARSED;
    let is_plain = skb.parse(&mut packet);
    // TCP is checked at its opening and at each change of policy. Inbound connections never are.
    let is_open = is_plain && socket.is_tcp() && socket.state != BPF_TCP_SYN_SENT as u16;
    let state = if is_open {
        connections::tcp_state(&raw mut packet.from, &raw mut packet.to, skb.0, sandbox.policy.key)
    } else {
        NEEDS_VERDICT
    };
    if state == BLOCKED {
        return DROP_AS_CONGESTED;
    }
    if state == ACCEPTED && !packet.to.address.is_loopback() {
        activity::answer(sandbox, &packet.to, || socket.cookie());
    }
    let is_cached = |to: &mut Endpoint| {
        socket.is_udp() && connections::is_verdict_cached(to, skb.0, sandbox.policy.key) == 1
    };
    // A packet to the very peer that was allowed needs no search for its requested destination.
    let is_verdict_cached = is_plain
        && state == NEEDS_VERDICT
        && (is_cached(&mut packet.to)
            || (requested::restore(sandbox, skb, &mut packet.to) && is_cached(&mut packet.to)))
        && !activity::is_due(sandbox, &mut packet.to, || socket.cookie());
    if state == NEEDS_VERDICT && !is_verdict_cached {
        let outcome = evaluate_destination(sandbox, &socket, skb, &mut packet, is_open);
        if outcome == PASS && socket.is_udp() && packet.to.port == dns::PORT {
            return AUDITED_QUERY;
        }
        if outcome != REACHABLE {
            return outcome;
        }
    }
    if (packet.from.port == dns::PORT || backends::may_use_port(packet.from.port))
        && is_forged_answer(sandbox, skb, &packet.from)
    {
        let target = &destination(sandbox, &packet.to);
        return refuse_packet(sandbox, &socket, queries::FORGED, &packet.to, target);
    }
    if resolvers::is_name_server(&packet.to) && !is_own_name_server(sandbox, &socket, skb, &packet) {
        QUERY
    } else {
        PASS
    }
}

/// Whether a packet poses as a resolver's answer. A sidecar's answer to a redirected query only gets the
/// resolver's address from NAT. It passes, and its tag keeps it out of the DNS cache.
#[inline(never)]
fn is_forged_answer(sandbox: &Sandbox, skb: Skb, from: &Endpoint) -> bool {
    let mut from = *from;
    if skb.is_on_loopback()
        && let Some(tuple) = Tuple::of_packet(kernel::address_of(skb.0), from.protocol)
        && !is_in_nested_network(kernel::sender_of_packet(kernel::address_of(skb.0)), sandbox.id)
    {
        tuple.restore_source(&mut from);
    }
    backends::restore_service(&mut from, sandbox.id);
    resolvers::spoofs_resolver(sandbox, &from)
}

/// Adds to the query table a query to a server that only audit mode lets the sandbox reach. Its answer allows
/// nothing, but lets events name hosts.
#[inline(never)]
fn track_audited_query(sandbox: &Sandbox, skb: Skb) -> i32 {
    if let Some(socket) = Socket::of_packet(skb) {
        let mut exchange =
            Exchange::new(sandbox.id, socket.cookie(), skb.0, Packet::transport(&skb), UDP.into());
        queries::evaluate_query(&raw mut exchange, skb.0, sandbox.policy.key);
    }
    PASS
}

#[inline(never)]
fn check_query(sandbox: &Sandbox, skb: Skb) -> i32 {
    let Some(socket) = Socket::of_packet(skb) else { return REFUSE };
    let mut packet = UNPARSED;
    requested::parse(sandbox, skb, &mut packet);
    let mut exchange =
        Exchange::new(sandbox.id, socket.cookie(), skb.0, Packet::transport(&skb), packet.to.protocol);
    let verdict = Verdict::from_bits(evaluate_queries(
        &raw mut exchange,
        sandbox.policy_pointer(),
        skb.0,
        socket.is_tcp().into(),
    ));
    match queries::filtered(sandbox, verdict) {
        filtered if filtered.allows() => {
            activity::lookup(sandbox, verdict, &packet.to, &exchange, skb.0);
            PASS
        }
        queries::UNFINISHED => enforced(sandbox),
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
fn evaluate_destination(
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
    let mut verdict = if is_plain { evaluate(sandbox, &packet.to) } else { DISGUISED };
    if is_open {
        // An open connection outlasts its DNS cache entry, so expired entries count too. Socket storage holds
        // only the name whose rule allowed the connection. It has none if the connection is older than the
        // programs or was only audited, and a new policy may allow the peer by another of its names.
        verdict = with_host_rules(sandbox, &packet.to, verdict, || 0);
    }
    if is_plain && !verdict.allows() && sandbox.policy.has(Settings::HOSTS) {
        let (to, policy) = (&raw mut packet.to, sandbox.policy_pointer());
        verdict = Verdict::from_bits(connections::evaluate_by_own_name(to, policy, skb.0, verdict.bits()));
    }
    if is_open && verdict == sni::PASSED {
        let (to, policy) = (&raw mut packet.to, sandbox.policy.key);
        verdict = Verdict::from_bits(sni_check::recheck_server_name(to, skb.0, policy));
    }
    if verdict == proxy::OPEN && !is_open {
        let sequence = skb.tcp_header(Packet::transport(&skb)).sequence;
        if !proxy::admit(sandbox, skb, &mut packet.from, &mut packet.to, sequence) {
            return REFUSE;
        }
    }
    let passes = verdict.allows() || (is_plain && is_own_or_answer(sandbox, socket, skb, packet));
    let is_cacheable =
        socket.is_tcp() || (verdict.allows() && socket.is_udp() && packet.to.port != dns::PORT);
    if !passes || (is_cacheable && !connections::store_allowed(sandbox, skb, &packet.to)) {
        let verdict = if passes { NO_SOCKET_STORAGE } else { verdict };
        return refuse_opening(sandbox, socket, skb, verdict, &packet.to, is_open);
    }
    if verdict.allows() && !is_open {
        activity::packet(sandbox, verdict, &packet.to, || socket.cookie());
    } else if !verdict.allows() && !packet.to.address.is_loopback() {
        activity::answer(sandbox, &packet.to, || socket.cookie());
    }
    REACHABLE
}

global_function! {
    /// Evaluates the DNS queries in a packet. What is checked must be what the server reads, so GSO, urgent
    /// data and pages that the sender can still change are refused.
    fn evaluate_queries(exchange: &mut Exchange, policy: &mut Settings; context: *mut __sk_buff, is_tcp: u32) -> u32 {
        let (skb, packet): (Skb, _) = (Skb(context), kernel::address_of(context));
        if is_tcp == 0 {
            let is_immutable = !skb.is_gso() && !kernel::has_pages(packet);
            return if is_immutable { queries::evaluate_query(exchange, context, policy.key) } else { queries::UNREADABLE.bits() };
        }
        let header = skb.tcp_header(Packet::transport(&skb));
        let sock = skb.sock();
        // SAFETY: the helper gets a socket that is not null, and the verifier tracks its result.
        let tcp = if sock.is_null() { None } else { unsafe { helper::bpf_tcp_sock(sock).as_ref() } };
        let was_sent = tcp.is_some_and(|tcp| header.sequence.wrapping_sub(tcp.snd_nxt).cast_signed() < 0);
        if exchange.is_empty() || (was_sent && !header.opens()) {
            queries::PASSES.bits()
        } else if header.flags & TcpHeader::URGENT != 0 || kernel::shares_pages(packet) {
            exchange.start += message::LENGTH_BYTES;
            queries::UNREADABLE.bits()
        } else {
            let sandbox = &Sandbox { id: exchange.sandbox, policy };
            queries::evaluate_segment(exchange, context, sandbox).bits()
        }
    }
}

/// Whether a query stays inside the sandbox, on loopback. With no resolver set, the C library sends its
/// queries there.
#[inline(always)]
fn is_own_name_server(sandbox: &Sandbox, socket: &Socket, skb: Skb, packet: &Packet) -> bool {
    packet.to.address.is_loopback()
        && packet.to.port == dns::PORT
        && !resolvers::is_resolver(sandbox, &packet.to)
        && loopback::admit_query(sandbox, socket, skb)
}

#[inline(always)]
fn is_own_or_answer(sandbox: &Sandbox, socket: &Socket, skb: Skb, packet: &Packet) -> bool {
    let stays_inside = || loopback::admit(sandbox, socket, skb, &packet.to);
    (packet.to.address.is_loopback() && stays_inside())
        || match socket.history(&packet.to) {
            History::Own => stays_inside(),
            history => history == History::Inbound,
        }
}

#[inline(always)]
fn enforced(sandbox: &Sandbox) -> i32 {
    if sandbox.policy.has(Settings::AUDIT_NETWORK) || handover::is_standby() { PASS } else { REFUSE }
}

/// Refuses a packet for its destination. A connection that was open already is reported once, however many
/// segments follow.
#[inline(always)]
fn refuse_opening(
    sandbox: &Sandbox,
    socket: &Socket,
    skb: Skb,
    verdict: Verdict,
    to: &Endpoint,
    is_open: bool,
) -> i32 {
    let state = if sandbox.policy.has(Settings::AUDIT_NETWORK) { AUDITED } else { BLOCKED };
    let is_change = !socket.is_tcp() || connections::store_refused(sandbox, skb, to, state);
    // The connect hook or an earlier SYN may have reported it.
    let was_reported =
        if is_open { !is_change } else { socket.is_tcp() && socket.history(to) == History::Refused };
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
