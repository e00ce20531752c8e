//! Keeps the kernel in step with the policies and the workloads.
//!
//! `state` holds the desired state, `plan` computes the map entries for it, and `apply` writes the difference. The
//! `worker` does that on its own thread, again after each failure, and in full once a minute. A `snapshot` is read
//! back from the kernel, and is the only thing that `status` trusts.
//!
//! Policy changes, grants, the start and end of a `run`, and gVisor's filters wait for the worker. Nothing else does: a
//! source writes the entries of one workload itself, in `register`, and so does `admission`. They share a lock with
//! the worker, which holds it for one entry at a time.

mod admission;
mod apply;
mod capacity;
mod coverage;
mod grants;
mod plan;
mod register;
mod restraints;
mod runs;
mod scan;
mod snapshot;
mod state;
#[cfg(test)]
pub mod tests;
mod unconfined;
mod unenforced;
mod worker;

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, mpsc},
};

use agent_api::{PodRef, Printable, Response};
use agent_common::limits;
use agent_dataplane::{Dataplane, Key, ProxyListeners};
use agent_policy::Policy;
use parking_lot::FairMutex;
use tokio::sync::{broadcast, oneshot, watch};

pub use self::{
    snapshot::{Sandbox, Snapshot},
    state::{Identity, PolicySet, State},
    worker::{Config, Worker},
};
use crate::workloads::Workloads;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Dataplane(#[from] agent_dataplane::Error),
    #[error(transparent)]
    File(#[from] agent_sys::FileError),
    #[error(transparent)]
    Policy(#[from] agent_policy::Error),
    #[error("a node takes at most {} policies, those of `run` included", limits::POLICIES)]
    TooManyPolicies,
    #[error("another run is called {0:?}")]
    NameInUse(String),
    #[error("{} is frozen or isolated, and would no longer be a sandbox under these policies. Remedy: release it, and reload", Printable(.0))]
    Restrained(String),
    #[error("{0}; the earlier policies are not yet back in force everywhere, and the daemon keeps trying")]
    NotUndone(Box<Self>),
    #[error("cannot {} {}: {cause}", .response.name(), Printable(.sandbox))]
    Response { response: Response, sandbox: String, cause: String },
    #[error("cannot widen {sandbox}: {cause}")]
    Grant { sandbox: String, cause: String },
    #[error("the daemon is not enforcing: {0}")]
    NotReady(String),
    #[error("policy {policy} matches it, but {cause}")]
    NotConfined { policy: String, cause: String },
    #[error("the daemon is stopping")]
    Stopped,
}

/// A message for a pod's owner, which is posted as a Kubernetes Event.
#[derive(Clone)]
pub struct PodNotice {
    pub pod: PodRef,
    pub reason: &'static str,
    pub message: String,
}

/// The state that the threads which write enrolments share.
#[derive(Default)]
struct Pending {
    /// The entries that were written since the worker last copied the state. Its plan is out of date for them.
    newer: HashSet<Key>,
    /// The workloads whose cgroup names are registered, but whose cgroups may predate the registration and have not
    /// been searched for.
    unsearched: BTreeSet<String>,
    /// The containers whose engines have reported a new init process.
    started: BTreeSet<String>,
    needs_resync: bool,
    needs_gvisor_filters: bool,
    /// How often a cgroup has joined or left a sandbox, and that number when the processes were last counted.
    moves: u64,
    moves_counted: u64,
    /// What the state will be if the change that is being prepared succeeds.
    incoming: Option<State>,
}

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Reconciler {
    pub dataplane: Arc<dyn Dataplane>,
    state: watch::Sender<State>,
    /// Held for each write of an enrolment, and for each change of the state that requires one. The lock is fair,
    /// because otherwise the worker would keep it through a whole reload.
    pending: FairMutex<Pending>,
    jobs: mpsc::Sender<Job>,
    pod_notices: broadcast::Sender<PodNotice>,
}

impl Reconciler {
    /// Creates the reconciler and its worker. The kernel is not touched until the worker has its first policies.
    pub fn new(dataplane: Arc<dyn Dataplane>, workloads: Workloads, config: Config) -> (Arc<Self>, Worker) {
        const QUEUED_NOTICES: usize = 256;
        let (jobs, queue) = mpsc::channel();
        let reconciler = Arc::new(Self {
            dataplane,
            state: watch::Sender::new(State::new(
                workloads,
                config.identity.clone(),
                config.self_test.clone(),
            )),
            pending: FairMutex::default(),
            jobs,
            pod_notices: broadcast::Sender::new(QUEUED_NOTICES),
        });
        (Arc::clone(&reconciler), Worker::new(reconciler, config, queue))
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    /// Reads the state without copying it. The closure must do no I/O.
    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.borrow())
    }

    pub fn watch(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub fn pod_notices(&self) -> broadcast::Receiver<PodNotice> {
        self.pod_notices.subscribe()
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut outcome = None;
        self.state.send_modify(|state| outcome = Some(change(state)));
        outcome.expect("the closure has run")
    }

    /// Fails, with the cause, if no matched workload may start now.
    pub fn readiness(&self) -> Result<(), String> {
        self.read(|state| state.health.no_capacity.clone()).map_or_else(|| self.can_confine(), Err)
    }

    /// Fails, with the cause, if a sandbox that started now might not be confined. A cgroup that the kernel could not
    /// enrol makes it fail at once.
    fn can_confine(&self) -> Result<(), String> {
        let health = self.state().health;
        health.fault.clone().or_else(|| health.self_test.failure()).map_or(Ok(()), Err)?;
        match self.dataplane.missed_enrolments().map_err(|error| error.to_string())? {
            missed if missed > health.missed_enrolments_repaired => {
                self.request(|pending| pending.needs_resync = true);
                Err("the kernel could not enrol a new cgroup, as the BPF map ENROLLED was full".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn request(&self, need: impl FnOnce(&mut Pending)) {
        need(&mut self.pending.lock());
        self.wake();
    }

    fn wake(&self) {
        drop(self.on_worker(|_| ()));
    }

    /// Runs a job on the worker's thread. The job is queued at once, whether or not its outcome is awaited.
    fn on_worker<T: Send + 'static, F: FnOnce(&mut Worker) -> T + Send + 'static>(
        &self,
        job: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (done, outcome) = oneshot::channel();
        // If the worker has ended, the sender is dropped with the job.
        let _ = self.jobs.send(Box::new(|worker| _ = done.send(job(worker))));
        async { outcome.await.or(Err(Error::Stopped)) }
    }

    /// Puts the policies in force atomically: for every sandbox, or for none.
    pub async fn set_policies(&self, policies: PolicySet) -> Result<()> {
        self.on_worker(|worker| worker.set_policies(policies)).await?
    }

    pub fn set_proxy_listeners(&self, listeners: ProxyListeners) {
        drop(self.on_worker(|worker| worker.set_proxy_listeners(listeners)));
    }

    /// Creates a cgroup that is confined from the start, and returns its id.
    pub async fn start_run(&self, cgroup: String, policy: Policy) -> Result<u64> {
        self.on_worker(move |worker| worker.start_run(&cgroup, policy)).await?
    }

    /// Removes a run's cgroup. Fails, and leaves it confined, if a process is still in it.
    pub async fn end_run(&self, cgroup: String) -> Result<()> {
        self.on_worker(move |worker| worker.end_run(&cgroup)).await?
    }

    /// Gives the runs the host's current resolvers now, and not at the next tick.
    pub fn refresh_runs(&self) {
        drop(self.on_worker(Worker::refresh_resolvers));
    }

    pub fn attach_gvisor_filters(&self) {
        self.request(|pending| pending.needs_gvisor_filters = true);
    }

    /// Resolves once the worker has acted on every earlier change.
    pub fn settled(&self) -> impl Future<Output = Result<()>> + use<> {
        self.on_worker(Worker::catch_up as fn(&mut Worker))
    }

    /// Resolves once the worker has stopped writing. Enforcement stays on.
    pub async fn stop(&self) {
        let _ = self.on_worker(Worker::stop).await;
    }
}
