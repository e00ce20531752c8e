//! What bubblewrap needs for its mount points, under `mount: nested`.
//!
//! An agent's own sandbox protects the same paths as Paddock does, with read-only mounts. bubblewrap creates each
//! mount point that is missing, and the agent removes it afterwards. Nothing can be written to one.

use agent_common::{
    files::PathKey,
    rule::{Fixed, Verdict},
    sandbox::Permission,
    violation::Kind,
};

use super::path_trie;
use crate::{
    kernel::{Inode, S_IFDIR, Task},
    sandbox::Sandbox,
};

/// Whether the current task may be setting up an inner sandbox.
#[inline(always)]
pub fn is_nesting(sandbox: &Sandbox) -> bool {
    sandbox.policy.permits(Permission::MountNested) && Task::current().user_namespace().is_nested()
}

/// Whether a refused read is let through because it opens a directory above a path of the policy. bubblewrap opens
/// each directory on the way to a mount point. No hook that is cheap enough could then refuse to list it.
#[inline(always)]
pub fn is_on_the_way(sandbox: &Sandbox, verdict: Verdict, inode: Inode) -> bool {
    verdict.is(Kind::Expected) && inode.kind() == S_IFDIR && is_nesting(sandbox)
}

/// Allows the operation if only the protection of start-up files and hooks refuses it, and it concerns nothing but
/// an empty file or directory.
#[inline(always)]
pub fn refine(sandbox: &Sandbox, verdict: Verdict, is_empty: impl FnOnce() -> bool) -> Verdict {
    if verdict.is(Kind::ReadOnly)
        && allows_mount_points(sandbox.policy.key, verdict.rule().into()) == 1
        && is_empty()
    {
        Verdict::allow(Fixed::MountPoint.id())
    } else {
        verdict
    }
}

global_function! {
    fn allows_mount_points(; policy: u64, rule: u32) -> u32 {
        path_trie::lookup(&PathKey::of_mount_points(policy, rule as u16)).is_some().into()
    }
}
