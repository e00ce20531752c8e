//! What an act may be granted. The sandbox chose the act, so every name in it is hostile.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{self, Path},
};

use agent_api::Event;
use agent_common::{
    dns,
    files::Access,
    network::Address,
    rule::Fixed,
    violation::{Kind, Reason},
};

use super::{
    act::Act,
    grants::{Grant, Use},
    judge::Judge,
    objection::Objection,
    places::{self, Area},
};
use crate::{
    Compiled, HOMES, HostPattern, Lookups, NetworkDefault, PathList, PathPattern, Policy, Preset, Protocol,
    Question, Resolvers,
};

pub struct Bounds<'a> {
    /// The policy that was in force.
    pub base: &'a Policy,
    /// What a sandbox could change to loosen its own confinement.
    pub own_files: Vec<PathPattern>,
    in_force: Compiled,
    /// The same, with only its rules by name.
    by_name: Compiled,
    /// Allows all that is public and that nothing protects.
    widest: Compiled,
    node_addresses: &'a [IpAddr],
}

impl<'a> Bounds<'a> {
    pub fn new(
        base: &'a Policy,
        state_dir: &Path,
        node_addresses: &'a [IpAddr],
    ) -> Result<Self, crate::Error> {
        let real = |path: &Path| fs::canonicalize(path).or_else(|_| path::absolute(path)).ok();
        let source = Some(Path::new(&base.source)).filter(|source| source.is_absolute());
        let own_files = [Some(state_dir), source, Some(Path::new("/etc/resolv.conf"))].into_iter().flatten();
        let own_files =
            Vec::from_iter(own_files.filter_map(|file| PathPattern::literal(real(file)?.to_str()?).ok()));

        let mut widest =
            Policy { default: NetworkDefault::Public, hidden: base.hidden.clone(), ..base.protections() };
        widest.hidden.extend(base.secret_files());
        own_files.iter().for_each(|file| widest.add_path(PathList::ReadOnly, file.clone()));
        let closed = widest.clone();
        widest.add_path(PathList::Write, PathPattern::literal("/").expect("the root is a path"));
        let in_force = Policy { resolvers: Resolvers::Listed(Vec::new()), ..base.clone() };
        let by_name = Policy {
            default: NetworkDefault::Deny,
            lookups: Lookups::Listed,
            allow: Vec::new(),
            ..in_force.clone()
        };
        Ok(Self {
            // The policy may protect the root itself.
            widest: Compiled::new(widest).or_else(|_| Compiled::new(closed))?,
            in_force: Compiled::new(in_force)?,
            by_name: Compiled::new(by_name)?,
            base,
            own_files,
            node_addresses,
        })
    }

    fn judge<'b>(&'b self, policy: &'b Compiled) -> Judge<'b> {
        Judge { policy, node_addresses: self.node_addresses }
    }

    pub fn grants_for(&self, act: &Act, event: &Event) -> Result<Vec<Grant>, Objection> {
        let grant = match *act {
            Act::File { ref paths, access: Access::Read } => self.read(paths[0]),
            Act::File {
                ref paths,
                access: access @ (Access::Write | Access::Replace | Access::MakeFolder),
            } => {
                return paths.iter().map(|path| self.file(path, access)).collect();
            }
            // A draft keeps the lists for any other access as they are.
            Act::File { .. } => Err(Objection::Protected),
            Act::Connect { to, protocol, name } => self.connection(to, protocol, name, act, event),
            Act::Lookup(name) => self.listed_host(name)?.map(Grant::Listed).ok_or(Objection::LookupOnly),
            Act::Proxied { name, port, .. } => match event.reason {
                Reason::Metadata => Err(Objection::Metadata),
                Reason::Private => Err(Objection::Private),
                _ => self.name(name, Protocol::Tcp, port, self.was_listed(act, event)),
            },
            Act::Socket(name) if places::LOG_SOCKETS.contains(&name) => {
                places::literal(&places::components(name)).map(Grant::Socket)
            }
            Act::Socket(_) => Err(Objection::Socket),
            Act::Limit(key, reached) => Ok(Grant::Limit(key, reached.saturating_mul(2))),
            Act::Liftable(Fixed::UnreadableQuery) => Err(Objection::LookupOnly),
            Act::Liftable(_) | Act::Barred => Err(Objection::Privilege),
        };
        Ok(vec![grant?])
    }

    pub fn may_write(&self, path: &str) -> Result<(), Objection> {
        let ruling = self.judge(&self.widest).about_file(path, Access::Write);
        match ruling.kind {
            None => Ok(()),
            Some(Kind::Secret) => Err(Objection::Secret),
            Some(Kind::FileOther) => Err(Objection::System),
            Some(_) if ruling.rule == Preset::ProtectWorkspace.rule() => Err(Objection::Settings),
            Some(_) => Err(Objection::Protected),
        }
    }

    /// One entry of the area, so that its other files stay closed.
    fn read(&self, path: &str) -> Result<Grant, Objection> {
        let names = places::components(path);
        if self.may_write(path) == Err(Objection::Secret) {
            return Err(Objection::Secret);
        }
        match places::area(&names) {
            Area::Scratch(depth) | Area::Work(depth) => {
                places::literal(&names[..names.len().min(depth + 1)]).map(Grant::Read)
            }
            Area::Doubtful | Area::Closed(_) => Err(Objection::PrivateFiles),
        }
    }

    fn file(&self, path: &str, access: Access) -> Result<Grant, Objection> {
        let names = places::components(path);
        let protection = self.may_write(path);
        if protection != Err(Objection::Secret)
            && let Some(root) = self
                .chosen_root(&names)
                .filter(|_| self.judge(&self.in_force).about_file(path, access).allows)
        {
            return Ok(Grant::ChosenRoot(root.clone()));
        }
        protection?;
        if let Some(preset) = places::preset_for(&names).filter(|&preset| !self.is_overridden_by(preset)) {
            return Ok(Grant::Preset(preset));
        }
        let (depth, is_scratch) = match places::area(&names) {
            Area::Scratch(depth) => (depth, true),
            Area::Work(depth) => (depth, false),
            Area::Doubtful => return Err(Objection::System),
            Area::Closed(objection) => return Err(objection),
        };
        let (area, inside) = names.split_at(depth);
        if places::starts_with_settings(inside) {
            return Err(Objection::Settings);
        }
        let usage = match inside {
            [] if access == Access::MakeFolder => Use::Made,
            [] | [_] | [".git", ..] => Use::Whole,
            _ if is_scratch => Use::Whole,
            [_, below @ ..] if places::starts_with_settings(below) => return Err(Objection::Settings),
            _ => Use::Folder(places::literal(&names[..=depth])?.to_string()),
        };
        Ok(Grant::Area(places::literal(area)?.to_string(), usage))
    }

    /// A person chose it, so it is a better guess than any other, unless it is one that no draft opens.
    fn chosen_root(&self, names: &[&str]) -> Option<&'a PathPattern> {
        let covering = self.base.listed(PathList::Write).filter(|root| places::covers(root, names, false));
        covering.max_by_key(|root| root.components().len()).filter(|root| self.may_choose(root))
    }

    pub fn may_choose(&self, root: &PathPattern) -> bool {
        let names = Vec::from_iter(root.components().iter().map(String::as_str));
        !matches!(places::area(&names), Area::Closed(_))
            && !(0..names.len()).any(|at| names[at] == ".git" || places::starts_with_settings(&names[at..]))
            && !self.own_files.iter().any(|file| places::covers(file, &names, true))
    }

    /// A preset opens its caches in every home, and would beat a `readOnly` further up.
    fn is_overridden_by(&self, preset: Preset) -> bool {
        let mut caches =
            HOMES.iter().flat_map(|home| preset.caches().iter().map(move |cache| format!("{home}/{cache}")));
        !self.base.presets.contains(&preset)
            && caches.any(|cache| {
                self.base
                    .listed(PathList::ReadOnly)
                    .any(|rule| places::covers(rule, &places::components(&cache), true))
            })
    }

    /// Whether a person's rule allowed it.
    fn was_listed(&self, act: &Act, event: &Event) -> bool {
        let policy =
            if matches!(act, Act::Connect { name: None, .. }) { &self.in_force } else { &self.by_name };
        !event.is_violation() && self.judge(policy).rule_on(act, event).map_or(true, |ruling| ruling.allows)
    }

    fn connection(
        &self,
        to: SocketAddr,
        protocol: Protocol,
        name: Option<&str>,
        act: &Act,
        event: &Event,
    ) -> Result<Grant, Objection> {
        let (address, port) = (IpAddr::from(Address::from(to.ip()).routed().unwrapped()), to.port());
        if crate::is_metadata(address) {
            return Err(Objection::Metadata);
        }
        if Address::from(address).is_teredo() || (port == 0) != (protocol == Protocol::Icmp) {
            return Err(Objection::Unnameable);
        }
        if port == dns::PORT {
            let is_denied = self.base.deny.iter().any(|rule| rule.prefix.contains(&address));
            let is_open = self.base.resolvers == Resolvers::Listed(Vec::new()) && !is_denied;
            return if is_open { Ok(Grant::Resolver(address)) } else { Err(Objection::Resolver) };
        }
        let was_listed = self.was_listed(act, event);
        let refusal = self.judge(&self.widest).ask(&Question::Connect { address, port, protocol }).kind;
        let objection =
            if refusal == Some(Kind::Private) { Objection::Private } else { Objection::Protected };
        match name {
            None if refusal.is_none() || was_listed => Ok(Grant::Address(address, protocol, port)),
            Some(name) if refusal.is_none() => self.name(name, protocol, port, was_listed),
            Some(name) if was_listed => self.listed_host(name)?.map(Grant::Listed).ok_or(objection),
            _ => Err(objection),
        }
    }

    fn name(&self, name: &str, protocol: Protocol, port: u16, was_listed: bool) -> Result<Grant, Objection> {
        if let Some(listed) = self.listed_host(name)?.filter(|_| was_listed) {
            return Ok(Grant::Listed(listed));
        }
        let host = exact(name)
            .filter(|_| (port == 0) == (protocol == Protocol::Icmp))
            .ok_or(Objection::Unnameable)?;
        // A plain rule would be a way round these.
        let is_narrowed = self
            .base
            .hosts
            .iter()
            .map(|rule| &rule.value)
            .any(|rule| rule.needs_proxy && rule.host.covers(&host));
        if is_narrowed || self.base.credentials.iter().any(|credential| credential.value.host == host) {
            return Err(Objection::Protected);
        }
        Ok(Grant::Name(host, protocol, port))
    }

    /// The widest pattern of the policy in force that covers the name.
    fn listed_host(&self, name: &str) -> Result<Option<HostPattern>, Objection> {
        match self.judge(&self.by_name).ask(&Question::Lookup(name.to_owned())).kind {
            Some(Kind::Unlisted) => return Ok(None),
            Some(_) => return Err(Objection::Protected),
            None => {}
        }
        let credentials = self.base.credentials.iter().map(|credential| &credential.value.host);
        let patterns = self.base.hosts.iter().map(|rule| &rule.value.host).chain(credentials);
        let covering = patterns.filter(|pattern| pattern.matches(name));
        Ok(covering.min_by_key(|pattern| (!pattern.is_wildcard(), pattern.to_string().len())).cloned())
    }
}

/// The pattern for exactly this name, as it is spelled.
pub fn exact(name: &str) -> Option<HostPattern> {
    name.parse().ok().filter(|host: &HostPattern| !host.is_wildcard() && host.to_string() == name)
}
