//! Compiles address rules into the tables of `agent_common::network`, and looks destinations up in them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv6Addr},
};

use agent_common::{
    dns,
    hosts::table,
    limits,
    network::{self, Address, Endpoint, PortKey, PrefixKey, Route, Routes, exactness},
    rule::{Fixed, Verdict},
    sandbox::{NO_POLICY, PolicyKey},
    violation::Kind,
};
use ipnet::{IpNet, Ipv6Net};

use super::{
    AddressRule, Error, Located, NetworkDefault, NodeAddress, Policy, PortRange, Protocol, builtin::BLOCKS,
    compiled::Rules, prefix,
};

const ALL_IPV4: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0, 0), 96);
const ALL_IPV6: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0);
const BY_NAME: Verdict = Verdict::allow(Fixed::ByName.id());
pub(super) const ONLY_BY_PROXY: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::OnlyByProxy.id());
const QUIC: Verdict = Verdict::refuse(Kind::NetworkNoise, Fixed::Quic.id());
/// On other ports, the kernel programs recognise QUIC by its first datagram.
const QUIC_PORTS: [u16; 2] = [443, 8443];
const UNLISTED: Route = Route {
    verdict: Verdict::refuse(Kind::Unlisted, Fixed::DefaultDeny.id()),
    table: Route::FINAL,
    exact: exactness::PREFIX,
};

/// Rules with their verdicts, in order of precedence.
pub(super) type RuleList = Vec<(AddressRule, Verdict)>;

/// What a sandbox may reach among the addresses that a DNS name resolves to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Reachability {
    pub only_by_proxy: Vec<AddressRule>,
    pub open: Vec<AddressRule>,
}

/// The LPM trie entries for addresses and ports, keyed by prefix length and data. The policy's key is a hash of these,
/// so for now each key has only the number of a `table` in its place.
#[derive(Debug, Default)]
pub struct RouteTables {
    pub prefixes: BTreeMap<(u32, PrefixKey), Route>,
    pub ports: BTreeMap<(u32, PortKey), Route>,
    last_port_table: u32,
    /// The rules of `network.deny`, and those of `network.allow` and the resolvers, until `add_own_table`.
    own: [RuleList; 2],
    built_in: RuleList,
    reaches: HashMap<Reachability, u32>,
}

impl RouteTables {
    pub(super) fn compile(policy: &Policy, resolvers: &[IpAddr], rules: &mut Rules) -> Result<Self, Error> {
        let mut denied = RuleList::new();
        for rule in &policy.deny {
            let block = BLOCKS.iter().find(|block| block.prefix.contains(&rule.prefix));
            let kind = block.map_or(Kind::NetworkOther, |block| block.kind);
            denied.push((rule.clone(), Verdict::refuse(kind, rules.add(Some("network.deny"), rule))));
        }
        let mut allowed: RuleList = policy
            .allow
            .iter()
            .map(|rule| (rule.clone(), Verdict::allow(rules.add(Some("network.allow"), rule))))
            .collect();
        for Located { value: narrowed, .. } in &policy.allow_for_programs {
            let verdict = Verdict::allow(rules.add(Some("network.allow"), narrowed));
            allowed.extend(policy.admits(&narrowed.programs).then(|| (narrowed.rule.clone(), verdict)));
        }
        let mut tables = Self::default();
        for &resolver in resolvers {
            let address = Address::from(resolver).unwrapped();
            let verdict = Verdict::allow(rules.add(Some("network.resolvers"), resolver));
            let ports = vec![PortRange::single(dns::PORT)];
            allowed
                .push((AddressRule { prefix: IpAddr::from(address).into(), ports, protocol: None }, verdict));
            let key = (PrefixKey::ALL_BITS, PrefixKey::new(table::RESOLVERS.into(), address));
            tables
                .prefixes
                .insert(key, Route { verdict, table: Route::FINAL, exact: exactness::ADDRESS_AND_PORTS });
        }
        let usual = BLOCKS.iter().map(|block| (block.prefix, block.purpose, block.kind));
        let of_cluster =
            policy.cluster_networks.iter().map(|(prefix, purpose)| (*prefix, &**purpose, Kind::Private));
        for (prefix, purpose, kind) in usual.chain(of_cluster) {
            let rule = rules.add(None, format_args!("{prefix} ({purpose})"));
            tables.built_in.push((AddressRule::everything_at(prefix), Verdict::refuse(kind, rule)));
        }

        tables.own = [denied.clone(), allowed];
        if !policy.hosts.is_empty() || !policy.credentials.is_empty() {
            denied.extend(tables.built_in.iter().filter(|(_, verdict)| verdict.is(Kind::Metadata)).cloned());
            // Each name's own table decides whether it allows one of the node's addresses.
            tables.add_table(
                table::FORBIDDEN.into(),
                denied,
                Route { verdict: BY_NAME, exact: exactness::ADDRESS_AND_PORTS, ..UNLISTED },
            );
        }
        tables.check_size(policy).map(|()| tables)
    }

    /// Adds the policy's own table, which completes the compilation. `by_name` has the rules for the names in
    /// /etc/hosts. As for a name in DNS, an address rule comes first unless it would bypass the proxy.
    pub(super) fn add_own_table(&mut self, by_name: RuleList, policy: &Policy) -> Result<(), Error> {
        let default = match policy.default {
            NetworkDefault::Deny => UNLISTED,
            NetworkDefault::Public => {
                Route { verdict: Verdict::allow(Fixed::DefaultPublic.id()), ..UNLISTED }
            }
        };
        let [denied, allowed] = std::mem::take(&mut self.own);
        let (proxied, mut direct): (RuleList, RuleList) =
            by_name.into_iter().partition(|rule| rule.1 == ONLY_BY_PROXY);
        // The longest prefix decides, so a wider rule that allows the address is repeated for it.
        let addresses = BTreeSet::from_iter(direct.iter().map(|(rule, _)| rule.prefix));
        let mut repeated = RuleList::new();
        for address in addresses {
            let is_within = |prefix: IpNet| self.is_within(address.addr(), &[prefix]);
            if policy.default == NetworkDefault::Public && self.is_within(address.addr(), &prefix::EVERYWHERE)
            {
                direct.retain(|(rule, _)| rule.prefix != address);
            }
            let wider = allowed.iter().filter(|(rule, _)| is_within(rule.prefix));
            repeated.extend(
                wider.map(|(rule, verdict)| (AddressRule { prefix: address, ..rule.clone() }, *verdict)),
            );
        }
        self.add_table(
            NO_POLICY,
            [denied, proxied, allowed, repeated, direct, self.built_in.clone()].concat(),
            default,
        );
        self.check_size(policy)
    }

    /// Whether one of the prefixes contains the address, with no narrower private block around the address.
    pub(super) fn is_within(&self, address: IpAddr, prefixes: &[IpNet]) -> bool {
        let longest = |all: &mut dyn Iterator<Item = &IpNet>| {
            all.filter(|prefix| prefix.contains(&address)).map(IpNet::prefix_len).max()
        };
        let own = longest(&mut prefixes.iter());
        own.is_some() && own >= longest(&mut self.built_in.iter().map(|(rule, _)| &rule.prefix))
    }

    /// Returns the table for `reach`, and adds it if necessary. Names with the same reachability share a table.
    pub(super) fn table_for(&mut self, reach: Reachability, policy: &Policy) -> Result<u32, Error> {
        let table = self.reaches.get(&reach).copied().unwrap_or_else(|| self.add_reach(reach));
        self.check_size(policy).map(|()| table)
    }

    /// Builds temporary tables for `reach` alone, for a check that only user space makes.
    pub(super) fn with_only(&self, reach: Reachability) -> (Self, u32) {
        let mut tables = Self { built_in: self.built_in.clone(), ..Self::default() };
        let table = tables.add_reach(reach);
        (tables, table)
    }

    fn add_reach(&mut self, reach: Reachability) -> u32 {
        let table = table::FIRST_HOST_RULE + self.reaches.len() as u32;
        let own =
            reach.only_by_proxy.iter().map(|rule| (rule.clone(), ONLY_BY_PROXY)).chain(by_name(&reach.open));
        self.add_table(table.into(), own.chain(self.built_in.clone()).collect(), UNLISTED);
        self.reaches.insert(reach, table);
        table
    }

    fn is_too_large(&self) -> bool {
        self.ports.len().max(self.prefixes.len()) > limits::PORT_ENTRIES_PER_POLICY
    }

    fn check_size(&self, policy: &Policy) -> Result<(), Error> {
        if self.is_too_large() {
            return Err(policy.error(
                policy.position,
                "the rules list too many different ports; use ranges, or fewer prefixes",
            ));
        }
        Ok(())
    }

    /// Adds one table. It stops early once the tables are too large.
    fn add_table(&mut self, key: PolicyKey, listing: RuleList, default: Route) {
        // In this order a prefix follows all those that contain it.
        let mut enclosing: Vec<(Ipv6Net, Route)> = Vec::new();
        for (prefix, rules) in by_prefix(listing) {
            enclosing.retain(|(outer, _)| outer.contains(&prefix));
            // IPv6 rules never apply to IPv4.
            let outer = enclosing.last().filter(|_| prefix != ALL_IPV4).map_or(default, |(_, route)| *route);
            let route = self.add_route(key, &rules, outer);
            enclosing.push((prefix, route));
            let data = PrefixKey::new(key, IpAddr::V6(prefix.addr()).into());
            self.prefixes.insert((PrefixKey::POLICY_BITS + u32::from(prefix.prefix_len()), data), route);
            if self.is_too_large() {
                break;
            }
        }
    }

    /// The route of one prefix: the first of its `rules` that matches, or else `outer`.
    fn add_route(&mut self, policy: PolicyKey, rules: &[(AddressRule, Route)], outer: Route) -> Route {
        let mut otherwise = outer;
        let mut claimed: BTreeMap<u8, PortRoutes> = BTreeMap::new();
        for (rule, route) in rules {
            let Some(protocols) = rule.protocols() else {
                otherwise = *route;
                break;
            };
            let ranges = if rule.ports.is_empty() { &[PortRange::ALL][..] } else { &rule.ports };
            for &protocol in protocols {
                ranges.iter().for_each(|&range| claimed.entry(protocol).or_default().add(range, *route));
            }
        }
        if claimed.is_empty() {
            return otherwise;
        }

        self.last_port_table += 1;
        let table = self.last_port_table;
        self.ports.insert((PortKey::TABLE_BITS, PortKey::new(policy, table, 0, 0)), otherwise);
        for (protocol, claims) in claimed {
            for (mut port, (end, route)) in claims.0 {
                while port < end {
                    let free_bits = port.trailing_zeros().min((end - port).ilog2());
                    let key = PortKey::new(policy, table, protocol.into(), port as u16);
                    self.ports.insert((PortKey::ALL_BITS - free_bits, key), route);
                    port += 1 << free_bits;
                }
            }
        }
        Route { table, ..otherwise }
    }

    pub fn verdict(&self, to: &Endpoint, node_addresses: &[NodeAddress]) -> Verdict {
        self.verdict_in(NO_POLICY, to, node_addresses)
    }

    pub(super) fn verdict_in(
        &self,
        table: PolicyKey,
        to: &Endpoint,
        node_addresses: &[NodeAddress],
    ) -> Verdict {
        network::verdict(&Lookup { tables: self, node_addresses }, table, to)
    }
}

/// The rules for what a host rule opens. QUIC is refused only where a rule would allow the port, so that other
/// refusals keep their reason.
pub(super) fn by_name(open: &[AddressRule]) -> RuleList {
    let with_udp = open.iter().filter(|rule| rule.protocol.is_none_or(|protocol| protocol == Protocol::Udp));
    let quic = with_udp.flat_map(|rule| {
        let ports = QUIC_PORTS.into_iter().filter(|&port| PortRange::include(&rule.ports, port));
        ports.map(|port| {
            let (ports, protocol) = (vec![PortRange::single(port)], Some(Protocol::Udp));
            (AddressRule { prefix: rule.prefix, ports, protocol }, QUIC)
        })
    });
    quic.chain(open.iter().map(|rule| (rule.clone(), BY_NAME))).collect()
}

fn by_prefix(listing: RuleList) -> BTreeMap<Ipv6Net, Vec<(AddressRule, Route)>> {
    let mut groups = BTreeMap::from([(ALL_IPV6, Vec::new()), (ALL_IPV4, Vec::new())]);
    for (rule, verdict) in listing {
        let prefix = match rule.prefix {
            IpNet::V4(prefix) => {
                Ipv6Net::new_assert(prefix.addr().to_ipv6_mapped(), prefix.prefix_len() + 96)
            }
            IpNet::V6(prefix) => prefix,
        };
        let exact = match prefix.prefix_len() {
            // ICMP has no ports to name.
            128 if !rule.ports.is_empty() || rule.protocol == Some(Protocol::Icmp) => {
                exactness::ADDRESS_AND_PORTS
            }
            128 => exactness::ADDRESS,
            _ => exactness::PREFIX,
        };
        let route = Route { verdict, table: Route::FINAL, exact };
        groups.entry(prefix).or_default().push((rule, route));
    }
    groups
}

/// Disjoint port ranges, each with a route. The key is the first port, and the value has the exclusive end.
#[derive(Default)]
struct PortRoutes(BTreeMap<u32, (u32, Route)>);

impl PortRoutes {
    /// Assigns `route` to the parts of `range` that no earlier call has assigned.
    fn add(&mut self, range: PortRange, route: Route) {
        let (mut port, end) = (u32::from(range.first), u32::from(range.last) + 1);
        while port < end {
            port = match self.0.range(..=port).next_back() {
                Some((_, &(taken_until, _))) if taken_until > port => taken_until,
                _ => {
                    let free_until = self.0.range(port..end).next().map_or(end, |(&next, _)| next);
                    self.0.insert(port, (free_until, route));
                    free_until
                }
            };
        }
    }
}

/// Does in user space the lookups that the kernel does in its LPM tries.
struct Lookup<'a> {
    tables: &'a RouteTables,
    node_addresses: &'a [NodeAddress],
}

impl Routes for Lookup<'_> {
    fn by_prefix(&self, key: PrefixKey) -> Option<Route> {
        let octets: [u8; 16] = zerocopy::transmute!(key.address);
        let address = Ipv6Addr::from(octets);
        (0..=128).rev().find_map(|length| {
            let key = PrefixKey {
                address: IpAddr::V6(Ipv6Net::new_assert(address, length).network()).into(),
                ..key
            };
            self.tables.prefixes.get(&(PrefixKey::POLICY_BITS + u32::from(length), key)).copied()
        })
    }

    fn by_port(&self, key: PortKey) -> Option<Route> {
        let port = u32::from(u16::from_be_bytes(key.port));
        let by_port = (0..=16).map(|free_bits| {
            (
                PortKey::ALL_BITS - free_bits,
                PortKey { port: ((port >> free_bits << free_bits) as u16).to_be_bytes(), ..key },
            )
        });
        let otherwise = (PortKey::TABLE_BITS, PortKey { protocol: 0, port: [0; 2], ..key });
        by_port.chain([otherwise]).find_map(|key| self.tables.ports.get(&key).copied())
    }

    fn exactness_needed(&self, to: Endpoint) -> u32 {
        NodeAddress::exactness_needed(self.node_addresses, to)
    }
}
