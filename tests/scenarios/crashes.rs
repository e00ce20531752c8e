//! Whatever happens to the daemon or its files, a sandbox that never rests gets no forbidden act through, and every allowed one.

use std::{io::Write, net::TcpStream, thread, time::Duration};

use libc::EACCES;
use paddock_tests::{BASE, Daemon, HOST, Looper, Scene, is_soak, pinned, wait_for};
use rustix::process::Signal;
use serde_json::Value;

const WRITES: &str = Looper::WRITES;

#[test]
fn twenty_kills_during_start_up_and_reload_let_nothing_through_and_lose_no_count() {
    let scene = Scene::warm();
    let first = scene.daemon(WRITES);
    let lost_earlier = first.metrics().sum("paddock_events_lost_total");
    let looper = Looper::start(&scene);
    let mut outputs = vec![first.kill()];

    let (mut random, kills) = (fastrand::Rng::with_seed(6), if is_soak() { 200 } else { 20 });
    for round in 0..kills {
        let policy = |turn| format!("{BASE}files: {{ write: [/ws, /unused/{round}/{turn}] }}");
        let mut daemon =
            HOST.spawn(&format!("exec paddock daemon --policy {}", scene.write_policy(&policy(0))));
        if round % 2 == 1 {
            daemon.wait_for("ready: every control is proven");
            scene.write_policy(&policy(1));
            daemon.signal(Signal::HUP);
        }
        // This waits for nothing: it picks the moment.
        thread::sleep(Duration::from_millis(random.u64(0..if round % 2 == 1 { 200 } else { 1500 })));
        assert!(daemon.is_running(), "round {round}");
        outputs.push(Daemon { process: daemon }.kill());
        let born = format!("/sandboxes/born-{round}");
        assert_eq!(
            ["/outside/f", "/ws/f"]
                .map(|file| scene.cgroup(&born).act(&format!("file create {file}-{round}"))),
            [EACCES, 0]
        );
    }

    let daemon = scene.daemon(WRITES);
    let attempts = looper.stop() * Looper::WRITES_PER_ROUND + kills;
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), attempts);
    assert_eq!((pinned::sets().len(), pinned::entries("POLICIES")), (1, 1));

    let count = |event: &Value| event["count"].as_u64().unwrap();
    let told = wait_for("each event, or its number", || {
        let lost = daemon.metrics().sum("paddock_events_lost_total") - lost_earlier;
        Some(lost + outputs.iter().flatten().chain(&daemon.printed()).map(count).sum::<u64>())
            .filter(|&told| told >= attempts)
    });
    // Each kill may come between an event's printing and the note of that, which makes it count as lost too.
    let in_doubt: u64 = outputs.iter().filter_map(|printed| printed.last()).map(count).sum();
    println!("measured: {told} told of {attempts}, with {in_doubt} in doubt");
    assert!(told <= attempts + in_doubt, "{told} of {attempts}");
}

#[test]
fn a_flood_stalls_nothing_though_nobody_reads_the_output_and_clients_hang() {
    let scene = Scene::warm();
    HOST.sh("rm -f /run/unread; mkfifo /run/unread");
    let policy = scene.write_policy(&format!("{BASE}{WRITES}"));
    let daemon = Daemon::start(&format!("exec paddock daemon --policy {policy} 1<>/run/unread"));
    let _hanging =
        ["GET /metrics HTTP/1.1\r\nHo", "GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"].map(|request| {
            let mut client = TcpStream::connect("127.0.0.1:9744").unwrap();
            client
                .write_all(request.repeat(if request.ends_with('\n') { 200 } else { 1 }).as_bytes())
                .unwrap();
            client
        });
    let looper = Looper::start(&scene);

    // No two names are alike, so nothing folds, and the pipe fills.
    let flooder = scene.cgroup("/sandboxes/flood");
    flooder.sh("cd /outside; seq 1000 | xargs mkdir 2>/dev/null || true");
    assert_eq!(flooder.act("repeat 99000 file create /outside/f"), EACCES);
    assert_eq!(scene.cgroup("/sandboxes/quiet").act("file create /outside/quiet"), EACCES);
    wait_for("the neighbour's event", || {
        HOST.sh("paddock events --sandbox quiet").contains("/outside/quiet").then_some(())
    });
    HOST.sh("paddock reload");

    let (attempts, metrics) = (looper.stop() * Looper::WRITES_PER_ROUND, daemon.metrics());
    assert_eq!(metrics.sum("paddock_sandbox_violations_total name=flood"), 100_000);
    assert_eq!(metrics.sum("paddock_violations_total"), 100_001 + attempts);
    let is_blocked = format!("grep -q pipe_write /proc/{}/task/*/wchan", daemon.process.pid());
    assert_eq!((HOST.run(&is_blocked).code, daemon.get("/readyz").0), (Some(0), 200));
    daemon.kill();
}
