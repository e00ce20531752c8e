use agent_api::{ControlState, EngineState};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc,
};

use super::*;
use crate::reconciler::tests::AGENTS;

/// Starts a mock engine with no containers. Returns a channel of the connections that ask for its events.
fn engine(node: &Node) -> mpsc::UnboundedReceiver<UnixStream> {
    engine_with(node, vec![("/containers/json".to_owned(), json!([]))])
}

/// Like `engine`, with a response for each route. It forbids `/info` unless that is among them.
fn engine_with(node: &Node, routes: Vec<(String, serde_json::Value)>) -> mpsc::UnboundedReceiver<UnixStream> {
    let (listener, (followers, next_follower)) =
        (UnixListener::bind(node.path("engine.sock")).unwrap(), mpsc::unbounded_channel());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let (mut head, mut reader) = (String::new(), BufReader::new(&mut stream));
            while reader.read_line(&mut head).await.unwrap() > 2 {}
            // Like Docker 29, it has a minimum version. It also rejects the routes without one, as Docker is going to.
            let is_supported = head.starts_with("GET /_ping ") || head.starts_with("GET /v1.52/");
            let body =
                routes.iter().find(|(route, _)| head.contains(route)).map(|(_, body)| body.to_string());
            let status = match body {
                _ if !is_supported => "400 Bad Request",
                None if head.contains("/info ") => "403 Forbidden",
                _ => "200 OK",
            };
            let body = body.unwrap_or_default();
            stream
                .write_all(
                    format!("HTTP/1.1 {status}\r\nApi-Version: 1.55\r\nConnection: close\r\n\r\n{body}")
                        .as_bytes(),
                )
                .await
                .unwrap();
            if head.contains("/events") {
                let _ = followers.send(stream);
            }
        }
    });
    next_follower
}

async fn create(events: &mut UnixStream, number: usize, name: &str, role: &str) {
    let actor = json!({ "ID": id(number), "Attributes": { "name": name, "image": "runner", "role": role } });
    let event =
        json!({ "Action": "create", "Actor": actor, "timeNano": jiff::Timestamp::now().as_nanosecond() });
    events.write_all(format!("{event}\n").as_bytes()).await.unwrap();
}

#[tokio::test]
async fn the_hook_waits_for_the_engines_event_and_a_restart_without_the_engine_keeps_the_container() {
    let node = Node::new(&[AGENTS]);
    let (mut followers, daemon) = (engine(&node), node.start().await);
    let (mut events, cgroups) =
        (followers.recv().await.unwrap(), [1, 2].map(|number| format!("/docker/{}", id(number))));
    until("the engine", async || daemon.status().await.engines[0].state == EngineState::Connected).await;
    let pids = cgroups.each_ref().map(|cgroup| Some(node.spawn(cgroup)));
    let send_events = async {
        create(&mut events, 1, "matched", "agent").await;
        create(&mut events, 2, "other", "database").await;
    };
    assert_eq!(
        tokio::join!(daemon.admit(1, pids[0]), daemon.admit(2, pids[1]), send_events),
        (Ok(()), Ok(()), ())
    );
    assert_eq!(cgroups.each_ref().map(|cgroup| node.policy_at(cgroup)), ["agents", "-"]);
    daemon.stop().await;

    fs::remove_file(node.path("engine.sock")).unwrap();
    let node = Node { fake: Arc::default(), ..node };
    let daemon = node.start().await;
    node.spawn(&cgroups[0]);
    assert_eq!(daemon.status().await.sandboxes[0].sandbox.container.as_ref().unwrap().name, "matched");
    daemon.stop().await;
}

#[tokio::test]
async fn between_a_label_and_a_parent_priority_decides_and_the_loser_is_reported() {
    let node = Node::new(&[
        "{ version: 1, name: parent, match: [cgroup: /jobs/*] }",
        "{ version: 1, name: high, priority: 1, match: [container: { name: high }] }",
        "{ version: 1, name: low, priority: -1, match: [container: { name: low }] }",
    ]);
    let (mut followers, daemon) = (engine(&node), node.start().await);
    let (mut events, cgroups) =
        (followers.recv().await.unwrap(), [0, 1].map(|number| format!("/jobs/{}", id(number))));
    for (number, name) in ["high", "low"].into_iter().enumerate() {
        create(&mut events, number, name, "").await;
        assert_eq!(daemon.admit(number, None).await, Ok(()));
        node.spawn(&cgroups[number]);
    }
    // The kernel decides when the cgroups are created, and the daemon decides again at a reload.
    for _ in 0..2 {
        assert_eq!(cgroups.each_ref().map(|cgroup| node.policy_at(cgroup)), ["high", "parent"]);
        daemon.reload().await.unwrap();
    }
    let shadowed =
        Vec::from_iter(daemon.status().await.policies.iter().map(|it| (it.name.clone(), it.shadowed.len())));
    assert_eq!(json!(shadowed), json!([["parent", 1], ["high", 0], ["low", 1]]));
    daemon.stop().await;
}

/// The mock is in this PID namespace, as Docker Desktop's proxy is.
#[tokio::test]
async fn docker_desktop_is_refused() {
    let node = Node::new(&[AGENTS]);
    let _followers =
        engine_with(&node, vec![("/info".to_owned(), json!({ "OperatingSystem": "Docker Desktop" }))]);
    let daemon = node.start().await;
    until("the refusal", async || daemon.status().await.engines[0].state == EngineState::Failing).await;
    assert_has(&daemon.status().await.engines[0].detail, "it is Docker Desktop");
    daemon.stop().await;
}

#[tokio::test]
async fn a_retry_does_not_subscribe_to_docker_desktop_again() {
    use crate::sources::docker::client::{Engine, EngineEvent};
    let node = Node::new(&[AGENTS]);
    let mut followers =
        engine_with(&node, vec![("/info".to_owned(), json!({ "OperatingSystem": "Docker Desktop" }))]);
    let (events, mut received) = mpsc::channel(16);
    let following = tokio::spawn(
        Engine { socket: node.path("engine.sock"), index: 0, events }.follow(jiff::Timestamp::now()),
    );
    let mut refusals = 0;
    while refusals < 2 {
        if let (_, EngineEvent::State { state: EngineState::Failing, detail }) =
            received.recv().await.unwrap()
        {
            assert_has(&detail, "it is Docker Desktop");
            refusals += 1;
        }
    }
    following.abort();
    assert!(followers.try_recv().is_ok() && followers.try_recv().is_err());
}

/// The mock answers as a relay to an engine in another PID namespace would.
#[tokio::test]
async fn a_container_whose_pid_is_missing_or_a_strangers_is_shown_as_not_covered() {
    let node = Node::new(&[AGENTS, crate::reconciler::tests::JOBS]);
    let pids =
        [node.spawn(&format!("/docker/{}", id(0))), 4_000_000, node.spawn("/jobs/a"), node.spawn("/other")];
    let labels = json!({ "role": "agent" });
    let summary =
        |number| json!({ "Id": id(number), "Image": "runner", "Labels": labels, "State": "running" });
    let mut routes = vec![
        ("/info".to_owned(), json!({ "OperatingSystem": "Debian GNU/Linux 13 (trixie)" })),
        ("/containers/json".to_owned(), (0..pids.len()).map(summary).collect()),
    ];
    routes.extend(pids.iter().enumerate().map(|(number, pid)| {
        let details = json!({
            "Id": id(number), "Name": format!("/job-{number}"), "State": { "Pid": pid },
            "Config": { "Image": "runner", "Labels": labels }, "HostConfig": {},
        });
        (format!("/containers/{}/json", id(number)), details)
    }));
    let (_followers, daemon) = (engine_with(&node, routes), node.start().await);
    until("three containers", async || daemon.status().await.not_covered.len() == 3).await;
    let causes = [
        "its PID 4000000 does not exist here",
        "/jobs/a, which is not its own",
        "/other, which is not its own",
    ];
    for (entry, cause) in daemon.status().await.not_covered.iter().zip(causes) {
        assert_has(&entry.cause, cause);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_virtual_machines_cgroup_is_shown_as_not_covered() {
    let node = Node::new(&[crate::reconciler::tests::JOBS]);
    let daemon = node.start().await;
    node.spawn("/jobs/pod/kata_1");
    let status = daemon.status().await;
    assert!(status.sandboxes[0].controls.values().all(|&holds| holds == ControlState::NotCovered));
    assert_has(&status.not_covered[0].cause, "it runs in a virtual machine");
    daemon.stop().await;
}
