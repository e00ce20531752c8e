//! Inspects sandboxes on a thread of its own, as reading a hostile process's /proc entries can hang.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use agent_api::{Gravity, Inspection, SandboxId, SandboxStatus, Status};

use crate::{
    control::Answer,
    enforcer::{Enforcer, Error},
    inspection::{Inspector, Subject},
};

const FRESH_FOR: Duration = Duration::from_secs(60);

/// By sandbox: when it was inspected, and each check that found something.
type Latest = HashMap<SandboxId, (Instant, BTreeMap<String, Gravity>)>;

pub struct Inspections {
    sockets: Vec<PathBuf>,
    max_age: Duration,
    latest: Arc<Mutex<Latest>>,
    round: Option<JoinHandle<()>>,
}

fn subjects<'a>(
    enforcer: &Enforcer,
    sandboxes: impl Iterator<Item = &'a SandboxStatus>,
) -> Result<Vec<Subject>, Error> {
    let subject = |entry: &SandboxStatus| {
        let container = entry.sandbox.container.as_ref().and_then(|known| enforcer.container(&known.id));
        Ok(Subject {
            sandbox: entry.sandbox.clone(),
            cgroup_root: enforcer.cgroups().root().to_owned(),
            pids: enforcer.workload(&entry.sandbox.name)?,
            declared: container.and_then(|container| container.declared.clone()),
            has_own_kernel: entry.kernel.is_some(),
        })
    };
    sandboxes.map(subject).collect()
}

impl Inspections {
    pub fn new(sockets: Vec<PathBuf>, max_age: Duration) -> Self {
        Self { sockets, max_age, latest: Arc::default(), round: None }
    }

    /// Inspects one sandbox now, or all that have processes.
    pub fn answer(
        &self,
        enforcer: &Enforcer,
        (wanted, max_age): (Option<String>, Option<Duration>),
        to: Answer<Vec<Inspection>>,
    ) {
        let found = enforcer.status().and_then(|status| {
            let is_wanted = |entry: &&SandboxStatus| match &wanted {
                Some(wanted) => entry.sandbox.is_called(wanted),
                None => entry.processes > 0,
            };
            subjects(enforcer, status.sandboxes.iter().filter(is_wanted))
        });
        // A client that has left needs no answer.
        match (found, wanted) {
            (Err(error), _) => drop(to.send(Err(error.to_string()))),
            (Ok(found), Some(wanted)) if found.is_empty() => {
                drop(to.send(Err(format!("no sandbox is called {wanted:?}; `paddock status` lists them"))));
            }
            (Ok(found), _) => drop(self.spawn(found, max_age, |inspections| drop(to.send(Ok(inspections))))),
        }
    }

    /// Adds the findings that are at hand, and has the missing and the stale ones made for next time.
    pub fn add_to(&mut self, status: &mut Status, enforcer: &Enforcer) -> Result<(), Error> {
        let mut latest = agent_sys::lock(&self.latest);
        let mut earlier = std::mem::take(&mut *latest);
        for entry in &mut status.sandboxes {
            if let Some((id, found)) = earlier.remove_entry(&entry.sandbox.id) {
                entry.findings = Some(found.1.clone());
                latest.insert(id, found);
            }
        }
        if self.round.as_ref().is_some_and(|round| !round.is_finished()) {
            return Ok(());
        }
        let is_due = |entry: &&SandboxStatus| {
            entry.processes > 0
                && latest.get(&entry.sandbox.id).is_none_or(|(at, _)| at.elapsed() > FRESH_FOR)
        };
        let mut due = subjects(enforcer, status.sandboxes.iter().filter(is_due))?;
        due.retain(|subject| !subject.pids.is_empty());
        drop(latest);
        if !due.is_empty() {
            let latest = Arc::clone(&self.latest);
            self.round = self.spawn(due, None, move |inspections| {
                let mut latest = agent_sys::lock(&latest);
                for Inspection { sandbox, findings, .. } in inspections {
                    let found = findings.into_iter().map(|finding| (finding.check, finding.severity));
                    latest.insert(sandbox.id, (Instant::now(), found.collect()));
                }
            });
        }
        Ok(())
    }

    fn spawn(
        &self,
        subjects: Vec<Subject>,
        max_age: Option<Duration>,
        done: impl FnOnce(Vec<Inspection>) + Send + 'static,
    ) -> Option<JoinHandle<()>> {
        let (sockets, max_age) = (self.sockets.clone(), max_age.unwrap_or(self.max_age));
        let work = move || {
            let inspector = Inspector::new(&sockets, max_age);
            done(subjects.iter().map(|subject| inspector.inspect(subject)).collect());
        };
        thread::Builder::new().spawn(work).inspect_err(|error| tracing::warn!("cannot inspect: {error}")).ok()
    }
}
