//! Sandboxes come and go in numbers, and leave only their totals behind.

use std::collections::BTreeSet;

use libc::{EACCES, EPERM};
use paddock_tests::{BASE, Daemon, HOST, Looper, PRIVATE, Peer, Scene, is_soak, pinned, wait_for};

const FORBIDDEN: &str = "file create /outside/f";

#[derive(Debug, PartialEq)]
struct Holdings {
    /// What each leads to, without numbers.
    descriptors: String,
    series: usize,
    entries: Vec<(String, usize)>,
}

impl Holdings {
    fn of(daemon: &Daemon) -> Self {
        let entries =
            pinned::maps_that_can_fill().into_iter().map(|map| (map.clone(), pinned::entries(&map)));
        Self {
            descriptors: HOST
                .run(&format!("readlink /proc/{}/fd/* | tr -d 0-9 | sort | uniq -c", daemon.process.pid()))
                .stdout,
            entries: entries.collect(),
            series: daemon.metrics().0.lines().count(),
        }
    }
}

fn kibibytes(daemon: &Daemon) -> u64 {
    HOST.sh(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{}/status", daemon.process.pid())).parse().unwrap()
}

#[test]
fn each_is_confined_from_its_first_act_and_all_returns_to_its_baseline() {
    let (scene, peer) = (Scene::warm(), Peer::start());
    let (passing, at_once) = if is_soak() { (5000, 1000) } else { (200, 250) };
    scene.cgroup("/sandboxes");
    let daemon =
        scene.daemon_with(&[BASE, Looper::WRITES].concat(), if is_soak() { "--prove-every 15" } else { "" });
    assert_eq!(HOST.act(&format!("crowd pass 1 {FORBIDDEN}")), EACCES);
    HOST.sh("paddock events");
    let (baseline, arrivals) = (Holdings::of(&daemon), peer.arrivals());
    assert!(baseline.entries.iter().any(|(map, _)| map == "PROCESSES"), "{baseline:?}");
    let (mut refused, mut memory) = (1, vec![kibibytes(&daemon)]);

    for _ in 0..if is_soak() { 3 } else { 1 } {
        let looper = Looper::start(&scene);
        assert_eq!(HOST.act(&format!("crowd pass {passing} net open {PRIVATE}:80")), EPERM);
        let mut crowd = HOST.spawn(&format!("exec act crowd hold {at_once} {FORBIDDEN}"));
        crowd.wait_for("alive");
        let metrics = daemon.metrics();
        assert_eq!(metrics.sum("paddock_sandboxes"), at_once + 1);
        assert_eq!(metrics.series("paddock_sandbox_processes").len(), 200);
        crowd.finish().expect(0, &["alive\n13"]);
        refused += passing + at_once + looper.stop() * Looper::WRITES_PER_ROUND;
        HOST.sh("rm /ws/*; rmdir /sys/fs/cgroup/sandboxes/a");

        // A proof or a scrape holds some for a moment.
        let mut holdings = std::iter::repeat_with(|| Holdings::of(&daemon)).take(5);
        if !holdings.any(|holdings| holdings == baseline) {
            assert_eq!(Holdings::of(&daemon), baseline);
        }
        if is_soak() {
            // Freed memory goes back to the kernel after a proof.
            for _ in 0..2 {
                let last = daemon.status()["proven_at"].clone();
                wait_for("a proof", || {
                    HOST.sh("sleep 2");
                    (daemon.status()["proven_at"] != last).then_some(())
                });
            }
            memory.push(kibibytes(&daemon));
        }
    }

    assert_eq!((daemon.metrics().sum("paddock_violations_total"), peer.arrivals()), (refused, arrivals));
    let named = wait_for("each sandbox's event", || {
        let events = daemon.printed().into_iter().filter(|event| event["control"] == "network");
        let named = BTreeSet::from_iter(events.map(|event| event["sandbox"]["name"].to_string()));
        (named.len() as u64 >= passing).then_some(named)
    });
    assert_eq!(named, BTreeSet::from_iter((0..passing).map(|index| format!(r#""/sandboxes/{index}""#))));
    if is_soak() {
        println!("measured: the daemon's anonymous memory at first and after each round, in KiB: {memory:?}");
        // The first round fills what is bounded.
        assert!(memory[3] < memory[1] + 1024, "{memory:?}");
    }
}
