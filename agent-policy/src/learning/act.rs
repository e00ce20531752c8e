//! What an event asks of a policy.

use std::net::{Ipv4Addr, SocketAddr};

use agent_api::{Category, Event, Host, HostPort, Operation, Rule, Target};
use agent_common::{
    dns,
    files::Access,
    rule::{Fixed, Remedy},
    violation::{Control, Reason},
};

use crate::{PATH_QUESTIONS, Protocol};

/// Every policy lets a container ask it.
const DOCKERS_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const UNREADABLE: Doubt = "the event does not say what was asked for";
pub const ISOLATED: Doubt = "the sandbox was isolated, so no policy was asked";

/// Why an event cannot be judged.
pub type Doubt = &'static str;

#[derive(Debug, PartialEq)]
pub enum Act<'a> {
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
    /// With the method and the path, unless it was a tunnel.
    Proxied {
        name: &'a str,
        port: u16,
        request: Option<(&'a str, &'a str)>,
    },
    Socket(&'a str),
    /// The key of a limit, and the value that was reached.
    Limit(&'static str, u32),
    /// Refused by a rule that one key of a policy lifts.
    Liftable(Fixed),
    /// Refused under every policy.
    Barred,
}

impl<'a> Act<'a> {
    /// `None` if no policy has a say in it.
    pub fn of(event: &'a Event) -> Option<Result<Self, Doubt>> {
        let rule = event.rule.fixed();
        let remedy = rule.map_or(Remedy::None, |rule| rule.facts().remedy);
        let is_other = event.is_violation() && event.reason == Reason::Other;
        let question = PATH_QUESTIONS.iter().find(|question| question.operation == event.operation);
        Some(match (event.control, rule) {
            // What goes to the proxy has events of its own, and no policy refuses an answer.
            (_, Some(Fixed::Proxy | Fixed::Answer)) => return None,
            (_, Some(Fixed::Isolated)) => Err(ISOLATED),
            (_, Some(Fixed::SetIdProgram)) => Ok(Self::Barred),
            (_, Some(rule @ Fixed::UnreadableQuery)) => Ok(Self::Liftable(rule)),
            (Category::Control(Control::File), _) if !is_other => file(event, file_access(event)),
            _ if !is_other && let Some(question) = question => file(event, question.access),
            (_, Some(rule)) if matches!(remedy, Remedy::Set(..)) => Ok(Self::Liftable(rule)),
            _ if let Remedy::Raise(key) = remedy => match event.target {
                Target::Limit(reached) => Ok(Self::Limit(key, reached.try_into().unwrap_or(u32::MAX))),
                _ => Err(UNREADABLE),
            },
            (Category::Control(Control::Socket), _) if !is_other => match &event.target {
                Target::UnixSocket(name) => Ok(Self::Socket(name)),
                _ => Err(UNREADABLE),
            },
            (Category::Control(Control::Network), _) if !is_other || is_of_policy(&event.rule) => {
                match network(event) {
                    Ok(Self::Connect { to, .. }) if to == (DOCKERS_RESOLVER, dns::PORT).into() => {
                        return None;
                    }
                    act => act,
                }
            }
            _ if !event.is_violation() => return None,
            _ if matches!(remedy, Remedy::List(_) | Remedy::Root(_)) => {
                Err("`explain` has no question for such an act")
            }
            _ => Ok(Self::Barred),
        })
    }
}

/// Whether another policy could decide a refusal by the network otherwise.
fn is_of_policy(rule: &Rule) -> bool {
    use Fixed::{DefaultDeny, OnlyByProxy, UnlistedName, UnlistedRequest, UnlistedServerName};
    matches!(
        rule,
        Rule::Entry(..)
            | Rule::Fixed(DefaultDeny | OnlyByProxy | UnlistedName | UnlistedRequest | UnlistedServerName)
    )
}

fn file_access(event: &Event) -> Access {
    let is_closed = matches!(event.rule, Rule::Fixed(Fixed::Home | Fixed::ReadDefault));
    match event.operation {
        // Any other refusal of these is of a device, or of a descriptor that could write.
        Operation::Read | Operation::Receive if event.reason == Reason::Secret || is_closed => Access::Read,
        Operation::Mkdir => Access::MakeFolder,
        Operation::Symlink => Access::Replace,
        _ => Access::Write,
    }
}

fn file(event: &Event, access: Access) -> Result<Act<'_>, Doubt> {
    let paths = match &event.target {
        Target::Path(path) => vec![path.as_str()],
        Target::Paths(old, new) => vec![old.as_str(), new],
        // Only a journal of version 1 has such a link or rename.
        _ => return Err("its two paths cannot be told apart"),
    };
    if !paths
        .iter()
        .all(|path| path.starts_with('/') && !path.split('/').any(|name| name == "." || name == ".."))
    {
        return Err("the start of the path was not recorded");
    }
    Ok(Act::File { paths, access })
}

fn network(event: &Event) -> Result<Act<'_>, Doubt> {
    match &event.target {
        Target::Request { method, origin, path } => proxied(&origin.endpoint, Some((method, path))),
        Target::Tunnel(to) => proxied(to, None),
        Target::DnsName(name) => Ok(Act::Lookup(name)),
        // A query for the root, or one whose name could not be read.
        Target::Address(..) if event.operation == Operation::Lookup => Ok(Act::Lookup("")),
        &Target::Address(to, protocol) => {
            let protocol = Protocol::from_number(protocol).ok_or("only TCP, UDP and ICMP are replayed")?;
            // A resolver is asked by its address, whatever name also leads there.
            Ok(Act::Connect { to, protocol, name: event.host.as_deref().filter(|_| to.port() != dns::PORT) })
        }
        _ => Err(UNREADABLE),
    }
}

fn proxied<'a>(to: &'a HostPort, request: Option<(&'a str, &'a str)>) -> Result<Act<'a>, Doubt> {
    match &to.host {
        &Host::Address(address) => {
            Ok(Act::Connect { to: (address, to.port).into(), protocol: Protocol::Tcp, name: None })
        }
        // Redaction may have left no name.
        Host::Name(name) => {
            Host::parse(name).map(|_| Act::Proxied { name, port: to.port, request }).ok_or(UNREADABLE)
        }
    }
}
