//! gVisor's packets bypass the cgroup hooks, so the address rules apply on its network devices. The file rules apply
//! on its volumes.

use libc::{EACCES, ECONNREFUSED};
use paddock_tests::{
    AGENT, AGENTS, Connection, Engine, Fixture, HOST, HowTo, PRIVATE, PRIVATE_V6, PUBLIC, PUBLIC_V6, Peer,
    errnos, wait_for,
};
use serde_json::Value;

fn summaries(events: &[Value]) -> Vec<String> {
    let line = |event: &Value| {
        ["action", "operation", "reason", "target"]
            .map(|key| event[key].as_str().unwrap_or_default())
            .join(" ")
    };
    events.iter().map(line).collect()
}

#[test]
fn the_address_rules_hold_from_its_first_packet_and_other_controls_are_left_to_gvisor() {
    let (fixture, peer, docker) = (Fixture::warm(), Peer::start(), Engine::docker());
    let daemon = fixture.daemon_with(&HowTo::policy(), "").wait_for_engine("docker");
    let before = peer.packets_received();
    assert_eq!(HowTo::on("gVisor").follow(), 1);
    let first = format!("act net send-unanswered {PRIVATE}:53; act serve 80 0.0.0.0");
    docker.sh("network create --ipv6 --subnet fd10::/64 both");
    docker.sh(&format!("run -di --name job {AGENT} --network both --runtime runsc busybox sh -c '{first}'"));
    let refused =
        [format!("denied connect private {PRIVATE}:80/tcp"), format!("denied send private {PRIVATE}:53/udp")];
    assert_eq!(summaries(&daemon.wait_for_events(2)), refused);
    assert_eq!(peer.packets_received(), before);

    let (tcp, udp) = (format!("net connect {PUBLIC}:80"), format!("net send {PUBLIC}:53"));
    assert_eq!(docker.act_each("job", [&tcp, &udp, "file create /etc/f", "fork"]), [0; 4]);
    let address = docker.sh("inspect -f '{{.NetworkSettings.Networks.both.IPAddress}}' job");
    assert_eq!(
        ["connect", "send"].map(|act| HOST.act(&format!("net {act} {address}:80"))),
        [0; 2],
        "replies pass"
    );
    assert_eq!(daemon.events(2)[1]["sandbox"]["container"]["name"], "job");

    HOST.sh("ip -netns peer -6 route add default via fd09::1");
    let (public, private) = (format!("net connect {PUBLIC_V6}:80"), format!("net connect {PRIVATE_V6}:80"));
    assert_eq!(docker.act_each("job", [&public, &private]), [0, ECONNREFUSED]);

    let sandbox = daemon.sandbox("job");
    let controls = ["network", "file", "fork"].map(|control| &sandbox["controls"][control]);
    assert_eq!(controls, ["enforcing", "enforcing_on_volumes", "left_to_gvisor"]);
    assert_eq!(sandbox["gated"], true);
    let report = HOST.run("paddock inspect job");
    report.expect(1, &["root_user"]);
    assert!(!report.stdout.contains("shared_kernel") && !report.stdout.contains("privileged"), "{report:?}");

    fixture.write_policy(&HowTo::policy().replace("default: public", "mode: audit"));
    HOST.sh("paddock reload");
    assert_eq!(docker.act_each("job", [&format!("net connect {PRIVATE}:8080")]), [0]);
    assert_eq!(
        summaries(&daemon.wait_for_events(4))[3],
        format!("audited connect private {PRIVATE}:8080/tcp")
    );
    daemon.events(4);

    fixture.write_policy(&HowTo::policy());
    HOST.sh("paddock reload");
    let mut open = Connection::open_via(HOST, "docker exec -i job", &format!("tcp {PUBLIC}:80"));
    fixture.write_policy(&HowTo::policy().replace("default: public", "default: deny"));
    HOST.sh("paddock reload");
    let echoed = peer.payload_counters();
    open.send();
    assert_eq!(summaries(&daemon.wait_for_events(5))[4], format!("denied connect unlisted {PUBLIC}:80/tcp"));
    assert_eq!(peer.payload_counters(), echoed);
    let datagrams = peer.datagrams();

    fixture.write_policy(&HowTo::policy());
    HOST.sh("paddock reload; paddock isolate job");
    docker.act_each("job", [&format!("net send-unanswered {PUBLIC}:80")]);
    assert_eq!(summaries(&daemon.wait_for_events(6))[5], format!("denied send other {PUBLIC}:80/udp"));
    assert_eq!(peer.datagrams(), datagrams);
    HOST.run("paddock events --sandbox job --all").expect(0, &[&format!("allowed connect {PUBLIC}:80/tcp")]);
}

#[test]
fn a_running_container_is_adopted_one_started_with_the_daemon_dead_waits_and_unload_frees_both() {
    let (fixture, peer, docker) = (Fixture::clean(), Peer::start(), Engine::docker());
    let (public, private) = (format!("net connect {PUBLIC}:80"), format!("net connect {PRIVATE}:80"));
    docker.start("earlier", &format!("{AGENT} --runtime runsc"));
    assert_eq!(docker.act_each("earlier", [&private]), [0]);
    let policy = AGENTS.replace("match: [", "match: [cgroup: /sandboxes/*, ");
    fixture.daemon_with(&policy, "").wait_for_engine("docker").kill();
    assert_eq!(docker.act_each("earlier", [&private, &public]), [ECONNREFUSED, 0]);

    let before = peer.packets_received();
    let first = format!(
        "act net send-unanswered {PRIVATE}:53; act net send-unanswered {PUBLIC}:53; echo sent; sleep 600"
    );
    docker.sh(&format!(
        "run -d --name later --cgroup-parent /sandboxes --runtime runsc busybox sh -c '{first}'"
    ));
    wait_for("its first operations", || docker.sh("logs later").contains("sent").then_some(()));
    assert_eq!(peer.packets_received(), before);
    // With a hook lost, the next daemon loads programs of its own, as after an upgrade.
    HOST.sh("rm /sys/fs/bpf/paddock/*/path_mkdir");
    let daemon = fixture.daemon_with(&policy, "");
    for name in ["earlier", "later"] {
        assert_eq!(docker.act_each(name, [&public, &private]), [0, ECONNREFUSED], "{name}");
    }
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=network"), 3);

    daemon.kill();
    HOST.sh("paddock unload");
    assert_eq!(HOST.sh("bpftool prog | grep -c device_ || true"), "0");
    assert_eq!(errnos(&docker.sh(&format!("exec later act {private}"))), [0]);
}

#[test]
fn the_file_rules_hold_on_its_volumes_under_the_paths_that_the_workload_sees() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    // Its gofer has the container's `/` at `/root`, which must not make everything writable.
    let deepest = format!("/ws{}", "/n".repeat(15));
    let files = &format!("write: [/ws, /root], readOnly: [/ws/keep, {deepest}], secret: ['**/.env']");
    let files = &format!("{files}, containerLayer: writable");
    let daemon = fixture.daemon_with(&AGENTS.replace("write: [/ws]", files), "").wait_for_engine("docker");
    HOST.sh("mkdir /ws/keep; for file in /ws/.env /ws/keep/f /outside/f; do echo kept >$file; done");
    let observe = || HOST.sh("ls -lR --full-time /outside /ws/keep /ws/.env; cat /outside/f");
    let before = observe();
    let operations = [
        "file create /outside/new",
        "file append /outside/f",
        "file unlink /outside/f",
        "file mkdir /outside/d",
        "file symlink f /outside/s",
        "file write /ws/keep/f",
        "file rename /ws/keep /ws/moved",
        "file read /ws/.env",
    ];
    for runtime in ["runsc", "runsc-gofer"] {
        let earlier = daemon.metrics().sum("paddock_violations_total");
        docker.start(
            runtime,
            &format!("{AGENT} --runtime {runtime} --network none -v /ws:/ws -v /outside:/outside"),
        );
        let work = "cd /ws; busybox mkdir d; echo a >d/f; echo b >>d/f; busybox mv d/f d/g; busybox chmod 600 d/g; touch d/g; \
                    cat d/g /outside/f; busybox rm -r d; busybox ls -laR /ws /outside >/etc/listing";
        assert_eq!(docker.sh(&format!("exec {runtime} sh -ec '{work}'")), "a\nb\nkept");
        assert_eq!(
            daemon.metrics().sum("paddock_violations_total"),
            earlier,
            "{}",
            HOST.sh("paddock events")
        );

        assert_eq!(docker.act_each(runtime, operations), [EACCES; 8], "{runtime}");
        // This version of gVisor does not report a refused attribute change to the workload.
        HOST.run(&format!("docker exec {runtime} sh -c 'busybox chmod 777 /outside/f; touch /outside/f; act file truncate /outside/f'"));
        assert_eq!(observe(), before, "{runtime}");
        HOST.sh(&format!("mkdir -p {deepest}"));
        HOST.run(&format!("docker exec {runtime} touch {deepest}/f")).expect(1, &["Permission denied"]);
        HOST.sh("rm -r /ws/n");
        let reported = [
            "denied create /outside/new",
            "denied rename /ws/keep -> /ws/moved",
            "denied read /ws/.env",
            "denied chmod /outside/f",
        ];
        HOST.run(&format!("paddock events --sandbox {runtime}")).expect(0, &reported);
    }
    HOST.run("paddock inspect runsc").expect(1, &["no_container_layer", "its own kernel"]);
}

#[test]
fn a_grant_holds_until_it_is_revoked_and_exec_rules_are_left_to_gvisor() {
    let (fixture, _peer, docker) = (Fixture::clean(), Peer::start(), Engine::docker());
    let policy = format!("{AGENTS}\nprocess: {{ exec: {{ allow: [/usr/lib], fromWritable: deny }} }}");
    let daemon = fixture.daemon_with(&policy, "").wait_for_engine("docker");
    HOST.sh("mkdir -p /home/ada/.ssh; touch /home/ada/notes /home/ada/.ssh/key");
    docker.start("job", &format!("{AGENT} --runtime runsc -v /home:/all"));
    assert_eq!(daemon.sandbox("job")["controls"]["exec"], "left_to_gvisor");
    let connect = || docker.act_each("job", [&format!("net connect {PRIVATE}:80")]);
    HOST.sh(&format!("paddock grant job --allow {PRIVATE}:80"));
    assert_eq!(connect(), [0]);
    HOST.sh("paddock revoke job");
    assert_eq!(connect(), [ECONNREFUSED]);
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), 1);

    for path in ["/all", "/"] {
        HOST.run(&format!("paddock grant job --read {path}")).expect(1, &["home directories of the host"]);
    }
    HOST.sh("paddock grant job --read /all/ada");
    assert_eq!(
        docker.act_each("job", ["file read /all/ada/notes", "file read /all/ada/.ssh/key"]),
        [0, EACCES]
    );
}
