//! Redirects gVisor's connections to the transparent proxy.
//!
//! The host's network stack is otherwise unused in gVisor's network namespace. Here it plays the server: a frame that
//! gVisor sends is turned round and assigned to the proxy's listener, as with TPROXY, and so is each reply, which
//! gVisor's packet socket then receives. No address changes, and neither frame leaves the namespace.

use agent_common::{
    network::{Endpoint, Flow, TCP},
    proxy::TO_PROXY_MARK,
    sockets::AF_PACKET,
};
use aya_ebpf::bindings::__sk_buff;

use super::frame::{DROP, Frame, PASS};
use crate::{
    kernel,
    maps::{GUARDED_NETWORKS, Shared},
    net::{flows, proxy, sockets},
    packet::skb::UNPARSED,
    sandbox::Sandbox,
};

const FROM_PROXY_MARK: u32 = TO_PROXY_MARK + 1;

/// Whether an outgoing frame is a TCP segment of the host's network stack, where gVisor has its own and sends
/// through a packet socket. An IPv6 reset or an ACK in TIME-WAIT has no socket at all.
#[inline(never)]
pub fn is_from_proxy(frame: Frame) -> bool {
    let sender = kernel::sender_of_packet(kernel::address_of(frame.0));
    u32::from(sender.family()) != AF_PACKET
        && frame.protocol() == TCP
        && Shared::in_map(&GUARDED_NETWORKS, &frame.network())
            .is_some_and(|network| network.view().is_routed_to_proxy != 0)
}

#[inline(always)]
pub fn deliver_reply(sandbox: &Sandbox, frame: Frame) -> i32 {
    if sandbox.is_isolated() { DROP } else { frame.turn_round(FROM_PROXY_MARK) }
}

/// Turns one of gVisor's frames round if it belongs to a connection that needs the proxy. Otherwise returns `PASS`.
#[inline(never)]
pub fn divert(sandbox: &Sandbox, frame: Frame) -> i32 {
    let mut packet = UNPARSED;
    if !frame.parse(&mut packet) || packet.to.protocol != TCP.into() {
        return PASS;
    }
    let header = frame.tcp_header();
    if !header.opens() {
        let is_redirected = is_connected_to_proxy(&raw mut packet.from, &raw mut packet.to, frame.0) == 1;
        return if is_redirected { frame.turn_round(TO_PROXY_MARK) } else { PASS };
    }
    if !proxy::is_needed_for(sandbox, &packet.to) {
        return PASS;
    }
    // Segments that outlast the proxy's socket are then dropped without a report.
    flows::remember(&frame.flow(&packet.from, &packet.to), Flow::OUTBOUND, sandbox.id);
    let is_admitted = proxy::is_listening(&mut proxy::listener_for(&packet.to.address), frame.0, sandbox.id)
        == 1
        && proxy::register_frame(&raw mut packet.from, &raw mut packet.to, header.sequence, sandbox.id) == 1;
    if is_admitted { frame.turn_round(TO_PROXY_MARK) } else { DROP }
}

global_function! {
    fn is_connected_to_proxy(from: &mut Endpoint, to: &mut Endpoint; context: *mut __sk_buff) -> u32 {
        sockets::has_connection(context.cast(), from, to).into()
    }
}

/// The verdict on an incoming frame that was turned round, or `None` for any other. The peer of such a frame must
/// not count as one that gVisor may answer.
#[inline(always)]
pub fn receive(frame: Frame) -> Option<i32> {
    match frame.mark() {
        // gVisor's packet socket has had its copy.
        FROM_PROXY_MARK => Some(DROP),
        TO_PROXY_MARK => Some(assign_to_listener(frame)),
        _ => None,
    }
}

#[inline(never)]
fn assign_to_listener(frame: Frame) -> i32 {
    let mut packet = UNPARSED;
    let is_deliverable = frame.parse(&mut packet)
        && (!frame.tcp_header().opens()
            || sockets::assign(frame.0, &proxy::listener_for(&packet.to.address)));
    if is_deliverable { PASS } else { DROP }
}
