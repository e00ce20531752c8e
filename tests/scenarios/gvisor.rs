//! gVisor sends past the cgroup hooks, so its devices get the address rules.

use libc::ECONNREFUSED;
use paddock_tests::{AGENT, AGENTS, Engine, HOST, HowTo, PRIVATE, PUBLIC, Peer, Scene, errnos, wait_for};
use serde_json::Value;

fn words(events: &[Value]) -> Vec<String> {
    let line = |event: &Value| {
        ["action", "operation", "reason", "target"]
            .map(|key| event[key].as_str().unwrap_or_default())
            .join(" ")
    };
    events.iter().map(line).collect()
}

#[test]
fn the_address_rules_hold_from_its_first_packet_and_the_rest_is_left_to_it() {
    let (scene, peer, docker) = (Scene::warm(), Peer::start(), Engine::docker());
    let daemon = scene.daemon_with(&HowTo::policy(), "").following("docker");
    let before = peer.arrivals();
    assert_eq!(HowTo::on("gVisor").follow(), 1);
    let first = format!("act net send-unanswered {PRIVATE}:53; act serve 80 0.0.0.0");
    docker.sh(&format!("run -di --name job {AGENT} --runtime runsc busybox sh -c '{first}'"));
    let refused =
        [format!("denied connect private {PRIVATE}:80/tcp"), format!("denied send private {PRIVATE}:53/udp")];
    assert_eq!(words(&daemon.wait_for_events(2)), refused);
    assert_eq!(peer.arrivals(), before);

    let (tcp, udp) = (format!("net connect {PUBLIC}:80"), format!("net send {PUBLIC}:53"));
    assert_eq!(docker.acts("job", [&tcp, &udp, "file create /etc/f", "fork"]), [0; 4]);
    let address = docker.sh("inspect -f '{{.NetworkSettings.IPAddress}}' job");
    assert_eq!(
        ["connect", "send"].map(|act| HOST.act(&format!("net {act} {address}:80"))),
        [0; 2],
        "replies pass"
    );
    assert_eq!(daemon.events(2)[1]["sandbox"]["container"]["name"], "job");

    let sandbox = daemon.sandbox("job");
    assert_eq!(
        [&sandbox["controls"]["network"], &sandbox["controls"]["file"]],
        ["enforcing", "left_to_gvisor"]
    );
    assert_eq!(sandbox["gated"], true);
    let report = HOST.run("paddock inspect job");
    report.expect(1, &["root_user"]);
    assert!(!report.stdout.contains("shared_kernel") && !report.stdout.contains("privileged"), "{report:?}");

    scene.write_policy(&HowTo::policy().replace("default: public", "mode: audit"));
    HOST.sh("paddock reload");
    assert_eq!(docker.acts("job", [&format!("net connect {PRIVATE}:8080")]), [0]);
    assert_eq!(words(&daemon.wait_for_events(3))[2], format!("audited connect private {PRIVATE}:8080/tcp"));
    daemon.events(3);
}

#[test]
fn one_that_ran_before_is_adopted_one_born_with_the_daemon_dead_waits_and_unload_frees_both() {
    let (scene, peer, docker) = (Scene::clean(), Peer::start(), Engine::docker());
    let (public, private) = (format!("net connect {PUBLIC}:80"), format!("net connect {PRIVATE}:80"));
    docker.start("earlier", &format!("{AGENT} --runtime runsc"));
    assert_eq!(docker.acts("earlier", [&private]), [0]);
    let policy = AGENTS.replace("match: [", "match: [cgroup: /sandboxes/*, ");
    scene.daemon_with(&policy, "").following("docker").kill();
    assert_eq!(docker.acts("earlier", [&private, &public]), [ECONNREFUSED, 0]);

    let before = peer.arrivals();
    let first = format!(
        "act net send-unanswered {PRIVATE}:53; act net send-unanswered {PUBLIC}:53; echo sent; sleep 600"
    );
    docker.sh(&format!(
        "run -d --name later --cgroup-parent /sandboxes --runtime runsc busybox sh -c '{first}'"
    ));
    wait_for("its first acts", || docker.sh("logs later").contains("sent").then_some(()));
    assert_eq!(peer.arrivals(), before);
    let daemon = scene.daemon_with(&policy, "");
    assert_eq!(docker.acts("later", [&public, &private]), [0, ECONNREFUSED]);

    daemon.kill();
    HOST.sh("paddock unload");
    assert_eq!(HOST.sh("bpftool prog | grep -c device_ || true"), "0");
    assert_eq!(errnos(&docker.sh(&format!("exec later act {private}"))), [0]);
}
