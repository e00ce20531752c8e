//! The proxy behind a corporate one, on a host that cannot resolve outside names.

use std::fs;

use paddock_tests::{BASE, Background, Fixture, HOST, site};

use crate::proxy::{RULES, SECRET, prepare};

const FLAGS: &str = "--upstream-proxy http://127.0.0.1:3128 --upstream-proxy-auth /srv/login";

/// A CONNECT proxy that prints each target. Every name leads to the mock site in its argument.
const CORPORATE: &str = r#"import base64, select, socket, sys
listener = socket.create_server(("127.0.0.1", 3128))
print("listening", flush=True)
while True:
    with listener.accept()[0] as client, socket.create_connection((sys.argv[1], 443)) as server:
        head = client.recv(4096)
        assert base64.b64encode(b"me:hunter2") in head
        print(head.split()[1].decode(), flush=True)
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        while data := (sender := select.select([client, server], [], [])[0][0]).recv(65536):
            (server if sender is client else client).sendall(data)
"#;

fn start_corporate_proxy() -> Background {
    fs::write("/run/corporate.py", CORPORATE).unwrap();
    fs::write("/ws/policy.yaml", format!("version: 1\nname: job\n{RULES}")).unwrap();
    HOST.sh("echo me:hunter2 >/srv/login; chmod 600 /srv/login
        echo nameserver 127.0.0.1 >/etc/resolv.conf");
    let mut corporate = HOST.spawn(&format!("exec python3 /run/corporate.py {}", site(2)));
    corporate.wait_for("listening");
    corporate
}

fn run_a_job(corporate: &Background, flags: &str) {
    let script = "curl -sS -w \" HTTP/%{http_version}\" https://api.test/v1/echo; cat /srv/login; curl -sS https://at4.test/";
    let run = HOST
        .run(&format!("cd /ws; paddock run --user root --policy policy.yaml {flags} -- sh -c '{script}'"));
    run.expect(56, &["you sent Bearer *", " HTTP/2", "/srv/login: Permission denied", "502"]);
    assert!(!format!("{run:?}").contains("hunter2") && !run.stdout.contains(SECRET), "{run:#?}");
    assert_eq!(Vec::from_iter(corporate.stdout().lines()), ["listening", "api.test:443"]);
}

#[test]
fn the_daemon_connects_through_a_corporate_proxy_and_hides_its_password() {
    let (fixture, internet, corporate) = (Fixture::warm(), prepare(), start_corporate_proxy());
    let daemon = fixture.daemon_with(BASE, FLAGS);
    run_a_job(&corporate, "");
    assert_eq!(internet.requests(), [format!("api.test GET /v1/echo Bearer {SECRET}")]);
    assert!(!(daemon.process.stdout() + &daemon.process.stderr()).contains("hunter2"));
}

#[test]
fn run_connects_through_a_corporate_proxy_without_a_daemon() {
    let (_fixture, _internet, corporate) = (Fixture::clean(), prepare(), start_corporate_proxy());
    run_a_job(&corporate, FLAGS);
}
