//! The hook on exec, which begins or ends a runtime's exemption and records the workload's executions.

use agent_common::{hook::Hook, sandbox::Settings};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use super::{accounting, activity};
use crate::{
    kernel::{Execution, Task, argument},
    runtime::{marks, programs::family_of},
    sandbox::{Sandbox, proxy_listeners, tags},
};

/// Runs past the exec's point of no return, and before the new program's first instruction.
#[lsm(hook = "bprm_committed_creds")]
fn bprm_committed_creds(context: LsmContext) -> i32 {
    let task = Task::current();
    let family = family_of(task.0, task.program().0);
    let was_marked = marks::is_marked(task);
    let is_marked = marks::update_on_exec(task.0, family) == 1;
    match Sandbox::current() {
        Some(sandbox) if is_marked && marks::is_runtime(task, sandbox.id) => {}
        Some(sandbox) => {
            // A monitor's child was not counted.
            if was_marked {
                accounting::charge(task, Some(Hook::Executed));
            }
            sandbox.record_self_test(Hook::Executed);
            if sandbox.policy.has(Settings::PROGRAMS) {
                tags::commit_tag();
            }
            proxy_listeners::prepare(&sandbox);
            activity::execution(&sandbox, Execution(argument(context.as_ptr(), 0)));
        }
        None if is_marked => {}
        None => _ = marks::begin_mark(task.0, family),
    }
    0
}
