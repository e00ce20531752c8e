//! The complete verdict on a file: the verdict on its path, adjusted for what the path alone does not show.

use agent_common::{
    files::{Access, HARMLESS_DEVICES, KERNEL_FILE_SYSTEMS, MINOR_BITS, PSEUDO_TERMINAL_MAJOR, PathKey},
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};

use super::{activity, homes, layer, origin, path_trie, terminals};
use crate::{
    events::{
        targets::{FileAccess, Target},
        violations,
    },
    kernel::{
        self, Dentry, EACCES, FMODE_READ, FMODE_WRITE, File, Mount, PROC_MAGIC, Path, S_IFBLK, S_IFCHR,
        S_IFREG, Task, is_named,
    },
    runtime::marks::is_on_monitors_side,
    sandbox::{self, Origin, Sandbox},
};

pub const DEVICE_NODE: Verdict = Verdict::refuse(Kind::FileOther, Fixed::DeviceNode.id());
pub const NAMELESS: Verdict = Verdict::refuse(Kind::FileOther, Fixed::Nameless.id());

/// Checks and reports an operation on one path, and returns the hook's result.
#[inline(always)]
pub fn check(sandbox: &Sandbox, hook: Hook, mut path: Path, access: Access) -> i32 {
    let verdict = evaluate(sandbox, &mut path, access);
    record_or_refuse(sandbox, hook, verdict, &path, access)
}

/// Records an allowed operation or reports a refused one, and returns the hook's result.
#[inline(always)]
pub fn record_or_refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, path: &Path, access: Access) -> i32 {
    if verdict.allows() {
        activity::change(sandbox, hook, verdict, path);
    }
    refuse(sandbox, hook, verdict, &FileAccess(path, access))
}

#[inline(always)]
pub fn refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, target: &impl Target) -> i32 {
    if !verdict.allows()
        && violations::report_unless_exempt(sandbox, Settings::AUDIT_FILES, hook, verdict, target)
    {
        EACCES
    } else {
        0
    }
}

/// Evaluates an access, and leaves in `path` the path that the verdict is about.
#[inline(always)]
pub fn evaluate(sandbox: &Sandbox, path: &mut Path, access: Access) -> Verdict {
    let by_path = match origin::trace_origin(sandbox, path) {
        Origin::Internal if is_hosts_message_queue(path.dentry.0) == 1 => {
            return Verdict::refuse(Kind::FileOther, Fixed::HostMessageQueue.id());
        }
        Origin::Internal => return Verdict::allow(Fixed::Readable.id()),
        Origin::Unknown => return NAMELESS,
        Origin::CreatedInside if access == Access::Read => return Verdict::allow(Fixed::Readable.id()),
        Origin::CreatedInside => Verdict::allow(Fixed::Readable.id()),
        Origin::Named => {
            path_trie::evaluate_named(sandbox, path, access, layer::is_writable(sandbox, path.mount))
        }
        Origin::Served => path_trie::evaluate_served(sandbox, path, access),
        Origin::Foreign if access == Access::Read => path_trie::evaluate(sandbox, path, access),
        // Another namespace's `/workspace`, reached through a descriptor, is not the sandbox's.
        Origin::Foreign => NAMELESS,
    };
    if by_path.is(Kind::Secret) && is_probe(sandbox.policy.key, by_path.rule().into()) == 1 {
        return Verdict::refuse(Kind::SecretProbe, by_path.rule());
    }
    if access == Access::Read {
        return homes::refine(sandbox.policy.key, path, by_path);
    }
    let by_path = layer::refine(sandbox, path, access, by_path);
    Verdict::from_bits(refine_write(sandbox.id, path.dentry.0, by_path.bits()))
}

/// Evaluates an open file, at `path`, by its kind and by its `wanted_mode`.
#[inline(always)]
pub fn evaluate_file(sandbox: &Sandbox, file: File, mode: u32, path: &mut Path) -> (Access, Verdict) {
    let inode = file.inode();
    let access = if mode & FMODE_WRITE == 0 { Access::Read } else { Access::Write };
    let verdict = match inode.kind() {
        // Reading a disk reads every secret on it.
        S_IFBLK => DEVICE_NODE,
        S_IFCHR if inode.device() >> MINOR_BITS == PSEUDO_TERMINAL_MAJOR => {
            terminals::evaluate(sandbox, path.dentry)
        }
        S_IFCHR if is_harmless_device(inode.device()) => Verdict::allow(Fixed::HarmlessDevice.id()),
        // A driver takes commands through any descriptor.
        kind => evaluate(sandbox, path, if kind == S_IFCHR { Access::Write } else { access }),
    };
    // An image can contain any device node, and its directory could be moved into a write root.
    if sandbox.policy.has(Settings::CONTAINER_LAYER)
        && is_device_in_layer(sandbox.id, file.0, path.mount.0) == 1
    {
        return (access, DEVICE_NODE);
    }
    (access, verdict)
}

global_function! {
    fn is_device_in_layer(; sandbox: u64, file: u64, mount: u64) -> u32 {
        let inode = File(file).inode();
        (inode.kind() == S_IFCHR && !is_harmless_device(inode.device()) && layer::is_layer(sandbox, Mount(mount))).into()
    }
}

global_function! {
    /// Returns 1 if the process already has the file open in that way, as `>/dev/stdout` finds it.
    pub fn is_own_stream(; file: u64) -> u32 {
        let (inode, wanted) = (File(file).inode(), File(file).wanted_mode() & (FMODE_READ | FMODE_WRITE));
        let grants = |stream: File| stream.inode() == inode && stream.mode() & wanted == wanted;
        (0..3).any(|descriptor| grants(Task::current().file(descriptor))).into()
    }
}

global_function! {
    /// Returns 1 if the current program tries this rule's path whenever it starts. That changes only the
    /// severity, so a forged name gains little.
    pub fn is_probe(; policy: u64, rule: u32) -> u32 {
        let comm = kernel::word_at(Task::current().comm()).to_ne_bytes();
        path_trie::lookup(&PathKey::of_probe(policy, rule as u16, comm)).is_some().into()
    }
}

global_function! {
    fn refine_write(; sandbox: u64, dentry: u64, by_path: u32) -> u32 {
        let (dentry, by_path) = (Dentry(dentry), Verdict::from_bits(by_path));
        let file_system = dentry.file_system();
        let magic = file_system.magic();
        let verdict = if magic == PROC_MAGIC && (is_own_process_setting(sandbox, dentry) || is_own_namespace_limit(dentry)) {
            Verdict::allow(Fixed::Readable.id())
        } else if KERNEL_FILE_SYSTEMS.iter().any(|&(_, known)| magic == known) {
            Verdict::refuse(Kind::FileOther, Fixed::KernelFileSystem.id())
        } else if by_path.rule() == Fixed::OwnSharedMemory.id() && !file_system.is_private_shared_memory() {
            Verdict::refuse(Kind::OutsideRoots, Fixed::HostSharedMemory.id())
        } else if by_path.rule() == Fixed::TerminationLog.id() && dentry.inode().kind() != S_IFREG {
            Verdict::refuse(Kind::OutsideRoots, Fixed::OutsideRoots.id())
        } else if by_path.is(Kind::OutsideRoots) && (is_bytecode_cache(dentry.0) | is_bytecode_cache(dentry.parent().0)) == 1 {
            Verdict::refuse(Kind::Expected, by_path.rule())
        } else {
            by_path
        };
        verdict.bits()
    }
}

global_function! {
    fn is_bytecode_cache(; dentry: u64) -> u32 {
        is_named(Dentry(dentry), b"__pycache__").into()
    }
}

/// Whether it is a file in `/proc` that the sandbox may write for its own processes: to name a thread, tune
/// OOM kills and core dumps, map the ids of a user namespace, or set a breakpoint, which the ptrace hook
/// checks.
#[inline(always)]
fn is_own_process_setting(sandbox: u64, dentry: Dentry) -> bool {
    (is_named(dentry, b"comm")
        || is_named(dentry, b"mem")
        || is_named(dentry, b"oom_score_adj")
        || is_named(dentry, b"coredump_filter")
        || is_named(dentry, b"uid_map")
        || is_named(dentry, b"gid_map")
        || is_named(dentry, b"setgroups"))
        && sandbox::id_of(Task::of_proc_inode(dentry.inode()).cgroup()) == sandbox
        && !is_on_monitors_side(Task::of_proc_inode(dentry.inode()), sandbox)
}

/// Whether it is the limit with which an inner sandbox forbids further user namespaces. Each user namespace has its
/// own, and only a process with capabilities there can write it.
#[inline(always)]
fn is_own_namespace_limit(dentry: Dentry) -> bool {
    is_named(dentry, b"max_user_namespaces") && Task::current().user_namespace().is_nested()
}

#[inline(always)]
fn is_harmless_device(device: u32) -> bool {
    HARMLESS_DEVICES.iter().any(|&(_, major, minor)| device == major << MINOR_BITS | minor)
}

global_function! {
    /// Returns 1 for a POSIX message queue in the host's IPC namespace. mq_open(3) passes no hook that could
    /// show who created the queue.
    pub fn is_hosts_message_queue(; dentry: u64) -> u32 {
        (Dentry(dentry).file_system().is_mqueue() && Task::current().is_in_host_ipc_namespace()).into()
    }
}
