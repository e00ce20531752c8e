//! Remembers the answers to two frequent questions: a cgroup's sandbox, and an address's route.

use core::ptr;

use agent_common::{
    limits,
    network::{PrefixKey, Route},
    rule::Verdict,
    sandbox::Membership,
};

use crate::{
    kernel,
    maps::{RECENT_ROUTES, Shared, sole},
};

/// A reader that finds the two counts equal has seen no write in between.
#[repr(C)]
pub struct Recent<const WORDS: usize> {
    begun: u64,
    ended: u64,
    question: [u64; WORDS],
    answer: [u64; 2],
}

impl<const WORDS: usize> Shared<Recent<WORDS>> {
    #[inline(always)]
    fn recall(self, question: [u64; WORDS]) -> Option<[u64; 2]> {
        let seen = self.view();
        let (ended, answer) = (load(&seen.ended), [load(&seen.answer[0]), load(&seen.answer[1])]);
        let difference =
            (0..WORDS).fold(0, |bits, index| bits | (load(&seen.question[index]) ^ question[index]));
        (difference == 0 && load(&seen.begun) == ended).then_some(answer)
    }

    #[inline(always)]
    fn remember(self, question: [u64; WORDS], answer: [u64; 2]) {
        let ended = load(&self.view().ended);
        // Only a writer that began after all the others had ended may write.
        if self.part(|entry| &mut entry.begun).fetch_add(1) == ended {
            (0..WORDS).for_each(|index| self.part(|entry| &mut entry.question[index]).set(question[index]));
            (0..2).for_each(|index| self.part(|entry| &mut entry.answer[index]).set(answer[index]));
        }
        self.part(|entry| &mut entry.ended).fetch_add(1);
    }
}

/// The time of the last change that could give a cgroup another sandbox or policy, or the node another address.
#[inline(always)]
pub fn epoch() -> u64 {
    load(sole!(EPOCH).view())
}

#[inline(always)]
pub fn begin_epoch() {
    sole!(EPOCH).set(kernel::now());
}

#[inline(always)]
fn load(word: &u64) -> u64 {
    // SAFETY: a reference is valid to read. Volatile, so that the loads keep their order.
    unsafe { ptr::read_volatile(word) }
}

#[inline(always)]
fn entry_of(cgroup: u64) -> Shared<Recent<2>> {
    sole!(RECENT_CGROUPS).part(|entries| &mut entries[cgroup as usize % limits::RECENT_CGROUPS])
}

/// Returns whether it has filled `found`.
#[inline(always)]
pub fn recall(cgroup: u64, found: &mut Membership) -> bool {
    let question = [cgroup, epoch()];
    let Some([sandbox, policy]) = entry_of(cgroup).recall(question) else {
        return false;
    };
    *found = Membership { sandbox, policy };
    true
}

/// `search` fills `found`, and gives the cgroup that it searched from: a task may have been moved meanwhile.
#[inline(always)]
pub fn learn(cgroup: u64, found: &mut Membership, search: impl FnOnce(&mut Membership) -> u64) {
    let question = [cgroup, epoch()];
    if search(found) == cgroup {
        entry_of(cgroup).remember(question, [found.sandbox, found.policy]);
    }
}

/// A search of the trie costs more the more prefixes it has. Those under a key never change while it is in use.
#[inline(always)]
pub fn route(key: &PrefixKey, search: impl FnOnce() -> Option<Route>) -> Route {
    let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    let ([a, b, c, d], policy) = (key.address.words, u64::from_ne_bytes(key.policy));
    let question = [policy, join(a, b), join(c, d), epoch()];
    let mixed = (policy ^ question[1] ^ question[2]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let Some(entry) =
        Shared::in_array(&RECENT_ROUTES, (mixed >> (u64::BITS - limits::RECENT_ROUTES.ilog2())) as u32)
    else {
        return Route::MISSING;
    };
    // An entry that was never filled would allow.
    if let Some([both, exact]) = entry.recall(question).filter(|&[_, exact]| exact >> 32 == 1) {
        return Route {
            verdict: Verdict::from_bits((both >> 32) as u32),
            table: both as u32,
            exact: exact as u32,
        };
    }
    let Some(route) = search() else { return Route::MISSING };
    entry.remember(question, [join(route.verdict.bits(), route.table), join(1, route.exact)]);
    route
}
