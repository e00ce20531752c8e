//! What each socket was let through for, so that a new policy can judge it again. The note lives and ends with its socket.

use agent_common::{
    hosts::{self, table},
    leases::Lease,
    network::{Address, Endpoint, TCP},
    sandbox::{PolicyKey, Settings},
    sockets::AF_INET,
    succession::Role,
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_LISTEN, bpf_sock},
    helpers::generated as helper,
};

use crate::{
    kernel::{self, Sock},
    leases,
    maps::CONNECTIONS,
    packets::{Skb, judge_in_table},
    recent,
    sandbox::Sandbox,
    sockets, succession,
};

#[repr(C)]
pub struct Connection {
    /// For UDP, as `stamp` gives it.
    judged_under: PolicyKey,
    /// Of a UDP socket, the latest.
    peer: Endpoint,
    standing: u32,
    /// The name that led to the peer, which the connection may outlast.
    lease: Lease,
}

const _: () = assert!(size_of::<Connection>() == 184, "builds share this map: give it a new name");

const UNSEEN: u32 = 0;
/// The other side spoke first.
const INBOUND: u32 = 1;
pub const OPEN: u32 = 2;
pub const AUDITED: u32 = 3;
pub const CUT: u32 = 4;
/// These two are no standings: the policy of today has not judged it, or it has just turned out to be inbound.
pub const DUE: u32 = 5;
pub const ACCEPTED: u32 = 6;

#[inline(always)]
fn stored(sock: *mut bpf_sock, flags: u32) -> Option<&'static mut Connection> {
    if sock.is_null() {
        return None;
    }
    let map = (&raw const CONNECTIONS).cast_mut().cast();
    // SAFETY: the socket is a full one, its storage outlives the program's run, and any bytes are a valid note.
    unsafe {
        helper::bpf_sk_storage_get(map, sock.cast(), core::ptr::null_mut(), flags.into())
            .cast::<Connection>()
            .as_mut()
    }
}

/// Sets share the notes, so only the leader writes them.
#[inline(always)]
fn writable(context: *mut __sk_buff) -> Option<&'static mut Connection> {
    if succession::role() == Role::Leader {
        stored(Skb::<0>(context).sock(), BPF_SK_STORAGE_GET_F_CREATE)
    } else {
        None
    }
}

impl Connection {
    #[inline(always)]
    fn was_opened_to(&self, peer: &Endpoint) -> bool {
        self.standing >= OPEN && self.peer.address.same(&peer.address) && self.peer.port == peer.port
    }
}

/// Whether the sandbox spoke first to this peer on this socket.
#[inline(always)]
pub fn was_opened_to(sock: *mut bpf_sock, peer: &Endpoint) -> bool {
    stored(sock, 0).is_some_and(|connection| connection.was_opened_to(peer))
}

verified_once! {
    /// The standing of a TCP socket that is past its SYN.
    pub fn review(own: &mut Endpoint; context: *mut __sk_buff, policy: u64) -> u32 {
        let sock = Skb::<0>(context).sock();
        // SAFETY: the verifier tracks `sock`, and allows the read once it is known not to be null.
        if unsafe { sock.as_ref() }.is_some_and(|sock| sock.state == BPF_TCP_LISTEN) {
            return INBOUND;
        }
        let standing = match stored(sock, 0) {
            Some(known) if known.standing == INBOUND || known.judged_under == policy => return known.standing,
            Some(known) => known.standing,
            None => UNSEEN,
        };
        if succession::role() != Role::Leader {
            return standing;
        }
        // Each SYN from a sandbox leaves a note. So this one was accepted, or was opened before its sandbox was confined.
        if standing == UNSEEN && was_accepted(context, sock, own) {
            if let Some(connection) = writable(context) {
                connection.standing = INBOUND;
            }
            return ACCEPTED;
        }
        DUE
    }
}

/// A datagram is judged again once the node has another address, too.
#[inline(always)]
fn stamp(policy: PolicyKey) -> PolicyKey {
    policy ^ recent::epoch()
}

verified_once! {
    /// Returns 1 if the last datagram of this socket went to the same peer, and nothing has changed since it was allowed.
    pub fn is_settled(to: &mut Endpoint; context: *mut __sk_buff, policy: u64) -> u32 {
        let holds = |known: &Connection| known.standing == OPEN && known.judged_under == stamp(policy) && known.was_opened_to(to);
        stored(Skb::<0>(context).sock(), 0).is_some_and(|known| holds(known)).into()
    }
}

verified_once! {
    /// Returns 1 if a UDP socket is connected to a peer that it spoke to first. It gets datagrams from no other.
    pub fn hears_only_answers(; context: *mut __sk_buff) -> u32 {
        let sock = Skb::<0>(context).sock();
        // SAFETY: the verifier tracks `sock`, and allows these reads once it is known not to be null.
        let Some(full) = (unsafe { sock.as_ref() }) else { return 0 };
        let Some(known) = stored(sock, 0) else { return 0 };
        // SAFETY: a reference is valid to read. Volatile, so that each word is one plain load.
        let load = |word: &u32| unsafe { core::ptr::read_volatile(word) };
        let [a, b, c, d] = &full.dst_ip6;
        let v6 = Address { words: [load(a), load(b), load(c), load(d)] };
        let v4 = Address::v4(load(&full.dst_ip4));
        let address = if full.family == AF_INET { v4 } else { v6 };
        known.was_opened_to(&Endpoint { address, port: u16::from_be(full.dst_port), protocol: 0 }).into()
    }
}

/// A socket inherits its listener's backlog. That may be 0, and then the listener must still be there.
#[inline(always)]
fn was_accepted(context: *mut __sk_buff, sock: *mut bpf_sock, own: &Endpoint) -> bool {
    Sock(kernel::address_of(sock)).backlog() != 0 || sockets::has_listener(context.cast(), own)
}

/// Notes that a packet to `to` passed. Returns false if there is no memory for the note.
#[inline(always)]
pub fn admit(sandbox: &Sandbox, skb: Skb, to: &Endpoint) -> bool {
    let to = core::ptr::from_ref(to).cast_mut();
    match note(to, skb.0, sandbox.policy.key, OPEN) {
        FAILED => return false,
        CHANGED if sandbox.policy.has(Settings::HOSTS) => {
            let slot = leases::admitting_slot(to, sandbox.policy_pointer(), sandbox.id);
            if slot != leases::NO_SLOT {
                keep_name(to, skb.0, sandbox.id, slot);
            }
        }
        _ => {}
    }
    true
}

/// Notes that an open connection is refused now. Returns whether that is news.
#[inline(always)]
pub fn refuse(sandbox: &Sandbox, skb: Skb, to: &Endpoint, standing: u32) -> bool {
    note(core::ptr::from_ref(to).cast_mut(), skb.0, sandbox.policy.key, standing) >= CHANGED
}

const SAME: u32 = 0;
const CHANGED: u32 = 1;
const FAILED: u32 = 2;

verified_once! {
    fn note(to: &mut Endpoint; context: *mut __sk_buff, policy: u64, standing: u32) -> u32 {
        let Some(connection) = writable(context) else {
            return if succession::role() == Role::Leader { FAILED } else { SAME };
        };
        let is_tcp = to.protocol == TCP.into();
        if connection.standing == INBOUND && !is_tcp {
            return SAME;
        }
        let policy = if is_tcp { policy } else { stamp(policy) };
        let is_same = connection.was_opened_to(to) && connection.standing == standing;
        if !connection.was_opened_to(to) {
            connection.lease.expires = 0;
        }
        let was_judged = connection.judged_under == policy;
        (connection.judged_under, connection.peer, connection.standing) = (policy, *to, standing);
        if is_same && (was_judged || standing != OPEN) { SAME } else { CHANGED }
    }
}

verified_once! {
    fn keep_name(to: &mut Endpoint; context: *mut __sk_buff, sandbox: u64, slot: u32) -> u32 {
        if let (Some(lease), Some(connection)) = (leases::in_slot(sandbox, &to.address, slot), writable(context)) {
            connection.lease = *lease;
        }
        0
    }
}

verified_once! {
    /// Takes the refusal of the address, and gives it back unless the name that opened the connection still opens it.
    pub fn judge_by_own_name(to: &mut Endpoint, policy: &mut Settings; context: *mut __sk_buff, refusal: u32) -> u32 {
        let of_host = table_of_own_name(to, policy, context);
        let verdict = hosts::verdict(policy.key, of_host, |table| judge_in_table(table, to));
        verdict.filter(|verdict| verdict.allows()).map_or(refusal, |verdict| verdict.bits())
    }
}

verified_once! {
    fn table_of_own_name(to: &mut Endpoint, policy: &mut Settings; context: *mut __sk_buff) -> u32 {
        match stored(Skb::<0>(context).sock(), 0) {
            Some(connection) if connection.was_opened_to(to) => leases::table_under(&connection.lease, policy, 0),
            _ => table::NONE,
        }
    }
}

verified_once! {
    /// For a datagram on its way in. Returns 1 if it answers what the sandbox began.
    pub fn hear(from: &mut Endpoint; context: *mut __sk_buff) -> u32 {
        if let Some(connection) = writable(context).filter(|connection| connection.standing == UNSEEN) {
            connection.standing = INBOUND;
        }
        was_opened_to(Skb::<0>(context).sock(), from).into()
    }
}
