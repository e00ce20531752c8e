//! Compiles host rules into the tables of `agent_common::hosts`, and looks DNS names up in them.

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
    AddressRule, Credential, Error, HostPattern, HostRule, NetworkDefault, Policy, PortRange, Protocol,
    compiled::Rules,
    hosts_file::StaticHosts,
    routes::{self, Reachability, RouteTables, RuleList},
};

pub(super) const QUIET: Verdict = Verdict::refuse(Kind::NetworkNoise, Fixed::Quiet.id());

#[derive(Debug, Default)]
pub struct HostTables {
    /// LPM trie entries, keyed by prefix length and data. The keys do not contain the policy's key yet.
    pub routes: BTreeMap<(u32, HostKey), Route>,
    /// Keyed by the rule id in a route's verdict.
    hosts: BTreeMap<RuleId, Host>,
}

/// The rules and credentials for all DNS names that have the same most specific pattern.
#[derive(Debug)]
pub(super) struct Host {
    pub rules: Vec<(RuleId, Arc<HostRule>)>,
    pub credentials: Vec<Credential>,
}

impl HostTables {
    pub(super) fn compile(
        policy: &Policy,
        search: &[HostPattern],
        static_hosts: &StaticHosts,
        routes: &mut RouteTables,
        rules: &mut Rules,
    ) -> Result<Self, Error> {
        let mut tables = Self::default();
        let listed = listed_rules(policy, static_hosts, rules);
        for pattern in &policy.denied_hosts {
            let rule = rules.add(Some("network.deny"), HostRule::new(pattern.clone(), Vec::new()));
            tables.add(pattern, Verdict::refuse(Kind::NetworkOther, rule), table::NONE);
        }
        if let Some(ineffective) =
            policy.hosts.iter().find(|rule| policy.denied_hosts.contains(&rule.value.host))
        {
            return Err(policy.error(
                ineffective.position,
                format_args!("{} has no effect: network.deny lists it too", ineffective.value.host),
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
            let reach = host.direct_reachability(policy).ok_or_else(|| {
                policy.error(
                    policy.position,
                    format_args!("the rules for {pattern} have too many combinations of ports and prefixes"),
                )
            })?;
            tables.add(pattern, Verdict::allow(id), routes.table_for(reach, policy)?);
            tables.hosts.insert(id, host);
        }
        tables.reject_ineffective_credentials(policy)?;
        if let Some(ineffective) =
            policy.hosts.iter().find(|rule| tables.hosts[&patterns[&rule.value.host]].outranks(&rule.value))
        {
            let cause = format!(
                "this rule for {} has no effect: on all its ports, a rule that needs the proxy takes precedence",
                ineffective.value.host
            );
            return Err(policy.error(ineffective.position, cause));
        }

        let all: Vec<_> = patterns.keys().copied().chain(&policy.denied_hosts).collect();
        // Under `default: public` nothing refuses these hosts.
        let quiet = policy
            .quiet
            .iter()
            .filter(|rule| rule.paths.is_empty() && policy.default == NetworkDefault::Deny);
        for pattern in quiet.map(|rule| &rule.host) {
            let extended = search.iter().filter_map(|suffix| pattern.with_suffix(suffix));
            for name in extended.chain([pattern.clone()]) {
                if !all.iter().any(|listed| listed.covers(&name)) {
                    tables.add(&name, QUIET, table::NONE);
                }
            }
        }

        // Allow queries with a search suffix, since musl gives up on a name if its first query is not answered. Their
        // answers allow no addresses.
        for suffix in BTreeSet::from_iter(search) {
            let verdict =
                Verdict::allow(rules.add(
                    None,
                    format_args!("an allowlisted name may be tried with the search suffix {suffix}"),
                ));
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

    /// The rules for the policy's own address table that stand in for DNS answers about the names in /etc/hosts.
    pub(super) fn static_rules(
        &self,
        policy: &Policy,
        static_hosts: &StaticHosts,
        routes: &RouteTables,
    ) -> RuleList {
        let (mut all, mut proxied) = (RuleList::new(), RuleList::new());
        for (name, address) in static_hosts.entries() {
            let Some(host) = self.host(&name.name) else { continue };
            let at = |ports: &[PortRange], protocol| AddressRule {
                prefix: (*address).into(),
                ports: ports.into(),
                protocol,
            };
            let guarded = host.guarded_ports();
            let reaching = host.rules.iter().filter(|(_, rule)| routes.is_within(*address, &rule.prefixes()));
            for (id, rule) in reaching {
                // The SNI is not checked on loopback, and the proxy is not reached through it.
                if !address.is_loopback() {
                    proxied
                        .extend((!guarded.is_empty()).then(|| (at(&guarded, None), routes::ONLY_BY_PROXY)));
                    all.extend(
                        (host.is_direct(rule) && policy.admits(&rule.programs))
                            .then(|| routes::by_name(&[at(&rule.ports, rule.protocol)]))
                            .into_iter()
                            .flatten(),
                    );
                } else if guarded.is_empty() && policy.admits(&rule.programs) {
                    all.push((at(&rule.ports, rule.protocol), Verdict::allow(*id)));
                }
            }
        }
        [proxied, all].concat()
    }

    fn add(&mut self, pattern: &HostPattern, verdict: Verdict, table: u32) {
        let (name, bytes) = pattern.prefix();
        let key = (HostKey::POLICY_BITS + 8 * bytes as u32, HostKey { policy: [0; _], name });
        self.routes.insert(key, Route { verdict, table, exact: 0 });
    }

    /// Looks a name up as the kernel's LPM trie does. `name` is in lower case.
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

    fn reject_ineffective_credentials(&self, policy: &Policy) -> Result<(), Error> {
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

/// The policy's host rules, plus an implied rule for each credential whose host no rule covers.
fn listed_rules(
    policy: &Policy,
    static_hosts: &StaticHosts,
    rules: &mut Rules,
) -> Vec<(RuleId, Arc<HostRule>)> {
    let own = policy.hosts.iter().map(|rule| ("network.allow", rule.value.clone()));
    let patterns = || policy.hosts.iter().map(|rule| &rule.value.host).chain(&policy.denied_hosts);
    let credentials = policy.credentials.iter().map(|credential| &credential.value);
    let implied = credentials
        .filter(|credential| !patterns().any(|pattern| pattern.covers(&credential.host)))
        .map(|Credential { host, ports, programs, .. }| {
            (
                "credentials",
                HostRule { programs: programs.clone(), ..HostRule::new(host.clone(), ports.clone()) },
            )
        });
    own.chain(implied)
        .map(|(key, rule)| (rules.add(Some(key), &rule), Arc::new(static_hosts.widen(rule))))
        .collect()
}

impl Host {
    /// Collects the rules for `pattern`. Rules are additive, but a wider rule does not apply where a narrower pattern
    /// is denied or needs the proxy.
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

    /// The ports that only the proxy may connect to.
    fn guarded_ports(&self) -> Vec<PortRange> {
        let of_credentials = self.credentials.iter().flat_map(|credential| &credential.ports);
        Vec::from_iter(BTreeSet::from_iter(self.proxied_ports().chain(of_credentials).copied()))
    }

    /// Whether the rule lets a sandbox connect by itself. A wildcard rule must not bypass the proxy on any port.
    fn is_direct(&self, rule: &HostRule) -> bool {
        !rule.needs_proxy && (self.credentials.is_empty() || !rule.host.is_wildcard)
    }

    fn outranks(&self, rule: &HostRule) -> bool {
        let is_taken = |own: &PortRange| {
            self.proxied_ports().any(|other| other.first <= own.first && own.last <= other.last)
        };
        !rule.needs_proxy && rule.protocol != Some(Protocol::Icmp) && rule.port_ranges().iter().all(is_taken)
    }

    /// The addresses and ports that a sandbox may reach directly, and those that need the proxy. `None` if the table
    /// would be too large.
    fn direct_reachability(&self, policy: &Policy) -> Option<Reachability> {
        let guarded = self.guarded_ports();
        let rules = || self.rules.iter().map(|(_, rule)| rule);
        let size = rules().map(|rule| rule.within.len().max(1) * rule.port_ranges().len()).sum::<usize>();
        // An address rule must not bypass the proxy either. A loopback rule is exempt, as it means the sandbox's own loopback.
        let opened = policy
            .address_rules()
            .filter(|rule| rule.may_open_any(&guarded) && !rule.prefix.addr().is_loopback());
        let prefixes: BTreeSet<_> = rules()
            .flat_map(|rule| rule.prefixes())
            .chain(opened.map(|rule| rule.prefix))
            .filter(|_| !guarded.is_empty())
            .collect();
        if size + prefixes.len() * guarded.len() > limits::PORT_ENTRIES_PER_POLICY {
            return None;
        }
        let direct = rules().filter(|rule| self.is_direct(rule) && policy.admits(&rule.programs));
        Some(Reachability {
            // Repeated for each prefix, since the longest prefix decides.
            only_by_proxy: prefixes
                .into_iter()
                .map(|prefix| AddressRule { prefix, ports: guarded.clone(), protocol: None })
                .collect(),
            open: direct.flat_map(|rule| rule.reach()).collect(),
        })
    }
}
