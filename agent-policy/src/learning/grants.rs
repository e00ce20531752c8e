//! Merges the grants for individual attempts into a small set of rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use agent_common::{dns, files::Access, limits, violation::Kind};

use super::{areas, bounds::Bounds};
use crate::{
    AddressRule, Compiled, ContainerLayer, HostPattern, HostRule, Located, PathList, PathPattern, PathTrie,
    Policy, PortRange, Preset, ProfileFile, Protocol, Question, RUN_SECRETS_DIRECTORY, Resolvers, add_new,
    is_metadata,
};

/// These limits keep a draft small enough to read. The entries that were seen first are kept.
const AREAS: usize = 32;
const NAMES: usize = 128;
const ADDRESSES: usize = 32;
const PORTS: usize = 16;
const PROGRAMS: usize = 256;
/// The most name servers that a resolver library queries.
const RESOLVERS: usize = 3;
/// If more of an area's subdirectories are used, the whole area is granted.
const SUBDIRECTORIES: usize = 3;

pub enum Grant {
    Area(String, Use),
    Read(PathPattern),
    /// This variant and the next keep a rule of the policy in force.
    ExistingRoot(PathPattern),
    ExistingHost(HostPattern),
    Preset(Preset),
    Profile(String),
    Layer,
    Name(HostPattern, Protocol, u16),
    Address(IpAddr, Protocol, u16),
    Resolver(IpAddr),
    Socket(PathPattern),
    Program(PathPattern),
    Limit(&'static str, u32),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// The area's own directory was created.
    Created,
    Whole,
    Subdirectory(String),
}

#[derive(Default)]
pub struct Grants {
    areas: BTreeMap<String, BTreeSet<Use>>,
    reads: Vec<PathPattern>,
    existing_roots: Vec<PathPattern>,
    listed: BTreeSet<HostPattern>,
    presets: BTreeSet<Preset>,
    profiles: BTreeSet<String>,
    layer: ContainerLayer,
    names: BTreeMap<(HostPattern, Protocol), BTreeSet<u16>>,
    addresses: BTreeMap<(IpAddr, Protocol), BTreeSet<u16>>,
    resolvers: BTreeSet<IpAddr>,
    sockets: Vec<PathPattern>,
    programs: BTreeSet<PathPattern>,
    limits: BTreeMap<&'static str, u32>,
}

fn add_bounded<K: Ord, V: Ord>(
    map: &mut BTreeMap<K, BTreeSet<V>>,
    (key, value): (K, V),
    (keys, values): (usize, usize),
) {
    if map.len() < keys || map.contains_key(&key) {
        let known = map.entry(key).or_default();
        if known.len() < values {
            known.insert(value);
        }
    }
}

impl Grants {
    pub fn add(&mut self, grant: Grant) {
        match grant {
            // Leave space for one subdirectory over the limit, and for the other two kinds of use.
            Grant::Area(area, usage) => {
                add_bounded(&mut self.areas, (area, usage), (AREAS, SUBDIRECTORIES + 3))
            }
            Grant::Read(path) if self.reads.len() < AREAS => add_new(&mut self.reads, &[path]),
            Grant::Read(_) => {}
            Grant::ExistingRoot(root) => add_new(&mut self.existing_roots, &[root]),
            Grant::ExistingHost(pattern) => _ = self.listed.insert(pattern),
            Grant::Preset(preset) => _ = self.presets.insert(preset),
            Grant::Profile(name) => _ = self.profiles.insert(name),
            Grant::Layer => self.layer = ContainerLayer::Writable,
            Grant::Name(name, protocol, port) => {
                add_bounded(&mut self.names, ((name, protocol), port), (NAMES, PORTS))
            }
            Grant::Address(address, protocol, port) => {
                add_bounded(&mut self.addresses, ((address, protocol), port), (ADDRESSES, PORTS));
            }
            Grant::Resolver(address) => {
                self.resolvers.extend((self.resolvers.len() < RESOLVERS).then_some(address))
            }
            Grant::Socket(path) => add_new(&mut self.sockets, &[path]),
            Grant::Program(path) => self.programs.extend((self.programs.len() < PROGRAMS).then_some(path)),
            Grant::Limit(key, limit) => {
                let highest = self.limits.entry(key).or_default();
                *highest = limit.max(*highest);
            }
        }
    }

    pub fn into_policy(self, bounds: &Bounds) -> Policy {
        let mut policy = Policy { container_layer: self.layer, ..bounds.base.protections() };
        self.limits.iter().for_each(|(key, &limit)| policy.process.raise(key, limit));
        self.add_destinations(&mut policy, bounds.base);
        self.add_sockets(&mut policy, bounds.base);
        self.add_roots(&mut policy, bounds);
        self.add_reads(&mut policy, bounds);
        self.add_programs(&mut policy);
        self.add_profiles(&mut policy, bounds.base);
        policy
    }

    /// Extends the allowlist, but by nothing that the draft's own write roots let a sandbox replace.
    fn add_programs(&self, policy: &mut Policy) {
        let Ok(draft) = PathTrie::of(policy) else { return };
        let is_fixed =
            |path: &&PathPattern| !draft.verdict(path.to_string().as_ref(), Access::Write).allows();
        let capacity = limits::PATHS.saturating_sub(policy.exec.allow.len() + policy.exec.deny.len());
        let added = self.programs.iter().filter(is_fixed).take(capacity);
        policy.exec.allow.extend(added.map(|path| Located { value: path.clone(), position: None }));
    }

    /// Names the profiles that were used and those of the policy in force, and drops the rules that they bring.
    fn add_profiles(&self, policy: &mut Policy, base: &Policy) {
        let names = base.profiles.iter().map(|profile| &profile.name).chain(&self.profiles);
        let all = ProfileFile::all().unwrap_or_default();
        for profile in BTreeSet::from_iter(names)
            .into_iter()
            .filter_map(|name| ProfileFile::named(&all, name).ok()?.load().ok())
        {
            let name = profile.name().to_owned();
            policy.registries.extend(base.registries.get(&name).map(|urls| (name.clone(), urls.clone())));
            profile.subtract_from(policy);
            policy.wanted_profiles.names.push(Located { value: name, position: None });
        }
        // The key that `run` took from its caller is gone.
        let is_of_run = |file: &PathPattern| file.literal_part().starts_with(RUN_SECRETS_DIRECTORY);
        policy
            .credentials
            .retain(|credential| !credential.value.source.private_file().is_some_and(is_of_run));
        policy.paths.retain(|rule| !is_of_run(&rule.value.pattern));
    }

    /// Allowed reads are not recorded, so whatever was readable under the policy in force stays readable.
    fn add_reads(&self, policy: &mut Policy, bounds: &Bounds) {
        let Ok(draft) = PathTrie::of(policy) else { return };
        let unused_roots = bounds.base.listed(PathList::Write).filter(|root| bounds.may_keep_root(root));
        for path in bounds.base.listed(PathList::Read).chain(unused_roots).chain(&self.reads) {
            let refusal = draft.verdict(path.to_string().as_ref(), Access::Read).kind();
            if refusal.is_some_and(|kind| kind != Kind::Secret)
                && policy.paths.len() + policy.abstract_names.len() < limits::PATHS
            {
                policy.add_path(PathList::Read, path.clone());
            }
        }
    }

    fn add_roots(&self, policy: &mut Policy, bounds: &Bounds) {
        let presets_make_cache = self
            .presets
            .iter()
            .flat_map(|preset| preset.caches())
            .any(|cache| cache.starts_with(areas::CACHE));
        let mut roots = self.existing_roots.clone();
        for (area, uses) in &self.areas {
            let directories = Vec::from_iter(uses.iter().filter_map(|usage| match usage {
                Use::Subdirectory(directory) => Some(directory),
                _ => None,
            }));
            let paths = match uses.len() - directories.len() {
                1 if directories.is_empty()
                    && uses.contains(&Use::Created)
                    && area.ends_with(areas::CACHE)
                    && presets_make_cache =>
                {
                    continue;
                }
                0 if directories.len() <= SUBDIRECTORIES => directories,
                _ => vec![area],
            };
            let open = paths.into_iter().filter(|path| bounds.may_write(path).is_ok());
            open.flat_map(|path| PathPattern::literal(path)).for_each(|root| add_new(&mut roots, &[root]));
        }
        let taken = policy.paths.len() + policy.abstract_names.len() + bounds.own_files.len();
        roots.truncate(limits::PATHS.saturating_sub(taken));
        for file in &bounds.own_files {
            let names = Vec::from_iter(file.components().iter().map(String::as_str));
            if roots.iter().any(|root| areas::covers(root, &names, false)) {
                policy.add_path(PathList::ReadOnly, file.clone());
            }
        }
        roots.sort_by_key(PathPattern::to_string);
        roots.into_iter().for_each(|root| policy.add_path(PathList::Write, root));
        policy.presets.splice(..0, self.presets.iter().copied());
    }

    /// Allowed connections to Unix sockets are not recorded, so no socket in the policy in force is known to be unused.
    fn add_sockets(&self, policy: &mut Policy, base: &Policy) {
        for socket in base.listed(PathList::UnixSockets).chain(&self.sockets) {
            if !areas::may_reach_host_service(&socket.to_string()) {
                policy.add_path(PathList::UnixSockets, socket.clone());
            }
        }
        policy
            .abstract_names
            .extend(base.abstract_names.iter().filter(|name| !areas::may_reach_host_service(name)).cloned());
    }

    fn add_destinations(&self, policy: &mut Policy, base: &Policy) {
        // Keeping a wildcard also keeps all the rules that narrow it.
        let is_kept = |host: &HostPattern| self.listed.iter().any(|listed| listed.covers(host));
        policy.hosts.extend(base.hosts.iter().filter(|rule| is_kept(&rule.value.host)).cloned());
        for credential in &base.credentials {
            if is_kept(&credential.value.host) {
                policy.credentials.push(credential.clone());
            } else {
                let files = credential.value.source.private_file().into_iter();
                files
                    .flat_map(PathPattern::with_resolved_path)
                    .for_each(|file| policy.add_path(PathList::Secret, file));
            }
        }
        let ranges = |ports: &BTreeSet<u16>| {
            ports.iter().filter(|&&port| port != 0).map(|&port| PortRange::single(port)).collect()
        };
        let capacity = limits::HOSTS.saturating_sub(policy.hosts.len() + policy.denied_hosts.len());
        for ((host, protocol), ports) in self.names.iter().take(capacity) {
            let value = HostRule { protocol: Some(*protocol), ..HostRule::new(host.clone(), ranges(ports)) };
            policy.hosts.push(Located { value, position: None });
        }
        policy.allow_for_programs.clone_from(&base.allow_for_programs);
        let taken = policy.deny.len()
            + policy.allow_for_programs.len()
            + policy.hosts.iter().map(|rule| rule.value.within.len()).sum::<usize>();
        for (&(address, protocol), ports) in
            self.addresses.iter().take(limits::PREFIXES.saturating_sub(taken))
        {
            policy.allow.push(AddressRule {
                prefix: address.into(),
                ports: ranges(ports),
                protocol: Some(protocol),
            });
        }
        if !policy.hosts.is_empty() {
            policy.search.clone_from(&base.search);
            policy
                .more_resolvers
                .extend(base.more_resolvers.iter().filter(|&&address| !is_metadata(address)));
            policy.resolvers = match &base.resolvers {
                Resolvers::Listed(listed) if !listed.is_empty() => Resolvers::Listed(
                    listed.iter().copied().filter(|&address| !is_metadata(address)).collect(),
                ),
                _ if self.resolvers.iter().all(|&address| is_hosts_resolver(address)) => {
                    Resolvers::Auto(None)
                }
                _ => Resolvers::Listed(self.resolvers.iter().copied().collect()),
            };
        }
    }
}

fn is_hosts_resolver(address: IpAddr) -> bool {
    let question = Question::Connect { address, port: dns::PORT, protocol: Protocol::Udp };
    Compiled::new(Policy { resolvers: Resolvers::Auto(None), ..Policy::named("auto", "") })
        .is_ok_and(|policy| policy.explain(&question, &[]).refusal.is_none())
}
