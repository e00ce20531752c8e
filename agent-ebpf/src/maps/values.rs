//! The keys and values that only the programs read. Those that the agent reads too are in `agent_common`.
//!
//! An upgrade pairs fields by their BTF names, so a renamed field loses its value.

use agent_common::{
    dns_cache::{DnsCacheEntry, DnsCacheKey},
    limits::ARGUMENT_BYTES,
    network::{Endpoint, FlowKey},
    programs::{ProgramId, ProgramTags},
    record::Violation,
    rule::Verdict,
    sandbox::{PolicyKey, Window},
    server_name::Parser,
};

/// A per-CPU scratch buffer for an activity record. Records vary in length, so each is built here and then
/// copied to the ring buffer.
#[repr(C)]
pub struct ScratchBuffer {
    pub writers: u64,
    pub record: Violation,
    /// Extra space for exec arguments, which begin right after the path and may extend into this field.
    pub overflow: [u8; 2 * ARGUMENT_BYTES],
}

/// The message boundaries in a TCP stream of DNS answers, as sequence numbers. A segment may start anywhere,
/// also in bytes that the sandbox chose.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Framing {
    pub latest_message: u32,
    pub next_length: u32,
}

/// The socket storage that says what a socket was allowed to reach, and under which policy.
#[repr(C)]
pub struct Connection {
    /// The policy that last checked it. For UDP the epoch and the peer are mixed in.
    pub judged_under: PolicyKey,
    /// The remote end. For a UDP socket, the latest one.
    pub peer: Endpoint,
    /// The connection's state: one of the constants in `net::connections`.
    pub standing: u32,
    /// A copy of the DNS cache entry that allowed the peer, as the connection may outlast the entry. Its `policy`
    /// and `learned` have other meanings here: see `net::connections::HAS_DIGEST`.
    pub lease: DnsCacheEntry,
}

const _: () = assert!(size_of::<Connection>() == 184, "builds share this map: give it a new name");

/// The address that a thread last passed to `connect` or `sendmsg`.
#[repr(C)]
pub struct SyscallRequest {
    /// The address of the `struct sock`.
    pub sock: u64,
    /// The version of the socket's `ConnectRequest` at the sendmsg hook.
    pub version: u64,
    pub to: Endpoint,
    /// One of the constants in `net::requested::syscalls`.
    pub stage: u32,
}

/// The socket storage that says what a socket's latest `connect` asked for.
#[repr(C)]
pub struct ConnectRequest {
    /// It counts the changes, and is odd during one.
    pub version: u64,
    /// The address of the `struct task_struct` that connected.
    pub thread: u64,
    pub requested: Endpoint,
    /// A peer that is known to stand for the request `known_as`.
    pub known: Endpoint,
    pub known_as: Endpoint,
    /// The constants in `net::requested::connects`.
    pub flags: u32,
}

const _: () = assert!(size_of::<ConnectRequest>() == 80, "builds share this map: give it a new name");

#[repr(C)]
pub struct BackendKey {
    pub sandbox: u64,
    pub backend: Endpoint,
    pub zero: u32,
}

/// A DNS service, and when a query for it last went to one backend, in seconds since boot.
#[repr(C)]
pub struct Service {
    pub endpoint: Endpoint,
    pub asked_at: u32,
}

/// Identifies a DNS query in the query table.
#[repr(C)]
pub struct QueryKey {
    /// The cookie of the socket that sent the query.
    pub asker: u64,
    pub id: u32,
    /// A hash of the name. It only pairs an answer with a query: the answer's own name is what is checked.
    pub name_digest: u32,
}

/// An open file that a sandbox has as a standard stream. Addresses are reused, but hardly these two together
/// with the same inode number.
#[repr(C)]
pub struct GivenStream {
    pub sandbox: u64,
    pub file: u64,
    pub inode: u64,
    pub inode_number: u64,
}

/// A file system at the `/` of a mount namespace that a sandbox uses. The namespace's id is never reused.
#[repr(C)]
pub struct LayerKey {
    pub sandbox: u64,
    pub namespace: u64,
    pub file_system: u64,
}

/// The state of the check of a connection's SNI or `Host` header.
#[repr(C)]
pub struct Handshake {
    pub verdict: Verdict,
    pub is_reported: u32,
    pub check: u32,
    pub first_sequence: u32,
    pub next_sequence: u32,
    pub parser: Parser,
}

const _: () = assert!(size_of::<Handshake>() == 212, "builds share this map: give it a new name");

/// A sandbox's rate budget, and how many entries it has added to each map that has a quota.
#[repr(C)]
pub struct Usage {
    pub window: Window,
    pub entries: [u64; 3],
}

/// One slot of a sandbox's quota in one map.
#[repr(C)]
pub struct QuotaSlot {
    pub sandbox: u64,
    pub store: u32,
    pub index: u32,
}

/// A key of any of the maps that have a quota.
pub type QuotaKey = [u64; 4];
const _: () = assert!(
    size_of::<DnsCacheKey>() == size_of::<QuotaKey>() && size_of::<FlowKey>() == size_of::<QuotaKey>()
);

/// The listed programs of a live process.
#[repr(C)]
pub struct ProcessTags {
    /// Distinguishes the process from a later one with the same pid.
    pub process: u64,
    /// The `ProgramId` of the file that a thread is about to execute, below bits of that thread's address. It is one
    /// word, as several threads may be in an exec at once.
    pub next: u64,
    pub tags: ProgramTags,
}

const _: () = assert!(size_of::<ProcessTags>() == 32, "builds share this map: give it a new name");

/// The socket storage that says which listed programs chose a socket's destination.
#[repr(C)]
pub struct SocketTags {
    pub tags: ProgramTags,
    /// The program whose rules apply to the socket's packets.
    pub chosen: ProgramId,
}

const _: () = assert!(size_of::<SocketTags>() == 20, "builds share this map: give it a new name");
