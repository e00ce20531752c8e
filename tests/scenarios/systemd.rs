//! Units and slices, and the engines' systemd driver, in a guest whose first process is systemd.

use libc::{EACCES, EPERM};
use paddock_tests::{AGENT, AGENTS, Engine, Fixture, HOST, HowTo, errnos, wait_for};

use crate::podman::Hook;

const FORBIDDEN: &str = "file create /outside/f";
const SLICE: &str =
    "version: 1\nname: agents\nfiles: { write: [/ws, /tmp] }\nmatch: [cgroup: /agents.slice/*]";

fn run_unit(flags: &str, script: &str) -> String {
    HOST.sh(&format!("systemd-run --quiet --pipe --collect --slice agents {flags} sh -c '{script}'"))
}

#[test]
fn a_unit_sets_up_its_mounts_with_no_event_and_its_commands_are_confined() {
    let fixture = Fixture::warm();
    let daemon = fixture.daemon_with(SLICE, "");
    let hardening = "-p PrivateTmp=yes -p PrivateDevices=yes -p PrivateNetwork=yes -p ProtectHome=yes -p ExecStartPre=true";
    assert_eq!(run_unit(hardening, "echo >/tmp/private; ls /tmp"), "private");
    run_unit("-p DynamicUser=yes", "true");
    HOST.sh("test ! -e /tmp/private");
    daemon.events(0);

    let operations = format!("act {FORBIDDEN}; act mount tmpfs /ws; act socket connect /run/systemd/private");
    assert_eq!(errnos(&run_unit("--unit task -p PrivateTmp=yes", &operations)), [EACCES, EPERM, EPERM]);
    assert!(daemon.events(3).iter().all(|event| event["sandbox"]["name"] == "/agents.slice/task.service"));
    assert_eq!(
        errnos(&HOST.sh(&format!("systemd-run --quiet --scope --slice agents act {FORBIDDEN}"))),
        [EACCES]
    );

    daemon.kill();
    assert_eq!(errnos(&run_unit("-p PrivateTmp=yes", &format!("act {FORBIDDEN}"))), [EACCES]);
    assert_eq!(errnos(&run_unit("--slice other -p PrivateTmp=yes", &format!("act {FORBIDDEN}"))), [0]);
}

#[test]
fn a_whole_slice_is_one_sandbox_and_a_unit_that_runs_a_runtime_is_confined() {
    let fixture = Fixture::warm();
    let daemon = fixture.daemon_with(&SLICE.replace("/*", ""), "");
    let unit = "systemd-run --quiet --pipe --collect --slice agents -p PrivateTmp=yes";
    HOST.run(&format!("{unit} /usr/sbin/runc spec --bundle /outside")).expect(1, &["ermission denied"]);
    assert_eq!(daemon.events(1)[0]["sandbox"]["name"], "/agents.slice");
}

#[test]
fn the_how_to_works() {
    let fixture = Fixture::warm();
    fixture.daemon_with(&HowTo::policy(), "").events(HowTo::on("systemd").follow());
}

#[test]
fn the_shipped_unit_enforces_before_an_engine_starts_and_comes_back_after_a_kill() {
    let fixture = Fixture::clean();
    let install = |path: &str, text: &str| std::fs::write(path, text).unwrap();
    HOST.sh("mkdir /etc/paddock/policies");
    install(
        "/etc/paddock/policies/a.yaml",
        &format!("{SLICE}\nnetwork: {{ allow: [{{ host: a.test, methods: [GET] }}] }}"),
    );
    // As the clouds' tools do, this command writes to its home and to a temporary file.
    install(
        "/etc/paddock/policies/b.yaml",
        "{ version: 1, name: b, credentials: [{ host: b.test, command: [sh, -c, 'touch ~/cache && mktemp'] }] }",
    );
    install("/etc/systemd/system/paddock.service", include_str!("../../deploy/paddock.service"));
    // This unit stands in for an engine that starts a sandbox at once.
    install(
        "/etc/systemd/system/crio.service",
        "[Service]\nType=oneshot\nSlice=agents.slice\nExecStart=-touch /outside/early",
    );
    HOST.sh("systemctl daemon-reload; systemctl start --no-block paddock; systemctl start crio || { journalctl -u paddock; false; }");
    HOST.run("ls /outside; paddock events").expect(0, &["denied create /outside/early"]);
    wait_for("the command's secret", || {
        HOST.sh("paddock status --json").contains(r#""available":true"#).then_some(())
    });

    let main_pid = || HOST.sh("systemctl show --value -p MainPID paddock");
    let first = main_pid();
    assert_eq!(HOST.sh(&format!("awk '/^CapEff/ {{ print $2 }}' /proc/{first}/status")), "000000c000283002");
    HOST.sh("systemctl reload paddock; systemd-run --quiet --unit idle --slice agents -p Type=exec -p DynamicUser=yes sleep 600");
    let report = HOST.run("paddock inspect idle.service --json").stdout;
    assert!(report.contains(r#""unchecked":[]"#), "{report}");
    assert_eq!(
        HOST.sh("paddock run --memory 64M -- cat /run/paddock-trust/ca.pem | head -1"),
        "-----BEGIN CERTIFICATE-----"
    );

    HOST.sh(&format!("kill -KILL {first}"));
    wait_for("its return", || {
        (main_pid() != first && HOST.run("paddock status").code == Some(0)).then_some(())
    });
    assert_eq!(errnos(&run_unit("", &format!("act {FORBIDDEN}"))), [EACCES]);
    HOST.sh("systemctl stop paddock");
    assert_eq!(fixture.cgroup("/agents.slice/later").act(FORBIDDEN), EACCES);
    HOST.sh("rmdir /sys/fs/cgroup/agents.slice/later");
}

fn check_driver(engine: &Engine, scope: &str) {
    let policy = AGENTS.replace("match: [", "match: [cgroup: /agents.slice/*, ");
    let daemon = Fixture::warm().daemon_with(&policy, "").wait_for_engine(engine.command);
    let id = engine.start("job", &format!("{AGENT} --network none"));
    assert_eq!(engine.act_each("job", ["file create /ws/f", FORBIDDEN]), [0, EACCES]);
    let flags = format!("--rm --name child {AGENT} --network none --cgroup-parent agents.slice");
    assert_eq!(errnos(&engine.sh(&format!("run {flags} busybox act {FORBIDDEN}"))), [EACCES]);
    assert_eq!(daemon.sandbox("job")["gated"], true);
    engine.sh("stop job");
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);

    let events = daemon.events(2);
    assert_eq!(events[0]["sandbox"]["name"], format!("{scope}-{id}.scope"));
    assert_eq!([0, 1].map(|index| &events[index]["sandbox"]["container"]["name"]), ["job", "child"]);
}

#[test]
fn docker_works_with_the_systemd_driver() {
    check_driver(&Engine::docker(), "/system.slice/docker");
}

#[test]
fn podman_works_with_the_systemd_driver() {
    check_driver(&Engine::podman(), "/machine.slice/libpod");
}

/// Podman 5.4 moves conmon only with the systemd driver, and only if it does not run as a service itself.
#[test]
fn podmans_monitor_in_a_sandbox_runs_the_hook_a_restart_and_the_cleanup() {
    let (fixture, podman, _hook) = (Fixture::warm(), Engine::podman(), Hook::install());
    let daemon = fixture.daemon_with(&SLICE.replace("slice/*", "slice"), "").wait_for_engine("podman");
    // The first run fails. conmon's exit command then starts a second conmon.
    let script = format!("act {FORBIDDEN}; test -e /tmp/ran && exec sleep 600; touch /tmp/ran; exit 1");
    let flags = "--name job --restart on-failure:1 --cgroup-parent agents.slice";
    let id = HOST.sh(&format!("env -u INVOCATION_ID podman run -d {flags} busybox sh -c '{script}'"));
    daemon.wait_for_events(2);
    let monitors = format!("/sys/fs/cgroup/agents.slice/libpod-conmon-{id}.scope");
    assert_ne!(HOST.sh(&format!("cat {monitors}/cgroup.procs")), "");
    let exec = format!("env -u INVOCATION_ID script -qec 'podman exec -it job act {FORBIDDEN}' /dev/null");
    HOST.run(&exec).expect(0, &["13"]);
    assert_eq!(errnos(&podman.sh("logs job")), [EACCES; 2]);
    wait_for("one process", || (daemon.status()["sandboxes"][0]["processes"] == 1).then_some(()));

    HOST.sh("paddock kill agents.slice");
    wait_for("the cleanup", || (!std::path::Path::new(&monitors).exists()).then_some(()));
    assert_eq!(podman.sh("inspect --format '{{.State.Status}} {{.State.ExitCode}}' job"), "exited 137");
    daemon.events(3);
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);
}
