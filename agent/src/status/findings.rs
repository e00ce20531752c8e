//! Inspects sandboxes on a thread of its own, as reading a hostile process's /proc entries can hang.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use agent_api::{FindingSeverity, Inspection, SandboxId, SandboxStatus};
use agent_dataplane::Cgroup;
use agent_policy::ContainerLayer;
use agent_sys::lock;
use anyhow::{Result, ensure};
use tokio::sync::oneshot;

use super::sandboxes::add_caveat;
use crate::{
    inspection::{Inspector, NO_CONTAINER_LAYER, Subject},
    reconciler::Reconciler,
};

const FRESH_FOR: Duration = Duration::from_secs(60);

/// By sandbox: when it was inspected, and each check that found something.
type Latest = HashMap<SandboxId, (Instant, BTreeMap<String, FindingSeverity>)>;

#[derive(Clone)]
pub struct Findings {
    reconciler: Arc<Reconciler>,
    cgroup_root: PathBuf,
    sockets: Vec<PathBuf>,
    max_age: Duration,
    latest: Arc<Mutex<Latest>>,
    round: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Findings {
    pub fn new(
        reconciler: Arc<Reconciler>,
        cgroup_root: PathBuf,
        sockets: Vec<PathBuf>,
        max_age: Duration,
    ) -> Self {
        Self { reconciler, cgroup_root, sockets, max_age, latest: Arc::default(), round: Arc::default() }
    }

    /// Inspects one of the sandboxes now, or all that have processes.
    pub async fn inspect(
        &self,
        mut sandboxes: Vec<SandboxStatus>,
        wanted: Option<String>,
        max_age: Option<Duration>,
    ) -> Result<Vec<Inspection>> {
        sandboxes.retain(|entry| {
            wanted.as_ref().map_or(entry.processes > 0, |wanted| entry.sandbox.is_identified_by(wanted))
        });
        if let Some(wanted) = wanted {
            ensure!(!sandboxes.is_empty(), "no sandbox is called {wanted:?}; `paddock status` lists them");
        }
        let ((done, inspections), this) = (oneshot::channel(), self.clone());
        thread::Builder::new().spawn(move || done.send(this.run(&sandboxes, max_age, |_| true)))?;
        inspections.await?
    }

    /// Adds the cached findings, and starts a background inspection of the sandboxes whose findings are missing or
    /// stale.
    pub(super) fn add_to(&self, sandboxes: &mut [SandboxStatus]) {
        let (mut latest, mut due) = (lock(&self.latest), Vec::new());
        let mut earlier = std::mem::take(&mut *latest);
        for entry in sandboxes {
            let found = earlier.remove(&entry.sandbox.id);
            if entry.processes > 0 && found.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH_FOR) {
                due.push(entry.clone());
            }
            entry.findings = found.as_ref().map(|found| found.1.clone());
            if entry.findings.as_ref().is_some_and(|found| found.contains_key(NO_CONTAINER_LAYER.name)) {
                add_caveat(entry, format!("{}; `paddock inspect` says why", NO_CONTAINER_LAYER.summary));
            }
            latest.extend(found.map(|found| (entry.sandbox.id, found)));
        }
        let (mut round, this) = (lock(&self.round), self.clone());
        if due.is_empty() || round.as_ref().is_some_and(|round| !round.is_finished()) {
            return;
        }
        let work = move || {
            let inspections = this.run(&due, None, |subject| !subject.pids.is_empty());
            for Inspection { sandbox, findings, .. } in
                inspections.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()
            {
                let found = findings.into_iter().map(|finding| (finding.check, finding.severity));
                lock(&this.latest).insert(sandbox.id, (Instant::now(), found.collect()));
            }
        };
        *round = thread::Builder::new()
            .spawn(work)
            .inspect_err(|error| tracing::warn!("cannot inspect: {error}"))
            .ok();
    }

    fn run(
        &self,
        sandboxes: &[SandboxStatus],
        max_age: Option<Duration>,
        is_wanted: fn(&Subject) -> bool,
    ) -> Result<Vec<Inspection>> {
        let (inspector, mut inspections) =
            (Inspector::new(&self.sockets, max_age.unwrap_or(self.max_age)), Vec::new());
        let workloads = self.reconciler.state().workloads;
        for SandboxStatus { sandbox, kernel, .. } in sandboxes {
            let Some(id) = sandbox.id.cgroup() else { continue };
            let subject = Subject {
                sandbox: sandbox.clone(),
                cgroup_root: self.cgroup_root.clone(),
                pids: self
                    .reconciler
                    .dataplane
                    .workload_processes(&Cgroup { id, path: sandbox.name.clone() })?,
                declared: workloads
                    .container_at(&sandbox.name)
                    .and_then(|container| container.declared.clone()),
                has_own_kernel: kernel.is_some(),
                asks_for_layer: self
                    .reconciler
                    .sandbox_at(&sandbox.name)?
                    .is_some_and(|it| it.policy.policy.container_layer == ContainerLayer::Writable),
            };
            inspections.extend(is_wanted(&subject).then(|| inspector.inspect(&subject)));
        }
        Ok(inspections)
    }
}
