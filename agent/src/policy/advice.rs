//! The narrowest change to a policy that would allow what it refused.

use std::net::IpAddr;

use agent_common::{
    files::Access,
    network::Endpoint,
    rule::{Fixed, Verdict},
    violation::Kind,
};

use super::{AddressRule, Compiled, PathPattern, PortRange, Protocol};
use crate::model::json_line;

#[derive(Clone, Copy)]
pub enum Refused<'a> {
    File(&'a [u8], Access),
    Network(Endpoint),
    /// A path, or `@` and an abstract name.
    Socket(&'a [u8]),
    /// The limit that was reached.
    Fork(u64),
    Other,
}

impl Refused<'_> {
    /// `None` if no policy can allow it.
    pub fn remedy(self, policy: Option<&Compiled>, verdict: Verdict) -> Option<String> {
        let kind = verdict.kind()?;
        if let Some(rule) = policy.and_then(|policy| policy.rule(verdict.rule()))
            && let Some(key) = rule.key
        {
            return Some(format!("remove {} from {key}", rule.entry));
        }
        let line = match (self, Fixed::from_id(verdict.rule())) {
            (Self::File(path, _), Some(Fixed::OutsideRoots | Fixed::HostSharedMemory)) => {
                format!("files: {{ write: [{}] }}", nearest_pattern(path)?)
            }
            (Self::File(path, Access::Read), None) => {
                format!("files: {{ allowRead: [{}] }}", nearest_pattern(path)?)
            }
            (Self::File(path, _), None) if kind == Kind::Secret => {
                format!("files: {{ allowRead: [{0}], write: [{0}] }}", nearest_pattern(path)?)
            }
            // A default secret that `allowRead` has lifted.
            (Self::File(path, _), None) => format!("files: {{ write: [{}] }}", nearest_pattern(path)?),
            (Self::Socket(name), Some(Fixed::UnixSocket)) => {
                let name = str::from_utf8(name).ok().filter(|name| name.len() > 1 && !name.contains('*'))?;
                format!("network: {{ unixSockets: [{}] }}", json_line(&name))
            }
            (_, Some(Fixed::MountDenied)) => {
                return Some("add process: { mount: nested }, and mount in a user namespace".to_owned());
            }
            (Self::Network(to), None | Some(Fixed::DefaultDeny | Fixed::NodeAddress)) => {
                format!("network: {{ allow: [{}] }}", rule_for(to))
            }
            (Self::Fork(limit), Some(Fixed::MaxProcesses)) => {
                format!("process: {{ maxProcesses: {} }}", limit * 2)
            }
            (Self::Fork(limit), Some(Fixed::ForksPerSecond)) => {
                format!("process: {{ forksPerSecond: {} }}", limit * 2)
            }
            (_, Some(Fixed::PtraceDenied)) => "process: { ptrace: inside }".to_owned(),
            _ => return None,
        };
        Some(format!("add {line}"))
    }
}

/// The path, or the nearest folder above it that a policy can name. Quoted, as a sandbox chose it.
fn nearest_pattern(path: &[u8]) -> Option<String> {
    let ends = (1..=path.len()).rev().filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
    let mut patterns = ends.filter_map(|end| PathPattern::literal(str::from_utf8(&path[..end]).ok()?).ok());
    patterns.next().map(|pattern| json_line(&pattern))
}

fn rule_for(to: Endpoint) -> AddressRule {
    let protocol = Protocol::from_number(to.protocol);
    let has_port = matches!(protocol, Some(Protocol::Tcp | Protocol::Udp)) && to.port != 0;
    let ports = has_port.then(|| PortRange::single(to.port)).into_iter().collect();
    AddressRule { prefix: IpAddr::from(to.address.unwrapped()).into(), ports, protocol }
}
