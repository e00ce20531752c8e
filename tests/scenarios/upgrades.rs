//! Another build takes over without a sandbox noticing, and keeps the DNS cache and the counters.

use std::{thread, time::Duration};

use libc::EACCES;
use paddock_tests::{
    BASE, Daemon, Fixture, HOST, Internet, Workload, is_soak, other_build, patched_build, pinned, wait_for,
};

fn command(fixture: &Fixture, build: &str) -> String {
    command_with(fixture, build, "")
}

/// Writes a policy file with what a `Workload` needs followed by `more`, and returns the command that starts the daemon.
pub fn command_with(fixture: &Fixture, build: &str, more: &str) -> String {
    let policy = fixture.write_policy(&[BASE, Workload::WRITES, Workload::HOST_RULES, more].concat());
    format!("exec {build} daemon --policy {policy}")
}

/// Asserts the counters after `rounds` rounds and `handovers` handovers. Both sets of network programs see a packet,
/// so one that passes during a handover may count twice or not at all.
#[track_caller]
pub fn assert_counted(daemon: &Daemon, rounds: u64, handovers: u64) {
    let metrics = daemon.metrics();
    for family in ["paddock_violations_total", "paddock_sandbox_violations_total name=a"] {
        assert_eq!(metrics.sum(&format!("{family} control=file")), rounds * Workload::WRITES_PER_ROUND);
        let refused = metrics.sum(&format!("{family} control=network"));
        assert!(refused.abs_diff(rounds) <= handovers, "{refused} in {rounds} rounds");
    }
    // The last round does not sleep, and `seq` makes up for that.
    let forks = metrics.sum("paddock_sandbox_forks_total name=a");
    assert!(forks.abs_diff(7 * rounds + 1) <= handovers, "{forks} in {rounds} rounds");
}

#[test]
fn an_upgrade_a_build_that_cannot_load_and_a_rollback_change_nothing_for_a_sandbox() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let mut earlier = fixture.cgroup("/sandboxes/earlier").spawn("echo running; read line");
    earlier.wait_for("running");
    let mut daemon = Daemon::start(&command(&fixture, "paddock"));
    let (workload, first) = (Workload::with_network(&fixture), pinned::program_sets());

    HOST.sh("paddock isolate earlier");
    daemon.kill();
    assert_eq!(fixture.cgroup("/sandboxes/earlier").act("bpf-map"), libc::EPERM);
    let unloadable = patched_build("unloadable", "Dual MIT/GPL", "Proprietary.");
    let failure = HOST.run(&command(&fixture, &unloadable));
    failure.expect(3, &["the kernel refused the program", "GPL"]);
    assert_eq!(pinned::program_sets(), first);

    daemon = Daemon::start(&command(&fixture, &other_build()));
    let second = pinned::program_sets();
    assert!(second.len() == 1 && second != first, "{first:?} {second:?}");
    daemon.process.wait_for(r#""control":"bpf""#);
    daemon.kill();
    daemon = Daemon::start(&command(&fixture, "paddock"));
    assert_eq!(pinned::program_sets().len(), 1);

    assert_counted(&daemon, workload.stop(), 2);
    let status = daemon.status();
    let sandboxes = status["sandboxes"].as_array().unwrap().iter();
    let mut confined_at_start =
        Vec::from_iter(sandboxes.map(|entry| format!("{} {}", entry["name"], entry["gated"])));
    confined_at_start.sort();
    assert_eq!(confined_at_start, [r#""/sandboxes/a" true"#, r#""/sandboxes/earlier" false"#]);
    assert_eq!(daemon.metrics().sum("paddock_sandbox_processes name=earlier"), 1);
    assert_eq!(
        fixture.cgroup("/sandboxes/earlier").act("net open 127.0.0.1:1"),
        libc::EPERM,
        "it is still isolated"
    );
}

#[test]
fn a_daemon_that_is_killed_during_a_handover_leaves_the_next_all_that_it_needs() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let first = Daemon::start(&command(&fixture, "paddock"));
    let workload = Workload::with_network(&fixture);
    first.kill();

    let (builds, kills) = ([other_build(), "paddock".to_owned()], if is_soak() { 6 } else { 2 });
    let is_pinned = |set: &str, name| std::fs::exists(format!("/sys/fs/bpf/paddock/{set}/{name}")).unwrap();
    let mut random = fastrand::Rng::with_seed(6);
    for round in 0..kills {
        let (before, mut process) =
            (pinned::program_sets(), HOST.spawn(&command(&fixture, &builds[round % 2])));
        // The fork counter is attached last, and the self-test and the handover follow.
        wait_for("its programs", || {
            let is_loaded = |set: &String| is_pinned(set, "fork_kprobe");
            let is_new = pinned::program_sets().iter().any(|set| !before.contains(set) && is_loaded(set));
            (is_new || process.stderr().contains("took over")).then_some(())
        });
        if round % 2 == 0 {
            // Wait until the new set is active and the old set's hooks are being detached.
            let is_intact = || before.iter().all(|set| is_pinned(set, "connect4"));
            (0..100_000)
                .take_while(|_| is_intact() && !process.stderr().contains("ready"))
                .for_each(|_| thread::sleep(Duration::from_millis(1)));
        } else {
            // This sleep waits for no condition: it picks a random moment for the kill.
            thread::sleep(Duration::from_millis(random.u64(0..1000)));
        }
        assert!(process.is_running(), "round {round}");
        Daemon { process }.kill();
        assert!(round > 0 || pinned::program_sets().len() == 2, "the first kill came too late");
        let created = format!("/sandboxes/born-{round}");
        assert_eq!(fixture.cgroup(&created).act("bpf-map"), libc::EPERM);
    }

    let daemon = Daemon::start(&command(&fixture, "paddock"));
    assert_counted(&daemon, workload.stop(), kills as u64 + 1);
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=bpf"), kills as u64);
    assert_eq!((pinned::program_sets().len(), fixture.sandbox().act("file create /outside/f")), (1, EACCES));
}
