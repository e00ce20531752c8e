//! Posts Kubernetes Events on pods.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use agent_api::{Details, Event, PodRef, Printable};
use agent_common::violation::Severity;
use jiff::Timestamp;
use kube::api::PostParams;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    Client, Error,
    client::{Resource, unlogged},
    object::RawObject,
    rate_limit::{NODE_LIMIT, RateLimiter},
};

const MAX_MESSAGE_BYTES: usize = 900;

/// Posts Events from a background task. Clones share the queue and the rate limits.
#[derive(Clone)]
pub struct EventRecorder {
    client: Client,
    node: String,
    limiter: Arc<Mutex<RateLimiter>>,
    queue: mpsc::Sender<(String, Value)>,
}

impl EventRecorder {
    pub fn start(client: Client, node: String) -> Self {
        let (queue, mut next) = mpsc::channel::<(String, Value)>(NODE_LIMIT.0 as usize);
        let sender = client.clone();
        tokio::spawn(async move {
            while let Some((namespace, event)) = next.recv().await {
                if let Err(error) = create(&sender, &namespace, &event).await {
                    tracing::debug!("cannot post an Event: {error}");
                    sender.count(|counters| counters.events_withheld += 1);
                }
            }
        });
        Self { client, node, limiter: Arc::new(RateLimiter::new(Instant::now()).into()), queue }
    }

    /// Posts an Event if this is a critical violation, a response or a grant, in a pod.
    pub fn record(&self, event: &Event) {
        let Some(pod) = &event.sandbox.pod else { return };
        if let Some(Details::Response { by, .. }) = &event.details {
            self.post(pod, "SandboxResponse", || format!("{}, by {}", event.operation, Printable(by)));
        } else if let Some(Details::Grant { by: Some(by), until: Some(until), .. }) = &event.details {
            self.post(pod, "SandboxGrant", || {
                let target = event.target.text();
                format!("{} {}, until {until:.0}, by {}", event.operation, Printable(&target), Printable(by))
            });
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

    /// Queues a warning Event on a pod. `message` is called only if the Event is within the rate limit.
    pub fn post(&self, pod: &PodRef, reason: &str, message: impl FnOnce() -> String) {
        let withheld = agent_sys::lock(&self.limiter).admit(&pod.uid, Instant::now());
        let is_queued = withheld.filter(|_| !pod.name.is_empty()).is_some_and(|withheld| {
            let mut message = message();
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            if withheld > 0 {
                message += &format!(" ({withheld} earlier events were rate limited; see `paddock events`)");
            }
            self.queue.try_send((pod.namespace.clone(), self.event(pod, reason, &message))).is_ok()
        });
        self.client.count(|counters| counters.events_withheld += u64::from(!is_queued));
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

async fn create(client: &Client, namespace: &str, event: &Value) -> Result<(), Error> {
    let events = client.api(Resource::EVENTS, Some(namespace));
    unlogged(events.create(&PostParams::default(), &RawObject::encode(event)?)).await?;
    Ok(())
}
