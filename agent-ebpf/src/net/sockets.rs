//! What the network hooks need to know about sockets: their kind, their owner and their peers.

use core::ffi::c_void;

use agent_common::{
    network::{Endpoint, Flow, FlowKey, TCP, UDP},
    sockets::{SOCK_DGRAM, SOCK_STREAM},
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_sock, bpf_sock_tuple},
    helpers::generated as helper,
};

use super::flows::{self, History};
use crate::{
    kernel::{self, Cgroup, Sock},
    packet::skb::{NO_ENDPOINT, Skb},
    sandbox::Sandbox,
};

/// The socket that a hook was called for.
pub struct Socket {
    pub context: *mut c_void,
    pub sock: Sock,
    pub kind: u32,
    pub protocol: u16,
    pub state: u16,
    pub peer_port: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receiver {
    Nobody,
    Inside,
    Outside,
}

impl Socket {
    #[inline(always)]
    pub fn new(context: *mut c_void, sock: *mut bpf_sock) -> Option<Self> {
        // SAFETY: the verifier tracks `sock`, and allows these reads once it is known not to be null.
        let full = unsafe { sock.as_ref() }?;
        let (kind, protocol, state) = (full.type_, full.protocol as u16, full.state as u16);
        let peer_port = u16::from_be(full.dst_port);
        Some(Self { context, sock: Sock(kernel::address_of(sock)), kind, protocol, state, peer_port })
    }

    /// The socket that sends or receives a packet.
    #[inline(always)]
    pub fn of_packet(skb: Skb) -> Option<Self> {
        Self::new(skb.0.cast(), skb.sock())
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.kind == SOCK_STREAM && self.protocol == TCP.into()
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        self.kind == SOCK_DGRAM && self.protocol == UDP.into()
    }

    /// Who on this machine would get a TCP or UDP packet between these ends.
    #[inline(never)]
    pub fn receiver(&self, sandbox: &Sandbox, from: &Endpoint, to: &Endpoint) -> Receiver {
        match owner_of_receiver(self.context, from, to) {
            None => Receiver::Nobody,
            Some(cgroup) if sandbox.contains(cgroup) => Receiver::Inside,
            Some(_) => Receiver::Outside,
        }
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        // SAFETY: `context` is the program's own.
        unsafe { helper::bpf_get_socket_cookie(self.context) }
    }

    #[inline(always)]
    fn flow_key(&self, peer: &Endpoint) -> FlowKey {
        FlowKey { socket_cookie: self.cookie(), peer: *peer, own_port: 0 }
    }

    #[inline(never)]
    pub fn history(&self, peer: &Endpoint) -> History {
        flows::history(&self.flow_key(peer))
    }

    #[inline(never)]
    pub fn remember(&self, peer: &Endpoint, flow: Flow, sandbox: u64) {
        flows::remember(&self.flow_key(peer), flow, sandbox);
    }
}

/// Whether a socket listens at `at`. No connection comes from port 0, so only a listener would get such a
/// packet.
#[inline(always)]
pub fn has_listener(context: *mut c_void, at: &Endpoint) -> bool {
    owner_of_receiver(context, &NO_ENDPOINT, at).is_some()
}

/// Whether a TCP socket listens at `at`, and `inspect` returns true for it.
#[inline(always)]
pub fn inspect_listener(skb: *mut __sk_buff, at: &Endpoint, inspect: impl FnOnce(&bpf_sock) -> bool) -> bool {
    // SAFETY: the tuple has the size given.
    let lookup = |tuple, size| unsafe { helper::bpf_sk_lookup_tcp(skb.cast(), tuple, size, HERE, 0) };
    // SAFETY: the socket is not null, and the verifier tracks it.
    with_socket(&NO_ENDPOINT, at, lookup, |found| inspect(unsafe { &*found })) == Some(true)
}

#[inline(always)]
fn owner_of_receiver(context: *mut c_void, from: &Endpoint, to: &Endpoint) -> Option<Cgroup> {
    let lookup = |tuple, size| {
        // SAFETY: the tuple has the size given.
        unsafe {
            if to.protocol == TCP.into() {
                helper::bpf_sk_lookup_tcp(context, tuple, size, HERE, 0)
            } else {
                helper::bpf_sk_lookup_udp(context, tuple, size, HERE, 0)
            }
        }
    };
    with_socket(from, to, lookup, |found| Sock(kernel::address_of(found)).cgroup())
}

/// Whether a TCP connection between these ends exists, even one that is still opening or is in TIME-WAIT.
#[inline(always)]
pub fn has_connection(context: *mut c_void, from: &Endpoint, to: &Endpoint) -> bool {
    // SAFETY: the tuple has the size given.
    let lookup = |tuple, size| unsafe { helper::bpf_skc_lookup_tcp(context, tuple, size, HERE, 0) };
    // SAFETY: the verifier tracks the socket, and allows this read on any kind.
    with_socket(from, to, lookup, |found| unsafe { (*found).state } != BPF_TCP_LISTEN) == Some(true)
}

/// Makes the socket that listens at `at` receive an incoming SYN, whatever its destination. Returns whether it will.
#[inline(always)]
pub fn assign(skb: *mut __sk_buff, at: &Endpoint) -> bool {
    // SAFETY: `skb` is the program's context, and the verifier tracks the socket.
    inspect_listener(skb, at, |sock| unsafe { helper::bpf_sk_assign(skb.cast(), core::ptr::from_ref(sock).cast_mut().cast(), 0) } == 0)
}

const HERE: u64 = BPF_F_CURRENT_NETNS as u64;

/// Looks up the socket that would get a packet between these ends, and releases it after `inspect`.
#[inline(always)]
fn with_socket<T>(
    from: &Endpoint,
    to: &Endpoint,
    lookup: impl FnOnce(*mut bpf_sock_tuple, u32) -> *mut bpf_sock,
    inspect: impl FnOnce(*mut bpf_sock) -> T,
) -> Option<T> {
    // The two layouts of `bpf_sock_tuple`: source, destination, and a word of both ports.
    let ports = u32::from_ne_bytes((u32::from(from.port) << 16 | u32::from(to.port)).to_be_bytes());
    let ([a, b, c, d], [e, f, g, h]) = (from.address.words, to.address.words);
    if to.address.is_v4() {
        with_tuple(&mut [d, h, ports], lookup, inspect)
    } else {
        with_tuple(&mut [a, b, c, d, e, f, g, h, ports], lookup, inspect)
    }
}

#[inline(always)]
fn with_tuple<T, const WORDS: usize>(
    tuple: &mut [u32; WORDS],
    lookup: impl FnOnce(*mut bpf_sock_tuple, u32) -> *mut bpf_sock,
    inspect: impl FnOnce(*mut bpf_sock) -> T,
) -> Option<T> {
    let found = lookup(tuple.as_mut_ptr().cast(), 4 * WORDS as u32);
    if found.is_null() {
        return None;
    }
    let outcome = inspect(found);
    // SAFETY: the lookup has returned this socket.
    unsafe { helper::bpf_sk_release(found.cast()) };
    Some(outcome)
}
