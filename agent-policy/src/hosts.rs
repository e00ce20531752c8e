//! Compiles rules by name into the tables of `agent_common::hosts`, and looks names up in them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use agent_common::{
    hosts::{HostKey, HostName, table},
    limits,
    network::Route,
    rule::{Fixed, RuleId, Verdict},
    violation::Kind,
};

use super::{
    AddressRule, Credential, Error, HostPattern, HostRule, Policy, PortRange, Protocol,
    compiled::Rules,
    routes::{Reach, RouteTables},
};

#[derive(Debug, Default)]
pub struct HostTables {
    /// Keyed by how many bits count, and the data. The keys carry no policy yet.
    pub routes: BTreeMap<(u32, HostKey), Route>,
    /// By the rule of a route's verdict.
    hosts: BTreeMap<RuleId, Host>,
}

/// All that holds for the names whose most specific pattern is the same.
#[derive(Debug)]
pub(super) struct Host {
    pub rules: Vec<(RuleId, Arc<HostRule>)>,
    pub credentials: Vec<Credential>,
}

impl HostTables {
    pub(super) fn compile(
        policy: &Policy,
        search: &[HostPattern],
        routes: &mut RouteTables,
        rules: &mut Rules,
    ) -> Result<Self, Error> {
        let mut tables = Self::default();
        let listed = listed_rules(policy, rules);
        for pattern in &policy.denied_hosts {
            let rule = rules.add(Some("network.deny"), HostRule::new(pattern.clone(), Vec::new()));
            tables.add(pattern, Verdict::refuse(Kind::NetworkOther, rule), table::NONE);
        }
        if let Some(idle) = policy.hosts.iter().find(|rule| policy.denied_hosts.contains(&rule.value.host)) {
            return Err(policy.error(
                idle.position,
                format_args!("{} has no effect: network.deny lists it too", idle.value.host),
            ));
        }

        let mut patterns: BTreeMap<&HostPattern, RuleId> = BTreeMap::new();
        for (id, rule) in &listed {
            patterns.entry(&rule.host).or_insert(*id);
        }
        for credential in policy.credentials.iter().map(|credential| &credential.value) {
            patterns
                .entry(&credential.host)
                .or_insert_with(|| rules.add(Some("credentials"), &credential.host));
        }
        for (&pattern, &id) in &patterns {
            let host = Host::at(pattern, policy, &listed);
            let reach = host.direct_reach(&policy.allow).ok_or_else(|| {
                policy.error(
                    policy.position,
                    format_args!("the rules for {pattern} name too many ports and prefixes together"),
                )
            })?;
            tables.add(pattern, Verdict::allow(id), routes.table_for(reach, policy)?);
            tables.hosts.insert(id, host);
        }
        tables.refuse_idle_credentials(policy)?;
        if let Some(idle) =
            policy.hosts.iter().find(|rule| tables.hosts[&patterns[&rule.value.host]].outranks(&rule.value))
        {
            let cause = format!(
                "this rule for {} has no effect: on all its ports, a rule that needs the proxy decides",
                idle.value.host
            );
            return Err(policy.error(idle.position, cause));
        }

        // Such a query may leave, since musl gives up on a name whose first try is not answered. It opens nothing.
        let all: Vec<_> = patterns.keys().copied().chain(&policy.denied_hosts).collect();
        for suffix in BTreeSet::from_iter(search) {
            let verdict = Verdict::allow(
                rules.add(None, format_args!("a listed name may be tried with the search suffix {suffix}")),
            );
            let inside: Vec<_> = all
                .iter()
                .filter(|listed| listed.name.ends_with(&suffix.name) || suffix.name.ends_with(&listed.name))
                .collect();
            for extended in patterns.keys().filter_map(|pattern| pattern.with_suffix(suffix)) {
                if !inside.iter().any(|listed| listed.covers(&extended)) {
                    tables.add(&extended, verdict, table::NONE);
                }
            }
        }
        Ok(tables)
    }

    fn add(&mut self, pattern: &HostPattern, verdict: Verdict, table: u32) {
        let (name, bytes) = pattern.prefix();
        let key = (HostKey::POLICY_BITS + 8 * bytes as u32, HostKey { policy: [0; _], name });
        self.routes.insert(key, Route { verdict, table, exact: 0 });
    }

    /// Does what the kernel's longest-prefix map does. `name` is in lower case.
    pub(super) fn route(&self, name: &str) -> Route {
        let mut key = HostKey { policy: [0; _], name: HostName::new(name) };
        let unlisted = Route {
            verdict: Verdict::refuse(Kind::Unlisted, Fixed::UnlistedName.id()),
            table: table::NONE,
            exact: 0,
        };
        let mut lengths = (1..=size_of::<HostName>()).rev();
        let found = lengths.find_map(|bytes| {
            key.name.bytes[bytes..].fill(0);
            self.routes.get(&(HostKey::POLICY_BITS + 8 * bytes as u32, key)).copied()
        });
        found.unwrap_or(unlisted)
    }

    pub(super) fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.get(&self.route(name).verdict.rule())
    }

    fn refuse_idle_credentials(&self, policy: &Policy) -> Result<(), Error> {
        for credential in &policy.credentials {
            let Credential { host, ports, .. } = &credential.value;
            let rules = self.host(&host.name).map_or(&[][..], |host| &host.rules);
            let is_open = |range: &PortRange| {
                (range.first..=range.last).any(|port| rules.iter().any(|(_, rule)| rule.has_tcp_port(port)))
            };
            if let Some(closed) = ports.iter().find(|range| !is_open(range)) {
                let cause = format!(
                    "this credential has no effect: the rules for {host} do not open the port {closed}"
                );
                return Err(policy.error(credential.position, cause));
            }
        }
        Ok(())
    }
}

/// A credential opens its host, if no rule says anything about that.
fn listed_rules(policy: &Policy, rules: &mut Rules) -> Vec<(RuleId, Arc<HostRule>)> {
    let own = policy.hosts.iter().map(|rule| ("network.allow", rule.value.clone()));
    let patterns = || policy.hosts.iter().map(|rule| &rule.value.host).chain(&policy.denied_hosts);
    let credentials = policy.credentials.iter().map(|credential| &credential.value);
    let implied = credentials
        .filter(|credential| !patterns().any(|pattern| pattern.covers(&credential.host)))
        .map(|credential| ("credentials", HostRule::new(credential.host.clone(), credential.ports.clone())));
    own.chain(implied).map(|(key, rule)| (rules.add(Some(key), &rule), Arc::new(rule))).collect()
}

impl Host {
    /// Rules add up, but a wider one ends where a narrower one is denied or needs the proxy.
    fn at(pattern: &HostPattern, policy: &Policy, listed: &[(RuleId, Arc<HostRule>)]) -> Self {
        let mut rules: Vec<_> =
            listed.iter().filter(|(_, rule)| rule.host.covers(pattern)).cloned().collect();
        for denied in policy.denied_hosts.iter().filter(|denied| denied.covers(pattern)) {
            rules.retain(|(_, rule)| denied.covers(&rule.host));
        }
        let proxied = rules.iter().filter(|(_, rule)| rule.needs_proxy).map(|(_, rule)| rule.host.clone());
        for narrower in BTreeSet::from_iter(proxied) {
            rules.retain(|(_, rule)| narrower.covers(&rule.host));
        }
        let credentials = policy.credentials.iter().map(|credential| &credential.value);
        Self {
            rules,
            credentials: credentials.filter(|credential| credential.host == *pattern).cloned().collect(),
        }
    }

    fn proxied_ports(&self) -> impl Iterator<Item = &PortRange> {
        self.rules.iter().filter(|(_, rule)| rule.needs_proxy).flat_map(|(_, rule)| rule.port_ranges())
    }

    fn outranks(&self, rule: &HostRule) -> bool {
        let is_taken = |own: &PortRange| {
            self.proxied_ports().any(|other| other.first <= own.first && own.last <= other.last)
        };
        !rule.needs_proxy && rule.protocol != Some(Protocol::Icmp) && rule.port_ranges().iter().all(is_taken)
    }

    /// `None` if it would be too large.
    fn direct_reach(&self, address_rules: &[AddressRule]) -> Option<Reach> {
        let guarded =
            self.proxied_ports().chain(self.credentials.iter().flat_map(|credential| &credential.ports));
        let guarded = Vec::from_iter(BTreeSet::from_iter(guarded.copied()));
        let rules = || self.rules.iter().map(|(_, rule)| rule);
        let size = rules().map(|rule| rule.within.len().max(1) * rule.port_ranges().len()).sum::<usize>();
        // An address rule must not be a way round the proxy either. One for loopback means the sandbox's own.
        let opened = address_rules
            .iter()
            .filter(|rule| rule.may_open_any(&guarded) && !rule.prefix.addr().is_loopback());
        let prefixes: BTreeSet<_> = rules()
            .flat_map(|rule| rule.prefixes())
            .chain(opened.map(|rule| rule.prefix))
            .filter(|_| !guarded.is_empty())
            .collect();
        if size + prefixes.len() * guarded.len() > limits::PORT_ENTRIES_PER_POLICY {
            return None;
        }
        // A wildcard must not be a way round the proxy, on whatever port.
        let direct = rules()
            .filter(|rule| !rule.needs_proxy && (self.credentials.is_empty() || !rule.host.is_wildcard));
        Some(Reach {
            // On each prefix, since the longest decides.
            only_by_proxy: prefixes
                .into_iter()
                .map(|prefix| AddressRule { prefix, ports: guarded.clone(), protocol: None })
                .collect(),
            open: direct.flat_map(|rule| rule.reach()).collect(),
        })
    }
}
