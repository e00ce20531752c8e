//! Rules on host names, and the credentials that are bound to them.

use std::{fmt, str::FromStr};

use agent_api::{HostError, check_host_name, json_line};
use agent_common::{hosts::HostName, limits};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{AddressRule, PathPattern, PortRange, Programs, Protocol, SecretSource, prefix::EVERYWHERE};

/// A DNS name, or with a leading `*.` all of its subdomains.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern {
    pub(super) name: String,
    pub(super) is_wildcard: bool,
}

impl HostPattern {
    pub fn is_wildcard(&self) -> bool {
        self.is_wildcard
    }

    pub fn matches(&self, name: &str) -> bool {
        self.covers(&Self { name: name.to_owned(), is_wildcard: false })
    }

    /// Whether it matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let is_below = || other.name.strip_suffix(&self.name).is_some_and(|start| start.ends_with('.'));
        self == other || (self.is_wildcard && is_below())
    }

    /// The pattern with a DNS search suffix appended, as a resolver would query it. `None` if that is too long.
    pub(super) fn with_suffix(&self, suffix: &Self) -> Option<Self> {
        format!("{self}.{suffix}").parse().ok()
    }

    /// The prefix that every matching `HostName` has, and its length in bytes.
    pub(super) fn prefix(&self) -> (HostName, usize) {
        let dot = if self.is_wildcard { "." } else { "" };
        (HostName::new(&format!("{dot}{}", self.name)), self.name.len() + 1)
    }
}

impl FromStr for HostPattern {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let (name, is_wildcard) = text.strip_prefix("*.").map_or((text, false), |name| (name, true));
        check_host_name(name)?;
        if text.len() > limits::HOST_NAME_BYTES {
            return Err(HostError::TooLong);
        }
        Ok(Self { name: name.to_ascii_lowercase(), is_wildcard })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*." } else { "" }, self.name)
    }
}

impl TryFrom<String> for HostPattern {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.to_string()
    }
}

/// A `host` rule. An empty list matches everything, except that an empty `within` matches only public addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRule {
    pub host: HostPattern,
    pub ports: Vec<PortRange>,
    pub protocol: Option<Protocol>,
    pub within: Vec<IpNet>,
    /// Set by `proxy: true`, and for every rule with methods or paths.
    pub needs_proxy: bool,
    pub methods: Vec<String>,
    pub paths: Vec<PathPattern>,
    #[serde(default, skip_serializing_if = "Programs::is_empty")]
    pub programs: Programs,
}

impl HostRule {
    pub fn new(host: HostPattern, ports: Vec<PortRange>) -> Self {
        let (within, methods, paths, programs) = Default::default();
        Self { host, ports, protocol: None, within, needs_proxy: false, methods, paths, programs }
    }

    pub(super) fn has_tcp_port(&self, port: u16) -> bool {
        self.protocol.is_none_or(|protocol| protocol == Protocol::Tcp)
            && PortRange::include(&self.ports, port)
    }

    pub(super) fn inspects_requests(&self) -> bool {
        !(self.methods.is_empty() && self.paths.is_empty())
    }

    pub(super) fn port_ranges(&self) -> &[PortRange] {
        if self.ports.is_empty() { &[PortRange::ALL] } else { &self.ports }
    }

    pub(super) fn includes_ports_of(&self, other: &Self) -> bool {
        let includes = |range: &PortRange| {
            self.port_ranges().iter().any(|own| own.first <= range.first && range.last <= own.last)
        };
        other.port_ranges().iter().all(includes)
    }

    pub(super) fn prefixes(&self) -> Vec<IpNet> {
        if self.within.is_empty() { EVERYWHERE.to_vec() } else { self.within.clone() }
    }

    /// The address rules that apply to the addresses that its names resolve to.
    pub(super) fn reach(&self) -> impl Iterator<Item = AddressRule> {
        self.prefixes().into_iter().map(|prefix| AddressRule {
            prefix,
            ports: self.ports.clone(),
            protocol: self.protocol,
        })
    }
}

/// Parses the argument of `run --allow`: a name, optionally followed by a colon and ports.
impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, ports) = text.split_once(':').filter(|_| !text.contains('/')).unzip();
        let host = host.unwrap_or(text).parse().map_err(|cause: HostError| cause.to_string())?;
        Ok(Self::new(host, ports.map(str::parse).transpose()?.into_iter().collect()))
    }
}

/// Formats the rule in the syntax of a policy file.
impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(
            f: &mut fmt::Formatter<'_>,
            key: &str,
            items: &[impl fmt::Display],
            quote: &str,
        ) -> fmt::Result {
            let items: Vec<_> = items.iter().map(|item| format!("{quote}{item}{quote}")).collect();
            if items.is_empty() { Ok(()) } else { write!(f, ", {key}: [{}]", items.join(", ")) }
        }
        write!(f, "{{ host: \"{}\"", self.host)?;
        list(f, "ports", &self.ports, "")?;
        if let Some(protocol) = self.protocol {
            write!(f, ", protocol: {protocol}")?;
        }
        list(f, "within", &self.within, "\"")?;
        list(f, "methods", &self.methods, "")?;
        list(f, "paths", &Vec::from_iter(self.paths.iter().map(json_line)), "")?;
        let proxy = if self.needs_proxy && !self.inspects_requests() { ", proxy: true" } else { "" };
        write!(f, "{proxy}{} }}", self.programs)
    }
}

/// The source of a secret, and the requests that the proxy adds it to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub host: HostPattern,
    pub ports: Vec<PortRange>,
    #[serde(flatten)]
    pub source: SecretSource,
    pub header: String,
    /// The word before the secret, such as `Bearer`.
    pub scheme: Option<String>,
    /// Makes the secret the password of basic authentication.
    pub username: Option<String>,
    /// The environment variable that holds a placeholder in the sandbox.
    pub variable: Option<String>,
    #[serde(default, skip_serializing_if = "Programs::is_empty")]
    pub programs: Programs,
}
