//! Counts a violation, and sends its record if there is room. Neither can change the verdict.

use agent_common::{
    files::Access,
    hook::Hook,
    limits,
    network::Endpoint,
    record::{Untold, Violation},
    rule::Verdict,
    sandbox::{SandboxState, Settings},
    succession::Role,
    violation::{Action, Kind, Loss, Tally},
};
use aya_ebpf::{
    bindings::{BPF_NOEXIST, BPF_RB_AVAIL_DATA},
    helpers::generated as helper,
};

use crate::{
    kernel::{self, Path, Task},
    leases,
    maps::{EVENTS, LOSSES, Shared, UNTOLD, UNTOLD_MADE},
    names, runtimes,
    sandbox::{Sandbox, take_turn},
    succession,
};

pub const EPERM: i32 = -1;
pub const EAGAIN: i32 = -11;
pub const EACCES: i32 = -13;

/// What a violation was aimed at.
pub trait Target {
    const HAS_TWO_TEXTS: bool = false;

    fn describe(&self, record: &mut Violation);
}

pub struct Number(pub u64);
/// Of a Unix socket, in kernel memory. It may hold any byte.
pub struct AbstractName {
    pub name: u64,
    pub length: u32,
}
pub struct FileAccess<'a>(pub &'a Path, pub Access);
pub struct TwoNames<'a> {
    /// The old and the new.
    pub paths: &'a [Path; 2],
    pub new_is_refused: bool,
}
pub struct Destination<'a> {
    pub to: &'a Endpoint,
    /// A packet may leave from a timer, while any task at all is current.
    pub sent_by_current: bool,
}

impl Target for Number {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.number = self.0;
    }
}

impl Target for AbstractName {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        if kernel::copy(&mut record.texts[0].bytes, self.length as usize, self.name) {
            record.texts[0].length = self.length;
        }
    }
}

impl Target for Task {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.number = self.process_id().into();
        record.texts[0].length = kernel::copy_string(&mut record.texts[0].bytes, self.comm());
    }
}

impl Target for FileAccess<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.access = self.1 as u8;
        names::spell(self.0, &mut record.texts[0]);
    }
}

impl Target for TwoNames<'_> {
    const HAS_TWO_TEXTS: bool = true;

    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.refused_text = self.new_is_refused.into();
        names::spell(&self.paths[0], &mut record.texts[0]);
        names::spell(&self.paths[1], &mut record.texts[1]);
    }
}

impl Destination<'_> {
    #[inline(always)]
    pub fn describe_end(&self, record: &mut Violation) {
        record.endpoint = *self.to;
        if !self.sent_by_current {
            record.process.pid = 0;
        }
    }
}

impl Target for Destination<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        self.describe_end(record);
        leases::spell_host(&raw mut record.texts[0], &raw mut record.endpoint.address, record.sandbox);
    }
}

impl Sandbox<'_> {
    /// As `reports`, for an act of the current task that a container runtime may do.
    #[inline(always)]
    pub fn refuses(&self, audit_flag: u64, hook: Hook, verdict: Verdict, target: &impl Target) -> bool {
        runtimes::excuses(self.id, verdict.bits()) == 0 && self.reports(audit_flag, hook, verdict, target)
    }

    /// Reports a refusal. Returns whether to carry it out: not if the policy has `audit_flag`.
    #[inline(always)]
    pub fn reports(&self, audit_flag: u64, hook: Hook, verdict: Verdict, target: &impl Target) -> bool {
        let action = if self.policy.has(audit_flag) { Action::Audited } else { Action::Denied };
        let duty = if self.proves(hook) {
            NO_RECORD
        } else {
            count_violation(self.policy_pointer(), self.id, verdict.bits(), action as u32, hook as u32)
        };
        if duty == RECORD {
            send(self, hook, verdict, action, target);
        }
        action == Action::Denied && duty != NO_REFUSAL
    }

    /// Leaves the action, the process and the target to the caller.
    #[inline(always)]
    pub fn begin(&self, record: &mut Violation, hook: u8, verdict: Verdict) {
        record.time = kernel::now();
        record.sandbox = self.id;
        record.policy = self.policy.key;
        record.policy_name = self.policy.name;
        (record.verdict, record.hook, record.access) = (verdict, hook, Access::Write as u8);
        (record.refused_text, record.number) = (0, 0);
        for text in &mut record.texts {
            (text.length, text.partial, text.served) = (0, 0, 0);
        }
    }
}

const NO_RECORD: u32 = 0;
const RECORD: u32 = 1;
const NO_REFUSAL: u32 = 2;

verified_once! {
    /// Counts it unless another set does, and gives what is left to do.
    fn count_violation(policy: &mut Settings; id: u64, verdict: u32, action: u32, hook: u32) -> u32 {
        // A device has one set's filter at a time. An LSM hook ends at its first refusal, and a cgroup's runs every program.
        let is_alone = hook == Hook::DeviceEgress as u32;
        let is_last = action == Action::Denied as u32 && !(Hook::Egress as u32..=Hook::Sendmsg6 as u32).contains(&hook);
        match succession::role() {
            Role::Heir if !is_alone => return NO_REFUSAL,
            Role::Retired if !is_alone && !is_last => return NO_RECORD,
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
        let is_noise = verdict.is(Kind::Expected) || verdict.is(Kind::SecretProbe) || verdict.is(Kind::Quic);
        if is_within_budget(state, is_noise) {
            return RECORD;
        }
        if is_noise {
            return NO_RECORD;
        }
        lose(Loss::Budget);
        note_untold(sandbox.policy_pointer(), id, verdict.bits(), action);
        NO_RECORD
    }
}

#[inline(always)]
fn count_in(tally: Shared<Tally>, verdict: Verdict, action: u32) {
    let kind = verdict.kind_index();
    if kind < Kind::COUNT {
        tally.part(|tally| &mut tally.violations[kind][action as usize % Action::COUNT]).add(1);
    }
}

static ALL_TOLD: Untold = Untold { since: 0, until: 0, policy_name: [0; _], tally: Tally::ZERO, activity: 0 };

verified_once! {
    /// So that the sandbox's history shows the gap, and a flood hides nothing from the rules that respond.
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
    pub fn note_untold(policy: &mut Settings; sandbox: u64, verdict: u32, action: u32) -> u32 {
        let is_new = UNTOLD.get_ptr(sandbox).is_none() && UNTOLD.insert(sandbox, &ALL_TOLD, BPF_NOEXIST.into()).is_ok();
        let (Some(untold), verdict) = (Shared::in_map(&UNTOLD, &sandbox), Verdict::from_bits(verdict)) else { return 0 };
        if is_new {
            untold.change(|untold| _ = kernel::copy(&mut untold.policy_name, usize::MAX, kernel::address_of(&raw const policy.name)));
            untold.part(|untold| &mut untold.since).set(kernel::now());
            if let Some(made) = Shared::in_array(&UNTOLD_MADE, 0) {
                made.add(1);
            }
        }
        untold.part(|untold| &mut untold.until).set(kernel::now());
        if verdict.allows() {
            untold.part(|untold| &mut untold.activity).add(1);
        }
        count_in(untold.part(|untold| &mut untold.tally), verdict, action);
        0
    }
}

/// Noise gets only the first half, and is not missed.
#[inline(always)]
fn is_within_budget(state: Option<Shared<SandboxState>>, is_noise: bool) -> bool {
    // SAFETY: the pointer is that of a ring buffer map.
    let waiting =
        unsafe { helper::bpf_ringbuf_query((&raw const EVENTS).cast_mut().cast(), BPF_RB_AVAIL_DATA.into()) };
    let is_busy = waiting > limits::EVENT_RING_BYTES as u64 / 2;
    let share = if is_busy { limits::EVENTS_PER_SECOND_WHEN_BUSY } else { limits::EVENTS_PER_SECOND };
    match state {
        Some(state) => take_turn(
            state.part(|state| &mut state.event_window),
            kernel::now(),
            share >> u32::from(is_noise),
        ),
        None => !is_busy,
    }
}

#[inline(always)]
fn lose(loss: Loss) {
    if let Some(losses) = Shared::in_array(&LOSSES, loss as u32) {
        losses.add(1);
    }
}

#[inline(never)]
fn send<T: Target>(sandbox: &Sandbox, hook: Hook, verdict: Verdict, action: Action, target: &T) {
    let length = if T::HAS_TWO_TEXTS { size_of::<Violation>() } else { Violation::WITH_ONE_TEXT };
    let sent = emit_start(length, |record: &mut Violation| {
        sandbox.begin(record, hook as u8, verdict);
        record.action = action as u8;
        Task::current().describe(&mut record.process);
        target.describe(record);
    });
    if !sent {
        lose(Loss::Ring);
        note_untold(sandbox.policy_pointer(), sandbox.id, verdict.bits(), action as u32);
    }
}

/// Fills a record in place. What `fill` leaves alone holds bytes of earlier records.
#[inline(always)]
pub fn emit<R>(fill: impl FnOnce(&mut R)) -> bool {
    emit_start(size_of::<R>(), fill)
}

/// As `emit`, for the first `length` bytes. The verifier refuses a `fill` that touches any other.
#[inline(always)]
fn emit_start<R>(length: usize, fill: impl FnOnce(&mut R)) -> bool {
    // SAFETY: the pointer is that of a ring buffer map. It starts zeroed, and any bytes make a valid record.
    unsafe {
        let entry = helper::bpf_ringbuf_reserve((&raw const EVENTS).cast_mut().cast(), length as u64, 0);
        let Some(record) = entry.cast::<R>().as_mut() else { return false };
        fill(record);
        helper::bpf_ringbuf_submit(entry, 0);
    }
    true
}
