//! Follows container runtimes from their exec outside a sandbox to that of the workload inside.

use agent_common::{
    capabilities::Call,
    hook::Hook,
    limits,
    rule::{Fixed, Verdict},
    runtime::{Exec, Family, Mark},
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};
use aya_log_ebpf::warn;

use crate::{
    activity,
    escape_hooks::find_call,
    gvisor,
    kernel::{self, Execution, Task, argument},
    maps::{MARKS, Shared},
    programs::family_of,
    sandbox::{self, Sandbox},
};

/// It runs past the point of no return, and before the new program's first instruction.
#[lsm(hook = "bprm_committed_creds")]
fn bprm_committed_creds(context: LsmContext) -> i32 {
    let task = Task::current();
    let family = family_of(task.0);
    if let Some(mark) = entry_of(task) {
        let family = mark.view().family_after(&Exec {
            family,
            is_sealed_copy: task.program().path().mount.namespace() != task.mount_namespace(),
            namespaces: task.namespaces(),
            cgroup: task.cgroup().id(),
        });
        // Written in place, because removing an entry can fail.
        mark.change(|mark| (mark.family, mark.forks, mark.program) = (family, 0, task.program().0));
        if family == Family::Gvisor as u32 {
            gvisor::note_start(task);
        }
        if family != Family::NONE {
            return 0;
        }
        let _ = MARKS.remove(task.process_id());
    }
    match Sandbox::current() {
        Some(sandbox) => {
            sandbox.proves(Hook::Executed);
            activity::execution(&sandbox, Execution(argument(context.as_ptr(), 0)));
        }
        None => _ = begin_mark(task.0, family),
    }
    0
}

#[lsm(hook = "task_prctl")]
fn task_prctl(context: LsmContext) -> i32 {
    const PR_SET_NAME: u32 = 15;
    if context.arg::<u32>(0) != PR_SET_NAME {
        return 0;
    }
    if let Some(mark) = entry_of(Task::current()).filter(|mark| mark.view().is(Family::Crun)) {
        mark.change(|mark| mark.family = Family::NONE);
    } else if let Some(sandbox) = Sandbox::current() {
        sandbox.proves(Hook::Renamed);
    }
    0
}

#[inline(always)]
fn entry_of(task: Task) -> Option<Shared<Mark>> {
    Shared::in_map(&MARKS, &task.process_id()).filter(|mark| mark.view().process == task.process())
}

#[inline(always)]
fn mark_of(task: Task) -> Option<Shared<Mark>> {
    entry_of(task).filter(|mark| mark.view().program == task.program().0)
}

/// For a task that may have started before the programs, as systemd did.
#[inline(always)]
pub fn mark_if_runtime(task: Task) {
    if !task.is_main_thread() || task.program().0 == 0 || mark_of(task).is_some() {
        return;
    }
    if gvisor::awaits_mark(task) {
        begin_mark(task.0, Family::Gvisor as u32);
    } else if sandbox::id_of(task.cgroup()) == 0 {
        begin_mark(task.0, family_of(task.0));
    }
}

verified_once! {
    fn begin_mark(; task: u64, family: u32) -> u32 {
        let (task, cgroup) = (Task(task), Task(task).cgroup());
        let is_gvisor = family == Family::Gvisor as u32;
        // Any container may have a file at a runtime's path.
        if family == Family::NONE || !(is_gvisor || task.is_in_host_pid_namespace()) {
            return 0;
        }
        let mut mark = Mark {
            process: task.process(),
            program: task.program().0,
            namespaces: task.namespaces(),
            cgroup: cgroup.id(),
            family,
            ..Mark::NONE
        };
        // The agent vouches for that one, wherever it came from.
        if !is_gvisor {
            for level in 0..limits::CGROUP_DEPTH {
                mark.origin[level as usize] = ancestor_of(cgroup.0, level + 1);
            }
        }
        store(task, &mark);
        0
    }
}

verified_once! {
    fn ancestor_of(; cgroup: u64, level: u32) -> u32 {
        kernel::Cgroup(cgroup).ancestor_id(level) as u32
    }
}

#[inline(always)]
fn store(task: Task, mark: &Mark) {
    if MARKS.insert(task.process_id(), mark, 0).is_err() {
        warn!((), "too many runtimes run at once; process {} is confined like a workload", task.process_id());
    }
}

verified_once! {
    /// Every new process passes here, so none is left with the mark of an earlier one.
    pub fn pass_mark_to(; child: u64) -> u32 {
        let (parent, child) = (Task::current(), Task(child));
        if let Some(stale) = Shared::in_map(&MARKS, &child.process_id()) {
            stale.change(|mark| mark.family = Family::NONE);
        }
        let Some(parents) = mark_of(parent) else { return 0 };
        if child.cgroup() != parent.cgroup() {
            gvisor::note_arrival(child, Some(parents.view()));
        }
        let mut mark = parents.get();
        (mark.process, mark.forks) = (child.process(), mark.forks.saturating_add(1));
        let sandbox = sandbox::id_of(child.cgroup());
        if parents.view().passes_to_forks() && mark.family != Family::NONE && (sandbox == 0 || mark_counts(&raw mut mark, sandbox) == 1) {
            store(child, &mark);
        }
        0
    }
}

#[inline(always)]
pub fn note_move(task: Task) {
    match mark_of(task) {
        Some(mark) => gvisor::note_arrival(task, Some(mark.view())),
        None => gvisor::note_arrival(task, None),
    }
}

#[inline(always)]
pub fn is_marked(task: Task) -> bool {
    entry_of(task).is_some_and(|mark| mark.view().family != Family::NONE)
}

#[inline(always)]
pub fn forget(task: Task) {
    if entry_of(task).is_some() {
        let _ = MARKS.remove(task.process_id());
    }
}

verified_once! {
    fn mark_counts(mark: &mut Mark; sandbox: u64) -> u32 {
        mark.counts_in(sandbox).into()
    }
}

verified_once! {
    /// The family of the task's mark, if it has one that counts in the sandbox.
    pub fn family_in(; task: u64, sandbox: u64) -> u32 {
        match mark_of(Task(task)) {
            Some(mark) if mark_counts(mark.pointer(), sandbox) == 1 => mark.view().family,
            _ => Family::NONE,
        }
    }
}

/// No workload may trace such a task, or look into it.
#[inline(always)]
pub fn is_runtime(task: Task, sandbox: u64) -> bool {
    family_in(task.0, sandbox) != Family::NONE
}

/// Whether it is a runtime that has not started the workload yet.
#[inline(always)]
pub fn sets_up(task: Task, sandbox: u64) -> bool {
    let family = family_in(task.0, sandbox);
    family != Family::NONE && family != Family::Gvisor as u32
}

/// Like `sets_up`, but also in the middle of an exec, when the mark still names the old program. It grants nothing.
#[inline(always)]
pub fn has_yet_to_start_workload(task: Task, sandbox: u64) -> bool {
    entry_of(task)
        .is_some_and(|mark| !mark.view().is(Family::Gvisor) && mark_counts(mark.pointer(), sandbox) == 1)
}

verified_once! {
    /// Returns 1 if the current task may do what the verdict refuses. Never ask it of a packet.
    pub fn excuses(; sandbox: u64, verdict: u32) -> u32 {
        let (family, verdict) = (family_in(Task::current().0, sandbox), Verdict::from_bits(verdict));
        if family == Family::Gvisor as u32 {
            return (!is_on_workloads_behalf(verdict)).into();
        }
        // The runtime's last act opens the workload's program, which must not be a secret.
        let starts_workload = || [Call::Execve as u32, Call::Execveat as u32].contains(&find_call());
        (family != Family::NONE && !((verdict.is(Kind::Secret) || verdict.is(Kind::SecretProbe)) && starts_workload())).into()
    }
}

/// gVisor reaches sockets only for its workload, and its own files have been let through by now.
#[inline(always)]
fn is_on_workloads_behalf(verdict: Verdict) -> bool {
    const KINDS: [Kind; 7] = [
        Kind::Secret,
        Kind::SecretProbe,
        Kind::ReadOnly,
        Kind::OutsideRoots,
        Kind::Expected,
        Kind::SocketOther,
        Kind::UnixSocket,
    ];
    let is_about_device =
        [Fixed::DeviceNode, Fixed::UnknownIoctl].iter().any(|rule| verdict.rule() == rule.id());
    KINDS.iter().any(|&kind| verdict.is(kind)) || (verdict.is(Kind::FileOther) && !is_about_device)
}
