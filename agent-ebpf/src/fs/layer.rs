//! Recognises a container's layer, and keeps the volumes that are mounted on it at their paths.
//!
//! The layer is a whole overlayfs that is mounted at the `/` of a mount namespace, and in which no process outside
//! the sandbox has its root directory. So a host's root never counts, because its init process is outside.
//!
//! The test is of the mount, which `chroot` does not change. A nested mount has been traced to its origin by now.

use agent_common::{
    files::Access,
    limits,
    rule::{Fixed, Verdict},
    runtime::Family,
    sandbox::Settings,
    violation::Kind,
};

use crate::{
    kernel::{self, Dentry, FileSystem, Mount, Path, S_IFCHR, S_IFDIR, S_IFLNK, SECOND, Task, is_named},
    maps::{LAYERS, LayerKey},
    runtime::marks,
    sandbox::{self, Sandbox},
};

/// Whether the policy has `files.containerLayer: writable`, and the mount is the layer.
#[inline(always)]
pub fn is_writable(sandbox: &Sandbox, mount: Mount) -> bool {
    sandbox.policy.has(Settings::CONTAINER_LAYER) && is_layer(sandbox.id, mount)
}

#[inline(always)]
pub fn is_layer(sandbox: u64, mount: Mount) -> bool {
    classify_mount(sandbox, mount.0) == LAYER
}

/// Adjusts the verdict on a write that no write root covers.
#[inline(always)]
pub fn refine(sandbox: &Sandbox, path: &Path, access: Access, by_path: Verdict) -> Verdict {
    if by_path.rule() == Fixed::ContainerLayer.id() {
        Verdict::from_bits(keep_mount_points(path.mount.0, path.dentry.0, (access == Access::Replace).into()))
    } else if by_path.rule() == Fixed::OutsideRoots.id() {
        let rule = rule_outside_roots(sandbox.policy_pointer(), sandbox.id, path.mount.0, path.dentry.0);
        Verdict::refuse(Kind::OutsideRoots, rule as u16)
    } else {
        by_path
    }
}

global_function! {
    /// The rule for a refused write. It says whether the key would allow the write, or why it did not.
    fn rule_outside_roots(policy: &mut Settings; sandbox: u64, mount: u64, dentry: u64) -> u32 {
        let rule = match (classify_mount(sandbox, mount), policy.has(Settings::CONTAINER_LAYER)) {
            (LAYER, false) if Dentry(dentry).inode().kind() != S_IFCHR => Fixed::ListedLayer,
            (OTHER_ROOT, true) => Fixed::NoLayer,
            _ => Fixed::OutsideRoots,
        };
        rule.id().into()
    }
}

const NOT_ROOT: u32 = 0;
const LAYER: u32 = 1;
const OTHER_ROOT: u32 = 2;

/// The value in `LAYERS` for a layer. Any other is the time until which the mount counts as shared.
const UNSHARED: u64 = 0;

global_function! {
    fn classify_mount(; sandbox: u64, mount: u64) -> u32 {
        let (mount, root) = (Mount(mount), Mount(mount).root());
        if !is_at_top(mount) {
            return NOT_ROOT;
        }
        let file_system = root.file_system();
        if !file_system.is_overlay() || root.parent() != root {
            return OTHER_ROOT;
        }
        let key = LayerKey { sandbox, namespace: mount.namespace().id(), file_system: file_system.0 };
        // SAFETY: the value is one word, read at once.
        match unsafe { LAYERS.get(&key) }.copied() {
            Some(UNSHARED) => return LAYER,
            Some(until) if kernel::now() < until => return OTHER_ROOT,
            _ => {}
        }
        // The other process may only be visiting, as that of `podman cp` is.
        let found = if is_unshared(sandbox, file_system.0) == 1 { UNSHARED } else { kernel::now() + SECOND };
        // If this fails, the search is only repeated.
        let _ = LAYERS.insert(&key, found, 0);
        if found == UNSHARED { LAYER } else { OTHER_ROOT }
    }
}

/// Whether the mount's path is `/`. It covers the initramfs, and with `runc --no-pivot` the host's root too.
#[inline(always)]
fn is_at_top(mut mount: Mount) -> bool {
    const STACKED_MOUNTS: u32 = 6;
    for _ in 0..STACKED_MOUNTS {
        let parent = mount.parent();
        if parent == mount {
            return mount.0 != 0 && mount.namespace().root() == mount;
        }
        if mount.point() != parent.root() {
            return false;
        }
        mount = parent;
    }
    false
}

struct ProcessSearch {
    sandbox: u64,
    file_system: FileSystem,
    at: Task,
}

global_function! {
    /// Returns 1 if no process outside the sandbox has its root directory on the file system. It goes once round the
    /// kernel's list of processes, which RCU protects, and which the current process cannot leave meanwhile.
    fn is_unshared(; sandbox: u64, file_system: u64) -> u32 {
        let own = Task::current().leader();
        let search = &mut ProcessSearch { sandbox, file_system: FileSystem(file_system), at: own.next_process() };
        kernel::bounded_loop(limits::WALK_STEPS, search, |search| pass_process(search) == 1);
        (search.at == own).into()
    }
}

global_function! {
    /// Returns 1 if there is further to go. It stays at a process that shares the file system.
    fn pass_process(search: &mut ProcessSearch;) -> u32 {
        let task = search.at;
        if task == Task::current().leader() || task.0 == 0 {
            return 0;
        }
        if task.root_directory().file_system() == search.file_system && is_outsider(task, search.sandbox) {
            return 0;
        }
        search.at = task.next_process();
        1
    }
}

/// A new process is listed before it gets its cgroup. A runtime enters a container's mounts before its cgroup, and
/// loses its mark only at the exec of the workload or at its exit. The checks are in that order.
#[inline(always)]
fn is_outsider(task: Task, sandbox: u64) -> bool {
    let is_runtime = || {
        marks::entry_of(task).is_some_and(|mark| {
            mark.view().is(Family::Runc) || mark.view().is(Family::Crun) || mark.view().is(Family::Plain)
        })
    };
    !task.is_new() && !is_runtime() && sandbox::id_of(task.cgroup()) != sandbox && !task.is_exiting()
}

struct MountSearch {
    layer: Mount,
    directory: Dentry,
    /// One of the mounts on the layer; null after the last.
    child: Mount,
    /// Its mount point, or an ancestor of that.
    at: Dentry,
}

global_function! {
    /// The verdict on a change that the layer allows by its path. Rules name a volume by its path, so it must not
    /// move: neither with a directory above it, nor at a restart, when the runtime resolves its destination again.
    fn keep_mount_points(; mount: u64, dentry: u64, is_replaced: u32) -> u32 {
        let (layer, dentry) = (Mount(mount), Dentry(dentry));
        let refuse = |rule: Fixed| Verdict::refuse(Kind::FileOther, rule.id()).bits();
        let kind = dentry.inode().kind();
        if kind == S_IFLNK && is_in_root_or_var(layer, dentry) {
            return refuse(Fixed::SystemSymlink);
        }
        if kind == S_IFDIR && is_replaced == 1 {
            let child = layer.first_child();
            let search = &mut MountSearch { layer, directory: dentry, child, at: child.point() };
            kernel::bounded_loop(limits::WALK_STEPS, search, |search| pass_mount_point(search) == 1);
            if search.child.0 != 0 {
                return refuse(Fixed::AboveMount);
            }
        }
        Verdict::allow(Fixed::ContainerLayer.id()).bits()
    }
}

/// Images have their symlinks to directories there, such as `/lib` and `/var/run`.
#[inline(always)]
fn is_in_root_or_var(layer: Mount, dentry: Dentry) -> bool {
    let (root, directory) = (layer.root(), dentry.parent());
    directory == root || (directory.parent() == root && is_named(directory, b"var"))
}

global_function! {
    /// Returns 1 if there is further to go. It stays at a mount that is below the directory.
    fn pass_mount_point(search: &mut MountSearch;) -> u32 {
        let (child, at) = (search.child, search.at);
        if child.0 == 0 || at == search.directory {
            return 0;
        }
        search.at = at.parent();
        if search.at == at {
            // One that was unmounted meanwhile has left the list.
            search.child = if child.parent() == search.layer { child.next_sibling() } else { search.layer.first_child() };
            search.at = search.child.point();
        }
        1
    }
}
