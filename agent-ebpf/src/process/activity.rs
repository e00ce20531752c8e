//! Records forks, execs and exits.

use agent_common::{
    hook::Hook,
    limits::{self, ARGUMENT_BYTES},
    record::{self, Text, Violation},
    sandbox::Settings,
};

use crate::{
    events::{
        activity::{EXECUTIONS, PROCESSES, end_of_text, record},
        paths,
    },
    kernel::{self, Execution, Task},
    maps::ScratchBuffer,
    node,
    runtime::{gvisor, marks},
    sandbox::Sandbox,
};

/// Whether the task is the workload's, and not a runtime's or gVisor's own.
#[inline(always)]
fn is_workload(task: Task, sandbox: u64) -> bool {
    !marks::is_runtime(task, sandbox) && !gvisor::is_in_its_cgroup(task)
}

/// Records a fork or an exit.
#[inline(always)]
pub fn process(sandbox: &Sandbox, hook: Hook, task: Task) {
    if sandbox.policy.has(Settings::RECORD_PROCESSES) {
        record_process(sandbox.policy_pointer(), sandbox.id, hook as u32, task.0);
    }
}

global_function! {
    fn record_process(policy: &mut Settings; id: u64, hook: u32, task: u64) -> u32 {
        if !is_workload(Task(task), id) {
            return 0;
        }
        record(&Sandbox { id, policy }, PROCESSES, hook << 16, |scratch| {
            node::describe(Task(task), &mut scratch.record.process);
            scratch.record.number = Task(task).exit_status().into();
            Violation::TEXTS[0]
        })
    }
}

#[inline(always)]
pub fn execution(sandbox: &Sandbox, execution: Execution) {
    if sandbox.policy.has(Settings::RECORD_PROCESSES) {
        record_execution(sandbox.policy_pointer(), sandbox.id, execution.0);
    }
}

struct Arguments {
    next: u64,
    left: u32,
    copied: u32,
}

global_function! {
    fn record_execution(policy: &mut Settings; id: u64, execution: u64) -> u32 {
        let (task, execution) = (Task::current(), Execution(execution));
        record(&Sandbox { id, policy }, EXECUTIONS, (Hook::Executed as u32) << 16, |scratch| {
            let program = task.program().path();
            node::describe(task, &mut scratch.record.process);
            paths::write_program_path(&program, &mut scratch.record.texts[0]);
            let arguments = Arguments { next: execution.first_argument(), left: execution.argument_count(), copied: 0 };
            let state = &mut (arguments, scratch);
            if policy.has(Settings::RECORD_ARGUMENTS) {
                kernel::bounded_loop(limits::ARGUMENTS, state, |(arguments, scratch)| copy_argument(arguments, *scratch) == 1);
            }
            state.1.record.number = if state.0.left > 0 { record::TRUNCATED } else { 0 };
            end_of_text(state.1, 0) + state.0.copied as usize
        })
    }
}

global_function! {
    /// Copies one argument, and returns 1 if there is further to go. It takes one string at a time because
    /// the environment follows the last argument.
    fn copy_argument(arguments: &mut Arguments, scratch: &mut ScratchBuffer;) -> u32 {
        let (path, copied) = (scratch.record.texts[0].length as usize, arguments.copied as usize);
        if arguments.left == 0 || path > Text::CAPACITY || copied >= ARGUMENT_BYTES {
            return 0;
        }
        let start = core::mem::offset_of!(ScratchBuffer, record) + Violation::TEXTS[0] + path + copied;
        // SAFETY: the overflow has space for one argument after the latest start, and any bytes make a valid
        // buffer.
        let buffer = unsafe { &mut *core::ptr::from_mut(scratch).cast::<u8>().add(start).cast::<[u8; ARGUMENT_BYTES]>() };
        let length = kernel::copy_user_string(buffer, arguments.next);
        arguments.copied += length;
        if length == 0 || length as usize == ARGUMENT_BYTES {
            return 0;
        }
        (arguments.next, arguments.left) = (arguments.next + u64::from(length), arguments.left - 1);
        1
    }
}
