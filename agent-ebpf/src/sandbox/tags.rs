//! Tracks which of a policy's listed `programs` each process runs or descends from.
//!
//! A process gets a program's tag when it executes that file, and its children inherit the tag. It loses every tag as
//! soon as it runs a file that the sandbox could have written. Any failure here leaves it with fewer tags.

use agent_common::{
    programs::{NO_PROGRAM, ProgramId, ProgramTags},
    sandbox::FillableMap,
};
use aya_ebpf::bindings::BPF_NOEXIST;

use crate::{
    handover,
    kernel::Task,
    maps::{PROCESS_TAGS, ProcessTags, Shared, counting_failure},
};

#[inline(always)]
pub fn entry_of(task: Task) -> Option<Shared<ProcessTags>> {
    Shared::in_map(&PROCESS_TAGS, &task.process_id()).filter(|entry| entry.view().process == task.process())
}

/// Identifies a thread across its exec, which changes its id if it was not the main one.
#[inline(always)]
fn signature(task: Task) -> u64 {
    task.0 >> 6 << 32
}

#[inline(always)]
fn insert(task: Task, tags: ProgramTags, flags: u32) {
    let entry = ProcessTags { process: task.process(), next: 0, tags };
    counting_failure(FillableMap::ProcessTags, PROCESS_TAGS.insert(task.process_id(), entry, flags.into()));
}

global_function! {
    /// Gives a new process the current one's tags, in place of any that an earlier process with its pid has left.
    pub fn inherit_tags(; child: u64) -> u32 {
        match entry_of(Task::current()).filter(|parent| !parent.view().tags.is_empty()) {
            Some(parent) => insert(Task(child), parent.view().tags, 0),
            None => _ = PROCESS_TAGS.remove(Task(child).process_id()),
        }
        0
    }
}

global_function! {
    /// Removes the current process's tags.
    pub fn drop_tags(;) -> u32 {
        // During an upgrade both sets of programs share the map, and the new one may have another policy.
        if !handover::is_standby() {
            let _ = PROCESS_TAGS.remove(Task::current().process_id());
        }
        0
    }
}

global_function! {
    /// Handles a file that the current process is about to execute, and that the sandbox cannot have written. For a
    /// script, its interpreter follows. The exec may still fail, so the process does not get the tag yet.
    pub fn prepare_tag(; program: ProgramId, is_git_helper: u32) -> u32 {
        let task = Task::current();
        if handover::is_standby() {
            return 0;
        }
        if program != NO_PROGRAM {
            insert(task, ProgramTags::NONE, BPF_NOEXIST);
        }
        let Some(entry) = entry_of(task) else { return 0 };
        if is_git_helper == 0 {
            entry.change(|entry| entry.tags.remove_git());
        }
        entry.part(|entry| &mut entry.next).set(signature(task) | u64::from(program));
        0
    }
}

global_function! {
    /// Gives the current process the tag that `prepare_tag` has found, now that its exec cannot fail.
    pub fn commit_tag(;) -> u32 {
        let task = Task::current();
        let Some(entry) = entry_of(task).filter(|_| !handover::is_standby()) else { return 0 };
        let next = entry.part(|entry| &mut entry.next).get();
        // A tracer could make the program do anything.
        if (next ^ signature(task)) >> 32 != 0 || task.is_traced() {
            return drop_tags();
        }
        if next as ProgramId != NO_PROGRAM {
            entry.change(|entry| entry.tags.add(next as ProgramId));
        }
        0
    }
}

global_function! {
    /// Returns 1 if the task's process has any tag.
    pub fn has_tags(; task: u64) -> u32 {
        entry_of(Task(task)).is_some_and(|entry| !entry.view().tags.is_empty()).into()
    }
}
