//! Counts forks and live processes, and refuses a fork or a thread past its limit.

use core::ffi::c_void;

use agent_common::{
    hook::Hook,
    limits,
    rule::{Fixed, Verdict},
    sandbox::Settings,
    succession::Role,
    violation::Kind,
};
use aya_ebpf::{
    EbpfContext,
    bindings::BPF_NOEXIST,
    macros::{btf_tracepoint, kprobe, lsm},
    programs::{BtfTracePointContext, LsmContext, ProbeContext},
};
use aya_log_ebpf::warn;

use crate::{
    activity, gvisor,
    kernel::{self, Task, argument},
    maps::{Charge, PROCESSES, SANDBOXES, Shared},
    privileges,
    report::{EAGAIN, Number},
    runtimes,
    sandbox::{Sandbox, take_turn},
    succession, threads,
};

const CLONE_THREAD: u64 = 0x1_0000;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

#[lsm(hook = "task_alloc")]
fn task_alloc(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    let flags = argument(context.as_ptr(), 1);
    // It opens no file for writing, so no file hook sees it.
    if flags & CLONE_INTO_CGROUP != 0 {
        return privileges::refuse(
            &sandbox,
            Hook::Fork,
            Verdict::refuse(Kind::Escape, Fixed::OwnCgroup.id()),
            &Number(0),
        );
    }
    // gVisor's processes are not its workload's, and it cannot do without one.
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
        Some(state) if take_turn(state.part(|state| &mut state.fork_window), kernel::now(), rate) => {
            return 0;
        }
        Some(_) => (Fixed::ForksPerSecond, rate),
    };
    let verdict = Verdict::refuse(Kind::ForkLimit, rule.id());
    if sandbox.refuses(Settings::AUDIT_PROCESS, Hook::Fork, verdict, &Number(limit)) { EAGAIN } else { 0 }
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
    if !child().is_main_thread() || sandbox.proves(hook) || succession::role() != Role::Leader {
        return;
    }
    if let Some(totals) = sandbox.totals() {
        totals.part(|tally| &mut tally.forks).add(1);
    }
    if let Some(state) = sandbox.state() {
        state.part(|state| &mut state.tally.forks).add(1);
    }
}

/// The kernel skips a tracing program that it has preempted on the same CPU, as newer ones may at
/// `sched_process_fork`. This tracepoint and the cgroups' fire with interrupts off.
#[btf_tracepoint(function = "sched_wakeup_new")]
fn process_born(context: BtfTracePointContext) -> i32 {
    let child = Task(argument(context.as_ptr(), 0));
    if child.is_main_thread() {
        runtimes::pass_mark_to(child.0);
        charge(child, Some(Hook::ProcessBorn));
    } else {
        threads::recount(child.0);
    }
    0
}

#[btf_tracepoint(function = "cgroup_attach_task")]
fn process_moved(context: BtfTracePointContext) -> i32 {
    let task = Task(argument(context.as_ptr(), 2));
    runtimes::note_move(task);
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
    // Its mark goes with its charge.
    let was_marked = runtimes::is_marked(task);
    if discharge_exited(task)
        && let Some(sandbox) = Sandbox::current()
        && !sandbox.proves(Hook::ProcessExited)
        && !was_marked
    {
        activity::process(&sandbox, Hook::ProcessExited, task);
    }
    0
}

/// Makes up for an exit that was skipped. It comes too late to be the only one, but is never skipped.
#[lsm(hook = "task_free")]
fn task_free(context: LsmContext) -> i32 {
    let task = Task(argument(context.as_ptr(), 0));
    if task.process_has_exited() {
        discharge_exited(task);
        return 0;
    }
    threads::recount(task.0);
    if let Some(sandbox) = Sandbox::current() {
        sandbox.proves(Hook::ProcessFreed);
    }
    0
}

/// The agent runs this over all tasks when policies change, to count and mark those that were there before.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn census(context: *mut c_void) -> i32 {
    let task = Task(argument(context, 1));
    // One that is still being born is about to pass `process_born`.
    if task.0 != 0 && !task.is_new() {
        runtimes::mark_if_runtime(task);
        charge(task, None);
    }
    0
}

/// Makes the task's process count towards the sandbox that it is in now, and towards no other.
/// `arrival` is the hook that saw it come.
#[inline(never)]
fn charge(task: Task, arrival: Option<Hook>) {
    let process = task.process_id();
    let sandbox = Sandbox::of(task.cgroup());
    if let Some(charged) = Shared::in_map(&PROCESSES, &process) {
        if let Some(sandbox) = &sandbox
            && (charged.view().sandbox, charged.view().process) == (sandbox.id, task.process())
        {
            // The census met it in the middle of its fork.
            if arrival == Some(Hook::ProcessBorn) {
                activity::process(sandbox, Hook::ProcessBorn, task);
            }
            return;
        }
        discharge(process);
    }
    let Some(sandbox) = sandbox else { return };
    // Nothing limits those that gVisor makes for its workload, so they could fill the map.
    if gvisor::is_in_its_cgroup(task) && !runtimes::is_runtime(task, sandbox.id) {
        return;
    }
    let Some(state) = sandbox.state() else { return };
    let processes = state.part(|state| &mut state.processes);
    if let Some(hook) = arrival {
        sandbox.proves(hook);
    }
    if arrival == Some(Hook::ProcessBorn) {
        activity::process(&sandbox, Hook::ProcessBorn, task);
    }
    let share = u64::from(sandbox.policy.max_processes) + limits::AUDITED_EXCESS;
    if sandbox.policy.has(Settings::AUDIT_PROCESS) && processes.get() >= share {
        return;
    }
    // Counted first, so that an exit on another CPU cannot take the count below zero.
    processes.add(1);
    const EEXIST: i32 = -17;
    match PROCESSES.insert(
        process,
        Charge { sandbox: sandbox.id, process: task.process(), extra_threads: 0 },
        BPF_NOEXIST.into(),
    ) {
        // No hook saw it come, so it was there before the policy.
        Ok(()) if arrival.is_none() && is_running_workload(task, sandbox.id) => {
            let longest = state.part(|state| &mut state.ran_unconfined);
            longest.set(longest.get().max(kernel::now().saturating_sub(task.started())).max(1));
        }
        Ok(()) => {}
        Err(EEXIST) => processes.add(-1),
        // Its exit will go unseen. The count stays too high, which errs towards refusing.
        Err(_) => {
            warn!((), "cannot track process {}; it counts towards cgroup {} for good", process, sandbox.id)
        }
    }
    if task.process_has_exited() {
        discharge(process);
    } else if task.live_threads() > 1 {
        threads::recount(task.0);
    }
}

/// The task may go on meanwhile on another CPU, so the checks follow the order of its life. A fork leaves
/// `TASK_NEW` just before `process_born` gives it its mark, and an exit takes the mark away.
#[inline(always)]
fn is_running_workload(task: Task, sandbox: u64) -> bool {
    task.has_run() && !runtimes::has_yet_to_start_workload(task, sandbox) && !task.process_has_exited()
}

/// Its id may already be another process's.
#[inline(always)]
fn discharge_exited(task: Task) -> bool {
    runtimes::forget(task);
    let id = task.process_id();
    Shared::in_map(&PROCESSES, &id).is_some_and(|charged| charged.get().process == task.process())
        && discharge(id)
}

#[inline(never)]
fn discharge(process: u32) -> bool {
    let Some(charge) = Shared::in_map(&PROCESSES, &process) else { return false };
    let (sandbox, extra_threads) =
        (charge.view().sandbox, charge.part(|charge| &mut charge.extra_threads).swap(0));
    // Of threads that exit together, only one removes the entry.
    let is_removed = PROCESSES.remove(process).is_ok();
    if let Some(state) = Shared::in_map(&SANDBOXES, &sandbox) {
        state.part(|state| &mut state.extra_threads).add(-extra_threads.cast_signed());
        state.part(|state| &mut state.processes).add(-i64::from(is_removed));
    }
    is_removed
}
