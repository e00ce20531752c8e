//! Docker and Podman as the package sets them up: a label is enough for a confined start, and for the injection.

use libc::EACCES;
use paddock_tests::{AGENT, AGENTS, Background, DefaultSetup, Engine, Fixture, HOST, errnos, wait_for};
use rustix::process::Signal;

const FORBIDDEN: &str = "file create /outside/f";
const CREDENTIAL: &str = "\ncredentials: [{ host: api.test, file: /srv/key, env: API_KEY }]";
/// Prints the placeholder and the first line of the CA's certificate.
const SHOW: &str = "echo key $API_KEY; read line <${NODE_EXTRA_CA_CERTS:-/dev/null} && echo $line; true";
const INJECTED: &str = "key paddock-placeholder\n-----BEGIN CERTIFICATE-----";

fn policy() -> String {
    HOST.sh("echo sk-0123456789 >/srv/key; chmod 600 /srv/key");
    AGENTS.replace("default: public", "allow: [{ host: api.test }]") + CREDENTIAL
}

/// A container whose first act would create a file on the host.
fn first_act(engine: &Engine, flags: &str) -> String {
    format!("{} run --rm --network none -v /outside:/outside {flags} busybox act {FORBIDDEN}", engine.command)
}

fn assert_an_unmatched_container_starts(engine: &Engine) {
    assert_eq!(engine.sh(&format!("run --rm --network none busybox sh -c '{SHOW}'")), "key");
}

/// Returns how many of the containers started. The others must have been refused.
fn count_confined(containers: &mut [Background]) -> usize {
    let runs = Vec::from_iter(containers.iter_mut().map(Background::wait));
    assert_eq!(HOST.sh("ls /outside"), "", "{runs:#?}");
    let (started, refused): (Vec<_>, Vec<_>) = runs.iter().partition(|run| !run.stdout.is_empty());
    assert!(started.iter().all(|run| errnos(&run.stdout) == [EACCES]), "{runs:#?}");
    assert!(refused.iter().all(|run| run.code != Some(0) && run.stderr.contains("paddock")), "{runs:#?}");
    started.len()
}

fn check_default_setup(engine: &Engine) {
    let (fixture, setup, policy) = (Fixture::warm(), DefaultSetup::install(), policy());
    // The wrapper and the hook need no engine's socket.
    let start_daemon = || fixture.daemon_with(&policy, "--engine-socket /none");
    let daemon = start_daemon();
    let flags = format!("--name job {AGENT} --network none --read-only --user 1000 -e API_KEY=own");
    engine.sh(&format!("run -d --stop-timeout 0 {flags} busybox sh -c '{SHOW}; exec sleep 600'"));
    assert_eq!(daemon.sandbox("job")["gated"], true);
    daemon.kill();

    setup.set_wait("0s");
    let refused = HOST.run(&first_act(engine, AGENT));
    let cause = "policy agents matches it, and the daemon is not running";
    assert!(refused.stdout.is_empty() && refused.stderr.contains(cause), "{refused:?}");

    setup.set_wait("5m");
    let mut waiting = HOST.spawn(&first_act(engine, AGENT));
    assert_an_unmatched_container_starts(engine);
    assert_eq!(engine.sh(&format!("exec job sh -c '{SHOW}'")), INJECTED);
    assert_eq!(engine.sh("logs job"), INJECTED);
    assert!(waiting.is_running());
    let daemon = start_daemon();
    assert_eq!(count_confined(&mut [waiting]), 1);
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);
}

#[test]
fn docker_needs_only_a_label() {
    check_default_setup(&Engine::docker());
}

#[test]
fn podman_needs_only_a_label() {
    check_default_setup(&Engine::podman());
}

#[test]
fn podmans_hook_ignores_annotations_and_holds_no_build_or_unmatched_container() {
    let (fixture, podman, setup) = (Fixture::warm(), Engine::podman(), DefaultSetup::install());
    let daemon = fixture.daemon_with(AGENTS, "--engine-socket /none");
    assert!(!daemon.status()["start_warnings"].to_string().contains("Podman"));
    daemon.kill();
    setup.set_wait("0s");
    // A runtime's full path bypasses the wrapper, which leaves only the hook.
    let flags = format!("{AGENT} --runtime /usr/bin/crun --annotation io.container.manager=cri-o");
    let refused = HOST.run(&first_act(&podman, &flags));
    assert!(refused.stdout.is_empty() && refused.stderr.contains("hook"), "{refused:?}");

    HOST.sh("mkdir -p /srv/build; printf 'FROM busybox\\nRUN echo built-$((1+1))' >/srv/build/Dockerfile");
    let hooks = "--hooks-dir /usr/share/containers/oci/hooks.d";
    assert!(podman.sh(&format!("{hooks} build --network none /srv/build")).contains("built-2"));
}

#[test]
fn podmans_database_is_found_in_a_configured_directory() {
    let (fixture, podman, setup) = (Fixture::warm(), Engine::podman(), DefaultSetup::install());
    fixture.daemon_with(AGENTS, "--engine-socket /none").kill();
    setup.set_wait("0s");
    let (id, file) =
        (podman.sh("create --network none busybox true"), "/etc/containers/containers.conf.d/moved.conf");
    // The wrapper gets a bundle whose storage has the list of containers, but no database.
    let bundle = format!("/srv/moved/overlay-containers/{id}/userdata");
    HOST.sh(&format!("mkdir -p {bundle}; touch {bundle}/../../containers.json"));
    let create = format!("paddock wrap --only-engines --wait 0s /bin/true create --bundle {bundle} {id}");
    assert!(HOST.run(&create).stderr.contains("record of it cannot be read"));
    let directory = "$(dirname $(find /var/lib/containers -maxdepth 3 -name db.sql))";
    HOST.sh(&format!("printf '[engine]\\nstatic_dir = \"%s\"' {directory} >{file}"));
    let moved = HOST.run(&create);
    HOST.sh(&format!("rm {file}"));
    moved.expect(0, &[]);
}

#[test]
fn dockers_gvisor_behind_the_wrapper_gets_the_injection() {
    let (fixture, docker, _setup) = (Fixture::warm(), Engine::docker(), DefaultSetup::install());
    let _daemon = fixture.daemon_with(&policy(), "");
    docker.start("job", &format!("{AGENT} --runtime runsc --network none"));
    assert_eq!(docker.sh(&format!("exec job sh -c '{SHOW}'")), INJECTED);
}

#[test]
fn soak_a_hung_daemon_holds_only_matched_containers_and_a_cgroup_match_gets_the_injection() {
    let (fixture, docker, _setup) = (Fixture::warm(), Engine::docker(), DefaultSetup::install());
    let policy = policy().replace("match: [", "match: [cgroup: /sandboxes/*, ");
    let daemon = fixture.daemon_with(&policy, "").wait_for_engine("docker");
    let by_cgroup = format!("run --rm --network none --cgroup-parent /sandboxes busybox sh -c '{SHOW}'");
    assert_eq!(docker.sh(&by_cgroup), INJECTED);

    daemon.process.signal(Signal::STOP);
    let mut waiting = HOST.spawn(&first_act(&docker, AGENT));
    assert_an_unmatched_container_starts(&docker);
    assert!(waiting.is_running());
    daemon.process.signal(Signal::CONT);
    assert_eq!(count_confined(&mut [waiting]), 1);

    let warnings = || daemon.status()["start_warnings"].to_string();
    assert!(
        warnings().contains("--runtime runsc-gofer` does not wait")
            && !warnings().contains("started without")
    );
    docker.start("bypass", &format!("{AGENT} --network none --runtime kata"));
    wait_for("the warning", || warnings().contains("container bypass started without").then_some(()));
    HOST.run("paddock link-engines --remove; paddock status")
        .expect(0, &["CAN START UNCONFINED", "opt/bin/runc is not its wrapper", "Podman finds no hook"]);
}

#[test]
fn soak_a_restart_waits_too_and_a_running_podman_service_outlasts_the_removal() {
    let (fixture, docker, setup) = (Fixture::warm(), Engine::docker(), DefaultSetup::install());
    let daemon = fixture.daemon_with(AGENTS, "");
    let script = format!("act {FORBIDDEN}; until test -e /ws/stop; do sleep 1; done; exit 1");
    let flags = format!("--name job {AGENT} --restart on-failure:1 --network none -v /ws:/ws");
    docker.sh(&format!("run -d {flags} busybox sh -c '{script}'"));
    daemon.kill();
    HOST.sh("touch /ws/stop");
    wait_for("the wrapper", || {
        (HOST.run("pgrep -f 'paddock wra[p].* create '").code == Some(0)).then_some(())
    });
    let _daemon = fixture.daemon_with(AGENTS, "");
    let output = wait_for("the restart", || Some(docker.sh("logs job")).filter(|it| it.lines().count() == 2));
    assert_eq!(errnos(&output), [EACCES; 2]);

    let (podman, socket) = (Engine::podman(), "unix:///run/second.sock");
    let _service = HOST.spawn(&format!("exec podman system service --time 0 {socket}"));
    let runtime = format!("podman --url {socket} info -f '{{{{.Host.OCIRuntime.Path}}}}'");
    wait_for("the service", || (HOST.run(&runtime).stdout == "/run/paddock-podman/crun").then_some(()));
    drop(setup);
    podman.sh(&format!("--url {socket} run --rm --network none busybox true"));
}

fn install_package() {
    // On a busy host, an emulated guest needs more than systemd's 90 seconds to load the programs.
    HOST.sh("printf '[Service]\\nTimeoutStartSec=600' | install -D /dev/stdin /run/systemd/system/paddock.service.d/slow.conf");
    HOST.sh("mkdir -p /outside; dpkg -i /usr/local/bin/paddock.deb");
    std::fs::write("/etc/paddock/policies/agents.yaml", policy()).expect("a file");
    HOST.sh("paddock reload");
}

/// In each round, the daemon is killed while six containers start, and four more are started while it is away.
fn start_fifty_between_kills(engine: &Engine) {
    engine.import();
    install_package();
    let mut started = 0;
    for round in 0..5 {
        let spawn = |count| Vec::from_iter((0..count).map(|_| HOST.spawn(&first_act(engine, AGENT))));
        let mut containers = spawn(6);
        // The kill comes before they are created, during an admission, or as the first one acts.
        wait_for("the moment", || {
            let is_admitting = || HOST.run("pgrep -f 'paddock (wrap|hoo[k])'").code == Some(0);
            let has_acted = containers.iter().any(|container| !container.stdout().is_empty());
            (round == 0 || has_acted || (round % 2 == 1 && is_admitting())).then_some(())
        });
        HOST.sh("systemctl kill --signal KILL paddock; systemctl stop paddock");
        containers.extend(spawn(4));
        if round == 4 {
            assert_an_unmatched_container_starts(engine);
        }
        HOST.sh("systemctl start paddock");
        started += count_confined(&mut containers);
    }
    println!("measured: {started} of 50 containers of {} started, and the rest were refused", engine.command);
    assert!(started >= 25);
    let status = HOST.sh("paddock status");
    assert!(!status.contains("UNCONFINED") && !status.contains("Ran unconfined"), "{status}");
}

#[test]
fn the_package_confines_fifty_of_dockers() {
    HOST.sh("systemctl start docker");
    start_fifty_between_kills(&Engine::docker());
}

#[test]
fn the_package_confines_fifty_of_podmans() {
    HOST.sh("systemctl start podman.socket");
    start_fifty_between_kills(&Engine::podman());
}

#[test]
fn the_package_comes_and_goes_while_the_engines_keep_working() {
    HOST.sh("systemctl start docker podman.socket");
    let engines = [Engine::docker(), Engine::podman()];
    let started_at =
        |engine: &Engine| engine.sh("inspect -f '{{.State.StartedAt}} {{.State.Status}}' earlier");
    let before = engines.each_ref().map(|engine| {
        engine.import();
        engine.start("earlier", "--network none");
        started_at(engine)
    });
    install_package();
    assert_eq!(engines.each_ref().map(started_at), before);

    engines.iter().for_each(|engine| _ = engine.start("meanwhile", &format!("{AGENT} --network none")));

    HOST.sh("systemctl disable --now paddock");
    for engine in &engines {
        assert_eq!(HOST.sh(&format!("{}; rm /outside/f", first_act(engine, AGENT))), "0");
    }
    HOST.sh("systemctl enable paddock");

    // A reboot removes the programs and /run, and here the daemon does not come back.
    HOST.sh("systemctl stop paddock; rm -r /sys/fs/bpf/paddock /run/paddock");
    let mut refused = engines.each_ref().map(|engine| HOST.spawn(&first_act(engine, AGENT)));
    HOST.sh("mkdir /srv/build; printf 'FROM busybox\\nRUN true' >/srv/build/Dockerfile");
    for engine in &engines {
        engine.sh("build --network none /srv/build");
        assert_eq!(engine.sh(&format!("exec meanwhile sh -c '{SHOW}'")), INJECTED);
    }
    assert_eq!(count_confined(&mut refused), 0);
    assert!(refused.iter().all(|it| it.stderr().contains("the daemon is not running after 30s")));

    for turn_off in
        ["systemctl disable paddock", "systemctl enable paddock; paddock unload", "dpkg -P paddock"]
    {
        HOST.sh(turn_off);
        for engine in &engines {
            assert_eq!(HOST.sh(&format!("{}; rm /outside/f", first_act(engine, AGENT))), "0", "{turn_off}");
        }
    }
    engines.iter().for_each(|engine| _ = engine.sh("restart meanwhile"));
    HOST.sh("rm -r /etc/paddock /var/lib/paddock");
}
