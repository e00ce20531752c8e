//! A `host` rule allows that host, and no other at the same address.

use std::fs;

use libc::EPERM;
use paddock_tests::{Fixture, HOST, Internet, SITES_CA, site};

use crate::name_resolution::event_summaries;

/// A client that sends the first message of each `KIND:NAME` to `pkg.test`, all concurrently, and prints which were answered.
const CLIENT: &str = r#"
import concurrent.futures, os, socket, ssl, sys, time
def hello(name):
    sent = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    try:
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name or None).do_handshake()
    except ssl.SSLWantReadError:
        message = sent.read()
    assert len(message) > 1400, "no post-quantum key share"
    return message
def in_records(message):
    return b"".join(b"\x16\x03\x01" + len(message[at:at + 9]).to_bytes(2) + message[at:at + 9] for at in range(5, len(message), 9))
def ask(case):
    kind, name = case.split(":")
    request = f"GET /{kind} HTTP/1.1\r\nAccept: */*\r\nHost: {name}\r\n\r\n".encode()
    is_tls = kind in ("tls", "records")
    sock = socket.create_connection(("pkg.test", 443 if is_tls else 80))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        if kind == "bytes":
            for byte in request:
                sock.send(bytes([byte]))
                time.sleep(0.002)
        elif kind == "half":
            sock.sendall(request[:-4])
            sock.shutdown(socket.SHUT_WR)
        elif kind == "splice":
            file = os.memfd_create("request")
            os.write(file, request)
            os.sendfile(sock.fileno(), file, 0, len(request))
        else:
            message = hello(name) if is_tls else request
            sock.sendall(in_records(message) if kind == "records" else message)
        return "yes" if sock.recv(1) in (b"H", b"\x16") else "closed"
    except OSError:
        return "no"
print(*concurrent.futures.ThreadPoolExecutor(32).map(ask, sys.argv[1:]))"#;

#[test]
fn tls_and_http_must_name_an_allowlisted_host_however_they_are_split_and_with_the_daemon_dead() {
    let (fixture, internet) = (Fixture::warm(), Internet::start());
    fs::write("/outside/client.py", CLIENT).unwrap();
    let (daemon, sandbox) = (fixture.daemon("network: { allow: [{ host: pkg.test }] }\n"), fixture.sandbox());
    let kinds = ["tls", "records", "http", "bytes", "half"];
    let cases = |name: &str| kinds.map(|kind| format!("{kind}:{name}")).join(" ");
    let (allowlisted, others) = (cases("pkg.test"), cases("other.test") + " tls: splice:pkg.test");
    let client = format!("python3 /outside/client.py {allowlisted} {others}");
    assert_eq!(sandbox.sh(&client), "yes yes yes yes yes no no no no no no no");
    assert!(
        internet.requests().iter().all(|request| !request.starts_with("other.test")),
        "{:?}",
        internet.requests()
    );

    let at = site(1);
    let events = daemon.events(7);
    let expected =
        [("other", 443, "pkg"), ("other", 80, "pkg"), ("unlisted", 443, "other"), ("unlisted", 80, "other")];
    assert_eq!(
        event_summaries(&daemon),
        expected.map(|(reason, port, host)| format!("denied send {reason} {at}:{port}/tcp {host}.test"))
    );
    let remedy = r#"add network: { allow: [{ host: "other.test", ports: [443], protocol: tcp }] }"#;
    assert!(events.iter().any(|event| event["remedy"] == remedy), "{events:#?}");

    let quic = |port| format!("net send-quic {at}:{port}");
    let datagrams = [quic(443), quic(4433), format!("net send-unanswered {at}:4433")];
    assert_eq!(datagrams.each_ref().map(|act| sandbox.act(act)), [EPERM, EPERM, 0]);
    assert!(daemon.events(9)[7..].iter().all(|event| event["severity"] == "noise"));

    daemon.kill();
    let curl = format!("curl -sS --cacert {SITES_CA} --connect-to ::pkg.test:");
    assert_eq!(sandbox.sh(&format!("{curl} https://pkg.test/")), "hello");
    sandbox.run(&format!("{curl} -m 3 https://at3.test/")).expect(28, &[]);
    assert_eq!(HOST.sh(&format!("{curl} https://at3.test/")), "hello");
    assert_eq!(HOST.sh(&format!("python3 /outside/client.py {others}")), ["yes"; 7].join(" "));
}

#[test]
fn an_address_rule_is_no_way_round_the_proxy() {
    let (fixture, internet) = (Fixture::warm(), Internet::start());
    let rules = format!(
        "network: {{ allow: [{{ cidr: {}/24 }}, {{ host: api.test, ports: [443], paths: [/v1] }}] }}\n",
        site(0)
    );
    let (daemon, sandbox) = (fixture.daemon(&rules), fixture.sandbox());
    let curl = format!("curl -sS --cacert {SITES_CA}");
    // Without a DNS lookup, only the SNI identifies the host.
    let mut unannounced =
        sandbox.spawn(&format!("exec {curl} --resolve api.test:443:{} https://api.test/admin", site(2)));
    daemon.wait_for_events(1);
    assert_eq!(sandbox.sh(&format!("{curl} --resolve at3.test:443:{} https://at3.test/", site(2))), "hello");
    let event = &daemon.events(1)[0];
    assert!(event["host"] == "api.test" && event["rule"].to_string().contains("only through the proxy"));
    sandbox
        .run("curl -sS --cacert /run/paddock-trust/bundle.pem https://api.test/admin")
        .expect(0, &["no rule for this host lists the method and the path"]);
    assert!(unannounced.stdout().is_empty() && internet.requests() == ["at3.test GET /"]);
    unannounced.signal(rustix::process::Signal::KILL);
    unannounced.wait();
}
