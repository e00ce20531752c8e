//! Fills the DNS cache from resolvers' answers, and records who sends datagrams to a sandbox so that it may
//! answer them. Under `run` it also checks who connects.

use agent_common::{
    dns,
    hook::Hook,
    network::{Endpoint, Flow},
    packet::Packet,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN},
    macros::cgroup_skb,
    programs::SkBuffContext,
};

use super::{
    common::{PASS, REFUSE},
    loopback,
};
use crate::{
    dns::{
        answers::{self, IncomingAnswer},
        backends,
        message::Exchange,
        resolvers,
    },
    events::violations,
    kernel,
    net::{
        connections,
        flows::History,
        sockets::{Receiver, Socket},
        targets::Destination,
        verdicts::evaluate_sender,
    },
    packet::{
        routes::evaluate_in_table,
        skb::{Skb, UNPARSED},
    },
    sandbox::{Sandbox, nesting::is_in_nested_network},
};

#[cgroup_skb(ingress)]
fn ingress(context: SkBuffContext) -> i32 {
    let skb: Skb = Skb(context.skb.skb);
    let Some(sandbox) = Sandbox::of_packet(skb.0) else {
        return if loopback::is_confined_to_its_sandbox(skb) { REFUSE } else { PASS };
    };
    if sandbox.is_isolated()
        || (loopback::is_confined_to_its_sandbox(skb) && !loopback::comes_from(&sandbox, skb))
    {
        return REFUSE;
    }
    let Some(socket) = Socket::of_packet(skb) else { return PASS };
    if socket.state == BPF_TCP_LISTEN as u16 && filters_clients(&sandbox, skb) {
        return if check_client(&sandbox, skb) { PASS } else { REFUSE };
    }
    let is_udp = socket.is_udp();
    if !(is_udp
        || (socket.is_tcp() && (socket.peer_port == dns::PORT || backends::may_use_port(socket.peer_port))))
    {
        return PASS;
    }
    let is_connected = is_udp && socket.state == BPF_TCP_ESTABLISHED as u16 && socket.peer_port != dns::PORT;
    if is_connected && connections::receives_only_replies(skb.0) == 1 {
        return PASS;
    }
    sandbox.record_self_test(Hook::Ingress);
    let mut packet = UNPARSED;
    if !skb.parse(&mut packet) {
        return PASS;
    }
    let is_local = packet.from.address.is_loopback() || packet.from.address.same(&packet.to.address);
    backends::restore_service(&mut packet.from, sandbox.id);
    // A sandbox can send itself a packet from any source that it likes. Only NAT gives a remote resolver's
    // answer a reason to be on the loopback device.
    let is_trusted = resolvers::is_resolver(&sandbox, &packet.from)
        && skb.is_unicast()
        && !loopback::comes_from_any_sandbox(skb)
        && (is_local || !skb.is_on_loopback() || socket.sock.may_be_behind_nat())
        && !is_in_nested_network(socket.sock, sandbox.id);
    if is_trusted || (is_udp && packet.from.port == dns::PORT && sandbox.policy.has(Settings::AUDIT_NETWORK))
    {
        let transport = Packet::transport(&skb);
        let exchange = Exchange::new(sandbox.id, socket.cookie(), skb.0, transport, packet.from.protocol);
        let answer = &mut IncomingAnswer::new(&sandbox, exchange, skb.is_on_loopback());
        answer.allows_addresses &= u32::from(is_trusted);
        if is_udp {
            answers::cache_answer(answer, skb.0);
        } else {
            answers::cache_segment(answer, skb.0, &skb.tcp_header(transport));
        }
    }
    let answers =
        |from: &mut Endpoint| from.port != dns::PORT && connections::track_inbound_datagram(from, skb.0) == 1;
    if !is_udp || answers(&mut packet.from) || evaluate_sender(&sandbox, &packet.from).allows() {
        return PASS;
    }
    if loopback::comes_from(&sandbox, skb) {
        // A redirected datagram keeps its source. That may be forged, so `egress` checks where a reply goes.
        if !packet.from.address.is_loopback() && socket.history(&packet.from) == History::Unknown {
            socket.remember(&packet.from, Flow::OWN, sandbox.id);
        }
        return PASS;
    }
    if skb.is_on_loopback()
        && !(is_local && socket.receiver(&sandbox, &packet.to, &packet.from) == Receiver::Outside)
    {
        return PASS;
    }
    let may_answer = !filters_clients(&sandbox, skb) || is_allowed_client(&sandbox, &mut packet);
    if may_answer && !matches!(socket.history(&packet.from), History::Refused | History::Opened) {
        socket.remember(&packet.from, Flow { heard_at: kernel::now() }, sandbox.id);
    }
    PASS
}

/// Whether inbound peers must be on the allowlist. No firewall or published port stands between a `run` and
/// the network, so its server would hand the workspace to anyone.
#[inline(always)]
fn filters_clients(sandbox: &Sandbox, skb: Skb) -> bool {
    sandbox.policy.has(Settings::RUN) && !skb.is_on_loopback()
}

/// Returns whether a segment for a listener may pass.
#[inline(never)]
fn check_client(sandbox: &Sandbox, skb: Skb) -> bool {
    const NOT_ALLOWED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::UnlistedCaller.id());
    let mut packet = UNPARSED;
    if skb.parse(&mut packet) && is_allowed_client(sandbox, &mut packet) {
        return true;
    }
    packet.from.port = packet.to.port;
    let client = Destination { to: &packet.from, sent_by_current: false };
    !violations::report(sandbox, Settings::AUDIT_NETWORK, Hook::Ingress, NOT_ALLOWED, &client)
}

/// Whether the policy allows the client's address. A client chooses its own port, so rules are matched
/// against the server's. A grant admits no client, as an inbound connection would outlive it.
#[inline(always)]
fn is_allowed_client(sandbox: &Sandbox, packet: &mut Packet) -> bool {
    let own_port = core::mem::replace(&mut packet.from.port, packet.to.port);
    let verdict = evaluate_in_table(sandbox.own_policy_of_run(), &packet.from);
    packet.from.port = own_port;
    verdict.allows()
}
