//! Host rules for the names in /etc/hosts.

use super::HEAD;
use crate::{Compiled, Protocol, Question, hosts_file::StaticHosts, parse};

const HOSTS: &str = "10.1.0.1 db.test DB2.test # web.test\n127.0.0.1 blocked.test\n0.0.0.0 ads.test\n\
                     93.184.0.1 public.test\n169.254.169.254 metadata.test\nnonsense\n";

fn compile(network: &str) -> Compiled {
    let policy = parse(&format!("{HEAD}network: {{ {network} }}"), "p.yaml").unwrap().remove(0);
    Compiled::build(policy, 0, |policy, _| StaticHosts::parse(HOSTS, policy)).unwrap()
}

/// The start of the rule that allows the connection.
fn allowed_by(policy: &Compiled, to: &str) -> Option<String> {
    let to: std::net::SocketAddr = to.parse().unwrap();
    let answer = policy
        .explain(&Question::Connect { address: to.ip(), port: to.port(), protocol: Protocol::Tcp }, &[]);
    answer.refusal.is_none().then(|| answer.rule.to_string())
}

#[test]
fn only_an_exact_name_opens_a_private_address_and_none_opens_a_forbidden_one() {
    for (network, to, expected) in [
        ("allow: [{ host: db2.test, ports: [5432] }]", "10.1.0.1:5432", true),
        ("allow: [{ host: db2.test, ports: [5432] }]", "10.1.0.1:22", false),
        ("allow: [host: web.test]", "10.1.0.1:80", false),
        ("allow: [host: '*.test']", "10.1.0.1:80", false),
        ("allow: [host: '*.test']", "93.184.0.1:80", true),
        ("allow: [host: '*.test'], deny: [host: public.test]", "93.184.0.1:80", false),
        ("allow: [{ host: db.test, within: [10.2.0.0/16] }]", "10.1.0.1:80", false),
        ("allow: [host: db.test], deny: [cidr: 10.0.0.0/8]", "10.1.0.1:80", false),
        ("allow: [{ host: db.test, paths: [/a] }, cidr: 10.1.0.1]", "10.1.0.1:80", false),
        ("allow: [{ host: metadata.test, within: [169.254.169.254] }]", "169.254.169.254:80", false),
        ("allow: [host: blocked.test, host: ads.test]", "127.0.0.1:80", false),
        ("allow: [{ host: blocked.test, ports: [80] }]", "127.0.0.1:80", true),
        ("allow: [{ host: localhost, ports: [8001] }]", "[::1]:8001", true),
    ] {
        assert_eq!(allowed_by(&compile(network), to).is_some(), expected, "{network}: {to}");
    }
}

#[test]
fn an_address_that_is_allowed_anyway_needs_no_server_name_and_any_other_does() {
    for (network, to, rule) in [
        ("allow: [host: db.test, cidr: 10.1.0.0/16]", "10.1.0.1:443", "network.allow: { cidr"),
        ("default: public, allow: [host: public.test]", "93.184.0.1:443", "network.default: public"),
        ("allow: [host: db.test]", "10.1.0.1:443", "network.allow: a `host` rule"),
    ] {
        assert!(allowed_by(&compile(network), to).unwrap().starts_with(rule), "{network}");
    }
    let (policy, to) = (compile("allow: [host: db.test]"), "10.1.0.1:443".parse().unwrap());
    assert_eq!(
        [Some("db.test"), None].map(|name| policy.upstream_verdict(name, to, &[]).allows()),
        [true, false]
    );
}
