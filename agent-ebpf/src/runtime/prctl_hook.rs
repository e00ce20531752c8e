//! Ends crun's exemption when it renames itself with `PR_SET_NAME`.

use agent_common::{hook::Hook, runtime::Family};
use aya_ebpf::{macros::lsm, programs::LsmContext};

use super::marks;
use crate::{kernel::Task, sandbox::Sandbox};

#[lsm(hook = "task_prctl")]
fn task_prctl(context: LsmContext) -> i32 {
    const PR_SET_NAME: u32 = 15;
    if context.arg::<u32>(0) != PR_SET_NAME {
        return 0;
    }
    if let Some(mark) = marks::entry_of(Task::current()).filter(|mark| mark.view().is(Family::Crun)) {
        mark.change(|mark| mark.family = Family::NONE);
    } else if let Some(sandbox) = Sandbox::current() {
        sandbox.record_self_test(Hook::Renamed);
    }
    0
}
