//! The proxy, with real clients and TLS servers: a sandbox uses a secret and never holds it.

use std::fs;

use libc::{EACCES, EPERM};
use paddock_tests::{
    BASE, Daemon, Fixture, HOST, Internet, NODE, PRIVATE, REPOSITORIES, RESOLVER, site, wait_for,
};
use serde_json::{Value, json};

pub const SECRET: &str = "sk-first-0123456789";
pub const RULES: &str = "network:
  allow:
    - { host: api.test, ports: [443, 8443], methods: [GET, POST], paths: [/v1] }
    - { host: at3.test, ports: [443] }
    - { host: at4.test, ports: [443], proxy: true }
    - { host: private.test, ports: [443], proxy: true }
credentials:
  - { host: api.test, ports: [443, 8443], file: /srv/key, scheme: Bearer, env: API_KEY }
  - { host: at5.test, file: /srv/key, username: agent }
";

/// Starts the mock internet, makes the host trust its CA, and writes the secret.
pub fn prepare() -> Internet {
    let internet = Internet::trusted();
    HOST.sh(&format!("echo {SECRET} >/srv/key; chmod 600 /srv/key"));
    internet
}

/// Shell lines that export the proxy variables for this sandbox.
fn variables(sandbox: &str, flags: &str) -> String {
    variables_in(&HOST.sh(&format!("paddock env {sandbox} {flags}")))
}

pub fn variables_in(env_file: &str) -> String {
    env_file.lines().map(|line| format!("export {line}\n")).collect()
}

#[track_caller]
pub fn event(daemon: &Daemon, action: &str, target: &str) -> Value {
    let is_it = |event: &Value| event["action"] == action && event["target"] == target;
    wait_for(&format!("{action} {target}"), || daemon.printed().into_iter().find(is_it))
}

const STATUS: &str = "curl -s -m 60 -o /dev/null -w '%{http_connect} %{http_code}\\n'";

#[test]
fn curl_git_and_python_use_a_secret_that_run_never_holds() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    HOST.sh(&format!("rm -rf {REPOSITORIES}; git init -q --bare -b main {REPOSITORIES}/a.git"));
    let daemon = fixture.daemon("");
    fs::write("/ws/policy.yaml", format!("version: 1\nname: job\n{RULES}")).unwrap();
    let python = "import os, urllib.request as web
request = web.Request('https://api.test/v1/echo', b'body', {'Authorization': 'Bearer ' + os.environ['API_KEY']})
print(web.urlopen(request).read().decode())";
    fs::write("/ws/client.py", python).unwrap();
    let script = "set -e; env
        curl -sSi https://api.test/v1/echo?private=query; echo
        curl -sSL https://api.test/v1/elsewhere; echo
        python3 client.py
        git clone -q https://at5.test/a.git a 2>/dev/null; cd a
        git -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m pushed; git push -q origin HEAD:main
        curl -sS https://at5.test/echo";
    fs::write("/ws/job.sh", script).unwrap();
    let run =
        HOST.run("cd /ws; paddock run --policy policy.yaml --label task=t-1 --label call=7 -- sh job.sh");
    run.expect(0, &["API_KEY=paddock-placeholder", "you sent Bearer *", "you sent Basic *"]);
    assert!(run.stderr.lines().all(|line| line.contains("check before use: \"/ws/a/.git\"")), "{run:#?}");
    assert_eq!(HOST.sh(&format!("git -C {REPOSITORIES}/a.git log --format=%s")), "pushed");

    let (requests, basic) = (internet.requests(), HOST.sh(&format!("printf agent:{SECRET} | base64")));
    let with_secret = |request: &str| format!("api.test {request} Bearer {SECRET}");
    let first = [
        with_secret("GET /v1/echo"),
        with_secret("GET /v1/elsewhere"),
        "at3.test GET /echo".to_owned(),
        with_secret("POST /v1/echo"),
    ];
    assert_eq!(requests[..4], first);
    assert!(
        requests[4..].iter().all(|request| request.starts_with("at5.test") && request.ends_with(&basic)),
        "{requests:#?}"
    );

    let request = event(&daemon, "allowed", "GET https://api.test/v1/echo");
    assert_eq!(request["proxy"], json!({ "status": 200, "credentials": ["key"], "failure": null }));
    assert_eq!(
        [&request["host"], &request["sandbox"]["labels"]],
        [&json!("api.test"), &json!({ "call": "7", "task": "t-1" })]
    );
    event(&daemon, "allowed", "GET https://at5.test/echo");
    let events = daemon.printed();
    let inspected = events
        .iter()
        .filter(|event| event["operation"] == "request")
        .filter_map(|event| event["count"].as_u64());
    assert_eq!(inspected.sum::<u64>(), requests.len() as u64 - 1, "{events:#?}");
    assert_eq!(daemon.metrics().sum("paddock_violations_total policy=job"), 0);
    assert!(
        daemon.metrics().sum("paddock_proxy_requests_total policy=job action=allowed")
            > requests.len() as u64
    );
    let everything = [
        run.stdout,
        daemon.process.stdout(),
        daemon.process.stderr(),
        daemon.metrics().0,
        daemon.status().to_string(),
    ]
    .concat();
    assert!(![SECRET, &basic, "private=query"].iter().any(|text| everything.contains(text)), "{everything}");
}

#[test]
fn nothing_that_the_policy_refuses_bypasses_the_proxy_or_gets_through_it() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    let daemon = fixture.daemon_with(&format!("{BASE}{RULES}"), "--proxy-listen 0.0.0.0:9745");
    let (sandbox, own) = (fixture.sandbox(), variables("/sandboxes/a", "--via 127.0.0.1"));
    let status = |arguments: &str| sandbox.run(&format!("{own}{STATUS} {arguments}")).stdout;
    assert_eq!([status("https://at4.test/"), status("https://at3.test/")], ["200 200"; 2]);
    let before = internet.requests();

    for (arguments, expected) in [
        ("-X DELETE https://api.test/v1/a", "200 403"),
        ("--path-as-is https://api.test/v1/../admin", "200 403"),
        ("-H 'Host: at3.test' https://api.test/v1/a", "200 403"),
        ("--connect-to at3.test:443:at4.test:443 https://at3.test/", "200 000"),
        ("https://api.test:8443/v1/a", "200 502"),
        ("http://api.test:443/v1/a", "000 403"),
        ("https://unlisted.test/", "403 000"),
        ("https://private.test/", "403 000"),
        (&format!("http://{PRIVATE}/"), "000 403"),
        (&format!("https://{}/", site(2)), "403 000"),
        (&format!("-p http://{RESOLVER}:53/"), "403 000"),
        ("--noproxy '' http://127.0.0.1:9744/metrics", "000 403"),
        ("--noproxy '*' https://api.test/admin", "000 403"),
    ] {
        assert_eq!(status(arguments), expected, "{arguments}");
    }
    assert_eq!(internet.requests(), before);
    assert!(!internet.queries().iter().any(|query| query.contains("unlisted")));
    let refusal = event(&daemon, "denied", "DELETE https://api.test/v1/a");
    assert_eq!(
        refusal["remedy"],
        r#"add network: { allow: [{ host: "api.test", ports: [443], methods: [DELETE], paths: ["/v1/a"] }] }"#
    );
    assert_eq!(event(&daemon, "denied", "private.test:443")["reason"], "private");
    let metrics = daemon.metrics();
    let counts = ["proxy_requests_total action=denied", "violations_total", "sandbox_violations_total"];
    assert_eq!(counts.map(|series| metrics.sum(&format!("paddock_{series}"))), [12, 12, 12]);

    for file in ["/srv/key", "/var/lib/paddock/proxy/keys.json"] {
        assert_eq!(
            [HOST.act(&format!("file read {file}")), sandbox.act(&format!("file read {file}"))],
            [0, EACCES],
            "{file}"
        );
    }
    let ask = format!("{STATUS} https://api.test/v1/a");
    assert_eq!(fixture.cgroup("/sandboxes/b").run(&format!("{own}{ask}")).stdout, "407 000");
    assert_eq!(HOST.run(&format!("{own}{ask}")).stdout, "403 000");
    let from_afar =
        format!("{}ip netns exec peer {ask}", variables("/sandboxes/a", &format!("--via {NODE}")));
    assert_eq!(HOST.run(&from_afar).stdout, "403 000");
    assert_eq!(internet.requests(), before);
    let short_lived = variables("/sandboxes/a", "--via 127.0.0.1 --life 1s");
    wait_for("the token to expire", || {
        (sandbox.run(&format!("{short_lived}{ask}")).stdout == "407 000").then_some(())
    });

    fixture.write_policy(&format!("{BASE}network: {{ allow: [{{ host: at3.test }}] }}"));
    HOST.sh("paddock reload");
    assert_eq!(sandbox.act("net open 127.0.0.1:9745"), EPERM);
}

#[test]
fn bodies_stream_a_changed_secret_is_used_and_a_restart_keeps_tokens_and_counts() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    let daemon = fixture.daemon(RULES);
    let (sandbox, own) = (fixture.sandbox(), variables("/sandboxes/a", ""));
    let curl = |arguments: &str| sandbox.run(&format!("{own}curl -sS {arguments}"));
    let mut stream = sandbox.spawn(&format!("{own}exec curl -sSN https://api.test/v1/events"));
    stream.wait_for("data: first");
    internet.resume_event_stream();
    stream.wait().expect(0, &["data: last"]);
    HOST.sh("truncate -s 2M /ws/upload");
    assert_eq!(curl("-X POST -T /ws/upload https://api.test/v1/count").stdout, "2097152");
    assert_eq!(curl("https://api.test/v1/zeros?2097152 | wc -c").stdout, "2097152");

    HOST.sh("umask 77; printf 'sk-second-0123456789\\r\\n' >/srv/new; mv /srv/new /srv/key");
    curl("https://api.test/v1/a").expect(0, &["hello"]);
    assert_eq!(internet.requests().last().unwrap(), "api.test GET /v1/a Bearer sk-second-0123456789");
    let before = internet.requests();
    for change in ["chmod 644", "chown nobody"] {
        HOST.sh(&format!("{change} /srv/key"));
        curl("-f https://api.test/v1/a").expect(22, &["502"]);
        HOST.sh("chown root /srv/key; chmod 600 /srv/key");
    }
    curl("-X PUT https://api.test/v1/a").expect(0, &["no rule for this host lists the method"]);

    daemon.kill();
    curl("https://api.test/v1/a").expect(7, &[]);
    assert_eq!(internet.requests(), before);
    let daemon = fixture.daemon(RULES);
    curl("https://api.test/v1/a").expect(0, &["hello"]);
    assert_eq!(daemon.metrics().sum("paddock_proxy_requests_total action=denied"), 1);
}

#[test]
fn run_needs_no_daemon_for_host_rules_or_credentials() {
    let (_fixture, internet) = (Fixture::clean(), prepare());
    let rules = RULES.replacen("file: /srv/key", "command: [cat, /srv/key]", 1);
    fs::write("/srv/policy.yaml", format!("version: 1\nname: job\n{rules}")).unwrap();
    let script = "curl -sS https://api.test/v1/a; curl -sS --noproxy \\* http://pkg.test/ https://api.test/v1/b; curl -so /dev/null -X PUT https://api.test/v1/a";
    let run = HOST.run(&format!(
        "cd /ws; paddock run --policy /srv/policy.yaml --allow pkg.test:80 -- sh -c '{script}'"
    ));
    run.expect(0, &["hellohellohello", "paddock: denied request PUT https://api.test/v1/a by curl (pid "]);
    assert_eq!(run.stderr.lines().count(), 1, "{run:#?}");
    assert_eq!(
        internet.requests(),
        [
            format!("api.test GET /v1/a Bearer {SECRET}"),
            "pkg.test GET /".to_owned(),
            format!("api.test GET /v1/b Bearer {SECRET}")
        ]
    );
    assert_eq!(HOST.sh("find /run/paddock-trust -name 'solo-*'"), "");
    HOST.run("chmod 640 /srv/key; paddock run --policy /srv/policy.yaml -- true")
        .expect(125, &["\"/srv/key\": its mode is 0640"]);
}
