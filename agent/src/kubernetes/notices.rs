//! Kubernetes Events on pods, at a rate that no sandbox can raise.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use agent_api::{Details, Event, PodRef, Printable};
use agent_common::violation::Severity;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::api::{Api, Verb};

/// How many may go at once, and how long each takes to come back.
const FOR_A_POD: (u32, Duration) = (5, Duration::from_secs(60));
const FOR_THE_NODE: (u32, Duration) = (25, Duration::from_secs(6));
const MESSAGE_BYTES: usize = 900;

/// A token bucket, as the time at which it is full again.
#[derive(Clone, Copy)]
struct Bucket(Instant);

impl Bucket {
    /// What it is after one is taken out, if it has one.
    fn less_one(self, (burst, each): (u32, Duration), now: Instant) -> Option<Self> {
        Some(Self(self.0.max(now) + each)).filter(|after| after.0 <= now + each * burst)
    }
}

pub(super) struct Limiter {
    node: Bucket,
    /// With how many were withheld since its last.
    pods: HashMap<String, (Bucket, u64)>,
}

impl Limiter {
    pub fn new(now: Instant) -> Self {
        Self { node: Bucket(now), pods: HashMap::new() }
    }

    /// If one may go, gives how many before it did not.
    pub fn admit(&mut self, pod: &str, now: Instant) -> Option<u64> {
        const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
        if !self.pods.contains_key(pod) {
            self.pods.retain(|_, (bucket, _)| now < bucket.0 + FORGOTTEN_AFTER);
        }
        let (bucket, withheld) = self.pods.entry(pod.to_owned()).or_insert((Bucket(now), 0));
        let Some(after) = bucket.less_one(FOR_A_POD, now).zip(self.node.less_one(FOR_THE_NODE, now)) else {
            *withheld += 1;
            return None;
        };
        (*bucket, self.node) = after;
        Some(std::mem::take(withheld))
    }
}

#[derive(Clone)]
pub struct Notices {
    api: Arc<Api>,
    node: String,
    limiter: Arc<Mutex<Limiter>>,
    queue: mpsc::Sender<(String, Value)>,
}

impl Notices {
    pub fn start(api: Arc<Api>, node: String) -> Self {
        let (queue, mut next) = mpsc::channel::<(String, Value)>(FOR_THE_NODE.0 as usize);
        let poster = Arc::clone(&api);
        tokio::spawn(async move {
            while let Some((route, event)) = next.recv().await {
                if let Err(error) = poster.ask::<Value>("events", Verb::Create(&event), &route).await {
                    tracing::debug!("cannot post an Event: {error}");
                    poster.counts().events_withheld += 1;
                }
            }
        });
        Self { api, node, limiter: Arc::new(Limiter::new(Instant::now()).into()), queue }
    }

    /// Tells of critical violations and of responses.
    pub fn note(&self, event: &Event) {
        let Some(pod) = &event.sandbox.pod else { return };
        if let Some(Details::Response { by, .. }) = &event.details {
            self.post(pod, "SandboxResponse", || format!("{}, by {}", event.operation, Printable(by)));
        } else if event.is_violation() && event.severity == Severity::Critical {
            self.post(pod, "SandboxViolation", || {
                let container =
                    event.sandbox.container.as_ref().filter(|container| !container.name.is_empty());
                let place =
                    container.map(|container| format!("container {}, ", container.name)).unwrap_or_default();
                format!("{place}policy {}: {event}", event.sandbox.policy)
            });
        }
    }

    pub fn post(&self, pod: &PodRef, reason: &str, message: impl FnOnce() -> String) {
        let withheld = agent_sys::lock(&self.limiter).admit(&pod.uid, Instant::now());
        let is_queued = withheld.filter(|_| !pod.name.is_empty()).is_some_and(|withheld| {
            let mut message = message();
            message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
            if withheld > 0 {
                message += &format!(" ({withheld} before it are only in `paddock events`)");
            }
            let route = format!("/api/v1/namespaces/{}/events", pod.namespace);
            self.queue.try_send((route, self.event(pod, reason, &message))).is_ok()
        });
        self.api.counts().events_withheld += u64::from(!is_queued);
    }

    fn event(&self, PodRef { uid, namespace, name, .. }: &PodRef, reason: &str, message: &str) -> Value {
        let now = Timestamp::now();
        json!({
            "metadata": { "name": format!("{uid}.{:x}", now.as_nanosecond()) },
            "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid },
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": { "component": "paddock", "host": self.node },
            "firstTimestamp": format!("{now:.0}"),
            "lastTimestamp": format!("{now:.0}"),
            "count": 1,
        })
    }
}
