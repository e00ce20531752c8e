//! The client against a mock API server.

mod credentials;
mod secrets;
mod unreadable;
mod watches;
mod writes;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{testing::MockApiServer, *};

const PODS: &str = "pods";
const POLICIES: &str = "sandboxpolicies";
const NOTHING: &[Value] = &[];

struct Fixture {
    server: MockApiServer,
    client: Client,
    events: mpsc::Receiver<WatchEvent>,
}

impl Fixture {
    async fn start() -> Self {
        let server = MockApiServer::start().await;
        let client = server.client();
        Self { events: Sources::watch(&client, "node-1").1, server, client }
    }

    async fn next(&mut self) -> WatchEvent {
        tokio::time::timeout(std::time::Duration::from_secs(120), self.events.recv()).await.unwrap().unwrap()
    }

    /// Checks the next events against short summaries.
    async fn expect(&mut self, expected: &[&str]) {
        for expected in expected {
            let event = match self.next().await {
                WatchEvent::Pods(change) => format!("{:?}", change.map(|update| update.pod.name)),
                WatchEvent::Policies(change) => format!("{:?}", change.map(|policy| policy.metadata.name)),
                WatchEvent::ApiServers(change) => format!("{change:?}"),
                WatchEvent::SourceState(source, fault) => {
                    format!("{source}: {}", fault.as_deref().unwrap_or("ok"))
                }
                WatchEvent::Nri(..) => panic!("NRI was not started"),
            };
            assert_eq!(event.replace('"', ""), *expected);
        }
    }
}

fn object(name: &str, version: u32) -> Value {
    json!({ "metadata": { "name": name, "uid": name, "resourceVersion": version.to_string() } })
}

fn failure(code: u16, message: &str) -> Value {
    json!({ "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message })
}
