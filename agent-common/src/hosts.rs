//! Verdicts by host name.
//!
//! A name is written backwards, so the longest prefix is its most specific rule. That route's verdict is on
//! looking the name up, and its table is one of the policy's further tables of addresses: what the name opens.

use crate::{
    limits,
    network::Endpoint,
    plain,
    rule::{Fixed, Verdict},
    sandbox::PolicyKey,
    violation::Kind,
};

plain! {
    /// Backwards, in lower case, and padded with zeros. A longer name loses its start, and so equals no rule's.
    pub struct HostName {
        pub bytes: [u8; limits::HOST_NAME_BYTES + 1],
    }
}

impl HostName {
    pub const EMPTY: Self = Self { bytes: [0; _] };

    pub fn new(name: &str) -> Self {
        let mut backwards = Self::EMPTY;
        backwards.bytes.iter_mut().zip(name.bytes().rev()).for_each(|(slot, byte)| *slot = byte);
        backwards
    }

    /// Inside a label.
    #[inline(always)]
    pub const fn allows(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_'
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, from_end: u32, character: u8) {
        if let Some(slot) = self.bytes.get_mut(from_end as usize) {
            *slot = character;
        }
    }
}

plain! {
    /// The data of a longest-prefix key.
    pub struct HostKey {
        pub policy: [u8; 8],
        pub name: HostName,
    }
}

impl HostKey {
    pub const POLICY_BITS: u32 = 64;
    pub const ALL_BITS: u32 = 8 * size_of::<Self>() as u32;
}

/// A policy's key ends in zeros, and with a number there it keys one of its further tables.
pub mod table {
    use crate::{network::Route, sandbox::PolicyKey};

    pub const MASK: PolicyKey = 0xfff;
    pub const NONE: u32 = Route::FINAL;
    /// Has an entry for each resolver, and no other.
    pub const RESOLVERS: u32 = 1;
    /// Refuses what no name may open.
    pub const BARRED: u32 = 2;
    pub const FIRST_OF_HOSTS: u32 = 3;
}

/// What a name that led to a refused address makes of it, if anything. `judge` takes the key of a table.
#[inline(always)]
pub fn verdict(policy: PolicyKey, of_host: u32, judge: impl Fn(PolicyKey) -> Verdict) -> Option<Verdict> {
    if of_host == table::NONE || !judge(policy | PolicyKey::from(table::BARRED)).allows() {
        return None;
    }
    Some(judge(policy | PolicyKey::from(of_host)))
        .filter(|verdict| verdict.allows() || verdict.is(Kind::NetworkOther) || verdict.is(Kind::Quic))
}

/// A name overrules the verdict on an address if that refuses, or if the name may be reached only through the proxy.
#[inline(always)]
pub const fn combined(by_address: Verdict, by_name: Verdict) -> Verdict {
    if !by_address.allows() || by_name.rule() == Fixed::OnlyByProxy.id() { by_name } else { by_address }
}

plain! {
    /// The opening of a connection to the proxy. Addresses repeat between namespaces, and no workload can guess
    /// another's sequence number.
    pub struct CallKey {
        pub from: Endpoint,
        pub sequence: u32,
    }
}
