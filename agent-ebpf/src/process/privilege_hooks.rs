//! The hooks on ptrace and bpf(2). They ignore credentials, so root is refused too.

use agent_common::{
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::{Permission, Settings},
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use crate::{
    events::{
        targets::Number,
        violations::{refuse_privilege, refuse_silently},
    },
    kernel::{Task, argument},
    runtime::marks::is_or_becomes_runtime,
    sandbox::{Sandbox, tags},
};

const PTRACE_MODE_ATTACH: u32 = 2;
const PTRACE_MODE_NOAUDIT: u32 = 4;

#[lsm(hook = "ptrace_access_check")]
fn ptrace_access_check(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let (other, mode) = (Task(argument(context.as_ptr(), 0)), argument(context.as_ptr(), 1) as u32);
    if mode & PTRACE_MODE_ATTACH != 0 {
        return check_tracing(&sandbox, Hook::PtraceAccess, other);
    }
    if is_workload(&sandbox, other) {
        return 0;
    }
    // No syscall fails: the kernel only blanks some fields of /proc/PID/stat.
    if mode & PTRACE_MODE_NOAUDIT != 0 {
        return refuse_silently(&sandbox);
    }
    refuse_privilege(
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

/// Whether the task is in the sandbox and is not a runtime. Whoever took a runtime over would have its
/// exemption.
#[inline(always)]
fn is_workload(sandbox: &Sandbox, task: Task) -> bool {
    sandbox.contains(task.cgroup()) && !is_or_becomes_runtime(task, sandbox.id)
}

#[inline(always)]
fn check_tracing(sandbox: &Sandbox, hook: Hook, other: Task) -> i32 {
    let tracee = if hook == Hook::PtraceMe { Task::current() } else { other };
    let rule = match is_workload(sandbox, other) {
        true if !sandbox.policy.permits(Permission::PtraceInside) => Fixed::PtraceDenied,
        true if sandbox.policy.has(Settings::PROGRAMS) && tags::has_tags(tracee.0) == 1 => {
            Fixed::TaggedProcess
        }
        true => return 0,
        false => Fixed::PtraceOutside,
    };
    refuse_privilege(sandbox, hook, Verdict::refuse(Kind::Ptrace, rule.id()), &other)
}

#[lsm(hook = "bpf")]
fn bpf(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let command = argument(context.as_ptr(), 0) as u32;
    refuse_privilege(
        &sandbox,
        Hook::Bpf,
        Verdict::refuse(Kind::Bpf, Fixed::Bpf.id()),
        &Number(command.into()),
    )
}
