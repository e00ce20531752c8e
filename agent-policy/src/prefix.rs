//! Rules on addresses, ports and protocols.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use agent_api::Protocol;
use agent_common::network::{self, Address};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

pub const EVERYWHERE: [IpNet; 2] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0)),
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0)),
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AddressRule {
    pub prefix: IpNet,
    /// Empty means all.
    pub ports: Vec<PortRange>,
    pub protocol: Option<Protocol>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl AddressRule {
    pub fn everything_at(prefix: IpNet) -> Self {
        Self { prefix, ports: Vec::new(), protocol: None }
    }

    pub fn may_open_any(&self, ports: &[PortRange]) -> bool {
        let overlaps =
            |own: &PortRange| ports.iter().any(|other| own.first <= other.last && other.first <= own.last);
        self.ports.is_empty() || self.ports.iter().any(overlaps)
    }

    /// The IP protocols that the rule is limited to. `None` means all.
    pub fn protocols(&self) -> Option<&'static [u8]> {
        let with_ports: &[u8] = &[network::TCP, network::UDP];
        self.protocol.map(Protocol::numbers).or((!self.ports.is_empty()).then_some(with_ports))
    }
}

/// Formats the rule in the syntax of a policy file.
impl fmt::Display for AddressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix {
            IpNet::V4(prefix) => write!(f, "{{ cidr: {prefix}")?,
            IpNet::V6(prefix) => write!(f, "{{ cidr: \"{prefix}\"")?,
        }
        if !self.ports.is_empty() {
            write!(
                f,
                ", ports: [{}]",
                self.ports.iter().map(PortRange::to_string).collect::<Vec<_>>().join(", ")
            )?;
        }
        if let Some(protocol) = self.protocol {
            write!(f, ", protocol: {protocol}")?;
        }
        f.write_str(" }")
    }
}

/// Parses the argument of `run --allow`: an address or a prefix, optionally followed by a colon and ports.
impl FromStr for AddressRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (prefix, ports) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((prefix, "")) => (prefix, None),
            Some((prefix, rest)) => (prefix, Some(rest.strip_prefix(':').unwrap_or(rest))),
            None if text.matches(':').count() > 1 => (text, None),
            None => text.split_once(':').map_or((text, None), |(prefix, ports)| (prefix, Some(ports))),
        };
        let ports = ports.map(str::parse).transpose()?.into_iter().collect();
        Ok(Self { prefix: parse(prefix)?, ports, protocol: None })
    }
}

impl PortRange {
    pub const ALL: Self = Self { first: 0, last: u16::MAX };

    pub fn single(port: u16) -> Self {
        Self { first: port, last: port }
    }

    /// Whether `list` includes the port. An empty list includes every port.
    pub fn include(list: &[Self], port: u16) -> bool {
        list.is_empty() || list.iter().any(|range| (range.first..=range.last).contains(&port))
    }
}

impl FromStr for PortRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Self { first, last }),
            _ => Err("a port is a number from 1 to 65535, or a range such as 8000-8100"),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

/// Parses a CIDR prefix, or a single address.
pub fn parse(text: &str) -> Result<IpNet, String> {
    let (address, length) =
        text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
    let mut prefix = IpNet::from(parse_address(address)?);
    if let Some(length) = length {
        let longest = prefix.max_prefix_len();
        let shortened = length.parse().ok().and_then(|length| IpNet::new(prefix.addr(), length).ok());
        prefix = shortened.ok_or(format!("`{text}`: the length after `/` must be from 0 to {longest}"))?;
    }
    if prefix != prefix.trunc() {
        let (network, single) = (prefix.trunc(), IpNet::from(prefix.addr()));
        return Err(format!(
            "`{text}` has host bits set; write {network} for the network or {single} for the address"
        ));
    }
    Ok(prefix)
}

/// Parses an address. Rejects the forms that the kernel never looks up, since a rule for one would have no effect.
pub fn parse_address(text: &str) -> Result<IpAddr, String> {
    let address: IpAddr = text.parse().map_err(|_| format!("`{text}` is not an IPv4 or IPv6 address"))?;
    let unwrapped = Address::from(address).unwrapped();
    if unwrapped.is_teredo() {
        return Err(format!("`{text}` is a Teredo address, which is always refused"));
    }
    if address.is_ipv6() && unwrapped.is_v4() {
        return Err(format!(
            "`{text}` is treated as the IPv4 address inside it; write {}",
            IpAddr::from(unwrapped)
        ));
    }
    Ok(address)
}
