//! Grants, which widen one sandbox until a deadline, and the requests for them.

use std::{fs, thread, time::Duration};

use libc::{EACCES, EPERM, ETIMEDOUT};
use paddock_tests::{
    AGENT, AGENTS, BASE, Connection, Daemon, Engine, Fixture, HOST, Internet, NODE, PRIVATE, Peer, RESOLVER,
    journal_events, journal_operations, other_build, site, wait_for,
};
use serde_json::Value;

use crate::proxy::prepare;

fn listed(command: &str) -> Vec<Value> {
    HOST.sh(&format!("paddock {command} --json"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Waits until the deadline of a grant has passed.
fn sleep_past(grant: &Value) {
    let until: jiff::Timestamp = grant["until"].as_str().unwrap().parse().unwrap();
    thread::sleep(
        Duration::try_from(jiff::Timestamp::now().duration_until(until)).unwrap_or_default()
            + Duration::from_millis(100),
    );
}

#[test]
fn a_grant_ends_on_time_with_its_connections_while_the_daemon_is_dead() {
    let (fixture, _peer) = (Fixture::warm(), Peer::start());
    let rules = "process: { exec: { fromWritable: deny } }";
    let (daemon, sandbox, neighbour) =
        (fixture.daemon(rules), fixture.sandbox(), fixture.cgroup("/sandboxes/b"));
    HOST.sh("mkdir -p /home/ada/data /home/ada/.ssh; touch /home/ada/data/f /home/ada/.ssh/key");
    let acts = [
        format!("net connect {PRIVATE}:80"),
        "file create /ws/f".to_owned(),
        "file read /home/ada/data/f".to_owned(),
    ];
    let [connect, create, read] = acts.each_ref().map(String::as_str);
    HOST.sh("SUDO_USER=ada paddock grant a --read /home/ada --for 1h --note 'ticket 7'");
    HOST.run(&format!("paddock grant a --allow {PRIVATE}:80 --write /ws --for 30s"))
        .expect(0, &[r#"may write "/ws" until"#]);
    let [mut tcp, mut udp] =
        ["tcp", "udp"].map(|it| Connection::open(sandbox, &format!("{it} {PRIVATE}:80")));
    fixture.write_policy(&format!("{BASE}{rules}\nfiles: {{ write: [/outside] }}"));
    HOST.sh("paddock reload");
    let grants = listed("grants");
    daemon.kill();
    assert_eq!(Connection::exchange([&mut tcp, &mut udp]), [0; 2]);
    sandbox.sh("cp /usr/bin/echo /ws/program");
    assert_eq!([connect, create, read].map(|act| sandbox.act(act)), [0; 3]);
    assert_eq!([connect, create, read].map(|act| neighbour.act(act)), [EPERM, EACCES, EACCES]);
    assert_eq!(sandbox.act("file read /home/ada/.ssh/key"), EACCES);

    sleep_past(&grants[0]);
    assert_eq!([connect, "file create /ws/g", read].map(|act| sandbox.act(act)), [EPERM, EACCES, 0]);
    assert_eq!(Connection::exchange([&mut tcp, &mut udp]), [ETIMEDOUT, EPERM]);
    assert_eq!(sandbox.act("code exec /ws/program 0"), EACCES);

    let daemon = fixture.daemon(rules);
    wait_for("the expiry in the journal", || {
        (journal_operations("--control grant").len() == 5).then_some(())
    });
    assert_eq!(Vec::from_iter(listed("grants").iter().map(|grant| &grant["id"])), [&grants[2]["id"]]);
    HOST.run("paddock status")
        .expect(0, &[r#"may read "/home/ada" until"#, r#"by ada, through sudo: "ticket 7""#]);
    assert_eq!((sandbox.act(read), daemon.metrics().sum("paddock_grants")), (0, 1));
    HOST.sh(&format!("paddock revoke {}", grants[2]["id"]));
    assert_eq!([read, "code exec /ws/program 0"].map(|act| sandbox.act(act)), [EACCES; 2]);

    let connect = format!("connect to {PRIVATE}:80");
    let expected = [
        ("grant", "read /home/ada"),
        ("grant", &connect),
        ("grant", "write /ws"),
        ("expire", &connect),
        ("expire", "write /ws"),
        ("revoke", "read /home/ada"),
    ];
    assert_eq!(
        journal_operations("--control grant"),
        expected.map(|(what, scope)| format!("noted {what} {scope}"))
    );
    let details = &journal_events("--control grant")[0]["details"]["grant"];
    assert_eq!([&details["by"], &details["note"]], ["ada, through sudo", "ticket 7"]);
}

#[test]
fn a_run_is_granted_a_host_and_its_connections_end_even_at_a_shared_address_or_through_the_proxy() {
    let (fixture, internet) = (Fixture::warm(), prepare());
    let _daemon = fixture.daemon("");
    let policy = "version: 1\nname: job\nnetwork: { allow: [{ host: at2.test, ports: [80] }, { host: at4.test, proxy: true }] }";
    fs::write("/outside/policy.yaml", policy).unwrap();
    // `api.test` has the address of `at2.test`. Each line of input sends one more request on both connections.
    let client = "import base64, http.client as http, os, socket, sys, urllib.parse
socket.gethostbyname('at2.test')
proxy = urllib.parse.urlparse(os.environ.get('HTTPS_PROXY') or sys.argv[1])
direct, tunnel = http.HTTPConnection('api.test', timeout=5), http.HTTPConnection(proxy.hostname, proxy.port, timeout=60)
token = base64.b64encode(f'{proxy.username}:{proxy.password}'.encode()).decode()
tunnel.set_tunnel('at3.test', 80, {'Proxy-Authorization': 'Basic ' + token})
def get(connection):
    try:
        connection.request('GET', '/')
        return connection.getresponse().read().decode()
    except OSError:
        return 'failed'
print('started', flush=True)
for line in sys.stdin:
    print(get(direct), get(tunnel), flush=True)";
    fs::write("/ws/client.py", client).unwrap();
    let mut run =
        HOST.spawn("cd /ws; exec paddock run --name job --policy /outside/policy.yaml -- python3 client.py");
    run.wait_for("started");
    HOST.sh("paddock grant job --allow api.test:80 --allow at3.test:80");
    run.proceed();
    run.wait_for("hello hello");
    HOST.sh("paddock revoke job");
    run.proceed();
    run.wait_for("failed failed");
    assert_eq!(internet.requests(), ["api.test GET /", "at3.test GET /"]);

    HOST.run("paddock grant job --write /tmp/absent").expect(0, &["does not exist in the sandbox"]);
    HOST.sh("ln -s /outside /ws/link");
    HOST.run("paddock grant job --write /ws/link").expect(1, &["goes through a symlink"]);
    HOST.run("paddock grant job --write /usr").expect(1, &["could run code as root on the host"]);
    HOST.run("paddock grant job --write /outside").expect(1, &["could change a policy"]);
    run.finish().expect(0, &[]);
    assert_eq!(HOST.sh("paddock grants"), "no sandbox has a grant");
}

#[test]
fn a_sandbox_asks_for_what_was_just_refused_and_an_operator_answers() {
    let (fixture, _internet) = (Fixture::warm(), Internet::start());
    let (daemon, sandbox) = (fixture.daemon(""), fixture.sandbox());
    sandbox.run("paddock ask --reason x --write /ws").expect(2, &["the policy has no `ask`"]);
    fixture
        .write_policy(&format!("{BASE}ask: [network, read]\nnetwork: {{ allow: [{{ host: pkg.test }}] }}"));
    HOST.sh("paddock reload");
    let lookup = format!("dns udp {RESOLVER}:53 at3.test");
    assert_ne!(sandbox.run(&lookup).stdout, site(3).to_string());
    sandbox.run("paddock why").expect(0, &["`paddock ask"]);

    let hostile = r"$(printf 'docs\033[2J\nffffffff: approved')";
    let mut asking =
        sandbox.spawn(&format!("paddock ask --wait --for 5m --reason \"{hostile}\" && {lookup}"));
    asking.wait_for("waits for an operator");
    let shown = HOST.sh("paddock requests");
    assert!(
        shown.contains(
            r#"asked for 5m to connect to at3.test:443; it claims: "docs\u001b[2J\nffffffff: approved""#
        ),
        "{shown}"
    );
    assert_eq!(daemon.metrics().sum("paddock_access_requests"), 1);
    let id = listed("requests")[0]["id"].clone();
    assert_ne!(sandbox.run(&format!("paddock approve {id}")).code, Some(0));
    HOST.run(&format!("paddock approve {id}")).expect(0, &["may connect to at3.test:443"]);
    asking.wait().expect(0, &["approved", &site(3).to_string()]);
    HOST.run(&format!("paddock reject {id}")).expect(1, &["answered already"]);

    let mut asking = sandbox.spawn("paddock ask --wait --reason data --read /home/ada");
    asking.wait_for("waits for an operator");
    HOST.sh(&format!("paddock reject {} --note 'use the fixtures'", listed("requests")[0]["id"]));
    asking.wait().expect(1, &["rejected: use the fixtures"]);
    sandbox
        .run("paddock ask --reason x --read /etc/shadow")
        .expect(2, &["no grant can allow this: it is secret"]);
    sandbox.run("paddock ask --reason x --write /ws").expect(2, &["does not list"]);
    let expected = [
        "ask connect to at3.test:443",
        "grant connect to at3.test:443",
        "ask read /home/ada",
        "reject read /home/ada",
    ];
    assert_eq!(journal_operations("--control grant"), expected.map(|it| format!("noted {it}")));
    assert!(!HOST.sh("paddock events").contains('\u{1b}'));
}

#[test]
fn soak_a_grant_opens_no_secret_of_a_mounted_home_and_no_server_of_a_run() {
    let (fixture, _peer, docker) = (Fixture::warm(), Peer::start(), Engine::docker());
    let _daemon = fixture.daemon_with(AGENTS, "").wait_for_engine("docker");
    HOST.sh("mkdir -p /home/ada/.ssh; touch /home/ada/notes /home/ada/.ssh/key");
    docker.start("job", &format!("{AGENT} -v /home:/all -v /home/ada:/mnt/ada"));
    for path in ["/all", "/mnt", "/"] {
        HOST.run(&format!("paddock grant job --read {path}")).expect(1, &["home directories of the host"]);
    }
    HOST.sh("paddock grant job --write /mnt/ada");
    let acts = ["file read /mnt/ada/notes", "file create /mnt/ada/new", "file read /mnt/ada/.ssh/key"];
    assert_eq!(docker.act_each("job", acts), [0, 0, EACCES]);

    fixture.write_policy(&AGENTS.replace("match: [", "match: [cgroup: /sandboxes/*, "));
    HOST.sh("paddock reload");
    fixture.sandbox();
    HOST.run("paddock grant a --read /all").expect(1, &["it has no process"]);

    let mut run = HOST.spawn(&format!("cd /ws; exec paddock run --name server -- act serve 8090 {NODE}"));
    run.wait_for("serving");
    HOST.sh(&format!("paddock grant server --allow {PRIVATE}/32:8090"));
    let client = HOST.spawn(&format!("exec ip netns exec peer act net connect {NODE}:8090"));
    run.wait_for(&format!("denied accept {PRIVATE}:8090"));
    drop(client);
    HOST.sh("paddock kill server");
}

#[test]
fn an_upgrade_keeps_grants_tags_and_exec_rules() {
    let (fixture, _peer) = (Fixture::warm(), Peer::start());
    HOST.sh("cp /usr/bin/dash /outside/listed");
    let rules = format!(
        "process: {{ exec: {{ deny: [/usr/bin/od] }} }}
network: {{ allow: [{{ cidr: {PRIVATE}, ports: [8080], programs: [/outside/listed] }}] }}"
    );
    let (daemon, sandbox) = (fixture.daemon(&rules), fixture.sandbox());
    HOST.sh(&format!("paddock grant a --allow {PRIVATE}:80 --write /ws --for 1h"));
    let mut open = Connection::open(sandbox, &format!("tcp {PRIVATE}:80"));
    let round = format!(
        "echo $(act net open {PRIVATE}:80) $(act net open {PRIVATE}:8080) $(act file create /ws/$round) $(act code exec od)"
    );
    let mut workload = sandbox.spawn(&format!(
        "exec /outside/listed -c 'for round in $(seq 10000); do {round}; test -e /ws/stop && break; sleep 0.2; done'"
    ));
    workload.wait_for("0 0 0 13");
    daemon.kill();
    let daemon = Daemon::start(&format!("exec {} daemon --policy /etc/paddock/policy.yaml", other_build()));
    let rounds = workload.stdout().lines().count();
    wait_for("another round", || (workload.stdout().lines().count() > rounds + 1).then_some(()));
    fs::write("/ws/stop", "").unwrap();
    let run = workload.wait();
    assert!(run.stdout.lines().all(|line| line == "0 0 0 13"), "{run:#?}");
    assert_eq!(Connection::exchange([&mut open]), [0]);
    let grants = daemon.status()["grants"].as_array().unwrap().clone();
    assert!(grants.len() == 2 && grants.iter().all(|grant| grant["fault"].is_null()), "{grants:?}");
}
