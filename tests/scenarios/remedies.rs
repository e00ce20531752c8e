//! For each kind of refusal, the remedy that its event prints makes the same operation succeed.

use std::{collections::BTreeSet, fs};

use agent_common::rule::{Fixed, Remedy};
use paddock_tests::{
    AGENT, Daemon, Engine, Fixture, HOST, Internet, NODE, OTHER_NAME_SERVER, PRIVATE, SITES_CA, Shell, site,
    wait_for,
};
use serde_json::{Value, json};

/// `ok` runs `act`, and `run` is a run under the same policy as the sandbox.
const FUNCTIONS: &str = r#"ok() { test "$(act "$@" | tail -1)" = 0; }
    get() { curl -sf -m 20 -o /dev/null "$@"; }
    run() { (cd /ws; exec paddock run --policy /etc/paddock/policy.yaml "$@"); }
"#;
const SANDBOX: Shell<'static> = Shell::at("/sandboxes/a");

enum By {
    Fixed(Fixed),
    /// The start of the rule's text.
    Text(&'static str),
}

struct Case {
    rule: By,
    /// What it adds to the base policy.
    policy: &'static str,
    shell: Shell<'static>,
    script: String,
}

fn fixed(rule: Fixed, policy: &'static str, script: impl Into<String>) -> Case {
    Case { rule: By::Fixed(rule), policy, shell: SANDBOX, script: script.into() }
}

fn by(rule: &'static str, policy: &'static str, script: impl Into<String>) -> Case {
    Case { rule: By::Text(rule), policy, shell: SANDBOX, script: script.into() }
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn add(policy: &mut Value, more: Value) {
    match (policy, more) {
        (Value::Object(keys), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| add(keys.entry(key).or_insert(Value::Null), value))
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (value, more) => *value = more,
    }
}

/// Does to the policy what the remedy says, as its reader would.
fn apply(policy: &mut Value, remedy: &str) {
    if let Some((entry, key)) =
        remedy.strip_prefix("remove ").and_then(|rest| rest.split(';').next()?.rsplit_once(" from "))
    {
        let list =
            policy.pointer_mut(&format!("/{}", key.replace('.', "/"))).and_then(Value::as_array_mut).unwrap();
        list.retain(|item| if entry.starts_with('{') { *item != yaml(entry) } else { item != entry });
    } else {
        let line = remedy.strip_prefix("add ").unwrap_or_else(|| panic!("not a change: {remedy}"));
        add(policy, yaml(&line[..=line.rfind('}').unwrap()]));
    }
}

fn check(fixture: &Fixture, daemon: &Daemon, base: &str, cases: &[Case]) {
    let mut loaded = Value::Null;
    let mut load = |policy: &Value| {
        if std::mem::replace(&mut loaded, policy.clone()) != *policy {
            fixture.write_policy(&policy.to_string());
            HOST.sh("paddock reload");
        }
    };
    // Cases with the same policy are refused together, which saves reloads.
    let mut remedied = Vec::new();
    for Case { rule, policy: own, shell, script } in cases {
        let mut policy = yaml(base);
        add(&mut policy, yaml(&format!("{{ {own} }}")));
        load(&policy);
        let earlier = daemon.printed().len();
        let refused = shell.run(&format!("{FUNCTIONS}{script}"));
        assert_ne!(refused.code, Some(0), "{script} is not refused");
        let start = match rule {
            By::Fixed(rule) => rule.facts().text,
            By::Text(start) => start,
        };
        HOST.sh("paddock events >/dev/null");
        let is_it = |event: &Value| event["rule"].as_str().unwrap().starts_with(start) && event["count"] == 1;
        let event = wait_for(start, || daemon.printed().split_off(earlier).into_iter().find(is_it));
        apply(&mut policy, event["remedy"].as_str().unwrap_or_else(|| panic!("no remedy in {event}")));
        remedied.push((policy, event["remedy"].clone(), shell, script));
    }
    for (policy, remedy, shell, script) in remedied {
        load(&policy);
        let allowed = shell.run(&format!("{FUNCTIONS}{script}"));
        assert_eq!(
            allowed.code,
            Some(0),
            "{script} fails after {remedy}\n{allowed:#?}\n{}",
            HOST.sh("paddock events | tail -3")
        );
    }
}

const BASE: &str = "{ version: 1, name: base, match: [cgroup: /sandboxes/*], files: { write: [/ws] } }";

fn file_and_process_cases() -> Vec<Case> {
    let lists = "files: { readOnly: [/ws/fixed], secret: ['**/.env'], use: [protect-workspace] }";
    let clone = format!(
        "test $(run -- act call {} {} | tail -1) = 0",
        libc::SYS_clone,
        libc::CLONE_NEWUSER | libc::SIGCHLD
    );
    vec![
        fixed(Fixed::OutsideRoots, "", "touch /outside/a"),
        fixed(Fixed::OutsideRoots, "", "mktemp -p /var/tmp"),
        fixed(
            Fixed::OutsideRoots,
            "",
            "python3 -SIc 'import os; os.open(\"/var/tmp\", os.O_TMPFILE | os.O_RDWR)'",
        ),
        fixed(Fixed::HostSharedMemory, "", "touch /dev/shm/shared"),
        fixed(Fixed::Home, "", "cat /home/u/notes"),
        by("built-in: /home/*/.aws is secret", "", "cat /home/u/.aws/config"),
        by("built-in: /home/*/.kube is secret", "", "echo >>/home/u/.kube/config"),
        fixed(Fixed::UnixSocket, "", "ok socket connect /outside/socket"),
        fixed(Fixed::UnixSocket, "", "ok socket connect @abstract"),
        fixed(Fixed::PtraceDenied, "", "ok trace-child"),
        fixed(Fixed::MountDenied, "", "bwrap --unshare-user --ro-bind / / true"),
        Case { shell: HOST, ..fixed(Fixed::UserNamespace, "", clone) },
        by("files.readOnly", lists, "touch /ws/fixed"),
        by("files.secret", lists, "cat /ws/.env"),
        by("files.use", lists, "echo >/ws/.vscode/settings.json"),
        by("files.use", lists, "echo >/ws/.git/hooks/pre-commit"),
        fixed(Fixed::ReadDefault, "files: { readDefault: deny }", "cat /outside/readable"),
        fixed(Fixed::NoLayer, "files: { containerLayer: writable }", "touch /outside/b"),
        fixed(Fixed::UnlistedProgram, "process: { exec: { allow: [/usr] } }", "/outside/true"),
        fixed(Fixed::FromWritable, "process: { exec: { fromWritable: deny } }", "/ws/true"),
        by("process.exec.deny", "process: { exec: { deny: [/outside/true] } }", "/outside/true"),
        fixed(Fixed::MaxProcesses, "process: { maxProcesses: 10 }", "ok hold-children 12"),
        fixed(
            Fixed::MaxThreads,
            "process: { maxProcesses: 8, maxThreads: 10 }",
            "ok hold-threads 12 </dev/null",
        ),
        // It waits outside the sandbox, whose forks for this second the earlier cases may have used up.
        Case {
            shell: HOST,
            ..fixed(
                Fixed::ForksPerSecond,
                "process: { forksPerSecond: 8 }",
                "sleep 1; export ACT_CGROUP=/sandboxes/a; ok hold-children 9",
            )
        },
    ]
}

fn network_cases() -> Vec<Case> {
    let hosts = "network: { quiet: [host: at5.test, { host: api.test, paths: [/stats] }], deny: [host: at9.test, cidr: 93.184.100.8/32],
        allow: [{ host: pkg.test, ports: [80, 443] }, { host: api.test, ports: [80], paths: [/v1] }, { host: private.test, ports: [80] },
                { host: private.proxied.test, ports: [80], methods: [GET] }, { host: '*.test', ports: [8080] }] }";
    let listed = "network: { quiet: [host: at5.test], allow: [{ host: pkg.test, ports: [80] }] }";
    let caller = format!(
        "mkfifo /run/in; run -- act serve 8090 {NODE} <>/run/in >/run/served & until grep -q serving /run/served; do sleep 0.2; done
        ip netns exec peer act net connect {NODE}:8090 >/run/result; paddock kill --label own=1 >/dev/null; wait; rm /run/in /run/served; grep -qx 0 /run/result"
    );
    vec![
        fixed(Fixed::DefaultDeny, "", format!("get http://{}/", site(7))),
        by("built-in: 10.0.0.0/8", "", format!("get http://{PRIVATE}/")),
        fixed(
            Fixed::NodeAddress,
            "network: { allow: [cidr: 10.9.0.0/24] }",
            format!("ok net connect {NODE}:8091"),
        ),
        Case {
            shell: HOST,
            ..fixed(Fixed::UnlistedCaller, "", caller.replace("run --", "run --label own=1 --"))
        },
        fixed(Fixed::UnlistedName, listed, "get http://at4.test/"),
        fixed(Fixed::Quiet, listed, "get http://at5.test/"),
        fixed(Fixed::DefaultDeny, hosts, "get -k https://pkg.test:8443/"),
        fixed(Fixed::UnlistedRequest, hosts, "get -d a http://api.test/v2/a"),
        fixed(Fixed::Quiet, hosts, "get http://api.test/stats/a"),
        fixed(
            Fixed::UnlistedServerName,
            hosts,
            format!("get --cacert {SITES_CA} --connect-to six.test:443:pkg.test:443 https://six.test/"),
        ),
        fixed(Fixed::NoServerName, hosts, format!("getent ahostsv4 pkg.test; get -k https://{}/", site(1))),
        by("built-in: 10.0.0.0/8", hosts, "get http://private.test/"),
        by("built-in: 10.0.0.0/8", hosts, "get http://private.proxied.test/"),
        by("network.deny", hosts, "get http://at9.test:8080/"),
        by("network.deny", hosts, "get http://at8.test:8080/"),
        by(
            "built-in: 10.0.0.0/8",
            hosts,
            format!("dns udp {OTHER_NAME_SERVER}:53 pkg.test | grep -q {}", site(1)),
        ),
    ]
}

fn container_cases() -> Vec<Case> {
    let case = |path: &str| Case {
        shell: HOST,
        ..fixed(Fixed::ListedLayer, "", format!("docker exec job touch {path}"))
    };
    vec![case("/usr/sbin/installed"), case("/outside/a")]
}

#[test]
fn for_files_and_processes() {
    let fixture = Fixture::warm();
    HOST.sh("mkdir -p /home/u/.aws /home/u/.kube /ws/.vscode /ws/.git/hooks; rm -f /dev/shm/shared
        touch /home/u/notes /home/u/.aws/config /home/u/.kube/config /ws/.env /outside/readable
        cp /usr/bin/true /ws; cp /usr/bin/true /outside");
    let mut listeners = HOST.spawn("exec act socket listen /outside/socket @abstract");
    listeners.wait_for("listening");
    let daemon = fixture.daemon("");
    fixture.sandbox();
    check(&fixture, &daemon, BASE, &file_and_process_cases());
    fs::remove_file("/dev/shm/shared").unwrap();
}

#[test]
fn for_the_network() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let mut server = HOST.spawn(&format!("exec act serve 8091 {NODE}"));
    server.wait_for("serving");
    let daemon = fixture.daemon("");
    fixture.sandbox();
    check(&fixture, &daemon, BASE, &network_cases());
    let remedies = String::from_iter(
        daemon.printed().iter().filter(|it| it["host"] == "private.test").map(|it| it["remedy"].to_string()),
    );
    assert!(remedies.contains("within") && !remedies.contains("cidr"), "{remedies}");
}

#[test]
fn in_a_container() {
    let (fixture, docker) = (Fixture::warm(), Engine::docker());
    let base = json!({ "version": 1, "name": "base", "match": [{ "container": { "labels": { "role": "agent" } } }] }).to_string();
    let daemon = fixture.daemon_with(&base, "").wait_for_engine("docker");
    docker.start("job", AGENT);
    daemon.sandbox("job");
    check(&fixture, &daemon, &base, &container_cases());
}

#[test]
fn every_rule_that_has_a_remedy_has_a_case() {
    let cases = [file_and_process_cases(), network_cases(), container_cases()].into_iter().flatten();
    let covered = BTreeSet::from_iter(
        cases.filter_map(|case| if let By::Fixed(rule) = case.rule { Some(rule.id()) } else { None }),
    );
    let is_missing = |rule: &&Fixed| rule.facts().remedy != Remedy::None && !covered.contains(&rule.id());
    // Their remedies are advice, which `transparent_proxy` and `programs` show to work.
    assert_eq!(
        Vec::from_iter(Fixed::ALL.iter().filter(is_missing)),
        [&Fixed::OnlyByProxy, &Fixed::OtherProgram]
    );
}
