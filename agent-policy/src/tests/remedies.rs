//! Remedies that would give away a boundary, or would not work the next time. The scenarios apply the others.

use agent_common::files::Access;

use super::compile;
use crate::{Protocol, Question};

#[test]
fn no_rule_is_suggested_for_a_private_key_the_metadata_service_or_a_socket_that_controls_the_host() {
    let read = |path: &str| Question::File(path.into(), Access::Read);
    let policy = compile("");
    for (question, is_rule) in [
        (read("/home/a/.ssh/id_ed25519"), false),
        (read("/home/a/.ssh/work"), false),
        (read("/home/a/.gnupg/private-keys-v1.d/a.key"), false),
        (read("/etc/ssh/ssh_host_rsa_key"), false),
        (
            Question::Connect { address: [169, 254, 169, 254].into(), port: 80, protocol: Protocol::Tcp },
            false,
        ),
        (Question::Socket("/run/docker.sock".into()), false),
        (Question::Socket("/run/paddock/control.sock".into()), false),
        (Question::Socket("/run/user/1000/bus".into()), false),
        (Question::Socket("/run/systemd/resolve/io.systemd.Resolve".into()), false),
        (read("/home/a/.ssh/known_hosts"), true),
        (Question::Socket("/run/postgresql/.s.PGSQL.5432".into()), true),
    ] {
        let answer = policy.explain(&question, &[]);
        assert!(answer.refusal.is_some());
        assert_eq!(answer.remedy.as_ref().is_some_and(|it| it.starts_with("add ")), is_rule, "{answer:?}");
    }
}

#[test]
fn a_listed_host_at_a_private_address_gets_within_and_keeps_its_paths() {
    let policy = compile("network: { allow: [{ host: a.test, paths: [/v1] }, host: b.test] }");
    for (name, expected) in [
        ("a.test", r#"{ host: "a.test", ports: [443], within: ["10.0.0.5/32"], paths: ["/v1"] }"#),
        ("b.test", r#"{ host: "b.test", ports: [443], protocol: tcp, within: ["10.0.0.5/32"] }"#),
    ] {
        let (address, port, protocol) = ([10, 0, 0, 5].into(), 443, Protocol::Tcp);
        let remedy = policy
            .explain(&Question::ConnectByName { name: name.into(), address, port, protocol }, &[])
            .remedy;
        assert_eq!(remedy.unwrap(), format!("add network: {{ allow: [{expected}] }}"));
    }
}

#[test]
fn sshs_public_files_are_readable_only_where_ssh_is_allowed() {
    for (network, expected) in [
        ("allow: [{ host: a.test, ports: [22] }]", true),
        ("allow: [host: a.test], unixSockets: [/run/agent]", true),
        ("allow: [host: a.test]", false),
    ] {
        let policy = compile(&format!("network: {{ {network} }}"));
        let may = |name, access| {
            policy
                .explain(&Question::File(format!("/root/.ssh/{name}").into(), access), &[])
                .refusal
                .is_none()
        };
        assert_eq!(
            ["known_hosts", "id_rsa.pub", "id_rsa"].map(|name| may(name, Access::Read)),
            [expected, expected, false]
        );
        assert!(!may("known_hosts", Access::Write));
    }
}
