//! Computes the remedy for a refusal: the narrowest change to the policy that would allow the operation.

mod boundaries;
mod temporary;

use std::{ffi::OsStr, net::IpAddr, os::unix::ffi::OsStrExt, path::Path};

use agent_api::json_line;
use agent_common::{
    dns,
    files::Access,
    network::Endpoint,
    rule::{Fixed, Remedy, Verdict},
    violation::{Control, Kind},
};

use super::{
    AddressRule, Compiled, ContainerLayer, HostPattern, HostRule, PathPattern, PortRange, Protocol,
    Resolvers, builtin::BLOCKS, compiled::Origin, homes::contents::PROBED, layer,
};

#[derive(Clone, Copy)]
pub enum Refused<'a> {
    File(&'a [u8], Access),
    /// A file that git tried to read.
    ReadByGit(&'a [u8]),
    /// A destination, and the DNS name that resolved to it, if any.
    Network(Endpoint, Option<&'a str>),
    /// A DNS name, and the port if it is known.
    Host(&'a str, Option<u16>),
    Request {
        host: &'a str,
        port: u16,
        method: &'a str,
        path: &'a str,
    },
    /// A path, or `@` and an abstract name.
    Socket(&'a [u8]),
    /// The limit that was reached.
    Limit(u64),
    Other,
}

impl<'a> Refused<'a> {
    /// The change to the policy that would allow the operation. `None` if no policy can allow it.
    pub fn remedy(self, policy: Option<&Compiled>, verdict: Verdict) -> Option<String> {
        let kind = verdict.kind()?;
        match policy
            .and_then(|policy| policy.rule(verdict.rule()))
            .map(|rule| (rule.origin, rule.key, &rule.entry))
        {
            Some((Origin::Hidden, ..)) => return None,
            Some((Origin::Policy, Some(key), entry)) if matches!(self, Self::ReadByGit(_)) => {
                return Some(format!(
                    "remove {entry} from {key}; but git reads it because it is tracked, or is being added, so better \
                     run `git update-index --assume-unchanged` on it outside the sandbox, or list it in .gitignore"
                ));
            }
            Some((Origin::Policy, Some(key), entry)) => return Some(format!("remove {entry} from {key}")),
            _ => {}
        }
        if let Self::ReadByGit(path) = self {
            return Self::File(path, Access::Read).remedy(policy, verdict);
        }
        if let Some(advice) =
            boundaries::advice(self, kind).filter(|_| verdict.rule() != Fixed::Isolated.id())
        {
            return Some(advice.to_owned());
        }
        // Outside the layer, a password file is a default secret like any other.
        let rule = Fixed::from_id(verdict.rule()).filter(|&rule| rule != Fixed::PasswordFile);
        let line = match (self, rule.map(|rule| rule.facts().remedy)) {
            (_, Some(Remedy::None)) => return None,
            _ if rule == Some(Fixed::ListedLayer)
                && kind == Kind::OutsideRoots
                && self.needs_layer(policy) =>
            {
                nested(ContainerLayer::KEY, "writable".to_owned())
            }
            // A memfd has no path that an entry could name.
            (Self::File(path, Access::Execute), Some(Remedy::List(_))) if !path.starts_with(b"/") => {
                return None;
            }
            (_, Some(Remedy::Root(key))) => nested(key, format!("[{}]", root_for(self.path()?)?)),
            (_, Some(Remedy::List(key))) => nested(key, format!("[{}]", self.exact_entry(kind)?)),
            (Self::Limit(limit), Some(Remedy::Raise(key))) => nested(key, (limit * 2).to_string()),
            (_, Some(Remedy::Raise(_))) => return None,
            (_, Some(Remedy::Set(key, value))) if rule == Some(Fixed::MountDenied) => {
                nested(key, value.to_owned()) + ", and mount in a user namespace"
            }
            _ if rule == Some(Fixed::OtherProgram) => {
                return Some(
                    "add the program to that rule's `programs`, if the sandbox cannot write it".to_owned(),
                );
            }
            (_, Some(Remedy::Set(key, value))) => nested(key, value.to_owned()),
            (_, Some(Remedy::Destination)) if rule == Some(Fixed::OnlyByProxy) => {
                return Some(
                    "have the program look the host up in DNS and connect over TCP, so that it is redirected to the proxy"
                        .to_owned(),
                );
            }
            // With no fixed rule, the refusal came from a default: a secret, a protected path or a private prefix.
            (Self::File(path, access), None) if kind.labels().0 == Control::File => {
                let pattern = nearest_pattern(path)?;
                match (access, kind) {
                    (Access::Read, _) => format!("files: {{ allowRead: [{pattern}] }}"),
                    (_, Kind::Secret | Kind::SecretProbe) => {
                        format!("files: {{ allowRead: [{pattern}], write: [{pattern}] }}")
                    }
                    // A protected path, or a default secret that `allowRead` has made readable.
                    _ => format!("files: {{ write: [{pattern}] }}"),
                }
            }
            (_, None | Some(Remedy::Destination)) => self.destination(policy, rule)?,
        };
        Some(format!("add {line}"))
    }

    fn path(self) -> Option<&'a [u8]> {
        if let Self::File(path, _) = self { Some(path) } else { None }
    }

    /// Whether a package manager seems to be at work, and a writable layer would let it. An entry for the one path
    /// would only lead to the next refusal, and one for `/usr` would open the volumes below that.
    fn needs_layer(self, policy: Option<&Compiled>) -> bool {
        let Some(path) = self.path().map(|path| Path::new(OsStr::from_bytes(path))) else { return false };
        layer::is_of_packages(path)
            && policy.is_none_or(|it| it.path_trie.verdict_in_layer(path, Access::Write).allows())
    }

    /// The list entry for exactly this path or socket. It is quoted because a sandbox chose it.
    fn exact_entry(self, kind: Kind) -> Option<String> {
        if let Self::Socket(name) = self {
            let name = str::from_utf8(name).ok().filter(|name| name.len() > 1 && !name.contains('*'))?;
            return Some(json_line(&name));
        }
        // Allowing a directory above a root would expose all of that root's siblings.
        let path = str::from_utf8(self.path()?).ok()?;
        let is_above_root =
            kind == Kind::Expected && !PROBED.iter().any(|name| Path::new(path).ends_with(name));
        PathPattern::literal(path).ok().filter(|_| !is_above_root).map(|pattern| json_line(&pattern))
    }

    fn destination(self, policy: Option<&Compiled>, rule: Option<Fixed>) -> Option<String> {
        Some(match (self, rule) {
            // An address rule would let the queries out, but their answers would open no address for a `host` rule.
            (Self::Network(to, _), None | Some(Fixed::DefaultDeny | Fixed::NodeAddress)) if is_dns(to) => {
                let is_auto = policy.is_some_and(|it| matches!(it.policy.resolvers, Resolvers::Auto(_)));
                let server = json_line(&IpAddr::from(to.address.unwrapped()));
                let auto = if is_auto { "auto, " } else { "" };
                format!("network: {{ resolvers: [{auto}{server}] }}, if you trust that DNS server")
            }
            // An address rule would open the address to every name, and would not reach a host that needs the proxy.
            (Self::Network(to, Some(name)), None | Some(Fixed::NodeAddress | Fixed::ProxyLoopback))
                if exact(name).is_some() =>
            {
                let AddressRule { prefix, ports, protocol } = rule_for(to);
                let in_force = policy.and_then(|it| Some(it.rules_at(name, to.port).first()?.1.clone()));
                let rule = match in_force.filter(|rule| rule.needs_proxy) {
                    Some(rule) => rule,
                    None => HostRule { protocol, ..HostRule::new(exact(name)?, ports.clone()) },
                };
                format!("network: {{ allow: [{}] }}", HostRule { within: vec![prefix], ports, ..rule })
            }
            (Self::Network(to, Some(name)), Some(Fixed::DefaultDeny)) if exact(name).is_some() => {
                let AddressRule { ports, protocol, .. } = rule_for(to);
                format!(
                    "network: {{ allow: [{}] }}",
                    HostRule { protocol, ..HostRule::new(exact(name)?, ports) }
                )
            }
            (Self::Network(to, Some(name)), Some(Fixed::UnlistedServerName)) => {
                let AddressRule { prefix, ports, protocol } = rule_for(to);
                let within = Vec::from_iter(
                    BLOCKS.iter().any(|block| block.prefix.contains(&prefix)).then_some(prefix),
                );
                format!(
                    "network: {{ allow: [{}] }}",
                    HostRule { protocol, within, ..HostRule::new(exact(name)?, ports) }
                )
            }
            (Self::Host(name, port), Some(Fixed::UnlistedName | Fixed::DefaultDeny | Fixed::Quiet)) => {
                let ports = port.map(PortRange::single).into_iter().collect();
                format!("network: {{ allow: [{}] }}", HostRule::new(exact(name)?, ports))
            }
            (Self::Request { host, port, method, path }, Some(Fixed::UnlistedRequest | Fixed::Quiet)) => {
                let is_plain = |text: &str| {
                    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~%@".contains(&byte))
                };
                let path = PathPattern::literal(path).ok().filter(|_| is_plain(path) && is_plain(method))?;
                let (methods, paths) = (vec![method.to_owned()], vec![path]);
                let rule =
                    HostRule { methods, paths, ..HostRule::new(exact(host)?, vec![PortRange::single(port)]) };
                let deciding = policy?.rules_at(host, port).first()?.1.host.clone();
                let caveat = format!(", and repeat for that host the rules of {deciding}, which it replaces");
                format!("network: {{ allow: [{rule}] }}{}", if deciding.is_wildcard() { &caveat } else { "" })
            }
            (
                Self::Network(to, _),
                None
                | Some(Fixed::DefaultDeny | Fixed::NodeAddress | Fixed::NoServerName | Fixed::UnlistedCaller),
            ) => {
                format!("network: {{ allow: [{}] }}", rule_for(to))
            }
            _ => return None,
        })
    }
}

/// `a.b` and `1` give `a: { b: 1 }`.
fn nested(key: &str, value: String) -> String {
    match key.split_once('.') {
        Some((outer, inner)) => format!("{outer}: {{ {} }}", nested(inner, value)),
        None => format!("{key}: {value}"),
    }
}

/// The write root for a path, which also covers the next temporary file of its kind.
fn root_for(path: &[u8]) -> Option<String> {
    let text = str::from_utf8(path).ok().filter(|text| !text.contains('*'));
    let pattern = text.and_then(temporary::generalised).and_then(|text| text.parse::<PathPattern>().ok());
    pattern.map(|pattern| json_line(&pattern)).or_else(|| nearest_pattern(path))
}

/// The path, or its nearest ancestor that a policy can express. It is quoted because a sandbox chose it.
fn nearest_pattern(path: &[u8]) -> Option<String> {
    let ends = (1..=path.len()).rev().filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
    let mut patterns = ends.filter_map(|end| PathPattern::literal(str::from_utf8(&path[..end]).ok()?).ok());
    patterns.next().map(|pattern| json_line(&pattern))
}

/// The pattern for exactly this name. A sandbox chose the name, so it must not produce a remedy with a wildcard.
fn exact(name: &str) -> Option<HostPattern> {
    name.parse().ok().filter(|pattern: &HostPattern| !pattern.is_wildcard())
}

fn is_dns(to: Endpoint) -> bool {
    to.port == dns::PORT && matches!(Protocol::from_number(to.protocol), Some(Protocol::Tcp | Protocol::Udp))
}

fn rule_for(to: Endpoint) -> AddressRule {
    let protocol = Protocol::from_number(to.protocol);
    let has_port = matches!(protocol, Some(Protocol::Tcp | Protocol::Udp)) && to.port != 0;
    let ports = has_port.then(|| PortRange::single(to.port)).into_iter().collect();
    AddressRule { prefix: IpAddr::from(to.address.unwrapped()).into(), ports, protocol }
}
