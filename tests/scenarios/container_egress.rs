//! Host rules and the proxy, for Docker's containers and for gVisor.

use libc::{ECONNREFUSED, EPERM};
use paddock_tests::{AGENT, DefaultSetup, Engine, Fixture, HOST, Internet, RESOLVER, site, wait_for};

use crate::{
    name_resolution::event_summaries,
    proxy::{RULES, SECRET, prepare},
    transparent_proxy::{self, with_secret},
};

pub const HEAD: &str = "version: 1\nname: agents\nmatch: [container: { labels: { role: agent } }]\n";
/// The guest's own programs, in place of an image that has them.
pub const TOOLS: &str = "-v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro";

fn has_leaked(internet: &Internet) -> bool {
    internet.queries().iter().any(|query| query.contains("unlisted"))
}

#[test]
fn dockers_own_resolver_gets_only_allowlisted_names_and_its_answers_allow_their_addresses() {
    let (fixture, internet, docker) = (Fixture::warm(), Internet::start(), Engine::docker());
    let rules = "network: { allow: [{ host: at3.test }, { host: at4.test }, { host: job, within: [172.16.0.0/12] }] }";
    let daemon = fixture.daemon_with(&format!("{HEAD}{rules}"), "").wait_for_engine("docker");
    docker.sh("network create named");
    docker.start("job", &format!("{AGENT} --network named {TOOLS}"));
    let moved: Vec<_> = ["u", "t"]
        .map(|protocol| HOST.sh(&format!("nsenter -n -t $(docker inspect -f '{{{{.State.Pid}}}}' job) ss -Hln{protocol} | grep -o '127.0.0.11:[0-9]*'")))
        .into();
    let script = format!(
        "dns udp 127.0.0.11:53 at3.test; dns tcp 127.0.0.11:53 at4.test; dns udp 127.0.0.11:53 job
        for server in 127.0.0.11:53 {}; do dns udp $server unlisted.test; done
        for server in 127.0.0.11:53 {}; do dns tcp $server unlisted.test; done",
        moved[0], moved[1]
    );
    let own = docker.sh("inspect -f '{{.NetworkSettings.Networks.named.IPAddress}}' job");
    let expected = format!(
        "{}\n{}\n{own}\nPermissionDenied\nPermissionDenied\nTimedOut\nPermissionDenied",
        site(3),
        site(4)
    );
    // Docker, too, ends a silent connection after two seconds.
    assert_eq!(
        docker.sh(&format!("exec job sh -c '{script}'")).replace("UnexpectedEof", "TimedOut"),
        expected
    );
    assert!(!has_leaked(&internet));
    let operations = [site(3).to_string(), site(4).to_string(), own, site(5).to_string()]
        .map(|to| format!("net open {to}:80"));
    assert_eq!(
        docker.act_each("job", operations.each_ref().map(String::as_str)),
        [0, 0, ECONNREFUSED, EPERM]
    );
    assert_eq!(daemon.events(5)[0]["sandbox"]["container"]["name"], "job");
}

#[test]
fn a_container_and_gvisor_get_host_rules_and_credentials_from_their_start() {
    let (fixture, internet, docker) = (Fixture::warm(), prepare(), Engine::docker());
    let daemon = fixture
        .daemon_with(&format!("{HEAD}{RULES}"), "--proxy-listen 172.17.0.1:9745")
        .wait_for_engine("docker");
    let flags = |name| {
        format!("{AGENT} {TOOLS} --env-file /ws/{name}.env -v /run/paddock-trust:/run/paddock-trust:ro")
    };
    let ask = "curl -s -w %{http_connect} https://api.test/v1/a";
    for (name, runtime, errno) in [("plain", "paddock", EPERM), ("guarded", "runsc", ECONNREFUSED)] {
        let script = format!(
            "{ask}; echo; dns udp {RESOLVER}:53 at3.test; act net open {}:443; act net open {}:443
            dns tcp {RESOLVER}:53 unlisted.test >/dev/null; /usr/bin/timeout 2 dns udp {RESOLVER}:53 unlisted.test || true",
            site(3),
            site(6)
        );
        HOST.sh(&format!("paddock env {name} >/ws/{name}.env"));
        let output = docker
            .sh(&format!("run --name {name} --runtime {runtime} {} busybox sh -c '{script}'", flags(name)));
        assert!(output.starts_with(&format!("hello200\n{}\n0\n{errno}", site(3))), "{name}: {output}");
    }
    assert_eq!(internet.requests(), vec![format!("api.test GET /v1/a Bearer {SECRET}"); 2]);
    assert!(!has_leaked(&internet));
    let is_gvisors = |event: &serde_json::Value| {
        event["operation"] == "lookup" && event["sandbox"]["container"]["name"] == "guarded"
    };
    wait_for("gVisor's refused query", || daemon.printed().iter().any(is_gvisors).then_some(()));

    let curl = "curl -sk --noproxy * -m 3 --connect-to ::at3.test:";
    let script = format!("set -f; {curl} https://at3.test/ -m 60; {curl} https://other.test/; echo \" $?\"");
    let output = docker.sh(&format!("run --rm --runtime runsc {AGENT} {TOOLS} busybox sh -c '{script}'"));
    assert!(["hello 35", "hello 28"].contains(&&*output), "{output}");
    let refusal = format!("denied connect unlisted {}:443/tcp other.test", site(3));
    wait_for("gVisor's refused ClientHello", || event_summaries(&daemon).contains(&refusal).then_some(()));

    docker.start("thief", &flags("plain"));
    HOST.run(&format!("docker exec thief {ask}")).expect(56, &["407"]);
    wait_for("its refusal", || {
        event_summaries(&daemon)
            .contains(&"denied tunnel other api.test:443 api.test".to_owned())
            .then_some(())
    });
    let report = HOST.run("paddock inspect thief").stdout;
    assert!(
        report.contains("root_user") && !report.contains("proxy") && !report.contains("credentials_in"),
        "{report}"
    );
}

#[test]
fn gvisor_is_redirected_to_the_proxy_over_both_ip_versions() {
    let (fixture, internet, docker) = (Fixture::warm(), prepare(), Engine::docker());
    let daemon =
        fixture.daemon_with(&format!("{HEAD}{}", transparent_proxy::RULES), "").wait_for_engine("docker");
    docker.sh("network create --ipv6 --subnet fd11::/64 dual");
    let (_setup, curl) = (DefaultSetup::install(), "curl -sS -m 100");

    HOST.sh("truncate -s 2M /ws/upload");
    // A container inherits these from a host that has Tailscale and systemd.
    let sysctl = "--sysctl net.ipv4.conf.all.src_valid_mark=1 --sysctl net.ipv4.conf.all.rp_filter=2";
    // gVisor cannot reach the resolver that Docker gives it on such a network.
    let mounts = "-v /etc/resolv.conf:/etc/resolv.conf:ro -v /ws:/ws";
    let script = format!(
        "{curl} https://api.test/v1/a https://six.test/ https://at2.test/
        {curl} -X POST -T /ws/upload https://api.test/v1/count; echo; {curl} https://api.test/v1/zeros?2097152 | wc -c"
    );
    let output = docker.sh(&format!(
        "run --rm --runtime runsc --network dual {sysctl} {AGENT} {TOOLS} {mounts} busybox sh -c '{script}'"
    ));
    assert_eq!(output, "hellohellohello2097152\n2097152");
    let first =
        [with_secret("api.test GET /v1/a"), with_secret("six.test GET /"), "at2.test GET /".to_owned()];
    assert_eq!(internet.requests()[..3], first);
    assert_eq!(daemon.metrics().sum("paddock_violations_total"), 0, "{:#?}", daemon.printed());
}
