//! The kernel redirects a connection to the proxy if its host needs that. The client has no proxy setting or token.

use paddock_tests::{Fixture, HOST, PodNetwork, RESOLVER, site, wait_for};
use serde_json::Value;

use crate::proxy::{SECRET, event, prepare};

/// `at2.test` has the same address as `api.test`, and `six.test` has only an IPv6 address.
pub const RULES: &str = "network:
  allow:
    - { host: api.test, ports: [443], paths: [/v1, /v2] }
    - { host: at2.test, ports: [443] }
    - { host: at4.test, ports: [80], methods: [GET] }
credentials:
  - { host: api.test, file: /srv/key, scheme: Bearer, env: API_KEY }
  - { host: six.test, file: /srv/key, scheme: Bearer }
";
const CURL: &str = "curl -sS -m 100 --cacert /run/paddock-trust/bundle.pem";
const SANDBOX: &str = "/sandboxes/a";

pub fn with_secret(request: &str) -> String {
    format!("{request} Bearer {SECRET}")
}

#[test]
fn it_works_in_the_hosts_network_namespace_and_in_a_pods_over_both_ip_versions() {
    let (fixture, internet, pod) = (Fixture::warm(), prepare(), PodNetwork::create());
    let (daemon, sandbox) = (fixture.daemon(RULES), fixture.sandbox());
    // Java connects to an IPv4 address through an IPv6 socket, as the last request does.
    let script = format!(
        "{CURL} https://api.test/v1/echo https://six.test/ https://at2.test/ http://at4.test/
        {CURL} --resolve 'api.test:443:[::ffff:{}]' https://api.test/v1/mapped",
        site(2)
    );
    let answers = format!("you sent Bearer {}{}", "*".repeat(SECRET.len()), "hello".repeat(4));
    assert_eq!(sandbox.sh(&script), answers);
    assert_eq!(pod.sh(SANDBOX, &script), answers);
    let requests = [
        with_secret("api.test GET /v1/echo"),
        with_secret("six.test GET /"),
        "at2.test GET /".to_owned(),
        "at4.test GET /".to_owned(),
        with_secret("api.test GET /v1/mapped"),
    ];
    let requests = [requests.clone(), requests].concat();
    assert_eq!(internet.requests(), requests);
    assert_eq!(event(&daemon, "allowed", "GET https://six.test/")["proxy"]["credentials"][0], "key");
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), 0);

    let refused = |arguments: &str| sandbox.run(&format!("{CURL} {arguments}"));
    refused("https://api.test/admin").expect(0, &["no rule for this host lists the method and the path"]);
    refused("-X POST http://at4.test/").expect(0, &["no rule for this host lists the method and the path"]);
    refused("--connect-to ::api.test: https://unlisted.test/").expect(35, &["access denied"]);
    refused(&format!("-k https://{}/v1/a", site(2))).expect(35, &["access denied"]);
    refused("-x 127.0.0.1:9746 https://api.test/v1/a").expect(56, &["407"]);
    let is_challenge = |event: &Value| event["proxy"]["status"] == 407;
    let challenge = wait_for("the 407", || daemon.printed().into_iter().find(is_challenge));
    let fields = [&challenge["action"], &challenge["severity"], &challenge["process"]["comm"]];
    assert_eq!(fields, ["denied", "noise", "curl"], "{challenge}");
    event(&daemon, "denied", "unlisted.test:443");
    assert_eq!(sandbox.act(&format!("net send {}:4433", site(2))), libc::EPERM);
    HOST.run(&format!("{CURL} -x 127.0.0.1:9746 https://api.test/v1/a")).expect(56, &["403"]);
    assert_eq!(internet.requests(), requests);

    // A listener would keep the namespace alive.
    let listeners = || HOST.sh("nsenter --net=/run/netns/pod ss -Hltn").lines().count();
    let mut process = pod.spawn(SANDBOX, "exec sleep 600");
    wait_for("the pod's listeners", || (listeners() == 2).then_some(()));
    process.signal(rustix::process::Signal::KILL);
    process.wait();
    HOST.sh(&format!("rmdir /sys/fs/cgroup{SANDBOX}"));
    wait_for("the listeners to close", || (listeners() == 0).then_some(()));
}

#[test]
fn a_connection_waits_for_a_daemon_that_is_down_and_never_reaches_another_listener() {
    let (fixture, internet, pod) = (Fixture::warm(), prepare(), PodNetwork::create());
    let (daemon, sandbox) = (fixture.daemon(RULES), fixture.sandbox());
    daemon.kill();

    let mut impostor = HOST.spawn("exec act serve 9746 127.0.0.1");
    impostor.wait_for("serving");
    sandbox.sh(&format!("dns udp {RESOLVER}:53 at4.test"));
    sandbox.run(&format!("curl -sS --connect-timeout 2 http://{}/", site(4))).expect(28, &[]);
    impostor.finish();

    let mut client = pod.spawn(SANDBOX, &format!("exec {CURL} https://api.test/v1/a"));
    let is_waiting =
        || HOST.sh("nsenter --net=/run/netns/pod ss -Htn state syn-sent").contains("127.0.0.1:9746");
    wait_for("the client's SYN", || is_waiting().then_some(()));
    let mut impostor = pod.spawn(SANDBOX, "exec act serve 9746 127.0.0.1");
    impostor.wait_for("serving");
    let daemon = fixture.daemon(RULES);
    let is_reported = || HOST.run("paddock status").stdout.contains("cannot listen on loopback port 9746");
    wait_for("the caveat", || is_reported().then_some(()));
    impostor.finish();
    client.wait().expect(0, &["hello"]);
    assert!(!is_reported());
    assert_eq!(internet.requests(), [with_secret("api.test GET /v1/a")]);
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), 0);
}
