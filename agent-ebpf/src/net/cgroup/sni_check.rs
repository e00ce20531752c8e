//! Applies the check of the SNI or `Host` to a packet that `egress` has allowed.

use agent_common::{
    hook::Hook,
    network::{Endpoint, TCP},
    packet::Packet,
    rule::Verdict,
    sandbox::Settings,
};
use aya_ebpf::bindings::{__sk_buff, BPF_TCP_SYN_SENT};

use super::common::{DROP_AS_CONGESTED, PASS, REFUSE, destination};
use crate::{
    events::violations,
    handover,
    maps::{HANDSHAKES, Handshake, Shared},
    net::{
        flows::History,
        requested::packets as requested,
        sni::{self, BY_NAME, OUT_OF_ORDER, PASSED, QUIC, Segment, Server, UNCHECKED},
        sockets::Socket,
    },
    packet::skb::{NO_ENDPOINT, Skb, TcpHeader, UNPARSED},
    sandbox::Sandbox,
};

#[inline(always)]
fn stored(skb: Skb) -> Option<&'static mut Handshake> {
    Shared::in_socket(&HANDSHAKES, skb.full_sock()?).map(Shared::into_mut)
}

#[inline(always)]
fn created(skb: Skb) -> Option<&'static mut Handshake> {
    Shared::create_in_socket(&HANDSHAKES, skb.full_sock()?).map(Shared::into_mut)
}

/// A quick test that ends the check for most packets, whose connection has already named its server.
#[inline(always)]
pub fn may_need_check(skb: Skb) -> bool {
    let Some(sock) = skb.full_sock() else { return false };
    if sock.protocol != TCP.into() {
        return sni::is_long_enough_for_quic(skb.0);
    }
    sock.state == BPF_TCP_SYN_SENT || stored(skb).is_some_and(|handshake| handshake.verdict != PASSED)
}

global_function! {
    /// The verdict of a new policy on an open connection whose address one of its host rules allows. The connection
    /// may have named another host at that address, which the policy no longer allows.
    pub fn recheck_server_name(to: &mut Endpoint; context: *mut __sk_buff, policy: u64) -> u32 {
        let has_named = |handshake: &&mut Handshake| handshake.verdict == PASSED && handshake.parser.name_byte(0) != 0;
        let Some(handshake) = stored(Skb(context)).filter(has_named) else { return PASSED.bits() };
        sni::evaluate_server_name(handshake, policy, to).bits()
    }
}

/// Parses the packet into `segment`. It is not inlined, so that the parsed packet leaves the stack again.
#[inline(never)]
fn read(sandbox: &Sandbox, skb: Skb, segment: &mut Segment) {
    let mut packet = UNPARSED;
    requested::parse(sandbox, skb, &mut packet);
    *segment = Segment::new(skb.0, Packet::transport(&skb), packet.to);
}

#[inline(never)]
pub fn check(sandbox: &Sandbox, skb: Skb) -> i32 {
    let segment = &mut Segment { to: NO_ENDPOINT, start: 0, sequence: 0, flags: 0 };
    read(sandbox, skb, segment);
    if segment.to.protocol != TCP.into() {
        return check_datagram(sandbox, skb, segment);
    }
    if segment.opens() {
        let check = sni::check_for(sandbox, &segment.to);
        match if check == UNCHECKED { stored(skb) } else { created(skb) } {
            Some(handshake) => _ = sni::begin_handshake(handshake, segment, check),
            None if check == UNCHECKED => {}
            // There is no memory for it, and TCP sends the SYN again.
            None => return REFUSE,
        }
    }
    // During an upgrade both sets of programs share the handshake. The old set parses the segment, and the
    // new one finds no unread bytes.
    let Some(handshake) = stored(skb).filter(|_| !handover::is_standby()) else { return PASS };
    let verdict = Verdict::from_bits(sni::read_segment(handshake, segment, sandbox.policy_pointer(), skb.0));
    if verdict.allows() || segment.flags & TcpHeader::RST != 0 {
        return PASS;
    }
    if verdict != OUT_OF_ORDER && handshake.is_reported == 0 && handover::is_active() {
        handshake.is_reported = 1;
        let server = Server { destination: destination(sandbox, &segment.to), handshake };
        violations::report(sandbox, Settings::AUDIT_NETWORK, Hook::Egress, verdict, &server);
    }
    if sandbox.policy.has(Settings::AUDIT_NETWORK) { PASS } else { DROP_AS_CONGESTED }
}

/// Refuses a datagram that may open a QUIC connection. Those to QUIC's usual ports were already refused by
/// their destination, but it can use any other port too.
#[inline(always)]
fn check_datagram(sandbox: &Sandbox, skb: Skb, segment: &Segment) -> i32 {
    let is_opening = |skb: Skb| {
        Socket::of_packet(skb)
            .is_some_and(|socket| socket.is_udp() && socket.history(&segment.to) != History::Inbound)
    };
    if !sni::may_be_quic(skb.0, segment)
        || sni::check_for(sandbox, &segment.to) != BY_NAME
        || !is_opening(skb)
    {
        return PASS;
    }
    if violations::report(
        sandbox,
        Settings::AUDIT_NETWORK,
        Hook::Egress,
        QUIC,
        &destination(sandbox, &segment.to),
    ) {
        REFUSE
    } else {
        PASS
    }
}
