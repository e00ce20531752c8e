//! The names that led a sandbox to an address. A lease holds the name and no verdict, so a new policy judges it afresh.

use crate::{hosts::HostName, network::Address, plain, rule::RuleId};

plain! {
    pub struct LeaseKey {
        pub sandbox: u64,
        pub address: Address,
        pub slot: u64,
    }
}

plain! {
    /// From `bits` to `name` it is a key of `HOSTS`, as the stack has no room for the name twice.
    pub struct Lease {
        /// In seconds since boot.
        pub expires: u32,
        pub bits: u32,
        pub policy: u64,
        pub name: HostName,
        /// Names under one rule share a slot, so that a wildcard cannot crowd out the others.
        pub rule: RuleId,
        /// The sandbox could have forged it, as it was only audited.
        pub is_doubtful: u16,
        /// In about milliseconds. It wraps.
        pub learned: u32,
    }
}

impl Lease {
    #[inline(always)]
    pub const fn new(policy: u64) -> Self {
        let bits = crate::hosts::HostKey::ALL_BITS;
        Self { expires: 0, bits, policy, name: HostName::EMPTY, rule: 0, is_doubtful: 0, learned: 0 }
    }
}
