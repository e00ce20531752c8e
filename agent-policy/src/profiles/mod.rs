//! Profiles: named sets of rules for an agent or a tool, which are merged into the policies that name them.

mod catalogue;
mod merge;
mod registry;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::{
    catalogue::{ProfileFile, profile_directory},
    registry::{Registry, RegistrySetting, RegistryUrl},
};
use super::{Credential, HostPattern, Located, PathList, PathPattern, PathRule, Policy};

/// The policy's key, as rules report it.
pub const KEY: &str = "profiles";

#[derive(Debug)]
pub struct Profile {
    pub description: String,
    /// What it was run against, if anything.
    pub tested: Option<String>,
    pub gives_away: String,
    pub registry: Option<Registry>,
    /// The rules that a policy could hold too.
    pub(crate) rules: Policy,
    pub(crate) login: Option<Login>,
    pub(crate) applied: AppliedProfile,
}

/// What applies instead of a profile's credentials if none of them has a secret.
#[derive(Debug)]
pub struct Login {
    pub notice: String,
    pub rules: Policy,
}

/// The part of a profile that a policy keeps beside the merged rules. It is stored with the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AppliedProfile {
    pub name: String,
    /// Rules for paths that are relative to each home directory.
    pub home_paths: Vec<(PathList, String)>,
    /// The rules that it added to the policy's `paths`.
    pub paths: Vec<(PathList, PathPattern)>,
    /// Where in a home directory the program keeps its settings and sessions.
    pub state: Vec<String>,
    /// Environment variables. A value that starts with `~/` is set only by `run`, which knows the home.
    pub variables: BTreeMap<String, String>,
    /// The content of each read-only file that the sandbox gets.
    pub installs: BTreeMap<PathPattern, String>,
    /// The hosts that it has a credential for, whether or not the secret was found.
    pub api_hosts: Vec<HostPattern>,
    /// How to supply its key, if it needs one and the policy has none.
    pub missing_key: Option<String>,
    /// Whether it is a language's profile, and the policy names no registry for it.
    pub lacks_registry: bool,
}

/// The profiles that a policy names, until they are merged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WantedProfiles {
    pub names: Vec<Located<String>>,
    /// Whether the policy sets `process.ptrace`, and so overrides its profiles.
    pub sets_ptrace: bool,
    pub sets_mount: bool,
}

impl Profile {
    pub fn name(&self) -> &str {
        &self.applied.name
    }

    /// The credentials that it can use, in order of preference.
    pub fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.rules.credentials.iter().map(|credential| &credential.value)
    }

    pub(crate) fn has_key_in(&self, policy: &Policy) -> bool {
        self.credentials().any(|own| policy.credential_for(&own.host).is_some())
    }

    fn missing_key(&self, policy: &Policy) -> Option<String> {
        let first = self.credentials().next().filter(|_| !self.has_key_in(policy))?;
        let export = first.variable.as_ref().filter(|_| policy.is_of_run);
        let export = export.map(|name| format!("export {name}, or ")).unwrap_or_default();
        let login = self.login.as_ref().map(|login| format!("; without one {}", login.notice));
        Some(format!("no API key was found; {export}put it in {}{}", first.source, login.unwrap_or_default()))
    }
}

impl AppliedProfile {
    pub(crate) fn has_added(&self, PathRule { list, pattern }: &PathRule) -> bool {
        self.paths.iter().any(|own| own.0 == *list && own.1 == *pattern)
    }

    pub fn rule(&self) -> agent_api::Rule {
        agent_api::Rule::Entry(KEY.into(), self.name.clone())
    }
}

impl Policy {
    /// The content of each file that its profiles install. Of two for one path, the later profile's applies.
    pub fn installs(&self) -> BTreeMap<&PathPattern, &String> {
        self.profiles.iter().flat_map(|profile| &profile.installs).collect()
    }

    /// The entries of `state` that are writable where they are. In a container they are its own. A run has them
    /// elsewhere, and in any other sandbox they would be those of the same program outside, which executes the hooks
    /// in them.
    pub(crate) fn state_in_homes<'a>(&self, profile: &'a AppliedProfile) -> &'a [String] {
        if self.is_of_run || !self.selectors.is_empty() { &[] } else { &profile.state }
    }
}
