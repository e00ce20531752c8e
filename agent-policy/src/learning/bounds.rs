//! Decides what a draft may grant for an attempt. The sandbox chose the attempt, so every path and name in it is untrusted.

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
    areas::{self, Area},
    attempt::Attempt,
    evaluator::Evaluator,
    exclusion::Exclusion,
    grants::{Grant, Use},
};
use crate::{
    AppliedProfile, Compiled, Exec, HOMES, HostPattern, Lookups, NetworkDefault, NodeAddress, PathList,
    PathPattern, Policy, Preset, Profile, ProfileFile, Protocol, Question, Resolvers, layer,
};

pub struct Bounds<'a> {
    /// The policy that was in force.
    pub base: &'a Policy,
    /// Files that a sandbox could change to loosen its own confinement.
    pub own_files: Vec<PathPattern>,
    in_force: Compiled,
    /// The policy in force, with only its host rules.
    by_name: Compiled,
    /// A policy that allows every public address and every path that is not protected.
    widest: Compiled,
    /// For a container, a policy with each agent's profile.
    with_agents: Vec<Compiled>,
    node_addresses: &'a [NodeAddress],
}

impl<'a> Bounds<'a> {
    pub fn new(
        base: &'a Policy,
        state_dir: &Path,
        node_addresses: &'a [NodeAddress],
    ) -> Result<Self, crate::Error> {
        let real = |path: &Path| fs::canonicalize(path).or_else(|_| path::absolute(path)).ok();
        let source = Some(Path::new(&base.source)).filter(|source| source.is_absolute());
        let own_files = [Some(state_dir), source, Some(Path::new("/etc/resolv.conf"))].into_iter().flatten();
        let own_files =
            Vec::from_iter(own_files.filter_map(|file| PathPattern::literal(real(file)?.to_str()?).ok()));

        let mut widest =
            Policy { default: NetworkDefault::Public, hidden: base.hidden.clone(), ..base.protections() };
        widest.exec = Exec::default();
        widest.hidden.extend(base.secret_files());
        own_files.iter().for_each(|file| widest.add_path(PathList::ReadOnly, file.clone()));
        let closed = widest.clone();
        widest.add_path(PathList::Write, PathPattern::literal("/").expect("the root is a path"));
        let in_force =
            Policy { resolvers: Resolvers::Listed(Vec::new()), more_resolvers: Vec::new(), ..base.clone() };
        let by_name = Policy {
            default: NetworkDefault::Deny,
            lookups: Lookups::Listed,
            allow: Vec::new(),
            allow_for_programs: Vec::new(),
            ..in_force.clone()
        };
        let profiles = if base.matches_only_images() { ProfileFile::all()? } else { Vec::new() };
        let agents = profiles.iter().flat_map(ProfileFile::load).filter(|it| !it.applied.state.is_empty());
        let with_agent = |agent: Profile| {
            // A profile's other paths are caches that any program may have written.
            let applied = AppliedProfile { home_paths: Vec::new(), ..agent.applied };
            Compiled::new(Policy { profiles: vec![applied], ..closed.clone() })
        };
        Ok(Self {
            with_agents: agents.flat_map(with_agent).collect(),
            // The policy may protect the root itself.
            widest: Compiled::new(widest).or_else(|_| Compiled::new(closed))?,
            in_force: Compiled::new(in_force)?,
            by_name: Compiled::new(by_name)?,
            base,
            own_files,
            node_addresses,
        })
    }

    fn evaluator<'b>(&'b self, policy: &'b Compiled) -> Evaluator<'b> {
        Evaluator { policy, node_addresses: self.node_addresses }
    }

    pub fn grants_for(&self, attempt: &Attempt, event: &Event) -> Result<Vec<Grant>, Exclusion> {
        if let Some(profile) = self.profile_for(attempt) {
            return Ok(vec![Grant::Profile(profile.to_owned())]);
        }
        let grant = match *attempt {
            Attempt::File { ref paths, access: Access::Read } => self.read(paths[0]),
            Attempt::File {
                ref paths,
                access: access @ (Access::Write | Access::Replace | Access::CreateDirectory),
            } => {
                return paths
                    .iter()
                    .map(|path| self.layer(path, event).map_or_else(|| self.file(path, access), Ok))
                    .collect();
            }
            // A draft does not change the lists for any other kind of access.
            Attempt::File { .. } => Err(Exclusion::Protected),
            Attempt::Connect { to, protocol, name } => self.connection(to, protocol, name, attempt, event),
            Attempt::Lookup(name) => {
                self.allowlisted_host(name)?.map(Grant::ExistingHost).ok_or(Exclusion::LookupOnly)
            }
            Attempt::Proxied { name, port, .. } => match event.reason {
                Reason::Metadata => Err(Exclusion::Metadata),
                Reason::Private => Err(Exclusion::Private),
                _ => self.name(name, Protocol::Tcp, port, self.was_allowlisted(attempt, event)),
            },
            Attempt::Socket(name) if areas::LOG_SOCKETS.contains(&name) => {
                areas::literal(&areas::components(name)).map(Grant::Socket)
            }
            Attempt::Socket(_) => Err(Exclusion::Socket),
            Attempt::Exec(path) => return self.program(path),
            Attempt::Limit(key, reached) => Ok(Grant::Limit(key, reached.saturating_mul(2))),
            Attempt::Configurable(Fixed::UnreadableQuery) => Err(Exclusion::LookupOnly),
            Attempt::Configurable(_) | Attempt::AlwaysRefused => Err(Exclusion::Privilege),
        };
        Ok(vec![grant?])
    }

    /// Adds a program to an allowlist that lacks it, unless the sandbox could have put any other at its path.
    fn program(&self, path: Option<&str>) -> Result<Vec<Grant>, Exclusion> {
        let path = path.ok_or(Exclusion::Program)?;
        let names = areas::components(path);
        let is_in_work_area = matches!(areas::area(&names), Area::Scratch(_))
            || self.in_force.could_write(path.as_ref(), false);
        match self.evaluator(&self.in_force).evaluate_path(path, Access::Execute).kind {
            None => Ok(Vec::new()),
            Some(Kind::ExecUnlisted) if !is_in_work_area => Ok(vec![Grant::Program(areas::literal(&names)?)]),
            Some(_) => Err(Exclusion::Program),
        }
    }

    /// The profile that makes the attempt's files writable in a home directory: one of the policy in force, or that of
    /// an agent whose state they are, in a container.
    fn profile_for(&self, attempt: &Attempt) -> Option<&str> {
        let Attempt::File { paths, access } = attempt else { return None };
        let allows = |policy: &Compiled, profile: &AppliedProfile, path: &&str| {
            let decision = self.evaluator(policy).evaluate_path(path, *access);
            decision.allows && decision.rule == profile.rule()
        };
        let policies = [&self.in_force].into_iter().chain(&self.with_agents);
        let mut profiles =
            policies.flat_map(|policy| policy.policy.profiles.iter().map(move |it| (policy, it)));
        let found = profiles.find(|(policy, it)| paths.iter().all(|path| allows(policy, it, path)));
        found.filter(|_| *access != Access::Read).map(|(_, profile)| profile.name.as_str())
    }

    pub fn may_write(&self, path: &str) -> Result<(), Exclusion> {
        let decision = self.evaluator(&self.widest).evaluate_path(path, Access::Write);
        match decision.kind {
            None => Ok(()),
            Some(Kind::Secret) => Err(Exclusion::Secret),
            Some(Kind::FileOther) => Err(Exclusion::System),
            Some(_) if decision.rule == Preset::ProtectWorkspace.rule() => Err(Exclusion::Settings),
            Some(_) => Err(Exclusion::Protected),
        }
    }

    /// Grants a read of one entry of the area, so that its other files stay unreadable.
    fn read(&self, path: &str) -> Result<Grant, Exclusion> {
        let names = areas::components(path);
        if self.may_write(path) == Err(Exclusion::Secret) {
            return Err(Exclusion::Secret);
        }
        match areas::area(&names) {
            Area::Scratch(depth) | Area::Work(depth) => {
                areas::literal(&names[..names.len().min(depth + 1)]).map(Grant::Read)
            }
            Area::Ambiguous | Area::Closed(_) => Err(Exclusion::PrivateFiles),
        }
    }

    /// Keeps a writable layer that was used, and grants one for the installation of packages.
    fn layer(&self, path: &str, event: &Event) -> Option<Grant> {
        let is_needed = match event.rule.fixed()? {
            Fixed::ContainerLayer => true,
            Fixed::ListedLayer => layer::is_of_packages(path.as_ref()) && self.may_write(path).is_ok(),
            _ => false,
        };
        is_needed.then_some(Grant::Layer)
    }

    fn file(&self, path: &str, access: Access) -> Result<Grant, Exclusion> {
        let names = areas::components(path);
        let protection = self.may_write(path);
        if protection != Err(Exclusion::Secret)
            && let Some(root) = self
                .existing_root(&names)
                .filter(|_| self.evaluator(&self.in_force).evaluate_path(path, access).allows)
        {
            return Ok(Grant::ExistingRoot(root.clone()));
        }
        protection?;
        if let Some(preset) = areas::preset_for(&names).filter(|&preset| !self.is_overridden_by(preset)) {
            return Ok(Grant::Preset(preset));
        }
        let (depth, is_scratch) = match areas::area(&names) {
            Area::Scratch(depth) => (depth, true),
            Area::Work(depth) => (depth, false),
            Area::Ambiguous => return Err(Exclusion::System),
            Area::Closed(exclusion) => return Err(exclusion),
        };
        let (area, inside) = names.split_at(depth);
        if areas::starts_with_settings(inside) {
            return Err(Exclusion::Settings);
        }
        let usage = match inside {
            [] if access == Access::CreateDirectory => Use::Created,
            [] | [_] | [".git", ..] => Use::Whole,
            _ if is_scratch => Use::Whole,
            [_, below @ ..] if areas::starts_with_settings(below) => return Err(Exclusion::Settings),
            _ => Use::Subdirectory(areas::literal(&names[..=depth])?.to_string()),
        };
        Ok(Grant::Area(areas::literal(area)?.to_string(), usage))
    }

    /// The deepest write root of the policy in force that covers the path, unless a draft may never grant it. A person
    /// chose that root, so it is better than any guess.
    fn existing_root(&self, names: &[&str]) -> Option<&'a PathPattern> {
        let covering = self.base.listed(PathList::Write).filter(|root| areas::covers(root, names, false));
        covering.max_by_key(|root| root.components().len()).filter(|root| self.may_keep_root(root))
    }

    pub fn may_keep_root(&self, root: &PathPattern) -> bool {
        let names = Vec::from_iter(root.components().iter().map(String::as_str));
        !matches!(areas::area(&names), Area::Closed(_))
            && !(0..names.len()).any(|at| names[at] == ".git" || areas::starts_with_settings(&names[at..]))
            && !self.own_files.iter().any(|file| areas::covers(file, &names, true))
    }

    /// Whether adding the preset would override a `readOnly` entry above one of its caches, which it makes writable in
    /// every home.
    fn is_overridden_by(&self, preset: Preset) -> bool {
        let mut caches =
            HOMES.iter().flat_map(|home| preset.caches().iter().map(move |cache| format!("{home}/{cache}")));
        !self.base.presets.contains(&preset)
            && caches.any(|cache| {
                self.base
                    .listed(PathList::ReadOnly)
                    .any(|rule| areas::covers(rule, &areas::components(&cache), true))
            })
    }

    /// Whether an explicit rule of the policy in force allowed the attempt.
    fn was_allowlisted(&self, attempt: &Attempt, event: &Event) -> bool {
        let policy = if matches!(attempt, Attempt::Connect { name: None, .. }) {
            &self.in_force
        } else {
            &self.by_name
        };
        !event.is_violation()
            && self.evaluator(policy).evaluate(attempt, event).map_or(true, |decision| decision.allows)
    }

    fn connection(
        &self,
        to: SocketAddr,
        protocol: Protocol,
        name: Option<&str>,
        attempt: &Attempt,
        event: &Event,
    ) -> Result<Grant, Exclusion> {
        let (address, port) = (IpAddr::from(Address::from(to.ip()).routed().unwrapped()), to.port());
        if crate::is_metadata(address) {
            return Err(Exclusion::Metadata);
        }
        if Address::from(address).is_teredo() || (port == 0) != (protocol == Protocol::Icmp) {
            return Err(Exclusion::Inexpressible);
        }
        if port == dns::PORT {
            let is_denied = self.base.deny.iter().any(|rule| rule.prefix.contains(&address));
            let is_open = self.base.resolvers == Resolvers::Listed(Vec::new()) && !is_denied;
            return if is_open { Ok(Grant::Resolver(address)) } else { Err(Exclusion::Resolver) };
        }
        // A draft keeps such a rule, and must not open its addresses to every program.
        if self.base.allow_for_programs.iter().any(|it| it.value.rule.prefix.contains(&address))
            && self.evaluator(&self.in_force).evaluate(attempt, event).is_err()
        {
            return Err(Exclusion::Protected);
        }
        let was_allowlisted = self.was_allowlisted(attempt, event);
        let refusal = self.evaluator(&self.widest).ask(&Question::Connect { address, port, protocol }).kind;
        let exclusion =
            if refusal == Some(Kind::Private) { Exclusion::Private } else { Exclusion::Protected };
        match name {
            None if refusal.is_none() || was_allowlisted => Ok(Grant::Address(address, protocol, port)),
            Some(name) if refusal.is_none() => self.name(name, protocol, port, was_allowlisted),
            Some(name) if was_allowlisted => {
                self.allowlisted_host(name)?.map(Grant::ExistingHost).ok_or(exclusion)
            }
            _ => Err(exclusion),
        }
    }

    fn name(
        &self,
        name: &str,
        protocol: Protocol,
        port: u16,
        was_allowlisted: bool,
    ) -> Result<Grant, Exclusion> {
        if let Some(listed) = self.allowlisted_host(name)?.filter(|_| was_allowlisted) {
            return Ok(Grant::ExistingHost(listed));
        }
        let host = exact(name)
            .filter(|_| (port == 0) == (protocol == Protocol::Icmp))
            .ok_or(Exclusion::Inexpressible)?;
        // A plain host rule would bypass proxy rules, `programs` and credentials.
        let is_narrowed = self
            .base
            .hosts
            .iter()
            .map(|rule| &rule.value)
            .any(|rule| (rule.needs_proxy || !rule.programs.is_empty()) && rule.host.covers(&host));
        if is_narrowed || self.base.credentials.iter().any(|credential| credential.value.host == host) {
            return Err(Exclusion::Protected);
        }
        Ok(Grant::Name(host, protocol, port))
    }

    /// The widest pattern of the policy in force that covers the name.
    fn allowlisted_host(&self, name: &str) -> Result<Option<HostPattern>, Exclusion> {
        match self.evaluator(&self.by_name).ask(&Question::Lookup(name.to_owned())).kind {
            Some(Kind::Unlisted | Kind::NetworkNoise) => return Ok(None),
            Some(_) => return Err(Exclusion::Protected),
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
