//! A policy confines what it matches, from the first instruction, and nothing else.

use libc::EACCES;
use paddock_tests::{HOST, Scene};

const FORBIDDEN: &str = "file create /outside/f";

#[test]
fn children_at_any_depth_belong_to_their_sandbox() {
    let scene = Scene::warm();
    let deep = format!("/jobs/one{}", "/nested".repeat(40));
    let sandbox = scene.cgroup(&deep);
    let daemon = scene.daemon_with("{ version: 1, name: job, match: [{ cgroup: /jobs/one }] }", "");

    assert_eq!(sandbox.act(FORBIDDEN), EACCES);
    for free in ["/jobs", "/jobs/two", "/jobs/one-more"] {
        assert_eq!(scene.cgroup(free).act(FORBIDDEN), 0, "{free}");
    }
    assert_eq!(daemon.events(1)[0]["sandbox"]["name"], "/jobs/one");
}

#[test]
fn sandboxes_born_later_are_confined_with_the_daemon_dead() {
    let scene = Scene::warm();
    let policy = "{ version: 1, name: later, match: [{ cgroup: /sandboxes/* }, { cgroup: /jobs/one }] }";
    scene.daemon_with(policy, "").kill();

    for round in 0..2 {
        for path in ["/sandboxes/a", "/sandboxes/b", "/jobs/one"] {
            assert_eq!(scene.cgroup(path).act(FORBIDDEN), EACCES, "{path}, round {round}");
        }
        HOST.sh("cd /sys/fs/cgroup; rmdir sandboxes/a sandboxes/b sandboxes jobs/one jobs");
    }
    assert_eq!(scene.cgroup("/sandboxes").act(FORBIDDEN), 0);

    let events = scene.daemon_with(policy, "").events(6);
    let names: Vec<_> = events.iter().map(|event| event["sandbox"]["name"].clone()).collect();
    assert_eq!(names, ["/sandboxes/a", "/sandboxes/b", "/jobs/one"].repeat(2));
}

#[test]
fn a_sandbox_that_ran_before_its_policy_is_confined_and_marked() {
    let scene = Scene::warm();
    let mut earlier = scene.sandbox().spawn("echo running; read _; exec act file create /outside/f");
    earlier.wait_for("running");
    let daemon = scene.daemon("");
    assert_eq!(scene.cgroup("/sandboxes/b").act(FORBIDDEN), EACCES);

    earlier.finish().expect(0, &[&EACCES.to_string()]);
    let status = daemon.status();
    assert_eq!([&status["sandboxes"][0]["gated"], &status["sandboxes"][1]["gated"]], [false, true]);
    assert_eq!(daemon.metrics().sum("paddock_sandboxes_not_gated"), 1);
}

#[test]
fn the_outermost_match_wins_then_priority_and_the_loser_is_reported() {
    let scene = Scene::warm();
    let policies = [
        "{ version: 1, name: all, match: [{ cgroup: /sandboxes/* }] }",
        "{ version: 1, name: vip, priority: 5, match: [{ cgroup: /sandboxes/vip }], files: { write: [/outside] } }",
        "{ version: 1, name: low, priority: -1, match: [{ cgroup: /sandboxes/low }], files: { write: [/outside] } }",
        "{ version: 1, name: inner, priority: 9, match: [{ cgroup: /sandboxes/a/in }], files: { write: [/outside] } }",
    ];
    let daemon = scene.daemon_with(&policies.join("\n---\n"), "");
    assert_eq!(scene.cgroup("/sandboxes/low").act(FORBIDDEN), EACCES);
    assert_eq!(scene.cgroup("/sandboxes/a/in").act(FORBIDDEN), EACCES);
    assert_eq!(scene.cgroup("/sandboxes/vip").act(FORBIDDEN), 0);

    let metrics = daemon.metrics();
    assert_eq!(
        ["low", "inner", "vip"].map(|name| metrics.sum(&format!("paddock_policy_shadowed policy={name}"))),
        [1, 1, 0]
    );
    assert_eq!(["all", "vip"].map(|name| metrics.sum(&format!("paddock_sandboxes policy={name}"))), [2, 1]);
    HOST.run("paddock status").expect(0, &["SHADOWED at /sandboxes/low by all"]);
}

#[test]
fn a_match_that_covers_the_daemon_is_refused() {
    let scene = Scene::clean();
    let start = format!("paddock daemon --policy {}", scene.write_policy(paddock_tests::BASE));
    scene.sandbox().run(&start).expect(2, &["policy.yaml:3:19", "covers Paddock itself"]);
    assert_eq!(scene.sandbox().act(FORBIDDEN), 0);
}
