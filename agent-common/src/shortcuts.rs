//! Arrays that spare most names a search of `NAMES`. A hash only picks the place to look at.

use crate::{
    files::{NameKey, Node},
    limits, plain,
    sandbox::PolicyKey,
};

plain! {
    /// A copy of an edge whose name is short. The agent fills a place only while it is empty, and before the policy is used.
    pub struct ShortEdge {
        pub policy: PolicyKey,
        pub source: u64,
        pub name: [u64; 2],
        pub node: Node,
    }
}

impl ShortEdge {
    pub const NAME_BYTES: u32 = 16;
    pub const NONE: Self = Self { policy: 0, source: 0, name: [0; 2], node: Node::plain(Node::SETTLED) };

    pub fn of(key: &NameKey, node: Node) -> Option<Self> {
        let (policy, source) = (key.policy, key.source.into());
        (key.length() <= Self::NAME_BYTES).then(|| Self {
            policy,
            source,
            name: [word(key, 0), word(key, 1)],
            node,
        })
    }
}

fn word(key: &NameKey, index: usize) -> u64 {
    u64::from_le_bytes(key.chunk.as_chunks().0[index])
}

/// The first `length` bytes of a word.
#[inline(always)]
pub const fn trimmed(word: u64, length: u32) -> u64 {
    if length < 8 { word & ((1 << (8 * length)) - 1) } else { word }
}

/// Where an edge has its copy, and its bit in `NAME_BITS`. A clear bit proves that there is no such edge.
#[derive(Clone, Copy)]
pub struct Place(u32);

impl Place {
    /// `start` is the first eight bytes of the name, padded with zeros.
    #[inline(always)]
    pub const fn new(policy: PolicyKey, source: u32, start: u64) -> Self {
        const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (start ^ policy).wrapping_mul(MIX).wrapping_add(source as u64).wrapping_mul(MIX);
        Self((mixed >> (u64::BITS - limits::NAME_BITS.ilog2())) as u32)
    }

    pub fn of(key: &NameKey) -> Self {
        Self::new(key.policy, key.source, word(key, 0))
    }

    #[inline(always)]
    pub const fn copy(self) -> u32 {
        self.0 % limits::SHORT_EDGES as u32
    }

    #[inline(always)]
    pub const fn word(self) -> u32 {
        self.0 / 64
    }

    #[inline(always)]
    pub const fn mask(self) -> u64 {
        1 << (self.0 % 64)
    }
}

/// Where a policy's settings have their copy, on the same terms as an edge's. A key's low bits are all alike.
#[inline(always)]
pub const fn place_of_settings(policy: PolicyKey) -> u32 {
    (policy >> 32) as u32 % limits::POLICIES as u32
}
