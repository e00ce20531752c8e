//! The resolvers and search suffixes of a policy, which may be the host's.

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use agent_common::{files::Access, limits};

use super::{
    Error, FilesFingerprint, HostPattern, Policy, Resolvers, hosts_file::HOSTS_FILE, path_trie::PathTrie,
};

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// systemd-resolved's stub address, and the file that lists its upstream resolvers. Containers are given those instead
/// of the stub.
const BEHIND_STUB: (Ipv4Addr, &str) = (Ipv4Addr::new(127, 0, 0, 53), "/run/systemd/resolve/resolv.conf");
/// The servers that Docker gives a container on the default bridge if it could reach none of the host's.
const ENGINE_FALLBACK: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(8, 8, 8, 8)),
    IpAddr::V4(Ipv4Addr::new(8, 8, 4, 4)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0x4860, 0x4860, 0, 0, 0, 0, 0x8888)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0x4860, 0x4860, 0, 0, 0, 0, 0x8844)),
];

/// A file's text, which is empty if it is missing, or why it cannot be read.
type Contents = Result<String, String>;

/// What `resolvers: auto` and host rules take from the host. A policy that was compiled before it changed is out of date.
#[derive(Clone, Debug, PartialEq)]
pub struct ResolvConf {
    own: Contents,
    behind_stub: Contents,
    /// The hosts file may be megabytes long, so only its metadata is compared.
    hosts_file: FilesFingerprint,
}

impl Default for ResolvConf {
    fn default() -> Self {
        Self {
            own: Ok(String::new()),
            behind_stub: Ok(String::new()),
            hosts_file: FilesFingerprint::default(),
        }
    }
}

impl ResolvConf {
    /// The paths that `of_host` looks at.
    pub const PATHS: [&str; 3] = [RESOLV_CONF, BEHIND_STUB.1, HOSTS_FILE];

    pub fn of_host() -> Self {
        let read = |file| match fs::read(file) {
            Ok(text) => Ok(String::from_utf8_lossy(&text).into_owned()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Err(error) => Err(format!("cannot read the resolvers in {file}: {error}")),
        };
        let hosts_file = FilesFingerprint::of_files([HOSTS_FILE.into()].into_iter());
        Self { own: read(RESOLV_CONF), behind_stub: read(BEHIND_STUB.1), hosts_file }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Resolution {
    pub addresses: Vec<IpAddr>,
    pub search: Vec<HostPattern>,
    /// A warning, if the policy relies on the host's resolvers and the host has none.
    pub warning: Option<String>,
}

impl Resolution {
    pub(super) fn of(policy: &Policy, trie: &PathTrie, host: &ResolvConf) -> Result<Self, Error> {
        let mut found = match &policy.resolvers {
            // The kubelet gives a pod the cluster's search suffixes, whichever resolvers it uses.
            Resolvers::Listed(addresses) if !policy.namespaces.is_empty() => {
                let search = Self::read(RESOLV_CONF, &host.own, trie).unwrap_or_default().search;
                Self { addresses: addresses.clone(), search, warning: None }
            }
            Resolvers::Listed(addresses) => Self { addresses: addresses.clone(), ..Self::default() },
            Resolvers::Auto(position) => {
                Self::of_host(policy, trie, host).map_err(|cause| policy.error(*position, cause))?
            }
        };
        found.add(policy.more_resolvers.iter().copied());
        found.search.extend(policy.search.iter().cloned());
        found.add_namespaces(&policy.namespaces);
        Ok(found)
    }

    fn add(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        for address in addresses {
            if !self.addresses.contains(&address) {
                self.addresses.push(address);
            }
        }
    }

    /// Adds the first search suffix of each namespace's pods: `NAMESPACE.svc.CLUSTER_DOMAIN`.
    fn add_namespaces(&mut self, namespaces: &[String]) {
        let services = self.search.iter().map(ToString::to_string).find(|suffix| suffix.starts_with("svc."));
        if let Some(services) = services {
            self.search
                .extend(namespaces.iter().flat_map(|namespace| format!("{namespace}.{services}").parse()));
        }
    }

    fn of_host(policy: &Policy, trie: &PathTrie, host: &ResolvConf) -> Result<Self, String> {
        let mut found = Self::read(RESOLV_CONF, &host.own, trie)?;
        let mut empty_file = found.addresses.is_empty().then_some(RESOLV_CONF);
        if found.addresses.contains(&BEHIND_STUB.0.into()) {
            // If the policy lets a sandbox write that file, only the stub is used.
            let Ok(upstream) = Self::read(BEHIND_STUB.1, &host.behind_stub, trie) else { return Ok(found) };
            empty_file = upstream.addresses.is_empty().then_some(BEHIND_STUB.1);
            found.add(upstream.addresses.into_iter());
        }
        if let Some(file) = empty_file {
            found.warning = Some(format!(
                "{file} lists no DNS server, so lookups that rely on it fail until it does. Remedy: wait for the \
                 network, or list the servers in network.resolvers"
            ));
        } else if !policy.is_of_run && !policy.containers.is_empty() {
            let is_denied = |address: &IpAddr| policy.deny.iter().any(|rule| rule.prefix.contains(address));
            found
                .add(engine_fallback(&found.addresses).iter().copied().filter(|address| !is_denied(address)));
        }
        Ok(found)
    }

    fn read(file: &str, contents: &Contents, trie: &PathTrie) -> Result<Self, String> {
        let real_path = fs::canonicalize(file).unwrap_or_else(|_| file.into());
        if [file.as_ref(), real_path.as_path()].iter().any(|path| trie.verdict(path, Access::Write).allows())
        {
            return Err(format!(
                "automatic resolvers come from {file}, which this policy lets a sandbox write; \
                 list them in network.resolvers, or add the file to files.readOnly"
            ));
        }
        Ok(Self::parse(contents.as_ref()?))
    }

    fn parse(resolv_conf: &str) -> Self {
        let mut found = Self::default();
        for line in resolv_conf.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            match words.next() {
                Some("nameserver") => {
                    found
                        .addresses
                        .extend(words.next().and_then(|word| word.split('%').next()?.parse::<IpAddr>().ok()));
                }
                // The last such line wins. systemd-resolved writes `search .` for an empty list.
                Some("search" | "domain") => found.search = words.flat_map(str::parse).collect(),
                _ => {}
            }
        }
        found.addresses.truncate(limits::RESOLVERS);
        found.search.truncate(limits::SEARCH_SUFFIXES);
        found
    }
}

/// Docker drops the host's loopback servers, and its IPv6 ones on a network without IPv6. It falls back if none is left.
fn engine_fallback(of_host: &[IpAddr]) -> &'static [IpAddr] {
    let reachable = || of_host.iter().filter(|address| !address.is_loopback());
    match (reachable().any(IpAddr::is_ipv4), reachable().any(IpAddr::is_ipv6)) {
        (true, _) => &[],
        (false, true) => &ENGINE_FALLBACK[..2],
        (false, false) => &ENGINE_FALLBACK,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTAINERS: &str = "match: [container: { name: a }]\nnetwork: { allow: [host: a.test] }";
    const CGROUPS: &str = "match: [cgroup: /jobs/*]\nnetwork: { allow: [host: a.test] }";
    const GOOGLE_V6: &str = "2001:4860:4860::8888, 2001:4860:4860::8844";

    fn host(own: &str, behind_stub: &str) -> ResolvConf {
        let text = |list: &str| Ok(String::from_iter(list.split(' ').map(|it| format!("nameserver {it}\n"))));
        ResolvConf { own: text(own), behind_stub: text(behind_stub), ..ResolvConf::default() }
    }

    fn resolve(body: &str, host: &ResolvConf) -> Resolution {
        let policy = crate::parse(&format!("version: 1\nname: a\n{body}"), "test").unwrap().remove(0);
        Resolution::of(&policy, &PathTrie::of(&policy).unwrap(), host).unwrap()
    }

    fn addresses(body: &str, host: &ResolvConf) -> String {
        format!("{:?}", resolve(body, host).addresses)
    }

    #[test]
    fn nameservers_and_the_last_search_list_are_read_past_comments_zones_and_other_options() {
        let text = "# nameserver 10.0.0.1\ndomain old.test\nsearch Example.org. . corp.test ; ours\n\
                    nameserver\t10.0.0.2 # ours\r\nnameserver fe80::1%eth0\noptions ndots:5\n";
        let found = Resolution::parse(text);
        assert_eq!(format!("{:?}", found.addresses), "[10.0.0.2, fe80::1]");
        assert_eq!(Vec::from_iter(found.search.into_iter().map(String::from)), ["example.org", "corp.test"]);
    }

    #[test]
    fn dockers_fallback_is_added_only_if_a_container_could_reach_none_of_the_hosts_servers() {
        for (own, behind_stub, expected) in [
            ("127.0.0.1 10.0.0.2", "", "[127.0.0.1, 10.0.0.2]".to_owned()),
            ("127.0.0.53", "10.0.0.2", "[127.0.0.53, 10.0.0.2]".to_owned()),
            ("127.0.0.1", "10.0.0.2", format!("[127.0.0.1, 8.8.8.8, 8.8.4.4, {GOOGLE_V6}]")),
            ("127.0.0.53", "::1", format!("[127.0.0.53, ::1, 8.8.8.8, 8.8.4.4, {GOOGLE_V6}]")),
            ("127.0.0.53", "", "[127.0.0.53]".to_owned()),
            ("fd00::53", "", "[fd00::53, 8.8.8.8, 8.8.4.4]".to_owned()),
        ] {
            assert_eq!(addresses(CONTAINERS, &host(own, behind_stub)), expected);
        }
    }

    #[test]
    fn dockers_fallback_is_not_added_without_containers_or_against_the_policy() {
        let host = host("127.0.0.1 fd00::53", "");
        assert_eq!(addresses(CGROUPS, &host), "[127.0.0.1, fd00::53]");
        for (body, expected) in [
            (CGROUPS.replace("cgroup: /jobs/*", "pod: { namespace: a }"), "[127.0.0.1, fd00::53]"),
            (
                CONTAINERS.replace("allow", "deny: [cidr: 8.8.8.0/24], allow"),
                "[127.0.0.1, fd00::53, 8.8.4.4]",
            ),
            (CONTAINERS.replace("allow", "resolvers: [10.0.0.2], allow"), "[10.0.0.2]"),
        ] {
            assert_eq!(addresses(&body, &host), expected);
        }
    }

    #[test]
    fn auto_in_a_list_adds_the_hosts_servers_to_the_others() {
        let body = "network: { resolvers: [10.0.0.3, auto, 10.0.0.2] }";
        assert_eq!(addresses(body, &host("10.0.0.2", "")), "[10.0.0.2, 10.0.0.3]");
    }

    #[test]
    fn a_host_without_servers_is_a_warning_only_for_a_policy_that_relies_on_them() {
        let warns = |body, own| resolve(body, &host(own, "")).warning.is_some();
        assert_eq!(
            [warns(CGROUPS, ""), warns(CONTAINERS, ""), warns(CGROUPS, "10.0.0.2"), warns("", "")],
            [true, true, false, false]
        );
        assert!(warns(CGROUPS, "127.0.0.53"), "the stub has no upstream server");
    }
}
