//! Compiles address rules into the tables of `agent_common::network`, and looks destinations up in them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
};

use agent_common::{
    limits,
    network::{self, Address, Endpoint, PortKey, PrefixKey, Route, Routes},
    rule::{Fixed, Verdict},
    sandbox::NO_POLICY,
    violation::Kind,
};
use ipnet::{IpNet, Ipv6Net};

use super::{AddressRule, Error, NetworkDefault, Policy, PortRange, builtin::BLOCKS, compiled::Rules};

const DNS_PORT: u16 = 53;
const ALL_IPV4: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0, 0), 96);
const ALL_IPV6: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0);

/// Keyed by how many bits count, and the data. The keys carry no policy yet: its key is a hash of them.
#[derive(Debug, Default)]
pub struct RouteTables {
    pub prefixes: BTreeMap<(u32, PrefixKey), Route>,
    pub ports: BTreeMap<(u32, PortKey), Route>,
    last_table: u32,
}

impl RouteTables {
    pub(super) fn compile(policy: &Policy, resolvers: &[IpAddr], rules: &mut Rules) -> Result<Self, Error> {
        let verdict = match policy.default {
            NetworkDefault::Deny => Verdict::refuse(Kind::Unlisted, Fixed::DefaultDeny.id()),
            NetworkDefault::Public => Verdict::allow(Fixed::DefaultPublic.id()),
        };
        let default = Route { verdict, table: Route::FINAL, exact: 0 };

        let mut tables = Self::default();
        // In this order a prefix follows all those that contain it.
        let mut enclosing: Vec<(Ipv6Net, Route)> = Vec::new();
        for (prefix, rules) in by_prefix(policy, resolvers, rules) {
            enclosing.retain(|(outer, _)| outer.contains(&prefix));
            // No IPv6 rule says anything about IPv4.
            let outer = enclosing.last().filter(|_| prefix != ALL_IPV4).map_or(default, |(_, route)| *route);
            let route = tables.add_route(&rules, outer);
            enclosing.push((prefix, route));
            let key = PrefixKey::new(NO_POLICY, IpAddr::V6(prefix.addr()).into());
            tables.prefixes.insert((PrefixKey::POLICY_BITS + u32::from(prefix.prefix_len()), key), route);
            if tables.ports.len() > limits::PORT_ENTRIES_PER_POLICY {
                return Err(policy
                    .error(None, "the rules name too many different ports; use ranges, or fewer prefixes"));
            }
        }
        Ok(tables)
    }

    /// The route of one prefix: the first of its `rules` that matches, or else `outer`.
    fn add_route(&mut self, rules: &[(AddressRule, Route)], outer: Route) -> Route {
        let mut otherwise = outer;
        let mut claimed: BTreeMap<u8, Claims> = BTreeMap::new();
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

        self.last_table += 1;
        let table = self.last_table;
        self.ports.insert((PortKey::TABLE_BITS, PortKey::new(NO_POLICY, table, 0, 0)), otherwise);
        for (protocol, claims) in claimed {
            for (mut port, (end, route)) in claims.0 {
                while port < end {
                    let free_bits = port.trailing_zeros().min((end - port).ilog2());
                    let key = PortKey::new(NO_POLICY, table, protocol.into(), port as u16);
                    self.ports.insert((PortKey::ALL_BITS - free_bits, key), route);
                    port += 1 << free_bits;
                }
            }
        }
        Route { table, ..otherwise }
    }

    pub fn verdict(&self, to: &Endpoint, node_addresses: &[IpAddr]) -> Verdict {
        network::verdict(&Lookup { tables: self, node_addresses }, NO_POLICY, to)
    }
}

/// Each prefix's rules, strongest first.
fn by_prefix(
    policy: &Policy,
    resolvers: &[IpAddr],
    rules: &mut Rules,
) -> BTreeMap<Ipv6Net, Vec<(AddressRule, Route)>> {
    let mut groups = BTreeMap::from([(ALL_IPV6, Vec::new()), (ALL_IPV4, Vec::new())]);
    let mut add = |rule: AddressRule, verdict| {
        let prefix = match rule.prefix {
            IpNet::V4(prefix) => {
                Ipv6Net::new_assert(prefix.addr().to_ipv6_mapped(), prefix.prefix_len() + 96)
            }
            IpNet::V6(prefix) => prefix,
        };
        let route = Route { verdict, table: Route::FINAL, exact: (prefix.prefix_len() == 128).into() };
        groups.entry(prefix).or_default().push((rule, route));
    };
    for rule in &policy.deny {
        let block = BLOCKS.iter().find(|block| block.prefix.contains(&rule.prefix));
        let kind = block.map_or(Kind::NetworkOther, |block| block.kind);
        add(rule.clone(), Verdict::refuse(kind, rules.add(Some("network.deny"), rule)));
    }
    for rule in &policy.allow {
        add(rule.clone(), Verdict::allow(rules.add(Some("network.allow"), rule)));
    }
    for &resolver in resolvers {
        let address = IpAddr::from(Address::from(resolver).unwrapped());
        let rule =
            AddressRule { prefix: address.into(), ports: vec![PortRange::single(DNS_PORT)], protocol: None };
        add(rule, Verdict::allow(rules.add(Some("network.resolvers"), resolver)));
    }
    for block in BLOCKS.iter() {
        let rule = rules.add(None, format_args!("{} ({})", block.prefix, block.purpose));
        add(AddressRule::everything_at(block.prefix), Verdict::refuse(block.kind, rule));
    }
    groups
}

/// Ranges of ports that do not overlap: from the key to just before the value's end.
#[derive(Default)]
struct Claims(BTreeMap<u32, (u32, Route)>);

impl Claims {
    /// Takes what earlier claims have left of `range`.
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

/// Does in user space what the kernel's longest-prefix maps do.
struct Lookup<'a> {
    tables: &'a RouteTables,
    node_addresses: &'a [IpAddr],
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

    fn is_node_address(&self, address: &Address) -> bool {
        self.node_addresses.contains(&(*address).into())
    }
}
