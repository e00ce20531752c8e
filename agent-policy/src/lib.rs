//! Policies, from text to map entries. Nothing here needs root or a kernel.

mod advice;
mod builtin;
mod check;
mod compiled;
mod containers;
mod entries;
mod explain;
mod folder;
mod homes;
mod host;
mod hosts;
mod keys;
pub mod learning;
mod names;
mod pattern;
mod pods;
mod prefix;
mod presets;
mod process;
mod record;
mod requests;
mod resolvers;
pub mod resource;
mod respond;
mod routes;
mod schema;
mod selector;
mod setting;
mod source;
#[cfg(test)]
mod tests;
mod totals;
mod warnings;
mod wildcard;

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    advice::Refused,
    builtin::{POD_SECRET_FOLDERS, is_metadata},
    compiled::Compiled,
    containers::ContainerMatch,
    explain::{Explanation, PATH_QUESTIONS, PathQuestion, Question, SOME_PUBLIC_ADDRESS, STANDARD_STREAMS},
    homes::{
        HOMES, Homes,
        contents::{SECRETS, TOOLCHAINS},
        holds_credential,
    },
    host::{Credential, HostPattern, HostRule},
    keys::PathList,
    names::Names,
    pattern::{PathPattern, component_matches},
    pods::PodMatch,
    prefix::{AddressRule, PortRange, parse as parse_prefix},
    presets::{GIT_HOOKS, Preset, STARTUP_FILES},
    process::{Mount, Process, Ptrace},
    record::Record,
    requests::Scrutiny,
    resolvers::ResolvConf,
    respond::{Response, ResponseAction},
    schema::json_schema,
    selector::{OWN_CGROUP, Selection, Selector, Shadow},
    source::{Stamp, load, load_one, parse},
    wildcard::Wildcard,
};
pub use agent_api::Protocol;
use agent_api::{Mode, Modes, Printable};

/// A policy whose every part has been checked on its own.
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
    pub paths: Vec<Located<PathRule>>,
    #[serde(default, skip_serializing_if = "ReadDefault::is_allow")]
    pub read_default: ReadDefault,
    pub presets: Vec<Preset>,
    /// A `run` brings a scan of its own, which knows its user. Other policies get the latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub homes: Option<Homes>,
    /// Of Unix sockets, without the `@`.
    pub abstract_names: Vec<String>,
    pub default: NetworkDefault,
    pub allow: Vec<AddressRule>,
    pub deny: Vec<AddressRule>,
    #[serde(default)]
    pub hosts: Vec<Located<HostRule>>,
    #[serde(default)]
    pub denied_hosts: Vec<HostPattern>,
    pub resolvers: Resolvers,
    #[serde(default)]
    pub search: Vec<HostPattern>,
    /// A stored `run` that lacks it was started with its queries unjudged.
    #[serde(default = "Lookups::any")]
    pub lookups: Lookups,
    #[serde(default)]
    pub credentials: Vec<Located<Credential>>,
    /// The journal, and secrets of the proxy that this policy does not name itself.
    #[serde(default)]
    pub hidden: Vec<PathPattern>,
    /// A cluster's own addresses, which count as private wherever they lie, each with what it is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_networks: Vec<(IpNet, String)>,
    /// Those of its pods on this node, each of which has a search suffix of its own.
    #[serde(skip)]
    pub namespaces: Vec<String>,
    /// `paddock run` completed it, for a sandbox of its own making.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_run: bool,
    /// Those of `run --label`.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub process: Process,
    #[serde(default)]
    pub record: Record,
    #[serde(default)]
    pub respond: Vec<Response>,
}

impl Policy {
    /// The safe value of everything.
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
            paths: Vec::new(),
            read_default: ReadDefault::Allow,
            presets: Vec::new(),
            homes: None,
            abstract_names: Vec::new(),
            default: NetworkDefault::Deny,
            allow: Vec::new(),
            deny: Vec::new(),
            hosts: Vec::new(),
            denied_hosts: Vec::new(),
            resolvers: Resolvers::Listed(Vec::new()),
            search: Vec::new(),
            lookups: Lookups::Listed,
            credentials: Vec::new(),
            hidden: Vec::new(),
            cluster_networks: Vec::new(),
            namespaces: Vec::new(),
            is_of_run: false,
            labels: BTreeMap::new(),
            process: Process::default(),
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

    /// Unless the list has it already.
    pub fn add_path(&mut self, list: PathList, pattern: PathPattern) {
        if !self.listed(list).any(|listed| *listed == pattern) {
            self.paths.push(Located { value: PathRule { list, pattern }, position: None });
        }
    }

    /// Whether it lets a query leave only with a search suffix that it knows.
    pub fn needs_suffixes(&self) -> bool {
        self.lookups == Lookups::Listed && !(self.hosts.is_empty() && self.credentials.is_empty())
    }

    pub fn needs_proxy(&self) -> bool {
        !self.credentials.is_empty() || self.hosts.iter().any(|rule| rule.value.needs_proxy)
    }

    pub fn ends_tls(&self) -> bool {
        !self.credentials.is_empty() || self.hosts.iter().any(|rule| rule.value.looks_at_requests())
    }

    /// The files of its credentials, under each name that they have on this machine.
    pub fn secret_files(&self) -> impl Iterator<Item = PathPattern> {
        self.credentials.iter().flat_map(|credential| credential.value.file.with_real_name())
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
    /// Those of the host, with where the policy asks for them.
    Auto(Option<Position>),
    Listed(Vec<IpAddr>),
}

/// Which names a sandbox may look up.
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

/// A value, and where its file has it. One from a command-line flag has no position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Located<T> {
    pub value: T,
    pub position: Option<Position>,
}

/// Shown as compilers do: `file:line:column: cause`.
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
