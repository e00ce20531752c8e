//! The maps. The agent alone writes the first group, and the programs the second.

use core::{
    arch::asm,
    intrinsics::{AtomicOrdering, atomic_xadd, atomic_xchg},
};

use agent_common::{
    files::Node,
    globs::{Glob, GlobKey},
    hook::Hook,
    hosts::{CallKey, HostKey},
    leases::{Lease, LeaseKey},
    limits,
    network::{Address, Endpoint, Flow, FlowKey, PortKey, PrefixKey, Route},
    record::{Untold, Violation},
    runtime::{GuardedNetwork, Gvisor, Mark, ProgramKey, ProgramStep},
    sandbox::{CgroupPath, Enrolment, PolicyKey, SandboxState, Settings},
    shortcuts::ShortEdge,
    succession::{Inherited, Standing},
    violation::{Loss, ProxyTally, Tally},
};
use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_PSEUDO_MAP_VALUE},
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage},
    macros::btf_map,
};

use crate::{
    activity::Draft,
    answers::Framing,
    connections::Connection,
    lookups::QueryKey,
    recent::Recent,
    server_names::Handshake,
    shares::{Notes, Occupant, Place},
};

type OnDemand<K, V, const MAX: usize> = HashMap<K, V, MAX, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map]
pub static POLICIES: OnDemand<PolicyKey, Settings, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static SETTINGS_COPIES: Array<Settings, { limits::POLICIES }> = Array::new();
/// The key is a `NameKey`, whose first field the trie adds.
#[btf_map]
pub static NAMES: LpmTrie<[u32; 11], Node, { limits::NAME_ENTRIES }> = LpmTrie::new();
#[btf_map]
pub static GLOBS: OnDemand<GlobKey, Glob, { limits::GLOB_ENTRIES }> = HashMap::new();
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
/// Where the proxy listens.
#[btf_map]
pub static PROXIES: OnDemand<Endpoint, u8, { limits::NODE_ADDRESSES }> = HashMap::new();
/// What the proxy did, by ledger. No program reads it: it is a map so that it lasts as long as `TOTALS`.
#[btf_map]
pub static PROXY_TOTALS: OnDemand<u64, ProxyTally, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static NODE_ADDRESSES: OnDemand<Address, u8, { limits::NODE_ADDRESSES }> = HashMap::new();
#[btf_map]
pub static SELECTORS: OnDemand<
    CgroupPath,
    Enrolment,
    { 2 * limits::SELECTORS + limits::NAMES_PER_CONTAINER * limits::CONTAINERS },
> = HashMap::new();
#[btf_map]
pub static RUNTIMES: OnDemand<ProgramKey, ProgramStep, { 2 * limits::RUNTIME_COMPONENTS }> = HashMap::new();
/// By the inode number of the network namespace.
#[btf_map]
pub static GUARDED_NETWORKS: OnDemand<u32, GuardedNetwork, { limits::SANDBOXES }> = HashMap::new();
#[btf_map]
pub static RESTRAINTS: OnDemand<u64, u64, { limits::SANDBOXES }> = HashMap::new();
/// 0 saves a search of `RESTRAINTS` for each packet.
#[btf_map]
pub static MAY_BE_ISOLATED: Array<u64, 1> = Array::new();

#[btf_map]
pub static STANDING: Array<Standing, 1> = Array::new();
/// A set shares this, `CONNECTIONS` and `HANDSHAKES` with those that it follows.
#[btf_map]
pub static LEADER: Array<u64, 1> = Array::new();
/// What earlier sets counted. No program reads these.
#[btf_map]
pub static PAST_TOTALS: OnDemand<u64, Tally, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static PAST_SANDBOXES: OnDemand<u64, Inherited, { limits::SANDBOXES }> = HashMap::new();
#[btf_map]
pub static PAST_LOSSES: Array<u64, { Loss::COUNT }> = Array::new();

/// `SELECTORS` by cgroup id. The agent adds the cgroups that exist, and a program those made later.
/// Allocated ahead, as that program runs with interrupts off and must not fail.
#[btf_map]
pub static ENROLLED: HashMap<u64, Enrolment, { 2 * limits::SELECTORS + limits::CONTAINERS }> = HashMap::new();
#[btf_map]
pub static EPOCH: Array<u64, 1> = Array::new();

#[btf_map]
pub static RECENT_CGROUPS: Array<[Recent<2>; limits::RECENT_CGROUPS], 1> = Array::new();
#[btf_map]
pub static RECENT_ROUTES: Array<Recent<4>, { limits::RECENT_ROUTES }> = Array::new();
#[btf_map]
pub static TOTALS: OnDemand<u64, Tally, { limits::POLICY_ENTRIES }> = HashMap::new();
#[btf_map]
pub static SANDBOXES: OnDemand<u64, SandboxState, { limits::SANDBOXES }> = HashMap::new();
/// The sandbox that each live process is charged to.
#[btf_map]
pub static PROCESSES: OnDemand<u32, Charge, { limits::PROCESSES }> = HashMap::new();
/// The runtimes' processes. Allocated ahead, as forks are seen with interrupts off.
#[btf_map]
pub static MARKS: HashMap<u32, Mark, { limits::MARKS }> = HashMap::new();
/// By cgroup. The agent adds those that gVisor entered before the programs came.
#[btf_map]
pub static GVISORS: OnDemand<u64, Gvisor, { limits::SANDBOXES }> = HashMap::new();
/// 0 saves a search of `GVISORS` for each open and fork.
#[btf_map]
pub static MAY_BE_GVISOR: Array<u64, 1> = Array::new();
#[btf_map]
pub static FLOWS: LruHashMap<FlowKey, Flow, { limits::FLOWS }> = LruHashMap::new();
#[btf_map]
pub static LEASES: LruHashMap<LeaseKey, Lease, { limits::LEASES }> = LruHashMap::new();
#[btf_map]
pub static HINTS: LruHashMap<LeaseKey, Lease, { limits::HINTS }> = LruHashMap::new();
/// By the cookie of a TCP socket to a resolver.
#[btf_map]
pub static ANSWER_STREAMS: LruHashMap<u64, Framing, { limits::QUERIES }> = LruHashMap::new();
/// By sandbox.
#[btf_map]
pub static NOTES: LruHashMap<u64, Notes, { limits::HINTS }> = LruHashMap::new();
#[btf_map]
pub static PLACES: LruHashMap<Place, Occupant, { limits::PLACES }> = LruHashMap::new();
#[btf_map]
pub static CONNECTIONS: SkStorage<Connection> = SkStorage::new();
#[btf_map]
pub static HANDSHAKES: SkStorage<Handshake> = SkStorage::new();
#[btf_map]
pub static GVISOR_HANDSHAKES: LruHashMap<FlowKey, Handshake, { limits::GVISOR_HANDSHAKES }> =
    LruHashMap::new();
/// When each was sent, in seconds since boot.
#[btf_map]
pub static QUERIES: LruHashMap<QueryKey, u32, { limits::QUERIES }> = LruHashMap::new();
/// The sandbox behind each connection to the proxy.
#[btf_map]
pub static CALLS: LruHashMap<CallKey, u64, { limits::CALLS }> = LruHashMap::new();
/// The sandbox that opened each pseudo-terminal's master, by the address of that open file.
#[btf_map]
pub static TERMINALS: LruHashMap<u64, u64, { limits::TERMINALS }> = LruHashMap::new();
/// The sandbox that made each System V object, by its address.
#[btf_map]
pub static IPC_OBJECTS: LruHashMap<u64, u64, { limits::IPC_OBJECTS }> = LruHashMap::new();
/// The dentry that each sandboxed thread was last refused to create.
#[btf_map]
pub static REFUSED_CREATIONS: LruHashMap<u32, u64, { limits::REFUSED_CREATIONS }> = LruHashMap::new();
#[btf_map]
pub static GIVEN_STREAMS: LruHashMap<GivenStream, u8, { limits::GIVEN_STREAMS }> = LruHashMap::new();
#[btf_map]
pub static PROOFS: Array<u64, { Hook::COUNT }> = Array::new();
#[btf_map]
pub static LOSSES: Array<u64, { Loss::COUNT }> = Array::new();
#[btf_map]
pub static EVENTS: RingBuf<Violation, { limits::EVENT_RING_BYTES }> = RingBuf::new();
#[btf_map]
pub static ACTIVITY: RingBuf<Violation, { limits::ACTIVITY_RING_BYTES }> = RingBuf::new();
#[btf_map]
pub static DRAFTS: PerCpuArray<Draft, { limits::DRAFTS }> = PerCpuArray::new();
/// When each was last recorded.
#[btf_map]
pub static RECORDED_FLOWS: LruHashMap<FlowKey, u64, { limits::HINTS }> = LruHashMap::new();
/// By sandbox. The agent takes the entries out.
#[btf_map]
pub static UNTOLD: OnDemand<u64, Untold, { limits::SANDBOXES }> = HashMap::new();
/// How many entries that has had. It spares the agent a search of its empty buckets.
#[btf_map]
pub static UNTOLD_MADE: Array<u64, 1> = Array::new();

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Charge {
    pub sandbox: u64,
    /// Tells it from a later process with the same id.
    pub process: u64,
    /// What it adds to its sandbox's `extra_threads`.
    pub extra_threads: u64,
}

/// An open file. Addresses are used again, but hardly these two together with the same number.
#[repr(C)]
pub struct GivenStream {
    pub sandbox: u64,
    pub file: u64,
    pub inode: u64,
    pub inode_number: u64,
}

/// A pointer into a map's value, which other CPUs use at the same time.
pub struct Shared<T>(*mut T);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

/// The one element of an array, without a lookup.
macro_rules! sole {
    ($array:ident) => {
        $crate::maps::Shared::sole::<{ agent_common::layout::placeholder::of_array(stringify!($array)) }>(
            &$crate::maps::$array,
        )
    };
}
pub(crate) use sole;

impl<T> Shared<T> {
    /// Call it through `sole!`.
    #[inline(always)]
    pub fn sole<const PLACEHOLDER: u32>(_array: &Array<T, 1>) -> Self {
        let value;
        // SAFETY: the instruction only sets a register, to the address of the value of the map that the agent puts in.
        unsafe {
            asm!(
                "ld_pseudo {}, {}, {}",
                out(reg) value,
                const BPF_PSEUDO_MAP_VALUE,
                const PLACEHOLDER,
                options(nomem, nostack, preserves_flags)
            );
        }
        Self(value)
    }

    #[inline(always)]
    pub fn in_map<K, const MAX: usize, const FLAGS: usize>(
        map: &HashMap<K, T, MAX, FLAGS>,
        key: &K,
    ) -> Option<Self> {
        map.get_ptr_mut(key).map(Self)
    }

    #[inline(always)]
    pub fn in_lru<K, const MAX: usize>(map: &LruHashMap<K, T, MAX>, key: &K) -> Option<Self> {
        map.get_ptr_mut(key).map(Self)
    }

    #[inline(always)]
    pub fn in_array<const MAX: usize>(array: &Array<T, MAX>, index: u32) -> Option<Self> {
        array.get_ptr_mut(index).map(Self)
    }

    #[inline(always)]
    pub fn on_this_cpu<const MAX: usize>(array: &PerCpuArray<T, MAX>, index: u32) -> Option<Self> {
        array.get_ptr_mut(index).map(Self)
    }

    #[inline(always)]
    pub fn part<P>(self, select: impl FnOnce(&mut T) -> &mut P) -> Shared<P> {
        // SAFETY: a map's value outlives the program's run, and the borrow only computes an address.
        Shared(select(unsafe { &mut *self.0 }))
    }

    /// For a value that is too large to copy, and that only its own process changes.
    #[inline(always)]
    pub fn view(&self) -> &T {
        // SAFETY: the pointer is into a map, and every bit pattern of a value is valid.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    pub fn change(self, change: impl FnOnce(&mut T)) {
        // SAFETY: as for `view`.
        change(unsafe { &mut *self.0 });
    }

    /// For a global function.
    #[inline(always)]
    pub fn pointer(self) -> *mut T {
        self.0
    }

    #[inline(always)]
    pub fn get(self) -> T {
        // SAFETY: the pointer is into a map, and every bit pattern of a value is valid.
        unsafe { self.0.read() }
    }
}

impl Shared<u64> {
    #[inline(always)]
    pub fn set(self, value: u64) {
        // SAFETY: the pointer is into a map, and an aligned word is stored whole.
        unsafe { self.0.write_volatile(value) }
    }

    #[inline(always)]
    pub fn add(self, amount: i64) {
        // SAFETY: the pointer is into a map, and is aligned.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(self.0, amount.cast_unsigned()) };
    }

    #[inline(always)]
    pub fn swap(self, value: u64) -> u64 {
        // SAFETY: as for `add`.
        unsafe { atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(self.0, value) }
    }

    /// With a relaxed order, LLVM picks an instruction that does not fetch.
    #[inline(always)]
    pub fn fetch_add(self, amount: i64) -> u64 {
        // SAFETY: as for `add`.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(self.0, amount.cast_unsigned()) }
    }
}
