//! Records what sandboxes were allowed to do. It has a ring of its own, so that it never costs a violation its record.

mod files;
mod network;
mod processes;

use agent_common::{
    hook::Hook,
    limits::{self, ARGUMENT_BYTES},
    record::Violation,
    rule::{NO_RULE, Verdict},
    succession::Role,
    violation::Action,
};
use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated as helper,
};

pub use self::{
    files::{change, created, new_name},
    network::{REFUSAL, answer, is_due, is_first_lately, lookup, packet},
    processes::{execution, process},
};
use crate::{
    kernel::{self, Task},
    maps::{ACTIVITY, DRAFTS, Shared},
    report::{self, Target},
    sandbox::{Sandbox, take_turn},
    succession,
};

/// Records vary in length, so each is written here first.
#[repr(C)]
pub struct Draft {
    writers: u64,
    record: Violation,
    /// Arguments begin right behind the path, and may run on into this.
    overflow: [u8; 2 * ARGUMENT_BYTES],
}

const LONGEST: usize = size_of::<Violation>() + 2 * ARGUMENT_BYTES;
/// The agent looks twice a second, and is woken only when this much is waiting.
const WORTH_WAKING: u64 = limits::ACTIVITY_RING_BYTES as u64 / 8;
const PROCESSES: usize = 0;
const FILES: usize = 1;
const NETWORK: usize = 2;
const EXECUTIONS: usize = 3;

/// A hook and the rule that allowed the act, in one argument.
#[inline(always)]
fn deed(hook: Hook, verdict: Verdict) -> u32 {
    (hook as u32) << 16 | u32::from(verdict.rule())
}

#[inline(always)]
fn waiting() -> u64 {
    // SAFETY: the pointer is that of a ring buffer map.
    unsafe { helper::bpf_ringbuf_query((&raw const ACTIVITY).cast_mut().cast(), BPF_RB_AVAIL_DATA.into()) }
}

/// `fill` gives the record's length.
#[inline(always)]
fn record(sandbox: &Sandbox, subject: usize, deed: u32, fill: impl FnOnce(&mut Draft) -> usize) -> u32 {
    if succession::role() != Role::Leader {
        return 0;
    }
    let before = waiting();
    let is_busy = before > limits::ACTIVITY_RING_BYTES as u64 / 2;
    let share = if is_busy { limits::ACTIVITY_PER_SECOND_WHEN_BUSY } else { limits::ACTIVITY_PER_SECOND };
    let window = sandbox.state().map(|state| state.part(|state| &mut state.activity_windows[subject]));
    let mut is_sent = false;
    if window.is_some_and(|window| take_turn(window, kernel::now(), share))
        && let Some(draft) = Shared::on_this_cpu(&DRAFTS, claim_draft())
    {
        draft.change(|draft| {
            sandbox.begin(&mut draft.record, (deed >> 16) as u8, Verdict::allow(deed as u16));
            let length = (kernel::opaque(fill(draft) as u32) as usize).min(LONGEST) as u64;
            let wakes = before < WORTH_WAKING && before + length + 16 > WORTH_WAKING;
            let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
            let (ring, bytes) = ((&raw const ACTIVITY).cast_mut().cast(), (&raw mut draft.record).cast());
            // SAFETY: the length is within the draft.
            is_sent = unsafe { helper::bpf_ringbuf_output(ring, bytes, length, flags.into()) } == 0;
        });
        draft.part(|draft| &mut draft.writers).add(-1);
    }
    if !is_sent {
        report::note_untold(
            sandbox.policy_pointer(),
            sandbox.id,
            Verdict::allow(NO_RULE).bits(),
            Action::Denied as u32,
        );
    }
    0
}

verified_once! {
    /// A program can be preempted, but stays on its CPU. Gives an index past the last if all are taken.
    fn claim_draft(;) -> u32 {
        for index in 0..limits::DRAFTS as u32 {
            if let Some(writers) = Shared::on_this_cpu(&DRAFTS, index).map(|draft| draft.part(|draft| &mut draft.writers)) {
                if writers.fetch_add(1) == 0 {
                    return index;
                }
                writers.add(-1);
            }
        }
        u32::MAX
    }
}

#[inline(always)]
fn end_of_text(draft: &Draft, index: usize) -> usize {
    Violation::TEXTS[index] + draft.record.texts[index].length as usize
}

#[inline(always)]
fn with_target(draft: &mut Draft, target: &impl Target, last_text: usize) -> usize {
    Task::current().describe(&mut draft.record.process);
    target.describe(&mut draft.record);
    end_of_text(draft, last_text)
}
