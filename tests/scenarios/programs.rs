//! `programs`: a rule or a credential that is only for certain executables and their children.

use std::fs;

use libc::EPERM;
use paddock_tests::{BASE, Connection, Fixture, HOST, PRIVATE, Peer, REPOSITORIES, wait_for};

use crate::{
    exec::LOADER,
    proxy::{SECRET, prepare},
};

const LISTED: &str = "/outside/listed";

#[test]
fn an_address_rule_holds_for_a_program_and_its_children_until_they_run_what_the_sandbox_wrote() {
    let (fixture, _peer) = (Fixture::warm(), Peer::start());
    HOST.sh(&format!("cp /usr/bin/dash {LISTED}; cp /usr/bin/dash /outside/second; cp $(realpath /usr/lib/*/libz.so.1) /ws/lib.so
        cp {LISTED} $(command -v act) /ws; echo '#!/bin/sh\nact $*' >/ws/script; chmod +x /ws/script"));
    let rules = |more| {
        format!(
            "files: {{ write: [/ws] }}\nprocess: {{ ptrace: inside }}\nnetwork: {{ allow: [
              {{ cidr: {PRIVATE}, ports: [80], programs: [{LISTED}] }}, {more}] }}"
        )
    };
    let (daemon, sandbox) = (fixture.daemon(&rules(String::new())), fixture.sandbox());
    let (tcp, udp) = (format!("net connect {PRIVATE}:80"), format!("net send {PRIVATE}:80"));
    let both = format!("act {tcp}; act {udp}");
    assert_eq!(sandbox.sh(&format!("{LISTED} -c '{both}; sh -c \"{both}\"'")), "0\n0\n0\n0");
    let refused = [
        both.clone(),
        format!("/ws/listed -c '{both}'"),
        format!("{LOADER} {LISTED} -c '{both}'"),
        format!("LD_PRELOAD=/ws/lib.so {LISTED} -c '{both}'"),
        format!("{LISTED} -c '/ws/act {tcp}; /ws/script {udp}'"),
    ];
    for script in &refused {
        assert_eq!(sandbox.sh(script), format!("{EPERM}\n{EPERM}"), "{script}");
    }
    let first = &daemon.events(2 * refused.len() as u64)[0];
    assert_eq!(first["rule"], "programs: the rule for this destination is only for other programs");

    let mut tagged = sandbox.spawn(&format!("exec {LISTED} -c 'echo started; read line; act {tcp}'"));
    tagged.wait_for("started");
    assert_eq!(sandbox.act(&format!("trace {}", tagged.pid())), EPERM);
    assert_eq!(sandbox.act("trace-child"), 0);

    // A reload that lists more programs keeps the tags, and one that drops the rule ends its connections.
    let mut open =
        Connection::open_via(sandbox, &format!("{LISTED} -c 'exec \"$@\"' -"), &format!("udp {PRIVATE}:80"));
    let more = format!("{{ cidr: {PRIVATE}, ports: [8080], programs: [/outside/second] }}");
    fixture.write_policy(&format!("{BASE}{}", rules(more)));
    HOST.sh("paddock reload");
    tagged.proceed();
    assert_eq!(tagged.wait().stdout, "started\n0\n");
    assert_eq!(Connection::exchange([&mut open]), [0]);
    let each = format!("act {tcp}; act net connect {PRIVATE}:8080");
    let nested = format!("/outside/second -c '{each}; {LISTED} -c \"{each}\"'");
    assert_eq!(sandbox.sh(&nested), format!("{EPERM}\n0\n0\n0"));
    fixture.write_policy(BASE);
    HOST.sh("paddock reload");
    assert_eq!(Connection::exchange([&mut open]), [EPERM]);
}

#[test]
fn only_git_gets_the_git_token_whatever_its_configuration_runs() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    HOST.sh(&format!(
        "rm -rf {REPOSITORIES}; git init -q --bare -b main {REPOSITORIES}/a.git; git init -q /ws/repository"
    ));
    let rules = "files: { write: [/ws] }
network:
  allow:
    - { host: at5.test, ports: [443] }
    - { host: at4.test, ports: [443], programs: [/usr/bin/git] }
    - { host: at4.test, ports: [80], programs: [/usr/bin/curl] }
credentials:
  - { host: at5.test, file: /srv/key, scheme: Bearer, programs: [/usr/bin/git] }
  - { host: at3.test, file: /srv/key, scheme: Bearer, programs: [/usr/bin/git] }
";
    let (daemon, sandbox) = (fixture.daemon(rules), fixture.sandbox());
    let curl = "curl -sS -m 100 --cacert /run/paddock-trust/bundle.pem";
    let git = "GIT_SSL_CAINFO=/run/paddock-trust/bundle.pem git -C /ws/repository";
    let sent = |script: &str| {
        let before = internet.requests().len();
        let run = sandbox.run(script);
        (internet.requests()[before..].to_vec(), run)
    };
    for (host, has_token) in [("at5", true), ("at3", true), ("at4", false)] {
        let (requests, run) = sent(&format!("{git} ls-remote https://{host}.test/a.git"));
        assert!(
            run.code == Some(0) && requests.iter().all(|it| it.ends_with(SECRET) == has_token),
            "{requests:?} {run:?}"
        );
    }
    let (requests, run) = sent(&format!("{git} submodule add https://at3.test/a.git"));
    assert!(!requests.is_empty() && requests.iter().all(|it| it.ends_with(SECRET)), "{requests:?} {run:?}");
    fs::write("/ws/hook", format!("#!/bin/sh\nexec {curl} https://at5.test/\n")).unwrap();
    HOST.sh("install /ws/hook /ws/repository/.git/hooks/pre-commit");
    for script in [
        format!("{curl} https://at5.test/"),
        format!("{git} -c alias.x='!{curl} https://at5.test/' x"),
        format!("{git} -c alias.x='!curl' x --cacert /run/paddock-trust/bundle.pem https://at5.test/"),
        format!("{git} hook run pre-commit"),
    ] {
        let (requests, run) = sent(&script);
        assert_eq!(requests, ["at5.test GET /"], "{script}: {run:?}");
    }

    assert_eq!(sent(&format!("{curl} http://at4.test/")).0, ["at4.test GET /"]);
    for host in ["at3", "at4"] {
        let (requests, run) = sent(&format!("{curl} -f https://{host}.test/"));
        assert!(requests.is_empty() && run.code != Some(0), "{requests:?} {run:?}");
    }
    let by_programs =
        || daemon.printed().iter().filter(|it| it["rule"].as_str().unwrap().starts_with("programs:")).count();
    wait_for("both refusals", || (by_programs() == 2).then_some(()));
}

#[test]
fn soak_a_node_tags_8192_processes() {
    let fixture = Fixture::clean();
    HOST.sh(&format!("cp $(command -v act) {LISTED}"));
    let daemon = fixture.daemon(&format!(
        "process: {{ maxProcesses: 9000, forksPerSecond: 9000 }}
network: {{ allow: [{{ cidr: {PRIVATE}, programs: [{LISTED}] }}] }}"
    ));
    let untagged = [8191, 8192].map(|children| {
        assert_eq!(
            fixture.sandbox().sh(&format!("exec {LISTED} hold-children {children}")),
            format!("{children}\n0")
        );
        daemon.metrics().sum("paddock_map_insert_failures_total map=PROCESS_TAGS")
    });
    assert_eq!(untagged, [0, 1]);
}
