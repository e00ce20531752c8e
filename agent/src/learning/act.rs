//! Reads an act back out of an event's words.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use agent_api::Event;
use agent_common::{
    dns,
    files::Access,
    rule::Fixed,
    violation::{Control, Reason},
};
use agent_policy::Protocol;
use agent_proxy::Host;
use clap::ValueEnum;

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
    /// A fork past this limit.
    Fork(Fixed, u32),
    /// Refused by a rule that one key of a policy lifts.
    Liftable(Fixed),
    /// Refused under every policy.
    Barred,
}

impl<'a> Act<'a> {
    /// `None` if no policy has a say in it.
    pub fn of(event: &'a Event) -> Option<Result<Self, Doubt>> {
        let control = *Control::ALL.iter().find(|control| control.name() == event.control)?;
        let rule = Fixed::ALL.iter().copied().find(|rule| rule.text() == event.rule);
        let is_other = event.is_violation() && event.reason == Reason::Other.name();
        Some(match (control, rule) {
            // What goes to the proxy has events of its own.
            (_, Some(Fixed::Proxy)) => return None,
            (_, Some(Fixed::Isolated)) => Err(ISOLATED),
            (_, Some(rule @ (Fixed::PtraceDenied | Fixed::MountDenied | Fixed::UnreadableQuery))) => {
                Ok(Self::Liftable(rule))
            }
            (_, Some(rule @ (Fixed::MaxProcesses | Fixed::ForksPerSecond | Fixed::MaxThreads))) => {
                let limit = event.target.rsplit(' ').next().and_then(|number| number.parse().ok());
                limit.map(|limit| Self::Fork(rule, limit)).ok_or(UNREADABLE)
            }
            (_, Some(Fixed::SetIdProgram)) => Ok(Self::Barred),
            // No policy refuses it.
            (_, Some(Fixed::Answer)) => return None,
            (Control::File, _) if !is_other => file(event),
            (Control::Socket, _) if !is_other => Ok(Self::Socket(&event.target)),
            (Control::Network, _)
                if !is_other || rule == Some(Fixed::OnlyByProxy) || event.rule.starts_with("network.") =>
            {
                match network(event) {
                    Ok(Self::Connect { to, .. }) if to == (DOCKERS_RESOLVER, dns::PORT).into() => {
                        return None;
                    }
                    act => act,
                }
            }
            _ if event.is_violation() => Ok(Self::Barred),
            _ => return None,
        })
    }
}

fn file(event: &Event) -> Result<Act<'_>, Doubt> {
    let target = event.target.as_str();
    let paths = if matches!(&*event.operation, "link" | "rename") {
        let starts_path = |rest: &str| rest.starts_with('/') || rest.starts_with(".../");
        let mut arrows = target.match_indices(" ->").filter_map(|(at, _)| {
            let second = target[at..].strip_prefix(" -> ").filter(|rest| starts_path(rest))?;
            Some(vec![&target[..at], second])
        });
        arrows.next().filter(|_| arrows.next().is_none()).ok_or("its two paths cannot be told apart")?
    } else {
        vec![target]
    };
    if !paths
        .iter()
        .all(|path| path.starts_with('/') && !path.split('/').any(|name| name == "." || name == ".."))
    {
        return Err("the start of the path was not recorded");
    }
    let is_closed = [Fixed::Home, Fixed::ReadDefault].iter().any(|rule| rule.text() == event.rule);
    let access = match &*event.operation {
        // Any other refusal of these is of a device, or of a descriptor that could write.
        "read" | "receive" if event.reason == Reason::Secret.name() || is_closed => Access::Read,
        "mkdir" => Access::MakeFolder,
        "symlink" => Access::Replace,
        _ => Access::Write,
    };
    Ok(Act::File { paths, access })
}

fn network(event: &Event) -> Result<Act<'_>, Doubt> {
    if event.proxy.is_some() {
        return proxied(event).ok_or(UNREADABLE);
    }
    if event.operation == "lookup" {
        return Ok(Act::Lookup(&event.target));
    }
    let (to, protocol) = event.target.rsplit_once('/').ok_or(UNREADABLE)?;
    let protocol = Protocol::from_str(protocol, false).map_err(|_| "only TCP, UDP and ICMP are replayed")?;
    let to: SocketAddr = to
        .parse()
        .or_else(|_| to.parse::<IpAddr>().map(|address| (address, 0).into()))
        .map_err(|_| UNREADABLE)?;
    // A resolver is asked by its address, whatever name also leads there.
    Ok(Act::Connect { to, protocol, name: event.host.as_deref().filter(|_| to.port() != dns::PORT) })
}

fn proxied(event: &Event) -> Option<Act<'_>> {
    let name = event.host.as_deref()?;
    let port_of = |authority: &str| authority.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    let (port, request) = if event.operation == "tunnel" {
        (port_of(&event.target)?, None)
    } else {
        let (method, url) = event.target.split_once(' ')?;
        let (scheme, rest) = url.split_once("://")?;
        let (authority, path) = rest.split_at(rest.find('/')?);
        (port_of(authority).unwrap_or(if scheme == "https" { 443 } else { 80 }), Some((method, path)))
    };
    Some(match name.parse::<IpAddr>() {
        Ok(address) => Act::Connect { to: (address, port).into(), protocol: Protocol::Tcp, name: None },
        Err(_) => Host::parse(name).map(|_| Act::Proxied { name, port, request })?,
    })
}
