//! Applies to a socket the network rules that are only for certain `programs`.
//!
//! A packet may leave while any task is current. So the hooks on `connect` and `sendmsg` choose the program whose rules
//! apply, and leave it in socket storage.

use agent_common::{
    limits,
    network::Endpoint,
    programs::{NO_PROGRAM, ProgramId, ProgramTags},
    sandbox::Settings,
};
use aya_ebpf::bindings::{__sk_buff, bpf_sock_addr};

use super::verdicts::evaluate;
use crate::{
    handover,
    kernel::Task,
    maps::{SOCKET_TAGS, Shared, SocketTags},
    packet::skb::Skb,
    sandbox::{Sandbox, tags},
};

/// The sandbox with the rules of the current process's program, if one of them allows the destination.
#[inline(always)]
pub fn for_destination<'a>(
    sandbox: Sandbox<'a>,
    to: &mut Endpoint,
    context: *mut bpf_sock_addr,
) -> Sandbox<'a> {
    if !sandbox.policy.has(Settings::PROGRAMS) {
        return sandbox;
    }
    let program = choose_program(to, sandbox.policy_pointer(), context, sandbox.id);
    sandbox.for_program(program)
}

/// The sandbox with the rules that `for_destination` chose for a packet's socket.
#[inline(always)]
pub fn for_packet(sandbox: Sandbox<'_>, skb: Skb) -> Sandbox<'_> {
    if sandbox.policy.has(Settings::PROGRAMS) { sandbox.for_program(chosen_program(skb.0)) } else { sandbox }
}

global_function! {
    fn chosen_program(; context: *mut __sk_buff) -> u32 {
        let stored = Skb::<0>(context).full_sock().and_then(|sock| Shared::in_socket(&SOCKET_TAGS, sock));
        stored.map_or(NO_PROGRAM, |stored| stored.view().chosen)
    }
}

global_function! {
    fn choose_program(to: &mut Endpoint, policy: &mut Settings; context: *mut bpf_sock_addr, sandbox: u64) -> u32 {
        let tags = tags::entry_of(Task::current()).map_or(ProgramTags::NONE, |entry| entry.view().tags);
        let mut chosen = NO_PROGRAM;
        for index in 0..limits::TAGS_PER_PROCESS {
            if tags.ids[index] != NO_PROGRAM && allows_program(to, policy, sandbox, tags.ids[index]) == 1 {
                chosen = tags.ids[index];
                break;
            }
        }
        // SAFETY: this is the program's context, and the verifier tracks its socket.
        let Some(sock) = (unsafe { (*context).__bindgen_anon_1.sk.as_ref() }) else { return NO_PROGRAM };
        let stored = match tags.is_empty() {
            true => Shared::in_socket(&SOCKET_TAGS, sock),
            false => Shared::create_in_socket(&SOCKET_TAGS, sock),
        };
        // During an upgrade both sets of programs share the storage, and the new one lacks the DNS cache at first.
        if let Some(stored) = stored.filter(|_| handover::is_active()) {
            stored.change(|stored| *stored = SocketTags { tags, chosen });
        }
        chosen
    }
}

global_function! {
    fn allows_program(to: &mut Endpoint, policy: &mut Settings; id: u64, program: ProgramId) -> u32 {
        let sandbox = Sandbox { id, policy }.for_program(program);
        // Linux 6.1 takes no argument of a global function as a map's key.
        let to = *to;
        // A reload may have removed the program from the policy.
        (sandbox.policy.key != policy.key && evaluate(&sandbox, &to).allows()).into()
    }
}
