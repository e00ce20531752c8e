//! The dataplane of a host that cannot enforce. It holds nothing, and every write fails. A daemon in a cluster runs on
//! it, so that it can still report the cause and refuse to start the pods that a policy matches.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpListener,
    path::PathBuf,
    task::{Context, Poll},
};

use agent_common::{
    grants::{Schedule, ScheduleKey},
    hook::Hook,
    proxy::ProxyConnectionKey,
    record::Dropped,
    runtime::Family,
    sandbox::{Enrolment, PolicyKey, SandboxState},
    violation::{Action, Kind},
};
use agent_policy::Compiled;

use crate::{
    Backend, Cgroup, CgroupTree, Cgroups, Dataplane, Error, GvisorState, HostConfig, Inheritance, Key,
    NodeCounters, PolicyCounters, ProxyCaller, Record, Records, Result, SelfTest, Unreadable,
};

pub struct Unavailable {
    cause: String,
    pub cgroups: Cgroups,
}

impl Unavailable {
    pub fn new(cause: String) -> Self {
        Self { cause, cgroups: Cgroups::find().unwrap_or_else(Cgroups::empty) }
    }

    fn refuse<T>(&self) -> Result<T> {
        Err(Error::Step { step: "enforce on this host".to_owned(), cause: self.cause.clone() })
    }
}

impl Dataplane for Unavailable {
    fn cannot_enforce(&self) -> Option<&str> {
        Some(&self.cause)
    }

    fn cgroups(&self) -> &dyn CgroupTree {
        &self.cgroups
    }

    fn backend(&self) -> Option<Backend> {
        None
    }

    fn self_test(&self) -> SelfTest {
        SelfTest::not_run(Hook::ForkKprobe, false, self.cause.clone())
    }

    fn has_lost_hooks(&self) -> bool {
        false
    }

    fn is_skipping_hooks(&self) -> bool {
        false
    }

    fn has_policy(&self, _: PolicyKey) -> Result<bool> {
        Ok(false)
    }

    fn loaded_policies(&self) -> Result<BTreeSet<PolicyKey>> {
        Ok(BTreeSet::new())
    }

    fn enrolment(&self, _: &Key) -> Result<Option<Enrolment>> {
        Ok(None)
    }

    fn enrolments(&self) -> Result<BTreeMap<Key, Enrolment>> {
        Ok(BTreeMap::new())
    }

    fn schedules(&self) -> Result<BTreeMap<ScheduleKey, Schedule>> {
        Ok(BTreeMap::new())
    }

    fn schedule(&self, _: ScheduleKey) -> Result<Option<Schedule>> {
        Ok(None)
    }

    fn enrolled_cgroups(&self) -> Result<BTreeMap<u64, Enrolment>> {
        Ok(BTreeMap::new())
    }

    fn missed_enrolments(&self) -> Result<u64> {
        Ok(0)
    }

    fn check_tracking_capacity(&self) -> Result<()> {
        Ok(())
    }

    fn inheritance(&self) -> Result<Inheritance> {
        Ok(Inheritance::default())
    }

    fn runtime_family(&self, _: u32, _: u64) -> Result<Option<Family>> {
        Ok(None)
    }

    fn gvisor_state(&self, _: &Cgroup) -> Result<Option<GvisorState>> {
        Ok(None)
    }

    fn restraints(&self) -> Result<BTreeMap<u64, u64>> {
        Ok(BTreeMap::new())
    }

    fn sandbox_state(&self, _: u64) -> Result<SandboxState> {
        Ok(SandboxState::NEW)
    }

    fn tracked_sandboxes(&self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    fn policy_counters(&self) -> Result<BTreeMap<u64, PolicyCounters>> {
        Ok(BTreeMap::new())
    }

    fn node_counters(&self) -> Result<NodeCounters> {
        Ok(NodeCounters::default())
    }

    fn register_proxy_listener(&self, _: &TcpListener) -> Result<()> {
        Ok(())
    }

    fn take_listener_requests(&self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    fn set_proxy_networks(&self, _: &BTreeSet<u32>) -> Result<()> {
        self.refuse()
    }

    fn take_proxy_caller(&self, _: ProxyConnectionKey) -> Result<Option<ProxyCaller>> {
        Ok(None)
    }

    fn records(&self) -> Result<Box<dyn Records>> {
        Ok(Box::new(NoRecords))
    }

    fn load_policy(&self, _: &Compiled) -> Result<()> {
        self.refuse()
    }

    fn unload_policy(&self, _: &Compiled) -> Result<()> {
        self.refuse()
    }

    fn retain_policies(&self, _: &BTreeSet<PolicyKey>) -> Result<()> {
        self.refuse()
    }

    fn set_schedule(&self, _: ScheduleKey, _: Option<Schedule>) -> Result<()> {
        self.refuse()
    }

    fn attach_exec_hooks(&self) -> Result<()> {
        self.refuse()
    }

    fn enrol(&self, _: &Key, _: Enrolment) -> Result<()> {
        self.refuse()
    }

    fn reserve(&self, _: &Key) -> Result<()> {
        self.refuse()
    }

    fn unenrol(&self, _: &Key) -> Result<()> {
        self.refuse()
    }

    fn set_host_config(&self, _: &HostConfig) -> Result<()> {
        self.refuse()
    }

    fn set_runtimes(&self, _: &[PathBuf]) -> Result<()> {
        self.refuse()
    }

    fn take_over(&self) -> Result<()> {
        self.refuse()
    }

    fn count_processes(&self) -> Result<()> {
        self.refuse()
    }

    fn attach_gvisor_filters(&self) -> Result<()> {
        self.refuse()
    }

    fn set_restraints(&self, _: u64, _: u64) -> Result<()> {
        self.refuse()
    }

    fn forget_sandbox(&self, _: u64) -> Result<()> {
        self.refuse()
    }

    fn retain_policy_counters(&self, _: &BTreeSet<u64>) -> Result<()> {
        self.refuse()
    }

    fn count_proxy_request(&self, _: &str, _: Option<(Kind, Action)>) -> Result<()> {
        self.refuse()
    }

    fn repair(&self, _: &SelfTest) -> Result<u64> {
        self.refuse()
    }
}

struct NoRecords;

impl Records for NoRecords {
    fn next(&mut self) -> Option<Record> {
        None
    }

    fn poll_changed(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    fn take_dropped(&mut self, _: Option<u64>) -> Result<Vec<(u64, Dropped)>> {
        Ok(Vec::new())
    }

    fn unreadable(&self) -> Option<Unreadable> {
        None
    }
}
