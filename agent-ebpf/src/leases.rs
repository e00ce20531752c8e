//! Grants leases, and judges addresses by them.

use agent_common::{
    hosts::{self, HostKey, HostName, table},
    leases::{Lease, LeaseKey},
    limits,
    network::{Address, Endpoint, Route},
    record::Text,
    rule::Verdict,
    sandbox::Settings,
};
use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};

use crate::{
    kernel,
    maps::{HINTS, HOSTS, LEASES},
    packets::judge_in_table,
    sandbox::SECOND,
    shares::{self, Store},
};

pub const NO_SLOT: u32 = u32::MAX;

#[inline(always)]
pub fn host(lease: &Lease) -> Option<&'static Route> {
    // SAFETY: `Key` is packed, and has the layout of the three fields from `bits` on.
    HOSTS.get(unsafe { &*core::ptr::from_ref(lease).cast::<u32>().add(1).cast::<Key<HostKey>>() })
}

/// The name's table under the policy of today. A `now` of 0 disregards the lease's end.
#[inline(always)]
pub fn table_under(lease: &Lease, policy: &Settings, now: u32) -> u32 {
    if now >= lease.expires || (lease.is_doubtful != 0 && !policy.has(Settings::AUDIT_NETWORK)) {
        return table::NONE;
    }
    let mut current = *lease;
    current.policy = policy.key;
    host(&current).map_or(table::NONE, |host| host.table)
}

#[inline(always)]
fn age(lease: &Lease) -> u32 {
    tick().wrapping_sub(lease.learned)
}

#[inline(always)]
pub fn seconds() -> u32 {
    (kernel::now() / SECOND) as u32
}

#[inline(always)]
fn tick() -> u32 {
    (kernel::now() >> 20) as u32
}

#[inline(always)]
fn lease_at(key: &LeaseKey) -> Option<&'static Lease> {
    // SAFETY: an update replaces the whole entry, and every bit pattern is a valid lease.
    unsafe { LEASES.get(key) }
}

#[inline(always)]
pub fn in_slot(sandbox: u64, address: &Address, slot: u32) -> Option<&'static Lease> {
    lease_at(&LeaseKey { sandbox, address: address.unwrapped(), slot: slot.into() })
}

/// A failure costs a connection, and never opens anything. Linux 6.1 takes a map's keys and values only from the stack.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
pub fn grant(lease: &mut Lease, sandbox: u64, address: Address, seconds_to_live: u32) {
    let key = &mut LeaseKey { sandbox, address: address.unwrapped(), slot: 0 };
    lease.expires = seconds() + seconds_to_live.clamp(limits::SHORTEST_LEASE, limits::LONGEST_LEASE);
    lease.learned = tick();
    let (mut oldest_slot, mut oldest_age) = (0, 0);
    for slot in 0..limits::NAMES_PER_ADDRESS {
        key.slot = slot;
        match lease_at(key) {
            None => {
                shares::make_room(Store::Leases, key, sandbox);
                // Another CPU may be quicker, and then the next slot will do.
                if LEASES.insert(&*key, &*lease, BPF_NOEXIST.into()).is_ok() {
                    return;
                }
            }
            Some(held) if (held.rule, held.policy) == (lease.rule, lease.policy) => {
                (oldest_slot, lease.expires) = (slot, lease.expires.max(held.expires));
                break;
            }
            Some(held) if age(held) >= oldest_age => (oldest_slot, oldest_age) = (slot, age(held)),
            _ => {}
        }
    }
    key.slot = oldest_slot;
    let _ = LEASES.insert(&*key, &*lease, 0);
}

/// Under a policy that names no host, it opens nothing, now or later.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
pub fn hint(lease: &mut Lease, sandbox: u64, address: Address) {
    lease.learned = tick();
    let key = &LeaseKey { sandbox, address: address.unwrapped(), slot: 0 };
    if HINTS.get_ptr(key).is_none() {
        shares::make_room(Store::Hints, key, sandbox);
    }
    let _ = HINTS.insert(key, &*lease, 0);
}

verified_once! {
    fn table_of(address: &mut Address, policy: &mut Settings; sandbox: u64, slot: u32, now: u32) -> u32 {
        in_slot(sandbox, address, slot).map_or(table::NONE, |held| table_under(held, policy, now))
    }
}

verified_once! {
    /// Takes the refusal of the address, and gives it back unless a name knows better.
    pub fn judge_by_names(to: &mut Endpoint, policy: &mut Settings; sandbox: u64, refusal: u32, now: u32) -> u32 {
        let mut refusal = refusal;
        for slot in 0..limits::NAMES_PER_ADDRESS as u32 {
            let of_host = table_of(&raw mut to.address, policy, sandbox, slot, now);
            match hosts::verdict(policy.key, of_host, |table| judge_in_table(table, to)) {
                Some(verdict) if verdict.allows() => return verdict.bits(),
                Some(verdict) => refusal = verdict.bits(),
                None => {}
            }
        }
        refusal
    }
}

verified_once! {
    /// The slot of a lease that opens `to`, or `NO_SLOT`.
    pub fn admitting_slot(to: &mut Endpoint, policy: &mut Settings; sandbox: u64) -> u32 {
        // Slots fill from the first. Should that one have been evicted, a peer that needs no name goes without.
        if in_slot(sandbox, &to.address, 0).is_none() && judge_in_table(policy.key, to).allows() {
            return NO_SLOT;
        }
        let now = seconds();
        for slot in 0..limits::NAMES_PER_ADDRESS as u32 {
            let of_host = table_of(&raw mut to.address, policy, sandbox, slot, now);
            if hosts::verdict(policy.key, of_host, |table| judge_in_table(table, to)).is_some_and(Verdict::allows) {
                return slot;
            }
        }
        NO_SLOT
    }
}

verified_once! {
    /// Copies the name that last led to the address, if any did.
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
    pub fn spell_host(text: &mut Text, address: &mut Address; sandbox: u64) -> u32 {
        let key = &mut LeaseKey { sandbox, address: address.unwrapped(), slot: 0 };
        let mut least_age = u32::MAX;
        for slot in 0..limits::NAMES_PER_ADDRESS + 1 {
            key.slot = slot % limits::NAMES_PER_ADDRESS;
            // SAFETY: as for a lease.
            let held = if slot == key.slot { lease_at(key) } else { unsafe { HINTS.get(&*key) } };
            if let Some(held) = held.filter(|held| age(held) <= least_age) {
                least_age = age(held);
                text.length = size_of::<HostName>() as u32;
                kernel::copy(&mut text.bytes, size_of::<HostName>(), kernel::address_of(&raw const held.name));
            }
        }
        0
    }
}
