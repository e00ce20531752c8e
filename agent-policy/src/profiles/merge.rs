//! Merges profiles into a policy. The policy's own rules take precedence, and a profile never narrows its network rules.

use std::path::Path;

use agent_api::PLACEHOLDER;
use agent_common::limits;

use super::{AppliedProfile, Profile, ProfileFile};
use crate::{
    Credential, Error, HostPattern, HostRule, Located, Mount, NetworkDefault, Policy, Position, Protocol,
    Ptrace, Resolvers, SecretSource, add_new, check::ONLY_UNDER_DENY,
};

/// Returns the source of a profile's credential, or `None` if it has no secret here.
pub type FindSecret<'a> = &'a mut dyn FnMut(&Credential) -> Option<SecretSource>;

impl Credential {
    /// Its source, if that is a file which exists.
    pub fn existing_file(&self) -> Option<SecretSource> {
        let file = self.source.private_file()?.to_string();
        Path::new(&file).exists().then(|| self.source.clone())
    }
}

impl Policy {
    /// Merges the profiles that it names, with the secrets that are in their files.
    pub(crate) fn with_profiles(mut self) -> Result<Self, Error> {
        let profiles = self.load_profiles()?;
        self.merge_profiles(&profiles, &mut Credential::existing_file)?;
        Ok(self)
    }

    /// Loads each profile that it names, once.
    pub fn load_profiles(&self) -> Result<Vec<Located<Profile>>, Error> {
        let names = &self.wanted_profiles.names;
        let all = if names.is_empty() { Vec::new() } else { ProfileFile::all()? };
        let mut profiles = Vec::<Located<Profile>>::new();
        for Located { value: name, position } in names {
            let file = ProfileFile::named(&all, name).map_err(|cause| self.error(*position, cause))?;
            if profiles.iter().all(|earlier| earlier.value.name() != name) {
                profiles.push(Located { value: file.load()?, position: *position });
            }
        }
        Ok(profiles)
    }

    pub fn merge_profiles(
        &mut self,
        profiles: &[Located<Profile>],
        find: FindSecret<'_>,
    ) -> Result<(), Error> {
        let has_registry =
            |name: &String| profiles.iter().any(|it| it.value.name() == name && it.value.registry.is_some());
        if let Some((name, urls)) = self.registries.iter().find(|(name, _)| !has_registry(name)) {
            let cause = format!(
                "a registry is given for `{name}`, which is not a language's profile in use; name one such as `python` \
                 or `node`, and list it in `profiles` or `--profile` too"
            );
            return Err(self.error(urls.position, cause));
        }
        let mut hosts = Vec::new();
        for Located { value: profile, position } in profiles {
            let mut applied = profile.applied.clone();
            self.merge_credentials(profile, *position, &mut applied, find)?;
            self.merge_files_and_process(profile, *position, &mut applied);
            let mut rules = self.host_rules_of(profile);
            if self.default == NetworkDefault::Public && rules.iter().any(|rule| rule.needs_proxy) {
                return Err(self.needs_default_deny(profile, *position));
            }
            rules.extend(self.merge_registries(profile, &mut applied));
            hosts.extend(rules.into_iter().map(|value| Located { value, position: *position }));
            self.profiles.push(applied);
        }
        // A plain rule is wider than one that needs the proxy, so it is merged first and wins.
        hosts.sort_by_key(|rule| rule.value.needs_proxy);
        hosts.into_iter().for_each(|rule| self.merge_host_rule(rule));
        if let Some(first) = self.hosts.first().filter(|_| !profiles.is_empty())
            && self.resolvers == Resolvers::Listed(Vec::new())
        {
            self.resolvers = Resolvers::Auto(first.position);
        }
        self.wanted_profiles = Default::default();
        self.check_limits()
    }

    pub fn credential_for(&self, host: &HostPattern) -> Option<&Credential> {
        self.credentials
            .iter()
            .map(|credential| &credential.value)
            .find(|credential| credential.host == *host)
    }

    /// Whether the credential is for a profile's API, to which the sandbox may not send a key of its own as well.
    pub fn is_only_key(&self, credential: &Credential) -> bool {
        self.profiles.iter().any(|profile| profile.api_hosts.contains(&credential.host))
    }

    fn needs_default_deny(&self, profile: &Profile, position: Option<Position>) -> Error {
        self.error(position, format_args!("profile {}: {ONLY_UNDER_DENY}", profile.name()))
    }

    fn is_denied(&self, host: &HostPattern) -> bool {
        self.denied_hosts.iter().any(|denied| denied.covers(host))
    }

    /// Adds, for each host that has no credential yet, the first one that has a secret.
    fn merge_credentials(
        &mut self,
        profile: &Profile,
        position: Option<Position>,
        applied: &mut AppliedProfile,
        find: FindSecret<'_>,
    ) -> Result<(), Error> {
        for credential in profile.credentials() {
            if self.credential_for(&credential.host).is_none()
                && !self.is_denied(&credential.host)
                && let Some(source) = find(credential)
            {
                if self.default == NetworkDefault::Public {
                    return Err(self.needs_default_deny(profile, position));
                }
                self.credentials
                    .push(Located { value: Credential { source, ..credential.clone() }, position });
            }
        }
        // A program may read another of the variables than the one that the secret came from.
        let is_set =
            |own: &&Credential| self.credential_for(&own.host).is_some_and(|it| it.header == own.header);
        let names = profile.credentials().filter(is_set).filter_map(|own| own.variable.clone());
        applied.variables.extend(names.map(|name| (name, PLACEHOLDER.to_owned())));
        applied.api_hosts = profile.credentials().map(|own| own.host.clone()).collect();
        applied.missing_key = profile.missing_key(self);
        Ok(())
    }

    fn merge_files_and_process(
        &mut self,
        profile: &Profile,
        position: Option<Position>,
        applied: &mut AppliedProfile,
    ) {
        let Policy { paths, abstract_names, presets, process, .. } = &profile.rules;
        for rule in paths.iter().map(|rule| &rule.value) {
            if !self.listed(rule.list).any(|listed| *listed == rule.pattern) {
                self.paths.push(Located { value: rule.clone(), position });
                applied.paths.push((rule.list, rule.pattern.clone()));
            }
        }
        add_new(&mut self.abstract_names, abstract_names);
        add_new(&mut self.presets, presets);
        if process.ptrace == Ptrace::Inside && !self.wanted_profiles.sets_ptrace {
            self.process.ptrace = process.ptrace;
        }
        if process.mount == Mount::Nested && !self.wanted_profiles.sets_mount {
            self.process.mount = process.mount;
        }
    }

    /// Merges the profile's other network rules, and returns its host rules. Without a login, a host that needs a key
    /// is left out if it has none: the sandbox could otherwise use an attacker's.
    fn host_rules_of(&mut self, profile: &Profile) -> Vec<HostRule> {
        let login = profile.login.as_ref().filter(|_| !profile.has_key_in(self)).map(|login| &login.rules);
        let parts = Vec::from_iter([&profile.rules].into_iter().chain(login));
        for part in &parts {
            add_new(&mut self.allow, &part.allow);
            add_new(&mut self.allow_for_programs, &part.allow_for_programs);
            add_new(&mut self.quiet, &part.quiet);
        }
        let lacks_key = |host: &HostPattern| {
            profile.credentials().any(|own| own.host == *host) && self.credential_for(host).is_none()
        };
        let rules = parts.iter().flat_map(|part| &part.hosts).map(|rule| rule.value.clone());
        rules.filter(|rule| login.is_some() || !lacks_key(&rule.host)).collect()
    }

    /// Tells the tools their registry, and returns the host rules for it.
    fn merge_registries(&mut self, profile: &Profile, applied: &mut AppliedProfile) -> Vec<HostRule> {
        let urls = self.registries.get(profile.name()).map(|urls| urls.value.clone()).unwrap_or_default();
        applied.lacks_registry = profile.registry.is_some() && urls.is_empty();
        if let Some((registry, first)) = profile.registry.as_ref().zip(urls.first()) {
            applied.variables.extend(registry.variables.iter().map(|name| (name.clone(), first.to_string())));
        }
        let mut rules = Vec::new();
        for url in urls {
            match url.rule() {
                // No proxy rule would hold, as the host could be reached by its address.
                Ok(rule) if self.default == NetworkDefault::Public => {
                    rules.push(HostRule { methods: Vec::new(), needs_proxy: false, ..rule })
                }
                Ok(rule) => rules.push(rule),
                Err(rule) => add_new(&mut self.allow, &[rule]),
            }
        }
        rules
    }

    fn merge_host_rule(&mut self, Located { value: rule, position }: Located<HostRule>) {
        let has_its_ports = |own: &HostRule| {
            own.protocol.is_none_or(|protocol| protocol == Protocol::Tcp) && own.includes_ports_of(&rule)
        };
        let covering = self.hosts.iter().map(|own| &own.value).filter(|own| own.host.covers(&rule.host));
        let covering = Vec::from_iter(covering.cloned());
        let is_superseded = |own: &HostRule| {
            // A rule that needs the proxy takes the place of a plain one, whichever of the two is the policy's.
            // Nor may a profile open to every program what the policy keeps for some.
            let takes_its_place = own.needs_proxy != rule.needs_proxy || !own.programs.is_empty();
            *own == rule || (takes_its_place && has_its_ports(own))
        };
        if self.is_denied(&rule.host) || covering.iter().any(is_superseded) {
            return;
        }
        // A rule that needs the proxy also takes the place of those for wider patterns, so they are repeated.
        if rule.needs_proxy && !covering.iter().any(|own| own.host == rule.host && own.needs_proxy) {
            let wider = covering.into_iter().filter(|own| own.host != rule.host);
            let repeated = wider.map(|own| HostRule { host: rule.host.clone(), ..own });
            self.hosts.extend(repeated.map(|value| Located { value, position }));
        }
        self.hosts.push(Located { value: rule, position });
    }

    /// Checks the limits that flags, profiles and grants could exceed.
    pub(crate) fn check_limits(&self) -> Result<(), Error> {
        let within = self.hosts.iter().map(|rule| rule.value.within.len()).sum::<usize>();
        let counts = [
            (self.host_rule_count(), limits::HOSTS, "host rules"),
            (self.paths.len() + self.abstract_names.len(), limits::PATHS, "paths"),
            (self.address_rules().count() + self.deny.len() + within, limits::PREFIXES, "prefixes"),
            (self.credentials.len(), limits::CREDENTIALS, "credentials"),
        ];
        match counts.iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, what)) => {
                Err(self.error(self.position, format_args!("a policy takes at most {limit} {what}")))
            }
            None => Ok(()),
        }
    }
}

impl Profile {
    /// Removes from a draft the network rules and credentials that merging this profile would bring back.
    pub(crate) fn subtract_from(&self, draft: &mut Policy) {
        let urls = draft.registries.get(self.name()).into_iter().flat_map(|urls| &urls.value);
        let mut own = Vec::from_iter(urls.flat_map(|url| url.rule()));
        for part in [&self.rules].into_iter().chain(self.login.as_ref().map(|login| &login.rules)) {
            own.extend(part.hosts.iter().map(|rule| rule.value.clone()));
            draft.quiet.retain(|rule| !part.quiet.contains(rule));
        }
        draft.hosts.retain(|rule| !own.contains(&rule.value));
        draft.credentials.retain(|credential| self.credentials().all(|own| *own != credential.value));
    }
}
