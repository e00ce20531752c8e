//! Counts a violation, and sends its record if the quota and the ring buffer allow. Neither can change the
//! verdict.

use agent_common::{
    handover::Role,
    hook::{Attach, Hook},
    limits,
    record::{Tag, Violation},
    rule::{Fixed, Verdict},
    sandbox::{SandboxState, Settings},
    violation::{Action, Kind, Loss},
};
use aya_ebpf::{bindings::BPF_RB_AVAIL_DATA, helpers::generated as helper};

use super::{
    counters::{count_in, count_loss},
    dropped::count_dropped,
    header::fill_header,
    targets::Target,
};
use crate::{
    handover,
    kernel::{self, EPERM, Task},
    maps::{EVENTS, Shared, ring_buffer::emit_prefix},
    node,
    runtime::{exemptions, marks::is_runtime},
    sandbox::{Sandbox, rate_limit},
};

/// As `report`, but neither reports nor refuses an operation if the current task is exempt as a container
/// runtime.
#[inline(always)]
pub fn report_unless_exempt(
    sandbox: &Sandbox,
    audit_flag: u64,
    hook: Hook,
    verdict: Verdict,
    target: &impl Target,
) -> bool {
    exemptions::is_exempt(sandbox.id, verdict.bits()) == 0
        && report(sandbox, audit_flag, hook, verdict, target)
}

/// Reports a violation. Returns whether to refuse the operation, which is false if the policy has
/// `audit_flag`.
#[inline(always)]
pub fn report(
    sandbox: &Sandbox,
    audit_flag: u64,
    hook: Hook,
    verdict: Verdict,
    target: &impl Target,
) -> bool {
    let action = if sandbox.policy.has(audit_flag) { Action::Audited } else { Action::Denied };
    let next_step = if sandbox.record_self_test(hook) {
        NO_RECORD
    } else {
        count_violation(sandbox.policy_pointer(), sandbox.id, verdict.bits(), action as u32, hook as u32)
    };
    if next_step == RECORD {
        send(sandbox, hook, verdict, action, target);
    }
    action == Action::Denied && next_step != NO_REFUSAL
}

const NO_RECORD: u32 = 0;
const RECORD: u32 = 1;
const NO_REFUSAL: u32 = 2;

/// Whether each hook is attached to the root cgroup, by the hook's number.
static IS_CGROUP_HOOK: [bool; Hook::COUNT] = {
    let mut table = [false; _];
    let mut index = 0;
    while index < Hook::COUNT {
        let hook = Hook::ALL[index];
        table[hook as usize] =
            matches!(hook.facts().attach, Attach::Egress | Attach::Ingress | Attach::SocketAddress);
        index += 1;
    }
    table
};

global_function! {
    /// Counts a violation, unless another set of programs does so during an upgrade. Returns what is left to
    /// do: `RECORD`, `NO_RECORD` or `NO_REFUSAL`.
    fn count_violation(policy: &mut Settings; id: u64, verdict: u32, action: u32, hook: u32) -> u32 {
        // A device has only one set's filter at a time, so no other set sees this violation.
        let is_alone = hook == Hook::DeviceEgress as u32;
        // An LSM hook ends at its first refusal, so the active set would not see it either. A cgroup hook
        // runs every attached program.
        let is_last = action == Action::Denied as u32 && IS_CGROUP_HOOK.get(hook as usize) != Some(&true);
        match handover::role() {
            Role::Standby if !is_alone => return NO_REFUSAL,
            Role::Draining if !is_alone && !is_last => return NO_RECORD,
            _ => {}
        }
        let (sandbox, verdict) = (Sandbox { id, policy }, Verdict::from_bits(verdict));
        let add_to = |tally| count_in(tally, verdict, action);
        if let Some(totals) = sandbox.totals() {
            add_to(totals);
        }
        let state = sandbox.state();
        if let Some(state) = state {
            add_to(state.part(|state| &mut state.tally));
        }
        if Kind::ROUTINE.iter().any(|&kind| verdict.is(kind)) {
            return NO_RECORD;
        }
        let is_noise = verdict.is(Kind::Expected) || verdict.is(Kind::SecretProbe) || verdict.is(Kind::NetworkNoise);
        if is_within_budget(state, is_noise) {
            return RECORD;
        }
        if is_noise {
            return NO_RECORD;
        }
        count_loss(Loss::Budget);
        count_dropped(sandbox.policy_pointer(), id, verdict.bits(), action);
        NO_RECORD
    }
}

/// Whether the sandbox's rate budget allows another record. Noise may use only the first half of it, and is
/// not counted as dropped.
#[inline(always)]
fn is_within_budget(state: Option<Shared<SandboxState>>, is_noise: bool) -> bool {
    // SAFETY: the pointer is that of a ring buffer map.
    let backlog =
        unsafe { helper::bpf_ringbuf_query((&raw const EVENTS).cast_mut().cast(), BPF_RB_AVAIL_DATA.into()) };
    let is_busy = backlog > limits::EVENT_BUFFER_BYTES as u64 / 2;
    let quota = if is_busy { limits::EVENTS_PER_SECOND_WHEN_BUSY } else { limits::EVENTS_PER_SECOND };
    match state {
        Some(state) => rate_limit::try_acquire(
            state.part(|state| &mut state.event_window),
            kernel::now(),
            quota >> u32::from(is_noise),
        ),
        None => !is_busy,
    }
}

#[inline(never)]
fn send<T: Target>(sandbox: &Sandbox, hook: Hook, verdict: Verdict, action: Action, target: &T) {
    let length = if T::HAS_TWO_TEXTS { size_of::<Violation>() } else { Violation::WITH_ONE_TEXT };
    let sent = emit_prefix(length, |record: &mut Violation| {
        fill_header(sandbox, record, Tag::Violation, hook as u8, verdict);
        record.action = action as u8;
        node::describe(Task::current(), &mut record.process);
        target.describe(record);
    });
    if !sent {
        count_loss(Loss::Ring);
        count_dropped(sandbox.policy_pointer(), sandbox.id, verdict.bits(), action as u32);
    }
}

/// Reports an operation that was refused because the sandbox is isolated, which audit mode does not lift.
#[inline(always)]
pub fn report_isolated(sandbox: &Sandbox, hook: Hook, kind: Kind, target: &impl Target) {
    const NEVER_AUDITED: u64 = 0;
    report(sandbox, NEVER_AUDITED, hook, Verdict::refuse(kind, Fixed::Isolated.id()), target);
}

/// The hook's result for a permission check that fails no syscall, and so is not a violation.
#[inline(always)]
pub fn refuse_silently(sandbox: &Sandbox) -> i32 {
    if sandbox.policy.has(Settings::AUDIT_PROCESS) || is_runtime(Task::current(), sandbox.id) {
        0
    } else {
        EPERM
    }
}

/// Reports a violation of the policy's `process` section, and returns the hook's result.
#[inline(always)]
pub fn refuse_privilege(sandbox: &Sandbox, hook: Hook, verdict: Verdict, target: &impl Target) -> i32 {
    if report_unless_exempt(sandbox, Settings::AUDIT_PROCESS, hook, verdict, target) { EPERM } else { 0 }
}
