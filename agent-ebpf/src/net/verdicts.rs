//! The verdict on a peer, from the policy's address rules, its host rules and its proxy.

use agent_common::{
    hosts,
    network::Endpoint,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};

use super::proxy;
use crate::{dns::cache, packet::routes::judge_in_table, sandbox::Sandbox};

pub const DISGUISED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::Disguised.id());

/// Judges the source of an incoming packet, by the address rules alone. A peer that only a host rule allows
/// is thus recorded as a flow when it answers, and stays reachable after its DNS cache entry expires.
#[inline(always)]
pub fn judge_sender(sandbox: &Sandbox, from: &Endpoint) -> Verdict {
    judge_in_table(sandbox.policy.key, from)
}

/// Judges a destination.
#[inline(always)]
pub fn judge(sandbox: &Sandbox, to: &Endpoint) -> Verdict {
    if sandbox.policy.has(Settings::PROXY) && proxy::listens_at(to) {
        return proxy::OPEN;
    }
    let verdict = judge_in_table(sandbox.policy.key, to);
    // An address rule must not be a way round the proxy, so host rules are consulted for it too.
    if !sandbox.policy.has(if verdict.allows() { Settings::PROXY } else { Settings::HOSTS }) {
        return verdict;
    }
    let to = core::ptr::from_ref(to).cast_mut();
    let by_name = Verdict::from_bits(cache::judge_by_host_rules(
        to,
        sandbox.policy_pointer(),
        sandbox.id,
        verdict.bits(),
        cache::seconds(),
    ));
    hosts::combined(verdict, by_name)
}

/// Judges a refused destination again, by the DNS cache entries that expire after `now`.
#[inline(always)]
pub fn with_host_rules(
    sandbox: &Sandbox,
    to: &Endpoint,
    verdict: Verdict,
    now: impl FnOnce() -> u32,
) -> Verdict {
    if verdict.allows() || !sandbox.policy.has(Settings::HOSTS) {
        return verdict;
    }
    let to = core::ptr::from_ref(to).cast_mut();
    Verdict::from_bits(cache::judge_by_host_rules(
        to,
        sandbox.policy_pointer(),
        sandbox.id,
        verdict.bits(),
        now(),
    ))
}
