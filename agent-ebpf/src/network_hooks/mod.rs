//! The hooks on the network, and what they share.

mod addresses;
mod egress;
mod ingress;
mod server_names;

use agent_common::{
    hook::Hook,
    network::{Address, Endpoint, Flow, TCP, UDP},
    rule::Verdict,
    sandbox::Settings,
    sockets::SOCK_RAW,
    succession::Role,
};

use crate::{
    kernel::Task,
    packets::Skb,
    report::{Destination, Target},
    sandbox::Sandbox,
    sockets::{Receiver, Socket},
    succession,
};

const PASS: i32 = 1;
const REFUSE: i32 = 0;
/// TCP takes this for congestion in its own host, and gives up within seconds.
const DROP_AS_CONGESTED: i32 = 2;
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

#[inline(always)]
fn destination<'a>(sandbox: &Sandbox, to: &'a Endpoint) -> Destination<'a> {
    Destination { to, sent_by_current: sandbox.contains(Task::current().cgroup()) }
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
