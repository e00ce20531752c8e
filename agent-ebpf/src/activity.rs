//! Records what sandboxes were allowed to do. It has a ring of its own, so that it never costs a violation its record.

use agent_common::{
    files::Access,
    hook::Hook,
    limits::{self, ARGUMENT_BYTES},
    network::{Endpoint, FlowKey, TCP},
    record::{self, Text, Violation},
    rule::{Fixed, NO_RULE, Verdict},
    sandbox::Settings,
    succession::Role,
    violation::Action,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated as helper,
};

use crate::{
    gvisor,
    kernel::{self, Dentry, Execution, Mount, Path, Task},
    lookups,
    maps::{ACTIVITY, DRAFTS, RECORDED_FLOWS, Shared},
    names,
    report::{self, Destination, FileAccess, Target, TwoNames},
    runtimes,
    sandbox::{SECOND, Sandbox, take_turn},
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

/// A runtime's and gVisor's own processes are not the workload's.
#[inline(always)]
fn is_workload(task: Task, sandbox: u64) -> bool {
    !runtimes::is_runtime(task, sandbox) && !gvisor::is_in_its_cgroup(task)
}

/// For a birth or an exit.
#[inline(always)]
pub fn process(sandbox: &Sandbox, hook: Hook, task: Task) {
    if sandbox.policy.has(Settings::RECORD_PROCESSES) {
        record_process(sandbox.policy_pointer(), sandbox.id, hook as u32, task.0);
    }
}

verified_once! {
    fn record_process(policy: &mut Settings; id: u64, hook: u32, task: u64) -> u32 {
        if !is_workload(Task(task), id) {
            return 0;
        }
        record(&Sandbox { id, policy }, PROCESSES, hook << 16, |draft| {
            Task(task).describe(&mut draft.record.process);
            draft.record.number = Task(task).exit_status().into();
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

verified_once! {
    fn record_execution(policy: &mut Settings; id: u64, execution: u64) -> u32 {
        let (task, execution) = (Task::current(), Execution(execution));
        record(&Sandbox { id, policy }, EXECUTIONS, (Hook::Executed as u32) << 16, |draft| {
            let program = task.program().path();
            task.describe(&mut draft.record.process);
            let path = &mut draft.record.texts[0];
            names::spell(&program, path);
            // A memfd has a name, and no folder.
            if path.length == 0 {
                path.length = kernel::copy_string(&mut path.bytes, program.dentry.name());
            }
            let arguments = Arguments { next: execution.first_argument(), left: execution.argument_count(), copied: 0 };
            let state = &mut (arguments, draft);
            if policy.has(Settings::RECORD_ARGUMENTS) {
                kernel::repeat(limits::ARGUMENTS, state, |(arguments, draft)| copy_argument(arguments, *draft) == 1);
            }
            state.1.record.number = if state.0.left > 0 { record::TRUNCATED } else { 0 };
            end_of_text(state.1, 0) + state.0.copied as usize
        })
    }
}

verified_once! {
    /// The environment follows the last argument, so this goes one string at a time. Returns 1 if there is further to go.
    fn copy_argument(arguments: &mut Arguments, draft: &mut Draft;) -> u32 {
        let (path, copied) = (draft.record.texts[0].length as usize, arguments.copied as usize);
        if arguments.left == 0 || path > Text::CAPACITY || copied >= ARGUMENT_BYTES {
            return 0;
        }
        let start = core::mem::offset_of!(Draft, record) + Violation::TEXTS[0] + path + copied;
        // SAFETY: the overflow has room for one argument behind the latest start, and any bytes make a valid draft.
        let room = unsafe { &mut *core::ptr::from_mut(draft).cast::<u8>().add(start).cast::<[u8; ARGUMENT_BYTES]>() };
        let length = kernel::copy_user_string(room, arguments.next);
        arguments.copied += length;
        if length == 0 || length as usize == ARGUMENT_BYTES {
            return 0;
        }
        (arguments.next, arguments.left) = (arguments.next + u64::from(length), arguments.left - 1);
        1
    }
}

/// Devices, pipes and a process's own settings hold nothing that lasts.
#[inline(always)]
fn keeps_files(sandbox: &Sandbox, verdict: Verdict) -> bool {
    sandbox.policy.has(Settings::RECORD_FILES)
        && verdict.rule() != Fixed::Readable.id()
        && verdict.rule() != Fixed::HarmlessDevice.id()
}

#[inline(always)]
pub fn change(sandbox: &Sandbox, hook: Hook, verdict: Verdict, path: &Path) {
    if keeps_files(sandbox, verdict) {
        record_change(sandbox.policy_pointer(), sandbox.id, deed(hook, verdict), path.mount.0, path.dentry.0);
    }
}

verified_once! {
    fn record_change(policy: &mut Settings; id: u64, deed: u32, mount: u64, dentry: u64) -> u32 {
        if runtimes::sets_up(Task::current(), id) {
            return 0;
        }
        let path = Path { mount: Mount(mount), dentry: Dentry(dentry) };
        record(&Sandbox { id, policy }, FILES, deed, |draft| with_target(draft, &FileAccess(&path, Access::Write), 0))
    }
}

/// For a link or a rename.
#[inline(always)]
pub fn new_name(sandbox: &Sandbox, hook: Hook, verdict: Verdict, paths: &mut [Path; 2]) {
    if keeps_files(sandbox, verdict) {
        record_new_name(
            core::ptr::from_mut(paths).cast(),
            sandbox.policy_pointer(),
            sandbox.id,
            deed(hook, verdict),
        );
    }
}

#[repr(C)]
struct Paths([Path; 2]);

verified_once! {
    fn record_new_name(paths: &mut Paths, policy: &mut Settings; id: u64, deed: u32) -> u32 {
        if runtimes::sets_up(Task::current(), id) {
            return 0;
        }
        let target = &TwoNames { paths: &paths.0, new_is_refused: false };
        record(&Sandbox { id, policy }, FILES, deed, |draft| with_target(draft, target, 1))
    }
}

/// `sender` is a socket's cookie, or what stands for one. The proxy tells of its own callers.
#[inline(always)]
pub fn packet(sandbox: &Sandbox, verdict: Verdict, to: &Endpoint, sender: impl FnOnce() -> u64) {
    let is_query = to.protocol != TCP.into() && lookups::is_name_server(to);
    if sandbox.policy.has(Settings::RECORD_NETWORK) && verdict.rule() != Fixed::Proxy.id() && !is_query {
        let to = core::ptr::from_ref(to).cast_mut();
        record_packet(to, sandbox.policy_pointer(), sandbox.id, verdict.rule().into(), sender());
    }
}

/// A packet may leave from a timer, and gVisor sends for all its processes.
#[inline(always)]
fn destination<'a>(sandbox: &Sandbox, to: &'a Endpoint) -> Destination<'a> {
    let task = Task::current();
    Destination { to, sent_by_current: sandbox.contains(task.cgroup()) && !gvisor::is_in_its_cgroup(task) }
}

#[inline(always)]
pub fn answer(sandbox: &Sandbox, peer: &Endpoint, sender: impl FnOnce() -> u64) {
    packet(sandbox, Verdict::allow(Fixed::Answer.id()), peer, sender);
}

const RECORD: u32 = 0;
pub const REFUSAL: u32 = 1;

#[inline(always)]
fn was_noted_lately(flow: &FlowKey, now: u64) -> bool {
    Shared::in_lru(&RECORDED_FLOWS, flow).is_some_and(|at| now < at.get() + limits::SEND_SECONDS * SECOND)
}

verified_once! {
    /// Returns 1 once a minute for each socket, peer and purpose.
    pub fn is_first_lately(peer: &mut Endpoint; sender: u64, purpose: u32) -> u32 {
        let (flow, now) = (&FlowKey { socket_cookie: sender, peer: *peer, own_port: purpose }, kernel::now());
        if was_noted_lately(flow, now) {
            return 0;
        }
        // A failure only means another record.
        let _ = RECORDED_FLOWS.insert(flow, now, 0);
        1
    }
}

/// Whether `packet` would make a record.
#[inline(always)]
pub fn is_due(sandbox: &Sandbox, peer: &mut Endpoint, sender: impl FnOnce() -> u64) -> bool {
    sandbox.policy.has(Settings::RECORD_NETWORK) && was_recorded_lately(peer, sender()) == 0
}

verified_once! {
    fn was_recorded_lately(peer: &mut Endpoint; sender: u64) -> u32 {
        was_noted_lately(&FlowKey { socket_cookie: sender, peer: *peer, own_port: RECORD }, kernel::now()).into()
    }
}

verified_once! {
    fn record_packet(to: &mut Endpoint, policy: &mut Settings; id: u64, rule: u32, sender: u64) -> u32 {
        if is_first_lately(to, sender, RECORD) == 0 {
            return 0;
        }
        let hook = if to.protocol == TCP.into() { Hook::Connect4 } else { Hook::Egress };
        let sandbox = &Sandbox { id, policy };
        record(sandbox, NETWORK, (hook as u32) << 16 | rule, |draft| with_target(draft, &destination(sandbox, to), 0))
    }
}

/// `verdict` is the one on its name, before the policy's `lookups` had its say.
#[inline(always)]
pub fn lookup(
    sandbox: &Sandbox,
    verdict: Verdict,
    server: &Endpoint,
    exchange: &lookups::Exchange,
    skb: *mut __sk_buff,
) {
    if sandbox.policy.has(Settings::RECORD_NETWORK)
        && verdict != lookups::PASSES
        && verdict != lookups::UNFINISHED
    {
        let (server, exchange) =
            (core::ptr::from_ref(server).cast_mut(), core::ptr::from_ref(exchange).cast_mut());
        record_lookup(server, exchange, sandbox.policy_pointer(), skb, verdict.bits());
    }
}

verified_once! {
    fn record_lookup(server: &mut Endpoint, exchange: &mut lookups::Exchange, policy: &mut Settings; skb: *mut __sk_buff, verdict: u32) -> u32 {
        let sandbox = &Sandbox { id: exchange.sandbox, policy };
        let verdict = Some(Verdict::from_bits(verdict)).filter(|verdict| verdict.allows());
        let deed = deed(Hook::Egress, verdict.unwrap_or(Verdict::allow(Fixed::AnyLookup.id())));
        record(sandbox, NETWORK, deed, |draft| {
            with_target(draft, &lookups::Query { skb, exchange, server: destination(sandbox, server) }, 0)
        })
    }
}
