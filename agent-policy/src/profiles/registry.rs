//! The package registry that a language's profile allows downloads from.

use std::{fmt, str::FromStr};

use agent_api::{Host, HostPort, Origin};
use serde::{Deserialize, Serialize};

use crate::{AddressRule, HostRule, PortRange, Protocol, is_metadata};

/// A company's mirror usually has a private address.
const WITHIN: [&str; 7] =
    ["0.0.0.0/0", "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "::/0", "fc00::/7"];

/// Where a tool is told its registry.
#[derive(Debug)]
pub struct Registry {
    pub variables: Vec<String>,
    pub settings: Vec<RegistrySetting>,
}

#[derive(Debug)]
pub struct RegistrySetting {
    /// It is absolute, or starts with `~/`.
    pub file: String,
    /// The start of the line that has the URL.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RegistryUrl {
    origin: Origin,
    path: String,
}

impl RegistrySetting {
    /// The value of the first line that sets the key to a URL, in an INI, TOML, YAML or XML file.
    pub fn value_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let is_separated = |rest: &&str| self.key.ends_with('>') || rest.starts_with([' ', '\t', '=', ':']);
        let outside_comments = text.split("-->").filter_map(|part| part.split("<!--").next());
        let lines = outside_comments
            .flat_map(str::lines)
            .map(|line| line.trim_start_matches([' ', '\t', '\u{feff}']));
        let values = lines.filter_map(|line| line.strip_prefix(&self.key).filter(is_separated));
        values.filter_map(|value| value.split(" #").next()).find(|value| value.contains("://"))
    }
}

impl RegistryUrl {
    /// The URLs in a setting's value, each without its user and password, and whether it had any.
    pub fn all_in(value: &str) -> impl Iterator<Item = Result<(Self, bool), String>> {
        let words = value.split([' ', '\t', ',', '|', '"', '\'', '<']);
        let urls = words.filter_map(|word| word.get(word.find("http")?..)?.split_once("://"));
        urls.map(|(scheme, rest)| {
            let authority = rest.split('/').next().unwrap_or(rest);
            let start = authority.rfind('@').map_or(0, |at| at + 1);
            Ok((format!("{scheme}://{}", &rest[start..]).parse()?, start > 0))
        })
    }

    /// The rule for downloads. The proxy sees no requests to an address, so that rule cannot refuse uploads.
    pub(super) fn rule(&self) -> Result<HostRule, AddressRule> {
        let (HostPort { host, port }, protocol) = (&self.origin.endpoint, Some(Protocol::Tcp));
        let ports = vec![PortRange::single(*port)];
        match host {
            &Host::Address(address) => Err(AddressRule { prefix: address.into(), ports, protocol }),
            Host::Name(name) => {
                let plain = HostRule::new(name.parse().expect("`from_str` has checked it"), ports);
                // Programs bypass the proxy for this name.
                if name == "localhost" {
                    return Ok(plain);
                }
                let within = WITHIN.iter().flat_map(|prefix| prefix.parse()).collect();
                let methods = ["GET", "HEAD"].map(str::to_owned).into();
                Ok(HostRule { within, methods, needs_proxy: true, ..plain })
            }
        }
    }

    /// Whether a part of the path looks random. Some registries take their token there.
    pub fn may_have_token(&self) -> bool {
        let is_random = |word: &str| {
            let kinds = [char::is_ascii_digit, char::is_ascii_lowercase, char::is_ascii_uppercase];
            word.len() >= 16 && kinds.iter().filter(|is_kind| word.chars().any(|c| is_kind(&c))).count() > 1
        };
        self.path.split(['/', '?', '&', '=', '-', '_']).any(is_random)
    }

    /// Whether the proxy refuses uploads to it.
    pub fn is_download_only(&self) -> bool {
        self.rule().is_ok_and(|rule| rule.needs_proxy)
    }
}

/// No error quotes the text, in case it has a password.
impl FromStr for RegistryUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (is_tls, rest) = match text.split_once("://") {
            Some(("https" | "sparse+https", rest)) => (true, rest),
            Some(("http" | "sparse+http", rest)) => (false, rest),
            _ => return Err("a registry's URL must start with https:// or http://".to_owned()),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if authority.contains('@') {
            return Err("a registry's URL must not have a password; add a credential for its host".to_owned());
        }
        let endpoint = HostPort::parse(authority, Some(Origin::default_port(is_tls)))
            .filter(|_| path.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or("a registry's URL must have a valid host, port and path")?;
        match &endpoint.host {
            &Host::Address(address) if is_metadata(address) => {
                return Err("a cloud's metadata service is not a registry".to_owned());
            }
            Host::Address(_) => {}
            Host::Name(name) => _ = name.parse::<crate::HostPattern>().map_err(|cause| cause.to_string())?,
        }
        Ok(Self { origin: Origin { endpoint, is_tls }, path: path.to_owned() })
    }
}

impl fmt::Display for RegistryUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path)
    }
}

impl TryFrom<String> for RegistryUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RegistryUrl> for String {
    fn from(url: RegistryUrl) -> Self {
        url.to_string()
    }
}
