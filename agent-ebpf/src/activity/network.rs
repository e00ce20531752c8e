//! Connections, datagrams and lookups.

use agent_common::{
    hook::Hook,
    limits,
    network::{Endpoint, FlowKey, TCP},
    rule::{Fixed, Verdict},
    sandbox::Settings,
};
use aya_ebpf::bindings::__sk_buff;

use super::{NETWORK, deed, record, with_target};
use crate::{
    gvisor,
    kernel::{self, Task},
    lookups,
    maps::{RECORDED_FLOWS, Shared},
    report::Destination,
    sandbox::{SECOND, Sandbox},
};

/// `sender` is a socket's cookie, or what stands for one. The proxy tells of its own callers.
#[inline(always)]
pub fn packet(sandbox: &Sandbox, verdict: Verdict, to: &Endpoint, sender: impl FnOnce() -> u64) {
    let is_query = to.protocol != TCP.into() && lookups::is_name_server(to);
    if sandbox.policy.has(Settings::RECORD_NETWORK) && verdict.rule() != Fixed::Proxy.id() && !is_query {
        let to = core::ptr::from_ref(to).cast_mut();
        record_packet(to, sandbox.policy_pointer(), sandbox.id, verdict.rule().into(), sender());
    }
}

/// A packet may leave from a timer, and gVisor sends for all its processes.
#[inline(always)]
fn destination<'a>(sandbox: &Sandbox, to: &'a Endpoint) -> Destination<'a> {
    let task = Task::current();
    Destination { to, sent_by_current: sandbox.contains(task.cgroup()) && !gvisor::is_in_its_cgroup(task) }
}

#[inline(always)]
pub fn answer(sandbox: &Sandbox, peer: &Endpoint, sender: impl FnOnce() -> u64) {
    packet(sandbox, Verdict::allow(Fixed::Answer.id()), peer, sender);
}

const RECORD: u32 = 0;
pub const REFUSAL: u32 = 1;

#[inline(always)]
fn was_noted_lately(flow: &FlowKey, now: u64) -> bool {
    Shared::in_lru(&RECORDED_FLOWS, flow).is_some_and(|at| now < at.get() + limits::SEND_SECONDS * SECOND)
}

verified_once! {
    /// Returns 1 once a minute for each socket, peer and purpose.
    pub fn is_first_lately(peer: &mut Endpoint; sender: u64, purpose: u32) -> u32 {
        let (flow, now) = (&FlowKey { socket_cookie: sender, peer: *peer, own_port: purpose }, kernel::now());
        if was_noted_lately(flow, now) {
            return 0;
        }
        // A failure only means another record.
        let _ = RECORDED_FLOWS.insert(flow, now, 0);
        1
    }
}

/// Whether `packet` would make a record.
#[inline(always)]
pub fn is_due(sandbox: &Sandbox, peer: &mut Endpoint, sender: impl FnOnce() -> u64) -> bool {
    sandbox.policy.has(Settings::RECORD_NETWORK) && was_recorded_lately(peer, sender()) == 0
}

verified_once! {
    fn was_recorded_lately(peer: &mut Endpoint; sender: u64) -> u32 {
        was_noted_lately(&FlowKey { socket_cookie: sender, peer: *peer, own_port: RECORD }, kernel::now()).into()
    }
}

verified_once! {
    fn record_packet(to: &mut Endpoint, policy: &mut Settings; id: u64, rule: u32, sender: u64) -> u32 {
        if is_first_lately(to, sender, RECORD) == 0 {
            return 0;
        }
        let hook = if to.protocol == TCP.into() { Hook::Connect4 } else { Hook::Egress };
        let sandbox = &Sandbox { id, policy };
        record(sandbox, NETWORK, (hook as u32) << 16 | rule, |draft| with_target(draft, &destination(sandbox, to), 0))
    }
}

/// `verdict` is the one on its name, before the policy's `lookups` had its say.
#[inline(always)]
pub fn lookup(
    sandbox: &Sandbox,
    verdict: Verdict,
    server: &Endpoint,
    exchange: &lookups::Exchange,
    skb: *mut __sk_buff,
) {
    if sandbox.policy.has(Settings::RECORD_NETWORK)
        && verdict != lookups::PASSES
        && verdict != lookups::UNFINISHED
    {
        let (server, exchange) =
            (core::ptr::from_ref(server).cast_mut(), core::ptr::from_ref(exchange).cast_mut());
        record_lookup(server, exchange, sandbox.policy_pointer(), skb, verdict.bits());
    }
}

verified_once! {
    fn record_lookup(server: &mut Endpoint, exchange: &mut lookups::Exchange, policy: &mut Settings; skb: *mut __sk_buff, verdict: u32) -> u32 {
        let sandbox = &Sandbox { id: exchange.sandbox, policy };
        let verdict = Some(Verdict::from_bits(verdict)).filter(|verdict| verdict.allows());
        let deed = deed(Hook::Egress, verdict.unwrap_or(Verdict::allow(Fixed::AnyLookup.id())));
        record(sandbox, NETWORK, deed, |draft| {
            with_target(draft, &lookups::Query { skb, exchange, server: destination(sandbox, server) }, 0)
        })
    }
}
