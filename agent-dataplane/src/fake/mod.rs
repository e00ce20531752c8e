//! An in-memory dataplane, for tests on any machine. It enrols new cgroups as the BPF programs do, and can inject
//! failures.

mod cgroups;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    net::TcpListener,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Waker},
};

use agent_common::{
    grants::{Schedule, ScheduleKey},
    hook::Hook,
    proxy::ProxyConnectionKey,
    record::Dropped,
    runtime::Family,
    sandbox::{self, Enrolment, Membership, PolicyKey, SandboxState},
    violation::{Action, Kind},
};
use agent_policy::Compiled;
use agent_sys::lock;

pub use self::cgroups::FakeCgroup;
use crate::{
    Cgroup, CgroupTree, Dataplane, Error, GvisorState, HostConfig, Inheritance, Key, NodeCounters,
    PolicyCounters, ProxyCaller, Record, Records, Result, SelfTest, Unreadable, error::During, lineage,
};

/// The simulated kernel state. A test may change any of it without the agent's knowledge.
#[derive(Default)]
pub struct Contents {
    pub cgroups: BTreeMap<String, FakeCgroup>,
    pub enrolments: BTreeMap<Key, Enrolment>,
    /// The maximum number of enrolled cgroups; `None` for no limit.
    pub capacity: Option<usize>,
    pub missed_enrolments: u64,
    /// The processes that are not a workload's, by pid.
    pub marks: BTreeMap<u32, Family>,
    pub full_tracking_map: Option<&'static str>,
    /// The names of the loaded policies, by key.
    pub policies: BTreeMap<PolicyKey, String>,
    pub counters: BTreeMap<u64, PolicyCounters>,
    pub sandboxes: BTreeMap<u64, SandboxState>,
    pub restraints: BTreeMap<u64, u64>,
    pub schedules: BTreeMap<ScheduleKey, Schedule>,
    pub has_exec_hooks: bool,
    pub host: HostConfig,
    /// The cgroups that the programs of an earlier build have enrolled.
    pub enrolled_earlier: BTreeSet<u64>,
    /// Whether `silent_hooks` fail because their pins were removed.
    pub has_lost_hooks: bool,
    pub is_skipping_hooks: bool,
    /// The hooks that fail the self-test until they are repaired.
    pub silent_hooks: Vec<Hook>,
    /// The processes that a hook or the task iterator has seen in a sandbox.
    counted: BTreeSet<u32>,
    last_id: u64,
}

/// Called with the method's name at the start of each fallible method. It returns true to make the method fail, and may
/// also block.
pub type Interceptor = Arc<dyn Fn(&'static str) -> bool + Send + Sync>;

#[derive(Default)]
pub struct Fake {
    contents: Mutex<Contents>,
    interceptor: Mutex<Option<Interceptor>>,
    records: Arc<Mutex<(VecDeque<Record>, Option<Waker>)>>,
}

impl Contents {
    /// The sandbox and policy that the BPF programs would find for a process in the cgroup.
    pub fn membership(&self, path: &str) -> Option<Membership> {
        let ids = Vec::from_iter(lineage(path).map_while(|path| Some(self.cgroups.get(path)?.id)));
        sandbox::find(
            |level| ids.get(level as usize - 1).copied().unwrap_or(0),
            |id| self.enrolments.get(&Key::Cgroup(id)).copied(),
        )
    }

    /// The name of the policy that the BPF programs would apply in the cgroup.
    pub fn policy_at(&self, path: &str) -> Option<&str> {
        self.membership(path)
            .map(|found| self.policies.get(&found.policy).map_or("(missing)", String::as_str))
    }

    fn insert(&mut self, key: &Key, enrolment: Enrolment) -> Result<()> {
        let is_full = |max| self.enrolments.range(Key::Cgroup(0)..).count() >= max;
        if matches!(key, Key::Cgroup(_))
            && !self.enrolments.contains_key(key)
            && self.capacity.is_some_and(is_full)
        {
            return Err(Error::Full("ENROLLED"));
        }
        self.enrolments.insert(key.clone(), enrolment);
        Ok(())
    }
}

impl Fake {
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    pub fn intercept(&self, interceptor: impl Fn(&'static str) -> bool + Send + Sync + 'static) {
        *lock(&self.interceptor) = Some(Arc::new(interceptor));
    }

    /// Queues a record as if the BPF programs had sent it.
    pub fn send(&self, record: Record) {
        let (waiting, waker) = &mut *lock(&self.records);
        waiting.push_back(record);
        waker.take().into_iter().for_each(Waker::wake);
    }

    fn try_enter(&self, method: &'static str) -> io::Result<MutexGuard<'_, Contents>> {
        let interceptor = lock(&self.interceptor).clone();
        if interceptor.is_some_and(|fails| fails(method)) {
            Err(io::Error::other("injected failure"))
        } else {
            Ok(self.contents())
        }
    }

    fn enter(&self, method: &'static str) -> Result<MutexGuard<'_, Contents>> {
        self.try_enter(method).during(method)
    }
}

impl Dataplane for Fake {
    fn cgroups(&self) -> &dyn CgroupTree {
        self
    }

    fn load_policy(&self, policy: &Compiled) -> Result<()> {
        let mut contents = self.enter("load_policy")?;
        contents.counters.entry(policy.settings.ledger).or_insert(PolicyCounters::ZERO);
        contents.policies.insert(policy.key(), policy.policy.name.clone());
        Ok(())
    }

    fn unload_policy(&self, policy: &Compiled) -> Result<()> {
        self.enter("unload_policy").map(|mut contents| _ = contents.policies.remove(&policy.key()))
    }

    fn has_policy(&self, key: PolicyKey) -> Result<bool> {
        Ok(self.enter("has_policy")?.policies.contains_key(&key))
    }

    fn loaded_policies(&self) -> Result<BTreeSet<PolicyKey>> {
        Ok(self.enter("loaded_policies")?.policies.keys().copied().collect())
    }

    fn retain_policies(&self, keys: &BTreeSet<PolicyKey>) -> Result<()> {
        self.enter("retain_policies")
            .map(|mut contents| contents.policies.retain(|key, _| keys.contains(key)))
    }

    fn schedules(&self) -> Result<BTreeMap<ScheduleKey, Schedule>> {
        Ok(self.enter("schedules")?.schedules.clone())
    }

    fn schedule(&self, key: ScheduleKey) -> Result<Option<Schedule>> {
        Ok(self.enter("schedule")?.schedules.get(&key).copied())
    }

    fn set_schedule(&self, key: ScheduleKey, schedule: Option<Schedule>) -> Result<()> {
        let schedules = &mut self.enter("set_schedule")?.schedules;
        schedules.remove(&key);
        schedules.extend(schedule.map(|schedule| (key, schedule)));
        Ok(())
    }

    fn enrolment(&self, key: &Key) -> Result<Option<Enrolment>> {
        Ok(self.enter("enrolment")?.enrolments.get(key).copied())
    }

    fn enrolments(&self) -> Result<BTreeMap<Key, Enrolment>> {
        Ok(self.enter("enrolments")?.enrolments.clone())
    }

    fn enrolled_cgroups(&self) -> Result<BTreeMap<u64, Enrolment>> {
        let by_id = |(key, enrolment): (&Key, &Enrolment)| {
            if let &Key::Cgroup(id) = key { Some((id, *enrolment)) } else { None }
        };
        Ok(self.enter("enrolled_cgroups")?.enrolments.iter().filter_map(by_id).collect())
    }

    fn enrol(&self, key: &Key, enrolment: Enrolment) -> Result<()> {
        self.enter("enrol")?.insert(key, enrolment)
    }

    fn reserve(&self, key: &Key) -> Result<()> {
        let mut contents = self.enter("reserve")?;
        if contents.enrolments.contains_key(key) { Ok(()) } else { contents.insert(key, Enrolment::NONE) }
    }

    fn unenrol(&self, key: &Key) -> Result<()> {
        self.enter("unenrol").map(|mut contents| _ = contents.enrolments.remove(key))
    }

    fn missed_enrolments(&self) -> Result<u64> {
        Ok(self.enter("missed_enrolments")?.missed_enrolments)
    }

    fn check_tracking_capacity(&self) -> Result<()> {
        self.enter("check_tracking_capacity")?.full_tracking_map.map(Error::Full).map_or(Ok(()), Err)
    }

    fn inheritance(&self) -> Result<Inheritance> {
        let contents = self.enter("inheritance")?;
        let name = |(key, enrolment): (&Key, &Enrolment)| match key {
            Key::Selector(name) if !name.starts_with('/') => {
                Some((name.clone(), contents.policies.get(&enrolment.own)?.clone()))
            }
            _ => None,
        };
        let (names, cgroups) =
            (contents.enrolments.iter().filter_map(name).collect(), contents.enrolled_earlier.clone());
        Ok(Inheritance { names, cgroups, engine_users: contents.host.engine_users.clone() })
    }

    fn set_host_config(&self, config: &HostConfig) -> Result<()> {
        self.enter("set_host_config").map(|mut contents| contents.host = config.clone())
    }

    fn set_runtimes(&self, _: &[PathBuf]) -> Result<()> {
        self.enter("set_runtimes").map(drop)
    }

    fn take_over(&self) -> Result<()> {
        self.enter("take_over").map(drop)
    }

    fn count_processes(&self) -> Result<()> {
        const SECOND: u64 = 1_000_000_000;
        let mut contents = self.enter("count_processes")?;
        for (path, cgroup) in contents.cgroups.clone() {
            let Some(Membership { sandbox, .. }) = contents.membership(&path) else { continue };
            for pid in cgroup.processes.into_keys() {
                if contents.counted.insert(pid) {
                    contents.sandboxes.entry(sandbox).or_insert(SandboxState::NEW).ran_unconfined = SECOND;
                }
            }
        }
        Ok(())
    }

    fn runtime_family(&self, pid: u32, _: u64) -> Result<Option<Family>> {
        self.enter("runtime_family").map(|contents| contents.marks.get(&pid).copied())
    }

    fn backend(&self) -> Option<crate::Backend> {
        Some(crate::Backend::BpfLsm)
    }

    fn attach_exec_hooks(&self) -> Result<()> {
        self.enter("attach_exec_hooks").map(|mut contents| contents.has_exec_hooks = true)
    }

    fn self_test(&self) -> SelfTest {
        match self.enter("self_test") {
            Ok(contents) if contents.is_skipping_hooks => {
                SelfTest::not_run(Hook::ForkKprobe, contents.has_exec_hooks, "skipping".to_owned())
            }
            Ok(contents) => SelfTest::new(Hook::ForkKprobe, contents.has_exec_hooks, |hook| {
                !contents.silent_hooks.contains(&hook)
            }),
            Err(error) => SelfTest::not_run(Hook::ForkKprobe, false, error.to_string()),
        }
    }

    fn is_skipping_hooks(&self) -> bool {
        self.contents().is_skipping_hooks
    }

    fn has_lost_hooks(&self) -> bool {
        self.contents().has_lost_hooks
    }

    fn repair(&self, last: &SelfTest) -> Result<u64> {
        let mut contents = self.enter("repair")?;
        let are_lost = std::mem::take(&mut contents.has_lost_hooks);
        Ok(
            contents
                .silent_hooks
                .extract_if(.., |hook| are_lost || last.silent_hooks().contains(hook))
                .count() as u64,
        )
    }

    fn attach_gvisor_filters(&self) -> Result<()> {
        self.enter("attach_gvisor_filters").map(drop)
    }

    fn gvisor_state(&self, _: &Cgroup) -> Result<Option<GvisorState>> {
        self.enter("gvisor_state").map(|_| None)
    }

    fn restraints(&self) -> Result<BTreeMap<u64, u64>> {
        Ok(self.enter("restraints")?.restraints.clone())
    }

    fn set_restraints(&self, sandbox: u64, bits: u64) -> Result<()> {
        let restraints = &mut self.enter("set_restraints")?.restraints;
        _ = if bits == 0 { restraints.remove(&sandbox) } else { restraints.insert(sandbox, bits) };
        Ok(())
    }

    fn sandbox_state(&self, sandbox: u64) -> Result<SandboxState> {
        Ok(self.enter("sandbox_state")?.sandboxes.get(&sandbox).copied().unwrap_or(SandboxState::NEW))
    }

    fn tracked_sandboxes(&self) -> Result<Vec<u64>> {
        Ok(self.enter("tracked_sandboxes")?.sandboxes.keys().copied().collect())
    }

    fn forget_sandbox(&self, sandbox: u64) -> Result<()> {
        self.enter("forget_sandbox").map(|mut contents| _ = contents.sandboxes.remove(&sandbox))
    }

    fn policy_counters(&self) -> Result<BTreeMap<u64, PolicyCounters>> {
        Ok(self.enter("policy_counters")?.counters.clone())
    }

    fn retain_policy_counters(&self, names: &BTreeSet<u64>) -> Result<()> {
        self.enter("retain_policy_counters")
            .map(|mut contents| contents.counters.retain(|name, _| names.contains(name)))
    }

    fn node_counters(&self) -> Result<NodeCounters> {
        let failed_inserts = [("ENROLLED".to_owned(), self.enter("node_counters")?.missed_enrolments)].into();
        Ok(NodeCounters { failed_inserts, ..NodeCounters::default() })
    }

    fn register_proxy_listener(&self, _: &TcpListener) -> Result<()> {
        self.enter("register_proxy_listener").map(drop)
    }

    fn take_listener_requests(&self) -> Result<Vec<u64>> {
        self.enter("take_listener_requests").map(|_| Vec::new())
    }

    fn set_proxy_networks(&self, _: &BTreeSet<u32>) -> Result<()> {
        self.enter("set_proxy_networks").map(drop)
    }

    fn take_proxy_caller(&self, _: ProxyConnectionKey) -> Result<Option<ProxyCaller>> {
        self.enter("take_proxy_caller").map(|_| None)
    }

    fn count_proxy_request(&self, policy: &str, violation: Option<(Kind, Action)>) -> Result<()> {
        let counters = &mut self.enter("count_proxy_request")?.counters;
        counters
            .entry(Compiled::counters_key_of(policy))
            .or_insert(PolicyCounters::ZERO)
            .proxy
            .count(violation);
        Ok(())
    }

    fn records(&self) -> Result<Box<dyn Records>> {
        Ok(Box::new(Arc::clone(&self.records)))
    }
}

impl Records for Arc<Mutex<(VecDeque<Record>, Option<Waker>)>> {
    fn next(&mut self) -> Option<Record> {
        lock(self).0.pop_front()
    }

    fn poll_changed(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let (waiting, waker) = &mut *lock(self);
        *waker = Some(context.waker().clone());
        if waiting.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn take_dropped(&mut self, _: Option<u64>) -> Result<Vec<(u64, Dropped)>> {
        Ok(Vec::new())
    }

    fn unreadable(&self) -> Option<Unreadable> {
        None
    }
}
