//! Grants, which widen one sandbox until a deadline.
//!
//! The agent compiles the sandbox's policy once for each period between two deadlines, with the grants that last
//! through it. The programs choose among those policies by the clock, so a grant ends without the agent.

use crate::{limits, plain, sandbox::PolicyKey};

plain! {
    /// A sandbox and the policy that its grants widen. During a reload it has an entry for each of two policies.
    pub struct ScheduleKey {
        pub sandbox: u64,
        pub policy: PolicyKey,
    }
}

plain! {
    #[derive(Default)]
    pub struct Period {
        /// Its end, in nanoseconds since boot.
        pub until: u64,
        pub policy: PolicyKey,
    }
}

plain! {
    /// A sandbox's periods, in order. The unused ones have ended at 0.
    #[derive(Default)]
    pub struct Schedule {
        /// The last may have no grant and no end. Its policy then says which paths were once writable.
        pub periods: [Period; limits::GRANTS_PER_SANDBOX + 1],
    }
}

impl Schedule {
    /// The policy that applies at this time in place of the sandbox's own, if any does.
    #[inline(always)]
    pub fn policy_at(&self, now: u64) -> Option<PolicyKey> {
        self.periods.iter().find(|period| now < period.until).map(|period| period.policy)
    }
}
