//! Counts forks and live processes, and refuses a fork or a thread past its limit.

use core::ffi::c_void;

use agent_common::{
    hook::Hook,
    rule::{Fixed, NO_RULE, Verdict},
    sandbox::{Permission, Settings},
    violation::Kind,
};
use aya_ebpf::{
    EbpfContext,
    macros::{btf_tracepoint, kprobe, lsm},
    programs::{BtfTracePointContext, LsmContext, ProbeContext},
};

use super::{
    accounting::{charge, uncharge_exited},
    activity, threads,
};
use crate::{
    events::{
        targets::Number,
        violations::{self, refuse_privilege},
    },
    handover,
    kernel::{self, EAGAIN, Task, argument},
    runtime::{gvisor, marks},
    sandbox::{Sandbox, rate_limit, tags},
};

const CLONE_THREAD: u64 = 0x1_0000;
const CLONE_NEWNS: u64 = 0x2_0000;
const CLONE_NEWUSER: u64 = 0x1000_0000;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

#[lsm(hook = "task_alloc")]
fn task_alloc(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let flags = argument(context.as_ptr(), 1);
    // `CLONE_INTO_CGROUP` opens no file for writing, so no file hook sees it.
    let verdict = if flags & CLONE_INTO_CGROUP != 0 {
        Verdict::refuse(Kind::Escape, Fixed::OwnCgroup.id())
    // seccomp would refuse this without an event. With a mount namespace, the capability check refuses it.
    } else if flags & (CLONE_NEWUSER | CLONE_NEWNS) == CLONE_NEWUSER
        && sandbox.policy.has(Settings::RUN)
        && !sandbox.policy.permits(Permission::MountNested)
    {
        Verdict::refuse(Kind::Mount, Fixed::UserNamespace.id())
    } else {
        Verdict::allow(NO_RULE)
    };
    if !verdict.allows() {
        return refuse_privilege(&sandbox, Hook::Fork, verdict, &Number(0));
    }
    // gVisor's processes are not its workload's, and it fails if one is refused.
    if gvisor::is_in_its_cgroup(Task::current()) {
        return 0;
    }
    let (max_processes, rate) = (sandbox.policy.max_processes.into(), sandbox.policy.forks_per_second.into());
    let (rule, limit) = match sandbox.state() {
        None => (Fixed::TooManySandboxes, 0),
        Some(state) if flags & CLONE_THREAD != 0 => match sandbox.policy.max_threads {
            limit if threads::live_in(state) < limit => return 0,
            limit => (Fixed::MaxThreads, limit),
        },
        Some(state) if state.part(|state| &mut state.processes).get() >= max_processes => {
            (Fixed::MaxProcesses, max_processes)
        }
        Some(state)
            if rate_limit::try_acquire(state.part(|state| &mut state.fork_window), kernel::now(), rate) =>
        {
            return 0;
        }
        Some(_) => (Fixed::ForksPerSecond, rate),
    };
    let verdict = Verdict::refuse(Kind::ForkLimit, rule.id());
    if violations::report_unless_exempt(
        &sandbox,
        Settings::AUDIT_PROCESS,
        Hook::Fork,
        verdict,
        &Number(limit),
    ) {
        EAGAIN
    } else {
        0
    }
}

#[kprobe]
fn fork_kprobe(context: ProbeContext) -> u32 {
    count_fork(Hook::ForkKprobe, || Task(kernel::kprobe_argument(context.as_ptr())));
    0
}

#[btf_tracepoint(function = "sched_wakeup_new")]
fn fork_tracepoint(context: BtfTracePointContext) -> i32 {
    count_fork(Hook::ForkTracepoint, || Task(argument(context.as_ptr(), 0)));
    0
}

#[inline(always)]
fn count_fork(hook: Hook, child: impl FnOnce() -> Task) {
    let Some(sandbox) = Sandbox::current() else { return };
    if !child().is_main_thread() || sandbox.record_self_test(hook) || !handover::is_active() {
        return;
    }
    if let Some(totals) = sandbox.totals() {
        totals.part(|tally| &mut tally.forks).add(1);
    }
    if let Some(state) = sandbox.state() {
        state.part(|state| &mut state.tally.forks).add(1);
    }
}

/// Counts a new process or thread. The kernel skips a tracing program that it has preempted on the same CPU,
/// as newer kernels may at `sched_process_fork`. This tracepoint and those of cgroups fire with interrupts
/// off.
#[btf_tracepoint(function = "sched_wakeup_new")]
fn process_born(context: BtfTracePointContext) -> i32 {
    let child = Task(argument(context.as_ptr(), 0));
    if child.is_main_thread() {
        marks::pass_mark_to(child.0);
        charge(child, Some(Hook::ProcessForked));
    } else {
        threads::recount(child.0);
    }
    0
}

#[btf_tracepoint(function = "cgroup_attach_task")]
fn process_moved(context: BtfTracePointContext) -> i32 {
    let task = Task(argument(context.as_ptr(), 2));
    marks::record_move(task);
    charge(task, Some(Hook::ProcessMoved));
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
fn process_exited(_context: BtfTracePointContext) -> i32 {
    let task = Task::current();
    if !task.process_has_exited() {
        threads::recount(task.0);
        return 0;
    }
    // Read first, as uncharging the process also removes its mark.
    let was_marked = marks::is_marked(task);
    if uncharge_exited(task)
        && let Some(sandbox) = Sandbox::current()
        && !sandbox.record_self_test(Hook::ProcessExited)
    {
        if sandbox.policy.has(Settings::PROGRAMS) {
            tags::drop_tags();
        }
        if !was_marked {
            activity::process(&sandbox, Hook::ProcessExited, task);
        }
    }
    0
}

/// Handles an exit whose tracepoint was skipped. It comes too late to be the only hook on exits.
#[lsm(hook = "task_free")]
fn task_free(context: LsmContext) -> i32 {
    let task = Task(argument(context.as_ptr(), 0));
    if task.process_has_exited() {
        uncharge_exited(task);
        return 0;
    }
    threads::recount(task.0);
    if let Some(sandbox) = Sandbox::current() {
        sandbox.record_self_test(Hook::ProcessFreed);
    }
    0
}

/// The task iterator. The agent runs it when policies change, to count and mark the tasks that were there
/// before.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn census(context: *mut c_void) -> i32 {
    let task = Task(argument(context, 1));
    // A task that is still being forked is about to pass `process_born`.
    if task.0 != 0 && !task.is_new() {
        marks::mark_if_runtime(task);
        charge(task, None);
    }
    0
}
