//! Extracts from an event the operation that a sandbox attempted, in a form that a policy can evaluate.

use std::net::{Ipv4Addr, SocketAddr};

use agent_api::{Category, Event, Host, HostPort, Operation, Rule, Target};
use agent_common::{
    dns,
    files::Access,
    rule::{Fixed, Remedy},
    violation::{Control, Reason, Severity},
};

use crate::{PATH_QUESTIONS, Protocol};

/// Docker's embedded DNS server, which every policy lets a container query.
const DOCKERS_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const UNREADABLE: Inconclusive = "the event does not record what was requested";
pub const ISOLATED: Inconclusive = "the sandbox was isolated, so no policy was evaluated";

/// Why an event cannot be evaluated.
pub type Inconclusive = &'static str;

#[derive(Debug, PartialEq)]
pub enum Attempt<'a> {
    /// A link or a rename has two paths.
    File {
        paths: Vec<&'a str>,
        access: Access,
    },
    Connect {
        to: SocketAddr,
        protocol: Protocol,
        name: Option<&'a str>,
    },
    Lookup(&'a str),
    /// Traffic through the proxy. `request` is the method and the path, or `None` for a tunnel.
    Proxied {
        name: &'a str,
        port: u16,
        request: Option<(&'a str, &'a str)>,
    },
    Socket(&'a str),
    /// The path of a program or a library that was run. `None` for a memfd.
    Exec(Option<&'a str>),
    /// The key of a limit, and the value that was reached.
    Limit(&'static str, u32),
    /// Refused by a rule that one key of a policy can turn off.
    Configurable(Fixed),
    /// Refused under every policy.
    AlwaysRefused,
}

impl<'a> Attempt<'a> {
    /// `None` if the event does not depend on the policy.
    pub fn of(event: &'a Event) -> Option<Result<Self, Inconclusive>> {
        let rule = event.rule.fixed();
        let remedy = rule.map_or(Remedy::None, |rule| rule.facts().remedy);
        let is_other = event.is_violation() && event.reason == Reason::Other;
        let question = PATH_QUESTIONS.iter().find(|question| question.operation == event.operation);
        Some(match (event.control, rule) {
            // Traffic to the proxy has its own events, and no policy refuses a reply to an inbound peer.
            (_, Some(Fixed::Proxy | Fixed::Answer)) => return None,
            // A mount point changes nothing that lasts, and a client answers the challenge for its token.
            (_, Some(Fixed::MountPoint)) => return None,
            _ if is_token_challenge(event) => return None,
            _ if is_declined_websocket(event) => return None,
            (_, Some(Fixed::Isolated)) => Err(ISOLATED),
            (Category::Control(Control::Exec), Some(Fixed::Nameless | Fixed::Internal)) => {
                Ok(Self::AlwaysRefused)
            }
            _ if is_exec(event) => exec(event),
            (_, Some(Fixed::SetIdProgram)) => Ok(Self::AlwaysRefused),
            (_, Some(rule @ Fixed::UnreadableQuery)) => Ok(Self::Configurable(rule)),
            (Category::Control(Control::File), _) if !is_other => file(event, file_access(event)),
            _ if !is_other && let Some(question) = question => file(event, question.access),
            (_, Some(rule)) if matches!(remedy, Remedy::Set(..)) => Ok(Self::Configurable(rule)),
            _ if let Remedy::Raise(key) = remedy => match event.target {
                Target::Limit(reached) => Ok(Self::Limit(key, reached.try_into().unwrap_or(u32::MAX))),
                _ => Err(UNREADABLE),
            },
            (Category::Control(Control::Socket), _) if !is_other => match &event.target {
                Target::UnixSocket(name) => Ok(Self::Socket(name)),
                _ => Err(UNREADABLE),
            },
            (Category::Control(Control::Network), _) if !is_other || depends_on_policy(&event.rule) => {
                match network(event) {
                    Ok(Self::Connect { to, .. }) if to == (DOCKERS_RESOLVER, dns::PORT).into() => {
                        return None;
                    }
                    attempt => attempt,
                }
            }
            _ if !event.is_violation() => return None,
            _ if matches!(remedy, Remedy::List(_) | Remedy::Root(_)) => {
                Err("`explain` cannot evaluate this kind of operation")
            }
            _ => Ok(Self::AlwaysRefused),
        })
    }
}

fn is_exec(event: &Event) -> bool {
    event.control == Category::Control(Control::Exec) || event.operation == Operation::Exec
}

fn exec(event: &Event) -> Result<Attempt<'_>, Inconclusive> {
    match &event.target {
        Target::Path(path) if path.starts_with(".../memfd:") => Ok(Attempt::Exec(None)),
        Target::Path(path) if path.starts_with('/') => Ok(Attempt::Exec(Some(path))),
        _ => Err("the start of the path was not recorded"),
    }
}

/// Whether an event's files were in a container's layer. `None` if its rule does not show that.
pub fn is_in_layer(event: &Event) -> Option<bool> {
    match event.rule.fixed()? {
        Fixed::ContainerLayer | Fixed::ListedLayer => Some(true),
        Fixed::OutsideRoots | Fixed::NoLayer | Fixed::PasswordFile | Fixed::Home => Some(false),
        _ => None,
    }
}

/// Whether the proxy itself answered 426 to a WebSocket upgrade. That is no violation under any policy.
fn is_declined_websocket(event: &Event) -> bool {
    event.proxy.as_ref().is_some_and(|proxied| proxied.status == Some(426) && proxied.failure.is_some())
}

fn is_token_challenge(event: &Event) -> bool {
    event.severity == Severity::Noise
        && event.proxy.as_ref().is_some_and(|proxied| proxied.status == Some(407))
}

/// Whether a network refusal by this rule depends on the policy.
fn depends_on_policy(rule: &Rule) -> bool {
    use Fixed::{DefaultDeny, OnlyByProxy, Quiet, UnlistedName, UnlistedRequest, UnlistedServerName};
    matches!(
        rule,
        Rule::Entry(..)
            | Rule::Fixed(
                DefaultDeny | OnlyByProxy | Quiet | UnlistedName | UnlistedRequest | UnlistedServerName
            )
    )
}

fn file_access(event: &Event) -> Access {
    let is_closed = matches!(event.rule, Rule::Fixed(Fixed::Home | Fixed::ReadDefault));
    match event.operation {
        // Any other refusal of these operations concerns a device, or a writable descriptor.
        Operation::Read | Operation::Receive if event.reason == Reason::Secret || is_closed => Access::Read,
        Operation::Mkdir => Access::CreateDirectory,
        Operation::Symlink => Access::Replace,
        _ => Access::Write,
    }
}

fn file(event: &Event, access: Access) -> Result<Attempt<'_>, Inconclusive> {
    let paths = match &event.target {
        Target::Path(path) => vec![path.as_str()],
        Target::Paths(old, new) => vec![old.as_str(), new],
        // Only a version 1 journal has a link or a rename whose paths are ambiguous.
        _ => return Err("the event's old and new paths cannot be separated"),
    };
    if !paths
        .iter()
        .all(|path| path.starts_with('/') && !path.split('/').any(|name| name == "." || name == ".."))
    {
        return Err("the start of the path was not recorded");
    }
    Ok(Attempt::File { paths, access })
}

fn network(event: &Event) -> Result<Attempt<'_>, Inconclusive> {
    match &event.target {
        Target::Request { method, origin, path } => proxied(&origin.endpoint, Some((method, path))),
        Target::Tunnel(to) => proxied(to, None),
        Target::DnsName(name) => Ok(Attempt::Lookup(name)),
        // A query for the root, or one whose name could not be read.
        Target::Address(..) if event.operation == Operation::Lookup => Ok(Attempt::Lookup("")),
        &Target::Address(to, protocol) => {
            let protocol = Protocol::from_number(protocol).ok_or("only TCP, UDP and ICMP are replayed")?;
            // A resolver is contacted by its address, even if some name also resolves to it.
            Ok(Attempt::Connect {
                to,
                protocol,
                name: event.host.as_deref().filter(|_| to.port() != dns::PORT),
            })
        }
        _ => Err(UNREADABLE),
    }
}

fn proxied<'a>(to: &'a HostPort, request: Option<(&'a str, &'a str)>) -> Result<Attempt<'a>, Inconclusive> {
    match &to.host {
        &Host::Address(address) => {
            Ok(Attempt::Connect { to: (address, to.port).into(), protocol: Protocol::Tcp, name: None })
        }
        // Redaction may have made the name invalid.
        Host::Name(name) => {
            Host::parse(name).map(|_| Attempt::Proxied { name, port: to.port, request }).ok_or(UNREADABLE)
        }
    }
}
