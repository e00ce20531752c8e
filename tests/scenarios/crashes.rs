//! Whatever happens to the daemon or its files, a busy sandbox has every forbidden operation refused and every other
//! one allowed.

use std::{io::Write, net::TcpStream, thread, time::Duration};

use libc::EACCES;
use paddock_tests::{BASE, Daemon, Fixture, HOST, Workload, is_soak, pinned, wait_for};
use rustix::process::Signal;
use serde_json::Value;

const WRITES: &str = Workload::WRITES;

#[test]
fn twenty_kills_during_start_up_and_reload_let_nothing_through_and_lose_no_count() {
    let fixture = Fixture::warm();
    let first = fixture.daemon(WRITES);
    let lost_earlier = first.metrics().sum("paddock_events_lost_total");
    let workload = Workload::start(&fixture);
    let mut outputs = vec![first.kill()];

    let (mut random, kills) = (fastrand::Rng::with_seed(6), if is_soak() { 200 } else { 20 });
    for round in 0..kills {
        let policy = |turn| format!("{BASE}files: {{ write: [/ws, /unused/{round}/{turn}] }}");
        let mut daemon =
            HOST.spawn(&format!("exec paddock daemon --policy {}", fixture.write_policy(&policy(0))));
        if round % 2 == 1 {
            daemon.wait_for("ready: every control");
            fixture.write_policy(&policy(1));
            daemon.signal(Signal::HUP);
        }
        // This sleep waits for no condition: it picks a random moment for the kill.
        thread::sleep(Duration::from_millis(random.u64(0..if round % 2 == 1 { 200 } else { 1500 })));
        assert!(daemon.is_running(), "round {round}");
        outputs.push(Daemon { process: daemon }.kill());
        let created = format!("/sandboxes/born-{round}");
        assert_eq!(
            ["/outside/f", "/ws/f"]
                .map(|file| fixture.cgroup(&created).act(&format!("file create {file}-{round}"))),
            [EACCES, 0]
        );
    }

    let daemon = fixture.daemon(WRITES);
    let attempts = workload.stop() * Workload::WRITES_PER_ROUND + kills;
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), attempts);
    assert_eq!((pinned::program_sets().len(), pinned::entries("POLICIES")), (1, 1));

    let count = |event: &Value| event["count"].as_u64().unwrap();
    let reported = wait_for("each event, or its number", || {
        let lost = daemon.metrics().sum("paddock_events_lost_total") - lost_earlier;
        Some(lost + outputs.iter().flatten().chain(&daemon.printed()).map(count).sum::<u64>())
            .filter(|&reported| reported >= attempts)
    });
    // A kill may come after an event is printed but before that is recorded, so the event also counts as lost.
    // So does a record that is marked as in flight just before it leaves the ring buffer.
    let in_doubt: u64 = outputs.iter().map(|printed| printed.last().map_or(1, count)).sum();
    println!("measured: {reported} reported of {attempts}, with {in_doubt} in doubt");
    assert!(reported <= attempts + in_doubt, "{reported} of {attempts}");
}

#[test]
fn a_flood_stalls_nothing_though_nobody_reads_the_output_and_clients_hang() {
    let fixture = Fixture::warm();
    HOST.sh("rm -f /run/unread; mkfifo /run/unread");
    let policy = fixture.write_policy(&format!("{BASE}{WRITES}"));
    let daemon = Daemon::start(&format!("exec paddock daemon --policy {policy} 1<>/run/unread"));
    let _hanging =
        ["GET /metrics HTTP/1.1\r\nHo", "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"].map(|request| {
            let mut client = TcpStream::connect("127.0.0.1:9744").unwrap();
            client
                .write_all(request.repeat(if request.ends_with('\n') { 200 } else { 1 }).as_bytes())
                .unwrap();
            client
        });
    let workload = Workload::start(&fixture);

    // Every path differs, so no event is deduplicated, and the pipe fills.
    let flooder = fixture.cgroup("/sandboxes/flood");
    flooder.sh("cd /outside; seq 1000 | xargs mkdir 2>/dev/null || true");
    assert_eq!(flooder.act("repeat 99000 file create /outside/f"), EACCES);
    assert_eq!(fixture.cgroup("/sandboxes/quiet").act("file create /outside/quiet"), EACCES);
    wait_for("the neighbour's event", || {
        HOST.sh("paddock events --sandbox quiet").contains("/outside/quiet").then_some(())
    });
    HOST.sh("paddock reload");

    let (attempts, metrics) = (workload.stop() * Workload::WRITES_PER_ROUND, daemon.metrics());
    assert_eq!(metrics.sum("paddock_sandbox_violations_total name=flood"), 100_000);
    assert_eq!(metrics.sum("paddock_violations_total"), 100_001 + attempts);
    let is_blocked = format!("grep -q pipe_write /proc/{}/task/*/wchan", daemon.process.pid());
    assert_eq!((HOST.run(&is_blocked).code, daemon.get("/readyz").0), (Some(0), 200));
    daemon.kill();
}
