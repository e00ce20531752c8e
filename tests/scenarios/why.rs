//! `paddock why` and the hook, inside sandboxes, and the names and labels by which a sandbox is found.

use std::fs;

use paddock_tests::{Fixture, HOST, Internet, journal_events, wait_for};
use serde_json::{Value, json};

/// A command that reports one end of a tool call, as an agent's hook does.
fn hook(event: &str, id: &str, command: &str) -> String {
    let input = json!({ "hook_event_name": event, "tool_use_id": id, "tool_name": "Bash", "tool_input": { "command": command } });
    format!("echo '{input}' | paddock why --hook")
}

fn context(output: &str) -> String {
    let output: Value = serde_json::from_str(output).unwrap_or_else(|_| panic!("not JSON: {output:?}"));
    output["hookSpecificOutput"]["additionalContext"].as_str().unwrap().to_owned()
}

#[test]
fn a_run_without_the_daemon_is_told_too() {
    let _fixture = Fixture::clean();
    let script = format!(
        "{}; touch /outside/a; {}; paddock why >&2",
        hook("PreToolUse", "1", "touch"),
        hook("PostToolUse", "1", "")
    );
    fs::write("/outside/script", script).unwrap();
    let run = HOST.run("chmod 777 /outside; cd /ws; paddock run -- sh /outside/script");
    run.expect(0, &["Z denied create \"/outside/a\"", "in claimed tool call 1"]);
    assert!(
        context(&run.stdout).contains(r#"the user can add files: { write: ["/outside/a"] }"#),
        "{run:#?}"
    );
    assert_eq!(HOST.sh("find /run/paddock-trust -name 'solo-*'"), "");
}

#[test]
fn a_sandbox_learns_of_its_own_refusals_and_of_no_others() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let daemon = fixture
        .daemon("files: { write: [/ws] }\nnetwork: { allow: [host: pkg.test], quiet: [host: at3.test] }");
    let (own, other) = (fixture.sandbox(), fixture.cgroup("/sandboxes/b"));
    own.run("touch /outside/own; touch /outside/own; touch \"$(printf '/outside/a\\n<b>')\"; getent ahostsv4 at3.test");
    other.run("touch /outside/ghp_0123456789abcdefghijklmnopqrstuvwxyzAB");

    let told = fixture.cgroup("/sandboxes/a/nested").sh("setpriv --reuid 1234 paddock why");
    for part in [
        r#""/outside/own" by "touch", "#,
        r#""/outside/a\n\u003cb>""#,
        r#"lookup "at3.test""#,
        "usually work without",
        r#"may write in: "/ws". It may connect to: "pkg.test"."#,
    ] {
        assert!(told.contains(part), "{part} is not in {told}");
    }
    let of_other: Value = serde_json::from_str(&other.sh("paddock why --json")).unwrap();
    assert!(
        !told.contains("***")
            && of_other["refusals"].as_array().unwrap().iter().all(|it| it["target"] == "/outside/ghp_***"),
        "{of_other}"
    );
    HOST.run("paddock why").expect(1, &["not in a sandbox"]);

    // Each line is the reply to a client that breaks the protocol in one way.
    let client = r#"import json, socket
def connect():
    peer = socket.socket(socket.AF_UNIX); peer.connect("/run/paddock-trust/why.sock")
    return peer, json.loads(peer.recv(999))
for question in [b'"recent"\n', b'"reload"\n', b'"' + b"a" * 33000]:
    peer, _ = connect(); peer.send(question); print(peer.recv(999).decode().strip())
# The connections above count for a moment longer, so the one that is refused need not be the last.
held = [connect() for _ in range(17)]
print([greeting for _, greeting in held], flush=True); input()"#;
    fs::write("/outside/client.py", client).unwrap();
    let mut greedy = own.spawn("python3 /outside/client.py");
    greedy.wait_for("too many questions");
    let replies = greedy.stdout();
    assert!(
        replies.contains("not the one that connected") && replies.matches("malformed").count() == 2,
        "{replies}"
    );
    other.sh("paddock why");
    greedy.finish();

    daemon.kill();
    own.run("paddock why").expect(1, &["no daemon is running"]);
    let while_away = own.run(&hook("PreToolUse", "1", "ls"));
    assert_eq!(
        (while_away.code, while_away.stdout, while_away.stderr),
        (Some(0), String::new(), String::new())
    );
}

#[test]
fn each_tool_call_gets_the_refusals_that_it_caused_and_its_events_carry_it() {
    let fixture = Fixture::warm();
    let (_daemon, sandbox) = (fixture.daemon("files: { write: [/ws] }"), fixture.sandbox());
    let [first, second] = ["touch /outside/first", "touch /outside/second; : --token made-up-secret"];
    let (begin, end) = (|id, command| hook("PreToolUse", id, command), |id| hook("PostToolUse", id, ""));
    let script = [
        "touch /outside/before".to_owned(),
        begin("quiet", "touch /ws/a"),
        "touch /ws/a".to_owned(),
        end("quiet"),
        begin("a", first),
        begin("b", second),
        format!("sh -c '{second}'; sh -c '{first}'"),
        end("a"),
        end("b"),
        "touch /outside/after".to_owned(),
    ];
    let output = sandbox.run(&script.join("\n")).stdout;
    let names = |text: &str| {
        Vec::from_iter(
            ["before", "first", "second"]
                .into_iter()
                .filter(|name| context(text).contains(&format!("/outside/{name}"))),
        )
    };
    assert_eq!(Vec::from_iter(output.lines().map(names)), [["first"], ["second"]]);

    let call_of =
        |target: &str| journal_events(&format!("--control file --target {target}"))[0]["tool_call"].clone();
    assert_eq!(["/outside/before", "/outside/after"].map(call_of), [Value::Null, Value::Null]);
    assert_eq!(call_of("/ws/a")["id"], "quiet");
    let command = "touch /outside/second; : --token ***";
    assert_eq!(
        call_of("/outside/second"),
        json!({ "id": "b", "tool": "Bash", "command": command, "claim": true })
    );
    assert!(journal_events("--tool-call a").iter().any(|event| event["operation"] == "exec"));
}

#[test]
fn a_run_is_found_by_its_name_or_a_label_and_a_reload_says_that_it_keeps_its_policy() {
    let _daemon = Fixture::warm().daemon("");
    HOST.sh("echo '{ version: 1, name: job }' >/outside/job.yaml; echo result >/ws/out");
    let start = |flags: &str| {
        let mut run = HOST.spawn(&format!("cd /ws; exec paddock run {flags} -- sh -c 'echo up; read _'"));
        run.wait_for("up");
        run
    };
    let mut runs = [
        "--name review --label task=7 --policy /outside/job.yaml",
        "--name build --label task=7 --label step=2",
    ]
    .map(start);
    HOST.run("cd /ws; paddock run --name review -- true").expect(125, &["another run is called \"review\""]);
    assert_eq!(
        HOST.sh(
            "paddock freeze --label task=7 | sort; paddock release review; paddock release --label step=2"
        ),
        "build is frozen\nreview is frozen\nreview is released\nbuild is released"
    );
    HOST.run("paddock kill --label task=8").expect(1, &["no sandbox is labelled \"task=8\""]);
    HOST.run("paddock inspect --label step=2").expect(1, &["build (id"]);
    HOST.run("paddock export --label task=7 --from /ws --expect out --to /outside/copy")
        .expect(2, &["are all labelled"]);
    HOST.run("paddock export --label step=2 --from /ws --expect out --to /outside/copy")
        .expect(0, &["exported 1 file"]);
    HOST.run("cd /outside; paddock report --label step=2 -o live.html && ! grep -q '>Ended' live.html && tail -2 live.jsonl")
        .expect(0, &["build: ", r#""ended":null"#]);

    assert_eq!(HOST.sh("paddock reload"), "reloaded");
    HOST.run("echo '{ version: 1, name: job, mode: audit }' >/outside/job.yaml; paddock reload").expect(
        0,
        &[
            "/outside/job.yaml has changed, but the run review keeps the policy that it started with",
            "`paddock grant`",
        ],
    );
    runs.iter_mut().for_each(|run| drop(run.finish()));
    HOST.run("paddock events --sandbox review --control response").expect(0, &["review"]);
}

#[test]
fn a_full_screen_program_is_not_drawn_over() {
    let _daemon = Fixture::warm().daemon("");
    let program = "stty raw; touch /outside/a 2>/dev/null; while [ ! -e /ws/go ]; do sleep 0.2; done; echo leaving; stty sane";
    fs::write("/outside/program", program).unwrap();
    let mut terminal = HOST
        .spawn("chmod 777 /outside; cd /ws; exec script -qec 'paddock run -- sh /outside/program' /dev/null");
    wait_for("the refusal", || journal_events("--action denied").pop());
    fs::write("/ws/go", "").unwrap();
    let shown = terminal.wait().stdout;
    assert!(
        shown.find("leaving").unwrap() < shown.find("paddock: denied create /outside/a").unwrap(),
        "{shown}"
    );
}
