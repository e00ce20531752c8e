//! Which of a policy's listed `programs` a process runs or descends from.
//!
//! A policy's own tables leave out every rule that has `programs`. Each listed program has a second set of network
//! tables that includes its rules. So whatever cannot be tied to a program gets none of them.

use crate::{hosts::table, limits, plain, sandbox::PolicyKey};

/// A hash of an entry of `programs`, so that it keeps its meaning when the policy is reloaded.
pub type ProgramId = u32;

pub const NO_PROGRAM: ProgramId = 0;

/// The bit that is set in git's id. Its configuration can name any command, so of its children only its own helpers
/// keep the id.
pub const IS_GIT: ProgramId = 1;

plain! {
    /// The listed programs that a process runs or descends from, the latest first.
    #[derive(Default)]
    pub struct ProgramTags {
        pub ids: [ProgramId; limits::TAGS_PER_PROCESS],
    }
}

impl ProgramTags {
    pub const NONE: Self = Self { ids: [NO_PROGRAM; _] };

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ids.iter().fold(0, |all, id| all | id) == NO_PROGRAM
    }

    /// Removes git's id, for a process that starts a program which is none of git's helpers.
    #[inline(always)]
    pub fn remove_git(&mut self) {
        // Without a branch for each id, the verifier has one path to follow.
        self.ids = self.ids.map(|id| id * (!id & IS_GIT));
    }

    /// Puts the id first. If there is no room, the oldest is lost.
    #[inline(always)]
    pub fn add(&mut self, id: ProgramId) {
        let mut moved = id;
        for slot in &mut self.ids {
            moved = core::mem::replace(slot, moved);
            if moved == id || moved == NO_PROGRAM {
                break;
            }
        }
    }
}

/// The key of a program's network tables under a policy.
#[inline(always)]
pub const fn policy_key(policy: PolicyKey, program: ProgramId) -> PolicyKey {
    (policy ^ program as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) & !table::MASK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_keep_the_latest_distinct_programs() {
        let mut tags = ProgramTags::NONE;
        [2, 5, 2, 6].into_iter().for_each(|id| tags.add(id));
        assert_eq!(tags.ids, [6, 2, 5, 0]);
        [8, 8].into_iter().for_each(|id| tags.add(id));
        assert_eq!(tags.ids, [8, 6, 2, 5]);
        tags.remove_git();
        assert_eq!(tags.ids, [8, 6, 2, 0]);
        [10, 12].into_iter().for_each(|id| tags.add(id));
        assert_eq!(tags.ids, [12, 10, 8, 6]);
    }
}
