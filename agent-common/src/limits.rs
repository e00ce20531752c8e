//! Every limit, in one place.

pub const POLICY_FILE_BYTES: usize = 1 << 20;
pub const POLICIES: usize = 256;
pub const SANDBOXES: usize = 10_000;
/// One less than its field, as a Kubernetes label value.
pub const POLICY_NAME_BYTES: usize = 63;

pub const PATHS: usize = 1024;
/// A power of two: the programs keep this many ancestors of a file in a ring.
pub const PATH_COMPONENTS: usize = 16;
/// The kernel's `NAME_MAX`.
pub const NAME_BYTES: usize = 255;
/// The most rounds that the kernel gives a loop. A file that deep would need gigabytes of dentries.
pub const WALK_STEPS: u32 = 1 << 23;
/// Overlapping `*` patterns multiply, so a policy's compiled size has a limit of its own.
pub const NAME_ENTRIES_PER_POLICY: usize = 1 << 16;
/// Different globs in one directory, or at any depth. Each takes a bit of a mask.
pub const GLOBS_PER_STATE: u32 = 32;

/// The kernel's `UNIX_PATH_MAX`, less the leading zero byte.
pub const ABSTRACT_NAME_BYTES: usize = 107;
/// Standard streams that are being passed. The least recent is forgotten first.
pub const GIVEN_STREAMS: usize = 8192;
/// Pseudo-terminals that sandboxes have made, and System V objects in the host's namespace. The least recent is forgotten first.
pub const TERMINALS: usize = 2048;
pub const IPC_OBJECTS: usize = 4096;
/// The names that bind mounts give one file, among which a change of its attributes looks for a writable one.
pub const NAMES_PER_FILE: u32 = 16;
/// Threads that are between two hooks of one refused open.
pub const REFUSED_CREATIONS: usize = 1024;

pub const PREFIXES: usize = 4096;
/// Addresses whose route is remembered, host-wide. A power of two.
pub const RECENT_ROUTES: usize = 1024;
pub const RESOLVERS: usize = 64;
pub const PORT_ENTRIES_PER_POLICY: usize = 1 << 16;
/// One for each length of an IPv6 prefix.
pub const NESTED_PREFIXES: usize = 129;
/// Addresses that the API server has had. The oldest is forgotten first.
pub const API_SERVERS: usize = 64;
pub const NODE_ADDRESSES: usize = 4096;
/// Recently seen peers of sandboxed sockets, host-wide. The least recent is forgotten first.
pub const FLOWS: usize = 8192;
/// How long a UDP socket may answer a peer after it last heard from it.
pub const REPLY_SECONDS: u64 = 120;

pub const HOSTS: usize = 1024;
/// Leaves room for the terminator. A program's stack cannot hold the 253 that DNS allows.
pub const HOST_NAME_BYTES: usize = 127;
/// As many as Kubernetes gives a pod.
pub const SEARCH_SUFFIXES: usize = 32;
pub const CREDENTIALS: usize = 64;
/// Addresses that names led sandboxes to, and queries that await an answer, host-wide. The least recent is forgotten first.
pub const LEASES: usize = 16_384;
pub const QUERIES: usize = 8192;
/// The same for policies that name no host, where it only lets events name one.
pub const HINTS: usize = 4096;
/// One sandbox holds at most this part of the leases, of the hints and of the flows.
pub const SHARES: usize = 8;
/// Entries whose owner is remembered: those of four sandboxes that fill their shares.
pub const PLACES: usize = 16_384;
/// What one sandbox may add to the maps whose entries are soon used, so that a neighbour's last until then.
pub const NOTES_PER_SECOND: u64 = 2000;
pub const PORTS_PER_HOST_RULE: usize = 64;
/// No query that a resolver library sends is longer.
pub const QUERY_BYTES: u16 = 1024;
pub const QUERY_SECONDS: u32 = 60;
/// In seconds. Programs keep an address for longer than a short TTL says.
pub const SHORTEST_LEASE: u32 = 300;
pub const LONGEST_LEASE: u32 = 86_400;
/// Rules whose names led one sandbox to the same address. The oldest makes room.
pub const NAMES_PER_ADDRESS: u64 = 8;
pub const RECORDS_PER_ANSWER: u16 = 256;
pub const MESSAGES_PER_SEGMENT: u32 = 16;
/// How long a TCP connection to a name server may be stuck, as it is behind a refused query.
pub const STUCK_QUERY_MILLISECONDS: u32 = 2000;
/// Connections of gVisor's whose server name is being read, or was lately. The least recent is forgotten first.
pub const GVISOR_HANDSHAKES: usize = 1024;
/// Connections to the proxy that it has not accepted yet.
pub const CALLS: usize = 4096;

/// How far below the root a sandbox's own cgroup may lie. Its children may go on to any depth.
pub const CGROUP_DEPTH: u32 = 16;
/// Leaves room for the terminator, and for telling a longer path from a match.
pub const CGROUP_PATH_BYTES: usize = 254;
/// Cgroups whose sandbox is remembered. Those whose ids share a place take turns in it.
pub const RECENT_CGROUPS: usize = 4096;
pub const SELECTORS: usize = 4096;
/// Containers that a policy matches, stopped ones included.
pub const CONTAINERS: usize = SANDBOXES;
/// Cgroups that are enrolled by a container's name, and whose creator is a rootless engine or is in a container or a sandbox.
pub const DELEGATED_CGROUPS: usize = 1024;
pub const ENGINE_USERS: usize = 256;
/// The names that engines may give a container's cgroup, for each engine.
pub const NAMES_PER_CONTAINER: usize = 3;
/// Processes of container runtimes at one time, host-wide. Past it, a container fails to start.
pub const MARKS: usize = 8192;
pub const RUNTIME_COMPONENTS: usize = 4096;
/// Of one component of a runtime's path. Its field also tells a longer name from a match.
pub const RUNTIME_NAME_BYTES: usize = 94;
/// Live processes of all sandboxes together.
pub const PROCESSES: usize = 1 << 17;
/// No limit stops an audited sandbox, so its processes are followed only this far past `maxProcesses`.
pub const AUDITED_EXCESS: u64 = 256;

/// Entries of all policies together. The maps allocate them on demand.
pub const NAME_ENTRIES: usize = 1 << 19;
pub const GLOB_ENTRIES: usize = 1 << 13;
/// A power of two.
pub const NAME_BITS: usize = 1 << 19;
pub const SHORT_EDGES: usize = 4096;
pub const PREFIX_ENTRIES: usize = 1 << 22;
pub const HOST_ENTRIES: usize = 1 << 20;
pub const PORT_ENTRIES: usize = 1 << 21;
/// Room for the old and the new policies while they change places, and for those of `run`.
pub const POLICY_ENTRIES: usize = 4 * POLICIES;

pub const EVENT_RING_BYTES: usize = 2 << 20;
/// A sandbox's share of the ring each second. Violations beyond it are counted, not itemised.
pub const EVENTS_PER_SECOND: u64 = 1000;
/// Its share once the ring is half full, which keeps the rest for quiet neighbours.
pub const EVENTS_PER_SECOND_WHEN_BUSY: u64 = 10;

pub const ACTIVITY_RING_BYTES: usize = 2 << 20;
/// A sandbox's share of that ring each second, for each of its `activity_windows`.
pub const ACTIVITY_PER_SECOND: u64 = 20_000;
pub const ACTIVITY_PER_SECOND_WHEN_BUSY: u64 = 100;
/// No argument is longer, and none begins later.
pub const ARGUMENT_BYTES: usize = 4096;
pub const ARGUMENTS: u32 = 1024;
/// Programs that may be interrupted on one CPU while each writes a record.
pub const DRAFTS: usize = 4;
/// A socket's further packets to one peer are recorded this often.
pub const SEND_SECONDS: u64 = 60;
