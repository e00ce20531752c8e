//! Checks the frames that gVisor sends, and tracks those that it receives.

use agent_common::{
    hook::Hook,
    network::{Endpoint, Flow, ICMPV6, TCP, UDP},
    packet::Packet,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{macros::classifier, programs::TcContext};

use super::{
    frame::{ARP, DROP, Frame, PASS, is_icmp},
    redirect, sni_check,
};
use crate::{
    dns::{
        answers::{self, IncomingAnswer},
        queries, resolvers,
    },
    events::violations::{self, report_isolated},
    kernel,
    net::{
        activity,
        flows::{self, History},
        proxy,
        targets::{Destination, Query},
        verdicts::{DISGUISED, evaluate, evaluate_sender, with_host_rules},
    },
    packet::skb::{TcpHeader, UNPARSED},
    sandbox::Sandbox,
};

/// Whether it is IPv6 neighbour discovery on the link: a solicitation, or a neighbour's advertisement. One to
/// another address passes only as an answer.
#[inline(always)]
fn is_neighbour_discovery(to: &Endpoint) -> bool {
    to.protocol == ICMPV6.into() && matches!(to.port, 133 | 135 | 136) && to.address.stays_on_link()
}

/// Checks an outgoing frame. Each step parses the frame for itself, as the stack has no space for two steps
/// at once.
#[classifier]
fn device_egress(context: TcContext) -> i32 {
    let frame = Frame(context.skb.skb);
    let Some(sandbox) = Sandbox::of_network(frame.network()) else { return PASS };
    if redirect::is_from_proxy(frame) {
        return redirect::deliver_reply(&sandbox, frame);
    }
    // The host's kernel sends multicast reports of its own on the device.
    if frame.kind() == ARP || kernel::sender_of_packet(kernel::address_of(frame.0)).belongs_to_kernel() {
        return PASS;
    }
    if sandbox.policy.has(Settings::PROXY) && !sandbox.is_isolated() {
        let outcome = redirect::divert(&sandbox, frame);
        if outcome != PASS {
            return outcome;
        }
    }
    match check_destination(&sandbox, frame) {
        PASS if sandbox.policy.has(Settings::HOSTS) => sni_check::check(&sandbox, frame),
        outcome => outcome,
    }
}

#[inline(never)]
fn check_destination(sandbox: &Sandbox, frame: Frame) -> i32 {
    let mut packet = UNPARSED;
    let mut verdict = if frame.parse(&mut packet) { evaluate(sandbox, &packet.to) } else { DISGUISED };
    let (is_audited, is_tcp) =
        (sandbox.policy.has(Settings::AUDIT_NETWORK), packet.to.protocol == TCP.into());
    let connects = !packet.disguised && is_tcp && frame.tcp_header().opens();
    if sandbox.is_isolated() {
        if connects || packet.to.protocol == UDP.into() {
            let target = &Destination { to: &packet.to, sent_by_current: false };
            report_isolated(sandbox, Hook::DeviceEgress, Kind::NetworkOther, target);
        }
        return DROP;
    }
    if verdict.allows() && (connects || !is_tcp) {
        activity::packet(sandbox, verdict, &packet.to, || frame.sender(&packet.from));
    }
    if connects && verdict == proxy::OPEN {
        proxy::register_connection(&raw mut packet.from, frame.tcp_header().sequence, sandbox.id);
    }
    let to = &packet.to;
    let flow = frame.flow(&packet.from, to);
    let history = if packet.disguised { History::Unknown } else { flows::history(&flow) };
    if history == History::Inbound && !connects && !is_icmp(to) {
        activity::answer(sandbox, to, || frame.sender(&packet.from));
    }
    // A later policy may refuse the peer, and must still know who sent first.
    if verdict.allows() && (connects || (history == History::Unknown && !resolvers::is_name_server(to))) {
        let is_by_name = is_tcp && verdict.rule() == Fixed::ByName.id();
        flows::remember(&flow, if is_by_name { Flow::UNCHECKED } else { Flow::OPENED }, sandbox.id);
    } else if !connects && history == History::Opened {
        // A connection outlasts its DNS cache entry, but not the host rule that allowed it.
        verdict = with_host_rules(sandbox, to, verdict, || 0);
    }
    let passes = verdict.allows()
        || is_neighbour_discovery(to)
        || (history == History::Inbound && !connects && !to.is_echo_request());
    if resolvers::spoofs_resolver(sandbox, &packet.from) {
        verdict = queries::FORGED;
    } else if passes && resolvers::is_name_server(to) {
        if !is_tcp {
            return check_query(sandbox, frame, &packet);
        }
        // gVisor treats a dropped segment as sent, so the next need not start at a message.
        verdict = queries::filtered(sandbox, queries::UNREADABLE);
        if verdict.allows() || (is_audited && !connects) {
            return PASS;
        }
    } else if passes || (history == History::Refused && is_tcp && is_audited) {
        return PASS;
    } else if history == History::Refused && is_tcp && !connects {
        return DROP;
    } else if !packet.disguised && is_icmp(to) && !to.is_echo_request() {
        // An error that gVisor's own stack sends back is not an operation of the workload.
        return if is_audited { PASS } else { DROP };
    }
    let target = Destination { to, sent_by_current: false };
    let refused = violations::report(sandbox, Settings::AUDIT_NETWORK, Hook::DeviceEgress, verdict, &target);
    if !refused || history == History::Opened {
        flows::remember(&flow, Flow::OUTBOUND, sandbox.id);
    }
    if !refused {
        return PASS;
    }
    if connects { frame.reset(&packet) } else { DROP }
}

#[inline(always)]
fn check_query(sandbox: &Sandbox, frame: Frame, packet: &Packet) -> i32 {
    let mut exchange = frame.exchange(sandbox, &packet.from);
    let verdict = match frame.payload().is_gso() {
        true => queries::UNREADABLE,
        false => Verdict::from_bits(queries::evaluate_query(&raw mut exchange, frame.0, sandbox.policy.key)),
    };
    if queries::filtered(sandbox, verdict).allows() {
        activity::lookup(sandbox, verdict, &packet.to, &exchange, frame.0);
        return PASS;
    }
    let query = Query {
        skb: frame.0,
        exchange: &exchange,
        server: Destination { to: &packet.to, sent_by_current: false },
    };
    if violations::report(sandbox, Settings::AUDIT_NETWORK, Hook::DeviceEgress, verdict, &query) {
        DROP
    } else {
        PASS
    }
}

/// Fills the DNS cache from resolvers' answers, and records who sends to gVisor so that it may answer them.
#[classifier]
fn device_ingress(context: TcContext) -> i32 {
    let frame = Frame(context.skb.skb);
    let Some(sandbox) = Sandbox::of_network(frame.network()) else { return PASS };
    sandbox.record_self_test(Hook::DeviceIngress);
    if sandbox.is_isolated() && frame.kind() != ARP {
        return DROP;
    }
    redirect::receive(frame).unwrap_or_else(|| track_incoming(&sandbox, frame))
}

#[inline(never)]
fn track_incoming(sandbox: &Sandbox, frame: Frame) -> i32 {
    let mut packet = UNPARSED;
    if !frame.parse(&mut packet) {
        return PASS;
    }
    let from = &packet.from;
    if from.protocol == UDP.into() && !from.address.is_loopback() && resolvers::is_resolver(sandbox, from) {
        answers::cache_answer(
            &mut IncomingAnswer::new(sandbox, frame.exchange(sandbox, &packet.to), false),
            frame.0,
        );
    }
    let is_tcp = packet.to.protocol == TCP.into();
    // A later policy may refuse the peer, and must still know who opened the connection.
    let connects = is_tcp && frame.tcp_header().opens();
    if !connects && evaluate_sender(sandbox, &packet.from).allows() {
        return PASS;
    }
    let flow = frame.flow(&packet.to, &packet.from);
    let is_reset = is_tcp && frame.tcp_header().flags & TcpHeader::RST != 0;
    if connects || !(is_reset || matches!(flows::history(&flow), History::Refused | History::Opened)) {
        flows::remember(&flow, Flow { heard_at: kernel::now() }, sandbox.id);
    }
    PASS
}
