//! Recognises connections to Paddock's proxy, and records for the proxy which sandbox each comes from.

use agent_common::{
    hosts, limits,
    network::{Address, Endpoint, TCP},
    proxy::{ProxyConnection, ProxyConnectionKey},
    rule::{Fixed, Verdict},
    sandbox::Settings,
};
use aya_ebpf::bindings::{__sk_buff, BPF_NOEXIST, bpf_sock};

use super::sockets;
use crate::{
    dns::{cache, resolvers},
    handover,
    kernel::Task,
    maps::{CALLS, PROXIES, PROXY_LISTENERS, REDIRECT_PORT, REDIRECTS, SOCKET_TAGS, Shared},
    node,
    packet::{
        routes::evaluate_in_table,
        skb::{NO_ENDPOINT, Skb},
    },
    runtime::gvisor,
    sandbox::{self, Sandbox, proxy_listeners, quota::is_within_rate_budget},
};

pub const OPEN: Verdict = Verdict::allow(Fixed::Proxy.id());
static NO_CONNECTION: ProxyConnection = ProxyConnection::NONE;

#[inline(always)]
pub fn listens_at(to: &Endpoint) -> bool {
    PROXIES.get_ptr(to).is_some()
}

#[inline(always)]
fn transparent_port() -> u16 {
    Shared::in_array(&REDIRECT_PORT, 0).map_or(0, |port| port.get() as u16)
}

/// The transparent proxy's listener for connections to this address.
#[inline(always)]
pub fn listener_for(to: &Address) -> Endpoint {
    let address = if to.is_v4() { Address::V4_LOOPBACK } else { Address::V6_LOOPBACK };
    Endpoint { address, port: transparent_port(), protocol: TCP.into() }
}

/// Whether a TCP connection to `to` must be redirected. It must if any name that resolved to the address needs the
/// proxy, as the SNI comes too late to choose. The proxy relays connections for the other names.
#[inline(always)]
pub fn is_needed_for(sandbox: &Sandbox, to: &Endpoint) -> bool {
    sandbox.policy.has(Settings::PROXY)
        && needs_redirect(core::ptr::from_ref(to).cast_mut(), sandbox.policy_pointer(), sandbox.id) == 1
}

global_function! {
    fn needs_redirect(to: &mut Endpoint, policy: &mut Settings; sandbox: u64) -> u32 {
        if transparent_port() == 0 || handover::is_standby() || resolvers::is_name_server(to) {
            return 0;
        }
        let now = cache::seconds();
        for slot in 0..limits::NAMES_PER_ADDRESS as u32 {
            let of_host = cache::table_of(&raw mut to.address, policy, sandbox, slot, now);
            let verdict = hosts::verdict(policy.key, of_host, |table| evaluate_in_table(table, to));
            if verdict.is_some_and(|verdict| verdict.rule() == Fixed::OnlyByProxy.id()) {
                return 1;
            }
        }
        // The address of a name in /etc/hosts has no DNS cache entry.
        (evaluate_in_table(policy.key, to).rule() == Fixed::OnlyByProxy.id()).into()
    }
}

/// Keeps a redirected socket's destination for its SYN. Returns false if there is no memory for it.
#[inline(always)]
pub fn remember_original(sock: &bpf_sock, to: &Endpoint) -> bool {
    Shared::create_in_socket(&REDIRECTS, sock).map(|original| original.change(|it| *it = *to)).is_some()
}

global_function! {
    /// Returns 1 if the transparent proxy listens in the packet's network namespace, and otherwise asks for that.
    /// Someone else may have the port, such as a local user while the daemon is down.
    pub fn is_listening(listener: &mut Endpoint; context: *mut __sk_buff, sandbox: u64) -> u32 {
        if sockets::inspect_listener(context, listener, |sock| Shared::in_socket(&PROXY_LISTENERS, sock).is_some()) {
            return 1;
        }
        proxy_listeners::request_listener(sandbox);
        0
    }
}

/// Handles a socket's SYN to the proxy. Returns false if it must be dropped, so that TCP sends it again: a client
/// then waits for a proxy that is starting, where it would otherwise be refused.
#[inline(always)]
pub fn admit(sandbox: &Sandbox, skb: Skb, from: &mut Endpoint, to: &mut Endpoint, sequence: u32) -> bool {
    let is_transparent = to.address.is_loopback() && to.port == transparent_port();
    let is_admitted = if is_transparent {
        handover::is_standby()
            || (is_listening(to, skb.0, sandbox.id) == 1
                && register_socket(from, skb.0, sequence, sandbox.id) == 1)
    } else {
        // If the entry is lost, the proxy refuses the connection.
        register_connection(from, sequence, sandbox.id);
        true
    };
    if is_admitted && sandbox.policy.has(Settings::PROGRAMS) {
        register_programs(from, skb.0, sequence, sandbox.id);
    }
    is_admitted
}

global_function! {
    /// Adds to a SYN's entry the listed programs of the process that connected.
    fn register_programs(from: &mut Endpoint; context: *mut __sk_buff, sequence: u32, sandbox: u64) -> u32 {
        if let Some(sock) = Skb::<0>(context).full_sock()
            && let Some(stored) = Shared::in_socket(&SOCKET_TAGS, sock)
            && let Some(entry) = Shared::in_lru(&CALLS, &ProxyConnectionKey { from: *from, sequence })
            && entry.view().sandbox == sandbox
        {
            entry.change(|entry| entry.programs = stored.view().tags);
        }
        0
    }
}

/// Records for the proxy which sandbox sent a SYN. Returns false if the sandbox is over its rate budget.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would fill the stack")]
fn register(from: &Endpoint, original: &Endpoint, sequence: u32, sandbox: u64) -> bool {
    if is_within_rate_budget(sandbox) != 1 {
        return false;
    }
    let key = &ProxyConnectionKey { from: *from, sequence };
    // A retransmitted SYN has its entry already. The entry is filled in place, as it is too large for the stack.
    if CALLS.insert(key, &NO_CONNECTION, BPF_NOEXIST.into()).is_ok()
        && let Some(entry) = Shared::in_lru(&CALLS, key)
    {
        entry.change(|it| {
            (it.sandbox, it.original) = (sandbox, *original);
            // A SYN may leave from a timer, and gVisor sends for all its processes.
            let task = Task::current();
            if sandbox::id_of(task.cgroup()) == sandbox && !gvisor::is_in_its_cgroup(task) {
                node::describe(task, &mut it.process);
            }
        });
    }
    true
}

global_function! {
    /// A socket that connects to the listener by itself has no original destination.
    fn register_socket(from: &mut Endpoint; context: *mut __sk_buff, sequence: u32, sandbox: u64) -> u32 {
        let original = Skb::<0>(context).full_sock().and_then(|sock| Shared::in_socket(&REDIRECTS, sock));
        register(from, &original.map_or(NO_ENDPOINT, Shared::get), sequence, sandbox).into()
    }
}

global_function! {
    /// As for a socket's SYN, for one of gVisor's.
    pub fn register_frame(from: &mut Endpoint, original: &mut Endpoint; sequence: u32, sandbox: u64) -> u32 {
        register(from, original, sequence, sandbox).into()
    }
}

global_function! {
    /// As `register_frame`, for a connection that was not redirected. Its callers have no stack for an empty endpoint.
    pub fn register_connection(from: &mut Endpoint; sequence: u32, sandbox: u64) -> u32 {
        register(from, &NO_ENDPOINT, sequence, sandbox).into()
    }
}
