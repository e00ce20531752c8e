//! The real dataplane: one set of pinned programs, with its maps.

mod open;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpListener,
    os::fd::AsRawFd,
    path::PathBuf,
    sync::Mutex,
};

use agent_api::{from_nul_terminated, padded};
use agent_common::{
    grants::{Schedule, ScheduleKey},
    hook::Hook,
    proxy::ProxyConnectionKey,
    runtime::{Family, Mark},
    sandbox::{Enrolment, FillableMap, PolicyKey, SandboxState, restraint::ISOLATED},
    violation::{Action, Kind},
};
use agent_policy::Compiled;
use agent_sys::{ProcessStat, lock};

pub use self::open::{Owner, remove_abandoned, unload};
use crate::{
    Backend, Cgroup, CgroupTree, Cgroups, Dataplane, DeliveryCounters, GvisorState, HostConfig, Inheritance,
    Key, NodeCounters, PolicyCounters, ProgramSet, ProxyCaller, Records, Result, SelfTest,
    backend::Watch,
    counters,
    gvisor::Filters,
    handover,
    host::Node,
    loader::Loader,
    maps::{Maps, TrieKey, wait_for_running_programs},
    policies, proxy,
    records::{Backlog, RingBuffers},
    repair::Repairs,
    runtimes, self_test,
};

pub struct Kernel {
    owner: Owner,
    set: ProgramSet,
    maps: Maps,
    cgroups: Cgroups,
    filters: Filters,
    repairs: Repairs,
    watch: Watch,
    backlog: Mutex<Backlog>,
    /// Held while the agent reads a map to decide what to write to it.
    updating: Mutex<()>,
    pub delivery: DeliveryCounters,
}

impl Kernel {
    fn bindings(&self) -> Result<Vec<crate::Binding>> {
        <dyn Dataplane>::bindings(self)
    }
}

impl Kernel {
    pub fn backend(&self) -> Backend {
        self.watch.backend
    }
}

/// Whether a helper is still in its monitor's cgroup and session. Elsewhere it may be the workload of an unknown
/// runtime, and the programs ignore its mark. False if in doubt.
fn is_in_place(cgroups: &dyn CgroupTree, pid: u32, mark: &Mark) -> bool {
    let cgroup = cgroups.cgroup_of(pid).and_then(|path| cgroups.get(&path)).ok().flatten();
    cgroup.is_some_and(|cgroup| cgroup.id == mark.cgroup)
        && ProcessStat::of(pid).is_some_and(|stat| stat.session == mark.node_session)
}

impl Dataplane for Kernel {
    fn cgroups(&self) -> &dyn CgroupTree {
        &self.cgroups
    }

    fn backend(&self) -> Option<Backend> {
        Some(Kernel::backend(self))
    }

    fn load_policy(&self, policy: &Compiled) -> Result<()> {
        policies::load(&self.maps, policy)
    }

    fn unload_policy(&self, policy: &Compiled) -> Result<()> {
        policies::unload(&self.maps, policy)
    }

    fn has_policy(&self, key: PolicyKey) -> Result<bool> {
        Ok(self.maps.policies.get(key)?.is_some())
    }

    fn loaded_policies(&self) -> Result<BTreeSet<PolicyKey>> {
        self.maps.policies.keys().map(BTreeSet::from_iter)
    }

    fn retain_policies(&self, keys: &BTreeSet<PolicyKey>) -> Result<()> {
        policies::retain(&self.maps, keys)
    }

    fn schedules(&self) -> Result<BTreeMap<ScheduleKey, Schedule>> {
        self.maps.grants.entries()
    }

    fn schedule(&self, key: ScheduleKey) -> Result<Option<Schedule>> {
        self.maps.grants.get(key)
    }

    fn set_schedule(&self, key: ScheduleKey, schedule: Option<Schedule>) -> Result<()> {
        schedule.map_or_else(
            || self.maps.grants.remove(key),
            |schedule| self.maps.grants.insert(key, schedule),
        )?;
        self.maps.invalidate_caches()
    }

    fn enrolment(&self, key: &Key) -> Result<Option<Enrolment>> {
        match key {
            Key::Selector(text) => self.maps.selectors.get(padded(text)),
            &Key::Cgroup(id) => self.maps.enrolled.get(id),
        }
    }

    fn enrolments(&self) -> Result<BTreeMap<Key, Enrolment>> {
        let selectors = self.maps.selectors.entries()?.into_iter();
        let cgroups =
            self.enrolled_cgroups()?.into_iter().map(|(id, enrolment)| (Key::Cgroup(id), enrolment));
        Ok(selectors
            .map(|(text, enrolment)| (Key::Selector(from_nul_terminated(&text)), enrolment))
            .chain(cgroups)
            .collect())
    }

    fn enrolled_cgroups(&self) -> Result<BTreeMap<u64, Enrolment>> {
        self.maps.enrolled.entries()
    }

    fn enrol(&self, key: &Key, enrolment: Enrolment) -> Result<()> {
        match key {
            Key::Selector(text) => self.maps.selectors.insert(padded(text), enrolment),
            &Key::Cgroup(id) => {
                self.maps.enrolled.insert(id, enrolment).and_then(|()| self.maps.invalidate_caches())
            }
        }
    }

    fn reserve(&self, key: &Key) -> Result<()> {
        match key {
            Key::Selector(text) => self.maps.selectors.insert_new(padded(text), Enrolment::NONE).map(drop),
            &Key::Cgroup(id) => self.maps.enrolled.insert_new(id, Enrolment::NONE).map(drop),
        }
    }

    fn unenrol(&self, key: &Key) -> Result<()> {
        match key {
            Key::Selector(text) => self.maps.selectors.remove(padded(text)),
            &Key::Cgroup(id) => match self.maps.enrolled.take(id)? {
                None | Some(Enrolment::NONE) => Ok(()),
                Some(_) => self.maps.invalidate_caches(),
            },
        }
    }

    fn missed_enrolments(&self) -> Result<u64> {
        self.maps.failed_inserts.at(FillableMap::Enrolled as u32)
    }

    fn check_tracking_capacity(&self) -> Result<()> {
        self.maps.sandboxes.check_capacity(u64::MAX)?;
        self.maps.gvisors.check_capacity(u64::MAX)?;
        self.maps.processes.check_capacity(u32::MAX)?;
        self.maps.marks.check_capacity(u32::MAX)
    }

    fn inheritance(&self) -> Result<Inheritance> {
        Ok(handover::inheritance(&self.set, &self.maps))
    }

    fn set_host_config(&self, config: &HostConfig) -> Result<()> {
        let entries = config.node_addresses.iter().map(|address| address.entry());
        let entries = entries.map(|(bits, data, needed)| (TrieKey { bits, data }, needed));
        let has_changed = self.maps.node_addresses.set_entries(&entries.collect());
        if !matches!(has_changed, Ok(false)) {
            // A program that used the old addresses must not cache its verdict after the invalidation.
            wait_for_running_programs()?;
            self.maps.invalidate_caches()?;
        }
        has_changed?;
        proxy::set_listeners(&self.maps, &config.proxy_listeners, &config.node_addresses)?;
        self.maps.engine_users.set_keys(&config.engine_users).map(drop)
    }

    fn set_runtimes(&self, extra: &[PathBuf]) -> Result<()> {
        if self.owner == Owner::Daemon {
            runtimes::set(&self.set, &self.maps, &self.cgroups, extra)
        } else {
            Ok(())
        }
    }

    fn take_over(&self) -> Result<()> {
        if self.owner == Owner::ThisProcess {
            return Ok(());
        }
        let attach_filters = || self.filters.attach(&self.set, &self.maps, &self.cgroups, || self.bindings());
        handover::activate(&self.set, &self.maps, attach_filters, &mut lock(&self.backlog), self.delivery)
    }

    fn count_processes(&self) -> Result<()> {
        self.set.iterate_tasks()
    }

    fn runtime_family(&self, pid: u32, sandbox: u64) -> Result<Option<Family>> {
        let counts = |mark: &Mark| mark.counts_in(sandbox) && !mark.is(Family::Gvisor);
        let mark = if Node::is_nested() {
            // The map's keys are the kernel's PIDs, which this process cannot learn.
            let mut marks = self.maps.marks.entries()?.into_values();
            marks.find(|mark| mark.node_pid == u64::from(pid) && counts(mark))
        } else {
            self.maps.marks.get(pid)?.filter(counts)
        };
        let mark = mark.filter(|mark| !mark.is(Family::Helper) || is_in_place(self.cgroups(), pid, mark));
        Ok(mark.and_then(|mark| Family::from_index(mark.family.try_into().ok()?)))
    }

    fn attach_exec_hooks(&self) -> Result<()> {
        if self.set.is_with_exec() {
            return Ok(());
        }
        let mut loader = Loader::for_existing_set(&self.set, self.backend(), self.cgroups.root())?;
        Hook::ALL.iter().filter(|hook| hook.is_on_demand()).try_for_each(|&hook| loader.attach(hook))?;
        self.set.mark_with_exec()
    }

    fn self_test(&self) -> SelfTest {
        // A standalone `paddock run` may have been killed since the last self-test.
        if self.owner == Owner::Daemon {
            remove_abandoned(&self.cgroups);
        }
        let run = || self_test::run(&self.set, &self.maps, &self.cgroups).map_err(|error| error.to_string());
        (self.watch.check(&self.set).and_then(|()| run()))
            .inspect(|self_test| self.repairs.forget_passed(self_test))
            .unwrap_or_else(|cause| {
                SelfTest::not_run(self.set.fork_counter(), self.set.is_with_exec(), cause)
            })
    }

    fn has_lost_hooks(&self) -> bool {
        !self.repairs.lost_hooks(&self.set).is_empty()
    }

    fn is_skipping_hooks(&self) -> bool {
        self.watch.would_fail(&self.set)
    }

    fn repair(&self, last: &SelfTest) -> Result<u64> {
        self.repairs.repair(&self.set, self.backend(), &self.cgroups, last)
    }

    fn attach_gvisor_filters(&self) -> Result<()> {
        self.filters.attach(&self.set, &self.maps, &self.cgroups, || self.bindings()).map(drop)
    }

    fn gvisor_state(&self, sandbox: &Cgroup) -> Result<Option<GvisorState>> {
        self.filters.state(&self.maps, &self.cgroups, sandbox)
    }

    fn restraints(&self) -> Result<BTreeMap<u64, u64>> {
        self.maps.restraints.entries()
    }

    fn set_restraints(&self, sandbox: u64, bits: u64) -> Result<()> {
        let _guard = lock(&self.updating);
        // The programs look a sandbox up only while this flag is set.
        if bits & ISOLATED != 0 {
            self.maps.may_be_isolated.insert(0, 1)?;
        }
        if bits == 0 {
            self.maps.restraints.remove(sandbox)
        } else {
            self.maps.restraints.insert(sandbox, bits)
        }?;
        handover::update_isolation_flag(&self.maps)
    }

    fn sandbox_state(&self, sandbox: u64) -> Result<SandboxState> {
        counters::of_sandbox(&self.maps, sandbox)
    }

    fn tracked_sandboxes(&self) -> Result<Vec<u64>> {
        self.maps.sandboxes.keys()
    }

    fn forget_sandbox(&self, sandbox: u64) -> Result<()> {
        self.maps.past_sandboxes.remove(sandbox).and_then(|()| self.maps.sandboxes.remove(sandbox))
    }

    fn policy_counters(&self) -> Result<BTreeMap<u64, PolicyCounters>> {
        counters::of_policies(&self.maps)
    }

    fn retain_policy_counters(&self, names: &BTreeSet<u64>) -> Result<()> {
        counters::retain_policies(&self.maps, names)
    }

    fn node_counters(&self) -> Result<NodeCounters> {
        counters::of_node(&self.maps, self.delivery, self.watch.skipped_runs())
    }

    fn register_proxy_listener(&self, listener: &TcpListener) -> Result<()> {
        self.maps.proxy_listeners.insert(listener.as_raw_fd(), 1)
    }

    fn take_listener_requests(&self) -> Result<Vec<u64>> {
        proxy::take_listener_requests(&self.maps)
    }

    fn set_proxy_networks(&self, namespaces: &BTreeSet<u32>) -> Result<()> {
        self.maps.proxy_networks.set_keys(namespaces).map(drop)
    }

    fn take_proxy_caller(&self, syn: ProxyConnectionKey) -> Result<Option<ProxyCaller>> {
        proxy::take_caller(&self.maps, syn)
    }

    fn count_proxy_request(&self, policy: &str, violation: Option<(Kind, Action)>) -> Result<()> {
        let (_guard, name) = (lock(&self.updating), Compiled::counters_key_of(policy));
        self.delivery.begin(violation.is_some().into());
        let mut totals = self.maps.proxy_totals.at(name)?;
        totals.count(violation);
        self.maps.proxy_totals.insert(name, totals)
    }

    fn records(&self) -> Result<Box<dyn Records>> {
        let backlog = std::mem::take(&mut *lock(&self.backlog));
        Ok(Box::new(RingBuffers::open(&self.set, backlog, self.delivery)?))
    }
}
