//! Paddock's interface to the kernel: BPF programs, their maps, and cgroups. Only this crate uses aya.
//!
//! The rest of the agent uses the [`Dataplane`] trait. [`Kernel`] implements it, and `fake::Fake` replaces it in tests.

mod arch;
mod backend;
mod cgroups;
mod counters;
mod enrolment;
mod error;
#[cfg(feature = "testing")]
pub mod fake;
mod gvisor;
mod handover;
pub mod host;
mod kernel;
mod loader;
mod maps;
mod node_bpffs;
mod path_trie;
mod pins;
mod policies;
mod proxy;
mod records;
mod repair;
mod requirements;
mod runtimes;
mod self_test;
mod unavailable;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpListener,
    path::PathBuf,
};

use agent_common::{
    grants::{Schedule, ScheduleKey},
    proxy::ProxyConnectionKey,
    runtime::Family,
    sandbox::{Enrolment, PolicyKey, SandboxState},
    violation::{Action, Kind},
};
use agent_policy::{Compiled, NodeAddress};

pub use self::{
    backend::Backend,
    cgroups::{Cgroup, CgroupTree, Cgroups, Walk, cgroup_in, cgroup_of, lineage, parent},
    counters::{DeliveryCounters, NodeCounters, PolicyCounters},
    enrolment::{Binding, Key},
    error::{Error, Result},
    gvisor::GvisorState,
    kernel::{Kernel, Owner, remove_abandoned, unload},
    pins::{Pins, ProgramSet},
    proxy::{LOOPBACKS, ProxyCaller, ProxyListeners},
    records::{Activity, Components, Record, Records, Unreadable},
    requirements::{Fix, Missing, Requirement},
    self_test::{SelfTest, run_probe},
    unavailable::Unavailable,
};

/// The host's settings that the BPF programs need.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostConfig {
    pub node_addresses: Vec<NodeAddress>,
    pub proxy_listeners: ProxyListeners,
    /// The uids of rootless container engines, which may create a container's cgroup just as root may.
    pub engine_users: BTreeSet<u32>,
}

/// The enrolments that earlier daemons left in the kernel. Loading the first policies must not release them.
#[derive(Default)]
pub struct Inheritance {
    /// The cgroup names that those daemons registered, each with its policy's name.
    pub names: Vec<(String, String)>,
    /// The ids of the cgroups that they enrolled.
    pub cgroups: BTreeSet<u64>,
    pub engine_users: BTreeSet<u32>,
}

/// The kernel operations that Paddock uses. Any thread may read, and may write enrolments. Only one thread at a time
/// may load or unload policies, or run the self-test.
pub trait Dataplane: Send + Sync {
    /// Why no program could be loaded, with the remedy. Only [`Unavailable`] has a cause.
    fn cannot_enforce(&self) -> Option<&str> {
        None
    }

    fn cgroups(&self) -> &dyn CgroupTree;
    fn backend(&self) -> Option<Backend>;

    /// Writes a policy's rules under its key. They have no effect until an enrolment names that key.
    fn load_policy(&self, policy: &Compiled) -> Result<()>;
    /// Removes a policy's rules but keeps its counters. Its cgroups must all have been removed.
    fn unload_policy(&self, policy: &Compiled) -> Result<()>;
    /// Whether the policy is completely loaded.
    fn has_policy(&self, key: PolicyKey) -> Result<bool>;
    fn loaded_policies(&self) -> Result<BTreeSet<PolicyKey>>;
    /// Removes the rules of every policy not in `keys`, whoever wrote them. This is slow, as it iterates over each map.
    fn retain_policies(&self, keys: &BTreeSet<PolicyKey>) -> Result<()>;

    /// The policies that apply to the sandboxes with grants, and until when.
    fn schedules(&self) -> Result<BTreeMap<ScheduleKey, Schedule>>;
    fn schedule(&self, key: ScheduleKey) -> Result<Option<Schedule>>;
    /// Writes a schedule, whose policies must be loaded, or removes it.
    fn set_schedule(&self, key: ScheduleKey, schedule: Option<Schedule>) -> Result<()>;

    fn enrolment(&self, key: &Key) -> Result<Option<Enrolment>>;
    fn enrolments(&self) -> Result<BTreeMap<Key, Enrolment>>;
    /// The subset of `enrolments` that is keyed by cgroup id.
    fn enrolled_cgroups(&self) -> Result<BTreeMap<u64, Enrolment>>;
    fn enrol(&self, key: &Key, enrolment: Enrolment) -> Result<()>;
    /// Adds a placeholder entry if the key has none, so that a later `enrol` cannot fail on a full map.
    fn reserve(&self, key: &Key) -> Result<()>;
    fn unenrol(&self, key: &Key) -> Result<()>;
    /// How many times the BPF programs failed to enrol a new cgroup. It never decreases.
    fn missed_enrolments(&self) -> Result<u64>;
    /// Fails if the maps have no capacity to track one more sandbox, process or container runtime.
    fn check_tracking_capacity(&self) -> Result<()>;
    fn inheritance(&self) -> Result<Inheritance>;

    fn set_host_config(&self, config: &HostConfig) -> Result<()>;
    /// Registers the default container runtimes and `extra`, along with the current targets of their symlinks.
    fn set_runtimes(&self, extra: &[PathBuf]) -> Result<()>;
    /// Makes these the active programs, and removes those of earlier daemons. Every sandbox must be enrolled first.
    fn take_over(&self) -> Result<()>;
    /// Runs the task iterator, which counts the processes that were in a sandbox before its enrolment.
    fn count_processes(&self) -> Result<()>;
    /// The family of a process that is a monitor, a helper, or a runtime that is still setting the sandbox up.
    fn runtime_family(&self, pid: u32, sandbox: u64) -> Result<Option<Family>>;

    /// Attaches the hooks of the exec control, unless they are attached. They stay, and each later self-test covers them.
    fn attach_exec_hooks(&self) -> Result<()>;
    /// Runs a probe process that attempts each forbidden operation. If the probe cannot run, every hook fails.
    fn self_test(&self) -> SelfTest;
    /// Whether the pin of any required hook has been removed. This is far cheaper than a self-test.
    fn has_lost_hooks(&self) -> bool;
    /// Whether the kernel may skip the hooks' programs, or has done so since the last self-test. This is cheap too.
    fn is_skipping_hooks(&self) -> bool;
    /// Reattaches the hooks that were removed or failed the self-test. Returns how many it reattached.
    fn repair(&self, last: &SelfTest) -> Result<u64>;

    /// Attaches tc filters to the devices of each gVisor sandbox that lacks them. Until then it cannot send.
    fn attach_gvisor_filters(&self) -> Result<()>;
    /// The state of gVisor in the sandbox, or `None` if gVisor does not run there.
    fn gvisor_state(&self, sandbox: &Cgroup) -> Result<Option<GvisorState>>;

    /// The responses in force (frozen, isolated) by sandbox id, as bits of `agent_common::sandbox::restraint`.
    fn restraints(&self) -> Result<BTreeMap<u64, u64>>;
    fn set_restraints(&self, sandbox: u64, bits: u64) -> Result<()>;

    fn sandbox_state(&self, sandbox: u64) -> Result<SandboxState>;
    /// The ids of the sandboxes that have a `SandboxState`.
    fn tracked_sandboxes(&self) -> Result<Vec<u64>>;
    fn forget_sandbox(&self, sandbox: u64) -> Result<()>;
    /// Each policy's counters, keyed by the hash of its name (`Settings::ledger`).
    fn policy_counters(&self) -> Result<BTreeMap<u64, PolicyCounters>>;
    fn retain_policy_counters(&self, names: &BTreeSet<u64>) -> Result<()>;
    fn node_counters(&self) -> Result<NodeCounters>;

    /// Returns the sandbox that sent this SYN to the proxy, and removes the entry.
    fn take_proxy_caller(&self, syn: ProxyConnectionKey) -> Result<Option<ProxyCaller>>;
    /// Marks a listening socket as the transparent proxy's. No redirected connection reaches any other.
    fn register_proxy_listener(&self, listener: &TcpListener) -> Result<()>;
    /// Returns the sandboxes that have asked for the transparent proxy since the last call.
    fn take_listener_requests(&self) -> Result<Vec<u64>>;
    /// Sets the network namespaces, by inode number, in which a sandbox need not ask for it at each exec.
    fn set_proxy_networks(&self, namespaces: &BTreeSet<u32>) -> Result<()>;
    fn count_proxy_request(&self, policy: &str, violation: Option<(Kind, Action)>) -> Result<()>;

    /// Opens the ring buffers. Records left by earlier programs come first. Call it once, inside a tokio runtime.
    fn records(&self) -> Result<Box<dyn Records>>;
}
