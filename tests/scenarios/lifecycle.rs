//! Enforcement outlasts the daemon, and is never reported unless it is proven.

use libc::EACCES;
use paddock_tests::{BASE, HOST, Internet, PRIVATE, Peer, RESOLVER, Scene, wait_for};
use rustix::process::Signal;

const FORBIDDEN: &str = "file create /outside/f";
const WRONG_POLICY: &str = "version: 1\nname: base\nfiles:\n  write: [/outside, relative]\n";

#[test]
fn a_ready_daemon_is_healthy_and_has_every_control_up() {
    let daemon = Scene::clean().daemon("");
    assert_eq!(
        (daemon.get("/healthz").0, daemon.get("/readyz").0, daemon.get("/nothing").0),
        (200, 200, 404)
    );
    let metrics = daemon.metrics();
    for control in ["network", "file", "ptrace", "bpf", "mount", "fork", "socket", "escape"] {
        assert_eq!(metrics.sum(&format!("paddock_control_up control={control}")), 1);
        assert_eq!(metrics.sum(&format!("paddock_violations_total policy=base control={control}")), 0);
    }
    assert_eq!(metrics.sum("paddock_forks_total") + metrics.sum("paddock_events_lost_total"), 0);
    assert_eq!(daemon.process.stdout(), "");

    let sets = format!(
        "cat /proc/{}/task/*/status | awk '/^Cap(Prm|Bnd)/ {{ print $2 }}' | sort -u",
        daemon.process.pid()
    );
    let (dac_override, net_admin, net_raw, sys_ptrace, sys_admin, perfmon, bpf) = (1, 12, 13, 19, 21, 38, 39);
    let kept: u64 = [dac_override, net_admin, net_raw, sys_ptrace, sys_admin, perfmon, bpf]
        .map(|bit| 1 << bit)
        .iter()
        .sum();
    assert_eq!(HOST.sh(&sets), format!("{kept:016x}"));
}

#[test]
fn stopping_leaves_enforcement_on_and_a_restart_keeps_the_counts() {
    let scene = Scene::warm();
    let mut first = scene.daemon("");
    assert_eq!(scene.sandbox().act(FORBIDDEN), EACCES);
    first.events(1);
    HOST.run("paddock daemon --policy /etc/paddock --listen 127.0.0.1:0")
        .expect(1, &["another daemon is running"]);
    first.process.signal(Signal::TERM);
    first.process.wait().expect(0, &["enforcement stays on"]);

    assert_eq!(scene.sandbox().act("file create /outside/meanwhile"), EACCES);
    HOST.run("paddock status").expect(1, &["not running", "still pinned"]);
    let mut second = scene.daemon("files: { write: [/outside] }\n");
    second.process.wait_for("/outside/meanwhile");
    assert_eq!(second.metrics().sum("paddock_violations_total"), 2);
    assert_eq!(scene.sandbox().act(FORBIDDEN), 0);
}

#[test]
fn a_wrong_policy_applies_nothing() {
    let scene = Scene::clean();
    scene.write_policy(BASE);
    std::fs::write("/etc/paddock/wrong.yaml", WRONG_POLICY).unwrap();
    HOST.run("paddock daemon --policy /etc/paddock")
        .expect(2, &["/etc/paddock/wrong.yaml:4:21: `relative`: a path starts"]);
    assert_eq!(HOST.sh("bpftool prog show"), "");
    assert_eq!(scene.sandbox().act(FORBIDDEN), 0);
}

#[test]
fn a_reload_applies_a_good_policy_and_keeps_it_over_a_wrong_one() {
    let scene = Scene::warm();
    let (daemon, sandbox) = (scene.daemon(""), scene.sandbox());
    scene.write_policy(WRONG_POLICY);
    HOST.run("paddock reload").expect(1, &["policy.yaml:4:21"]);
    assert_eq!(sandbox.act(FORBIDDEN), EACCES);

    scene.write_policy(&format!("{BASE}files: {{ write: [/outside] }}"));
    HOST.sh("paddock reload");
    assert_eq!((sandbox.act(FORBIDDEN), sandbox.act("file create /ws/f")), (0, EACCES));

    scene.write_policy("{ version: 1, name: elsewhere, match: [{ cgroup: /other }] }");
    daemon.process.signal(Signal::HUP);
    wait_for("the sandbox to be let go", || (sandbox.act("file create /ws/f") == 0).then_some(()));
}

#[test]
fn a_lost_hook_is_put_back_with_its_counts_and_with_the_sandboxes_born_meanwhile() {
    let scene = Scene::warm();
    let daemon = scene.daemon("");
    assert_eq!(scene.sandbox().act("file mkdir /outside/d"), EACCES);
    scene.write_policy(&BASE.replace("/sandboxes/*", "/sandboxes/* }, { cgroup: /later"));
    HOST.sh("paddock reload");

    daemon.process.signal(Signal::STOP);
    HOST.sh("cd /sys/fs/bpf/paddock/*; rm path_mkdir cgroup_made census");
    wait_for("the kernel to let go", || {
        HOST.sh("bpftool prog | grep -E 'name (path_mkdir|cgroup_made)' || true").is_empty().then_some(())
    });
    let later = scene.cgroup("/later");
    assert_eq!([scene.sandbox().act("file mkdir /outside/open"), later.act(FORBIDDEN)], [0, 0]);
    daemon.process.signal(Signal::CONT);

    wait_for("the repair", || {
        daemon.metrics().0.contains("\npaddock_hooks_repaired_total 2\n").then_some(())
    });
    assert_eq!(
        [scene.sandbox().act("file mkdir /outside/d"), later.act("file create /outside/g")],
        [EACCES; 2]
    );
    HOST.run("paddock status").expect(0, &["is ready", "2 hooks were removed or fell silent"]);
    daemon.events(3);
}

#[test]
fn a_hook_that_falls_silent_fails_its_proof_and_is_attached_anew() {
    let (scene, _peer) = (Scene::warm(), Peer::start());
    let mut daemon = scene.daemon_with(BASE, "--prove-every 1");
    daemon.process.signal(Signal::STOP);
    HOST.sh("bpftool link detach pinned /sys/fs/bpf/paddock/*/egress");
    let ping = || scene.sandbox().act(&format!("net send-connected {PRIVATE}:80"));
    assert_eq!(ping(), 0);
    daemon.process.signal(Signal::CONT);

    daemon.process.wait_for("every control is proven again");
    let log = daemon.process.stderr();
    assert!(log.contains("NOT enforcing") && log.contains("the hook egress has fallen silent"), "{log}");
    assert_eq!((ping(), daemon.get("/readyz").0), (libc::EPERM, 200));
    daemon.events(1);
}

#[test]
fn a_root_that_is_absent_and_a_name_that_does_not_exist_cost_no_other_rule() {
    let (scene, _internet) = (Scene::warm(), Internet::start());
    let policy = "files: { write: [/ws/later] }\nnetwork: { allow: [{ host: gone.example.org }] }";
    let (daemon, sandbox) = (scene.daemon(policy), scene.sandbox());
    assert!(daemon.process.stderr().contains(r#""/ws/later" does not exist"#));
    assert_eq!(sandbox.sh(&format!("dns udp {RESOLVER}:53 gone.example.org")), "");
    assert_eq!(
        [FORBIDDEN, &format!("net open {PRIVATE}:80")].map(|act| sandbox.act(act)),
        [EACCES, libc::EPERM]
    );
    for _ in 0..2 {
        HOST.sh("rm -rf /ws/later; mkdir /ws/later");
        assert_eq!(sandbox.act("file create /ws/later/f"), 0);
    }
}

#[test]
fn a_hook_that_cannot_be_put_back_turns_its_control_down_until_a_restart() {
    let scene = Scene::warm();
    let daemon = scene.daemon("");
    let sandbox = scene.sandbox();
    HOST.sh("cd /sys/fs/bpf/paddock/*; rm FLOWS path_mkdir");

    let complaint =
        wait_for("the next proof", || Some(daemon.get("/readyz")).filter(|(code, _)| *code == 503)).1;
    assert!(complaint.contains("path_mkdir"), "{complaint}");
    let metrics = daemon.metrics();
    assert_eq!(
        ["file", "network"].map(|control| metrics.sum(&format!("paddock_control_up control={control}"))),
        [0, 1]
    );
    assert_eq!(metrics.sum("paddock_violations_total"), 0);
    HOST.run("paddock status")
        .expect(1, &["NOT READY", "NOT ENFORCED: no proof of path_mkdir", "unproven: file"]);
    HOST.run("paddock run -- true").expect(125, &["not enforcing"]);

    assert!(daemon.process.stderr().contains("cannot use the map FLOWS: its pin is gone"));

    daemon.kill();
    let _repaired = scene.daemon("");
    assert_eq!(sandbox.act("file mkdir /outside/d"), EACCES);
    assert_eq!(HOST.sh("ls /sys/fs/bpf/paddock | wc -l"), "1");
}

#[test]
fn a_sandbox_cannot_command_the_daemon() {
    let scene = Scene::warm();
    let daemon = scene.daemon("files: { write: [/] }\n");
    scene.sandbox().run("paddock status").expect(1, &["Operation not permitted"]);

    scene.write_policy(&format!("{BASE}files: {{ write: [/] }}\nnetwork: {{ unixSockets: [/run] }}"));
    HOST.sh("paddock reload");
    for (command, code) in
        [("unload", 1), ("reload", 1), ("status", 1), ("run --write /outside -- true", 125)]
    {
        scene
            .sandbox()
            .run(&format!("paddock {command}"))
            .expect(code, &["only from root outside every sandbox"]);
    }
    assert_eq!(daemon.get("/readyz").0, 200);
    assert_eq!(scene.sandbox().act("bpf-map"), libc::EPERM);
}
