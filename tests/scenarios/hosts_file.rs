//! Host rules for names that are in /etc/hosts, which no DNS answer shows to the kernel.

use std::fs;

use libc::EPERM;
use paddock_tests::{Fixture, HOST, Internet, PRIVATE, site, wait_for};

const HOSTS: &str = "/etc/hosts";

/// Restores the file when it is dropped.
struct Original(String);

impl Drop for Original {
    fn drop(&mut self) {
        fs::write(HOSTS, &self.0).unwrap();
    }
}

#[test]
fn a_name_in_the_hosts_file_opens_its_address_to_that_name_and_port_alone() {
    let (fixture, internet, original) =
        (Fixture::warm(), Internet::start(), Original(fs::read_to_string(HOSTS).unwrap()));
    let write = |lines: &str| fs::write(HOSTS, format!("{}{lines}", original.0)).unwrap();
    write(&format!("{PRIVATE} inner.example.org other.example.org\n{} proxied.example.org\n", site(3)));
    let mut local = HOST.spawn("exec act serve 8001,8002 127.0.0.1");
    local.wait_for("serving");
    let rules =
        "network: { allow: [{ host: localhost, ports: [8001] }, { host: inner.example.org, ports: [80] },
        { host: proxied.example.org, ports: [80], paths: [/v1] }] }";
    let (_daemon, sandbox) = (fixture.daemon(rules), fixture.sandbox());

    assert_eq!([8001, 8002].map(|port| sandbox.act(&format!("net connect 127.0.0.1:{port}"))), [0, EPERM]);
    let urls = "inner.example.org other.example.org inner.example.org:8080 proxied.example.org/v1 proxied.example.org/v2";
    let statuses = sandbox
        .run(&format!("for url in {urls}; do curl -s -m 5 -o /dev/null -w '%{{http_code}} ' $url; done"));
    assert_eq!(statuses.stdout, "200 000 000 200 403");
    assert_eq!(internet.requests(), ["inner.example.org GET /", "proxied.example.org GET /v1"]);

    write("");
    // If the address closes between `connect` and the SYN, that attempt times out and prints no errno.
    wait_for("the address to close", || {
        (sandbox.run(&format!("act net open {PRIVATE}:80")).stdout == EPERM.to_string()).then_some(())
    });
    assert_eq!(HOST.sh("cd /ws; paddock run --allow localhost:8002 -- act net connect 127.0.0.1:8002"), "0");
    // A sandbox that can write the file could point a name anywhere.
    write(&format!("{PRIVATE} inner.example.org\n"));
    let open = |flags: &str| {
        HOST.sh(&format!(
            "cd /ws; paddock run {flags} --allow inner.example.org:80 -- act net open {PRIVATE}:80"
        ))
    };
    assert_eq!([open(""), open("--write /etc/hosts")], ["0", "1"]);
}
