//! A courier, a mock receiver, and a clock that the test moves.

mod catalogue;
mod delivery;
mod raising;

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::http_client::mock::Mock;

const HOLD: u64 = 300;

struct Rig {
    courier: Courier,
    mock: Mock,
    format: Format,
    state: TempDir,
    now: Timestamp,
}

fn courier(mock: &Mock, format: Format, state: &TempDir, now: Timestamp) -> Courier {
    let receiver = Endpoint::new(mock.url.clone(), None).unwrap();
    let mut courier = Courier::new(receiver, format, state.path(), Duration::from_secs(HOLD));
    courier.recall(now);
    courier
}

impl Rig {
    async fn new(format: Format) -> Self {
        let (mock, state) = (Mock::start(None).await, TempDir::new().unwrap());
        let now = "2026-01-31T12:00:00Z".parse().unwrap();
        Self { courier: courier(&mock, format, &state, now), mock, format, state, now }
    }

    fn restart(&mut self) {
        self.courier.save();
        self.courier = courier(&self.mock, self.format, &self.state, self.now);
    }

    fn note(&self, event: &Event) {
        self.courier.shared.note(event, self.now);
    }

    fn look(&self, status: &Status) {
        self.courier.shared.lock().look(Ok(status), self.now);
    }

    /// The bodies that a round posts, that much later.
    async fn posts_after(&mut self, seconds: u64) -> Vec<Value> {
        self.now += Duration::from_secs(seconds);
        let _ = self.courier.round(false, self.now).await;
        self.mock.requests().iter().map(|request| serde_json::from_slice(request.body()).unwrap()).collect()
    }

    async fn alerts_after(&mut self, seconds: u64) -> Vec<Value> {
        let alerts = |body: &Value| body.get("alerts").unwrap_or(body).as_array().unwrap().clone();
        self.posts_after(seconds).await.iter().flat_map(alerts).collect()
    }

    /// For a webhook: each alert's state, name and count.
    async fn news_after(&mut self, seconds: u64) -> Vec<String> {
        let line = |alert: &Value| {
            let parts = [&alert["status"], &alert["labels"]["alertname"], &alert["annotations"]["count"]];
            parts.map(|part| part.as_str().unwrap()).join(" ")
        };
        self.alerts_after(seconds).await.iter().map(line).collect()
    }
}

const SILENCE: [&str; 0] = [];
const SECRET: &str = "file denied secret critical";
const WRITE: &str = "file denied outside_roots warning";

/// Takes the control, the action, the reason and the severity.
fn series(kind: &str, count: u64) -> Value {
    let [control, action, reason, severity] = Vec::from_iter(kind.split(' '))[..] else { panic!("{kind}") };
    json!({ "control": control, "action": action, "reason": reason, "severity": severity, "count": count })
}

fn merged<T: serde::de::DeserializeOwned>(mut base: Value, more: &Value) -> T {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    serde_json::from_value(base).unwrap()
}

fn event(sandbox: usize, kind: &str, count: u64) -> Event {
    let base = json!({
        "version": 1, "seq": 0, "time": Timestamp::UNIX_EPOCH, "node": "node.test",
        "sandbox": { "id": sandbox.to_string(), "name": format!("/sandboxes/s{sandbox}"), "policy": "p" },
        "operation": "write", "target": "/root/.ssh/id", "rule": "files.secret",
        "process": { "pid": 2, "ppid": 1, "uid": 0, "comm": "cat", "started": 2, "parent_started": 1 },
    });
    merged(base, &series(kind, count))
}

fn status(changes: Value) -> Status {
    let mut healthy = json!(agent_api::testing::status());
    healthy["controls"] = json!([{ "control": "file", "up": true, "unproven_hooks": [] }]);
    merged(healthy, &changes)
}

fn policies(violations: &[Value], unguarded_starts: u64) -> Value {
    json!([{
        "name": "p", "source": "", "modes": { "files": "enforce", "network": "enforce", "process": "enforce" },
        "matches": [], "shadowed": [], "forks": 0, "violations": violations, "unguarded_starts": unguarded_starts,
        "container_matches": [], "pod_matches": [], "responses": {}, "unguarded_seconds": 0,
    }])
}
