//! Docker and Podman under their own systemd units, which listen on their sockets while they are stopped.

use std::os::{
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixListener},
};

use libc::EACCES;
use paddock_tests::{AGENT, AGENTS, Daemon, DefaultSetup, Engine, Fixture, HOST, errnos, wait_for};

const RUN: &str = "--rm --network none busybox act file create /outside/f";

fn wait_for_state(daemon: &Daemon, state: &str) {
    wait_for(state, || (daemon.status()["engines"][0]["state"] == state).then_some(()));
}

/// A connection in the socket's queue would have given the service a start job at once.
fn assert_docker_is_stopped() {
    assert_eq!(HOST.sh("systemctl show --value -p ActiveState -p Job docker | xargs"), "inactive");
    assert_eq!(HOST.sh("ss -Hxl src /run/docker.sock | awk '{ print $3 }'"), "0");
}

#[test]
fn a_stopped_docker_stays_stopped_and_the_container_that_wakes_it_is_confined() {
    let (fixture, _setup) = (Fixture::warm(), DefaultSetup::install());
    HOST.sh("systemctl start docker.socket");
    // Any user can choose this name, which must not be taken for a second listener on Docker's socket.
    let name = SocketAddr::from_abstract_name("x /run/docker.sock").expect("a name");
    let _namesake = UnixListener::bind_addr(&name).expect("a socket");
    let daemon = fixture.daemon_with(AGENTS, "");
    wait_for_state(&daemon, "stopped");
    assert_docker_is_stopped();

    // Its first request starts Docker.
    let docker = Engine::docker();
    docker.import();
    wait_for_state(&daemon, "connected");
    HOST.sh("systemctl stop docker");
    wait_for_state(&daemon, "stopped");
    assert_docker_is_stopped();

    assert_eq!(errnos(&docker.sh(&format!("run {AGENT} {RUN}"))), [EACCES]);
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);
}

#[test]
fn a_failing_docker_is_not_started_again_and_one_that_is_started_by_hand_is_followed() {
    let fixture = Fixture::warm();
    HOST.sh("systemctl start containerd; mkdir -p /run/systemd/system/docker.service.d
        printf '[Service]\\nRestart=no\\nExecStart=\\nExecStart=sh -c \"echo >>/ws/starts; sleep 3; false\"' >/run/systemd/system/docker.service.d/a.conf
        systemctl daemon-reload; systemctl start docker.socket");
    let daemon = fixture.daemon_with(AGENTS, "");
    HOST.run("systemctl start docker").expect(1, &[]);
    HOST.sh("systemctl reset-failed docker");
    wait_for_state(&daemon, "stopped");
    assert_docker_is_stopped();
    assert_eq!(HOST.sh("wc -l </ws/starts"), "1");

    let mut by_hand = HOST.spawn("exec dockerd --containerd /run/containerd/containerd.sock");
    wait_for_state(&daemon, "connected");
    by_hand.signal(rustix::process::Signal::TERM);
    by_hand.wait();
    HOST.sh(
        "systemctl stop docker.socket; rm -r /run/systemd/system/docker.service.d; systemctl daemon-reload",
    );
}

/// dockerd starts such a container before it answers on its socket, so only the stored record can match it.
#[test]
fn a_container_that_restarts_with_docker_after_a_reboot_is_confined_from_its_start() {
    let fixture = Fixture::warm();
    HOST.sh("mkdir -p /etc/docker; echo {} >/etc/docker/daemon.json; systemctl start docker");
    let (daemon, docker) = (fixture.daemon_with(AGENTS, "").wait_for_engine("docker"), Engine::docker());
    docker.import();
    docker.sh(&format!(
        "create --name job --restart always --stop-timeout 0 --network none {AGENT} busybox \
         sh -c 'act file create /outside/f; exec sleep 600'"
    ));
    docker.sh("start job");
    daemon.sandbox("job");
    wait_for("the first start", || (!docker.sh("logs job").is_empty()).then_some(()));
    HOST.sh("systemctl stop docker.socket docker; paddock unload");
    drop(daemon);

    let daemon = fixture.daemon_with(AGENTS, "");
    HOST.sh("systemctl start docker");
    let output =
        wait_for("the second start", || Some(docker.sh("logs job")).filter(|it| it.lines().count() == 2));
    assert_eq!(output.lines().last(), Some(&*EACCES.to_string()));
    assert_eq!(daemon.wait_for_engine("docker").metrics().sum("paddock_unguarded_starts_total"), 0);
    drop(docker);
    HOST.sh("systemctl stop docker.socket docker");
}

#[test]
fn podmans_service_is_started_on_demand() {
    let fixture = Fixture::warm();
    HOST.sh("systemctl start podman.socket");
    let daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("podman");
    let podman = Engine::podman();
    podman.import();
    podman.start("job", &format!("{AGENT} --network none"));
    daemon.sandbox("job");
    assert_eq!(podman.act_each("job", ["file create /outside/f"]), [EACCES]);
}
