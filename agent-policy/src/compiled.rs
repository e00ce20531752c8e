//! A policy compiled into entries for the kernel's maps.

use std::sync::{Arc, Mutex, OnceLock};

use agent_api::{Details, Mode, hex, json_line, padded};
use agent_common::{
    files::Access,
    hosts::table,
    programs::policy_key,
    rule::{FIRST_POLICY_RULE, Fixed, RuleId},
    sandbox::{NO_POLICY, Permission, PolicyKey, PolicyName, Settings},
};
use agent_sys::Sha256;
use zerocopy::IntoBytes;

use super::{
    Error, Lookups, PathList, PathPattern, Policy, grants,
    host_tables::HostTables,
    hosts_file::StaticHosts,
    path_trie::PathTrie,
    programs,
    resolvers::{Resolution, ResolvConf},
    routes::RouteTables,
};

#[derive(Debug)]
pub struct Compiled {
    pub policy: Policy,
    pub settings: Settings,
    pub path_trie: Arc<PathTrie>,
    pub routes: RouteTables,
    pub hosts: HostTables,
    pub resolution: Resolution,
    /// The policy for each entry of `programs`. The kernel needs only their settings and network tables.
    pub for_programs: Vec<Arc<Self>>,
    /// The latest policies that the proxy needed for a process with several tags.
    pub(super) for_combinations: Mutex<Vec<Arc<Self>>>,
    static_hosts: Arc<StaticHosts>,
    rules: Rules,
    /// How many of the rules are those of paths, which come first.
    path_rules: usize,
    details: OnceLock<Details>,
}

/// The rules that verdicts refer to.
#[derive(Debug, Default)]
pub(super) struct Rules(Vec<Rule>);

#[derive(Clone, Debug)]
pub(super) struct Rule {
    /// The policy's key that holds it; `None` if it is built in.
    pub key: Option<&'static str>,
    pub entry: String,
    pub origin: Origin,
}

/// Where a rule comes from, which decides what can override it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    /// An entry of the policy, or a default.
    Policy,
    /// Derived from a symlink that a user created on the host. It must not make a policy invalid.
    Host,
    /// A protected path. A `write` entry for the path overrides it.
    Protection,
    /// Nothing overrides it.
    Hidden,
}

impl Rules {
    pub fn add(&mut self, key: Option<&'static str>, entry: impl ToString) -> RuleId {
        self.add_from(Origin::Policy, key, entry)
    }

    pub fn add_from(&mut self, origin: Origin, key: Option<&'static str>, entry: impl ToString) -> RuleId {
        self.0.push(Rule { key, entry: entry.to_string(), origin });
        FIRST_POLICY_RULE + RuleId::try_from(self.0.len() - 1).expect("the limits keep rules few")
    }

    /// Marks an entry as a grant's. Those come last, should the policy have the same.
    fn attribute_to_grant(&mut self, key: &str, entry: &str) {
        let rule = self.0.iter_mut().rfind(|rule| rule.key == Some(key) && rule.entry == entry);
        rule.into_iter().for_each(|rule| rule.key = Some(grants::KEY));
    }
}

impl Compiled {
    /// Compiles a policy. Reads the host's resolvers if the policy asks for them.
    pub fn new(policy: Policy) -> Result<Self, Error> {
        Self::build(policy, 0, StaticHosts::of_host)
    }

    /// Compiles a policy for the self-test's probe.
    pub fn probe(policy: Policy) -> Result<Self, Error> {
        Self::build(policy, Settings::SELF_TEST, StaticHosts::of_host)
    }

    pub(super) fn build(
        policy: Policy,
        extra_flags: u64,
        static_hosts: impl FnOnce(&Policy, &PathTrie) -> StaticHosts,
    ) -> Result<Self, Error> {
        policy.check_program_count()?;
        let mut rules = Rules::default();
        let path_trie = Arc::new(PathTrie::compile(&policy, &mut rules)?);
        let resolution = Resolution::of(&policy, &path_trie, &ResolvConf::of_host())?;
        let static_hosts = Arc::new(static_hosts(&policy, &path_trie));
        let mut compiled =
            Self::with_network(policy, extra_flags, path_trie, rules, resolution, static_hosts)?;
        compiled.reject_ineffective_paths()?;
        compiled.reject_ineffective_exec()?;
        compiled.reject_unusable_programs()?;
        compiled.reject_ineffective_programs()?;

        let programs = compiled.policy.programs().into_iter();
        let for_programs = programs.map(|program| compiled.with_running(vec![program.clone()]));
        let for_programs = for_programs.collect::<Result<Vec<_>, _>>()?;
        let key = compiled.fingerprint();
        let with_key = |mut it: Self| {
            it.settings.key = policy_key(key, programs::id_of(&it.policy.running[0]));
            Arc::new(it)
        };
        (compiled.settings.key, compiled.for_programs) =
            (key, for_programs.into_iter().map(with_key).collect());
        Ok(compiled)
    }

    /// The policy for a process that runs these entries of `programs`. Its rules have the same ids, and it has no key.
    pub(super) fn with_running(&self, running: Vec<PathPattern>) -> Result<Self, Error> {
        let (policy, rules) =
            (Policy { running, ..self.policy.clone() }, Rules(self.rules.0[..self.path_rules].to_vec()));
        let (path_trie, static_hosts) = (Arc::clone(&self.path_trie), Arc::clone(&self.static_hosts));
        Self::with_network(policy, 0, path_trie, rules, self.resolution.clone(), static_hosts)
    }

    /// Completes a policy whose paths are compiled, but for its key.
    fn with_network(
        policy: Policy,
        extra_flags: u64,
        path_trie: Arc<PathTrie>,
        mut rules: Rules,
        resolution: Resolution,
        static_hosts: Arc<StaticHosts>,
    ) -> Result<Self, Error> {
        let path_rules = rules.0.len();
        let mut routes = RouteTables::compile(&policy, &resolution.addresses, &mut rules)?;
        let hosts = HostTables::compile(&policy, &resolution.search, &static_hosts, &mut routes, &mut rules)?;
        routes.add_own_table(hosts.static_rules(&policy, &static_hosts, &routes), &policy)?;
        policy.granted.iter().for_each(|(key, entry)| rules.attribute_to_grant(key, entry));
        let flags = [
            (Settings::AUDIT_FILES, policy.modes.files == Mode::Audit),
            (Settings::AUDIT_NETWORK, policy.modes.network == Mode::Audit),
            (Settings::AUDIT_PROCESS, policy.modes.process == Mode::Audit),
            (path_trie.floating_flags, true),
            (Settings::HOSTS, !hosts.routes.is_empty()),
            (Settings::ALLOWLISTED_LOOKUPS, policy.lookups == Lookups::Listed),
            (Settings::RUN, policy.is_of_run),
            (Settings::CONTAINER_LAYER, policy.has_writable_layer()),
            (Settings::PROXY, policy.needs_proxy()),
            (Settings::PROGRAMS, !policy.programs().is_empty()),
            (Settings::RECORD_PROCESSES, policy.record.processes),
            (Settings::RECORD_ARGUMENTS, policy.record.arguments),
            (Settings::RECORD_FILES, policy.record.files),
            (Settings::RECORD_NETWORK, policy.record.network),
        ];
        let permissions = Permission::ALL.iter().map(|&it| (it.flag(), policy.process.permits(it)));
        let set =
            flags.into_iter().chain(permissions).chain(policy.exec.flags()).filter(|(_, is_set)| *is_set);
        let settings = Settings {
            key: NO_POLICY,
            ledger: Self::counters_key_of(&policy.name),
            name: padded(&policy.name),
            root: path_trie.root,
            max_processes: policy.process.max_processes,
            forks_per_second: policy.process.forks_per_second,
            max_threads: policy.process.thread_limit().into(),
            flags: set.fold(extra_flags, |all, (flag, _)| all | flag),
        };
        let (for_programs, for_combinations, details) = Default::default();
        Ok(Self {
            policy,
            settings,
            path_trie,
            routes,
            hosts,
            resolution,
            for_programs,
            for_combinations,
            static_hosts,
            rules,
            path_rules,
            details,
        })
    }

    pub fn counters_key_of(name: &str) -> u64 {
        let name: PolicyName = padded(name);
        shortened(Sha256::digest(name))
    }

    pub fn key(&self) -> PolicyKey {
        self.settings.key
    }

    /// Its own key, and those of `for_programs`.
    pub fn keys(&self) -> impl Iterator<Item = PolicyKey> {
        [self.key()].into_iter().chain(self.for_programs.iter().map(|it| it.key()))
    }

    /// The policy and its digest, in the form that the journal stores.
    pub fn details(&self) -> &Details {
        self.details.get_or_init(|| {
            let policy =
                serde_json::to_value(Policy { homes: None, ..self.policy.clone() }).unwrap_or_default();
            let digest = hex(&Sha256::digest(policy.to_string()));
            Details::Policy { digest, policy: policy.into() }
        })
    }

    pub(super) fn rule(&self, id: RuleId) -> Option<&Rule> {
        self.rules.0.get(usize::from(id.checked_sub(FIRST_POLICY_RULE)?))
    }

    /// The rule that a verdict refers to. `policy` is `None` once the policy that gave the verdict has been replaced.
    pub fn rule_of(policy: Option<&Self>, id: RuleId) -> agent_api::Rule {
        if let Some(fixed) = Fixed::from_id(id) {
            return agent_api::Rule::Fixed(fixed);
        }
        match policy.and_then(|policy| policy.rule(id)) {
            Some(Rule { key: Some(key), entry, .. }) => agent_api::Rule::Entry((*key).into(), entry.clone()),
            Some(Rule { key: None, entry, .. }) => agent_api::Rule::BuiltIn(entry.clone()),
            None => agent_api::Rule::Replaced,
        }
    }

    fn fingerprint(&self) -> PolicyKey {
        let mut hash = Sha256::default();
        hash.update(self.settings.as_bytes());
        for (key, node) in &self.path_trie.edges {
            hash.update([key.as_bytes(), node.as_bytes()].concat());
        }
        for (key, glob) in &self.path_trie.globs {
            hash.update([key.as_bytes(), glob.as_bytes()].concat());
        }
        for (key, route) in &self.routes.prefixes {
            hash.update([key.0.as_bytes(), key.1.as_bytes(), route.as_bytes()].concat());
        }
        for (key, route) in &self.routes.ports {
            hash.update([key.0.as_bytes(), key.1.as_bytes(), route.as_bytes()].concat());
        }
        for (key, route) in &self.hosts.routes {
            hash.update([key.0.as_bytes(), key.1.as_bytes(), route.as_bytes()].concat());
        }
        // The kernel does not see these, but the proxy also looks the policy up by this key.
        self.policy.hosts.iter().for_each(|rule| hash.update(json_line(&rule.value)));
        self.policy.quiet.iter().for_each(|rule| hash.update(json_line(rule)));
        self.policy.credentials.iter().for_each(|credential| hash.update(json_line(&credential.value)));
        self.policy.allow_for_programs.iter().for_each(|rule| hash.update(json_line(&rule.value)));
        // A policy with grants is unloaded at another time than an equal one without.
        self.policy.granted.iter().for_each(|entry| hash.update(json_line(entry)));
        (shortened(hash.finish()) & !table::MASK).max(table::MASK + 1)
    }

    /// Rejects a path entry that another rule overrides, since it would look enforced but have no effect.
    fn reject_ineffective_paths(&self) -> Result<(), Error> {
        for rule in &self.policy.paths {
            let (access, should_allow) = match rule.value.list {
                _ if rule.value.pattern.is_floating() => continue,
                PathList::Write => (Access::Write, true),
                PathList::AllowRead | PathList::Read => (Access::Read, true),
                PathList::ReadOnly => (Access::Write, false),
                PathList::Secret => (Access::Read, false),
                PathList::UnixSockets | PathList::Protected | PathList::Replaced => continue,
            };
            // No component in a policy is a literal `*`, so a `*` in this path follows its own pattern's edge.
            let path = rule.value.pattern.to_string();
            let verdict = self.file_verdict(path.as_ref(), access);
            let is_by_user = self.rule(verdict.rule()).is_some_and(|winner| winner.origin == Origin::Host);
            if verdict.allows() != should_allow && !is_by_user {
                let (key, winner) = (rule.value.list.key(), Self::rule_of(Some(self), verdict.rule()));
                return Err(self
                    .policy
                    .error(rule.position, format_args!("{key}: {path} has no effect against {winner}")));
            }
        }
        Ok(())
    }
}

fn shortened(digest: [u8; 32]) -> u64 {
    let [first, ..]: [u64; 4] = zerocopy::transmute!(digest);
    first
}
