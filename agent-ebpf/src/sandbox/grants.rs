//! Applies a sandbox's grants, by the clock.

use agent_common::{grants::ScheduleKey, sandbox::Membership};

use crate::{
    kernel,
    maps::{GRANTS, Shared},
};

global_function! {
    /// Replaces a sandbox's policy with the one that its grants make of it. Returns 1 if it did. That result holds only
    /// for the moment, and must not be cached.
    pub fn apply_grants(found: &mut Membership;) -> u32 {
        if found.sandbox == 0 {
            return 0;
        }
        let Some(schedule) = Shared::in_map(&GRANTS, &ScheduleKey { sandbox: found.sandbox, policy: found.policy }) else {
            return 0;
        };
        // The agent wrote the policies' rules before this entry.
        kernel::barrier();
        let Some(policy) = schedule.view().policy_at(kernel::now()) else { return 0 };
        found.policy = policy;
        1
    }
}
