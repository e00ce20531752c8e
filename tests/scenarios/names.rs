//! Rules by host name: the kernel learns from a sandbox's own look-ups, and lets no other query out.

use std::{collections::BTreeSet, fs};

use libc::EPERM;
use paddock_tests::{
    BASE, Daemon, HOST, Internet, OTHER_NAME_SERVER, PRIVATE, Place, RESOLVER, Scene, Talk, site, wait_for,
};
use serde_json::Value;

const NAMES: &str = "network:
  allow:
    - { host: pkg.test, ports: [80] }
    - { host: '*.cdn.test', ports: [80], protocol: tcp }
    - { host: private.inner.test, ports: [80], within: [10.9.0.0/24] }
  deny: [{ host: hidden.cdn.test }, { cidr: 93.184.100.13 }]
";

/// Connects to each name's first address, and prints 0, the errno, or the failure of the look-up.
const FETCH: &str = r#"
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>
int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        struct addrinfo wanted = { .ai_socktype = SOCK_STREAM }, *found;
        int failure = getaddrinfo(names[i], "80", &wanted, &found);
        if (failure) { printf("unknown "); continue; }
        int sock = socket(found->ai_family, SOCK_STREAM, 0);
        printf("%d ", connect(sock, found->ai_addr, found->ai_addrlen) ? errno : 0);
        close(sock);
    }
}"#;

fn build_clients() {
    fs::write("/run/fetch.c", FETCH).unwrap();
    HOST.sh("cd /usr/local/bin; test -e fetch-musl || { gcc -o fetch-glibc /run/fetch.c; musl-gcc -static -o fetch-musl /run/fetch.c; }");
}

/// The action, operation, reason, target and host of each different event so far.
pub fn seen(daemon: &Daemon) -> Vec<String> {
    let line = |event: &Value| {
        let words = ["action", "operation", "reason", "target", "host"].map(|key| event[key].as_str());
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    daemon.printed().iter().map(line).collect::<BTreeSet<_>>().into_iter().collect()
}

fn connect(sandbox: Place<'_>, last: u8) -> i32 {
    sandbox.act(&format!("net open {}:80", site(last)))
}

#[test]
fn listed_names_work_with_glibc_and_musl_and_with_the_daemon_dead() {
    let (scene, internet) = (Scene::warm(), Internet::start());
    build_clients();
    HOST.sh("printf 'search corp.example.org example.org\\noptions ndots:5\\n' >>/etc/resolv.conf");
    let (daemon, sandbox) = (scene.daemon(NAMES), scene.sandbox());
    assert_eq!(connect(sandbox, 1), EPERM);

    let names = "pkg.test PKG.Test. six.cdn.test at3.deep.cdn.test many.cdn.test private.inner.test";
    for (client, sandbox) in [("glibc", sandbox), ("musl", scene.cgroup("/sandboxes/b"))] {
        assert_eq!(sandbox.sh(&format!("fetch-{client} {names}")), "0 0 0 0 0 0", "{client}");
    }
    let queries = internet.queries();
    assert!(
        ["udp pkg.test.corp.example.org", "tcp many.cdn.test"].iter().all(|query| queries.contains(*query)),
        "{queries:?}"
    );
    assert_eq!(
        sandbox.sh("dig +short +edns +padding=128 AT4.cdn.TEST; dig +short +tcp at5.cdn.test"),
        format!("{}\n{}", site(4), site(5))
    );
    assert_eq!([4, 5, 20, 79].map(|last| connect(sandbox, last)), [0; 4]);
    daemon.events(1);

    daemon.kill();
    let born_later = scene.cgroup("/sandboxes/c");
    let rotating = ["rotating.cdn.test."; 120].join(" ");
    assert_eq!(born_later.sh(&format!("fetch-musl {rotating}")), ["0"; 120].join(" "));
    assert_eq!(born_later.sh("curl -sS http://at6.cdn.test/"), "hello");
    assert_eq!(born_later.sh(&format!("dns udp {RESOLVER}:53 unlisted.test")), "PermissionDenied");
}

#[test]
fn a_query_for_an_unlisted_name_never_leaves() {
    let (scene, internet) = (Scene::warm(), Internet::start());
    let sandbox = scene.sandbox();
    let refused = [
        ("udp", "secret.unlisted.test", "PermissionDenied"),
        ("udp", "cdn.test", "PermissionDenied"),
        ("udp", "notpkg.test", "PermissionDenied"),
        ("udp", "hidden.cdn.test", "PermissionDenied"),
        ("udp", "a,cdn.test", "PermissionDenied"),
        ("udp", "pkg.test second.test", "PermissionDenied"),
        ("udp-batch", "one.cdn.test batched.test", "PermissionDenied"),
        ("tcp", "pkg.test streamed.test", "TimedOut"),
        ("tcp-bytewise", "bytewise.test", "TimedOut"),
        ("tcp-spliced", "spliced.cdn.test", "TimedOut"),
        ("tcp-urgent", "urgent.cdn.test", "TimedOut"),
    ];
    let ask = |way: &str, names: &str| sandbox.sh(&format!("dns {way} {RESOLVER}:53 {names}"));
    assert_eq!(
        [ask("udp-batch", "one.cdn.test passing.test"), ask("tcp-spliced", "passing.test")],
        [site(1).to_string(), site(1).to_string()]
    );
    let before = internet.queries();

    let daemon = scene.daemon(NAMES);
    for (way, names, expected) in refused {
        assert_eq!(ask(way, names), expected, "{way} {names}");
    }
    sandbox.run("curl -sS http://curl.test/").expect(6, &["Could not resolve"]);
    assert_eq!(internet.queries(), before);
    let lookup = |reason: &str, name: &str| format!("denied lookup {reason} {name} {name}");
    let unlisted =
        ["bytewise.test", "cdn.test", "curl.test", "notpkg.test", "secret.unlisted.test", "streamed.test"];
    let other = [
        r"a\.cdn.test",
        "hidden.cdn.test",
        "one.cdn.test",
        "pkg.test",
        "spliced.cdn.test",
        "urgent.cdn.test",
    ];
    let expected =
        [other.map(|name| lookup("other", name)), unlisted.map(|name| lookup("unlisted", name))].concat();
    wait_for("the last event", || seen(&daemon).contains(&lookup("unlisted", "curl.test")).then_some(()));
    assert_eq!(seen(&daemon), expected);
    let first = &daemon.printed()[0];
    assert_eq!(first["remedy"], r#"add network: { allow: [{ host: "secret.unlisted.test" }] }"#);
    assert_eq!(first["process"]["comm"], "dns");

    assert_eq!(ask("tcp-bytewise", "at7.cdn.test at8.cdn.test"), site(8).to_string());
    assert_eq!([7, 8].map(|last| connect(sandbox, last)), [0, 0]);

    for (change, action) in [("mode: audit", Some("audited")), ("lookups: any", None)] {
        scene.write_policy(&format!("{BASE}{NAMES}  {change}\n"));
        HOST.sh("paddock reload");
        let name = format!("at9.{}.test", &change[..4]);
        assert_eq!(ask("udp", &name), site(9).to_string());
        assert_eq!(connect(sandbox, 9), if action.is_some() { 0 } else { EPERM });
        let connection = format!("{} connect unlisted {}:80/tcp {name}", action.unwrap_or("denied"), site(9));
        wait_for(&connection, || seen(&daemon).contains(&connection).then_some(()));
        assert_eq!(
            seen(&daemon).contains(&format!("audited lookup unlisted {name} {name}")),
            action.is_some()
        );
    }
}

#[test]
fn only_a_resolvers_answer_to_the_sandboxs_own_query_opens_an_address() {
    let (scene, _internet) = (Scene::warm(), Internet::start());
    let policy = NAMES.replace(
        "allow:",
        &format!("resolvers: [{RESOLVER}, 127.0.0.53]\n  allow:\n    - {{ cidr: {OTHER_NAME_SERVER} }}"),
    );
    let (daemon, sandbox, neighbour) = (scene.daemon(&policy), scene.sandbox(), scene.cgroup("/sandboxes/b"));
    let ask = |place: Place<'_>, server: &str, name: &str| place.sh(&format!("dns udp {server}:53 {name}"));

    assert_eq!(ask(neighbour, RESOLVER, "at3.cdn.test"), site(3).to_string());
    assert_eq!([connect(neighbour, 3), connect(sandbox, 3)], [0, EPERM]);
    assert_eq!(ask(sandbox, OTHER_NAME_SERVER, "at4.cdn.test"), site(4).to_string());
    assert_eq!(ask(sandbox, OTHER_NAME_SERVER, "unlisted.test"), "PermissionDenied");
    // Before this answer come one with another id and one for another name, and it ends in an extra record.
    assert_eq!(ask(sandbox, RESOLVER, "forged.cdn.test"), site(1).to_string());
    assert_eq!([1, 4, 8, 9, 10].map(|last| connect(sandbox, last)), [0, EPERM, EPERM, EPERM, EPERM]);

    // This answer has a segment that starts, in the middle of a record, with what looks like another answer.
    assert_eq!(sandbox.sh(&format!("dns tcp {RESOLVER}:53 pkg.test smuggling.cdn.test")), "");
    assert_eq!(connect(sandbox, 11), EPERM);

    let mut own = sandbox.spawn("exec dns serve 127.0.0.1 127.0.0.53");
    own.wait_for("serving");
    assert_eq!(ask(sandbox, "127.0.0.1", "at5.cdn.test"), site(5).to_string());
    let _unanswered = sandbox.spawn("exec dns udp 127.0.0.53:53 at6.cdn.test");
    let is_forgery = |event: &Value| event["rule"] == "built-in: a sandbox cannot answer as a resolver";
    wait_for("the forged answer", || daemon.printed().iter().any(is_forgery).then_some(()));
    assert_eq!([5, 6].map(|last| connect(sandbox, last)), [EPERM; 2]);
    for laxer in
        [format!("{policy}  mode: audit"), "network: { resolvers: [127.0.0.53], lookups: any }".to_owned()]
    {
        scene.write_policy(&format!("{BASE}{laxer}"));
        HOST.sh("paddock reload");
        assert_eq!(ask(sandbox, "127.0.0.53", "at12.cdn.test"), site(12).to_string());
        scene.write_policy(&format!("{BASE}{policy}"));
        HOST.sh("paddock reload");
        assert_eq!(connect(sandbox, 12), EPERM, "what it forged under {laxer}");
    }

    assert_eq!(ask(sandbox, RESOLVER, "private.cdn.test"), PRIVATE);
    for last in [13, 14] {
        assert_eq!(ask(sandbox, RESOLVER, &format!("at{last}.cdn.test")), site(last).to_string());
    }
    let acts = [
        format!("open {PRIVATE}:80"),
        format!("open {}:80", site(13)),
        format!("open {}:8080", site(14)),
        format!("send-unanswered {}:80", site(14)),
    ];
    assert_eq!(acts.map(|act| sandbox.act(&format!("net {act}"))), [EPERM; 4]);
    for named in [
        format!("denied connect private {PRIVATE}:80/tcp private.cdn.test"),
        format!("denied connect other {}:80/tcp at13.cdn.test", site(13)),
        format!("denied connect unlisted {}:8080/tcp at14.cdn.test", site(14)),
        format!("denied send unlisted {}:80/udp at14.cdn.test", site(14)),
    ] {
        wait_for(&named, || seen(&daemon).contains(&named).then_some(()));
    }
    HOST.run("paddock events").expect(
        0,
        &[":8080/tcp (at14.cdn.test) by act", r#"{ host: "at14.cdn.test", ports: [8080], protocol: tcp }"#],
    );
}

/// The shortest lease is minutes long, so this moves the end of each one to the time of the boot.
fn expire_leases() {
    let dump: Value = serde_json::from_str(&HOST.sh("bpftool -j map dump name LEASES")).unwrap();
    let bytes = |list: &Value, skipped| {
        list.as_array().unwrap()[skipped..].iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
    };
    let live = dump
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["formatted"]["value"].to_string().contains("expires"));
    let updates = live.map(|entry| {
        format!(
            "map update name LEASES key {} value 0 0 0 0 {}\n",
            bytes(&entry["key"], 0),
            bytes(&entry["value"], 4)
        )
    });
    fs::write("/run/expire", updates.collect::<String>()).unwrap();
    HOST.sh("bpftool batch file /run/expire");
}

#[test]
fn expiry_cuts_no_live_connection_and_a_reload_judges_what_was_learned_afresh() {
    let (scene, internet) = (Scene::warm(), Internet::start());
    let mut echo = HOST.spawn(&format!("exec ip netns exec peer act serve 7000 {}", site(3)));
    echo.wait_for("serving");
    let policy = "network: { allow: [{ host: pkg.test, ports: [80] }, { host: at3.test, ports: [7000] }, { host: same.test, ports: [8080] }] }";
    let (_daemon, sandbox) = (scene.daemon(policy), scene.sandbox());
    let mut download = sandbox.spawn("exec curl -sSN http://pkg.test/events");
    let mut datagrams = sandbox.spawn("exec bash -c 'exec 3<>/dev/udp/at3.test/7000; for turn in 1 2; do echo >&3; head -c1 <&3; read; done; echo done'");
    download.wait_for("data: first");
    datagrams.wait_for("x");

    expire_leases();
    assert_eq!([connect(sandbox, 1), sandbox.act(&format!("net send {}:7000", site(3)))], [EPERM; 2]);
    scene.write_policy(&format!("{BASE}{policy}\nfiles: {{ write: [/ws] }}"));
    HOST.sh("paddock reload");
    internet.go_on();
    download.wait().expect(0, &["data: last"]);
    datagrams.proceed();
    datagrams.finish().expect(0, &["xxdone"]);

    sandbox.sh(&format!("dns tcp {RESOLVER}:53 pkg.test same.test"));
    let ports = || [80, 8080].map(|port| sandbox.act(&format!("net open {}:{port}", site(1))));
    assert_eq!(ports(), [0, 0]);
    sandbox.sh(&format!("dns udp {RESOLVER}:53 at3.test"));
    let mut open = Talk::open(sandbox, &format!("udp {}:7000", site(3)));
    scene
        .write_policy(&format!("{BASE}{}", policy.replace("pkg.test", "another.test").replace("at3", "at4")));
    HOST.sh("paddock reload");
    assert_eq!((ports(), Talk::turn([&mut open])), ([EPERM, 0], [EPERM]));
}

#[test]
fn a_connection_that_a_name_and_an_address_both_allow_outlasts_the_address_rule() {
    let (scene, _internet) = (Scene::warm(), Internet::start());
    let mut echo = HOST.spawn(&format!("exec ip netns exec peer act serve 7000 {} {}", site(1), site(3)));
    echo.wait_for("serving");
    let policy = |more: &str| format!("network: {{ allow: [{{ host: at3.test, ports: [7000] }}, {more}] }}");
    let _daemon = scene.daemon(&policy(&format!("cidr: {}, cidr: {}", site(1), site(3))));
    scene.sandbox().sh(&format!("dns udp {RESOLVER}:53 at3.test"));
    let [mut named, mut unnamed] =
        [3, 1].map(|last| Talk::open(scene.sandbox(), &format!("udp {}:7000", site(last))));

    expire_leases();
    scene.write_policy(&format!("{BASE}{}", policy("")));
    HOST.sh("paddock reload");
    assert_eq!(Talk::turn([&mut named, &mut unnamed]), [0, EPERM]);
}
