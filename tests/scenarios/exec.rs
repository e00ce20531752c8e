//! `process.exec`: what a sandbox may run, and the ways round it that are closed.

use std::fs;

use libc::EACCES;
use paddock_tests::{BASE, Daemon, Engine, Fixture, HOST, journal_operations, wait_for};
use serde_json::Value;

pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// Where the scenarios install programs of their own, outside every write root.
const BIN: &str = "/outside/bin";

/// Installs copies of `echo`, which succeed as an `act` when their argument is 0.
fn install(names: &str) {
    HOST.sh(&format!("mkdir -p {BIN}; for name in {names}; do cp /usr/bin/echo {BIN}/$name; done"));
}

fn apply(fixture: &Fixture, rules: &str) {
    fixture.write_policy(&format!("{BASE}{rules}"));
    HOST.sh("paddock reload");
}

/// The distinct violations of the exec control so far.
fn violations() -> Vec<String> {
    let mut all = journal_operations("--control exec");
    all.sort();
    all.dedup();
    all
}

fn controls(daemon: &Daemon) -> (Option<Value>, Value) {
    let status = daemon.status();
    let of_host = status["controls"].as_array().unwrap().iter().find(|it| it["control"] == "exec");
    (of_host.map(|it| it["up"].clone()), status["sandboxes"][0]["controls"]["exec"].clone())
}

#[test]
fn a_denied_program_cannot_run_by_the_loader_a_copy_a_link_a_shebang_or_a_memfd() {
    let fixture = Fixture::warm();
    install("tool other");
    HOST.sh(&format!("ln {BIN}/tool {BIN}/alias; ln -s tool {BIN}/symlink"));
    let rules = format!(
        "files: {{ write: [/ws] }}\nprocess: {{ mount: nested, exec: {{ deny: [{BIN}/symlink, /bin/od] }} }}"
    );
    let (daemon, sandbox) = (fixture.daemon(&rules), fixture.sandbox());
    assert_eq!(controls(&daemon), (Some(true.into()), "enforcing".into()));
    sandbox.sh(&format!(
        "ln -s {BIN}/tool /ws/symlink; echo '#!{BIN}/tool' >/ws/script; chmod +x /ws/script; : >/ws/at"
    ));
    for act in [
        format!("code exec {BIN}/tool 0"),
        format!("code exec {BIN}/alias 0"),
        "code exec /ws/symlink 0".to_owned(),
        "code exec /ws/script".to_owned(),
        "code exec /usr/bin/od".to_owned(),
        format!("code exec-memfd {BIN}/tool 0"),
        format!("nested {BIN}/tool:/ws/at code exec /ws/at 0"),
    ] {
        assert_eq!(sandbox.act(&act), EACCES, "{act}");
    }
    sandbox.run(&format!("{LOADER} {BIN}/tool")).expect(127, &["Permission denied"]);
    sandbox.run(&format!("cp {BIN}/tool /ws/copy")).expect(1, &["Permission denied"]);
    sandbox.run(&format!("ln {BIN}/tool /ws/link")).expect(1, &["Permission denied"]);
    sandbox.sh(&format!("cp {BIN}/other /ws/own; /ws/own; {LOADER} {BIN}/other"));
    assert_eq!(HOST.act(&format!("code exec {BIN}/tool 0")), 0);

    let expected = [
        format!("denied exec {BIN}/alias"),
        format!("denied exec {BIN}/tool"),
        "denied exec /usr/bin/od".to_owned(),
        format!("denied read {BIN}/tool"),
    ];
    assert_eq!(violations(), expected);
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=exec reason=other action=denied"), 9);
    let first = &daemon.printed()[0];
    assert_eq!(first["rule"], format!("process.exec.deny: {BIN}/symlink"));
    assert_eq!(first["remedy"], format!("remove {BIN}/symlink from process.exec.deny"));

    let policy = |more| format!("files: {{ write: [/ws] }}\nprocess: {{ exec: {{ {more} }} }}");
    apply(&fixture, &policy("fromWritable: deny"));
    HOST.sh("mkdir /outside/lower /outside/upper /outside/work /ws/overlay; cp /ws/own /outside/lower
        mount -t overlay overlay -o lowerdir=/outside/lower,upperdir=/outside/upper,workdir=/outside/work /ws/overlay
        mkdir /outside/overlay; mount --bind /ws/overlay /outside/overlay");
    for act in [
        "exec /ws/own 0",
        "exec /ws/script",
        "map /ws/own",
        "map-shared /ws/own",
        "protect /ws/own",
        "protect /ws/overlay/own",
    ] {
        assert_eq!(sandbox.act(&format!("code {act}")), EACCES, "{act}");
    }
    let of_memfds = ["exec-memfd /ws/own 0", "map-memfd /ws/own"];
    assert_eq!(of_memfds.map(|act| sandbox.act(&format!("code {act}"))), [EACCES; 2]);
    sandbox.run(&format!("{LOADER} /ws/own")).expect(127, &["failed to map segment"]);
    let allowed = ["jit", "protect /outside/overlay/own", "exec /outside/overlay/own 0"];
    assert_eq!(allowed.map(|act| sandbox.act(&format!("code {act}"))), [0; 3]);
    let seen = violations();
    for operation in
        ["exec .../memfd:copy", "mmap .../memfd:copy", "mmap /ws/own", "mprotect /ws/overlay/own"]
    {
        assert!(seen.contains(&format!("denied {operation}")), "{operation}: {seen:#?}");
    }
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=exec reason=writable"), 9);
}

#[test]
fn an_allowlist_is_audited_learned_replayed_and_enforced() {
    let fixture = Fixture::warm();
    install("needed unneeded");
    let (daemon, sandbox) = (fixture.daemon(""), fixture.sandbox());
    assert_eq!(controls(&daemon).1, Value::Null);
    apply(&fixture, "mode: audit\nfiles: { write: [/ws] }\nprocess: { exec: { allow: [/usr, /opt] } }");
    assert_eq!(controls(&daemon), (Some(true.into()), "auditing".into()));
    sandbox.sh(&format!("{BIN}/needed; cp /usr/bin/true /ws/built; /ws/built"));
    assert_eq!(violations(), [format!("audited exec {BIN}/needed"), "audited exec /ws/built".to_owned()]);
    let remedy = format!(r#"add process: {{ exec: {{ allow: ["{BIN}/needed"] }} }}"#);
    assert_eq!(daemon.events(2)[0]["remedy"], remedy);

    let draft = HOST.sh("paddock learn");
    let (rules, comments) = draft.split_once("NOT GRANTED").unwrap_or_else(|| panic!("{draft}"));
    assert!(rules.contains(&format!("{BIN}/needed")) && !rules.contains("/ws/built"), "{draft}");
    assert!(comments.contains("exec /ws/built"), "{draft}");
    let file = fixture.write_policy(&draft);
    HOST.run(&format!("paddock replay --policy {file}")).expect(1, &["exec /ws/built", "process.exec.allow"]);
    HOST.run(&format!("paddock explain --policy {file} exec {BIN}/unneeded"))
        .expect(1, &["reason: unlisted"]);
    HOST.sh("paddock reload");
    let acts =
        [format!("exec {BIN}/needed 0"), format!("exec {BIN}/unneeded 0"), format!("map {BIN}/unneeded")];
    assert_eq!(acts.map(|act| sandbox.act(&format!("code {act}"))), [0, EACCES, EACCES]);
    assert_eq!(sandbox.act("code exec-memfd /usr/bin/echo 0"), EACCES);

    // The rules hold without the daemon, and the next one finds a hook that was removed.
    daemon.kill();
    assert_eq!(sandbox.act(&format!("code exec {BIN}/unneeded 0")), EACCES);
    let daemon = fixture.daemon_with(&draft, "");
    HOST.sh("rm /sys/fs/bpf/paddock/*/exec_map");
    wait_for("the repair", || (daemon.status()["hooks_repaired"] == 1).then_some(()));
    assert_eq!(sandbox.act(&format!("code map {BIN}/unneeded")), EACCES);
}

#[test]
fn in_a_container_the_runtimes_last_exec_is_checked_and_the_layer_keeps_a_denied_program() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let policy = "version: 1\nname: job\nmatch: [{ container: { name: 'job*' } }]
files: { containerLayer: writable }
process: { exec: { deny: [/usr/bin/tool] } }";
    let _daemon = fixture.daemon_with(policy, "").wait_for_engine("docker");
    HOST.sh("mkdir -p /outside/usr/bin; cp $(command -v act) /outside/usr/bin/tool");
    docker.sh("create -i --name job busybox sh");
    docker.sh("cp /outside/usr job:/");
    docker.sh("start job");
    let refused = HOST.run("docker exec job /usr/bin/tool fork");
    assert!(refused.code != Some(0) && (refused.stdout + &refused.stderr).contains("permission denied"));
    for script in ["mv /usr/bin/tool /usr/bin/other", "cp /usr/bin/tool /other", "mv /usr/bin /usr/other"] {
        HOST.run(&format!("docker exec job busybox {script}")).expect(1, &["Permission denied"]);
    }
    assert_eq!(docker.act_each("job", ["fork", "file create /usr/bin/new"]), [0; 2]);
    assert_eq!(violations(), ["denied exec /usr/bin/tool", "denied read /usr/bin/tool"]);
}

#[test]
fn soak_real_jit_compilers_work_and_a_run_needs_no_daemon() {
    let fixture = Fixture::clean();
    let policy = "version: 1\nname: job\nprocess: { exec: { allow: [/usr], deny: [/usr/bin/curl], fromWritable: deny } }";
    let file = fixture.write_policy(policy);
    fs::write("/ws/hot.js", "let sum = 0; for (let i = 0; i < 3e6; i++) sum += i % 7; console.log(sum)")
        .unwrap();
    let callback = "import ctypes; print(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 42)())";
    let script = format!("node hot.js; python3 -c \"{callback}\"; echo abc | grep -P 'a(b|x)+c'; curl -V");
    fs::write("/ws/job.sh", script).unwrap();
    let run = HOST.run(&format!("cd /ws; paddock run --policy {file} -- sh job.sh"));
    run.expect(126, &["8999994\n42\nabc", "denied exec /usr/bin/curl"]);
    assert_eq!(run.stderr.matches("denied ").count(), 1, "{run:#?}");
}
