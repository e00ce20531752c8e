//! Keeps each socket's verdict in socket storage, so that a connection is checked once, and again when the
//! policy changes.

use core::mem::offset_of;

use agent_common::{
    dns_cache::DnsCacheEntry,
    hosts::{self, HostName, table},
    network::{Address, Endpoint, TCP},
    sandbox::{PolicyKey, Settings},
};
use aya_ebpf::bindings::{__sk_buff, BPF_TCP_LISTEN, bpf_sock};

use super::{requested::connects, sockets};
use crate::{
    dns::cache,
    handover,
    kernel::{self, Sock},
    maps::{CONNECTIONS, Connection, Shared},
    packet::{
        routes::evaluate_in_table,
        skb::{NO_ENDPOINT, Skb},
    },
    sandbox::{Sandbox, epoch},
};

const UNSEEN: u32 = 0;
/// The peer sent first.
const INBOUND: u32 = 1;
pub const OPEN: u32 = 2;
pub const AUDITED: u32 = 3;
pub const BLOCKED: u32 = 4;
/// This and `ACCEPTED` are results of `tcp_state` and are never stored: the current policy has not checked
/// the socket, or it has just turned out to be inbound.
pub const NEEDS_VERDICT: u32 = 5;
pub const ACCEPTED: u32 = 6;

#[inline(always)]
fn stored(sock: *mut bpf_sock) -> Option<&'static mut Connection> {
    // SAFETY: the verifier tracks the socket, and allows its use once it is known not to be null.
    Shared::in_socket(&CONNECTIONS, unsafe { sock.as_ref() }?).map(Shared::into_mut)
}

/// The socket's storage, created on demand. The sets of programs share it during an upgrade, so only the
/// active set gets it.
#[inline(always)]
fn writable(context: *mut __sk_buff) -> Option<&'static mut Connection> {
    if !handover::is_active() {
        return None;
    }
    Shared::create_in_socket(&CONNECTIONS, Skb::<0>(context).full_sock()?).map(Shared::into_mut)
}

#[inline(always)]
fn has_peer(connection: &Connection, peer: &Endpoint) -> bool {
    connection.standing >= OPEN
        && connection.peer.address.same(&peer.address)
        && connection.peer.port == peer.port
}

/// Whether the sandbox sent first to this peer on this socket.
#[inline(always)]
pub fn was_opened_to(sock: *mut bpf_sock, peer: &Endpoint) -> bool {
    stored(sock).is_some_and(|connection| has_peer(connection, peer))
}

global_function! {
    /// The state of a TCP socket that is past its SYN. If the socket has a verdict, `to` becomes the requested
    /// destination that the verdict is on.
    pub fn tcp_state(own: &mut Endpoint, to: &mut Endpoint; context: *mut __sk_buff, policy: u64) -> u32 {
        let sock = Skb::<0>(context).sock();
        // SAFETY: the verifier tracks `sock`, and allows the read once it is known not to be null.
        if unsafe { sock.as_ref() }.is_some_and(|sock| sock.state == BPF_TCP_LISTEN) {
            return INBOUND;
        }
        let state = match stored(sock) {
            Some(known) if known.standing == INBOUND => return INBOUND,
            Some(known) if known.standing >= OPEN && (known.judged_under == policy || !handover::is_active()) => {
                *to = known.peer;
                return known.standing;
            }
            Some(known) => known.standing,
            None => UNSEEN,
        };
        if !handover::is_active() {
            return state;
        }
        // Each SYN from a sandbox creates socket storage. So this socket was accepted, or was opened before
        // its sandbox was confined.
        if state == UNSEEN && was_accepted(context, sock, own) {
            if let Some(connection) = writable(context) {
                connection.standing = INBOUND;
            }
            return ACCEPTED;
        }
        NEEDS_VERDICT
    }
}

/// What the verdict on a datagram holds for. With the epoch, it ends once the node has another address. With the
/// peer, it does not hold for a mix of two allowed peers, which threads that send without a lock can leave behind.
#[inline(always)]
fn datagram_key(policy: PolicyKey, to: &Endpoint) -> PolicyKey {
    mix_address(mix(policy ^ epoch::current(), to.port.into()), &to.address)
}

#[inline(always)]
fn mix(digest: u64, word: u64) -> u64 {
    (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[inline(always)]
fn mix_address(digest: u64, address: &Address) -> u64 {
    let [a, b, c, d] = address.words.map(u64::from);
    mix(mix(digest, a << 32 | b), c << 32 | d)
}

/// Ties a stored name to its address, as threads that send on one UDP socket can leave one's name beside another's
/// peer. The socket's kernel address is the seed, so that the workload cannot compute a collision.
#[inline(always)]
fn name_digest(entry: &DnsCacheEntry, address: &Address, sock: *mut bpf_sock) -> u64 {
    const _: () = assert!(offset_of!(DnsCacheEntry, name).is_multiple_of(8));
    // SAFETY: the entry and its name are aligned for words.
    let words = unsafe { &*(&raw const entry.name).cast::<[u64; size_of::<HostName>() / 8]>() };
    words.iter().fold(mix_address(kernel::address_of(sock), address), |digest, word| mix(digest, *word))
}

global_function! {
    /// Returns 1 if the last datagram of this socket went to the same peer, and nothing has changed since it
    /// was allowed.
    pub fn is_verdict_cached(to: &mut Endpoint; context: *mut __sk_buff, policy: u64) -> u32 {
        let holds = |known: &Connection| known.standing == OPEN && known.judged_under == datagram_key(policy, to) && has_peer(known, to);
        stored(Skb::<0>(context).sock()).is_some_and(|known| holds(known)).into()
    }
}

/// Has a UDP socket's next datagram checked, even if it goes to the same peer as the last.
#[inline(always)]
pub fn forget_verdict(sock: *mut bpf_sock) {
    if let Some(known) = stored(sock) {
        known.judged_under = 0;
    }
}

global_function! {
    /// Returns 1 if a UDP socket is connected to a peer that it sent to first. It gets datagrams from no
    /// other.
    pub fn receives_only_replies(; context: *mut __sk_buff) -> u32 {
        let sock = Skb::<0>(context).sock();
        // SAFETY: the verifier tracks `sock`, and allows these reads once it is known not to be null.
        let Some(full) = (unsafe { sock.as_ref() }) else { return 0 };
        let Some(known) = stored(sock) else { return 0 };
        let mut peer = NO_ENDPOINT;
        connects::read_peer(full, &mut peer);
        has_peer(known, &peer).into()
    }
}

/// Whether a socket came from `accept`. It inherits its listener's backlog; that may be 0, and then the
/// listener must still be there.
#[inline(always)]
fn was_accepted(context: *mut __sk_buff, sock: *mut bpf_sock, own: &Endpoint) -> bool {
    Sock(kernel::address_of(sock)).backlog() != 0 || sockets::has_listener(context.cast(), own)
}

/// Stores that a packet to `to` was allowed. Returns false if there is no memory for the socket storage.
#[inline(always)]
pub fn store_allowed(sandbox: &Sandbox, skb: Skb, to: &Endpoint) -> bool {
    let to = core::ptr::from_ref(to).cast_mut();
    match store_connection(to, skb.0, sandbox.policy.key, OPEN) {
        FAILED => return false,
        CHANGED if sandbox.policy.has(Settings::HOSTS) => {
            let slot = cache::allowing_slot(to, sandbox.policy_pointer(), sandbox.id);
            if slot != cache::NO_SLOT {
                store_host_name(to, skb.0, sandbox.id, slot);
            }
        }
        _ => {}
    }
    true
}

/// Stores that an open connection is refused now. Returns whether that is a change.
#[inline(always)]
pub fn store_refused(sandbox: &Sandbox, skb: Skb, to: &Endpoint, state: u32) -> bool {
    store_connection(core::ptr::from_ref(to).cast_mut(), skb.0, sandbox.policy.key, state) >= CHANGED
}

/// In `Connection::lease`, this value of `learned` says that `policy` holds the `name_digest`. A socket that is older
/// than an upgrade may have a name without one.
const HAS_DIGEST: u32 = 0;

const SAME: u32 = 0;
const CHANGED: u32 = 1;
const FAILED: u32 = 2;

global_function! {
    fn store_connection(to: &mut Endpoint; context: *mut __sk_buff, policy: u64, state: u32) -> u32 {
        let Some(connection) = writable(context) else {
            return if handover::is_active() { FAILED } else { SAME };
        };
        let is_tcp = to.protocol == TCP.into();
        if connection.standing == INBOUND && !is_tcp {
            return SAME;
        }
        let policy = if is_tcp { policy } else { datagram_key(policy, to) };
        let is_same = has_peer(connection, to) && connection.standing == state;
        if !has_peer(connection, to) {
            connection.lease.expires = 0;
        }
        let was_evaluated = connection.judged_under == policy;
        (connection.judged_under, connection.peer, connection.standing) = (policy, *to, state);
        if is_same && (was_evaluated || state != OPEN) { SAME } else { CHANGED }
    }
}

global_function! {
    fn store_host_name(to: &mut Endpoint; context: *mut __sk_buff, sandbox: u64, slot: u32) -> u32 {
        if let (Some(entry), Some(connection)) = (cache::in_slot(sandbox, &to.address, slot), writable(context)) {
            let mut copy = DnsCacheEntry { learned: HAS_DIGEST, ..*entry };
            copy.policy = name_digest(&copy, &to.address, Skb::<0>(context).sock());
            connection.lease = copy;
        }
        0
    }
}

global_function! {
    /// Evaluates a connection by the host name that it was opened under. Returns `refusal`, the verdict so
    /// far, unless a host rule still allows that name.
    pub fn evaluate_by_own_name(to: &mut Endpoint, policy: &mut Settings; context: *mut __sk_buff, refusal: u32) -> u32 {
        let of_host = table_of_own_name(to, policy, context);
        let verdict = hosts::verdict(policy.key, of_host, |table| evaluate_in_table(table, to));
        verdict.filter(|verdict| verdict.allows()).map_or(refusal, |verdict| verdict.bits())
    }
}

global_function! {
    fn table_of_own_name(to: &mut Endpoint, policy: &mut Settings; context: *mut __sk_buff) -> u32 {
        let sock = Skb::<0>(context).sock();
        let Some(connection) = stored(sock).filter(|connection| has_peer(connection, to)) else { return table::NONE };
        let copy = &mut { connection.lease };
        let is_whole = copy.learned != HAS_DIGEST || copy.policy == name_digest(copy, &to.address, sock);
        if is_whole && cache::is_usable(copy, policy, 0) { cache::table_of_copy(copy, policy) } else { table::NONE }
    }
}

global_function! {
    /// Handles an incoming datagram. Returns 1 if it comes from the peer that the sandbox sent to first.
    pub fn track_inbound_datagram(from: &mut Endpoint; context: *mut __sk_buff) -> u32 {
        if let Some(connection) = writable(context).filter(|connection| connection.standing == UNSEEN) {
            connection.standing = INBOUND;
        }
        was_opened_to(Skb::<0>(context).sock(), from).into()
    }
}
