//! Keeps each sandbox's count of live processes.

use agent_common::{
    hook::Hook,
    limits,
    sandbox::{Charge, FillableMap, Settings},
};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_log_ebpf::warn;

use super::{activity, threads};
use crate::{
    kernel::{self, Task},
    maps::{PROCESSES, SANDBOXES, Shared, counting_failure},
    node,
    runtime::{gvisor, marks},
    sandbox::{Sandbox, tags},
};

/// Makes the task's process count towards the sandbox that it is in now, and towards no other. `arrival` is
/// the hook that saw it fork, move or become the workload, if any did.
#[inline(never)]
pub fn charge(task: Task, arrival: Option<Hook>) {
    let process = task.process_id();
    let sandbox = Sandbox::of(task.cgroup());
    if let Some(charged) = Shared::in_map(&PROCESSES, &process) {
        if let Some(sandbox) = &sandbox
            && (charged.view().sandbox, charged.view().process) == (sandbox.id, task.process())
        {
            // The task iterator met it in the middle of its fork.
            if arrival == Some(Hook::ProcessForked) {
                activity::process(sandbox, Hook::ProcessForked, task);
            }
            return;
        }
        uncharge(process);
    }
    let Some(sandbox) = sandbox else { return };
    if marks::is_monitor_or_helper(task, sandbox.id) {
        return;
    }
    // Nothing limits the processes that gVisor creates for its workload, so they could fill the map.
    if gvisor::is_in_its_cgroup(task) && !marks::is_runtime(task, sandbox.id) {
        return;
    }
    let Some(state) = sandbox.state() else { return };
    let processes = state.part(|state| &mut state.processes);
    if let Some(hook) = arrival {
        sandbox.record_self_test(hook);
    }
    if arrival == Some(Hook::ProcessForked) {
        if sandbox.policy.has(Settings::PROGRAMS) {
            tags::inherit_tags(task.0);
        }
        activity::process(&sandbox, Hook::ProcessForked, task);
    }
    let quota = u64::from(sandbox.policy.max_processes) + limits::AUDITED_EXCESS;
    if sandbox.policy.has(Settings::AUDIT_PROCESS) && processes.get() >= quota {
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
        // No hook saw it fork or move, so it was running before the policy applied.
        Ok(()) if arrival.is_none() && is_running_workload(task, sandbox.id) => {
            let longest = state.part(|state| &mut state.ran_unconfined);
            longest.set(longest.get().max(kernel::now().saturating_sub(task.started())).max(1));
        }
        Ok(()) => {}
        Err(EEXIST) => processes.add(-1),
        // Its exit will go unseen. The count stays too high, which errs towards refusing.
        failure => {
            counting_failure(FillableMap::Processes, failure);
            warn!(
                (),
                "cannot track process {}; it stays in cgroup {}'s count after it exits",
                node::process_id(task),
                sandbox.id
            )
        }
    }
    if task.process_has_exited() {
        uncharge(process);
    } else if task.live_threads() > 1 {
        threads::recount(task.0);
    }
}

/// Whether the task has run as the sandbox's workload. It may go on meanwhile on another CPU, so the checks
/// follow the order of its life: a fork leaves `TASK_NEW` just before `process_born` gives it its mark, and
/// an exit takes the mark away.
#[inline(always)]
fn is_running_workload(task: Task, sandbox: u64) -> bool {
    if !task.has_run() {
        return false;
    }
    kernel::barrier();
    if marks::has_yet_to_start_workload(task, sandbox) {
        return false;
    }
    kernel::barrier();
    !task.process_has_exited()
}

/// Removes an exited process from the count, unless its pid already belongs to another. Returns whether it
/// did.
#[inline(always)]
pub fn uncharge_exited(task: Task) -> bool {
    marks::forget(task);
    let id = task.process_id();
    Shared::in_map(&PROCESSES, &id).is_some_and(|charged| charged.get().process == task.process())
        && uncharge(id)
}

#[inline(never)]
fn uncharge(process: u32) -> bool {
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
