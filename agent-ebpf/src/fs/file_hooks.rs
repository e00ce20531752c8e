//! The hooks on files' contents and paths. They are the `path_*` ones, which overlayfs does not call again
//! for its layers.

use agent_common::{
    files::{Access, CLEAN_COPY_MODE},
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use super::{
    activity, mount_points, terminals,
    verdicts::{
        DEVICE_NODE, check, evaluate, evaluate_file, is_own_stream, is_probe, record_or_refuse, refuse,
    },
};
use crate::{
    events::targets::{FileAccess, TwoPaths},
    kernel::{
        EACCES, EEXIST, FMODE_NOACCOUNT, FMODE_WRITE, File, Path, S_IFBLK, S_IFCHR, S_IFDIR, S_IFMT, S_IFREG,
        Task, argument,
    },
    maps::REFUSED_CREATIONS,
    runtime::{exemptions, marks::is_gvisor},
    sandbox::Sandbox,
};

/// The open created the file, whose path `path_mknod` has just checked.
const FMODE_CREATED: u32 = 1 << 20;
const O_CREAT: u32 = 0o100;
const WRITABLE_OR_EXECUTABLE: u16 = 0o333;

#[lsm(hook = "file_open")]
fn file_open(context: LsmContext) -> i32 {
    let sandbox = Sandbox::current();
    terminals::record_open(context.arg(0), sandbox.as_ref().map_or(0, |sandbox| sandbox.id));
    let Some(sandbox) = sandbox else { return 0 };
    let file = File(argument(context.as_ptr(), 0));
    let mode = file.wanted_mode();
    if mode & FMODE_NOACCOUNT != 0 {
        return 0;
    }
    let is_new = mode & FMODE_CREATED != 0;
    if is_new {
        activity::created(&sandbox, file.path().dentry);
        if !mount_points::is_nesting(&sandbox) || sandbox.policy.has(Settings::AUDIT_FILES) {
            return 0;
        }
    }
    let mut path = file.path();
    let (access, mut verdict) = evaluate_file(&sandbox, file, mode, &mut path);
    // A new mount point stays, but its creator gets no descriptor to write with. bubblewrap ignores this error.
    if is_new {
        let may_write = verdict.allows() || exemptions::is_exempt(sandbox.id, verdict.bits()) == 1;
        return if may_write { 0 } else { EEXIST };
    }
    if verdict.allows() && access == Access::Write {
        // A write through a memory mapping would not clear the setuid or setgid bit.
        if sandbox.policy.has(Settings::RUN) && file.inode().is_set_id() {
            verdict = Verdict::refuse(Kind::ReadOnly, Fixed::SetIdProgram.id());
        } else {
            activity::change(&sandbox, Hook::Open, verdict, &path);
        }
    }
    if verdict.allows()
        || is_own_stream(file.0) == 1
        || mount_points::is_on_the_way(&sandbox, verdict, file.inode())
    {
        return 0;
    }
    if access == Access::Read && sandbox.policy.has(Settings::RUN) && is_clean_copy(file.0) == 1 {
        return 0;
    }
    if (file.flags() & O_CREAT != 0 && was_refused_as_creation(path.dentry.0) == 1)
        || is_gvisor_lookup(file.0, sandbox.id) == 1
    {
        return if sandbox.policy.has(Settings::AUDIT_FILES) { 0 } else { EACCES };
    }
    refuse(&sandbox, Hook::Open, verdict, &FileAccess(&path, access))
}

global_function! {
    /// Returns 1 for a copy that `run` has mounted over an unreadable file. The path itself stays unreadable,
    /// as the kernel drops such a mount when the file is replaced outside.
    fn is_clean_copy(; file: u64) -> u32 {
        let (inode, file_system) = (File(file).inode(), File(file).path().dentry.file_system());
        (inode.mode() == S_IFREG | CLEAN_COPY_MODE && inode.links() == 0 && file_system.is_tmpfs()).into()
    }
}

global_function! {
    /// Returns 1 for the open that gVisor tries on each name that it looks up, and can do without.
    fn is_gvisor_lookup(; file: u64, sandbox: u64) -> u32 {
        const O_NONBLOCK: u32 = 0o4000;
        let is_lookup = File(file).wanted_mode() & FMODE_WRITE == 0 && File(file).flags() & O_NONBLOCK != 0;
        (is_lookup && is_gvisor(Task::current(), sandbox)).into()
    }
}

global_function! {
    /// Returns 1 if `path_mknod` has counted this open, before the file turned out to exist.
    fn was_refused_as_creation(; dentry: u64) -> u32 {
        let thread = Task::current().thread_id();
        // SAFETY: the value is one word, read at once.
        let refused = unsafe { REFUSED_CREATIONS.get(thread) }.copied();
        (REFUSED_CREATIONS.remove(thread).is_ok() && refused == Some(dentry)).into()
    }
}

#[lsm(hook = "path_mknod")]
fn path_mknod(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let path = entry(&context, 0, 1);
    // gVisor may create whiteouts, but only at a path that its workload may write.
    if matches!(argument(context.as_ptr(), 2) as u16 & S_IFMT, S_IFBLK | S_IFCHR)
        && exemptions::is_exempt(sandbox.id, DEVICE_NODE.bits()) == 0
    {
        return refuse(&sandbox, Hook::Create, DEVICE_NODE, &FileAccess(&path, Access::Write));
    }
    // An open with `O_CREAT` calls this hook before it looks the name up, and ignores a refusal if the file
    // exists. So `>/dev/stdout` comes here too, though nothing can ever be created in /proc.
    if path.dentry.file_system().is_proc() {
        return 0;
    }
    let mut evaluated = path;
    let verdict = mount_points::refine(&sandbox, evaluate(&sandbox, &mut evaluated, Access::Write), || {
        argument(context.as_ptr(), 2) as u16 & (S_IFMT | WRITABLE_OR_EXECUTABLE) == S_IFREG
            && mount_points::is_nesting(&sandbox)
    });
    let is_probed = verdict.is(Kind::ReadOnly) && is_probe(sandbox.policy.key, verdict.rule().into()) == 1;
    let verdict = if is_probed { Verdict::refuse(Kind::Expected, verdict.rule()) } else { verdict };
    if verdict.allows() {
        activity::change(&sandbox, Hook::Create, verdict, &evaluated);
    }
    if verdict.allows() || exemptions::is_exempt(sandbox.id, verdict.bits()) == 1 {
        return 0;
    }
    // If this fails, the violation is only counted twice.
    let _ = REFUSED_CREATIONS.insert(Task::current().thread_id(), evaluated.dentry.0, 0);
    refuse(&sandbox, Hook::Create, verdict, &FileAccess(&evaluated, Access::Write))
}

#[lsm(hook = "path_mkdir")]
fn path_mkdir(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Mkdir, Access::CreateDirectory, || true)
}

#[lsm(hook = "path_symlink")]
fn path_symlink(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Symlink, Access::Replace, || false)
}

#[lsm(hook = "path_unlink")]
fn path_unlink(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Unlink, Access::Write, || {
        let inode = entry(&context, 0, 1).dentry.inode();
        inode.mode() & (S_IFMT | WRITABLE_OR_EXECUTABLE) == S_IFREG && inode.size() == 0
    })
}

#[lsm(hook = "path_rmdir")]
fn path_rmdir(context: LsmContext) -> i32 {
    check_entry(&context, Hook::Rmdir, Access::Write, || true)
}

/// A hard link is a second way to write the file, so the old path must be writable too.
#[lsm(hook = "path_link")]
fn path_link(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    // A link across mounts fails before the hook, so one mount serves for both paths.
    check_both(&sandbox, Hook::Link, [entry(&context, 1, 0), entry(&context, 1, 2)])
}

/// Both paths are checked alike, which also covers `RENAME_EXCHANGE`.
#[lsm(hook = "path_rename")]
fn path_rename(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_both(&sandbox, Hook::Rename, [entry(&context, 0, 1), entry(&context, 2, 3)])
}

#[lsm(hook = "path_truncate")]
fn path_truncate(context: LsmContext) -> i32 {
    /// No kernel's stack is larger.
    const STACK_BYTES: u64 = 1 << 16;
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let address = argument(context.as_ptr(), 0);
    // Older kernels also come here for an open file, which `file_open` has checked or the sandbox
    // was given. Its path lies inside the `struct file`, whereas truncate(2) has it on the stack.
    let stack = Task::current().stack();
    if stack != 0 && address.wrapping_sub(stack) >= STACK_BYTES {
        return 0;
    }
    check(&sandbox, Hook::Truncate, Path::at(address), Access::Write)
}

/// The dentry in one argument, on the mount of the directory in another.
#[inline(always)]
fn entry(context: &LsmContext, directory: u64, dentry: u64) -> Path {
    Path::at(argument(context.as_ptr(), directory)).with_dentry(argument(context.as_ptr(), dentry))
}

#[inline(always)]
fn check_entry(context: &LsmContext, hook: Hook, access: Access, is_empty: impl FnOnce() -> bool) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let mut path = entry(context, 0, 1);
    let verdict = mount_points::refine(&sandbox, evaluate(&sandbox, &mut path, access), is_empty);
    record_or_refuse(&sandbox, hook, verdict, &path, access)
}

#[inline(always)]
fn check_both(sandbox: &Sandbox, hook: Hook, mut paths: [Path; 2]) -> i32 {
    // No paths lie below a regular file, so moving one cannot change what they mean.
    let replaced = paths[1].dentry.inode();
    let only_files =
        paths[0].dentry.inode().kind() == S_IFREG && (replaced.0 == 0 || replaced.kind() == S_IFREG);
    let access = if only_files { Access::Write } else { Access::Replace };
    let mut verdict = evaluate(sandbox, &mut paths[0], access);
    let new_is_refused = verdict.allows();
    if new_is_refused {
        let is_to_new_name = paths[0].dentry.inode().kind() == S_IFDIR && paths[1].dentry.inode().0 == 0;
        let of_new =
            evaluate(sandbox, &mut paths[1], if is_to_new_name { Access::MoveDirectoryTo } else { access });
        // `replay` knows from the rule that the files were in the layer.
        if !of_new.allows() || verdict.rule() != Fixed::ContainerLayer.id() {
            verdict = of_new;
        }
    } else if hook == Hook::Link && verdict.is(Kind::OutsideRoots) {
        verdict = Verdict::refuse(Kind::Expected, verdict.rule());
    }
    if verdict.allows() {
        activity::link_or_rename(sandbox, hook, verdict, &mut paths);
    }
    refuse(sandbox, hook, verdict, &TwoPaths { paths: &paths, new_is_refused })
}
