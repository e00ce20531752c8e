use std::{
    fs,
    io::{Read, Write},
    process::{Command, Stdio},
};

use agent_api::{self, Declared};

use super::{NAMESPACES, UPTIME_IN_TICKS, World};
use crate::inspection::{capabilities, process, report::Report};

#[test]
fn privilege_takes_three_capabilities_in_the_hosts_user_namespace() {
    let world = World::new();
    let three = "capabilities: CAP_SYS_MODULE, CAP_SYS_RAWIO, CAP_SYS_ADMIN";
    world.status(100, 1000, 1 << 21 | 1 << 50 | 1, 2);
    world.expect(&["capabilities: CAP_SYS_ADMIN, CAP_50, CAP_CHOWN"]);
    world.status(100, 1000, capabilities::PRIVILEGED, 2);
    world.expect(&["privileged: sh (pid 100)", three]);
    world.link("proc/100/ns/user", "own");
    world.expect(&[three]);
}

#[test]
fn of_what_was_declared_only_privilege_overrides_the_processes() {
    let mut world = World::new();
    world.subject.declared = Some(Declared { privileged: true, ..Declared::default() });
    world.expect(&["privileged: it was started with --privileged"]);
}

#[test]
fn the_findings_of_all_processes_are_joined() {
    let mut world = World::new();
    world.start(101);
    world.status(100, 0, 0, 2);
    world.status(101, 1000, 0, 0);
    world.link("proc/100/ns/net", "host");
    for kind in NAMESPACES {
        world.link(&format!("proc/101/ns/{kind}"), "host");
    }
    world.expect(&[
        "host_namespaces: net, pid, ipc, uts, mnt",
        "root_user: sh (pid 100)",
        "seccomp_off: sh (pid 101)",
    ]);
}

#[test]
fn a_limit_counts_from_the_processs_own_cgroup_up() {
    let world = World::new();
    world.write("cgroup/agents/a/memory.max", "max\n");
    world.write("cgroup/agents/a/cpu.max", "max 100000\n");
    world.write("cgroup/agents/a/container/memory.max", "4096\n");
    world.expect(&["no_memory_limit: /agents/a", "no_cpu_limit: /agents/a"]);
    world.write("proc/100/cgroup", "0::/agents/a/container\n");
    world.expect(&["no_cpu_limit: /agents/a/container"]);
    world.write("cgroup/agents/cpu.max", "1000 100000\n");
    world.expect(&[]);
}

#[test]
fn a_limit_that_cgroup_v1_may_hold_is_unchecked() {
    let world = World::new();
    world.remove("cgroup/agents/a/cpu.max");
    world.write("cgroup/cgroup.controllers", "cpuset memory\n");
    assert!(world.findings().is_empty());
    world.expect_unchecked(&["the CPU limit"]);
}

#[test]
fn age_is_that_of_the_oldest_process_whatever_its_name() {
    let mut world = World::new();
    world.start(101);
    world.stat(101, b"sh", "S", UPTIME_IN_TICKS - 3600 * 100);
    world.expect(&[]);
    world.stat(101, b"a) Z (\n\xff", "S", 0);
    world.expect(&[r"long_lived: a) Z (\n\xff (pid 101) started 10 h ago"]);
}

#[test]
fn only_the_oldest_processes_are_read() {
    let mut world = World::new();
    (101..164).for_each(|pid| world.start(pid));
    world.status(163, 0, 0, 2);
    world.expect(&["root_user: sh (pid 163)"]);
    world.start(200);
    world.stat(200, b"sh", "S", UPTIME_IN_TICKS - 1);
    world.status(200, 0, 0, 2);
    assert_eq!(world.findings(), ["root_user: sh (pid 200)"]);
    world.expect_unchecked(&["processes other than the 64 oldest"]);
}

#[test]
fn zombies_strangers_and_the_dead_are_skipped() {
    let mut world = World::new();
    for pid in [101, 102] {
        world.start(pid);
        world.status(pid, 0, 0, 0);
    }
    world.stat(101, b"sh", "Z", 0);
    world.write("proc/102/cgroup", "0::/agents/another\n");
    world.subject.pids.push(103);
    world.expect(&[]);
    world.remove("proc/100/stat");
    world.expect_unchecked(&["nearly everything: no process could be read"]);
}

#[test]
fn a_process_that_ends_while_it_is_read_is_dropped() {
    let world = World::new();
    let found = process::oldest_first(&world.path("proc"), &world.subject, &mut Report::default());
    let is_read = || found[0].details(&Default::default()).is_some();
    assert!(is_read());
    world.stat(100, b"successor", "S", UPTIME_IN_TICKS + 1);
    assert!(!is_read());
    world.remove("proc/100/stat");
    assert!(!is_read());
}

#[test]
fn one_unreadable_file_does_not_hide_the_rest() {
    let world = World::new();
    world.status(100, 0, 0, 2);
    world.remove("proc/100/environ");
    world.remove("proc/100/ns/pid");
    assert_eq!(world.findings(), ["root_user: sh (pid 100)"]);
    world.expect_unchecked(&["namespaces: ", "environment: "]);
}

#[test]
fn a_real_process_is_read() {
    let mut command = Command::new("cat");
    command.env_clear().env("DEMO_TOKEN", "hunter2").env("https_proxy", "http://proxy.test");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    // Once it echoes, its environment is in place.
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

    // This process stands in for PID 1.
    let mut world = World::new();
    fs::remove_dir_all(world.path("proc/1/ns")).unwrap();
    world.link("proc/1/ns", "/proc/self/ns");
    fs::remove_dir_all(world.path("proc/100")).unwrap();
    world.link("proc/100", &format!("/proc/{}", child.id()));
    world.subject.sandbox.name = "/".into();
    let (findings, inspection) = (world.findings(), world.inspect());
    child.wait().unwrap();

    let has = |finding: &str| findings.iter().any(|found| found == finding);
    assert!(has("host_namespaces: pid, net, ipc, uts, mnt"), "{inspection:?}");
    assert!(has("credentials_in_environment: DEMO_TOKEN") && has("proxy: https_proxy"), "{inspection:?}");
    assert_eq!(has("root_user: cat (pid 100)"), rustix::process::getuid().is_root());
    assert!(!inspection.unchecked.iter().any(|gap| gap.starts_with("mounts")), "{inspection:?}");
    assert!(!agent_api::json_line(&inspection).contains("hunter2"));
    world.expect_unchecked(&["nearly everything"]);
}
