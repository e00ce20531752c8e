//! Verdicts on running a file, which means executing it or mapping it as code.
//!
//! `process.exec` and `programs` compile to an automaton of their own in the path trie. Its states are `Node`s, whose
//! fields have the meanings that the methods here give them.

use crate::{
    files::{CHUNK_BYTES, Node, PathKey},
    rule::{Fixed, NO_RULE, RuleId, Verdict},
    sandbox::{PolicyKey, Settings},
    violation::Kind,
};

impl Node {
    /// A grant has made the path writable at some time.
    pub const WAS_WRITABLE: u8 = Self::UNPROTECTED;
    /// The path is one of the programs that git needs to fetch and push.
    pub const GIT_HELPER: u8 = Self::READ_ALLOWED;

    #[inline(always)]
    pub const fn exec_allowed_by(&self) -> RuleId {
        self.writable_by
    }

    #[inline(always)]
    pub const fn exec_denied_by(&self) -> RuleId {
        self.secret_by
    }

    /// The position, from 1, of the path among those in the policy's `programs` lists. 0 if it is in none.
    #[inline(always)]
    pub const fn program_number(&self) -> u16 {
        self.socket_by
    }
}

impl PathKey {
    /// The key of the automaton's state for `/`.
    #[inline(always)]
    pub const fn of_exec_root(policy: PolicyKey) -> Self {
        Self::of_words(policy, Node::PROBES, CHUNK_BYTES as u32, [0, 0, 2])
    }

    /// The key of a node whose `id` is the `ProgramId` for a `program_number`.
    #[inline(always)]
    pub const fn of_program(policy: PolicyKey, number: u16) -> Self {
        Self::of_words(policy, Node::PROBES, CHUNK_BYTES as u32, [0, number as u64, 3])
    }

    /// The key that identifies a denied program of the host under its other hard links. It has the size in place of
    /// the device, which stat(2) and the kernel see differently on btrfs and overlayfs.
    #[inline(always)]
    pub const fn of_denied_inode(policy: PolicyKey, inode: u64, size: u64) -> Self {
        Self::of_words(policy, Node::PROBES, CHUNK_BYTES as u32, [inode, size, 4])
    }
}

/// The verdict on running a file, given the state in which the automaton ended and whether the sandbox could have
/// written the file.
#[inline(always)]
pub fn verdict(policy: &Settings, at: &Node, is_writable: bool) -> Verdict {
    if at.exec_denied_by() != NO_RULE {
        Verdict::refuse(Kind::ExecDenied, at.exec_denied_by())
    } else if is_writable && policy.has(Settings::NO_EXEC_FROM_WRITABLE) {
        Verdict::refuse(Kind::ExecWritable, Fixed::FromWritable.id())
    } else if at.exec_allowed_by() == NO_RULE {
        Verdict::refuse(Kind::ExecUnlisted, Fixed::UnlistedProgram.id())
    } else {
        Verdict::allow(at.exec_allowed_by())
    }
}
