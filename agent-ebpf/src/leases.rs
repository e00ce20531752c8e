//! The names that led each sandbox to an address. A lease holds the name and no verdict, so a new policy
//! judges it afresh.

use agent_common::{
    hosts::{self, HostKey, HostName, table},
    limits,
    network::{Address, Endpoint, Route},
    record::Text,
    rule::RuleId,
    sandbox::Settings,
};
use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};

use crate::{
    kernel,
    maps::{HINTS, HOSTS, LEASES},
    packets::judge_in_table,
    sandbox::SECOND,
};

#[repr(C)]
pub struct LeaseKey {
    sandbox: u64,
    address: Address,
    slot: u64,
}

/// From `bits` to `name` it is a key of `HOSTS`, as the stack has no room for the name twice.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lease {
    /// In seconds since boot.
    expires: u32,
    bits: u32,
    policy: u64,
    pub name: HostName,
    /// Names under one rule share a slot, so that a wildcard cannot crowd out the others.
    pub rule: RuleId,
    /// The sandbox could have forged it, as it was only audited.
    pub is_doubtful: u16,
    /// In about milliseconds. It wraps.
    learned: u32,
}

impl Lease {
    #[inline(always)]
    pub fn new(policy: u64) -> Self {
        Self {
            expires: 0,
            bits: HostKey::ALL_BITS,
            policy,
            name: HostName::EMPTY,
            rule: 0,
            is_doubtful: 0,
            learned: 0,
        }
    }

    #[inline(always)]
    pub fn host(&self) -> Option<&'static Route> {
        // SAFETY: `Key` is packed, and has the layout of the three fields from `bits` on.
        HOSTS.get(unsafe { &*core::ptr::from_ref(self).cast::<u32>().add(1).cast::<Key<HostKey>>() })
    }

    #[inline(always)]
    fn age(&self) -> u32 {
        tick().wrapping_sub(self.learned)
    }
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
fn lease_at(key: &LeaseKey) -> Option<&Lease> {
    // SAFETY: an update replaces the whole entry, and every bit pattern is a valid lease.
    unsafe { LEASES.get(key) }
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
            // Another CPU may be quicker, and then the next slot will do.
            None if LEASES.insert(&*key, &*lease, BPF_NOEXIST.into()).is_ok() => return,
            Some(held) if (held.rule, held.policy) == (lease.rule, lease.policy) => {
                (oldest_slot, lease.expires) = (slot, lease.expires.max(held.expires));
                break;
            }
            Some(held) if held.age() >= oldest_age => (oldest_slot, oldest_age) = (slot, held.age()),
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
    let _ = HINTS.insert(LeaseKey { sandbox, address: address.unwrapped(), slot: 0 }, &*lease, 0);
}

verified_once! {
    /// The table of the name in a live lease, under the policy of today.
    fn table_of(address: &mut Address, policy: &mut Settings; sandbox: u64, slot: u64) -> u32 {
        let key = &LeaseKey { sandbox, address: address.unwrapped(), slot };
        let counts = |held: &&Lease| seconds() < held.expires && (held.is_doubtful == 0 || policy.has(Settings::AUDIT_NETWORK));
        let Some(held) = lease_at(key).filter(counts) else { return table::NONE };
        let mut current = *held;
        current.policy = policy.key;
        current.host().map_or(table::NONE, |host| host.table)
    }
}

verified_once! {
    /// Takes the refusal of the address, and gives it back unless a name knows better.
    pub fn judge_by_names(to: &mut Endpoint, policy: &mut Settings; sandbox: u64, refusal: u32) -> u32 {
        let mut refusal = refusal;
        for slot in 0..limits::NAMES_PER_ADDRESS {
            let of_host = table_of(&raw mut to.address, policy, sandbox, slot);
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
    /// Copies the name that last led to the address, if any did.
    pub fn spell_host(text: &mut Text, address: &mut Address; sandbox: u64) -> u32 {
        let key = &mut LeaseKey { sandbox, address: address.unwrapped(), slot: 0 };
        let mut least_age = u32::MAX;
        for slot in 0..limits::NAMES_PER_ADDRESS + 1 {
            key.slot = slot % limits::NAMES_PER_ADDRESS;
            // SAFETY: as for a lease.
            let held = if slot == key.slot { lease_at(key) } else { unsafe { HINTS.get(&*key) } };
            if let Some(held) = held.filter(|held| held.age() <= least_age) {
                least_age = held.age();
                text.length = size_of::<HostName>() as u32;
                kernel::copy(&mut text.bytes, size_of::<HostName>(), kernel::address_of(&raw const held.name));
            }
        }
        0
    }
}
