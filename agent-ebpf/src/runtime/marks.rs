//! Marks the processes of container runtimes, from their exec outside a sandbox to the exec of the workload
//! inside.

use agent_common::{
    limits,
    runtime::{Exec, Family, Mark},
    sandbox::FillableMap,
};
use aya_log_ebpf::warn;

use super::{gvisor, monitors, programs::family_of};
use crate::{
    kernel::{self, Cgroup, File, Task},
    maps::{MARKS, Shared, USER_MARKS, counting_failure},
    node, sandbox,
};

global_function! {
    /// Updates the mark of a task that has executed a program of `family`. Returns 1 if it still has one.
    pub fn update_on_exec(; task: u64, family: u32) -> u32 {
        let task = Task(task);
        let Some(mark) = entry_of(task) else { return 0 };
        let exec = exec_of(task, task.program(), family);
        // Written in place, because removing an entry can fail.
        mark.change(|mark| {
            mark.follow(&exec, kernel::barrier);
            mark.program = task.program().0;
        });
        if mark.view().is(Family::Gvisor) {
            gvisor::record_start(task);
        }
        if mark.view().family != Family::NONE {
            return 1;
        }
        remove(task);
        0
    }
}

#[inline(always)]
fn exec_of(task: Task, program: File, family: u32) -> Exec {
    Exec {
        family,
        is_sealed_copy: program.path().mount.namespace() != task.mount_namespace(),
        namespaces: task.namespaces(),
        cgroup: task.cgroup().id(),
        session: task.session().0,
        node_session: node::session_id(task),
        mounts: task.mount_namespace().0,
    }
}

global_function! {
    /// Returns 1 if the current task will still have its mark after it has executed this file, which is then not the
    /// workload's.
    pub fn keeps_mark(; file: u64, family: u32) -> u32 {
        let Some(mark) = mark_of(Task::current()) else { return 0 };
        let mut mark = mark.get();
        mark.follow(&exec_of(Task::current(), File(file), family), || ());
        (mark.family != Family::NONE).into()
    }
}

/// The process's entry in `MARKS`, whichever program it runs now.
#[inline(always)]
pub fn entry_of(task: Task) -> Option<Shared<Mark>> {
    Shared::in_map(&MARKS, &task.process_id()).filter(|mark| mark.view().process == task.process())
}

/// The process's mark, if it still runs the program that was marked.
#[inline(always)]
fn mark_of(task: Task) -> Option<Shared<Mark>> {
    entry_of(task).filter(|mark| mark.view().program == task.program().0)
}

/// Marks a runtime that may have started before the programs were attached, as systemd did.
#[inline(always)]
pub fn mark_if_runtime(task: Task) {
    if !task.is_main_thread() || task.program().0 == 0 || mark_of(task).is_some() {
        return;
    }
    if gvisor::awaits_mark(task) {
        begin_mark(task.0, Family::Gvisor as u32);
    } else if sandbox::id_of(task.cgroup()) == 0 {
        begin_mark(task.0, family_of(task.0, task.program().0));
    }
}

global_function! {
    pub fn begin_mark(; task: u64, family: u32) -> u32 {
        let (task, cgroup) = (Task(task), Task(task).cgroup());
        let is_gvisor = family == Family::Gvisor as u32;
        // Any container may have a file at a runtime's path.
        if family == Family::NONE || !(is_gvisor || node::is_in_pid_namespace(task)) {
            return 0;
        }
        // The agent has identified gVisor, which drops its privileges.
        let is_users = !is_gvisor && (task.uid() != 0 || !task.is_in_host_cgroup_namespace());
        if is_users && family == Family::Launcher as u32 {
            return 0;
        }
        let mut mark = Mark {
            process: task.process(),
            program: task.program().0,
            namespaces: task.namespaces(),
            cgroup: cgroup.id(),
            session: task.session().0,
            family,
            is_users: is_users.into(),
            node_pid: node::process_id(task).into(),
            ..Mark::NONE
        };
        // gVisor's mark has no origin: the agent has identified the process, wherever it was started.
        let is_placed_monitor = family == Family::Monitor as u32 && monitors::was_placed_by_engine(task.0) == 1;
        if !is_gvisor && !is_placed_monitor {
            for level in 0..limits::CGROUP_DEPTH {
                mark.origin[level as usize] = ancestor_of(cgroup.0, level + 1);
            }
        }
        store(task, &mark);
        0
    }
}

global_function! {
    fn ancestor_of(; cgroup: u64, depth: u32) -> u32 {
        Cgroup(cgroup).ancestor_id(node::cgroup_level(depth)) as u32
    }
}

/// Any user can run their own code under a mark, as a monitor's runtime or with `LD_PRELOAD`. So they share a
/// quota, and cannot use up the capacity that the host's runtimes need.
#[inline(always)]
fn store(task: Task, mark: &Mark) {
    let process = task.process_id();
    if mark.is_users != 0 && !counting_failure(FillableMap::UserMarks, USER_MARKS.insert(process, 1, 0)) {
        return;
    }
    if !counting_failure(FillableMap::Marks, MARKS.insert(process, mark, 0)) {
        let _ = USER_MARKS.remove(process);
        warn!((), "too many runtimes run at once; process {} is confined like a workload", mark.node_pid);
    }
}

#[inline(always)]
fn remove(task: Task) {
    let process = task.process_id();
    let _ = MARKS.remove(process);
    let _ = USER_MARKS.remove(process);
}

global_function! {
    /// Gives a new process its parent's mark, if forks inherit it. Every new process passes here, so none is
    /// left with the mark of an earlier one with the same pid.
    pub fn pass_mark_to(; child: u64) -> u32 {
        let (parent, child) = (Task::current(), Task(child));
        if let Some(stale) = Shared::in_map(&MARKS, &child.process_id()) {
            stale.change(|mark| mark.family = Family::NONE);
        }
        let Some(parents) = mark_of(parent) else { return 0 };
        if child.cgroup() != parent.cgroup() {
            gvisor::record_arrival(child, Some(parents.view()));
        }
        let mut mark = parents.get();
        (mark.process, mark.forks) = (child.process(), mark.forks.saturating_add(1));
        mark.node_pid = node::process_id(child).into();
        let sandbox = sandbox::id_of(child.cgroup());
        if parents.view().passes_to_forks() && mark.family != Family::NONE && (sandbox == 0 || mark_counts(&raw mut mark, sandbox) == 1) {
            store(child, &mark);
        }
        0
    }
}

/// Handles a task's move to another cgroup.
#[inline(always)]
pub fn record_move(task: Task) {
    match mark_of(task) {
        Some(mark) => gvisor::record_arrival(task, Some(mark.view())),
        None => gvisor::record_arrival(task, None),
    }
}

#[inline(always)]
pub fn is_marked(task: Task) -> bool {
    entry_of(task).is_some_and(|mark| mark.view().family != Family::NONE)
}

#[inline(always)]
pub fn forget(task: Task) {
    if entry_of(task).is_some() {
        remove(task);
    }
}

global_function! {
    fn mark_counts(mark: &mut Mark; sandbox: u64) -> u32 {
        mark.counts_in(sandbox).into()
    }
}

global_function! {
    /// The family of the task's mark, if it has one that exempts it in the sandbox.
    pub fn family_in(; task: u64, sandbox: u64) -> u32 {
        let Some(mark) = mark_of(Task(task)) else { return Family::NONE };
        // A helper may be an unknown runtime, which could run the workload without an exec.
        let has_strayed = mark.view().is(Family::Helper) && !is_in_place(Task(task), mark.view());
        let is_void = has_strayed || mark.view().is(Family::Launcher);
        if !is_void && mark_counts(mark.pointer(), sandbox) == 1 { mark.view().family } else { Family::NONE }
    }
}

#[inline(always)]
fn is_in_place(task: Task, mark: &Mark) -> bool {
    mark.is_in_place(task.cgroup().id(), task.session().0)
}

global_function! {
    /// The family of a monitor, its launcher or a process that runs beside it, even in the middle of an exec.
    /// Otherwise `Family::NONE`. It grants nothing.
    fn family_beside_monitor(; task: u64, sandbox: u64) -> u32 {
        let Some(mark) = entry_of(Task(task)) else { return Family::NONE };
        let family = mark.view().family;
        // A monitor's exec writes the place and then the family.
        kernel::barrier();
        let is_beside = family == Family::Monitor as u32
            || family == Family::Launcher as u32
            || (mark.view().monitor_mounts != 0 && is_in_place(Task(task), mark.view()));
        if is_beside && mark_counts(mark.pointer(), sandbox) == 1 { family } else { Family::NONE }
    }
}

/// Whether the task is a monitor, or a runtime or a helper on the host's side of a monitor's container. It is in
/// the sandbox's cgroup, but to the workload it is a process outside.
#[inline(always)]
pub fn is_on_monitors_side(task: Task, sandbox: u64) -> bool {
    family_beside_monitor(task.0, sandbox) != Family::NONE
}

/// As `is_on_monitors_side`, but false for a runtime, whose process may turn into the workload.
#[inline(always)]
pub fn is_monitor_or_helper(task: Task, sandbox: u64) -> bool {
    let family = family_beside_monitor(task.0, sandbox);
    family == Family::Monitor as u32 || family == Family::Helper as u32 || family == Family::Launcher as u32
}

/// Whether the task is a runtime's process, a monitor or a helper.
#[inline(always)]
pub fn is_runtime(task: Task, sandbox: u64) -> bool {
    family_in(task.0, sandbox) != Family::NONE
}

/// As `is_runtime`, but also in the middle of an exec, for a launcher, for a helper that has left its cgroup and
/// may return, and for a runtime's new child, which others can see before it gets its mark. It gets that before
/// it first runs and before its parent goes on, so the order of the checks leaves no gap.
#[inline(always)]
pub fn is_or_becomes_runtime(task: Task, sandbox: u64) -> bool {
    if !task.leader().has_run() && has_mark(task.parent().0, sandbox) == 1 {
        return true;
    }
    kernel::barrier();
    has_mark(task.0, sandbox) == 1
}

global_function! {
    fn has_mark(; task: u64, sandbox: u64) -> u32 {
        entry_of(Task(task)).is_some_and(|mark| mark_counts(mark.pointer(), sandbox) == 1).into()
    }
}

/// Whether it is a runtime that has not started the workload yet, a monitor or a helper.
#[inline(always)]
pub fn is_setting_up(task: Task, sandbox: u64) -> bool {
    let family = family_in(task.0, sandbox);
    family != Family::NONE && family != Family::Gvisor as u32
}

/// Like `is_setting_up`, but also in the middle of an exec, when the mark still names the old program. It
/// grants nothing.
#[inline(always)]
pub fn has_yet_to_start_workload(task: Task, sandbox: u64) -> bool {
    entry_of(task)
        .is_some_and(|mark| !mark.view().is(Family::Gvisor) && mark_counts(mark.pointer(), sandbox) == 1)
}

#[inline(always)]
pub fn is_gvisor(task: Task, sandbox: u64) -> bool {
    family_in(task.0, sandbox) == Family::Gvisor as u32
}
