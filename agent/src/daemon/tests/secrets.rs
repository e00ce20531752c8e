use std::{fs::Permissions, net::TcpListener, os::unix::fs::PermissionsExt};

use agent_api::CredentialStatus;
use agent_kubernetes::testing::MockApiServer;
use agent_policy::Policy;
use agent_sys::AtomicFile;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::*;
use crate::reconciler::tests::{JOBS, UID};

const SECRET: &str = "sk-first-0123456789";

/// A node whose files only root can change, with a policy whose command prints the file `value`.
fn node_with_command() -> Node {
    let node = Node { fake: Arc::default(), directory: agent_sys::root_only_test_directory().unwrap() };
    agent_sys::create_private_directory(node.path("policies")).unwrap();
    write(&node, "value", SECRET);
    let credential = format!("{{ host: a.test, command: [cat, {:?}], refresh: 1h }}", node.path("value"));
    write(
        &node,
        "policies/a.yaml",
        &format!("{{ version: 1, name: a, match: [cgroup: /jobs/*], credentials: [{credential}] }}"),
    );
    node
}

fn write(node: &Node, name: &str, text: &str) {
    AtomicFile::UNSYNCED.replace(&node.path(name), text.as_bytes()).unwrap();
}

fn chmod(node: &Node, name: &str, mode: u32) {
    fs::set_permissions(node.path(name), Permissions::from_mode(mode)).unwrap();
}

/// Takes a port, and returns the flag that gives it to the proxy. A proxy that started would publish its CA on this
/// machine.
fn blocked_proxy() -> (String, TcpListener) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    (format!("--proxy-listen {}", taken.local_addr().unwrap()), taken)
}

impl Daemon {
    async fn credential(&self) -> CredentialStatus {
        self.status().await.policies.into_iter().flat_map(|policy| policy.credentials).next().unwrap()
    }

    /// What the proxy would send for the only credential.
    async fn secret(&self) -> Result<String, String> {
        let state = self.services().reconciler.state();
        let credential = state.in_force().find_map(|it| it.policy.credentials.first()).unwrap();
        match self.services().proxy.secrets().for_proxy(&credential.value.source) {
            agent_proxy::SecretSource::Supplied(supplier) => {
                Ok(supplier.current().await?.expose().to_owned())
            }
            agent_proxy::SecretSource::File(_) => panic!("a file"),
        }
    }
}

#[tokio::test]
async fn a_command_runs_with_its_policy_and_on_a_reload_and_its_failure_is_a_fault() {
    let (node, (flags, _taken)) = (node_with_command(), blocked_proxy());
    let daemon = node.try_start(&flags, None).await.unwrap();
    until("the first run", async || daemon.credential().await.available).await;

    write(&node, "value", "");
    daemon.reload().await.unwrap();
    until("the failure", async || daemon.credential().await.fault.is_some()).await;
    assert_eq!(daemon.secret().await.unwrap(), SECRET);
    daemon.assert_metrics(&[r#"paddock_fault{part="credentials"} 1"#]).await;

    write(&node, "value", "sk-second-0123456789");
    until("the retry", async || daemon.secret().await.unwrap() == "sk-second-0123456789").await;
    daemon.assert_metrics(&[r#"paddock_fault{part="credentials"} 0"#]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_command_is_taken_from_no_file_and_no_stored_copy_that_others_can_write() {
    let (node, (flags, _taken)) = (node_with_command(), blocked_proxy());
    chmod(&node, "policies/a.yaml", 0o666);
    assert_has(node.try_start(&flags, None).await.err().unwrap(), "a.yaml\" has the mode 0666");
    chmod(&node, "policies/a.yaml", 0o644);
    node.try_start(&flags, None).await.unwrap().stop().await;

    write(&node, "policies/a.yaml", "invalid");
    let daemon = node.try_start(&flags, None).await.unwrap();
    assert_eq!(daemon.secret().await.unwrap(), SECRET);
    daemon.stop().await;

    chmod(&node, "state/policies.json", 0o666);
    // The second daemon reads the copy that the first has saved with a safe mode.
    for _ in 0..2 {
        let daemon = node.try_start(&flags, None).await.unwrap();
        assert_has(daemon.secret().await.unwrap_err(), "policies.json\" has the mode 0666");
        node.spawn("/jobs/a");
        assert_eq!(node.policy_at("/jobs/a"), "a");
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_run_can_neither_bring_its_own_command_nor_write_the_daemons() {
    let (node, (flags, _taken)) = (node_with_command(), blocked_proxy());
    let daemon = node.try_start(&flags, None).await.unwrap();
    let refusal = async |policy: Policy| daemon.services().start_run(policy).await.err().unwrap();

    let genuine = json!(agent_policy::load_one(&node.path("policies/a.yaml")).unwrap()).to_string();
    let forged = serde_json::from_str(&genuine.replace("\"cat\"", "\"ls\"")).unwrap();
    assert_has(refusal(forged).await, "no longer has this credential");

    let writer = format!("{{ version: 1, name: writer, files: {{ write: [{:?}] }} }}", node.path("value"));
    assert_has(
        refusal(agent_policy::parse(&writer, "").unwrap().remove(0)).await,
        "policy writer lets a sandbox write",
    );
    write(&node, "policies/b.yaml", &writer);
    assert_has(daemon.reload().await.unwrap_err(), "policy writer lets a sandbox write");
    daemon.stop().await;
}

#[tokio::test]
async fn a_secret_key_ref_needs_a_cluster() {
    let node = Node::new(&[
        "{ version: 1, name: a, credentials: [{ host: a.test, secretKeyRef: { name: a, key: b } }] }",
    ]);
    assert_has(node.try_start("", None).await.err().unwrap(), "--kubernetes-node");
}

fn pod(containers: Value) -> Value {
    let metadata = json!({ "name": "p", "namespace": "work", "uid": UID, "resourceVersion": "2" });
    json!({ "metadata": metadata, "status": { "containerStatuses": containers } })
}

fn secret(value: &str) -> Value {
    json!({ "metadata": { "name": "model", "resourceVersion": "2" }, "data": { "key": STANDARD.encode(value) } })
}

#[tokio::test]
async fn a_secret_is_watched_only_while_a_pod_needs_it_and_rotates_and_is_never_stored() {
    let (node, mut server, (flags, _taken)) =
        (Node::new(&[JOBS]), MockApiServer::start().await, blocked_proxy());
    let credential = json!({ "host": "a.test", "secretKeyRef": { "name": "model", "key": "key" } });
    let spec = json!({ "match": [{ "pod": { "namespace": "work" } }], "credentials": [credential] });
    let resource = json!({ "metadata": { "name": "pods", "resourceVersion": "1" }, "spec": spec });
    let (client, flags) = (server.client(), format!("{flags} --kubernetes-node node-1"));
    let answer = async {
        [
            server.list_and_watch("pods", &[pod(json!([]))]).await,
            server.list_and_watch("sandboxpolicies", &[resource]).await,
            server.list_and_watch("endpointslices", &[""; 0]).await,
        ]
    };
    let (daemon, [pods, _policies, _servers]) = tokio::join!(node.try_start(&flags, Some(client)), answer);
    let daemon = daemon.unwrap();
    assert!(!daemon.credential().await.available && !server.has_request("secrets"));

    let running = json!({ "name": "main", "containerID": format!("containerd://{}", id(1)), "state": { "running": {} } });
    pods.send("MODIFIED", pod(json!([running])));
    let list = server.request("secrets").await;
    assert_eq!(list.uri.path(), "/api/v1/namespaces/paddock/secrets");
    list.list(&json!({ "resourceVersion": "1" }), &[""; 0]);
    let secrets = server.request("secrets").await.watch();
    let missing = "the Secret paddock/model does not exist";
    assert_eq!(daemon.secret().await.unwrap_err(), missing);
    assert_eq!(daemon.status().await.faults["credentials"].as_deref(), Some(missing));

    let short = "cannot use the key key of the Secret paddock/model: the secret is shorter than 8 bytes";
    for (kind, value, expected) in [
        ("ADDED", "sk-first-0123456789\n", Ok(SECRET)),
        ("MODIFIED", "", Err(short)),
        ("MODIFIED", "sk-second-0123456789", Ok("sk-second-0123456789")),
        ("DELETED", "sk-second-0123456789", Err(missing)),
        ("ADDED", SECRET, Ok(SECRET)),
    ] {
        secrets.send(kind, secret(value));
        until(kind, async || daemon.secret().await.as_deref().map_err(String::as_str) == expected).await;
    }

    let follow_later = || {
        let later = agent_sys::time_since_boot() + Duration::from_hours(1);
        daemon.services().proxy.secrets().follow(&daemon.services().reconciler.state(), later);
    };
    follow_later();
    assert!(daemon.credential().await.available);
    pods.send("MODIFIED", pod(json!([])));
    until("the end of the watch", async || {
        follow_later();
        secrets.is_closed()
    })
    .await;
    daemon.stop().await;

    for file in
        glob::glob(node.path("state/**/*").to_str().unwrap()).unwrap().flatten().filter(|it| it.is_file())
    {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        assert!(!text.contains(SECRET) && !text.contains(&STANDARD.encode(&SECRET[..18])), "{file:?}");
    }
}
