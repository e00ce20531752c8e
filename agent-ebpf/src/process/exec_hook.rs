//! The hook on exec, which begins or ends a runtime's exemption and records the workload's executions.

use agent_common::hook::Hook;
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use super::activity;
use crate::{
    kernel::{Execution, Task, argument},
    runtime::{marks, programs::family_of},
    sandbox::Sandbox,
};

/// Runs past the exec's point of no return, and before the new program's first instruction.
#[lsm(hook = "bprm_committed_creds")]
fn bprm_committed_creds(context: LsmContext) -> i32 {
    let task = Task::current();
    let family = family_of(task.0);
    if marks::update_on_exec(task, family) {
        return 0;
    }
    match Sandbox::current() {
        Some(sandbox) => {
            sandbox.record_self_test(Hook::Executed);
            activity::execution(&sandbox, Execution(argument(context.as_ptr(), 0)));
        }
        None => _ = marks::begin_mark(task.0, family),
    }
    0
}
