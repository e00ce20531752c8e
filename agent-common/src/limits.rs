//! Every limit, in one place.

pub const POLICY_FILE_BYTES: usize = 1 << 20;
pub const POLICIES: usize = 256;
pub const SANDBOXES: usize = 10_000;
/// The longest policy name: one byte less than its field, and the same as a Kubernetes label value.
pub const POLICY_NAME_BYTES: usize = 63;

pub const PATHS: usize = 1024;
/// The most components in a rule's path. The programs keep this many ancestors of a file in a circular
/// buffer, so it must be a power of two.
pub const PATH_COMPONENTS: usize = 16;
/// The kernel's `NAME_MAX`.
pub const NAME_BYTES: usize = 255;
/// The most iterations that `bpf_loop` allows. A file that deep would need gigabytes of dentries.
pub const WALK_STEPS: u32 = 1 << 23;
/// The most path trie entries of one policy. Overlapping `*` patterns multiply, so the compiled size needs a
/// limit of its own.
pub const PATH_TRIE_ENTRIES_PER_POLICY: usize = 1 << 16;
/// The most distinct globs in one directory, or among the `**/` patterns. Each takes one bit of a mask.
pub const GLOBS_PER_STATE: u32 = 32;

/// The kernel's `UNIX_PATH_MAX`, less the leading zero byte.
pub const ABSTRACT_NAME_BYTES: usize = 107;
/// Standard streams that are being passed over Unix sockets. The least recently used is evicted first.
pub const GIVEN_STREAMS: usize = 8192;
/// The cached results of the search for a container's layer. An evicted one is only searched for again.
pub const LAYERS: usize = 2048;
/// Pseudo-terminals that sandboxes have created. The least recently used is evicted first.
pub const TERMINALS: usize = 2048;
/// System V objects that sandboxes have created in the host's IPC namespace. The least recently used is
/// evicted first.
pub const IPC_OBJECTS: usize = 4096;
/// How many of the paths that bind mounts give a file are tried, when a change of its attributes needs a
/// writable one.
pub const PATHS_PER_FILE: u32 = 16;
/// Threads that are between two hooks of one refused open.
pub const REFUSED_CREATIONS: usize = 1024;

pub const PREFIXES: usize = 4096;
/// Addresses whose route is cached, host-wide. A power of two.
pub const RECENT_ROUTES: usize = 1024;
pub const RESOLVERS: usize = 64;
pub const PORT_ENTRIES_PER_POLICY: usize = 1 << 16;
/// The most prefixes that can contain one address: one for each length of an IPv6 prefix.
pub const NESTED_PREFIXES: usize = 129;
/// Addresses that the Kubernetes API server has had. The oldest is evicted first.
pub const API_SERVERS: usize = 64;
/// The node's addresses, with the service addresses that are bound on it and each of their ports.
pub const NODE_ADDRESSES: usize = 1 << 20;
/// The addresses at which sandboxes can reach the proxy.
pub const PROXY_ADDRESSES: usize = 4096;
/// Sandboxed threads whose latest `connect` or `sendmsg` address is kept. It is needed only during that
/// syscall, and the least recently used is evicted first.
pub const SYSCALL_REQUESTS: usize = 4096;
/// Recently seen peers of sandboxed sockets, host-wide. The least recently used is evicted first.
pub const FLOWS: usize = 8192;
/// How long a UDP socket may reply to a peer after that peer's last datagram.
pub const REPLY_SECONDS: u64 = 120;

pub const HOSTS: usize = 1024;
/// The longest host name, without its terminator. The BPF stack cannot hold the 253 bytes that DNS allows.
pub const HOST_NAME_BYTES: usize = 127;
/// DNS search domains. Kubernetes gives a pod at most this many.
pub const SEARCH_SUFFIXES: usize = 32;
pub const CREDENTIALS: usize = 64;
/// DNS cache entries, host-wide. The least recently used is evicted first.
pub const DNS_CACHE_ENTRIES: usize = 16_384;
/// DNS queries that await an answer, host-wide. The least recently used is evicted first.
pub const QUERIES: usize = 8192;
/// Pairs of a sandbox and a backend of a DNS service. The least recently used is evicted first.
pub const DNS_BACKENDS: usize = 4096;
/// The size of the filter on those backends' ports. A power of two.
pub const DNS_BACKEND_PORTS: usize = 4096;
/// Entries of the second DNS cache, which serves policies without host rules and only puts host names into
/// events. The maps `NOTES` and `RECORDED_FLOWS` have this size too.
pub const EVENT_DNS_CACHE_ENTRIES: usize = 4096;
/// A sandbox's quota in each DNS cache and in the flow table is the map's size divided by this.
pub const QUOTA_DIVISOR: usize = 8;
/// Entries whose owner is tracked for the quotas: enough for four sandboxes that fill theirs.
pub const QUOTA_SLOTS: usize = 16_384;
/// The rate budget: how many short-lived map entries one sandbox may add each second. It keeps a neighbour's
/// entries from being evicted before they are used.
pub const INSERTS_PER_SECOND: u64 = 2000;
pub const PORTS_PER_HOST_RULE: usize = 64;
/// The longest DNS query. No resolver library sends a longer one.
pub const QUERY_BYTES: u16 = 1024;
pub const QUERY_SECONDS: u32 = 60;
/// The shortest lifetime of a DNS cache entry. Programs keep using an address for longer than a short TTL
/// says.
pub const MIN_DNS_CACHE_SECONDS: u32 = 300;
pub const MAX_DNS_CACHE_SECONDS: u32 = 86_400;
/// DNS cache entries for one sandbox and address, one for each host rule. The oldest is evicted first.
pub const NAMES_PER_ADDRESS: u64 = 8;
pub const RECORDS_PER_ANSWER: u16 = 256;
pub const MESSAGES_PER_SEGMENT: u32 = 16;
/// How long a TCP connection to a DNS server may stall, as it does after a refused query.
pub const STUCK_QUERY_MILLISECONDS: u32 = 2000;
/// gVisor connections whose SNI or `Host` is being checked, or recently was. The least recently used is
/// evicted first.
pub const GVISOR_HANDSHAKES: usize = 1024;
/// Connections to the proxy that it has not accepted yet.
pub const PROXY_CONNECTIONS: usize = 4096;

/// How far below the root a sandbox's own cgroup may lie. Its children may go on to any depth.
pub const CGROUP_DEPTH: u32 = 16;
/// The longest cgroup path. Its field has two bytes more: one for the terminator, and one so that a longer,
/// truncated path never matches.
pub const CGROUP_PATH_BYTES: usize = 254;
/// Cgroups whose sandbox is cached. Cgroups whose ids map to the same slot evict each other.
pub const RECENT_CGROUPS: usize = 4096;
pub const SELECTORS: usize = 4096;
/// Containers that a policy matches, stopped ones included.
pub const CONTAINERS: usize = SANDBOXES;
/// Cgroups that are enrolled by a container's name, and whose creator is a rootless engine or is in a
/// container or a sandbox.
pub const DELEGATED_CGROUPS: usize = 1024;
pub const ENGINE_USERS: usize = 256;
/// The names that engines may give a container's cgroup, for each engine.
pub const NAMES_PER_CONTAINER: usize = 3;
/// Marked processes of runtimes and monitors at one time, host-wide. Beyond this, a container fails to start.
pub const MARKS: usize = 8192;
/// How many of `MARKS` may be in lineages that the host's root did not begin.
pub const USER_MARKS: usize = 2048;
pub const RUNTIME_COMPONENTS: usize = 4096;
/// The longest component of a runtime's path. Its field is larger, so that a longer, truncated name never
/// matches.
pub const RUNTIME_NAME_BYTES: usize = 94;
/// Live processes of all sandboxes together.
pub const PROCESSES: usize = 1 << 17;
/// How many processes beyond `maxProcesses` are tracked in audit mode, where no limit stops a sandbox from
/// forking.
pub const AUDITED_EXCESS: u64 = 256;

/// Path trie entries of all policies together. This and the other `*_ENTRIES` maps allocate on demand.
pub const PATH_TRIE_ENTRIES: usize = 1 << 19;
pub const GLOB_ENTRIES: usize = 1 << 13;
/// The size in bits of the filter in front of the path trie. A power of two.
pub const NAME_BITS: usize = 1 << 19;
pub const SHORT_EDGES: usize = 4096;
pub const PREFIX_ENTRIES: usize = 1 << 22;
pub const HOST_ENTRIES: usize = 1 << 20;
pub const PORT_ENTRIES: usize = 1 << 21;
/// Enough for the old and the new policies during a reload, and for those of `run`.
pub const POLICY_ENTRIES: usize = 4 * POLICIES;

/// Distinct entries in the `programs` lists of one policy.
pub const PROGRAMS: usize = 16;
/// The listed programs that one process can descend from at a time.
pub const TAGS_PER_PROCESS: usize = 4;
/// Live processes that run a listed program or descend from one, host-wide.
pub const TAGGED_PROCESSES: usize = 8192;

pub const GRANTS_PER_SANDBOX: usize = 8;
/// Live grants, host-wide. Each is a compiled policy of its own.
pub const GRANTS: usize = 64;
/// Sandboxes that have or had a grant, each under its old and its new policy during a reload.
pub const SCHEDULES: usize = 1024;
/// `POLICY_ENTRIES`, and the policies that are derived from those for grants and for listed programs.
pub const SETTINGS_ENTRIES: usize = 2 * POLICY_ENTRIES;

pub const EVENT_BUFFER_BYTES: usize = 2 << 20;
/// A sandbox's quota of records in the violations ring buffer each second. Violations beyond it are counted,
/// but get no record.
pub const EVENTS_PER_SECOND: u64 = 1000;
/// The quota once the ring buffer is half full, which keeps the remaining space for quiet neighbours.
pub const EVENTS_PER_SECOND_WHEN_BUSY: u64 = 10;

pub const ACTIVITY_BUFFER_BYTES: usize = 2 << 20;
/// A sandbox's quota of records in the activity ring buffer each second, for each of its `activity_windows`.
pub const ACTIVITY_PER_SECOND: u64 = 20_000;
pub const ACTIVITY_PER_SECOND_WHEN_BUSY: u64 = 100;
/// The longest exec argument that is recorded, and also the last offset at which a recorded argument may
/// begin.
pub const ARGUMENT_BYTES: usize = 4096;
pub const ARGUMENTS: u32 = 1024;
/// Scratch buffers on each CPU: how many programs may be interrupted there while each writes an activity
/// record.
pub const SCRATCH_BUFFERS: usize = 4;
/// The interval at which a socket's further packets to the same peer are recorded.
pub const SEND_SECONDS: u64 = 60;
