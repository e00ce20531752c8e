//! Host rules give the verdicts that the manual specifies. No DNS lookups are made, and no packets are sent.

use std::net::IpAddr;

use agent_common::{
    files::Access,
    rule::Fixed,
    violation::Kind::{self, Metadata, NetworkOther, Private, Secret, Unlisted},
};
use proptest::{collection::vec, prelude::*, sample::select};

use super::{compile, seeded, try_compile};
use crate::{Compiled, InspectionLevel, Lookups, NodeAddress, Policy, Protocol, Question};

const PUBLIC: &str = "93.184.215.14";
const NODE: &str = "93.184.216.1";

fn with_rules(rules: &str) -> Compiled {
    compile(&format!("network: {{ resolvers: [10.0.0.53], {rules} }}"))
}

fn node() -> [NodeAddress; 1] {
    [NodeAddress::Own(NODE.parse().unwrap())]
}

fn connect(policy: &Compiled, name: &str, address: &str, port: u16) -> Option<Kind> {
    let (name, address) = (name.to_owned(), address.parse().unwrap());
    policy.explain(&Question::ConnectByName { name, address, port, protocol: Protocol::Tcp }, &node()).refusal
}

fn lookup(policy: &Compiled, name: &str) -> Option<Kind> {
    policy.explain(&Question::Lookup(name.to_owned()), &[]).refusal
}

#[test]
fn a_wildcard_covers_any_depth_and_neither_the_apex_nor_a_longer_label() {
    let policy = with_rules("allow: [{ host: '*.Example.ORG.' }, { host: pkg.test }]");
    let long = format!("{0}.{0}.{0}.example.org", "a".repeat(60));
    for name in ["a.example.org", "a.b.example.org", "pkg.test", &long] {
        assert_eq!(lookup(&policy, name), None, "{name}");
    }
    for name in
        ["example.org", "notexample.org", "a.example.org.test", "a.pkg.test", "apkg.test", "kg.test", "test"]
    {
        assert_eq!(lookup(&policy, name), Some(Unlisted), "{name}");
    }
}

#[test]
fn the_longest_name_matches_and_a_longer_one_does_not() {
    let name = format!("{0}.{0}", "a".repeat(63));
    let policy = with_rules(&format!("allow: [{{ host: {name} }}]"));
    assert_eq!([lookup(&policy, &name), lookup(&policy, &format!("b.{name}"))], [None, Some(Unlisted)]);
}

#[test]
fn a_name_opens_only_public_addresses_or_those_within_and_never_denied_ones_or_metadata() {
    let policy = with_rules(
        "allow: [{ host: a.test, ports: [443] }, { host: b.test, within: [10.0.0.0/8, 169.254.0.0/16, 169.254.169.254, 172.16.0.0/12] },
          { host: c.test, within: [0.0.0.0/0] }, { host: node.test, within: [93.184.216.1] }],
         deny: [{ cidr: 93.184.1.0/24 }, { cidr: 172.0.0.0/8 }]",
    );
    for (name, address, port, expected) in [
        ("a.test", PUBLIC, 443, None),
        ("a.test", "2606:2800::1", 443, None),
        ("a.test", PUBLIC, 80, Some(Unlisted)),
        ("a.test", "10.1.1.1", 443, Some(Private)),
        ("a.test", "127.0.0.1", 443, Some(Private)),
        ("a.test", "0.0.0.0", 443, Some(Private)),
        ("a.test", "64:ff9b::10.1.1.1", 443, Some(Private)),
        ("a.test", "169.254.169.254", 443, Some(Metadata)),
        ("a.test", "93.184.1.1", 443, Some(NetworkOther)),
        ("a.test", NODE, 443, Some(Unlisted)),
        ("b.test", "10.1.1.1", 22, None),
        ("b.test", PUBLIC, 22, Some(Unlisted)),
        ("b.test", "169.254.169.254", 80, Some(Metadata)),
        ("b.test", "172.16.0.1", 80, Some(Private)),
        ("c.test", "192.168.0.1", 80, Some(Private)),
        ("node.test", NODE, 80, None),
    ] {
        assert_eq!(connect(&policy, name, address, port), expected, "{name} at {address}:{port}");
        let by_proxy =
            policy.upstream_verdict(Some(name), (address.parse::<IpAddr>().unwrap(), port).into(), &node());
        assert_eq!(by_proxy.kind(), expected, "the proxy, for {name} at {address}:{port}");
    }
}

#[test]
fn an_allowlisted_name_with_a_search_suffix_may_be_queried_and_opens_nothing() {
    let policy = with_rules(
        "search: [corp.test, example.org], allow: [{ host: pkg.test }, { host: '*.example.org' }], deny: [{ host: pkg.test.example.org }]",
    );
    for name in ["pkg.test.corp.test", "a.example.org.corp.test"] {
        assert_eq!(
            [lookup(&policy, name), connect(&policy, name, PUBLIC, 443)],
            [None, Some(Unlisted)],
            "{name}"
        );
    }
    assert_eq!(connect(&policy, "a.example.org.example.org", PUBLIC, 443), None);
    assert_eq!(
        [lookup(&policy, "other.test.corp.test"), lookup(&policy, "pkg.test.example.org")],
        [Some(Unlisted), Some(NetworkOther)]
    );
    assert!(!policy.proxy_lookup_verdict("pkg.test.corp.test", 443).allows());
}

const GUARDED: &str = "network:
  resolvers: [10.0.0.53]
  allow:
    - { host: '*.example.org' }
    - { host: git.example.org, ports: [22] }
    - { host: git.example.org, ports: [443], methods: [get, HEAD] }
    - { host: git.example.org, ports: [443], methods: [POST], paths: [/team/*/git-upload-pack, /files/*] }
    - { host: sni.example.org, ports: [443], proxy: true }
    - { cidr: 127.0.0.1 }
credentials:
  - { host: api.example.org, file: /srv/keys/api }
  - { host: api.test, file: /srv/keys/api }";

#[test]
fn no_wildcard_bypasses_the_proxy() {
    let policy = compile(GUARDED);
    // A connection that needs inspection is allowed, as the kernel redirects it to the proxy.
    for (name, port, refusal, inspection_level) in [
        ("www.example.org", 443, None, Some(InspectionLevel::None)),
        ("git.example.org", 22, None, Some(InspectionLevel::None)),
        ("git.example.org", 443, None, Some(InspectionLevel::Requests)),
        ("git.example.org", 80, Some(Unlisted), None),
        ("sni.example.org", 443, None, Some(InspectionLevel::Name)),
        ("api.example.org", 443, None, Some(InspectionLevel::Requests)),
        ("api.example.org", 8443, Some(Unlisted), Some(InspectionLevel::None)),
        ("api.test", 443, None, Some(InspectionLevel::Requests)),
        ("api.test", 80, Some(Unlisted), None),
        ("other.test", 443, Some(Unlisted), None),
    ] {
        assert_eq!(connect(&policy, name, PUBLIC, port), refusal, "{name}:{port}");
        let passage =
            policy.proxy_lookup_verdict(name, port).allows().then(|| policy.inspection_level(name, port));
        assert_eq!(passage, inspection_level, "{name}:{port}");
    }
    assert_eq!(
        policy.explain(&Question::File("/srv/keys/api".into(), Access::Read), &[]).refusal,
        Some(Secret)
    );
}

#[test]
fn a_request_needs_one_rule_with_both_its_method_and_its_path() {
    let policy = compile(GUARDED);
    for (method, path, is_allowed) in [
        ("GET", "/", true),
        ("POST", "/team/a.git/git-upload-pack", true),
        ("POST", "/files/a%2Fb/c", true),
        ("POST", "/files/", false),
        ("POST", "/filesx/a", false),
        ("POST", "/team/a.git/git-receive-pack", false),
        ("POST", "/team/a%2Fhooks/git-upload-pack", false),
        ("POST", "/team/a%252Fhooks/git-upload-pack", false),
        ("PUT", "/files/a", false),
    ] {
        assert_eq!(
            policy.request_verdict("git.example.org", 443, method, path).allows(),
            is_allowed,
            "{method} {path}"
        );
    }
}

#[test]
fn the_remedy_for_a_request_says_if_it_would_replace_a_wildcards_rules() {
    let (host, method, path) = ("a.test".to_owned(), "PUT".to_owned(), "/a".to_owned());
    let answer = with_rules("allow: [{ host: '*.test', methods: [GET] }]")
        .explain(&Question::Request { host, port: 443, method, path }, &[]);
    assert!(answer.remedy.unwrap().ends_with("repeat for that host the rules of *.test, which it replaces"));
}

#[test]
fn a_secret_stays_hidden_when_kubernetes_swaps_its_directory() {
    let volume = tempfile::tempdir().unwrap();
    let volume = volume.path().canonicalize().unwrap();
    std::fs::create_dir(volume.join("..first"))
        .and_then(|()| std::fs::write(volume.join("..first/key"), ""))
        .unwrap();
    std::os::unix::fs::symlink("..first/key", volume.join("key")).unwrap();
    let policy = compile(&format!("credentials: [{{ host: a.test, file: {}/key }}]", volume.display()));
    let read = |name| policy.explain(&Question::File(volume.join(name), Access::Read), &[]).refusal;
    assert_eq!(
        ["key", "..first/key", "..second/key", "..second/other"].map(read),
        [Some(Secret), Some(Secret), Some(Secret), None]
    );
}

#[test]
fn the_proxy_does_not_reach_a_resolver_or_the_hosts_loopback() {
    let policy = compile(GUARDED);
    for (to, rule) in [
        ("10.0.0.53:53", Fixed::UnreadableQuery),
        ("127.0.0.1:9744", Fixed::ProxyLoopback),
        ("0.0.0.0:9744", Fixed::ProxyLoopback),
    ] {
        let verdict = policy.upstream_verdict(None, to.parse().unwrap(), &[]);
        assert_eq!((verdict.allows(), verdict.rule()), (false, rule.id()), "{to}");
    }
}

#[test]
fn an_upstream_proxy_may_resolve_only_a_listed_name_whose_address_no_rule_restricts() {
    for (rules, expected) in [
        ("allow: [{ host: a.test }]", true),
        ("allow: [{ host: a.test }], deny: [{ cidr: 192.0.2.0/24, ports: [22] }, { host: b.test }]", true),
        ("allow: [{ host: a.test }], deny: [{ cidr: 192.0.2.0/24 }]", false),
        ("allow: [{ host: a.test, within: [0.0.0.0/0] }]", false),
        ("allow: [{ host: a.test, ports: [80] }]", false),
        ("allow: [{ cidr: 0.0.0.0/0 }], lookups: any", false),
    ] {
        assert_eq!(with_rules(rules).allows_every_public_address("a.test", 443), expected, "{rules}");
    }
}

#[test]
fn policies_that_differ_only_for_the_proxy_have_different_keys() {
    let keys = [
        GUARDED.to_owned(),
        GUARDED.replace("HEAD", "PUT"),
        format!("{GUARDED}\n  - {{ host: api.test, file: /srv/keys/api, header: x }}"),
    ];
    assert_eq!(std::collections::BTreeSet::from(keys.map(|text| compile(&text).key())).len(), 3);
}

#[test]
fn what_cannot_be_enforced_as_written_is_refused_with_its_cause() {
    let allow = |rule: &str| format!("network: {{ allow: [{{ {rule} }}] }}");
    let credential = |more: &str| format!("credentials: [{{ host: a.test, file: /k, {more} }}]");
    for (text, cause) in [
        (allow("host: 10.0.0.1"), "give it as `cidr`"),
        (allow("host: 'https://a.test/'"), "no scheme, port or path"),
        (allow("host: 'a.test:443'"), "no scheme, port or path"),
        (allow("host: '*'"), "whole first label"),
        (allow("host: 'a*.test'"), "whole first label"),
        (allow("host: .a.test"), "whole first label"),
        (allow("host: bücher.test"), "`xn--` form"),
        (allow("host: a..test"), "labels of 1 to 63"),
        (allow(&format!("host: {0}.{0}.b", "a".repeat(63))), "at most 127"),
        (allow("host: a.test, cidr: 10.0.0.1"), "not both"),
        (allow("cidr: 10.0.0.1, methods: [GET]"), "need `host`"),
        (allow("host: a.test, methods: []"), "an empty list"),
        (allow("host: a.test, within: "), "an empty list"),
        (allow("host: a.test, methods: ['*']"), "one word"),
        (allow("host: a.test, paths: ['/v1*']"), "one whole component"),
        (allow("host: a.test, paths: ['/a?b=c']"), "not its query"),
        (allow("host: a.test, paths: [/a], proxy: false"), "only the proxy"),
        (
            allow("host: '*.test', methods: [GET] }, { host: a.test, ports: [443]"),
            "a rule that needs the proxy takes precedence",
        ),
        (allow(&format!("host: a.test, ports: {:?}", Vec::from_iter(1..=65))), "at most 64 ports"),
        (allow("host: a.test, proxy: true, protocol: udp"), "only tcp"),
        ("network: { default: public, allow: [{ host: a.test, proxy: true }] }".to_owned(), "by its address"),
        ("network: { default: public, deny: [{ host: a.test }] }".to_owned(), "by its address"),
        ("network: { deny: [{ host: a.test, ports: [80] }] }".to_owned(), "as a whole"),
        ("network: { allow: [{ host: a.test }], deny: [{ host: a.test }] }".to_owned(), "no effect"),
        (format!("network: {{ default: public }}\n{}", credential("")), "by its address"),
        (format!("{}\n{}", allow("host: a.test, ports: [80]"), credential("")), "do not open the port 443"),
        (credential("").replace("a.test", "'*.test'"), "exact name"),
        (credential("").replace("/k", "k"), "absolute path"),
        (credential("header: Host"), "cannot carry"),
        (credential("scheme: Bearer sk-pasted"), "one word"),
        (credential("scheme: Bearer, username: u"), "already means"),
        (credential("}, { host: a.test, file: /l"), "same header"),
    ] {
        let message = try_compile(&text).unwrap_err().to_string();
        assert!(
            message.starts_with("p.yaml:") && message.contains(cause) && !message.contains("sk-pasted"),
            "{text}: {message}"
        );
    }
}

#[test]
fn a_policy_takes_1024_host_rules_each_with_its_own_port() {
    let rules = |count| {
        format!(
            "allow: [{}]",
            (1..=count).map(|port| format!("{{ host: h{port}.test, ports: [{port}] }},")).collect::<String>()
        )
    };
    let policy = with_rules(&rules(1024));
    assert_eq!([1024, 1023].map(|port| connect(&policy, "h1024.test", PUBLIC, port)), [None, Some(Unlisted)]);
    assert!(
        try_compile(&format!("network: {{ {} }}", rules(1025)))
            .unwrap_err()
            .to_string()
            .contains("at most 1024 host rules")
    );
}

#[test]
fn a_run_that_was_stored_before_host_rules_existed_keeps_its_lookups() {
    let stored = r#"{"name":"run","source":"p.yaml","position":null,"priority":0,
        "modes":{"files":"enforce","network":"enforce","process":"enforce"},"selectors":[],"paths":[],"presets":[],
        "abstract_names":[],"default":"deny","allow":[],"deny":[],"resolvers":{"Auto":{"line":3,"column":5}},
        "ptrace":"deny","mount":"deny","max_processes":1024,"forks_per_second":2000}"#;
    let policy: Policy = serde_json::from_str(stored).unwrap();
    assert_eq!(policy.lookups, Lookups::Any);
    assert_eq!(lookup(&Compiled::new(policy).unwrap(), "any.test"), None);
}

const PATTERNS: [&str; 7] =
    ["*.test", "a.test", "*.a.test", "b.a.test", "*.b.a.test", "b.test", "a.b.a.test"];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn rules_add_up_as_far_as_the_nearest_denial(
        allowed in vec((select(&PATTERNS[..]), 1..4_u16), 0..6),
        denied in vec(select(&PATTERNS[..]), 0..3),
        name in select(&["test", "a.test", "c.test", "b.a.test", "c.a.test", "a.b.a.test", "c.b.a.test", "c.b.test"][..]),
        port in 1..4_u16,
    ) {
        let allowed: Vec<_> = allowed.into_iter().filter(|(pattern, _)| !denied.contains(pattern)).collect();
        let allow: String = allowed.iter().map(|(host, port)| format!("{{ host: '{host}', ports: [{port}] }},")).collect();
        let deny: String = denied.iter().map(|host| format!("{{ host: '{host}' }},")).collect();
        let closeness = |pattern: &str| match pattern.strip_prefix('*') {
            Some(end) => name.ends_with(end).then_some(end.len()),
            None => (pattern == name).then_some(usize::MAX),
        };
        let nearest_denial = denied.iter().filter_map(|pattern| closeness(pattern)).max();
        let expected = allowed.iter().any(|&(pattern, own)| own == port && closeness(pattern) > nearest_denial);
        let policy = with_rules(&format!("allow: [{allow}], deny: [{deny}]"));
        prop_assert_eq!(connect(&policy, name, PUBLIC, port).is_none(), expected);
    }
}

#[test]
fn the_remedy_for_an_unknown_name_server_makes_it_a_resolver_and_keeps_the_hosts() {
    let server: IpAddr = "1.0.0.1".parse().unwrap();
    let question = Question::Connect { address: server, port: 53, protocol: Protocol::Udp };
    for (resolvers, expected) in [("", r#"[auto, "1.0.0.1"]"#), ("resolvers: [10.0.0.53],", r#"["1.0.0.1"]"#)]
    {
        let policy = compile(&format!("network: {{ {resolvers} allow: [host: a.test] }}"));
        let remedy = policy.explain(&question, &[]).remedy.unwrap();
        assert_eq!(remedy, format!("add network: {{ resolvers: {expected} }}, if you trust that DNS server"));
        let remedied = compile(&format!("network: {{ resolvers: {expected}, allow: [host: a.test] }}"));
        assert!(remedied.explain(&question, &[]).refusal.is_none());
        assert!(remedied.resolution.addresses.contains(&server));
    }
}

#[test]
fn a_name_service_is_refused_quietly_and_without_a_remedy_unless_the_policy_lists_it() {
    let ask = |body: &str, socket: &str| compile(body).explain(&Question::Socket(socket.to_owned()), &[]);
    for socket in
        ["/run/systemd/resolve/io.systemd.Resolve", "/run/nscd/socket", "/run/systemd/userdb/io.systemd.Home"]
    {
        let answer = ask("", socket);
        assert_eq!((answer.refusal, answer.remedy), (Some(Kind::SocketProbe), None), "{socket}");
        for listed in [socket, "/run"] {
            assert_eq!(ask(&format!("network: {{ unixSockets: [{listed}] }}"), socket).refusal, None);
        }
    }
    assert_eq!(ask("", "/run/systemd/resolve/io.systemd.Resolve.Monitor").refusal, Some(Kind::UnixSocket));

    let warnings = |listed: &str| {
        let policy = with_rules(&format!("allow: [host: a.test], unixSockets: [{listed}]")).policy;
        String::from_iter(policy.warnings(false).iter().map(ToString::to_string))
    };
    assert!(warnings("/run/nscd").contains("opens /run/nscd/socket, through which"));
    assert_eq!(warnings("/run/systemd/userdb"), "");
}

#[test]
fn names_have_the_same_rules_only_under_one_most_specific_pattern() {
    let policy =
        compile("network: { allow: [{ host: '*.a.test', paths: [/v1] }, { host: b.a.test, paths: [/v2] }] }");
    let pairs = [("x.a.test", "y.a.test"), ("x.a.test", "b.a.test"), ("unlisted.test", "unlisted.test")];
    assert_eq!(pairs.map(|(name, other)| policy.has_same_rules(name, other)), [true, false, false]);
}
