//! Follows container runtimes from their exec outside a sandbox to that of the workload inside.

use agent_common::{
    capabilities::Call,
    hook::Hook,
    limits,
    rule::Verdict,
    runtime::{Exec, Family, Mark, ProgramKey},
    violation::Kind,
};
use aya_ebpf::{bindings::BPF_NOEXIST, macros::lsm, programs::LsmContext};
use aya_log_ebpf::warn;

use crate::{
    escape_hooks::find_call,
    kernel::{self, Task},
    maps::{GVISORS, MARKS, RUNTIMES, Shared},
    names::{Climb, Progress},
    sandbox::{self, Sandbox},
};

/// It runs past the point of no return, and before the new program's first instruction.
#[lsm(hook = "bprm_committed_creds")]
fn bprm_committed_creds(_context: LsmContext) -> i32 {
    let task = Task::current();
    let family = family_of(task.0);
    if let Some(mark) = mark_of(task) {
        let family = mark.view().family_after(&Exec {
            family,
            is_sealed_copy: task.program().path().mount.namespace() != task.mount_namespace(),
            namespaces: task.namespaces(),
            cgroup: task.cgroup().id(),
        });
        // Written in place, because removing an entry can fail.
        mark.change(|mark| (mark.family, mark.forks) = (family, 0));
        if family != Family::NONE {
            return 0;
        }
        let _ = MARKS.remove(task.process_id());
    }
    match Sandbox::current() {
        Some(sandbox) => _ = sandbox.proves(Hook::Executed),
        None => _ = begin_mark(task.0, family),
    }
    0
}

#[inline(always)]
fn mark_of(task: Task) -> Option<Shared<Mark>> {
    Shared::in_map(&MARKS, &task.process_id()).filter(|mark| mark.view().process == task.process())
}

/// For a task outside every sandbox that may have started before the programs, as systemd did.
#[inline(always)]
pub fn mark_if_runtime(task: Task) {
    if task.is_main_thread() && task.program().0 != 0 && mark_of(task).is_none() {
        begin_mark(task.0, family_of(task.0));
    }
}

verified_once! {
    fn begin_mark(; task: u64, family: u32) -> u32 {
        let (task, cgroup) = (Task(task), Task(task).cgroup());
        // gVisor forks for each process of its workload, which could fill the map.
        if family == Family::NONE || GVISORS.get_ptr(cgroup.id()).is_some() {
            return 0;
        }
        let mut mark = Mark {
            process: task.process(),
            program: task.program().inode().number(),
            namespaces: task.namespaces(),
            cgroup: cgroup.id(),
            family,
            ..Mark::NONE
        };
        for level in 0..limits::CGROUP_DEPTH {
            mark.origin[level as usize] = ancestor_of(cgroup.0, level + 1);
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

struct Search {
    climb: Climb,
    below: u32,
    family: u32,
}

verified_once! {
    /// Goes by the program's path, which holds through an upgrade of the runtime with the agent dead.
    fn family_of(; task: u64) -> u32 {
        let path = Task(task).program().path();
        let search = &mut Search { climb: Climb::from(path.mount.0, path.dentry.0), below: 0, family: Family::NONE };
        kernel::repeat(limits::WALK_STEPS, search, |search| read_component(search) == 1);
        if search.climb.progress == Progress::AtTop { search.family } else { Family::NONE }
    }
}

verified_once! {
    /// Returns 1 if there is further to go. For nearly every program the first name ends it.
    fn read_component(search: &mut Search;) -> u32 {
        if let Some(component) = search.climb.step() {
            let mut key = ProgramKey { below: search.below.into(), name: [0; _] };
            kernel::copy_string(&mut key.name, component.name());
            let Some(step) = Shared::in_map(&RUNTIMES, &key).map(Shared::get) else { return 0 };
            (search.below, search.family) = (step.id, step.family);
        }
        (search.climb.progress == Progress::Climbing).into()
    }
}

verified_once! {
    /// Every new process passes here, so none is left with the mark of an earlier one.
    pub fn pass_mark_to(; child: u64) -> u32 {
        let child = Task(child);
        let Some(parents) = mark_of(Task::current()) else {
            if let Some(stale) = Shared::in_map(&MARKS, &child.process_id()) {
                stale.change(|mark| mark.family = Family::NONE);
            }
            return 0;
        };
        let mut mark = parents.get();
        (mark.process, mark.forks) = (child.process(), mark.forks.saturating_add(1));
        let sandbox = sandbox::id_of(child.cgroup());
        if !note_gvisor(child, &mark) && (sandbox == 0 || mark_counts(&raw mut mark, sandbox) == 1) {
            store(child, &mark);
        }
        0
    }
}

#[inline(always)]
pub fn note_move(task: Task) {
    if let Some(mark) = mark_of(task) {
        note_gvisor(task, mark.view());
    }
}

/// gVisor stays for good, so its exemption goes by the cgroup that it enters, and by its program.
#[inline(always)]
fn note_gvisor(task: Task, mark: &Mark) -> bool {
    let cgroup = task.cgroup().id();
    let has_entered = mark.is(Family::Gvisor) && cgroup != mark.cgroup;
    if has_entered {
        // A failure leaves it confined, and unable to start.
        let _ = GVISORS.insert(cgroup, mark, BPF_NOEXIST.into());
    }
    has_entered
}

#[inline(always)]
pub fn forget(task: Task) {
    if mark_of(task).is_some() {
        let _ = MARKS.remove(task.process_id());
    }
}

verified_once! {
    fn mark_counts(mark: &mut Mark; sandbox: u64) -> u32 {
        mark.counts_in(sandbox).into()
    }
}

verified_once! {
    /// Returns 1 if the task is a runtime that is still setting the sandbox up.
    pub fn sets_up(; task: u64, sandbox: u64) -> u32 {
        mark_of(Task(task)).is_some_and(|mark| mark_counts(mark.pointer(), sandbox) == 1).into()
    }
}

verified_once! {
    /// Returns 1 if the task is gVisor itself. Its workload makes no call to this kernel.
    pub fn is_gvisor(; task: u64, sandbox: u64) -> u32 {
        let Some(mark) = Shared::in_map(&GVISORS, &Task(task).cgroup().id()) else { return 0 };
        let runs_it = mark.view().program == Task(task).program().inode().number();
        (runs_it && mark_counts(mark.pointer(), sandbox) == 1).into()
    }
}

verified_once! {
    /// Returns 1 if the task is any kind of runtime, which no workload may trace or look into.
    pub fn is_runtime(; task: u64, sandbox: u64) -> u32 {
        sets_up(task, sandbox) | is_gvisor(task, sandbox)
    }
}

verified_once! {
    /// Returns 1 if the current task may do what the verdict refuses. Never ask it of a packet.
    pub fn excuses(; sandbox: u64, verdict: u32) -> u32 {
        let (task, verdict) = (Task::current().0, Verdict::from_bits(verdict));
        // gVisor makes and connects sockets only on its workload's behalf.
        if is_gvisor(task, sandbox) == 1 {
            return (!verdict.is(Kind::SocketOther) && !verdict.is(Kind::UnixSocket)).into();
        }
        if sets_up(task, sandbox) == 0 {
            return 0;
        }
        // The runtime's last act opens the workload's program, which must not be a secret.
        let starts_workload = || [Call::Execve as u32, Call::Execveat as u32].contains(&find_call());
        (!(verdict.is(Kind::Secret) && starts_workload())).into()
    }
}
