//! Refuses a destination at `connect` and `sendmsg`, where a dropped packet would leave the caller waiting. Also
//! redirects connections to the transparent proxy.

use agent_common::{
    hook::Hook,
    limits,
    network::{Address, Endpoint, TCP},
    sandbox::Settings,
    sockets::SOCK_STREAM,
    violation::Kind,
};
use aya_ebpf::{helpers::generated as helper, macros::cgroup_sock_addr, programs::SockAddrContext};

use super::{
    common::{NO_SOCKET_STORAGE, PASS, REFUSE, refuse},
    loopback,
};
use crate::{
    dns::{queries, resolvers},
    events::violations::report_isolated,
    net::{
        connections, flows::History, programs, proxy, requested::addresses as requested, sockets::Socket,
        targets::Destination, verdicts::evaluate,
    },
    sandbox::Sandbox,
};

#[cgroup_sock_addr(connect4)]
fn connect4(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Connect4, v4_address(&context))
}

#[cgroup_sock_addr(connect6)]
fn connect6(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Connect6, v6_address(&context))
}

#[cgroup_sock_addr(sendmsg4)]
fn sendmsg4(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Sendmsg4, v4_address(&context))
}

#[cgroup_sock_addr(sendmsg6)]
fn sendmsg6(context: SockAddrContext) -> i32 {
    check_address(&context, Hook::Sendmsg6, v6_address(&context))
}

#[inline(always)]
fn v4_address(context: &SockAddrContext) -> Address {
    // SAFETY: this is the program's context.
    Address::v4(unsafe { (*context.sock_addr).user_ip4 })
}

#[inline(always)]
fn v6_address(context: &SockAddrContext) -> Address {
    // SAFETY: this is the program's context. Volatile, so that each word is one plain load.
    let word = |index: usize| unsafe { (&raw const (*context.sock_addr).user_ip6[index]).read_volatile() };
    Address { words: [word(0), word(1), word(2), word(3)] }
}

#[inline(always)]
fn check_address(context: &SockAddrContext, hook: Hook, address: Address) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return PASS };
    // SAFETY: this is the program's context.
    let (sock, port) = unsafe { ((*context.sock_addr).__bindgen_anon_1.sk, (*context.sock_addr).user_port) };
    let Some(socket) = Socket::new(context.sock_addr.cast(), sock) else { return REFUSE };
    let protocol = if socket.kind == SOCK_STREAM { TCP.into() } else { socket.protocol };
    let mut to = Endpoint { address: address.routed(), port: u16::from_be(port as u16), protocol };
    let connects = matches!(hook, Hook::Connect4 | Hook::Connect6);
    if !requested::restore(&mut to, context.sock_addr, hook) {
        let target = &Destination { to: &to, sent_by_current: true };
        return refuse(&sandbox, &socket, hook, NO_SOCKET_STORAGE, &to, target);
    }
    if sandbox.is_isolated() {
        report_isolated(&sandbox, hook, Kind::NetworkOther, &Destination { to: &to, sent_by_current: true });
        return REFUSE;
    }
    let sandbox = programs::for_destination(sandbox, &mut to, context.sock_addr);
    // The egress hook identifies the caller, and never sees a socket that was created outside the sandbox.
    if connects
        && socket.is_tcp()
        && proxy::is_needed_for(&sandbox, &to)
        && sandbox.contains(socket.sock.cgroup())
    {
        // SAFETY: the verifier tracks the socket, and allows its use once it is known not to be null.
        if !unsafe { sock.as_ref() }.is_some_and(|sock| proxy::remember_original(sock, &to)) {
            let target = &Destination { to: &to, sent_by_current: true };
            return refuse(&sandbox, &socket, hook, NO_SOCKET_STORAGE, &to, target);
        }
        rewrite(context, hook, &proxy::listener_for(&to.address));
        return PASS;
    }
    let verdict = evaluate(&sandbox, &to);
    if connects
        && socket.is_tcp()
        && queries::drops_refused_queries(&sandbox)
        && resolvers::is_name_server(&to)
    {
        set_user_timeout(context);
    }
    if verdict.allows() || loopback::needs_no_rule(&sandbox, &socket, &to) {
        return PASS;
    }
    if socket.kind != SOCK_STREAM {
        if connects {
            // The refused destination may be rewritten to the peer that the socket has already.
            requested::forget_old_request(context.sock_addr);
            connections::forget_verdict(sock);
        }
        let history = socket.history(&to);
        // Connecting a datagram socket sends nothing, and resolvers do it to choose a source address. An
        // audited datagram goes on to `egress`, which counts it. That hook never sees a socket that was
        // created outside the sandbox.
        let egress_decides = connects
            || history == History::Own
            || sandbox.policy.has(Settings::AUDIT_NETWORK)
            || connections::was_opened_to(sock, &to);
        if (egress_decides && sandbox.contains(socket.sock.cgroup())) || history == History::Inbound {
            return PASS;
        }
    }
    refuse(&sandbox, &socket, hook, verdict, &to, &Destination { to: &to, sent_by_current: true })
}

/// Replaces the address that a socket connects to.
#[inline(always)]
fn rewrite(context: &SockAddrContext, hook: Hook, to: &Endpoint) {
    let (context, [a, b, c, d]) = (context.sock_addr, to.address.words);
    // SAFETY: this is the program's context. Volatile, so that each word is one plain store.
    unsafe {
        if hook == Hook::Connect4 {
            (&raw mut (*context).user_ip4).write_volatile(d);
        } else {
            (&raw mut (*context).user_ip6[0]).write_volatile(a);
            (&raw mut (*context).user_ip6[1]).write_volatile(b);
            (&raw mut (*context).user_ip6[2]).write_volatile(c);
            (&raw mut (*context).user_ip6[3]).write_volatile(d);
        }
        (&raw mut (*context).user_port).write_volatile(to.port.to_be().into());
    }
}

/// Sets `TCP_USER_TIMEOUT`. A refused segment brings its sender no error, and TCP would go on trying for
/// minutes.
#[inline(always)]
fn set_user_timeout(context: &SockAddrContext) {
    const TCP_USER_TIMEOUT: i32 = 18;
    let mut limit = limits::STUCK_QUERY_MILLISECONDS;
    // SAFETY: this is the program's context, and the size is that of the value.
    unsafe {
        helper::bpf_setsockopt(
            context.sock_addr.cast(),
            TCP.into(),
            TCP_USER_TIMEOUT,
            (&raw mut limit).cast(),
            4,
        )
    };
}
