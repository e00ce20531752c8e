//! Verdicts by host name.
//!
//! Names are stored reversed, so that a longest-prefix match finds the most specific host rule. The match is
//! a `Route`. Its verdict applies to a DNS lookup of the name. Its table is one of the policy's additional
//! address tables, and says which addresses and ports the name allows.

use core::fmt::{self, Write};

use crate::{
    limits, plain,
    rule::{Fixed, Verdict},
    sandbox::PolicyKey,
    violation::Kind,
};

plain! {
    /// A host name, reversed, in lower case and padded with zeros. A name that is too long loses its first
    /// characters, and so equals no rule's name.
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

    /// Whether the byte may appear inside a label.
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

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backwards = self.bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        backwards.iter().rev().try_for_each(|&byte| f.write_char(byte.into()))
    }
}

plain! {
    /// The data part of an LPM trie key for host rules.
    pub struct HostKey {
        pub policy: [u8; 8],
        pub name: HostName,
    }
}

impl HostKey {
    pub const POLICY_BITS: u32 = 64;
    pub const ALL_BITS: u32 = 8 * size_of::<Self>() as u32;
}

/// The numbers of a policy's additional address tables. The low bits of a policy's key are zero, and a
/// table's key has the table's number in those bits.
pub mod table {
    use crate::{network::Route, sandbox::PolicyKey};

    pub const MASK: PolicyKey = 0xfff;
    pub const NONE: u32 = Route::FINAL;
    /// The table that has an entry for each trusted resolver, and no others.
    pub const RESOLVERS: u32 = 1;
    /// The table that refuses the addresses which no host rule may allow.
    pub const FORBIDDEN: u32 = 2;
    /// The first of the tables that belong to host rules.
    pub const FIRST_HOST_RULE: u32 = 3;
}

/// The verdict of a host rule on an address that its name resolved to, or `None` if the rule does not apply.
/// `of_host` is the rule's table, and `evaluate` evaluates the address in the table with the given key.
#[inline(always)]
pub fn verdict(policy: PolicyKey, of_host: u32, evaluate: impl Fn(PolicyKey) -> Verdict) -> Option<Verdict> {
    if of_host == table::NONE || !evaluate(policy | PolicyKey::from(table::FORBIDDEN)).allows() {
        return None;
    }
    Some(evaluate(policy | PolicyKey::from(of_host))).filter(|verdict| {
        verdict.allows() || verdict.is(Kind::NetworkOther) || verdict.is(Kind::NetworkNoise)
    })
}

/// Combines the verdicts of the address rules and the host rules. The host rules win if the address rules
/// refuse, or if the host may be reached only through the proxy.
#[inline(always)]
pub const fn combined(by_address: Verdict, by_name: Verdict) -> Verdict {
    if !by_address.allows() || by_name.rule() == Fixed::OnlyByProxy.id() { by_name } else { by_address }
}
