//! Remembers the sandbox of the cgroups that were last at work, since every hook on the host begins with that question.

use core::ptr;

use agent_common::{limits, sandbox::Membership};

use crate::{
    kernel,
    maps::{EPOCH, RECENT_CGROUPS, Shared},
};

/// A reader that finds the two counts equal has seen no write in between.
#[repr(C)]
pub struct Recent {
    begun: u64,
    ended: u64,
    cgroup: u64,
    epoch: u64,
    found: Membership,
}

/// The time of the last change that could give a cgroup another sandbox or policy, or the node another address.
#[inline(always)]
pub fn epoch() -> u64 {
    Shared::in_array(&EPOCH, 0).map_or(0, |epoch| load(epoch.view()))
}

#[inline(always)]
pub fn begin_epoch() {
    if let Some(epoch) = Shared::in_array(&EPOCH, 0) {
        epoch.set(kernel::now());
    }
}

#[inline(always)]
fn load(word: &u64) -> u64 {
    // SAFETY: a reference is valid to read. Volatile, so that the loads keep their order.
    unsafe { ptr::read_volatile(word) }
}

/// `search` is called only if nothing is remembered. It fills `found`, and gives the cgroup that it searched from.
#[inline(always)]
pub fn membership(cgroup: u64, found: &mut Membership, search: impl FnOnce(&mut Membership) -> u64) {
    let (epoch, place) = (epoch(), (cgroup % limits::RECENT_CGROUPS as u64) as u32);
    let Some(entry) = Shared::in_array(&RECENT_CGROUPS, place) else {
        search(found);
        return;
    };
    let seen = entry.view();
    let ended = load(&seen.ended);
    *found = Membership { sandbox: load(&seen.found.sandbox), policy: load(&seen.found.policy) };
    if load(&seen.cgroup) == cgroup && load(&seen.epoch) == epoch && load(&seen.begun) == ended {
        return;
    }
    // The task may have been moved meanwhile.
    if search(found) != cgroup {
        return;
    }
    // Only a writer that began after all the others had ended may write.
    if entry.part(|entry| &mut entry.begun).fetch_add(1) == ended {
        entry.part(|entry| &mut entry.cgroup).set(cgroup);
        entry.part(|entry| &mut entry.epoch).set(epoch);
        entry.part(|entry| &mut entry.found.sandbox).set(found.sandbox);
        entry.part(|entry| &mut entry.found.policy).set(found.policy);
    }
    entry.part(|entry| &mut entry.ended).fetch_add(1);
}
