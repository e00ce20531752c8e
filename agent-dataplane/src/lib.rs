//! Everything that Paddock asks of the kernel: BPF programs, their maps, and cgroups. Only this crate uses aya.
//!
//! The rest of the agent sees the [`Dataplane`] trait. [`Kernel`] is the real one, and `fake::Fake` stands in for it in tests.

mod arch;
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
mod path_trie;
mod pins;
mod policies;
mod records;
mod repair;
mod requirements;
mod runtimes;
mod self_test;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use agent_common::{
    hosts::CallKey,
    sandbox::{Enrolment, PolicyKey, SandboxState},
    violation::{Action, Kind},
};
use agent_policy::Compiled;

pub use self::{
    cgroups::{Cgroup, CgroupTree, Cgroups, Walk, cgroup_of, lineage, parent},
    counters::{DeliveryCounters, NodeCounters, PolicyCounters},
    enrolment::{Binding, Key},
    error::{Error, Result},
    gvisor::GvisorState,
    kernel::{Kernel, Owner, remove_abandoned, unload},
    pins::{Pins, ProgramSet},
    records::{Activity, Components, Record, Records, Unreadable},
    requirements::{Missing, Requirement},
    self_test::{SelfTest, attempt_everything},
};

/// What the programs must know of the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostConfig {
    pub node_addresses: Vec<IpAddr>,
    /// Where the proxy listens. Each sandbox whose policy needs the proxy may connect there.
    pub proxy_listeners: Vec<SocketAddr>,
    /// The users of rootless engines, who may create a container's cgroup as root may.
    pub engine_users: BTreeSet<u32>,
}

/// What earlier daemons left in the kernel, which the first policies must not release.
#[derive(Default)]
pub struct Inheritance {
    /// The cgroup names that they registered, each with its policy's name.
    pub names: Vec<(String, String)>,
    /// The ids of the cgroups that they enrolled.
    pub cgroups: BTreeSet<u64>,
    pub engine_users: BTreeSet<u32>,
}

/// The kernel, as far as Paddock uses it. Any thread may read and may write enrolments. Only one at a time may load
/// and unload policies, or run the self-test.
pub trait Dataplane: Send + Sync {
    fn cgroups(&self) -> &dyn CgroupTree;

    /// Writes a policy's rules under its key. They have no effect until an enrolment names that key.
    fn load_policy(&self, policy: &Compiled) -> Result<()>;
    /// For a policy whose cgroups have all been removed. Its counters stay.
    fn unload_policy(&self, policy: &Compiled) -> Result<()>;
    /// Whether it is loaded whole.
    fn has_policy(&self, key: PolicyKey) -> Result<bool>;
    fn loaded_policies(&self) -> Result<BTreeSet<PolicyKey>>;
    /// Removes the rules under every other key, whoever wrote them. It lists each map, and so is slow.
    fn retain_policies(&self, keys: &BTreeSet<PolicyKey>) -> Result<()>;

    fn enrolment(&self, key: &Key) -> Result<Option<Enrolment>>;
    fn enrolments(&self) -> Result<BTreeMap<Key, Enrolment>>;
    /// Those of `enrolments` that are by cgroup id.
    fn enrolled_cgroups(&self) -> Result<BTreeMap<u64, Enrolment>>;
    fn enrol(&self, key: &Key, enrolment: Enrolment) -> Result<()>;
    /// Adds an entry with no effect if the key has none, so that a full map cannot fail a later `enrol`.
    fn reserve(&self, key: &Key) -> Result<()>;
    fn unenrol(&self, key: &Key) -> Result<()>;
    /// How often the programs could not enrol a new cgroup. It never decreases.
    fn missed_enrolments(&self) -> Result<u64>;
    /// Fails if the programs could not track one more sandbox, process or container runtime.
    fn check_tracking_room(&self) -> Result<()>;
    fn inheritance(&self) -> Result<Inheritance>;

    fn set_host_config(&self, config: &HostConfig) -> Result<()>;
    /// Lists the usual container runtimes and these, wherever their symlinks lead today.
    fn set_runtimes(&self, extra: &[PathBuf]) -> Result<()>;
    /// Makes these the active programs, and removes those of earlier daemons. Every sandbox must be enrolled first.
    fn take_over(&self) -> Result<()>;
    /// Runs the task iterator, which counts the processes that were in a sandbox before its enrolment.
    fn count_processes(&self) -> Result<()>;
    /// Whether the process is a runtime that is still setting the sandbox up.
    fn is_runtime(&self, pid: u32, sandbox: u64) -> Result<bool>;

    /// Has a probe try each forbidden act. If the probe cannot run, no hook has passed.
    fn self_test(&self) -> SelfTest;
    /// Far cheaper than a self-test.
    fn has_lost_hooks(&self) -> bool;
    /// Attaches anew the hooks that were removed or failed the self-test. Returns how many.
    fn repair(&self, last: &SelfTest) -> Result<u64>;

    /// Puts tc filters on the devices of each gVisor sandbox that lacks them, and cannot send until then.
    fn attach_gvisor_filters(&self) -> Result<()>;
    /// `None` if gVisor does not run in the sandbox.
    fn gvisor_state(&self, sandbox: &Cgroup) -> Result<Option<GvisorState>>;

    /// By sandbox, the bits of `agent_common::sandbox::restraint`.
    fn restraints(&self) -> Result<BTreeMap<u64, u64>>;
    fn set_restraints(&self, sandbox: u64, bits: u64) -> Result<()>;

    fn sandbox_state(&self, sandbox: u64) -> Result<SandboxState>;
    /// The ids of those that have a state.
    fn tracked_sandboxes(&self) -> Result<Vec<u64>>;
    fn forget_sandbox(&self, sandbox: u64) -> Result<()>;
    /// By the hash of the policy's name, which is `Settings::ledger`.
    fn policy_counters(&self) -> Result<BTreeMap<u64, PolicyCounters>>;
    fn retain_policy_counters(&self, names: &BTreeSet<u64>) -> Result<()>;
    fn node_counters(&self) -> Result<NodeCounters>;

    /// The sandbox that sent this SYN to the proxy. It is given only once.
    fn take_proxy_caller(&self, syn: CallKey) -> Result<Option<u64>>;
    fn count_proxy_request(&self, policy: &str, violation: Option<(Kind, Action)>) -> Result<()>;

    /// The ring buffers, behind what earlier programs left in theirs. Call it once, inside a tokio runtime.
    fn records(&self) -> Result<Box<dyn Records>>;
}
