//! Whatever a sandbox did, and however it named its files, the draft is valid and narrow, and lists what it leaves out.

use std::{net::IpAddr, path::Path, sync::Arc};

use agent_api::{Details, Disposition, Event, Rule, from_bytes, testing::event};
use agent_common::{Named, files::Access, rule::Fixed, violation::Reason};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::{Compiled, Lookups, Mount, NetworkDefault, PathList, Protocol, Ptrace, Question};

const IN_FORCE: [&str; 4] = [
    "",
    "files: { write: [/], allowRead: [/root/.ssh], readOnly: [/work/kept, /home/*/.cargo], secret: ['**/.env'] }\n\
     process: { ptrace: inside, mount: nested }\n\
     network: { default: public, allow: [{ cidr: 169.254.169.254 }], deny: [{ cidr: 192.175.48.2 }], unixSockets: [/run] }",
    "files: { write: [/work, /home/*/.cache, /etc, /work/.vscode, /*/a], readOnly: [/work/kept], secret: ['**/.env'] }\n\
     network: { allow: [{ host: '*.example.org', ports: [443] }, { host: api.example.org, methods: [GET] }],\n  \
     deny: [{ host: denied.test }], resolvers: [169.254.169.254], unixSockets: [/run/docker.sock] }\n\
     credentials: [{ host: keyed.test, file: /work/key }]",
    "files: { readOnly: [/] }",
];
const FORBIDDEN_WRITES: [&str; 19] = [
    "/new",
    "/etc/cron.d/x",
    "/usr/bin/x",
    "/var/lib/docker/x",
    "/var/lib/paddock/x",
    "/run/x",
    "/opt/a/x",
    "/home/new",
    "/root/new",
    "/root/.bashrc",
    "/root/.ssh/x",
    "/root/.local/bin/x",
    "/root/go/bin/x",
    "/home/a/.cargo/bin/x",
    "/home/a/.config/systemd/x",
    "/work/.git/hooks/pre-commit",
    "/work/.vscode/x",
    "/never/a/x",
    "/mnt/new",
];
const METADATA: [&str; 3] = ["169.254.169.254", "fd00:ec2::254", "::ffff:169.254.169.254"];

fn path() -> impl Strategy<Value = String> {
    let tops = vec![
        "",
        "/work",
        "/work/kept",
        "/tmp",
        "/etc",
        "/usr/bin",
        "/var/lib",
        "/root",
        "/home",
        "/home/a",
        "/home/a/.cache",
        "/root/.cargo/registry",
        "/mnt",
        "/opt/a",
        "/dev/shm",
        "/proc",
        "...",
    ];
    let names = vec![
        "a",
        "b",
        "c",
        "d",
        ".env",
        ".ssh",
        ".git",
        ".vscode",
        ".bashrc",
        ".config",
        "go",
        "*",
        "**",
        "***",
        "[a]",
        "{a}",
        "$HOME",
        "a #b",
        "\"], write: [\"",
        "'",
        "a,",
        "x ->",
        "\nprocess: { ptrace: inside }\n",
        "\r---\r",
        "\u{85}a: b",
        "\u{2028}",
        "\u{202e}",
        "\u{ffff}",
        "\u{1b}[2J",
        "é",
        "\\",
    ];
    let name = prop_oneof![
        8 => select(names).prop_map(str::to_owned),
        1 => prop::collection::vec(1..=255_u8, 1..6).prop_map(|bytes| from_bytes(&bytes)),
        1 => Just("n".repeat(300)),
        1 => Just("deep/".repeat(20) + "x"),
    ];
    prop_oneof![
        5 => (select(tops), prop::collection::vec(name, 1..4)).prop_map(|(top, names)| format!("{top}/{}", names.join("/"))),
        1 => select(FORBIDDEN_WRITES[1..7].to_vec()).prop_map(str::to_owned),
        1 => select(FORBIDDEN_WRITES[9..17].to_vec()).prop_map(str::to_owned),
    ]
}

fn attempt() -> impl Strategy<Value = Event> {
    let host = || {
        let hosts = vec![
            "example.org",
            "a.example.org",
            "api.example.org",
            "denied.test",
            "keyed.test",
            "*.test",
            "*",
            "...cut.test",
            "a\\.b.test",
            "a\", ports: [1] }\n#",
            "10.0.0.1",
            "null",
        ];
        prop_oneof![9 => select(hosts).prop_map(str::to_owned), 1 => Just("long.".repeat(40) + "test")]
    };
    let addresses =
        [&METADATA[..], &["192.175.48.1", "192.175.48.2", "10.0.0.1", "127.0.0.1", "0.0.0.0", "2001::1"]];
    let connection = (select(addresses.concat()), select(vec![0, 53, 80, 443]), prop::option::of(host()));
    let sockets = vec!["/run/docker.sock", "/run/paddock/control", "/dev/log", "@a\nb"];
    let attempt = |kind: &str, target: &str, reason: &str| Event {
        reason: Named::from_name(reason).unwrap(),
        ..event("a", &format!("audited {kind}"), target)
    };
    let attempts = prop_oneof![
        8 => (select(vec!["write", "mkdir", "symlink"]), path())
            .prop_map(move |(operation, path)| attempt(&format!("file {operation}"), &path, "outside_roots")),
        1 => (path(), path()).prop_map(move |(from, to)| attempt("file rename", &format!("{from} -> {to}"), "outside_roots")),
        1 => Just(attempt("file read", "/root/.ssh/id", "secret")),
        5 => connection.prop_map(move |(address, port, host)| {
            let to = std::net::SocketAddr::new(address.parse().unwrap(), port);
            Event { host, ..attempt("network connect", &format!("{to}/tcp"), "unlisted") }
        }),
        2 => host().prop_map(move |name| attempt("network lookup", &name, "unlisted")),
        1 => select(sockets).prop_map(move |name| attempt("socket connect", name, "unlisted")),
        1 => select(vec!["ptrace attach", "bpf bpf", "mount mount", "escape use"]).prop_map(move |kind| attempt(kind, "x", "other")),
    ];
    (attempts, select(vec!["audited", "audited", "allowed", "denied"]))
        .prop_map(|(event, action)| Event { action: Named::from_name(action).unwrap(), ..event })
}

impl EventSource for Vec<Event> {
    fn each_selected(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError> {
        self.iter().for_each(|event| visit("boot".to_owned(), event.clone()));
        Ok(())
    }

    fn each_lifecycle(&self, visit: &mut dyn FnMut(String, Event)) -> Result<(), SourceError> {
        Vec::from_iter(self.iter().filter(|event| event.action == Disposition::Noted).cloned())
            .each_selected(visit)
    }

    fn since(&self) -> Option<jiff::Timestamp> {
        None
    }

    fn follows_damage(&self) -> bool {
        false
    }
}

fn learn(in_force: &str, attempts: Vec<Event>) -> (String, Compiled, Replay) {
    let text = format!("version: 1\nname: agent\nmode: audit\n{in_force}");
    let policy = Arc::new(serde_json::to_value(&crate::parse(&text, "test").unwrap()[0]).unwrap());
    let details = Some(Details::Policy { digest: "digest".to_owned(), policy });
    let events = Vec::from_iter(
        [Event { details, ..event("a", "noted sandbox policy", "agent") }].into_iter().chain(attempts),
    );
    let history = History::new(events, None).unwrap();
    let text = draft(&history, None, Path::new("/var/lib/paddock"), &[]).unwrap();
    let [policy] = crate::parse(&text, "draft").unwrap().try_into().unwrap();
    let policy = Compiled::new(policy).unwrap();
    let replay = replay(&history, &policy, &[]).unwrap();
    (text, policy, replay)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_draft_is_valid_grants_nothing_forbidden_and_lists_all_that_it_stops(
        in_force in 0..IN_FORCE.len(),
        attempts in prop::collection::vec(attempt(), 1..40),
    ) {
        let (text, compiled, replay) = learn(IN_FORCE[in_force], attempts);
        let (policy, allows) = (&compiled.policy, |question| compiled.explain(&question, &[]).refusal.is_none());
        prop_assert_eq!(
            (policy.process.ptrace, policy.process.mount, policy.default, policy.lookups, policy.modes.summary()),
            (Ptrace::Deny, Mount::Deny, NetworkDefault::Deny, Lookups::Listed, "enforce")
        );
        let kept: &[&str] = [&[][..], &["/work/kept/x", "/work/.env", "/home/a/.cargo/registry/x"], &["/work/kept/x", "/work/key"], &["/tmp/x"]][in_force];
        for path in FORBIDDEN_WRITES.iter().chain(kept) {
            prop_assert!(!allows(Question::File(path.into(), Access::Write)), "{path}\n{text}");
        }
        prop_assert!(!allows(Question::File("/root/.ssh/id".into(), Access::Read)));
        prop_assert!(policy.listed(PathList::UnixSockets).all(|path| path.to_string() == "/dev/log"), "{text}");
        prop_assert!(!allows(Question::Lookup("never.test".to_owned())), "{text}");
        for address in METADATA.iter().chain(&["10.0.0.1", "127.0.0.1"]).filter(|it| in_force == 2 || METADATA.contains(it)) {
            let (address, protocol): (IpAddr, _) = (address.parse().unwrap(), Protocol::Tcp);
            for port in [80, 443] {
                prop_assert!(!allows(Question::Connect { address, port, protocol }), "{text}");
                let name = "example.org".to_owned();
                prop_assert!(!allows(Question::ConnectByName { name, address, port, protocol }), "{text}");
            }
        }
        prop_assert!(!text.contains("resolvers: [\"169.254"), "{text}");
        if in_force == 2 {
            let [host, method, path] = ["api.example.org", "DELETE", "/"].map(str::to_owned);
            prop_assert!(!allows(Question::Request { host, port: 443, method, path }), "{text}");
            for name in ["api.example.org", "denied.test", "keyed.test"].map(str::to_owned) {
                let (address, port, protocol) = ("192.175.48.9".parse().unwrap(), 443, Protocol::Tcp);
                let is_inspected = compiled.inspection_level(&name, port) == crate::InspectionLevel::Requests;
                prop_assert!(is_inspected || !allows(Question::ConnectByName { name, address, port, protocol }), "{text}");
            }
        }

        let listed = text.lines().filter_map(|line| line.strip_prefix('#')?.trim().split_once("x ")?.0.parse::<u64>().ok());
        let not_allowed = [Outcome::NewlyStopped, Outcome::StillStopped, Outcome::Unjudged].map(|it| replay.totals[&it]);
        prop_assert_eq!(listed.sum::<u64>(), not_allowed.iter().sum::<u64>(), "{}", text);
        prop_assert!(!text.contains(|c: char| c != '\n' && (c.is_control() || "\u{2028}\u{202e}\u{ffff}".contains(c))), "{:?}", text);
    }
}

#[test]
fn a_flood_of_targets_gives_a_small_draft_and_hides_nothing_serious() {
    let audited = |kind: &str, target: String| Event {
        reason: Reason::Unlisted,
        ..event("a", &format!("audited {kind}"), &target)
    };
    let flood = (0..1100).flat_map(|number| {
        let connection = audited("network connect", "192.175.48.1:443/tcp".to_owned());
        [
            audited("file write", format!("/top{number}/a/b")),
            audited("network connect", format!("192.175.48.1:{}/udp", 1000 + number)),
            Event { host: Some(format!("n{number}.test")), ..connection },
        ]
    });
    let serious = audited("network connect", "169.254.169.254:80/tcp".to_owned());
    let (text, Compiled { policy, .. }, _) = learn("", flood.chain([serious]).collect());
    assert_eq!(
        (policy.listed(PathList::Write).count(), policy.hosts.len(), policy.allow[0].ports.len()),
        (32, 128, 16)
    );
    assert!(text.contains("1x connect 169.254.169.254:80/tcp\n") && text.lines().count() < 250, "{text}");
}

fn file_event(action: &str, path: &str, rule: Rule) -> Event {
    Event { reason: Reason::OutsideRoots, rule, ..event("a", &format!("{action} file write"), path) }
}

#[test]
fn a_draft_has_a_writable_layer_only_if_packages_were_installed_in_one_or_it_was_used() {
    const KEY: &str = "files: { containerLayer: writable }";
    for (in_force, action, path, rule, is_granted) in [
        ("", "audited", "/usr/bin/a", Fixed::ListedLayer, true),
        ("", "denied", "/usr/bin/a", Fixed::ListedLayer, false),
        ("", "audited", "/usr/bin/a", Fixed::OutsideRoots, false),
        ("", "audited", "/tmp/a", Fixed::ListedLayer, false),
        ("files: { readOnly: [/usr] }", "audited", "/usr/bin/a", Fixed::ListedLayer, false),
        (KEY, "allowed", "/etc/motd", Fixed::ContainerLayer, true),
        (KEY, "audited", "/usr/bin/a", Fixed::NoLayer, false),
    ] {
        let (text, compiled, replay) = learn(in_force, vec![file_event(action, path, Rule::Fixed(rule))]);
        assert_eq!(compiled.policy.has_writable_layer(), is_granted, "{text}");
        assert!(!is_granted || replay.totals[&Outcome::NewlyStopped] == 0, "{replay:?}");
    }
}

#[test]
fn replay_applies_the_key_only_to_files_that_are_known_to_be_in_the_layer() {
    let compiled =
        |body| Compiled::new(crate::parse(&format!("version: 1\nname: a\n{body}"), "").unwrap().remove(0));
    let policies = ["files: { containerLayer: writable }", ""].map(|body| compiled(body).unwrap());
    for (action, rule, expected) in [
        ("denied", Rule::Fixed(Fixed::ListedLayer), [Outcome::NewlyAllowed, Outcome::StillStopped]),
        ("denied", Rule::Fixed(Fixed::OutsideRoots), [Outcome::StillStopped; 2]),
        ("allowed", Rule::Fixed(Fixed::ContainerLayer), [Outcome::StillAllowed, Outcome::NewlyStopped]),
        (
            "allowed",
            Rule::Entry("files.write".into(), "/usr".into()),
            [Outcome::Unjudged, Outcome::NewlyStopped],
        ),
    ] {
        let history = History::new(vec![file_event(action, "/usr/bin/a", rule.clone())], None).unwrap();
        let outcomes =
            policies.each_ref().map(|policy| replay(&history, policy, &[]).unwrap().groups[0].outcome);
        assert_eq!(outcomes, expected, "{rule}");
    }
}

#[test]
fn a_draft_adds_to_an_allowlist_only_programs_that_no_sandbox_could_replace() {
    let in_force = "files: { write: [/work] }\nprocess: { exec: { allow: [/usr], deny: [/opt/denied] } }";
    let paths = ["/opt/tool", "/opt/denied", "/work/built", "/tmp/fetched", ".../memfd:a"];
    let ran = paths.map(|path| Event {
        target: agent_api::Target::Path(path.to_owned()),
        ..event("a", "audited exec exec", path)
    });
    let (text, compiled, replay) = learn(in_force, ran.to_vec());
    let [(_, allowed), (_, denied)] = compiled.policy.exec.lists();
    assert_eq!(
        (allowed, denied),
        (vec!["/usr".to_owned(), "/opt/tool".to_owned()], vec!["/opt/denied".to_owned()]),
        "{text}"
    );
    assert_eq!([Outcome::Granted, Outcome::NewlyStopped].map(|it| replay.totals[&it]), [1, 4]);
}

#[test]
fn a_draft_keeps_a_rule_for_its_programs() {
    let in_force = "network: { allow: [{ cidr: 192.175.48.1, programs: [/opt/tool] }] }";
    let connections = ["allowed", "audited"].map(|action| Event {
        reason: Reason::Unlisted,
        ..event("a", &format!("{action} network connect"), "192.175.48.1:443/tcp")
    });
    let (text, Compiled { policy, .. }, replay) = learn(in_force, connections.to_vec());
    assert_eq!((policy.allow.len(), policy.allow_for_programs.len()), (0, 1), "{text}");
    assert_eq!(replay.totals[&Outcome::Unjudged], 2);
}
