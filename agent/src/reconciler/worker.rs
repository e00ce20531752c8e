//! The reconciler's own thread. It changes the policies, searches for cgroups, runs the self-test and resyncs.

use std::{
    collections::BTreeSet,
    io, mem,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use agent_dataplane::{HostConfig, ProxyListeners, SelfTest, host};
use agent_policy::{Compiled, ResolvConf};
use agent_sys::OnFile;
use tracing::{error, info, warn};

use super::{Error, Identity, Job, PolicySet, Reconciler, Result, State, grants};
use crate::{
    worker::ExitOnPanic,
    workloads::{Map, Pod, Records, Run},
};

/// The interval of periodic work, and so also how long a new address of the node may go unnoticed.
const TICK: Duration = Duration::from_secs(2);
/// How long a replaced policy is remembered: long enough to process the records that were unread at the time.
const REPLACED_KEPT: Duration = Duration::from_secs(10);

pub struct Config {
    pub identity: Identity,
    /// The result of the self-test that ran when the programs were opened.
    pub self_test: SelfTest,
    /// How often to run the self-test and a resync; `None` for programs that last only as long as one command,
    /// which are tested again only if a hook seems to have stopped working.
    pub period: Option<Duration>,
    pub runtimes: Vec<PathBuf>,
    pub engine_sockets: Vec<PathBuf>,
    pub records: Option<Records>,
}

pub struct Worker {
    pub(super) reconciler: Arc<Reconciler>,
    pub(super) config: Config,
    jobs: mpsc::Receiver<Job>,
    /// It has received policies, and has taken over from the previous programs.
    is_active: bool,
    is_stopped: bool,
    proxy_listeners: ProxyListeners,
    /// The maps may hold rules of a partly loaded policy.
    pub(super) has_stray_rules: bool,
    pub(super) resolv_conf: ResolvConf,
    pub(super) replaced_at: Instant,
    next_self_test: Instant,
    /// How many passes in a row have failed, and when to try again.
    retry: Option<(u32, Instant)>,
    stored_pods: Map<Pod>,
}

impl Worker {
    pub(super) fn new(reconciler: Arc<Reconciler>, config: Config, jobs: mpsc::Receiver<Job>) -> Self {
        let now = Instant::now();
        Self {
            reconciler,
            jobs,
            is_active: false,
            is_stopped: false,
            proxy_listeners: ProxyListeners::default(),
            has_stray_rules: true,
            resolv_conf: ResolvConf::default(),
            replaced_at: now,
            next_self_test: now + config.period.unwrap_or_default(),
            retry: None,
            stored_pods: Map::default(),
            config,
        }
    }

    pub fn spawn(mut self) -> io::Result<()> {
        let work = move || {
            let _exit_on_panic = ExitOnPanic;
            let mut next_tick = Instant::now() + TICK;
            while !self.is_stopped {
                if let Ok(job) = self.jobs.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                    job(&mut self);
                }
                if Instant::now() >= next_tick {
                    self.tick(Instant::now());
                    next_tick = Instant::now() + TICK.min(self.config.period.unwrap_or(TICK));
                }
                self.catch_up();
            }
        };
        thread::Builder::new().name("reconciler".to_owned()).spawn(work).map(drop)
    }

    /// Runs the queued jobs on the caller's thread, for use before the worker is spawned.
    pub fn run_queued_jobs(&mut self) {
        while let Ok(job) = self.jobs.try_recv() {
            job(self);
        }
        self.catch_up();
    }

    pub(super) fn stop(&mut self) {
        self.catch_up();
        (self.is_stopped, self.is_active) = (true, false);
    }

    /// Does the work that other threads have requested in `Pending`.
    pub(super) fn catch_up(&mut self) {
        if !self.is_active {
            return;
        }
        let reconciler = Arc::clone(&self.reconciler);
        let mut pending = reconciler.pending.lock();
        let (needs_resync, needs_filters) =
            (mem::take(&mut pending.needs_resync), mem::take(&mut pending.needs_gvisor_filters));
        let started = mem::take(&mut pending.started);
        drop(pending);
        if needs_resync {
            self.resync();
        }
        let filters = || if needs_filters { reconciler.dataplane.attach_gvisor_filters() } else { Ok(()) };
        let enrolled = reconciler.enrol_existing().and(reconciler.enrol_running(started.iter()));
        if let Err(error) =
            enrolled.and_then(|()| reconciler.count_processes()).and(filters().map_err(Error::from))
        {
            self.report(Err(error));
        }
        let pods = reconciler.state().workloads.pods;
        if let Some(records) = self.config.records.as_ref().filter(|_| !pods.ptr_eq(&self.stored_pods)) {
            records.write_pods(&pods);
            self.stored_pods = pods;
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.reconciler.dataplane.cannot_enforce().is_some() {
            return self.reconciler.tidy_unenforced(now);
        }
        if !self.is_active {
            return;
        }
        let (reconciler, health) = (Arc::clone(&self.reconciler), self.reconciler.state().health);
        reconciler.maintain_capacity();
        let is_retry_due = self.retry.is_some_and(|(_, at)| now >= at);
        // A hook that cannot be reattached is retried only once a period.
        let has_lost_hook = || health.self_test.failure().is_none() && reconciler.dataplane.has_lost_hooks();
        let needs_test = || match health.self_test.has_run() {
            true => has_lost_hook() || reconciler.dataplane.is_skipping_hooks(),
            false => is_retry_due,
        };
        if (self.config.period.is_some() && now >= self.next_self_test) || needs_test() {
            self.test_and_repair();
            self.resync();
            self.next_self_test = Instant::now().max(now) + self.config.period.unwrap_or_default();
            agent_sys::return_free_memory();
        } else if is_retry_due {
            self.resync();
        } else if self.retry.is_none() {
            // This requests a resync if the kernel has missed a cgroup.
            let _ = reconciler.can_confine();
            if let Err(error) = self.follow_host_config() {
                self.report(Err(error));
            }
        }
        if now > self.replaced_at + REPLACED_KEPT
            && self.retry.is_none()
            && !reconciler.state().replaced.is_empty()
        {
            reconciler.change(|state| state.replaced = Arc::default());
        }
        self.maintain_runs();
        self.maintain_grants();
        match (reconciler.forget_removed(now), &self.config.records) {
            (Ok(forgotten), Some(records)) => forgotten.iter().for_each(|id| records.remove_container(id)),
            (Ok(_), None) => {}
            (Err(error), _) => warn!("{error}"),
        }
    }

    pub(super) fn set_proxy_listeners(&mut self, listeners: ProxyListeners) {
        self.proxy_listeners = listeners;
        if self.is_active
            && let Err(error) = self.refresh_host_config()
        {
            self.report(Err(error));
        }
    }

    pub(super) fn refresh_host_config(&mut self) -> Result<()> {
        self.write_host_config(self.read_host_config()?)
    }

    /// As `refresh_host_config`, but it reads the maps only after a change, as a node may have thousands of services.
    fn follow_host_config(&mut self) -> Result<()> {
        let config = self.read_host_config()?;
        if config == *self.reconciler.state().host { Ok(()) } else { self.write_host_config(config) }
    }

    fn read_host_config(&self) -> Result<HostConfig> {
        let owners = self.config.engine_sockets.iter().flat_map(std::fs::metadata).map(|socket| socket.uid());
        let State { host: before, workloads, .. } = self.reconciler.state();
        Ok(HostConfig {
            node_addresses: host::node_addresses().on_file("list the addresses of", "this node")?,
            proxy_listeners: self.proxy_listeners.clone(),
            // Containers can run while their engine has no socket.
            engine_users: owners
                .filter(|&user| user != 0)
                .chain(before.engine_users.union(&workloads.inherited.engine_users).copied())
                .collect(),
        })
    }

    fn write_host_config(&mut self, config: HostConfig) -> Result<()> {
        let before = self.reconciler.state().host;
        self.reconciler.dataplane.set_host_config(&config)?;
        if config != *before {
            self.reconciler.pending.lock().needs_resync |= config.engine_users != before.engine_users;
            self.reconciler.change(|state| state.host = Arc::new(config));
        }
        Ok(())
    }

    pub fn set_policies(&mut self, policies: PolicySet) -> Result<()> {
        // The worker never becomes active then. The policies only say which workloads to refuse and to report.
        if self.reconciler.dataplane.cannot_enforce().is_some() {
            self.reconciler.change(|state| state.policies = Arc::new(policies));
            return Ok(());
        }
        self.switch(Arc::new(policies), self.reconciler.state().workloads.runs)
    }

    /// Switches to new policies. Each cgroup goes from its old policy to its new one in one write. Every step that
    /// can fail for lack of capacity comes first.
    pub(super) fn switch(&mut self, policies: Arc<PolicySet>, runs: Map<Run>) -> Result<()> {
        let (reconciler, earlier) = (Arc::clone(&self.reconciler), self.reconciler.state());
        let missed = reconciler.dataplane.missed_enrolments()?;
        let mut next = earlier.clone();
        (next.policies, next.workloads.runs) = (policies, runs);
        next.workloads.grants = grants::recompiled(&next);

        reconciler.pending.lock().incoming = Some(next.clone());
        let prepared = self.prepare(&next);
        let switched = prepared.and_then(|()| {
            self.commit(&next);
            reconciler.converge().inspect_err(|_| self.commit(&earlier))
        });
        reconciler.pending.lock().incoming = None;
        match switched {
            Ok(()) if self.is_active => self.finish_pass(Ok(missed)),
            Ok(()) => {
                reconciler.dataplane.take_over()?;
                self.is_active = true;
                reconciler.pending.lock().moves += 1;
                self.finish_pass(Ok(missed));
            }
            // What the previous daemon left stays in force.
            Err(error) if !self.is_active => return Err(error),
            Err(error) => {
                self.resync();
                return Err(if reconciler.state().is_switching {
                    Error::NotUndone(Box::new(error))
                } else {
                    error
                });
            }
        }
        Ok(())
    }

    fn prepare(&mut self, next: &State) -> Result<()> {
        if self.is_active {
            self.reconciler.check_restraints_kept(next)?;
        }
        self.load(next)?;
        let next = State { host: self.reconciler.state().host, ..next.clone() };
        self.reconciler.reserve(&next)
    }

    /// Loads everything that enrolments depend on: the host's configuration, the runtimes and the policies.
    fn load(&mut self, state: &State) -> Result<()> {
        let dataplane = Arc::clone(&self.reconciler.dataplane);
        let host = self
            .refresh_host_config()
            .and(dataplane.set_runtimes(&self.config.runtimes).map_err(Error::from));
        state.in_force().try_for_each(|policy| self.load_policy(policy))?;
        // A sandbox is confined without its grants too, and `status` shows which are missing.
        if let Err(error) = self.reconciler.load_grants(&state.workloads.grants) {
            self.has_stray_rules = true;
            warn!("cannot load the grants: {error}");
        }
        host
    }

    /// Loads a policy. If it is the first to need the hooks of the exec control, they are attached and tested before.
    pub(super) fn load_policy(&mut self, policy: &Compiled) -> Result<()> {
        if policy.needs_exec_hooks() {
            if !self.reconciler.read(|state| state.health.self_test.has_exec) {
                self.reconciler.dataplane.attach_exec_hooks()?;
                self.test();
            }
            // The previous programs must stay in force. An active daemon reports the failure, and repairs the hook.
            let failure = self.reconciler.read(|state| state.health.self_test.failure());
            if let Some(cause) = failure.filter(|_| !self.is_active) {
                return Err(Error::NotReady(cause));
            }
        }
        Ok(self.reconciler.dataplane.load_policy(policy).inspect_err(|_| self.has_stray_rules = true)?)
    }

    /// Makes sources and admission use the policies of `wanted` from now on.
    fn commit(&mut self, wanted: &State) {
        let _guard = self.reconciler.pending.lock();
        self.replaced_at = Instant::now();
        self.reconciler.change(|state| {
            let mut seen =
                BTreeSet::from_iter(wanted.in_force().chain(wanted.granted()).map(|policy| policy.key()));
            let earlier = state.in_force().chain(state.granted()).chain(state.replaced.iter());
            state.replaced = Arc::new(earlier.filter(|policy| seen.insert(policy.key())).cloned().collect());
            state.workloads.grants = wanted.workloads.grants.clone();
            (state.policies, state.is_switching) = (Arc::clone(&wanted.policies), true);
            for (path, run) in &wanted.workloads.runs {
                state
                    .workloads
                    .runs
                    .get_mut(path)
                    .into_iter()
                    .for_each(|it| it.policy = Arc::clone(&run.policy));
            }
        });
    }

    /// Reads every entry back, and repairs those that differ from the state.
    pub(super) fn resync(&mut self) {
        let reconciler = Arc::clone(&self.reconciler);
        let (missed, loaded) = (reconciler.dataplane.missed_enrolments(), self.load(&reconciler.state()));
        let converged = reconciler
            .converge()
            .or_else(|_| reconciler.free_capacity().and_then(|()| reconciler.converge()));
        if converged.is_ok() {
            reconciler.change(|state| state.is_switching = false);
        }
        self.finish_pass(converged.and(loaded).and(missed.map_err(Error::from)));
    }

    /// Completes a pass. `written` is the outcome of writing the entries, with the value that `missed_enrolments` had
    /// before that.
    fn finish_pass(&mut self, written: Result<u64>) {
        let reconciler = Arc::clone(&self.reconciler);
        if written.is_ok() {
            reconciler.change(|state| state.is_switching = false);
            for uid in reconciler.state().workloads.pods.keys() {
                let _guard = reconciler.pending.lock();
                reconciler.record_placement(uid);
            }
        }
        let containers = reconciler.state().workloads.containers;
        let written = written.and_then(|missed| reconciler.enrol_running(containers.keys()).map(|()| missed));
        // Leftovers only use up capacity, so a failure can wait for the next pass.
        if let Err(error) = self.remove_unused_policies().and_then(|()| reconciler.drop_stray_restraints()) {
            warn!("{error}");
        }
        let filters =
            reconciler.dataplane.attach_gvisor_filters().and(reconciler.dataplane.check_enrolment_capacity());
        let outcome = reconciler.count_processes().and(filters.map_err(Error::from));
        reconciler.change(|state| state.revision += 1);
        self.report(written.and_then(|missed| outcome.map(|()| missed)));
    }

    pub(super) fn remove_unused_policies(&mut self) -> Result<()> {
        let (dataplane, state) = (&self.reconciler.dataplane, self.reconciler.state());
        self.reconciler.remove_stale_schedules(&state)?;
        let mut kept =
            BTreeSet::from_iter(state.in_force().chain(state.granted()).flat_map(|policy| policy.keys()));
        if self.has_stray_rules || !dataplane.loaded_policies()?.is_subset(&kept) {
            self.has_stray_rules = true;
            kept.extend(
                dataplane.enrolments()?.values().flat_map(|enrolment| [enrolment.own, enrolment.children]),
            );
            dataplane.retain_policies(&kept)?;
            self.has_stray_rules = false;
        }
        let named = state.in_force().chain(state.workloads.past_runs.values());
        let still_bound = state.replaced.iter().filter(|policy| kept.contains(&policy.key()));
        Ok(dataplane.retain_policy_counters(
            &named.chain(still_bound).map(|policy| policy.settings.ledger).collect(),
        )?)
    }

    /// Updates the health and schedules any retry. Only a complete pass may pass `Ok`, which clears the fault.
    fn report(&mut self, outcome: Result<u64>) {
        let (before, fault) =
            (self.reconciler.state().health, outcome.as_ref().err().map(ToString::to_string));
        match (&before.fault, &fault) {
            (before, Some(cause)) if *before != fault => {
                error!("NOT ready, as a new sandbox might not be confined: {cause}")
            }
            (Some(_), None) => info!("the BPF maps hold every policy and sandbox again"),
            _ => {}
        }
        self.retry = (fault.is_some() || !before.self_test.has_run()).then(|| {
            let failures = self.retry.map_or(0, |(failures, _)| failures + 1);
            (failures, Instant::now() + TICK * failures.min(5))
        });
        self.reconciler.change(|state| {
            let health = Arc::make_mut(&mut state.health);
            health.missed_enrolments_repaired = outcome.unwrap_or(health.missed_enrolments_repaired);
            health.fault = fault;
        });
    }

    fn test(&self) -> SelfTest {
        let self_test = self.reconciler.dataplane.self_test();
        let before = self
            .reconciler
            .change(|state| mem::replace(&mut Arc::make_mut(&mut state.health).self_test, self_test.clone()));
        match (before.failure(), self_test.failure()) {
            (_, Some(cause)) => error!("NOT enforcing: {cause}"),
            (Some(_), None) => info!("every control passes the self-test again"),
            (None, None) => {}
        }
        self_test
    }

    fn test_and_repair(&mut self) {
        // With a full map the probe could not be enrolled, and the resync reports that. A lost or skipped hook must be
        // handled even so.
        let dataplane = &self.reconciler.dataplane;
        if dataplane.check_enrolment_capacity().is_err()
            && !dataplane.has_lost_hooks()
            && !dataplane.is_skipping_hooks()
        {
            return;
        }
        match self.reconciler.dataplane.repair(&self.test()) {
            Ok(0) => {}
            Ok(repaired) => {
                // Cgroups and processes that were created meanwhile may have been missed.
                self.reconciler.pending.lock().moves += 1;
                self.resync();
                self.test();
                self.reconciler.change(|state| Arc::make_mut(&mut state.health).hooks_repaired += repaired);
            }
            Err(error) => error!("cannot reattach a hook: {error}"),
        }
    }
}
