//! A mock internet: a peer network namespace with a DNS server and web sites.

use std::{collections::BTreeSet, fs, net::Ipv4Addr};

use crate::{Background, HOST, peer};

pub const RESOLVER: &str = "10.9.0.53";
/// A DNS server that gives the same answers, but is not configured as a resolver.
pub const OTHER_NAME_SERVER: &str = "10.9.0.54";
pub const SITES_CA: &str = "/run/sites-ca.pem";
pub const REPOSITORIES: &str = "/run/repositories";
/// The real names that the profiles have. The mock DNS server points them at the mock sites.
pub const MOCKED_HOSTS: [&str; 7] = [
    "api.anthropic.com",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
    "github.com",
    "platform.claude.com",
];
/// `/events` sends its last event once this file exists.
pub const RESUME_FILE: &str = "/run/go-on";

/// The public address of a mock site.
pub fn site(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(93, 184, 100, last)
}

pub struct Internet {
    dns: Background,
    web: Background,
}

impl Internet {
    /// Starts the servers, and points `/etc/resolv.conf` at the DNS server.
    pub fn start() -> Self {
        peer::link();
        HOST.sh(&format!(
            "rm -f {RESUME_FILE}; echo nameserver {RESOLVER} >/etc/resolv.conf
            ip -netns peer -batch - <<END
                address add {RESOLVER}/24 dev in
                address add {OTHER_NAME_SERVER}/24 dev in
                route add local {}/24 dev lo
END",
            site(0)
        ));
        let mut dns =
            HOST.spawn(&format!("exec ip netns exec peer dns serve {RESOLVER} {OTHER_NAME_SERVER}"));
        let mut web = HOST.spawn("exec ip netns exec peer web");
        dns.wait_for("serving");
        web.wait_for("serving");
        Self { dns, web }
    }

    /// As `start`, and the proxy trusts the sites.
    pub fn trusted() -> Self {
        let internet = Self::start();
        HOST.sh(&format!("install -D {SITES_CA} /etc/ssl/certs/sites.pem"));
        internet
    }

    /// The transport and name of each query that has reached a DNS server.
    pub fn queries(&self) -> BTreeSet<String> {
        self.dns.stdout().lines().skip(1).map(str::to_owned).collect()
    }

    /// The host, method, path and `Authorization` of each request that has reached a site.
    pub fn requests(&self) -> Vec<String> {
        self.web.stdout().lines().skip(1).map(|line| line.trim_end().to_owned()).collect()
    }

    pub fn resume_event_stream(&self) {
        fs::write(RESUME_FILE, "").expect("a file");
    }
}
