//! The names in /etc/hosts that a policy's host rules cover. No DNS answer shows the kernel their addresses.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use agent_common::{files::Access, limits};
use ipnet::IpNet;

use super::{HostPattern, HostRule, PathTrie, Policy, builtin::BLOCKS, is_metadata};

pub const HOSTS_FILE: &str = "/etc/hosts";
const LOCALHOST: &str = "localhost";

#[derive(Debug, Default)]
pub struct StaticHosts(BTreeSet<(HostPattern, IpAddr)>);

impl StaticHosts {
    pub(super) fn of_host(policy: &Policy, trie: &PathTrie) -> Self {
        let is_writable = || {
            let real = fs::canonicalize(HOSTS_FILE).unwrap_or_else(|_| HOSTS_FILE.into());
            [HOSTS_FILE.as_ref(), real.as_path()]
                .iter()
                .any(|path| trie.verdict(path, Access::Write).allows())
        };
        if policy.hosts.is_empty() && policy.credentials.is_empty() {
            return Self::default();
        }
        // A container has a hosts file of its own.
        let is_ignored = policy.matches_only_images() || is_writable();
        let text = if is_ignored { Vec::new() } else { fs::read(HOSTS_FILE).unwrap_or_default() };
        Self::parse(&String::from_utf8_lossy(&text), policy)
    }

    pub(super) fn parse(text: &str, policy: &Policy) -> Self {
        let entries = text.lines().filter_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address = words.next()?.parse::<IpAddr>().ok()?.to_canonical();
            Some(words.map(move |name| (name, address)))
        });
        // Resolvers know this name whatever the file says.
        let localhost = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(|it| (LOCALHOST, it));
        let is_usable = |&(_, address): &(&str, IpAddr)| {
            !address.is_unspecified()
                && !is_metadata(address)
                && !policy.deny.iter().any(|rule| rule.prefix.contains(&address))
        };
        let is_listed = |(name, _): &(HostPattern, IpAddr)| {
            !name.is_wildcard()
                && (policy.hosts.iter().any(|rule| rule.value.host.covers(name))
                    || policy.credential_for(name).is_some())
        };
        let named = localhost.into_iter().chain(entries.flatten()).filter(is_usable);
        let named = named.filter_map(|(name, address)| Some((name.parse().ok()?, address)));
        Self(named.filter(is_listed).take(limits::HOSTS).collect())
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &(HostPattern, IpAddr)> {
        self.0.iter()
    }

    /// Lets a rule for an exact name reach the private addresses that root has given that name. A rule with `within`
    /// stays as it is. Blocklists point names at loopback, so that takes a rule with ports.
    pub(super) fn widen(&self, mut rule: HostRule) -> HostRule {
        let is_meant = |address: &IpAddr| {
            BLOCKS.iter().any(|block| block.prefix.contains(address))
                && (!address.is_loopback() || !rule.ports.is_empty() || rule.host.name == LOCALHOST)
        };
        let own = self.0.iter().filter(|(name, address)| *name == rule.host && is_meant(address));
        let addresses = Vec::from_iter(own.map(|&(_, address)| IpNet::from(address)));
        if rule.within.is_empty() && !addresses.is_empty() {
            rule.within = [rule.prefixes(), addresses].concat();
        }
        rule
    }
}
