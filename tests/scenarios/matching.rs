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
fn a_match_that_covers_the_daemon_is_refused() {
    let scene = Scene::clean();
    let start = format!("paddock daemon --policy {}", scene.write_policy(paddock_tests::BASE));
    scene.sandbox().run(&start).expect(2, &["policy.yaml:3:19", "covers Paddock itself"]);
    assert_eq!(scene.sandbox().act(FORBIDDEN), 0);
}
