//! The hooks on ptrace, bpf(2) and mounting. They ask for no credentials, so root is refused too.

use agent_common::{
    files::Access,
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use crate::{
    kernel::{FileSystem, Mount, Path, Task, argument},
    report::{EPERM, FileAccess, Name, Number, Target},
    sandbox::Sandbox,
};

const PTRACE_MODE_ATTACH: u32 = 2;
const PTRACE_MODE_NOAUDIT: u32 = 4;
const MOUNT_DENIED: Verdict = Verdict::refuse(Kind::Mount, Fixed::MountDenied.id());

#[inline(always)]
fn refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, target: &impl Target) -> i32 {
    if sandbox.refuses(Settings::AUDIT_PROCESS, hook, verdict, target) { EPERM } else { 0 }
}

#[lsm(hook = "ptrace_access_check")]
fn ptrace_access_check(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let (other, mode) = (Task(argument(context.as_ptr(), 0)), argument(context.as_ptr(), 1) as u32);
    if mode & PTRACE_MODE_ATTACH != 0 {
        return check_tracing(&sandbox, Hook::PtraceAccess, other);
    }
    if sandbox.contains(other.cgroup()) {
        return 0;
    }
    // No call fails: the kernel only blanks some fields of /proc/PID/stat.
    if mode & PTRACE_MODE_NOAUDIT != 0 {
        return if sandbox.policy.has(Settings::AUDIT_PROCESS) { 0 } else { EPERM };
    }
    refuse(
        &sandbox,
        Hook::PtraceAccess,
        Verdict::refuse(Kind::ProcessPeek, Fixed::PtraceOutside.id()),
        &other,
    )
}

#[lsm(hook = "ptrace_traceme")]
fn ptrace_traceme(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    check_tracing(&sandbox, Hook::PtraceMe, Task(argument(context.as_ptr(), 0)))
}

#[inline(always)]
fn check_tracing(sandbox: &Sandbox, hook: Hook, other: Task) -> i32 {
    let rule = match sandbox.contains(other.cgroup()) {
        true if sandbox.policy.has(Settings::PTRACE_INSIDE) => return 0,
        true => Fixed::PtraceDenied,
        false => Fixed::PtraceOutside,
    };
    refuse(sandbox, hook, Verdict::refuse(Kind::Ptrace, rule.id()), &other)
}

#[lsm(hook = "bpf")]
fn bpf(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let command = argument(context.as_ptr(), 0) as u32;
    refuse(&sandbox, Hook::Bpf, Verdict::refuse(Kind::Bpf, Fixed::Bpf.id()), &Number(command.into()))
}

#[lsm(hook = "sb_mount")]
fn sb_mount(context: LsmContext) -> i32 {
    /// Bind, move and the four kinds of propagation: those that touch no superblock.
    const ONLY_THE_TREE: u64 = 0x1000 | 0x2000 | 0x1e_0000;
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let outcome = refuse_mount(&sandbox, Hook::Mount, Path::at(argument(context.as_ptr(), 1)));
    if outcome == 0
        && argument(context.as_ptr(), 3) & ONLY_THE_TREE == 0
        && let Some(state) = sandbox.state()
    {
        state.part(|state| &mut state.mounting_thread).set(Task::current().thread_id().into());
    }
    outcome
}

#[lsm(hook = "sb_umount")]
fn sb_umount(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let mount = Mount::containing(argument(context.as_ptr(), 0));
    refuse_mount(&sandbox, Hook::Unmount, Path { mount, dentry: mount.root() })
}

#[lsm(hook = "sb_pivotroot")]
fn sb_pivotroot(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    refuse_mount(&sandbox, Hook::PivotRoot, Path::at(argument(context.as_ptr(), 1)))
}

#[lsm(hook = "move_mount")]
fn move_mount(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    refuse_mount(&sandbox, Hook::MoveMount, Path::at(argument(context.as_ptr(), 1)))
}

#[lsm(hook = "sb_kern_mount")]
fn sb_kern_mount(context: LsmContext) -> i32 {
    refuse_superblock(&context, Hook::NewFileSystem)
}

#[lsm(hook = "sb_remount")]
fn sb_remount(context: LsmContext) -> i32 {
    refuse_superblock(&context, Hook::Remount)
}

#[inline(always)]
fn refuse_mount(sandbox: &Sandbox, hook: Hook, point: Path) -> i32 {
    refuse(sandbox, hook, MOUNT_DENIED, &FileAccess(&point, Access::Write))
}

/// fsconfig(2) passes only these hooks. An audited mount(2) passes them second, and counts once.
#[inline(always)]
fn refuse_superblock(context: &LsmContext, hook: Hook) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    if sandbox.policy.has(Settings::AUDIT_PROCESS)
        && let Some(state) = sandbox.state()
    {
        let mounting = state.part(|state| &mut state.mounting_thread);
        if mounting.get() == Task::current().thread_id().into() {
            mounting.set(0);
            return 0;
        }
    }
    refuse(&sandbox, hook, MOUNT_DENIED, &Name(FileSystem(argument(context.as_ptr(), 0)).type_name()))
}
