//! Podman, with the cgroupfs driver.

use libc::{EACCES, EPERM};
use paddock_tests::{AGENT, AGENTS, Engine, Fixture, HOST, HowTo, PRIVATE, Peer, errnos, is_soak, wait_for};

const FORBIDDEN: &str = "file create /outside/f";

/// Keeps the manual's OCI hook installed until this is dropped.
pub struct Hook;

impl Hook {
    const FILE: &str = "/usr/share/containers/oci/hooks.d/paddock.json";

    pub fn install() -> Self {
        HOST.sh(&format!("mkdir -p $(dirname {})", Self::FILE));
        std::fs::write(Self::FILE, HowTo::fail_closed("Podman").block("json")).expect("a file");
        Self
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(Self::FILE);
    }
}

#[test]
fn the_how_to_works() {
    let (fixture, _podman, _hook) = (Fixture::warm(), Engine::podman(), Hook::install());
    let daemon = fixture.daemon_with(&HowTo::policy(), "").wait_for_engine("podman");
    daemon.events(HowTo::on("Podman").follow());
}

#[test]
fn a_container_is_adopted_by_name_and_its_lifecycle_raises_no_event() {
    let (fixture, podman) = (Fixture::warm(), Engine::podman());
    let id = podman.start("job", "--network none --health-cmd true --label team=red");
    let policy = "{ version: 1, name: agents, match: [container: { name: job, image: 'busybox:latest' }] }";
    let daemon = fixture.daemon_with(policy, "").wait_for_engine("podman");
    assert_eq!(podman.act_each("job", [FORBIDDEN]), [EACCES]);
    let container = daemon.events(1)[0]["sandbox"]["container"].clone();
    assert_eq!(
        [&container["id"], &container["engine"], &container["labels"]["team"]],
        [&id, "podman", "red"]
    );

    podman.sh("restart job");
    HOST.run("script -qec 'podman exec -it job tty' /dev/null").expect(0, &["/dev/pts/0"]);
    HOST.sh("podman healthcheck run job && echo copied >/ws/in && podman cp /ws/in job:/etc/in");
    assert_eq!(daemon.sandbox("job")["gated"], true);
    podman.sh("stop job");
    daemon.events(1);
}

#[test]
fn a_matched_container_without_a_cgroup_is_shown_as_not_covered_or_refused_by_the_hook() {
    let (fixture, podman) = (Fixture::warm(), Engine::podman());
    let daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("podman");
    podman.start("stray", &format!("{AGENT} --network none --cgroups=disabled"));
    wait_for("the metric", || (daemon.metrics().sum("paddock_sandboxes_not_covered") == 1).then_some(()));
    HOST.run("paddock status").expect(0, &["stray (policy agents): it runs in the cgroup"]);

    let _hook = Hook::install();
    let refused =
        HOST.run(&format!("podman run --rm {AGENT} --network none --cgroups=disabled busybox echo started"));
    assert!(refused.stdout.is_empty() && refused.stderr.contains("hook"), "{refused:?}");
}

#[test]
fn each_container_matched_by_label_is_confined_at_start() {
    let (fixture, peer, podman, _hook) = (Fixture::warm(), Peer::start(), Engine::podman(), Hook::install());
    let daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("podman");
    let first = format!("echo >/outside/f; act net connect {PRIVATE}:80");
    let run =
        |flags: &str| format!("run --rm --network host -v /outside:/outside {flags} busybox sh -c '{first}'");
    assert_eq!(podman.sh(&format!("{}; rm /outside/f", run(""))), "0");

    let before = peer.packets_received();
    let rounds = if is_soak() { 50 } else { 2 };
    for round in 0..rounds {
        assert_eq!(errnos(&podman.sh(&run(&format!("{AGENT} --name job-{round}")))), [EPERM]);
    }
    assert_eq!((HOST.sh("ls /outside"), peer.packets_received()), (String::new(), before));
    for (index, event) in daemon.events(2 * rounds).iter().enumerate() {
        assert_eq!(event["sandbox"]["container"]["name"], format!("job-{}", index / 2));
    }
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);
}
