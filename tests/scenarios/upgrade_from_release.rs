//! A live upgrade from the last release's own build, which `cargo xtask soak` provides as `paddock-release`.

use libc::{EACCES, EPERM};
use paddock_tests::{Daemon, HOST, Internet, Looper, Scene, Talk, pinned, site, stored};
use rustix::process::Signal;

use crate::upgrades::{assert_counted, command_with};

const TALKER: &str = "---\n{ version: 1, name: talker, match: [cgroup: /talker],
    network: { allow: [{ host: pkg.test, ports: [7000] }] } }";

#[test]
fn this_build_takes_over_sandboxes_counters_and_the_journal() {
    let (scene, _internet) = (Scene::clean(), Internet::start());
    let mut old = Daemon::start(&command_with(&scene, "paddock-release", TALKER));
    let (looper, old_sets) = (Looper::with_network(&scene), pinned::sets());

    let mut echo = HOST.spawn(&format!("exec ip netns exec peer act serve 7000 {}", site(1)));
    echo.wait_for("serving");
    let talker = scene.cgroup("/talker");
    talker.sh(&format!("exec dns udp {}:53 pkg.test", paddock_tests::RESOLVER));
    let mut connection = Talk::open(talker, &format!("tcp {}:7000", site(1)));
    let (isolated, frozen) = (scene.cgroup("/sandboxes/isolated"), scene.cgroup("/sandboxes/frozen"));
    let _residents = [isolated, frozen].map(|sandbox| {
        let mut resident = sandbox.spawn("echo running; read line");
        resident.wait_for("running");
        resident
    });
    HOST.sh("paddock-release isolate isolated; paddock-release freeze frozen; chmod 777 /outside");
    let script = "echo started; read _; echo $(act file create /outside/r) $(act file create /ws/r)";
    let mut run = HOST.spawn(&format!("cd /ws; exec paddock-release run -- sh -c '{script}'"));
    run.wait_for("started");
    let head = HOST.sh("paddock-release verify | sed -n 's/^head: //p'");

    old.process.signal(Signal::TERM);
    old.process.wait().expect(0, &["enforcement stays on"]);
    let old_events = HOST.sh("paddock-release events --all --json");
    assert_eq!(scene.cgroup("/sandboxes/born-meanwhile").act("bpf-map"), EPERM);

    let mut new = Daemon::start(&command_with(&scene, "paddock", TALKER));
    let new_sets = pinned::sets();
    new.process.wait_for(r#""control":"bpf""#);
    assert_eq!(Talk::turn([&mut connection]), [0]);
    assert_counted(&new, looper.stop(), 1);
    assert_eq!(isolated.act("net open 127.0.0.1:1"), EPERM);
    HOST.run("paddock status").expect(0, &["FROZEN", "ISOLATED"]);
    HOST.sh("paddock release frozen");
    run.finish().expect(0, &[&format!("{EACCES} 0")]);

    let old_events = Vec::from_iter(old_events.lines().map(|line| serde_json::from_str(line).unwrap()));
    assert!(!old_events.is_empty() && stored("").starts_with(&old_events));
    HOST.run(&format!("paddock verify --head {head}")).expect(0, &["continues the given head"]);
    assert!(new_sets.len() == 1 && new_sets != old_sets, "{old_sets:?} {new_sets:?}");
}
