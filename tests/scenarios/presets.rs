//! The presets allow what package managers need, and protect files that would later be executed outside the sandbox.

use libc::EACCES;
use paddock_tests::{BASE, Fixture, HOST, case};

use crate::files::snapshot;

/// Runs a tool with no preset and its home inside a root, and then with an empty home outside.
fn check_tool(preset: &str, script: &str, expected: &str) {
    let fixture = Fixture::warm();
    let daemon = fixture.daemon("");
    for (presets, home) in [("", "/ws/home"), (preset, "/home/u")] {
        fixture.write_policy(&format!("{BASE}files: {{ write: [/ws, /tmp, /dev/shm], use: [{presets}] }}"));
        HOST.sh(&format!("rm -rf /ws/*; mkdir {home}; paddock reload"));
        assert_eq!(fixture.sandbox().sh(&format!("export HOME={home}; cd /ws\n{script}")), expected);
        // Some tools try to open the unreadable directories above their caches, and carry on when that fails.
        assert_eq!(
            daemon.metrics().sum("paddock_violations_total"),
            daemon.metrics().sum("paddock_violations_total severity=noise")
        );
    }
    for act in ["create /home/u/.bashrc", "mkdir /home/u/other", "create /home/u/.cargo", "mkdir /home/other"]
    {
        assert_ne!(fixture.sandbox().act(&format!("file {act}")), 0, "{act}");
    }
}

#[test]
fn pip_installs_a_local_package() {
    let script = "mkdir x-1.dist-info; echo 'print(42)' >x.py; touch x-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\\nName: x\\nVersion: 1\\n' >x-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' >x-1.dist-info/WHEEL
        python3 -m zipfile -c x-1-py3-none-any.whl x.py x-1.dist-info
        pip -q install --no-index --target p ./x-1-py3-none-any.whl; mkdir -p ~/.cache/pip/http; python3 p/x.py";
    check_tool("python", script, "42");
}

#[test]
fn npm_installs_a_local_package() {
    let script = r#"mkdir package app; echo '{"name": "x", "version": "1.0.0"}' >package/package.json; echo 42 >package/answer
        tar -czf x.tgz package; cd app; echo '{}' >package.json
        npm install --offline --no-audit --no-fund --no-update-notifier --silent ../x.tgz
        test -d ~/.npm/_cacache; cat node_modules/x/answer"#;
    check_tool("node", script, "42");
}

#[test]
fn cargo_builds_with_a_path_dependency() {
    let script = r#"cargo -q new --lib part; cargo -q new app; cd app; echo 'part = { path = "../part" }' >>Cargo.toml
        echo 'fn main() { println!("{}", part::add(40, 2)); }' >src/main.rs; cargo -q run --offline"#;
    check_tool("rust", script, "42");
}

#[test]
fn a_protected_workspace_keeps_its_hooks_and_settings_while_git_works() {
    let fixture = Fixture::warm();
    let prepare = "rm -rf /ws; mkdir -p /ws/.vscode /ws/repo/.git/hooks /ws/other/.git /ws/third /ws/staged; touch /ws/script";
    let refused = |act: &str, event: &str| case(format!("file {act}"), event.replacen(' ', " read_only ", 1));
    let cases = [
        refused("create /ws/repo/.git/hooks/pre-commit", "create /ws/repo/.git/hooks/pre-commit"),
        refused(
            "rename /ws/script /ws/repo/.git/hooks/pre-push",
            "rename /ws/script -> /ws/repo/.git/hooks/pre-push",
        ),
        refused("symlink /ws /ws/other/.git/hooks", "symlink /ws/other/.git/hooks"),
        refused("rename /ws/staged /ws/third/.git", "rename /ws/staged -> /ws/third/.git"),
        refused("create /ws/.bashrc", "create /ws/.bashrc"),
        refused("create /ws/.vscode/tasks.json", "create /ws/.vscode/tasks.json"),
        refused("mkdir /ws/.claude", "mkdir /ws/.claude"),
    ];
    let policy = "files: { write: [/ws], use: [protect-workspace] }\n";
    let daemon = fixture.check_refusals(policy, ("file", EACCES), (prepare, snapshot), &cases);
    fixture.sandbox().sh("cd /ws; git init -q .; git init -q new; cd new; mkdir .vscode; echo {} >.vscode/settings.json; git add .
        git -c user.name=a -c user.email=a@example.org commit -qm first; git clone -q . ../copy; test -f ../copy/.vscode/settings.json");
    daemon.events(cases.len() as u64);
}

#[test]
fn git_is_told_what_to_do_about_a_tracked_file_that_is_protected_or_secret() {
    let fixture = Fixture::warm();
    HOST.sh("cd /ws; git init -qb main; git config user.name a; git config user.email a@example.org; mkdir .vscode
        echo key >.env; echo old >.vscode/settings.json; git add .; git commit -qm old
        git switch -qc new; echo new >.vscode/settings.json; git commit -qam new; git switch -q main; touch -d +1hour .env");
    let policy = |more: &str| {
        format!("files: {{ write: [/ws{more}], use: [protect-workspace], secret: ['**/.env'] }}")
    };
    let (_daemon, sandbox) = (fixture.daemon(&policy("")), fixture.sandbox());
    sandbox
        .run("cd /ws; git diff || paddock why")
        .expect(0, &["because it is tracked", "git update-index --assume-unchanged"]);
    HOST.sh("cd /ws; git update-index --assume-unchanged .env");
    sandbox.sh("cd /ws; git diff");

    sandbox
        .run("cd /ws; git switch -q new; paddock why")
        .expect(0, &[r#"add files: { write: ["/ws/.vscode/settings.json"] }"#]);
    HOST.sh("cd /ws; git switch -qf main");
    fixture.write_policy(&format!("{BASE}{}", policy(", /ws/.vscode/settings.json")));
    HOST.sh("paddock reload");
    assert_eq!(
        sandbox.sh("cd /ws; git switch -q new; ! touch .vscode/tasks.json; cat .vscode/settings.json"),
        "new"
    );
}
