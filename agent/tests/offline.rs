//! The commands that need no root and no kernel, through the real binary.

#![cfg(test)]

use std::{fs, process::Command};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

/// The exit code, and both streams together.
fn paddock(arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_paddock"));
    let output = command.current_dir(EXAMPLES).args(arguments.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_example_is_valid() {
    let (code, output) = paddock("check . kubernetes");
    assert_eq!(code, 0, "{output}");
    for directory in [".", "kubernetes"] {
        for file in fs::read_dir(format!("{EXAMPLES}/{directory}"))
            .unwrap()
            .flatten()
            .filter(|file| file.path().is_file())
        {
            let is_valid =
                |line: &str| line.contains(file.file_name().to_str().unwrap()) && line.ends_with("is valid");
            assert!(output.lines().any(is_valid), "{output}");
        }
    }
}

#[test]
fn the_manuals_policies_are_valid() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let sections = ["getting-started", "guides", "reference"].map(|name| root.join("docs").join(name));
    let pages = sections.iter().flat_map(|it| fs::read_dir(it).unwrap()).map(|entry| entry.unwrap().path());
    let text =
        String::from_iter(pages.chain([root.join("README.md")]).map(|it| fs::read_to_string(it).unwrap()));
    let blocks = text.split("```").filter_map(|block| block.strip_prefix("yaml\n"));
    let policies =
        Vec::from_iter(blocks.filter(|it| it.contains("version: 1") || it.contains("SandboxPolicy")));
    assert!(policies.len() > 10, "{policies:?}");
    for policy in policies {
        fs::write(&file, policy).unwrap();
        let (code, output) = paddock(&format!("check {}", file.path().display()));
        assert_eq!(code, 0, "{policy}{output}");
    }
}

#[test]
fn check_warns_of_a_command_that_would_not_run_here() {
    let file = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    fs::write(&file, "version: 1\nname: a\ncredentials: [{ host: a.test, command: [sh] }]").unwrap();
    let (code, output) = paddock(&format!("check {}", file.path().display()));
    assert!(code == 0 && output.contains(":3:15: policy a: `command` runs as root"), "{output}");
}

#[test]
fn check_reports_each_file_and_exits_2_if_one_is_wrong() {
    let wrong = tempfile::NamedTempFile::new().unwrap();
    fs::write(&wrong, "version: 1\nname: a\nnetwork:\n  default: open\n").unwrap();
    let (code, output) = paddock(&format!("check {} offline.yaml missing.yaml", wrong.path().display()));
    assert_eq!(code, 2);
    for part in
        [&format!("{}:4:12: ", wrong.path().display()), "offline is valid", "missing.yaml: cannot read it"]
    {
        assert!(output.contains(part), "{part:?} is not in {output}");
    }
}

#[test]
fn a_path_through_a_symlink_is_reported_with_its_real_path() {
    let directory = tempfile::tempdir().unwrap();
    let (link, file) = (directory.path().join("link"), directory.path().join("p.yaml"));
    std::os::unix::fs::symlink("/usr", &link).unwrap();
    fs::write(&file, format!("version: 1\nname: a\nfiles:\n  secret: [{}/key]\n", link.display())).unwrap();
    let (code, output) = paddock(&format!("check {}", file.display()));
    assert!(
        code == 0 && output.contains("p.yaml:4:12: ") && output.contains("resolves to \"/usr\""),
        "{output}"
    );
}

#[test]
fn explain_checks_a_write_through_a_dangling_symlink_by_the_file_that_it_would_create() {
    let directory = tempfile::tempdir().unwrap();
    let explain = |name: &str, target: &str| {
        let link = directory.path().join(name);
        std::os::unix::fs::symlink(target, &link).unwrap();
        paddock(&format!("explain --policy coding-agent.yaml write {}", link.display()))
    };
    let (code, output) = explain("dangling", "/opt/missing/new");
    assert!(code == 1 && output.starts_with("denied: write /opt/missing/new\n"), "{output}");
    let (code, output) = explain("loop", "loop");
    assert!(code == 2 && output.contains("too many symlinks"), "{output}");
}

#[test]
fn a_closed_output_does_not_turn_a_denial_into_success() {
    let closed = std::io::pipe().unwrap().1;
    let mut command = Command::new(env!("CARGO_BIN_EXE_paddock"));
    command
        .current_dir(EXAMPLES)
        .args(["explain", "--policy", "offline.yaml", "write", "/opt/a"])
        .stdout(closed);
    assert_eq!(command.output().unwrap().status.code(), Some(1));
}

#[test]
fn explain_gives_the_verdict_its_rule_and_the_remedy() {
    for (question, code, answer) in [
        (
            "write /workspace/src/a.rs",
            0,
            "allowed: write /workspace/src/a.rs\n  rule: files.write: /workspace\n",
        ),
        (
            "connect 10.20.0.5:5432",
            0,
            "rule: network.allow: { cidr: 10.20.0.5/32, ports: [5432], protocol: tcp }",
        ),
        ("connect 10.20.0.5:5432 --protocol udp", 1, "rule: built-in: 10.0.0.0/8 (private)"),
        ("connect 169.254.169.254:80", 1, "reason: metadata"),
        ("write /workspace/../opt/a", 1, "denied: write /opt/a\n"),
        ("write /opt/a", 1, "to allow it, add files: { write: [\"/opt/a\"] }"),
        ("write /opt/a*b/c", 1, "to allow it, add files: { write: [\"/opt\"] }"),
        ("write /workspace/deploy/a", 1, "to allow it, remove /workspace/deploy from files.readOnly"),
        ("write /dev/stdout", 0, "allowed: write /dev/stdout\n"),
        ("read /dev/stdin", 0, "allowed: read /dev/stdin\n"),
        ("read /workspace/a/.env", 1, "rule: files.secret: **/.env"),
        ("read /home/u/.ssh/id", 1, "to allow it, keep private keys outside: load the key into ssh-agent"),
        ("connect example.org", 2, "neither ADDR:PORT nor HOST:PORT"),
    ] {
        let (actual, output) = paddock(&format!("explain --policy coding-agent.yaml {question}"));
        assert!(actual == code && output.contains(answer), "{question}: exit {actual}, {output}");
    }
    assert_eq!(paddock("explain --policy missing.yaml read /a").0, 2);
    assert!(paddock("explain --policy audit-first.yaml write /opt/a").1.contains("recorded and not stopped"));
}

#[test]
fn explain_answers_for_dns_names_and_requests() {
    for (question, code, answer) in [
        (
            "lookup A.Mirror.example.org.",
            0,
            r#"rule: network.allow: { host: "*.mirror.example.org", ports: [443] }"#,
        ),
        ("lookup mirror.example.org", 1, r#"add network: { allow: [{ host: "mirror.example.org" }] }"#),
        ("lookup 10.0.0.1", 2, "not a host name"),
        ("connect a.mirror.example.org:443", 0, "at a public address"),
        ("connect a.mirror.example.org:443 --address 10.0.0.1", 1, "reason: private"),
        ("connect api.example.org:443", 0, "methods: [POST]"),
        ("connect api.example.org:443 --protocol udp", 1, "only through the proxy"),
        ("request post https://api.example.org/v1/messages?stream=1", 0, "methods: [POST]"),
        ("request POST https://api.example.org/v1/messages", 0, " from /etc/paddock/secrets/"),
        ("request POST https://api.example.org/v1/messages/../keys", 1, r#"paths: ["/v1/keys"]"#),
        ("request GET http://git.example.org/team/project.git", 1, "network.default: deny"),
        ("request GET git.example.org", 2, "must start with"),
    ] {
        let (actual, output) = paddock(&format!("explain --policy api-key.yaml {question}"));
        assert!(actual == code && output.contains(answer), "{question}: exit {actual}, {output}");
    }
}

#[test]
fn resolvers_that_no_rule_lets_answer_get_a_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (more, is_warned) in [("", true), (", lookups: any", false), (", allow: [host: a.test]", false)] {
        fs::write(&file, format!("version: 1\nname: a\nnetwork: {{ resolvers: [10.0.0.53]{more} }}"))
            .unwrap();
        let (code, output) = paddock(&format!("check {}", file.path().display()));
        assert_eq!((code, output.contains("every DNS query is refused")), (0, is_warned), "{output}");
    }
}

#[test]
fn the_published_schema_is_what_the_types_give() {
    let (code, schema) = paddock("schema");
    assert!(
        code == 0 && schema == include_str!("../../docs/policy.schema.json"),
        "run `cargo run -- schema >docs/policy.schema.json`"
    );
}

#[test]
fn the_charts_resource_is_what_the_types_give() {
    let (code, definition) = paddock("schema --crd");
    assert!(
        code == 0 && definition == include_str!("../../deploy/chart/files/crd.json"),
        "run `cargo run -- schema --crd >deploy/chart/files/crd.json`, and `cargo xtask generate`"
    );
}

#[test]
fn explain_says_when_its_answer_holds_only_in_a_containers_layer() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&policy, "{ version: 1, name: a, files: { containerLayer: writable, write: [/ws] } }").unwrap();
    let explain =
        |question| paddock(&format!("explain --policy {} write {question}", policy.path().display()));
    let (code, output) = explain("/usr/new");
    assert!(
        code == 0 && output.contains("rule: files.containerLayer: writable\n  only in a container's layer"),
        "{output}"
    );
    assert_eq!(explain("/ws/new"), (0, "allowed: write /ws/new\n  rule: files.write: /ws\n".to_owned()));
    assert_eq!([explain("/usr/new --volume").0, explain("/etc/hosts").0], [1, 1]);
}
