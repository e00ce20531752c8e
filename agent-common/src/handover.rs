//! How two sets of programs share the hooks during an upgrade. Every build must agree on this.
//!
//! Each set has a generation, and all read one word that names the active one. So a single write moves the counting.

use crate::{plain, violation::Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It only fills its DNS cache, and leaves refusing to the active set.
    Standby,
    Active,
    /// It goes on refusing until it is detached, as an act may have passed the new set just before the handover.
    Draining,
}

impl Role {
    #[inline(always)]
    pub const fn of(generation: u64, active: u64) -> Self {
        if generation == active {
            Self::Active
        } else if generation > active {
            Self::Standby
        } else {
            Self::Draining
        }
    }
}

plain! {
    pub struct Standing {
        pub generation: u64,
        /// 1 once the counts of all earlier sets are in this one.
        pub has_inherited: u64,
        /// Equal for builds that can read each other's records.
        pub vocabulary: u64,
    }
}

plain! {
    /// What earlier sets knew of one sandbox. It stands apart, as the agent cannot add to what the programs count.
    pub struct Inherited {
        pub tally: Tally,
        pub ran_unconfined: u64,
        /// What this set took for that, as the sandbox was there before it.
        pub found_running: u64,
    }
}
