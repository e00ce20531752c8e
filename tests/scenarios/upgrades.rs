//! Another build takes over from a sandbox's point of view unnoticed, with all that was learnt and counted.

use std::{thread, time::Duration};

use libc::EACCES;
use paddock_tests::{
    BASE, Daemon, HOST, Internet, Looper, Scene, altered_build, is_soak, other_build, pinned, wait_for,
};

fn command(scene: &Scene, build: &str) -> String {
    command_with(scene, build, "")
}

/// The daemon's policy file has what a `Looper` needs, and then `more`.
pub fn command_with(scene: &Scene, build: &str, more: &str) -> String {
    let policy = scene.write_policy(&[BASE, Looper::WRITES, Looper::NAMES, more].concat());
    format!("exec {build} daemon --policy {policy}")
}

/// Both sets' network programs see a packet, so one that passes while the lead changes may count twice or not at all.
#[track_caller]
pub fn assert_counted(daemon: &Daemon, rounds: u64, changes: u64) {
    let metrics = daemon.metrics();
    for family in ["paddock_violations_total", "paddock_sandbox_violations_total name=a"] {
        assert_eq!(metrics.sum(&format!("{family} control=file")), rounds * Looper::WRITES_PER_ROUND);
        let refused = metrics.sum(&format!("{family} control=network"));
        assert!(refused.abs_diff(rounds) <= changes, "{refused} in {rounds} rounds");
    }
    // The last round does not sleep, and `seq` makes up for that.
    let forks = metrics.sum("paddock_sandbox_forks_total name=a");
    assert!(forks.abs_diff(7 * rounds + 1) <= changes, "{forks} in {rounds} rounds");
}

#[test]
fn an_upgrade_a_build_that_cannot_load_and_the_way_back_change_nothing_for_a_sandbox() {
    let (scene, _internet) = (Scene::warm(), Internet::start());
    let mut earlier = scene.cgroup("/sandboxes/earlier").spawn("echo running; read line");
    earlier.wait_for("running");
    let mut daemon = Daemon::start(&command(&scene, "paddock"));
    let (looper, first) = (Looper::with_network(&scene), pinned::sets());

    HOST.sh("paddock isolate earlier");
    daemon.kill();
    assert_eq!(scene.cgroup("/sandboxes/earlier").act("bpf-map"), libc::EPERM);
    let unloadable = altered_build("unloadable", "Dual MIT/GPL", "Proprietary.");
    let failure = HOST.run(&command(&scene, &unloadable));
    failure.expect(1, &["the kernel refused the program", "GPL"]);
    assert_eq!(pinned::sets(), first);

    daemon = Daemon::start(&command(&scene, &other_build()));
    let second = pinned::sets();
    assert!(second.len() == 1 && second != first, "{first:?} {second:?}");
    daemon.process.wait_for(r#""control":"bpf""#);
    daemon.kill();
    daemon = Daemon::start(&command(&scene, "paddock"));
    assert_eq!(pinned::sets().len(), 1);

    assert_counted(&daemon, looper.stop(), 2);
    let status = daemon.status();
    let sandboxes = status["sandboxes"].as_array().unwrap().iter();
    let mut gated = Vec::from_iter(sandboxes.map(|entry| format!("{} {}", entry["name"], entry["gated"])));
    gated.sort();
    assert_eq!(gated, [r#""/sandboxes/a" true"#, r#""/sandboxes/earlier" false"#]);
    assert_eq!(daemon.metrics().sum("paddock_sandbox_processes name=earlier"), 1);
    assert_eq!(
        scene.cgroup("/sandboxes/earlier").act("net open 127.0.0.1:1"),
        libc::EPERM,
        "it is still isolated"
    );
}

#[test]
fn a_daemon_that_is_killed_while_it_takes_over_leaves_the_next_all_that_it_needs() {
    let (scene, _internet) = (Scene::warm(), Internet::start());
    let first = Daemon::start(&command(&scene, "paddock"));
    let looper = Looper::with_network(&scene);
    first.kill();

    let (builds, kills) = ([other_build(), "paddock".to_owned()], if is_soak() { 6 } else { 2 });
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..kills {
        let (before, mut process) = (pinned::sets(), HOST.spawn(&command(&scene, &builds[round % 2])));
        // The fork counter is attached last, and the proof and the handover follow.
        wait_for("its programs", || {
            let is_loaded =
                |set: &String| std::fs::exists(format!("/sys/fs/bpf/paddock/{set}/fork_kprobe")).unwrap();
            let is_new = pinned::sets().iter().any(|set| !before.contains(set) && is_loaded(set));
            (is_new || process.stderr().contains("took over")).then_some(())
        });
        if round % 2 == 0 {
            // The lead has changed, and the old set's hooks are going.
            let is_whole = || {
                before.iter().all(|set| std::fs::exists(format!("/sys/fs/bpf/paddock/{set}/egress")).unwrap())
            };
            (0..100_000)
                .take_while(|_| is_whole() && !process.stderr().contains("ready"))
                .for_each(|_| thread::sleep(Duration::from_millis(1)));
        } else {
            // This waits for nothing: it picks the moment.
            thread::sleep(Duration::from_millis(random.u64(0..1000)));
        }
        assert!(process.is_running(), "round {round}");
        Daemon { process }.kill();
        assert!(round > 0 || pinned::sets().len() == 2, "the first kill came too late");
        let born = format!("/sandboxes/born-{round}");
        assert_eq!(scene.cgroup(&born).act("bpf-map"), libc::EPERM);
    }

    let daemon = Daemon::start(&command(&scene, "paddock"));
    assert_counted(&daemon, looper.stop(), kills as u64 + 1);
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=bpf"), kills as u64);
    assert_eq!((pinned::sets().len(), scene.sandbox().act("file create /outside/f")), (1, EACCES));
}
