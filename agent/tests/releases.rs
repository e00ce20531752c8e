//! The journal that a release wrote gives the answers that the release gave. `tests/releases` has both.

#![cfg(test)]

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use tempfile::TempDir;

const RELEASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/releases");

/// Prose that a release worded differently. Add no JSON key or enumerated value here: those must stay identical.
const REWORDED: &[(&str, &str)] = &[
    ("whole: ", "intact: "),
    ("NEWLY LET THROUGH", "NEWLY ALLOWED"),
    ("Cannot be judged", "Cannot be evaluated"),
    ("did not stop in good order", "did not shut down cleanly"),
    ("<th>Acts<", "<th>Operations<"),
    ("<th>Act<", "<th>Operation<"),
    ("acts over time", "operations over time"),
    ("as it was read;", "at the time of reading;"),
    ("how far past the old one it went", "how far the sandbox would have exceeded the old one"),
    ("Not judged:", "Not evaluated:"),
    ("and their peaks are", "but peak values are"),
    ("Read it before", "Review it before"),
    ("a sandbox was steered in that time", "an attacker controlled a sandbox in that time"),
    ("what it was steered to", "what they did"),
    ("# 1 act", "# 1 operation"),
    (
        "open addresses, so each must be yours",
        "decide which addresses are allowed, so list only servers that you trust",
    ),
    ("though it was tried", "though it was attempted"),
];

/// Remedies that a release worded differently. `replay` works them out anew, while a stored event keeps its own.
const REPLAYED_REMEDIES: &[(&str, &str)] = &[
    (
        r#"add files: { allowRead: [\"/home/u/.ssh/id_ed25519\"] }"#,
        "keep private keys outside: load the key into ssh-agent, and list its socket in network.unixSockets",
    ),
    (
        r#"add network: { unixSockets: [\"/run/docker.sock\"] }"#,
        "do that outside the sandbox, as that socket's server could run anything on the host",
    ),
];

/// Standard output and standard error in the order of their writing, and the exit code unless it is 0.
fn output_of(command: &str, directory: &Path) -> String {
    let script = format!(r#"paddock() {{ "$0" "$@"; }}; {command} 2>&1 || echo "[exit $?]""#);
    let mut sh = Command::new("sh");
    let output = sh.args(["-c", &script, env!("CARGO_BIN_EXE_paddock")]).current_dir(directory).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// A report says when it was made, and its checksums cover that time.
struct Report {
    page: String,
    lines: Vec<Value>,
    checksum: String,
}

impl Report {
    fn read(directory: &Path) -> Self {
        let read = |name| fs::read_to_string(directory.join(name)).unwrap();
        let parse = |line| serde_json::from_str::<Value>(line).unwrap()["data"].take();
        let text = read("report.jsonl");
        let mut lines = Vec::from_iter(text.lines().map(parse));
        lines[0]["made"].take();
        let checksum = lines.last_mut().unwrap()["sha256"].take().as_str().unwrap().to_owned();
        let page = read("report.html").replace(&checksum, "CHECKSUM");
        let page = page.split_inclusive('\n').filter(|line| !line.starts_with("<dt>Made")).collect();
        Self { page, lines, checksum }
    }
}

#[track_caller]
fn assert_same_lines(now: &str, then: &str, what: &str) {
    let remedies = REPLAYED_REMEDIES.iter().filter(|_| what.starts_with("paddock replay"));
    let then =
        REWORDED.iter().chain(remedies).fold(then.to_owned(), |text, (old, new)| text.replace(old, new));
    now.lines().zip(then.lines()).for_each(|(now, then)| assert_eq!(now, then, "{what}"));
    assert_eq!(now.lines().count(), then.lines().count(), "{what}");
}

fn check(release: &str) {
    let (stored, copy) = (Path::new(RELEASES).join(release), TempDir::new().unwrap());
    let mut cp = Command::new("cp");
    cp.arg("-r").args(["state", "candidate.yaml"].map(|name| stored.join(name))).arg(copy.path());
    assert!(cp.status().unwrap().success());

    let transcript = format!("\n{}", fs::read_to_string(stored.join("transcript.txt")).unwrap());
    let steps = transcript.split("\n$ ").skip(1).map(|step| step.split_once('\n').unwrap());
    let answers =
        Vec::from_iter(steps.map(|(command, then)| (command, output_of(command, copy.path()), then)));

    let (report, old_report) = (Report::read(copy.path()), Report::read(&stored));
    for (command, now, then) in answers {
        assert_same_lines(&now.replace(&report.checksum, &old_report.checksum), then, command);
    }
    assert_eq!(report.lines, old_report.lines);
    assert_same_lines(&report.page, &old_report.page, "the report's page");

    let verdict = output_of("paddock verify report.jsonl", &stored);
    assert!(verdict.starts_with("intact: ") && verdict.contains(&old_report.checksum), "{verdict}");
}

#[test]
fn the_journal_of_c5c8d6d_gives_the_same_events_verdicts_and_report() {
    check("c5c8d6d");
}
