//! The DNS cache, which holds the names that resolved to each address for a sandbox, and the verdicts that
//! host rules give on those addresses.

use agent_common::{
    dns_cache::{DnsCacheEntry, DnsCacheKey},
    hosts::{self, HostKey, HostName, table},
    limits,
    network::{Address, Endpoint, Route},
    record::Text,
    rule::Verdict,
    sandbox::Settings,
};
use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};

use crate::{
    kernel::{self, SECOND},
    maps::{HINTS, HOSTS, LEASES},
    packet::routes::evaluate_in_table,
    sandbox::quota::{self, QuotaMap},
};

pub const NO_SLOT: u32 = u32::MAX;

/// The host rule that matches the entry's name, under the entry's policy.
#[inline(always)]
pub fn host_rule(entry: &DnsCacheEntry) -> Option<&'static Route> {
    // SAFETY: `Key` is packed, and has the layout of the three fields from `bits` on.
    HOSTS.get(unsafe { &*core::ptr::from_ref(entry).cast::<u32>().add(1).cast::<Key<HostKey>>() })
}

/// The address table of the host rule that matches the entry's name under `policy`. A `now` of 0 ignores the
/// entry's expiry.
#[inline(always)]
pub fn table_under(entry: &DnsCacheEntry, policy: &Settings, now: u32) -> u32 {
    if is_usable(entry, policy, now) { table_of_copy(&mut { *entry }, policy) } else { table::NONE }
}

#[inline(always)]
pub fn is_usable(entry: &DnsCacheEntry, policy: &Settings, now: u32) -> bool {
    now < entry.expires && (entry.is_doubtful == 0 || policy.has(Settings::AUDIT_NETWORK))
}

/// As `table_under`, for a usable entry that is on the stack already.
#[inline(always)]
pub fn table_of_copy(entry: &mut DnsCacheEntry, policy: &Settings) -> u32 {
    entry.policy = policy.key;
    host_rule(entry).map_or(table::NONE, |host| host.table)
}

#[inline(always)]
fn age(entry: &DnsCacheEntry) -> u32 {
    tick().wrapping_sub(entry.learned)
}

#[inline(always)]
pub fn seconds() -> u32 {
    (kernel::now() / SECOND) as u32
}

/// The time in units of about a millisecond, as in `DnsCacheEntry::learned`.
#[inline(always)]
fn tick() -> u32 {
    (kernel::now() >> 20) as u32
}

#[inline(always)]
fn entry_at(key: &DnsCacheKey) -> Option<&'static DnsCacheEntry> {
    // SAFETY: an update replaces the whole entry, and every bit pattern is a valid entry.
    unsafe { LEASES.get(key) }
}

#[inline(always)]
pub fn in_slot(sandbox: u64, address: &Address, slot: u32) -> Option<&'static DnsCacheEntry> {
    entry_at(&DnsCacheKey { sandbox, address: address.unwrapped(), slot: slot.into() })
}

/// Adds an entry, in place of one for the same rule or else of the oldest if the address has no free slot. If
/// this fails, a connection is refused; it never allows anything. Linux 6.1 takes a map's keys and values
/// only from the stack.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
pub fn insert(entry: &mut DnsCacheEntry, sandbox: u64, address: Address, seconds_to_live: u32) {
    let key = &mut DnsCacheKey { sandbox, address: address.unwrapped(), slot: 0 };
    entry.expires =
        seconds() + seconds_to_live.clamp(limits::MIN_DNS_CACHE_SECONDS, limits::MAX_DNS_CACHE_SECONDS);
    entry.learned = tick();
    let (mut oldest_slot, mut oldest_age) = (0, 0);
    for slot in 0..limits::NAMES_PER_ADDRESS {
        key.slot = slot;
        match entry_at(key) {
            None => {
                quota::charge(QuotaMap::DnsCache, key, sandbox);
                // Another CPU may be quicker, and then the next slot will do.
                if LEASES.insert(&*key, &*entry, BPF_NOEXIST.into()).is_ok() {
                    return;
                }
            }
            Some(held) if (held.rule, held.policy) == (entry.rule, entry.policy) => {
                (oldest_slot, entry.expires) = (slot, entry.expires.max(held.expires));
                break;
            }
            Some(held) if age(held) >= oldest_age => (oldest_slot, oldest_age) = (slot, age(held)),
            _ => {}
        }
    }
    key.slot = oldest_slot;
    let _ = LEASES.insert(&*key, &*entry, 0);
}

/// Adds an entry that only puts a host name into events. It allows nothing, now or under a later policy.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
pub fn insert_for_events(entry: &mut DnsCacheEntry, sandbox: u64, address: Address) {
    entry.learned = tick();
    let key = &DnsCacheKey { sandbox, address: address.unwrapped(), slot: 0 };
    if HINTS.get_ptr(key).is_none() {
        quota::charge(QuotaMap::DnsCacheForEvents, key, sandbox);
    }
    let _ = HINTS.insert(key, &*entry, 0);
}

global_function! {
    pub fn table_of(address: &mut Address, policy: &mut Settings; sandbox: u64, slot: u32, now: u32) -> u32 {
        in_slot(sandbox, address, slot).map_or(table::NONE, |held| table_under(held, policy, now))
    }
}

global_function! {
    /// Evaluates `to` against the host rules of the names that resolved to it. Returns `refusal`, the verdict
    /// of the address rules, if no host rule applies.
    pub fn evaluate_by_host_rules(to: &mut Endpoint, policy: &mut Settings; sandbox: u64, refusal: u32, now: u32) -> u32 {
        let mut refusal = refusal;
        for slot in 0..limits::NAMES_PER_ADDRESS as u32 {
            let of_host = table_of(&raw mut to.address, policy, sandbox, slot, now);
            match hosts::verdict(policy.key, of_host, |table| evaluate_in_table(table, to)) {
                Some(verdict) if verdict.allows() => return verdict.bits(),
                Some(verdict) => refusal = verdict.bits(),
                None => {}
            }
        }
        refusal
    }
}

global_function! {
    /// The slot of an entry whose host rule allows `to`, or `NO_SLOT`.
    pub fn allowing_slot(to: &mut Endpoint, policy: &mut Settings; sandbox: u64) -> u32 {
        // Slots fill from the first. If that one is empty and an address rule allows the peer, the others
        // are not searched, even though the first may only have been evicted.
        if in_slot(sandbox, &to.address, 0).is_none() && evaluate_in_table(policy.key, to).allows() {
            return NO_SLOT;
        }
        let now = seconds();
        for slot in 0..limits::NAMES_PER_ADDRESS as u32 {
            let of_host = table_of(&raw mut to.address, policy, sandbox, slot, now);
            if hosts::verdict(policy.key, of_host, |table| evaluate_in_table(table, to)).is_some_and(Verdict::allows) {
                return slot;
            }
        }
        NO_SLOT
    }
}

global_function! {
    /// Writes the name that last resolved to the address, if any did.
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
    pub fn write_host_name(text: &mut Text, address: &mut Address; sandbox: u64) -> u32 {
        let key = &mut DnsCacheKey { sandbox, address: address.unwrapped(), slot: 0 };
        let mut least_age = u32::MAX;
        for slot in 0..limits::NAMES_PER_ADDRESS + 1 {
            key.slot = slot % limits::NAMES_PER_ADDRESS;
            // SAFETY: as in `entry_at`.
            let held = if slot == key.slot { entry_at(key) } else { unsafe { HINTS.get(&*key) } };
            if let Some(held) = held.filter(|held| age(held) <= least_age) {
                least_age = age(held);
                text.length = size_of::<HostName>() as u32;
                kernel::copy(&mut text.bytes, size_of::<HostName>(), kernel::address_of(&raw const held.name));
            }
        }
        0
    }
}
