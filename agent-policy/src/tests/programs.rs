//! `programs` on a rule or a credential.

use std::{fs, sync::Arc};

use super::{compile, errors::check, try_compile};
use crate::{Compiled, Protocol, Question, Selection};

/// The policy for a process that has executed these files, one after the other.
fn after(policy: &Arc<Compiled>, files: &[&str]) -> Arc<Compiled> {
    policy.for_tags(policy.tags_after(files))
}

fn reaches(policy: &Compiled, port: u16) -> bool {
    let question = Question::Connect { address: [10, 0, 0, 1].into(), port, protocol: Protocol::Tcp };
    policy.explain(&question, &[]).refusal.is_none()
}

/// A rule for each of `/bin1`, `/bin2` and so on, for the port with its number.
fn numbered(count: u16) -> String {
    let rules =
        (1..=count).map(|n| format!("\n    - {{ cidr: 10.0.0.1, ports: [{n}], programs: [/bin{n}] }}"));
    format!("network:\n  allow:{}", String::from_iter(rules))
}

#[test]
fn a_rule_holds_for_the_program_and_its_children_until_one_runs_a_writable_file() {
    let policy = Arc::new(compile(&format!("files: {{ write: [/ws] }}\n{}", numbered(2))));
    for (files, expected) in [
        (&[][..], [false, false]),
        (&["/bin1"], [true, false]),
        (&["/bin2", "/usr/bin/sh"], [false, true]),
        (&["/bin1", "/bin2"], [true, true]),
        (&["/bin1", "/ws/a"], [false, false]),
        (&["/bin1", "/ws/a", "/bin2"], [false, true]),
    ] {
        assert_eq!([1, 2].map(|port| reaches(&after(&policy, files), port)), expected, "{files:?}");
    }
}

#[test]
fn gits_credential_goes_to_its_helpers_and_not_to_what_else_it_runs() {
    let policies = ["/usr/bin/git", "/usr/bin/git*"].map(|entry| {
        Arc::new(compile(&format!("credentials: [{{ host: git.test, file: /key, programs: ['{entry}'] }}]")))
    });
    for (files, expected) in [
        (&["/usr/bin/curl"][..], 0),
        (&["/usr/bin/git", "/usr/lib/git-core/git-remote-http"], 1),
        (&["/usr/bin/sh", "/usr/lib/git-core/git", "/usr/lib/git-core/git-remote-http"], 1),
        (&["/usr/lib/git-core/git-remote-http"], 0),
        (&["/usr/bin/git", "/usr/bin/sh", "/usr/lib/git-core/git-remote-http"], 0),
    ] {
        let sent = policies.each_ref().map(|it| after(it, files).credentials_at("git.test", 443).count());
        assert_eq!(sent, [expected; 2], "{files:?}");
    }
}

#[test]
fn a_profile_does_not_open_to_all_what_the_policy_keeps_for_a_program() {
    let rule = "network: { allow: [{ host: github.com, programs: [/usr/bin/git] }] }";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{}profiles: [github]\n{rule}", super::HEAD)).unwrap();
    let policy = Arc::new(Compiled::new(crate::load_one(file.path()).unwrap()).unwrap());
    let (name, address) = ("github.com".to_owned(), [192, 175, 48, 1].into());
    let question = Question::ConnectByName { name, address, port: 443, protocol: Protocol::Tcp };
    let allows = |files| after(&policy, files).explain(&question, &[]).refusal.is_none();
    assert_eq!([allows(&["/usr/bin/git"]), allows(&["/usr/bin/curl"])], [true, false]);
}

#[test]
fn a_policy_takes_16_programs_and_a_process_descends_from_4() {
    let policy = Arc::new(compile(&numbered(16)));
    assert!(reaches(&after(&policy, &["/bin16"]), 16));
    check(&numbered(17), "21:7", "at most 16 different entries");
    let nested = after(&policy, &["/bin1", "/bin2", "/bin3", "/bin4", "/bin5"]);
    assert_eq!((1..=5).filter(|&port| reaches(&nested, port)).count(), 4);
}

#[test]
fn a_node_takes_512_programs() {
    let largest = Arc::new(compile(&numbered(16)));
    let mut policies = vec![largest; 32];
    Selection::new(&policies).unwrap();
    policies.push(Arc::new(compile(&numbered(1))));
    let message = Selection::new(&policies).map(drop).unwrap_err().to_string();
    assert!(message.contains("entries of `programs` together compile to over 512"), "{message}");
}

#[test]
fn a_rule_may_keep_one_more_protocol_for_a_program() {
    let rules = "network: { allow: [{ cidr: 10.0.0.1, protocol: tcp }, { cidr: 10.0.0.1, programs: [/a] }] }";
    assert_eq!(compile(rules).for_programs.len(), 1);
}

#[test]
fn programs_that_would_have_no_effect_are_an_error() {
    let script = tempfile::NamedTempFile::new().unwrap();
    fs::write(&script, "#!/bin/sh\n").unwrap();
    let of_script =
        format!("network: {{ allow: [{{ host: a.test, programs: [{}] }}] }}", script.path().display());
    for (body, cause) in [
        ("network: { allow: [{ host: a.test, programs: [git] }] }", "write the full path"),
        ("network: { allow: [{ host: a.test, programs: [] }] }", "matches nothing"),
        ("network: { deny: [{ host: a.test, programs: [/a] }] }", "`deny` applies to every program"),
        ("network: { allow: [{ cidr: 10.0.0.1, protocol: icmp, programs: [/a] }] }", "only for TCP and UDP"),
        (
            "network: { default: public, allow: [{ host: a.test, programs: [/a] }] }",
            "allows the same to every",
        ),
        (
            "network: { allow: [{ host: '*.a.test' }, { host: b.a.test, programs: [/a] }] }",
            "allows the same to every",
        ),
        (
            "network: { allow: [{ cidr: 10.0.0.0/8 }, { cidr: 10.0.0.1, programs: [/a] }] }",
            "allows the same to every",
        ),
        (
            "files: { write: [/a] }\ncredentials: [{ host: a.test, file: /key, programs: [/a/b] }]",
            "can write it",
        ),
        (
            "process: { exec: { deny: [/a] } }\nnetwork: { allow: [{ host: a.test, programs: [/a] }] }",
            "cannot run",
        ),
        (
            "network: { allow: [{ cidr: 0.0.0.0/0, ports: [443] }, { host: a.test, ports: [443], programs: [/a] }] }",
            "allows the same to every",
        ),
        (
            "network: { default: public, allow: [{ cidr: 0.0.0.0/0, programs: [/a] }] }",
            "allows the same to every",
        ),
        (
            "process: { exec: { allow: [/usr] } }\nnetwork: { allow: [{ host: a.test, programs: [/a] }] }",
            "cannot run",
        ),
        (&of_script, "it is a script"),
    ] {
        let message = try_compile(body).unwrap_err().to_string();
        assert!(message.starts_with("p.yaml:") && message.contains(cause), "{body}: {message}");
    }
}
