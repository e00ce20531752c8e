//! Finds what a policy says about a file that a process is about to run.

use agent_common::{
    files::{Access, Node, PathKey},
    programs::NO_PROGRAM,
    rule::{Fixed, NO_RULE},
};

use super::{layer, origin, path_trie};
use crate::{
    kernel::{Inode, Path},
    sandbox::{Origin, Sandbox},
};

/// Runs the automaton of `agent_common::exec` on the file, and leaves in `path` the path that the result is about.
#[inline(always)]
pub fn look_up(sandbox: &Sandbox, path: &mut Path, at: &mut Node) -> Origin {
    let origin = origin::trace_origin(sandbox, path);
    find_exec_root(at, sandbox.policy.key);
    let (allowed_everywhere, has_path) =
        (at.exec_allowed_by(), matches!(origin, Origin::Named | Origin::Foreign));
    let is_known = match has_path {
        true => path_trie::follow_path(at, sandbox.policy_pointer(), path.mount.0, path.dentry.0) == 1,
        false => origin != Origin::Unknown,
    };
    if !is_known {
        *at = Node { secret_by: Fixed::Nameless.id(), ..Node::plain(Node::FINAL) };
        return Origin::Unknown;
    }
    // Another namespace's `/usr/bin` is not the sandbox's, so there a path can only deny.
    if origin == Origin::Foreign {
        at.writable_by = allowed_everywhere;
    }
    follow_hard_links(at, sandbox.policy.key, path.dentry.inode().0);
    origin
}

/// Whether the sandbox could have written the file that `look_up` has found. A file without a path, such as a memfd,
/// counts too.
#[inline(always)]
pub fn is_writable(sandbox: &Sandbox, path: &Path, origin: Origin, at: &Node) -> bool {
    origin != Origin::Named
        || at.flags & Node::WAS_WRITABLE != 0
        || path_trie::evaluate_named(sandbox, path, Access::Write, layer::is_writable(sandbox, path.mount))
            .allows()
}

global_function! {
    fn find_exec_root(at: &mut Node; policy: u64) -> u32 {
        let missing = Node { secret_by: Fixed::Internal.id(), ..Node::plain(Node::FINAL) };
        *at = path_trie::lookup(&PathKey::of_exec_root(policy)).unwrap_or(missing);
        0
    }
}

global_function! {
    /// Denies a file that is a denied program under another of its names.
    fn follow_hard_links(at: &mut Node; policy: u64, inode: u64) -> u32 {
        let inode = Inode(inode);
        if at.exec_denied_by() == NO_RULE
            && inode.links() > 1
            && let Some(denied) = path_trie::lookup(&PathKey::of_denied_inode(policy, inode.number(), inode.size()))
        {
            at.secret_by = denied.exec_denied_by();
        }
        0
    }
}

global_function! {
    /// The `ProgramId` for a `Node::program_number`.
    pub fn program_id(; policy: u64, number: u32) -> u32 {
        if number == 0 {
            return NO_PROGRAM;
        }
        path_trie::lookup(&PathKey::of_program(policy, number as u16)).map_or(NO_PROGRAM, |node| node.id)
    }
}
