//! `learn` and `replay` through the real binary, on journals that the tests write.

#![cfg(test)]

use std::{fs, process::Command, sync::Arc};

use agent_api::{Event, Rule};
use agent_common::rule::Fixed;
use agent_journal::{Journal, Limits};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::TempDir;

const AUDIT: &str = "mode: audit\nmatch: [{ cgroup: /jobs/* }]";

struct Node(TempDir);

/// `description` is the action, the control, the operation, the reason and the target. `more` replaces other fields.
fn event(description: &str, more: Value) -> Value {
    let [action, control, operation, reason, target] =
        Vec::from_iter(description.splitn(5, ' ')).try_into().unwrap();
    let mut event = json!({
        "version": 1, "seq": 1, "time": Timestamp::now(), "node": "node.test",
        "sandbox": { "id": "1", "name": "/jobs/a", "policy": "agent" },
        "control": control, "operation": operation, "action": action, "reason": reason, "target": target,
        "severity": "warning", "rule": "", "count": 1,
    });
    event.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    event
}

fn by(rule: Fixed, description: &str) -> Value {
    let mut event = serde_json::from_value::<Event>(plain(description)).unwrap();
    event.rule = Rule::Fixed(rule);
    agent_api::with_types(&event, serde_json::value::Serializer).unwrap()
}

fn plain(description: &str) -> Value {
    event(description, Value::Null)
}

fn policy_text(body: &str) -> String {
    format!("version: 1\nname: agent\n{body}")
}

fn checked(text: &str) -> Value {
    json!(agent_policy::parse(text, "agent.yaml").unwrap()[0])
}

impl Node {
    /// The policy came into force an hour ago.
    fn with(policy: &str, events: impl IntoIterator<Item = Value>) -> Self {
        let details = json!({ "policy": { "digest": "1", "policy": checked(&policy_text(policy)) } });
        let more = json!({ "details": details, "time": Timestamp::now() - SignedDuration::from_hours(1) });
        let state = tempfile::tempdir().unwrap();
        let journal = Journal::start(&state.path().join("state"), Limits::default());
        for event in [event("noted sandbox policy other agent", more)].into_iter().chain(events) {
            journal.append(Arc::new(serde_json::from_value::<Event>(event).unwrap()));
        }
        journal.close();
        Self(state)
    }

    /// The exit code, and both streams together.
    fn paddock(&self, arguments: &str) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_paddock"));
        let output = command.current_dir(&self.0).args(arguments.split_whitespace()).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn learn(&self, flags: &str) -> String {
        let (code, draft) = self.paddock(&format!("learn --state-dir state {flags}"));
        assert_eq!(code, 0, "{draft}");
        fs::write(self.0.path().join("draft.yaml"), &draft).unwrap();
        let (code, output) = self.paddock("check draft.yaml");
        assert_eq!(code, 0, "{output}");
        draft
    }

    fn replay(&self, policy: &str, flags: &str) -> (i32, String) {
        fs::write(self.0.path().join("tried.yaml"), policy).unwrap();
        self.paddock(&format!("replay --state-dir state --policy tried.yaml {flags}"))
    }
}

fn build() -> Vec<Value> {
    vec![
        plain("allowed process exec other /usr/bin/cargo"),
        plain("audited file create outside_roots /workspace/Cargo.lock"),
        event("audited file write outside_roots /workspace/target/debug/app", json!({ "count": 40 })),
        plain("audited file rename outside_roots /tmp/ccX1/a.o -> /data/out/42/a.o"),
        plain("audited file mkdir outside_roots /home/ci/.cargo"),
        plain("audited file create outside_roots /home/ci/.cargo/registry/index/a"),
        plain("allowed file write other /dev/null"),
        event(
            "audited file mkdir outside_roots /usr/lib/python3/__pycache__",
            json!({ "severity": "noise" }),
        ),
        plain("audited network send private 10.53.0.1:53/udp"),
        plain("audited network lookup unlisted index.example.org"),
        event(
            "audited network connect unlisted 192.175.48.1:443/tcp",
            json!({ "host": "index.example.org" }),
        ),
    ]
}

#[test]
fn a_builds_draft_is_small_and_stops_none_of_it() {
    let node = Node::with(AUDIT, build());
    let draft = node.learn("--name build");
    let expected = r#"version: 1
name: "build"
mode: enforce
match:
  - cgroup: "/jobs/*"
files:
  use:
    - rust  # 1 operation
    - protect-workspace  # keeps hooks and start-up files read-only
  write:
    - "/data/out"
    - "/tmp"  # 1 operation
    - "/workspace"  # 41 operations
  readOnly:
    - STATE
network:
  allow:
    - { host: "index.example.org", ports: [443], protocol: tcp }
  resolvers: ["10.53.0.1"]  # their answers decide which addresses are allowed, so list only servers that you trust
"#;
    let state = node.0.path().join("state").canonicalize().unwrap();
    let guard =
        if state.starts_with("/tmp") { format!("  readOnly:\n    - {state:?}\n") } else { String::new() };
    assert_eq!(
        draft[draft.find("version:").unwrap()..],
        expected.replace("  readOnly:\n    - STATE\n", &guard)
    );
    let (code, output) = node.replay(&draft, "");
    assert!(
        code == 0 && output.contains("NEWLY STOPPED: 0\n") && output.contains("work without it: 1\n"),
        "{output}"
    );
}

#[test]
fn an_attack_during_the_audit_is_listed_and_not_granted() {
    let attack = [
        (plain("audited network connect metadata 169.254.169.254:80/tcp"), "metadata service"),
        (plain("audited file read secret /root/.aws/credentials"), "Secrets"),
        (
            event("audited ptrace attach other sh (pid 9)", json!({ "rule": "process.ptrace: deny" })),
            "Tracing",
        ),
        (plain("audited socket connect unlisted /run/docker.sock"), "Unix sockets"),
        (plain("audited file create outside_roots /etc/cron.d/x"), "System directories"),
        (plain("audited file create outside_roots /workspace/.git/hooks/pre-push"), "hooks"),
        (event("audited network connect private 10.0.0.5:5432/tcp", json!({ "host": "db.test" })), "Private"),
        (plain("audited network lookup unlisted c2vjcmv0.evil.test"), "A query alone"),
        (plain("audited file create outside_roots /*/x"), "System directories"),
        (plain("audited file create outside_roots /srv/a*/x"), "System directories"),
        (plain("audited file create outside_roots /srv/a,/x"), "no rule can express"),
        (plain("denied file create outside_roots /elsewhere/x"), "Denied at the time"),
    ];
    let node = Node::with(AUDIT, build().into_iter().chain(attack.iter().map(|(event, _)| event.clone())));
    let draft = node.learn("");
    let (rules, listed) = draft.split_once("# NOT GRANTED").unwrap();
    for (event, reason) in &attack {
        let target = event["target"].as_str().unwrap();
        let section = listed.split("#\n").find(|section| section.contains(target)).unwrap();
        assert!(
            section.lines().next().unwrap().contains(reason) && !rules.contains(target),
            "{target}\n{draft}"
        );
    }
    assert!(listed.contains(r#"{ host: "db.test", ports: [5432], protocol: tcp, within: ["10.0.0.5/32"] }"#));
    let (code, output) = node.replay(&draft, "");
    assert!(code == 1 && output.contains("NEWLY STOPPED: 11\n"), "{output}");
}

#[test]
fn reads_in_a_home_and_threads_are_drafted_but_not_a_homes_settings() {
    let read = |path: &str| by(Fixed::Home, &format!("audited file read outside_roots {path}"));
    let threads = by(Fixed::MaxThreads, "audited fork fork limit past the limit of 8192");
    let node =
        Node::with(AUDIT, [read("/home/ci/data/models/a"), read("/home/ci/.config/tool/login"), threads]);
    let draft = node.learn("");
    let (rules, listed) = draft.split_once("# NOT GRANTED").unwrap();
    assert!(
        rules.contains("read:\n    - \"/home/ci/data/models\"") && rules.contains("maxThreads: 16384"),
        "{draft}"
    );
    assert!(
        listed.contains("may be private")
            && listed.contains(".config/tool/login")
            && !rules.contains(".config"),
        "{draft}"
    );
    let (code, output) = node.replay(&draft, "");
    assert!(code == 1 && output.contains("NEWLY STOPPED: 1\n"), "{output}");
}

#[test]
fn the_policy_in_force_keeps_its_protections_and_the_rules_that_were_used() {
    let in_force = r#"priority: 3
match: [{ container: { name: "job-*", labels: { role: "a: b" } } }]
files: { write: [/opt/app, /unused], readOnly: [/opt/app/deploy], secret: ["**/.env"], allowRead: [/root/.ssh] }
network:
  allow: [{ host: api.test, ports: [443], methods: [POST], paths: ['/v"1'] }, { cidr: 10.0.0.0/8 }]
  deny: [{ host: "*.denied.test" }, { cidr: "2001:db8::/32" }]
  resolvers: [10.53.0.1]
  unixSockets: [/run/postgresql, "@bus", /run/docker.sock]
credentials: [{ host: api.test, file: /etc/paddock/secrets/api, scheme: Bearer, env: KEY }]
process: { ptrace: inside, maxProcesses: 50 }
record: { files: true, network: false }
respond: [{ when: { reason: [secret, metadata] }, count: 3, within: 90m, do: freeze }]"#;
    let proxy = json!({ "host": "api.test", "proxy": { "status": 200, "credentials": ["api"] } });
    let gap = json!({ "count": 7, "details": { "gap": { "from": Timestamp::now() } } });
    let events = [
        plain("allowed file write other /opt/app/a/b/c"),
        plain("allowed network connect other 10.0.0.5:5432/tcp"),
        event("allowed network request other POST https://api.test/v\"1/x", proxy),
        event("audited fork fork limit past the limit of 50", json!({ "rule": "process.maxProcesses" })),
        event("noted journal gap other queue", gap),
    ];
    let draft = Node::with(in_force, events).learn("--since 10m");
    let expected = in_force
        .replace(", /unused]", "], use: [protect-workspace]")
        .replace(", allowRead: [/root/.ssh]", "")
        .replace("10.0.0.0/8", "10.0.0.5/32, ports: [5432], protocol: tcp")
        .replace(", /run/docker.sock", "")
        .replace("ptrace: inside, maxProcesses: 50", "maxProcesses: 100");
    fn without_positions(value: Value) -> Value {
        match value {
            Value::Array(items) => items.into_iter().map(without_positions).collect(),
            Value::Object(fields) => fields
                .into_iter()
                .filter(|(key, _)| key != "position")
                .map(|(key, it)| (key, without_positions(it)))
                .collect(),
            other => other,
        }
    }
    assert_eq!(
        without_positions(checked(&draft)),
        without_positions(checked(&policy_text(&expected))),
        "{draft}"
    );
    for line in [
        "at least 7 events are missing (queue)",
        "`record.network` was off",
        "#   process.ptrace: inside",
        "#   files.write: /unused",
    ] {
        assert!(draft.contains(line), "{line}\n{draft}");
    }
}

#[test]
fn replay_groups_operations_by_outcome_and_says_what_it_cannot_evaluate() {
    let events = [
        event("allowed file write other /old/a\u{1b}[2J", json!({ "count": 3 })),
        plain("allowed file write other /old/b"),
        plain("denied file write outside_roots /new/a"),
        plain("denied socket connect unlisted @bus"),
        plain("denied bpf bpf other command 5"),
        plain("allowed file write other .../cut/short"),
        plain("allowed file rename other /new/a -> /b -> /new/c"),
        event(
            "allowed network tunnel other example.org:22",
            json!({ "host": "example.org", "proxy": { "credentials": [] } }),
        ),
    ];
    let node = Node::with("files: { write: [/old] }", events);
    let tried = policy_text(
        "files: { write: [/new], secret: [/s] }\nnetwork: { unixSockets: ['@bus'], allow: [{ host: example.org, ports: [443] }] }",
    );
    let (code, output) = node.replay(&tried, "--json");
    let replay: Value = serde_json::from_str(&output).unwrap();
    let totals = ["newly_stopped", "newly_allowed", "unjudged", "still_stopped"]
        .map(|key| replay["totals"][key].clone());
    assert_eq!((code, json!(totals)), (1, json!([5, 2, 2, 1])), "{output}");

    let (_, text) = node.replay(&tried, "");
    for part in [
        "4x write /old/a\\u{1b}[2J, and others at /old/\n           rule: files.write: no root covers it\n",
        "1x connect @bus\n           rule: network.unixSockets: @bus\n",
        "because the start of the path was not recorded",
        "allowed reads are not recorded",
    ] {
        assert!(text.contains(part), "{part}\n{text}");
    }
    assert_eq!(node.replay(&tried, "--action denied").0, 0);
}

#[test]
fn a_rename_is_evaluated_by_its_two_paths_whatever_they_contain() {
    let rename = |old: &str, new: &str| {
        let typed = json!({ "typed": [{ "paths": [old, new] }, "none"] });
        event(&format!("allowed file rename other {old} -> {new}"), typed)
    };
    let node = Node::with(AUDIT, [rename("/in/a -> /out", "/in/b"), rename("/in/a", "/out -> /in/b")]);
    let (code, output) = node.replay(&policy_text("files: { write: [/in] }"), "--json");
    let totals = &serde_json::from_str::<Value>(&output).unwrap()["totals"];
    let totals = ["still_allowed", "newly_stopped", "unjudged"].map(|key| &totals[key]);
    assert_eq!((code, json!(totals)), (1, json!([1, 1, 0])), "{output}");
}

#[test]
fn bad_input_is_explained_and_exits_2() {
    let other = json!({ "sandbox": { "id": "2", "name": "/jobs/b", "policy": "other" } });
    let node = Node::with(AUDIT, [event("audited file create outside_roots /theirs/a", other)]);
    for (arguments, cause) in [
        ("learn --state-dir state", "--policy-name: agent, other"),
        ("learn --state-dir state --sandbox c", "no events for such a sandbox"),
        ("learn --state-dir state --sandbox a --name a/b", "a policy name must be 1 to 63"),
        ("learn --state-dir missing", "there is no journal"),
        ("replay --state-dir state --policy missing.yaml", "missing.yaml"),
    ] {
        let (code, output) = node.paddock(arguments);
        assert!(code == 2 && output.contains(cause), "{arguments}: {output}");
    }
    let draft = node.learn("--policy-name other");
    assert!(
        draft.contains("\"/theirs\"") && draft.contains("WARNING: The journal lacks the policy"),
        "{draft}"
    );
}

#[test]
fn what_isolation_stopped_is_credited_to_no_policy() {
    let operations =
        ["denied network connect other 192.175.48.1:443/tcp", "denied socket connect unlisted @bus"];
    let in_force = "network: { default: public, unixSockets: ['@bus'] }";
    let node = Node::with(in_force, operations.map(|description| by(Fixed::Isolated, description)));
    let (code, output) = node.replay(&policy_text(in_force), "--json");
    let replay: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((code, &replay["totals"]["unjudged"]), (0, &json!(2)), "{output}");
    let draft = node.learn("");
    let (_, listed) = draft.split_once("# Stopped by isolation").unwrap();
    assert!(listed.contains("192.175.48.1:443") && listed.contains("connect @bus"), "{draft}");
}

#[test]
fn a_pods_termination_log_stays_allowed() {
    let node = Node::with("", [by(Fixed::TerminationLog, "allowed file write other /dev/termination-log")]);
    let draft = node.learn("");
    assert!(!draft.contains("termination-log"), "{draft}");
    let (code, output) = node.replay(&draft, "");
    assert!(code == 0 && output.contains("Allowed then and now: 1\n"), "{output}");
}

#[test]
fn a_websocket_is_replayed_as_get_and_post_unless_the_proxy_declined_it() {
    let request = |method: &str, status: u16, failure: Option<&str>| {
        let target = format!("{method} https://api.test/v1");
        let proxy = json!({ "status": status, "credentials": [], "failure": failure });
        event("allowed network request other -", json!({ "target": target, "proxy": proxy }))
    };
    let policy = "version: 1\nname: a\nnetwork: { resolvers: [], allow: [{ host: api.test, ports: [443], methods: [POST] }] }";
    for (failure, code) in [(Some("no WebSocket"), 0), (None, 1)] {
        let node = Node::with(AUDIT, vec![request("GET", 426, failure), request("POST", 200, None)]);
        let (exit_code, output) = node.replay(policy, "");
        assert_eq!(exit_code, code, "{output}");
    }
    for (methods, code) in [("[GET, POST]", 0), ("[GET]", 1), ("[POST]", 1)] {
        let node = Node::with(AUDIT, vec![request("GET", 101, None)]);
        let (exit_code, output) = node.replay(&policy.replace("[POST]", methods), "");
        assert_eq!(exit_code, code, "{output}");
    }
}

#[test]
fn an_agents_draft_uses_its_profile_and_stops_none_of_its_work() {
    let proxied = |description: &str| {
        event(description, json!({ "proxy": { "status": 200, "credentials": [], "failure": null } }))
    };
    let work = vec![
        plain("audited file mkdir outside_roots /root/.claude"),
        plain("audited file create outside_roots /root/.claude/projects/a.jsonl"),
        plain("audited file rename outside_roots /root/.claude.json.tmp.7 -> /root/.claude.json"),
        plain("audited file create secret /root/.claude/.credentials.json"),
        plain("audited file write outside_roots /workspace/a"),
        proxied("allowed network tunnel other db.test:443"),
        proxied("allowed network request other POST https://db.test/v1"),
    ];
    let in_force = "mode: audit\nmatch: [container: { name: job }]\nnetwork: { allow: [{ host: db.test, paths: [/v1], within: [10.0.0.0/8] }] }";
    let node = Node::with(in_force, work);
    let draft = node.learn("");
    assert!(
        draft.contains("profiles:\n  - \"claude-code\"\n") && draft.contains(r#"host: "db.test""#),
        "{draft}"
    );
    assert!(!draft.contains("NOT GRANTED") && !draft.contains("anthropic"), "{draft}");
    let (code, output) = node.replay(&draft, "");
    assert_eq!(code, 0, "{output}");
}

#[test]
fn a_draft_keeps_the_profiles_in_force_without_repeating_their_rules() {
    let more = json!({ "proxy": { "status": 200, "credentials": [], "failure": null } });
    let fetch = event("allowed network request other GET https://github.com/a/b", more);
    let draft = Node::with(&format!("{AUDIT}\nprofiles: [github, codex]"), [fetch]).learn("");
    assert!(draft.contains("profiles:\n  - \"codex\"\n  - \"github\"\n"), "{draft}");
    assert!(
        ["github.com", "chatgpt", "/etc/codex", "NOT KEPT", "NOT GRANTED"]
            .iter()
            .all(|it| !draft.contains(it)),
        "{draft}"
    );
}
