//! The maps. The agent alone writes the first group, and the programs the second.
//!
//! The maps are pinned by name and an upgrade finds them by it, so their names must not change.

use agent_common::{
    dns_cache::{DnsCacheEntry, DnsCacheKey},
    files::Node,
    globs::{Glob, GlobKey},
    grants::{Schedule, ScheduleKey},
    handover::{HandoverState, Inherited},
    hook::Hook,
    hosts::HostKey,
    limits,
    network::{Endpoint, Flow, FlowKey, PortKey, PrefixKey, Route},
    node::NodeLocation,
    proxy::{ProxyConnection, ProxyConnectionKey},
    record::{Dropped, Violation},
    runtime::{FilteredNetwork, Gvisor, Mark, ProgramKey, ProgramStep},
    sandbox::{CgroupPath, Charge, Enrolment, FillableMap, PolicyKey, SandboxState, Settings},
    shortcuts::ShortEdge,
    violation::{EventCounts, Loss, ProxyCounts},
};
use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    macros::btf_map,
};

use super::{
    seqlock::CacheEntry,
    values::{
        BackendKey, ConnectRequest, Connection, Framing, GivenStream, Handshake, LayerKey, ProcessTags,
        QueryKey, QuotaKey, QuotaSlot, ScratchBuffer, Service, SocketTags, SyscallRequest, Usage,
    },
};

type OnDemand<K, V, const MAX: usize> = HashMap<K, V, MAX, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map]
pub static POLICIES: OnDemand<PolicyKey, Settings, { limits::SETTINGS_ENTRIES }> = HashMap::new();
/// A cache of `POLICIES`, as an array is faster to look up than a hash table.
#[btf_map]
pub static SETTINGS_COPIES: Array<Settings, { limits::POLICIES }> = Array::new();
/// The path trie. The key is a `PathKey`, whose first field the LPM trie adds.
#[btf_map]
pub static NAMES: LpmTrie<[u32; 11], Node, { limits::PATH_TRIE_ENTRIES }> = LpmTrie::new();
#[btf_map]
pub static GLOBS: OnDemand<GlobKey, Glob, { limits::GLOB_ENTRIES }> = HashMap::new();
/// This and `NAME_BITS` save most searches of the path trie. See `agent_common::shortcuts`.
#[btf_map]
pub static SHORT_EDGES: Array<ShortEdge, { limits::SHORT_EDGES }> = Array::new();
#[btf_map]
pub static NAME_BITS: Array<u64, { limits::NAME_BITS / 64 }> = Array::new();
#[btf_map]
pub static PREFIXES: LpmTrie<PrefixKey, Route, { limits::PREFIX_ENTRIES }> = LpmTrie::new();
#[btf_map]
pub static PORTS: LpmTrie<PortKey, Route, { limits::PORT_ENTRIES }> = LpmTrie::new();
#[btf_map]
pub static HOSTS: LpmTrie<HostKey, Route, { limits::HOST_ENTRIES }> = LpmTrie::new();
/// The policies that apply to sandboxes with grants, and until when.
#[btf_map]
pub static GRANTS: OnDemand<ScheduleKey, Schedule, { limits::SCHEDULES }> = HashMap::new();

/// The users of rootless engines.
#[btf_map]
pub static ENGINE_USERS: OnDemand<u32, u8, { limits::ENGINE_USERS }> = HashMap::new();
/// Where the proxy listens.
#[btf_map]
pub static PROXIES: OnDemand<Endpoint, u8, { limits::PROXY_ADDRESSES }> = HashMap::new();
/// The port on 127.0.0.1 and ::1 that connections are redirected to, in every network namespace. 0 if there is none.
#[btf_map]
pub static REDIRECT_PORT: Array<u64, 1> = Array::new();
/// Socket storage that marks the transparent proxy's own listeners.
#[btf_map]
pub static PROXY_LISTENERS: SkStorage<u64> = SkStorage::new();
/// The network namespaces, by inode number, in which the agent has opened the transparent proxy's listeners or has
/// failed to.
#[btf_map]
pub static PROXY_NETWORKS: OnDemand<u32, u8, { limits::SANDBOXES }> = HashMap::new();
/// The proxy's counters for each policy. No program reads it: it is a map so that it lasts as long as
/// `TOTALS`.
#[btf_map]
pub static PROXY_TOTALS: OnDemand<u64, ProxyCounts, { limits::POLICY_ENTRIES }> = HashMap::new();
/// The `exactness` that a rule needs for each address that is bound on the node, and for each service's port.
#[btf_map]
pub static NODE_ADDRESSES: LpmTrie<Endpoint, u32, { limits::NODE_ADDRESSES }> = LpmTrie::new();
#[btf_map]
pub static SELECTORS: OnDemand<
    CgroupPath,
    Enrolment,
    { 2 * limits::SELECTORS + limits::NAMES_PER_CONTAINER * limits::CONTAINERS },
> = HashMap::new();
#[btf_map]
pub static RUNTIMES: OnDemand<ProgramKey, ProgramStep, { 2 * limits::RUNTIME_COMPONENTS }> = HashMap::new();
/// gVisor's network namespaces whose devices have the tc filters, by the namespace's inode number.
#[btf_map]
pub static GUARDED_NETWORKS: OnDemand<u32, FilteredNetwork, { limits::SANDBOXES }> = HashMap::new();
/// The responses in force against each sandbox, such as isolation.
#[btf_map]
pub static RESTRAINTS: OnDemand<u64, u64, { limits::SANDBOXES }> = HashMap::new();
/// 0 if no sandbox is isolated, which saves a lookup in `RESTRAINTS` for each packet.
#[btf_map]
pub static MAY_BE_ISOLATED: Array<u64, 1> = Array::new();

/// This set's generation, and the state of its handover.
#[btf_map]
pub static STANDING: Array<HandoverState, 1> = Array::new();
/// The generation of the active set. A new set shares this map and the socket storage with the set that it
/// replaces.
#[btf_map]
pub static LEADER: Array<u64, 1> = Array::new();
/// The counters of earlier sets. No program reads this map or the next two.
#[btf_map]
pub static PAST_TOTALS: OnDemand<u64, EventCounts, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static PAST_SANDBOXES: OnDemand<u64, Inherited, { limits::SANDBOXES }> = HashMap::new();
#[btf_map]
pub static PAST_LOSSES: Array<u64, { Loss::COUNT }> = Array::new();

/// `SELECTORS` by cgroup id. The agent adds the cgroups that exist, and a program those created later.
/// Preallocated, as that program runs with interrupts off and must not fail.
#[btf_map]
pub static ENROLLED: HashMap<
    u64,
    Enrolment,
    { 2 * limits::SELECTORS + limits::CONTAINERS + limits::DELEGATED_CGROUPS },
> = HashMap::new();
/// The cgroups in `ENROLLED` that have a container's name and that the host's root did not create. Its size
/// is their quota.
#[btf_map]
pub static DELEGATED: HashMap<u64, u8, { limits::DELEGATED_CGROUPS }> = HashMap::new();
#[btf_map]
pub static EPOCH: Array<u64, 1> = Array::new();
/// Written once, before any hook is attached.
#[btf_map]
pub static NODE: Array<NodeLocation, 1> = Array::new();

#[btf_map]
pub static RECENT_CGROUPS: Array<[CacheEntry<2>; limits::RECENT_CGROUPS], 1> = Array::new();
#[btf_map]
pub static RECENT_ROUTES: Array<CacheEntry<4>, { limits::RECENT_ROUTES }> = Array::new();
#[btf_map]
pub static TOTALS: OnDemand<u64, EventCounts, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static SANDBOXES: OnDemand<u64, SandboxState, { limits::SANDBOXES }> = HashMap::new();
/// The sandbox that each live process is charged to.
#[btf_map]
pub static PROCESSES: OnDemand<u32, Charge, { limits::PROCESSES }> = HashMap::new();
/// The listed programs that each process runs or descends from. An upgrade shares it.
#[btf_map]
pub static PROCESS_TAGS: OnDemand<u32, ProcessTags, { limits::TAGGED_PROCESSES }> = HashMap::new();

/// Socket storage for the same, as of the socket's latest destination.
#[btf_map]
pub static SOCKET_TAGS: SkStorage<SocketTags> = SkStorage::new();

/// The marks of container runtimes' processes. Preallocated, as forks are seen with interrupts off.
#[btf_map]
pub static MARKS: HashMap<u32, Mark, { limits::MARKS }> = HashMap::new();
/// The processes in `MARKS` whose lineage the host's root did not begin. Its size is their quota.
#[btf_map]
pub static USER_MARKS: HashMap<u32, u8, { limits::USER_MARKS }> = HashMap::new();
/// The cgroups that gVisor runs in. The agent adds those that it entered before the programs were attached.
#[btf_map]
pub static GVISORS: OnDemand<u64, Gvisor, { limits::SANDBOXES }> = HashMap::new();
/// 0 if gVisor has not run, which saves a lookup in `GVISORS` for each open and fork.
#[btf_map]
pub static MAY_BE_GVISOR: Array<u64, 1> = Array::new();
/// Which side of a flow sent first.
#[btf_map]
pub static FLOWS: LruHashMap<FlowKey, Flow, { limits::FLOWS }> = LruHashMap::new();
/// The DNS cache: the names that resolved to each address, for each sandbox.
#[btf_map]
pub static LEASES: LruHashMap<DnsCacheKey, DnsCacheEntry, { limits::DNS_CACHE_ENTRIES }> = LruHashMap::new();
/// The DNS cache whose entries allow nothing, and only put host names into events.
#[btf_map]
pub static HINTS: LruHashMap<DnsCacheKey, DnsCacheEntry, { limits::EVENT_DNS_CACHE_ENTRIES }> =
    LruHashMap::new();
/// The message boundaries of DNS over TCP, by the cookie of the socket.
#[btf_map]
pub static ANSWER_STREAMS: LruHashMap<u64, Framing, { limits::QUERIES }> = LruHashMap::new();
/// Each sandbox's rate budget and use of its quotas.
#[btf_map]
pub static NOTES: LruHashMap<u64, Usage, { limits::EVENT_DNS_CACHE_ENTRIES }> = LruHashMap::new();
/// The key that occupies each slot of a sandbox's quota.
#[btf_map]
pub static PLACES: LruHashMap<QuotaSlot, QuotaKey, { limits::QUOTA_SLOTS }> = LruHashMap::new();
/// Socket storage for each socket's verdict.
#[btf_map]
pub static CONNECTIONS: SkStorage<Connection> = SkStorage::new();
/// Socket storage for the destination that each socket's `connect` asked for.
#[btf_map]
pub static CONNECT_REQUESTS: SkStorage<ConnectRequest> = SkStorage::new();
/// 0 until a sandbox meets a second sock_addr program, which saves keeping its requests. It is never cleared,
/// and an upgrade shares it, as a request that was kept earlier would be out of date by then.
#[btf_map]
pub static MAY_BE_REWRITTEN: Array<u64, 1> = Array::new();
/// The destination that each sandboxed thread last asked for, by the address of its `struct task_struct`.
#[btf_map]
pub static SYSCALL_REQUESTS: LruHashMap<u64, SyscallRequest, { limits::SYSCALL_REQUESTS }> =
    LruHashMap::new();
/// The DNS service that each backend of a socket load balancer stands for.
#[btf_map]
pub static DNS_BACKENDS: LruHashMap<BackendKey, Service, { limits::DNS_BACKENDS }> = LruHashMap::new();
/// Nonzero for the ports that such backends have had, modulo the array's length.
#[btf_map]
pub static DNS_BACKEND_PORTS: Array<[u8; limits::DNS_BACKEND_PORTS], 1> = Array::new();
/// Socket storage for the check of the SNI or the `Host` header.
#[btf_map]
pub static HANDSHAKES: SkStorage<Handshake> = SkStorage::new();
#[btf_map]
pub static GVISOR_HANDSHAKES: LruHashMap<FlowKey, Handshake, { limits::GVISOR_HANDSHAKES }> =
    LruHashMap::new();
/// The query table: when each DNS query was sent, in seconds since boot.
#[btf_map]
pub static QUERIES: LruHashMap<QueryKey, u32, { limits::QUERIES }> = LruHashMap::new();
/// The sandbox behind each connection to the proxy.
#[btf_map]
pub static CALLS: LruHashMap<ProxyConnectionKey, ProxyConnection, { limits::PROXY_CONNECTIONS }> =
    LruHashMap::new();
/// Socket storage for the destination that a socket had before it was redirected to the proxy.
#[btf_map]
pub static REDIRECTS: SkStorage<Endpoint> = SkStorage::new();
/// The sandboxes that need the transparent proxy in a network namespace. The agent takes the entries out.
#[btf_map]
pub static LISTENER_REQUESTS: OnDemand<u64, u8, { limits::SANDBOXES }> = HashMap::new();
/// The sandbox that opened each pseudo-terminal's master, by the address of that open file.
#[btf_map]
pub static TERMINALS: LruHashMap<u64, u64, { limits::TERMINALS }> = LruHashMap::new();
/// The sandbox that created each System V object, by its address.
#[btf_map]
pub static IPC_OBJECTS: LruHashMap<u64, u64, { limits::IPC_OBJECTS }> = LruHashMap::new();
/// The dentry that each sandboxed thread was last refused to create.
#[btf_map]
pub static REFUSED_CREATIONS: LruHashMap<u32, u64, { limits::REFUSED_CREATIONS }> = LruHashMap::new();
/// The standard streams that a sandbox's processes may pass to each other.
#[btf_map]
pub static GIVEN_STREAMS: LruHashMap<GivenStream, u8, { limits::GIVEN_STREAMS }> = LruHashMap::new();
/// A cache of which root file systems are a container's layer. See `fs::layer`.
#[btf_map]
pub static LAYERS: LruHashMap<LayerKey, u64, { limits::LAYERS }> = LruHashMap::new();
/// The self-test's counters: how often each hook has run for the self-test's sandbox.
#[btf_map]
pub static PROOFS: Array<u64, { Hook::COUNT }> = Array::new();
#[btf_map]
pub static LOSSES: Array<u64, { Loss::COUNT }> = Array::new();
#[btf_map]
pub static FAILED_INSERTS: Array<u64, { FillableMap::COUNT }> = Array::new();
#[btf_map]
pub static EVENTS: RingBuf<Violation, { limits::EVENT_BUFFER_BYTES }> = RingBuf::new();
#[btf_map]
pub static ACTIVITY: RingBuf<Violation, { limits::ACTIVITY_BUFFER_BYTES }> = RingBuf::new();
/// The scratch buffers in which activity records are built.
#[btf_map]
pub static DRAFTS: PerCpuArray<ScratchBuffer, { limits::SCRATCH_BUFFERS }> = PerCpuArray::new();
/// When each flow was last recorded.
#[btf_map]
pub static RECORDED_FLOWS: LruHashMap<FlowKey, u64, { limits::EVENT_DNS_CACHE_ENTRIES }> = LruHashMap::new();
/// The counts of each sandbox's dropped events. The agent takes the entries out.
#[btf_map]
pub static UNTOLD: OnDemand<u64, Dropped, { limits::SANDBOXES }> = HashMap::new();
/// How many entries `UNTOLD` has had. It spares the agent a scan of an empty map.
#[btf_map]
pub static UNTOLD_MADE: Array<u64, 1> = Array::new();
