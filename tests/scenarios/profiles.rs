//! Profiles, with curl in place of an agent. `agents` has the real ones.

use std::fs;

use paddock_tests::{
    AGENT, DefaultSetup, Engine, Fixture, HOST, Internet, REPOSITORIES,
    developer::{HOME, add_dana, as_dana, quietly},
    journal_events, wait_for,
};

const KEY: &str = "sk-made-up-0123456789";
const HOOK: &str = "/etc/claude-code/managed-settings.d/paddock.json";
const STATUS: &str = "curl -s -m 60 -o /dev/null -o /dev/null -w '%{http_code} '";

#[test]
fn a_key_stays_outside_whether_it_is_the_callers_or_in_a_file_and_a_login_needs_neither() {
    let (fixture, internet) = (Fixture::warm(), Internet::trusted());
    let daemon = fixture.daemon("");
    add_dana();
    let script = format!(
        "echo ${{ANTHROPIC_API_KEY-unset}}; {STATUS} -H 'x-api-key: own' https://api.anthropic.com/v1/models \
         https://api.anthropic.com/api/event_logging/batch; {STATUS} -d a https://platform.claude.com/v1/oauth/token"
    );
    fs::write("/outside/ask", script).unwrap();
    let ask =
        |before: &str| as_dana(&format!("cd app; {before} run --profile claude-code -- sh /outside/ask"));

    let login = ask("");
    login.expect(0, &["no API key was found; export ANTHROPIC_API_KEY", "can then read the login's token"]);
    assert_eq!(login.stdout, "unset\n200 403 200");
    assert!(!login.stderr.contains("denied"), "telemetry is refused quietly: {login:#?}");
    HOST.sh("install -d /etc/paddock/secrets; cd /etc/paddock/secrets; echo sk-in-a-file-0123 >anthropic; chmod 600 anthropic");
    assert_eq!(ask("").stdout, "paddock-placeholder\n200 403 403");
    assert_eq!(ask(&format!("export ANTHROPIC_API_KEY={KEY};")).stdout, "paddock-placeholder\n200 403 403");
    let keys = internet
        .requests()
        .into_iter()
        .filter_map(|it| Some(it.strip_prefix("api.anthropic.com GET /v1/models ")?.to_owned()));
    assert_eq!(Vec::from_iter(keys), ["own", "sk-in-a-file-0123", KEY]);
    ask("export ANTHROPIC_API_KEY=x;")
        .expect(125, &["ANTHROPIC_API_KEY is not a usable key: the secret is shorter"]);
    assert_eq!(daemon.metrics().sum("paddock_violations_total control=network severity=noise"), 3);

    // Not even root in another sandbox reads the caller's key, and a killed launcher's is removed by the next run.
    let mut run = HOST.spawn(&format!(
        "cd /ws; ANTHROPIC_API_KEY={KEY} exec paddock run --profile claude-code -- sh -c 'echo up; read _'"
    ));
    run.wait_for("up");
    let file = HOST.sh("paddock run -- true; grep -rl made-up /run/paddock/secrets");
    fixture.sandbox().run(&format!("cat {file}")).expect(1, &["Permission denied"]);
    drop(run);
    assert_eq!(HOST.sh("cd /ws; paddock run -- true; ls /run/paddock/secrets"), "");
    assert_eq!(HOST.sh("grep -rl sk-made-up /var/lib/paddock || true"), "");
}

#[test]
fn the_state_is_kept_apart_from_the_users_own_and_the_hook_cannot_be_changed() {
    let _daemon = Fixture::warm().daemon("");
    add_dana();
    HOST.sh("mkdir -p /etc/claude-code/managed-settings.d; echo theirs >/etc/claude-code/managed-settings.d/company.json");
    let run = |flags: &str, script: &str| {
        as_dana(&format!(
            "cd app; export ANTHROPIC_API_KEY={KEY}; run --profile claude-code {flags} -- sh -c '{script}'"
        ))
    };
    quietly("mkdir .claude; echo outside >.claude/settings.json");
    run("", "echo kept >~/.claude/settings.json; echo login >$CLAUDE_CONFIG_DIR/.credentials.json")
        .expect(0, &[]);
    let read = run(
        "",
        "cat ~/.claude/* ~/.claude/.cred* /etc/claude-code/*/company.json; /run/paddock-trust/bin/paddock -V",
    );
    assert!(read.stdout.starts_with("kept\nlogin\ntheirs\npaddock ") && read.stderr.is_empty(), "{read:#?}");
    assert_eq!(quietly("cat .claude/*"), "outside");

    let tries = format!(
        "grep -c \"why --hook\" {HOOK}; for try in \"cp /dev/null {HOOK}\" \"rm {HOOK}\" \"touch /etc/claude-code/managed-settings.json\" \
         \"mv /etc/claude-code /etc/old\" \"cp /bin/true /run/paddock-trust/bin/paddock\"; do $try 2>/dev/null && echo $try; done; true"
    );
    let wide = "{ version: 1, name: wide, files: { write: [/etc, /run], readOnly: [/etc/resolv.conf] } }";
    fs::write("/outside/wide.yaml", wide).unwrap();
    let tried = run("--user root --policy /outside/wide.yaml", &tries);
    assert_eq!(tried.stdout, "5", "{tried:#?}");
    assert_eq!(HOST.sh("ls /etc/claude-code/*"), "company.json");
    HOST.sh(&format!("echo {{}} >{HOOK}"));
    run("", &format!("cat {HOOK}")).expect(0, &["{}", "the profile's hook is not installed"]);
    HOST.sh("rm -r /etc/claude-code");

    let replace = format!("rm -r $CLAUDE_CONFIG_DIR; ln -s {HOME}/.claude $CLAUDE_CONFIG_DIR");
    quietly(&format!("CLAUDE_CONFIG_DIR=.local/state/paddock/claude-code/.claude; {replace}"));
    run("", "true").expect(125, &["is a symlink, which a sandbox may have made"]);
}

#[test]
fn github_is_fetched_from_but_not_pushed_to_and_a_registry_is_only_downloaded_from() {
    let (fixture, internet) = (Fixture::warm(), Internet::trusted());
    let _daemon = fixture.daemon("");
    add_dana();
    HOST.sh(&format!(
        "rm -rf {REPOSITORIES}; git init -q --bare -b main {REPOSITORIES}/a/b.git; cp -r {HOME}/app /outside/app
        git -C /outside/app push -q {REPOSITORIES}/a/b.git main"
    ));
    let git = "git fetch -q https://github.com/a/b.git main && echo fetched; git push -q https://github.com/a/b.git HEAD:new";
    as_dana(&format!("cd app; run --profile github -- sh -c '{git}; echo pushed $?'")).expect(
        0,
        &["fetched", "pushed 1", "denied request POST https://github.com/a/b.git/git-receive-pack"],
    );
    assert_eq!(HOST.sh(&format!("git -C {REPOSITORIES}/a/b.git branch")), "* main");

    let script = format!(
        "echo $PIP_INDEX_URL; {STATUS} https://private.test/a https://pkg.test/a; {STATUS} -d a https://private.test/a; true"
    );
    fs::write("/outside/ask", script).unwrap();
    let ask = |flags: &str| as_dana(&format!("cd app; run --profile python {flags} -- sh /outside/ask"));
    ask("").expect(0, &["no registry is configured", "000 000 000"]);
    quietly(
        "mkdir -p .config/pip; printf '[global]\\r\\nindex-url = https://dana:made-up@private.test/simple\\r\\n' >.config/pip/pip.conf",
    );
    let configured = ask("");
    configured.expect(
        0,
        &[
            "allowing downloads from https://private.test/simple, as set in ~/.config/pip/pip.conf",
            "stays outside",
        ],
    );
    assert_eq!(configured.stdout, "https://private.test/simple\n200 000 403");
    assert!(
        !configured.stderr.contains("made-up")
            && !internet.requests().iter().any(|it| it.contains("POST /a "))
    );
    assert_eq!(ask("--registry python=https://pkg.test/").stdout, "https://pkg.test/\n000 200 000");
}

#[test]
fn the_daemon_follows_a_profile_of_the_administrators() {
    let fixture = Fixture::warm();
    let write = |root: &str| {
        let profile =
            format!("version: 1\ndescription: A tool\ngivesAway: Nothing.\nfiles: {{ write: [{root}] }}");
        fs::create_dir_all("/etc/paddock/profiles").unwrap();
        fs::write("/etc/paddock/profiles/tool.yaml", profile).unwrap();
    };
    write("/ws");
    let (_daemon, sandbox) = (fixture.daemon("profiles: [tool]"), fixture.sandbox());
    assert_eq!(
        ["/ws/a", "/outside/a"].map(|file| sandbox.act(&format!("file create {file}"))),
        [0, libc::EACCES]
    );
    write("/outside");
    wait_for("the changed profile", || (sandbox.act("file create /outside/a") == 0).then_some(()));
    assert_eq!(sandbox.act("file create /ws/b"), libc::EACCES);
}

#[test]
fn in_a_container_the_agent_has_its_state_its_hook_and_paddock_why() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    HOST.sh("install -d /etc/paddock/secrets; cd /etc/paddock/secrets; echo sk-in-a-file-0123 >anthropic; chmod 600 anthropic");
    let policy = "version: 1\nname: a\nmatch: [container: { labels: { role: agent } }]\nprofiles: [claude-code]\nfiles: { write: [/ws] }";
    let (_setup, _daemon) =
        (DefaultSetup::install(), fixture.daemon_with(policy, "").wait_for_engine("docker"));
    docker.start("job", &format!("{AGENT} --tmpfs /root -e HOME=/root"));
    let call = |event| {
        format!(r#"echo '{{"hook_event_name": "{event}", "tool_use_id": "one"}}' | paddock why --hook"#)
    };
    let script = format!(
        "set -e; echo $ANTHROPIC_API_KEY; cat {HOOK}; busybox mkdir ~/.claude; touch ~/.claude/.credentials.json ~/.claude.json.tmp.1
        {}; ! touch /outside/a; {}; paddock why",
        call("PreToolUse"),
        call("PostToolUse")
    );
    fs::write("/outside/script", script).unwrap();
    HOST.run("docker exec -i job sh </outside/script").expect(
        0,
        &[
            "paddock-placeholder",
            "why --hook",
            "additionalContext",
            "Z denied create \"/outside/a\" by \"touch\"",
        ],
    );
    let denied = journal_events("--action denied");
    assert_eq!(Vec::from_iter(denied.iter().map(|event| &event["tool_call"]["id"])), ["one"], "{denied:#?}");
}
