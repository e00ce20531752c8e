//! The counters that the daemon keeps itself, for what the kernel does not see.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use agent_api::{
    Event, Response,
    why::{Question, Refusal},
};
use agent_common::violation::{EventCounts, ProxyCounts};
use agent_proxy::Report;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::reconciler::Reconciler;

/// The capacity of the queue of reports. When it is full, the proxy's requests wait.
const QUEUED_REQUESTS: usize = 1024;

/// Counts since the daemon started.
#[derive(Clone, Default)]
pub struct Counters {
    /// The responses taken, by policy.
    pub responses: BTreeMap<String, BTreeMap<Response, u64>>,
    /// The proxy's refusals, by sandbox.
    pub(super) proxied: HashMap<u64, ProxyCounts>,
    /// The violations of each pod's containers, by the pod's uid and the container's name. The kernel counts only by
    /// pod.
    pub containers: HashMap<String, BTreeMap<String, u64>>,
    /// Allowed operations whose events were dropped.
    pub activity_lost: u64,
}

impl Counters {
    /// Adds the proxy's refusals to the kernel's.
    pub fn total(&self, sandbox: u64, kernel: EventCounts) -> EventCounts {
        self.proxied.get(&sandbox).map_or(kernel, |proxied| proxied.added_to(kernel))
    }

    pub(super) fn count(&mut self, event: &Event) {
        if let (Some(pod), Some(container), true) =
            (&event.sandbox.pod, &event.sandbox.container, event.is_violation())
        {
            *self
                .containers
                .entry(pod.uid.clone())
                .or_default()
                .entry(container.name.clone())
                .or_default() += event.count;
        }
    }
}

/// What the processor receives besides the kernel's records. One queue keeps a question behind the requests before it.
pub enum Message {
    Request(Box<Report>),
    Question { sandbox: u64, question: Question, reply: oneshot::Sender<Vec<Refusal>> },
}

/// The channel through which the proxy reports its requests as events, and sandboxes ask about their refusals.
#[derive(Clone)]
pub struct Reporter {
    pub(super) reconciler: Arc<Reconciler>,
    counters: Arc<Mutex<Counters>>,
    requests: mpsc::Sender<Message>,
    /// Tells the proxy that a sandbox has asked for a listener, or has ended.
    pub listener_changes: Arc<Notify>,
}

impl Reporter {
    pub fn new(reconciler: Arc<Reconciler>) -> (Self, mpsc::Receiver<Message>) {
        let (requests, receiver) = mpsc::channel(QUEUED_REQUESTS);
        (Self { reconciler, counters: Arc::default(), requests, listener_changes: Arc::default() }, receiver)
    }

    pub fn counters(&self) -> MutexGuard<'_, Counters> {
        agent_sys::lock(&self.counters)
    }

    pub async fn report(&self, report: Report) {
        // It fails only while this process is ending.
        let Ok(permit) = self.requests.reserve().await else { return };
        let violation = report.outcome.violation();
        if let Err(error) = self.reconciler.dataplane.count_proxy_request(&report.sandbox.policy, violation) {
            tracing::error!("{error}");
        }
        if let Some(id) = report.sandbox.id.cgroup().filter(|_| violation.is_some()) {
            self.counters().proxied.entry(id).or_insert(ProxyCounts::ZERO).count(violation);
        }
        permit.send(Message::Request(Box::new(report)));
    }

    /// `None` while this process is ending.
    pub async fn ask(&self, sandbox: u64, question: Question) -> Option<Vec<Refusal>> {
        let (reply, refusals) = oneshot::channel();
        self.requests.send(Message::Question { sandbox, question, reply }).await.ok()?;
        refusals.await.ok()
    }
}
