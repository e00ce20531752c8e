//! Caches each cgroup's sandbox and policy for one epoch, as every hook on the host begins by looking them
//! up.

use agent_common::{limits, sandbox::Membership};

use super::{epoch, grants::apply_grants};
use crate::{
    kernel::{self, Barrier},
    maps::{CacheEntry, RECENT_CGROUPS, Shared, read_cached, singleton, write_cached},
};

#[inline(always)]
fn entry_of(cgroup: u64) -> Shared<CacheEntry<2>> {
    singleton!(RECENT_CGROUPS).part(|entries| &mut entries[cgroup as usize % limits::RECENT_CGROUPS])
}

/// Fills `found` from the cache. Returns false on a miss.
#[inline(always)]
pub fn get(cgroup: u64, found: &mut Membership, barrier: Barrier) -> bool {
    let cache_key = [cgroup, epoch::current()];
    let Some([sandbox, policy]) = read_cached(entry_of(cgroup), cache_key, barrier) else {
        return false;
    };
    *found = Membership { sandbox, policy };
    true
}

/// Runs `search`, which fills `found`, and caches the result. `search` returns the cgroup that it started
/// from, as the task may have been moved meanwhile. A sandbox with a grant is searched for each time.
#[inline(always)]
pub fn fill(cgroup: u64, found: &mut Membership, search: impl FnOnce(&mut Membership) -> u64) {
    let cache_key = [cgroup, epoch::current()];
    // A result from before a change must not be cached under the epoch after it.
    kernel::barrier();
    let is_same_cgroup = search(found) == cgroup;
    if apply_grants(found) == 0 && is_same_cgroup {
        write_cached(entry_of(cgroup), cache_key, [found.sandbox, found.policy]);
    }
}
