//! Parses, validates and compiles policies into BPF map entries. Nothing here needs root or loads anything into the kernel.

mod builtin;
mod check;
mod command;
mod compiled;
mod containers;
mod directory;
mod entries;
mod exec;
mod explain;
mod grants;
mod homes;
mod host_rule;
mod host_tables;
mod hosts_file;
mod keys;
mod layer;
pub mod learning;
mod name_services;
mod node;
mod node_limits;
mod path_trie;
mod pattern;
mod pods;
mod prefix;
mod presets;
mod process;
mod profiles;
mod programs;
mod record;
mod remedy;
mod requests;
mod resolvers;
pub mod resource;
mod respond;
mod routes;
mod schema;
mod secret_source;
mod selector;
mod setting;
mod source;
#[cfg(test)]
mod tests;
mod warnings;
mod wildcard;

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    builtin::{POD_SECRET_DIRECTORIES, RUN_SECRETS_DIRECTORY, is_metadata},
    command::{Provenance, SecretCommand, check_commands_out_of_reach, search_path},
    compiled::Compiled,
    containers::ContainerMatch,
    directory::is_empty_directory,
    exec::{Exec, FromWritable},
    explain::{Explanation, PATH_QUESTIONS, PathQuestion, Question, SOME_PUBLIC_ADDRESS, STANDARD_STREAMS},
    grants::Destination,
    homes::{
        HOMES, Homes,
        contents::{SECRETS, TOOLCHAINS},
        holds_credential,
    },
    host_rule::{Credential, HostPattern, HostRule},
    keys::PathList,
    layer::ContainerLayer,
    node::NodeAddress,
    path_trie::PathTrie,
    pattern::{PathPattern, component_matches},
    pods::PodMatch,
    prefix::{AddressRule, PortRange, parse as parse_prefix},
    presets::{GIT_HOOKS, Preset, STARTUP_FILES},
    process::{Mount, Process, Ptrace},
    profiles::{
        AppliedProfile, Profile, ProfileFile, Registry, RegistryUrl, WantedProfiles, profile_directory,
    },
    programs::{ProgramAddressRule, Programs},
    record::Record,
    remedy::Refused,
    requests::InspectionLevel,
    resolvers::ResolvConf,
    respond::{Response, ResponseAction},
    schema::json_schema,
    secret_source::{SecretKeyRef, SecretSource},
    selector::{OWN_CGROUP, Selection, Selector, Shadow},
    source::{
        FilesFingerprint, SourceFile, files_at, load, load_matches, load_one, load_unchecked,
        load_without_profiles, parse,
    },
    wildcard::Wildcard,
};
pub use agent_api::Protocol;
use agent_api::{Mode, Modes, Printable, ScopeKind};

/// A parsed policy. Each part has been validated on its own; conflicts between parts are found when it is compiled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    /// Where it came from, for messages.
    pub source: String,
    pub position: Option<Position>,
    pub priority: i64,
    pub modes: Modes,
    pub selectors: Vec<Located<Selector>>,
    #[serde(default)]
    pub containers: Vec<Located<ContainerMatch>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Located<PodMatch>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hand_over_to: Vec<String>,
    #[serde(skip)]
    pub wanted_profiles: WantedProfiles,
    /// The profiles whose rules have been merged into this policy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<AppliedProfile>,
    pub paths: Vec<Located<PathRule>>,
    #[serde(default, skip_serializing_if = "ReadDefault::is_allow")]
    pub read_default: ReadDefault,
    #[serde(default, skip_serializing_if = "ContainerLayer::is_listed")]
    pub container_layer: ContainerLayer,
    pub presets: Vec<Preset>,
    /// The home directories as `run` scanned them, including its user's. `None` means the latest scan of the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub homes: Option<Homes>,
    /// The allowed abstract Unix socket names, without the `@`.
    pub abstract_names: Vec<String>,
    pub default: NetworkDefault,
    pub allow: Vec<AddressRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_for_programs: Vec<Located<ProgramAddressRule>>,
    pub deny: Vec<AddressRule>,
    #[serde(default)]
    pub hosts: Vec<Located<HostRule>>,
    #[serde(default)]
    pub denied_hosts: Vec<HostPattern>,
    /// The hosts, or with `paths` the requests, whose refusals are noise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quiet: Vec<HostRule>,
    /// The package registries, by the name of the profile that allows downloads from them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub registries: BTreeMap<String, Located<Vec<RegistryUrl>>>,
    pub resolvers: Resolvers,
    /// The addresses that are listed beside `auto`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_resolvers: Vec<IpAddr>,
    #[serde(default)]
    pub search: Vec<HostPattern>,
    /// A stored `run` policy without this field was started when DNS queries were not checked, so it defaults to `Any`.
    #[serde(default = "Lookups::any")]
    pub lookups: Lookups,
    #[serde(default)]
    pub credentials: Vec<Located<Credential>>,
    /// Paths that are always secret: the journal, and the proxy's secrets that this policy does not itself refer to.
    #[serde(default)]
    pub hidden: Vec<PathPattern>,
    /// The cluster's own networks, each with a description. They count as private even in public address ranges.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_networks: Vec<(IpNet, String)>,
    /// The namespaces of the matched pods on this node. Each adds a DNS search suffix.
    #[serde(skip)]
    pub namespaces: Vec<String>,
    /// Whether `paddock run` completed this policy for a sandbox that it creates.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_run: bool,
    /// The file that was given with `run --policy`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_of_run: Option<SourceFile>,
    /// The labels given with `run --label`.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub process: Process,
    #[serde(default, skip_serializing_if = "Exec::is_unset")]
    pub exec: Exec,
    /// What its sandboxes may request with `paddock ask`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<ScopeKind>,
    /// In a copy of the policy for one process, the entries of `programs` that the process runs or descends from.
    #[serde(skip)]
    pub running: Vec<PathPattern>,
    /// In a copy for one sandbox, the key and the text of each entry that a grant has added.
    #[serde(skip)]
    pub granted: Vec<(&'static str, String)>,
    /// In such a copy, the paths that would be default secrets if a granted directory were a home.
    #[serde(skip)]
    pub granted_secrets: Vec<PathPattern>,
    /// In such a copy, whether the policy itself allows SSH. A grant of that port must not open files in `~/.ssh`.
    #[serde(skip)]
    pub uses_ssh_without_grants: Option<bool>,
    /// In such a copy, the paths that grants have made writable at any time.
    #[serde(skip)]
    pub was_writable: Vec<PathPattern>,
    #[serde(default)]
    pub record: Record,
    #[serde(default)]
    pub respond: Vec<Response>,
}

impl Policy {
    /// A policy with the safe default for every key.
    pub fn named(name: &str, source: &str) -> Self {
        Self {
            name: name.to_owned(),
            source: source.to_owned(),
            position: None,
            priority: 0,
            modes: Modes { files: Mode::Enforce, network: Mode::Enforce, process: Mode::Enforce },
            selectors: Vec::new(),
            containers: Vec::new(),
            pods: Vec::new(),
            hand_over_to: Vec::new(),
            wanted_profiles: WantedProfiles::default(),
            profiles: Vec::new(),
            paths: Vec::new(),
            read_default: ReadDefault::Allow,
            container_layer: ContainerLayer::Listed,
            presets: Vec::new(),
            homes: None,
            abstract_names: Vec::new(),
            default: NetworkDefault::Deny,
            allow: Vec::new(),
            allow_for_programs: Vec::new(),
            deny: Vec::new(),
            hosts: Vec::new(),
            denied_hosts: Vec::new(),
            quiet: Vec::new(),
            registries: BTreeMap::new(),
            resolvers: Resolvers::Listed(Vec::new()),
            more_resolvers: Vec::new(),
            search: Vec::new(),
            lookups: Lookups::Listed,
            credentials: Vec::new(),
            hidden: Vec::new(),
            cluster_networks: Vec::new(),
            namespaces: Vec::new(),
            is_of_run: false,
            file_of_run: None,
            labels: BTreeMap::new(),
            process: Process::default(),
            exec: Exec::default(),
            ask: Vec::new(),
            running: Vec::new(),
            granted: Vec::new(),
            granted_secrets: Vec::new(),
            uses_ssh_without_grants: None,
            was_writable: Vec::new(),
            record: Record::ALL,
            respond: Vec::new(),
        }
    }

    pub fn homes(&self) -> Arc<Homes> {
        self.homes.clone().map_or_else(Homes::of_host, Arc::new)
    }

    pub fn listed(&self, list: PathList) -> impl Iterator<Item = &PathPattern> {
        self.paths.iter().filter(move |rule| rule.value.list == list).map(|rule| &rule.value.pattern)
    }

    /// Adds a path to a list, unless the list has it already.
    pub fn add_path(&mut self, list: PathList, pattern: PathPattern) {
        if !self.listed(list).any(|listed| *listed == pattern) {
            self.paths.push(Located { value: PathRule { list, pattern }, position: None });
        }
    }

    /// The address rules of `network.allow`, with or without `programs`.
    fn address_rules(&self) -> impl Iterator<Item = &AddressRule> {
        self.allow.iter().chain(self.allow_for_programs.iter().map(|it| &it.value.rule))
    }

    fn host_rule_count(&self) -> usize {
        self.hosts.len() + self.denied_hosts.len() + self.quiet.len()
    }

    /// Whether a DNS query with a search suffix is allowed only if the policy knows that suffix.
    pub fn needs_suffixes(&self) -> bool {
        self.lookups == Lookups::Listed && !(self.hosts.is_empty() && self.credentials.is_empty())
    }

    /// Whether it names SSH's port, or opens every port of a destination and lists a socket, such as ssh-agent's.
    pub fn uses_ssh(&self) -> bool {
        const SSH: PortRange = PortRange { first: 22, last: 22 };
        let lists_socket = self.listed(PathList::UnixSockets).next().is_some();
        let mut ports = self
            .address_rules()
            .map(|rule| &rule.ports)
            .chain(self.hosts.iter().map(|rule| &rule.value.ports));
        ports.any(|ports| ports.contains(&SSH) || (lists_socket && PortRange::include(ports, SSH.first)))
    }

    pub fn needs_proxy(&self) -> bool {
        !self.credentials.is_empty() || self.hosts.iter().any(|rule| rule.value.needs_proxy)
    }

    pub fn terminates_tls(&self) -> bool {
        !self.credentials.is_empty() || self.hosts.iter().any(|rule| rule.value.inspects_requests())
    }

    /// The files of its credentials, both as written and with symlinks resolved on this machine.
    pub fn secret_files(&self) -> impl Iterator<Item = PathPattern> {
        let files = self.credentials.iter().filter_map(|credential| credential.value.source.private_file());
        files.flat_map(PathPattern::with_resolved_path)
    }

    pub fn error(&self, position: Option<Position>, cause: impl fmt::Display) -> Error {
        Error::new(&self.source, position, cause)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathRule {
    pub list: PathList,
    pub pattern: PathPattern,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReadDefault {
    #[default]
    Allow,
    Deny,
}

impl ReadDefault {
    fn is_allow(&self) -> bool {
        *self == Self::Allow
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkDefault {
    Deny,
    Public,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Resolvers {
    /// Use the host's resolvers. The position is where the policy asks for them.
    Auto(Option<Position>),
    Listed(Vec<IpAddr>),
}

/// Which DNS names a sandbox may look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Lookups {
    Listed,
    Any,
}

impl Lookups {
    fn any() -> Self {
        Self::Any
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub line: u64,
    pub column: u64,
}

/// A value and its position in the policy file. A value from a command-line flag has no position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Located<T> {
    pub value: T,
    pub position: Option<Position>,
}

/// An error in a policy, displayed in a compiler's format: `file:line:column: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {}", Printable(file), position.map(|at| format!(":{}:{}", at.line, at.column)).unwrap_or_default(), Printable(cause))]
pub struct Error {
    file: String,
    position: Option<Position>,
    cause: String,
}

impl Error {
    fn new(file: &str, position: Option<Position>, cause: impl fmt::Display) -> Self {
        Self { file: file.to_owned(), position, cause: cause.to_string() }
    }
}

/// Appends each item that the list does not have yet.
fn add_new<T: Clone + PartialEq>(list: &mut Vec<T>, more: &[T]) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
