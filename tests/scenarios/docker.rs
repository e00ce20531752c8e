//! Docker and containerd, with the cgroupfs driver.

use libc::{EACCES, EPERM};
use paddock_tests::{
    AGENT, AGENTS, Daemon, Engine, Fixture, HOST, HowTo, PRIVATE, PUBLIC, Peer, errnos, wait_for,
};
use serde_json::{Value, json};

const FORBIDDEN: &str = "file create /outside/f";

#[test]
fn a_containers_whole_lifecycle_raises_no_event_and_its_commands_are_confined() {
    let (fixture, _peer, docker) = (Fixture::warm(), Peer::start(), Engine::docker());
    let daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("docker");
    docker.sh("network create agents");
    let flags =
        "--network agents --init --health-cmd 'touch /ws/well' --health-interval 5s --health-timeout 60s";
    let id = docker.start("job", &format!("{AGENT} {flags}"));
    wait_for("good health", || {
        (docker.sh("inspect -f '{{.State.Health.Status}}' job") == "healthy").then_some(())
    });
    HOST.run("script -qec 'docker exec -it job tty' /dev/null").expect(0, &["/dev/pts/0"]);
    HOST.sh("echo copied >/ws/in && docker cp -q /ws/in job:/etc/in && docker cp -q job:/etc/in /ws/out && cmp /ws/in /ws/out");
    assert!(docker.sh("exec job nslookup -type=a job.").contains("127.0.0.11"));
    daemon.events(0);

    let (public, private) = (format!("net connect {PUBLIC}:80"), format!("net connect {PRIVATE}:80"));
    assert_eq!(
        docker.act_each("job", ["file create /ws/f", &public, FORBIDDEN, &private]),
        [0, 0, EACCES, EPERM]
    );
    let container = json!({ "id": id, "engine": "docker", "name": "job", "image": "busybox", "labels": { "role": "agent" } });
    assert!(daemon.events(2).iter().all(|event| event["sandbox"]["container"] == container));
    let sandbox = daemon.sandbox("job");
    assert_eq!([&sandbox["container"], &sandbox["gated"]], [&container, &json!(true)]);
    HOST.run("paddock status; paddock events --sandbox job")
        .expect(0, &["docker container job", "job denied create"]);

    assert_eq!(daemon.metrics().sum("paddock_sandbox_container_info container=job image=busybox"), 1);

    docker.sh("stop -t 60 job");
    daemon.events(2);
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 0);
}

#[test]
fn a_containers_own_home_is_readable_but_not_its_secrets_or_a_home_of_the_hosts() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    HOST.sh("mkdir -p /home/dev/app /outside/home/.codex; touch /home/dev/a /home/dev/app/a
        cd /outside/home; touch a .codex/auth.json; echo root >../shadow");
    let daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("docker");
    let mounts =
        "-v /outside/home:/root -v /outside/shadow:/etc/shadow -v /home/dev:/mnt -v /home/dev/app:/app";
    docker.start("job", &format!("{AGENT} --network none {mounts}"));
    let reads = ["/root/a", "/app/a", "/root/.codex/auth.json", "/etc/shadow", "/mnt/a"]
        .map(|file| format!("file read {file}"));
    assert_eq!(docker.act_each("job", reads.each_ref().map(String::as_str)), [0, 0, EACCES, EACCES, EACCES]);
    daemon.events(3);
}

#[test]
fn running_containers_are_adopted_and_stay_confined_whatever_becomes_of_the_socket() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    docker.sh("tag busybox registry.test/runner:3");
    docker.start("job-1", "--network none");
    docker.sh("run -d --name by-image --network none registry.test/runner:3 sleep 600");
    docker.start("free", "--network none");
    let policy =
        "{ version: 1, name: agents, match: [container: { name: job-* }, container: { image: runner }] }";
    let daemon = fixture.daemon_with(policy, "").wait_for_engine("docker");
    assert_eq!(
        ["job-1", "by-image", "free"].map(|name| docker.act_each(name, [FORBIDDEN])[0]),
        [EACCES, EACCES, 0]
    );
    let adopted = daemon.sandbox("job-1");
    assert!(adopted["gated"] == false && adopted["unguarded_seconds"].as_f64() > Some(0.0), "{adopted}");
    assert_eq!(daemon.metrics().sum("paddock_unguarded_starts_total"), 2);
    docker.sh("rename job-1 innocent");
    daemon.sandbox("innocent");
    daemon.kill();

    // A new daemon, another policy, and a socket that accepts and never answers.
    let inside = fixture.cgroup(adopted["name"].as_str().expect("a path"));
    let mut restarted = None;
    docker.restart_dockerd(|| {
        let mut silent = HOST.spawn("rm -f /run/docker.sock; exec act socket listen /run/docker.sock");
        silent.wait_for("listening");
        let daemon = fixture.daemon_with(&policy.replace("match:", "files: { write: [/ws] }, match:"), "");
        wait_for("the verdict on the socket", || {
            (daemon.status()["engines"][0]["state"] == "failing").then_some(())
        });
        assert_eq!([inside.act(FORBIDDEN), inside.act("file create /ws/f")], [EACCES, 0]);
        assert_eq!(daemon.wait_for_events(1)[0]["sandbox"]["container"]["name"], "innocent");
        assert_eq!(daemon.metrics().sum("paddock_container_engines state=failing"), 1);
        assert_eq!(daemon.get("/readyz").0, 200);

        // The container stays confined even if the state directory is lost.
        daemon.kill();
        HOST.sh("rm -r /var/lib/paddock");
        restarted = Some(fixture.daemon_with(policy, ""));
        assert_eq!(inside.act(FORBIDDEN), EACCES);
        HOST.sh("rm /run/docker.sock /run/docker.sock.dgram");
    });
    let daemon = restarted.expect("a daemon").wait_for_engine("docker");
    assert_eq!(
        errnos(&docker.sh(&format!("run --rm --name job-2 --network none busybox act {FORBIDDEN}"))),
        [EACCES]
    );
    assert_eq!(daemon.wait_for_events(2)[1]["sandbox"]["container"]["name"], "job-2");
}

#[test]
fn with_the_daemon_dead_and_no_wrapper_a_start_is_confined_or_reported() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let policy = HowTo::policy();
    let daemon = fixture.daemon_with(&policy, "").wait_for_engine("docker");
    docker.sh(&format!("create --name known {AGENT} --network none busybox act {FORBIDDEN}"));
    wait_for("its record", || (!HOST.sh("find /var/lib/paddock -name '*.json'").is_empty()).then_some(()));
    daemon.status();
    daemon.kill();

    let run =
        |flags: &str| HOST.run(&format!("docker run --rm --network none {flags} busybox act {FORBIDDEN}"));
    assert_eq!(errnos(&docker.sh("start --attach known")), [EACCES]);
    assert_eq!(errnos(&run("--name by-parent --cgroup-parent /sandboxes").stdout), [EACCES]);
    assert_eq!(errnos(&run(&format!("--name slipped {AGENT}")).stdout), [0]);

    let daemon = fixture.daemon_with(&policy, "");
    let names =
        |list: &[Value], at: &str| Vec::from_iter(list.iter().map(|entry| entry.pointer(at).cloned()));
    assert_eq!(
        names(&daemon.events(2), "/sandbox/container/name"),
        [Some(json!("known")), Some(json!("by-parent"))]
    );
    let gaps = wait_for("the report", || {
        daemon.status()["gaps"].as_array().filter(|gaps| !gaps.is_empty()).cloned()
    });
    assert_eq!(names(&gaps, "/container/name"), [Some(json!("slipped"))]);
    assert!(gaps[0]["seconds"].as_f64() > Some(0.0));
    HOST.run("paddock status").expect(0, &["Ran unconfined\n  slipped (policy agents) for "]);
}

#[test]
fn the_how_tos_for_docker_and_containerd_work() {
    let (fixture, _docker) = (Fixture::warm(), Engine::docker());
    let daemon = fixture.daemon_with(&HowTo::policy(), "").wait_for_engine("docker");
    let sections = [HowTo::on("Docker"), HowTo::fail_closed("Docker"), HowTo::on("containerd")];
    daemon.events(sections.iter().map(HowTo::follow).sum());
}

fn findings(daemon: &Daemon, container: &str) -> Vec<String> {
    daemon.sandbox(container);
    let report: Value =
        serde_json::from_str(&HOST.run(&format!("paddock inspect {container} --json")).stdout).expect("JSON");
    assert_eq!(report[0]["unchecked"], json!([]));
    let findings = report[0]["findings"].as_array().expect("a list").iter();
    let mut checks: Vec<_> =
        findings.map(|finding| finding["check"].as_str().expect("a name").to_owned()).collect();
    checks.sort();
    checks
}

#[test]
fn a_privileged_container_is_confined_and_inspect_distinguishes_it_from_a_hardened_one() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let daemon = fixture.daemon_with(AGENTS, "--max-age 0s").wait_for_engine("docker");
    HOST.sh("mkdir /root/.ssh");
    let mounts = "-v /run/docker.sock:/run/docker.sock -v /root:/mnt";
    let environment = "-e EXAMPLE_API_KEY=hunter2 -e HTTPS_PROXY=http://proxy.test:3128";
    docker.start("careless", &format!("{AGENT} --privileged --network host {mounts} {environment}"));
    let limits = "--memory 64m --cpus 1 --network none";
    docker.start("sound", &format!("{AGENT} --user 1000 --cap-drop all --read-only {limits}"));

    let operations = [
        FORBIDDEN,
        "file read /dev/vda",
        "mount tmpfs /ws",
        "bpf-map",
        "socket connect /run/docker.sock",
        "socket make 17 3 0",
    ];
    assert_eq!(docker.act_each("careless", operations), [EACCES, EACCES, EPERM, EPERM, EPERM, EPERM]);
    let all = "capabilities credentials_in_environment credentials_mounted home_mounted host_namespaces long_lived \
               no_cpu_limit no_memory_limit privileged proxy root_user runtime_socket seccomp_off shared_kernel writable_root";
    assert_eq!(findings(&daemon, "careless").join(" "), all);
    assert_eq!(findings(&daemon, "sound"), ["long_lived", "shared_kernel"]);

    let text = HOST.run("paddock inspect");
    text.expect(1, &["critical privileged", "EXAMPLE_API_KEY", "Remedy: "]);
    assert!(
        !HOST
            .sh("paddock status --json; paddock inspect --json || true; cat /var/lib/paddock/containers/*")
            .contains("hunter2")
            && !text.stdout.contains("hunter2")
    );
    HOST.run("paddock inspect sound --max-age 1h").expect(0, &["note     shared_kernel"]);
    HOST.run("paddock inspect sound --skip long_lived --fail-on note").expect(1, &[]);
    HOST.run("paddock inspect nobody").expect(2, &["no sandbox is called"]);
    wait_for("the metric", || {
        (daemon.metrics().sum("paddock_findings check=shared_kernel") == 2).then_some(())
    });
    assert_eq!(daemon.metrics().sum("paddock_sandbox_findings check=privileged severity=critical"), 1);
}

/// Kata needs nested virtualisation, so runc stands in for it under its name.
#[test]
fn a_runtime_with_a_virtual_machine_is_shown_as_not_covered() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let daemon = fixture.daemon_with(&HowTo::policy(), "").wait_for_engine("docker");
    docker.start("machine", &format!("{AGENT} --runtime kata --network none"));
    fixture.cgroup("/sandboxes/pod/kata_1");
    wait_for("the metric", || (daemon.metrics().sum("paddock_sandboxes_not_covered") == 2).then_some(()));
    let controls = &daemon.sandbox("machine")["controls"];
    assert_eq!([&controls["network"], &controls["file"]], ["not_covered"; 2]);
    HOST.run("paddock status")
        .expect(0, &["NOT COVERED\n", "machine (policy agents): it runs in a virtual machine"]);
}

#[test]
fn with_no_map_space_for_its_cgroup_a_container_does_not_start_and_the_cause_is_named() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let daemon = fixture.daemon_with(AGENTS, "--prove-every 3600").wait_for_engine("docker");
    let run = format!("run --rm --network none {AGENT} --runtime paddock busybox act {FORBIDDEN}");
    paddock_tests::pinned::fill("ENROLLED");
    HOST.run(&format!("docker {run}")).expect(125, &["may not start", "the BPF map ENROLLED is full"]);

    wait_for("space in the map", || (paddock_tests::pinned::entries("ENROLLED") == 0).then_some(()));
    assert_eq!(errnos(&docker.sh(&run)), [EACCES]);
    assert_eq!(daemon.metrics().sum("paddock_map_insert_failures_total map=ENROLLED"), 1);

    let too_deep = run.replace("--rm", &format!("--rm --cgroup-parent {}", "/d".repeat(16)));
    HOST.run(&format!("docker {too_deep}")).expect(125, &["may not start", "more than 16 levels deep"]);
}
