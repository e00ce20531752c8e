//! The policies that the daemon would put in force, read by another process while the daemon is away.

use std::{
    fs,
    path::{Path, PathBuf},
};

use agent_api::json_line;
use agent_policy::Policy;
use agent_sys::AtomicFile;
use serde::{Deserialize, Serialize};

use super::policy_files;

/// The `--policy` of the shipped unit.
pub const POLICIES: &str = "/etc/paddock/policies";
/// The gate creates this file when it first finds Paddock enforcing. The last valid policies show that too, but a
/// separate `/var` is not mounted yet when generators run.
pub const HAS_ENFORCED: &str = "/etc/paddock/has-enforced";
/// The package installs this policy, so it does not show that anybody relies on Paddock.
pub const EXAMPLE: &str = include_str!("../../../examples/starter.yaml");

/// Ignores comments, which differ between releases.
pub fn is_example(file: &Path) -> bool {
    let is_rule = |line: &&str| !line.trim_start().starts_with('#');
    fs::read_to_string(file)
        .is_ok_and(|text| text.lines().filter(is_rule).eq(EXAMPLE.lines().filter(is_rule)))
}

/// Where the last daemon of this boot had its files. Before the first, these are the shipped unit's paths.
#[derive(Serialize, Deserialize)]
pub struct Locations {
    pub policies: Vec<PathBuf>,
    pub state_dir: PathBuf,
    /// `paddock unload` has run since.
    pub is_unloaded: bool,
    /// Whether that daemon ran as `paddock.service`.
    #[serde(default)]
    pub is_service: bool,
}

pub struct ExpectedPolicies {
    /// Those of the files and the last valid ones, because the daemon may start with either.
    pub policies: Vec<Policy>,
    /// Why a file is invalid, if there are no valid policies to fall back on. Nobody can tell what it will match.
    pub unreadable: Option<agent_policy::Error>,
}

impl Locations {
    fn file() -> PathBuf {
        Path::new(agent_sys::RUNTIME_DIR).join("locations.json")
    }

    pub fn read() -> Self {
        let stored = fs::read(Self::file()).ok().and_then(|json| serde_json::from_slice(&json).ok());
        stored.unwrap_or_else(|| Self::new(&[POLICIES.into()], agent_journal::DEFAULT_STATE_DIR.as_ref()))
    }

    pub fn new(policies: &[PathBuf], state_dir: &Path) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let policies = policies.iter().map(|path| absolute(path)).collect();
        let cgroup = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let is_service = cgroup.split(['/', '\n']).any(|name| name == "paddock.service");
        Self { policies, state_dir: absolute(state_dir), is_unloaded: false, is_service }
    }

    /// The caller must hold the daemon's lock. A failure must keep neither the daemon from starting nor the programs
    /// from being unloaded.
    pub fn publish(&self) {
        let json = serde_json::to_value(self).map(|value| json_line(&value)).unwrap_or_default();
        if let Err(error) = AtomicFile::UNSYNCED.replace(&Self::file(), json.as_bytes()) {
            tracing::warn!(
                "the runtime wrapper and the OCI hook may read other policies while the daemon is away: {error}"
            );
        }
    }

    pub fn expected_policies(&self, has_enforced: bool) -> ExpectedPolicies {
        let mut policies = policy_files::last_good(&self.state_dir);
        let (can_fall_back, mut unreadable) = (!policies.is_empty(), None);
        let files = self
            .policies
            .iter()
            .filter(|path| path.exists())
            .flat_map(|path| agent_policy::files_at(path))
            .flatten();
        for file in files.filter(|file| has_enforced || !is_example(file)) {
            match agent_policy::load_matches(&[file]) {
                Ok(more) => policies.extend(more),
                Err(error) if !can_fall_back => unreadable = Some(error),
                Err(_) => {}
            }
        }
        ExpectedPolicies { policies, unreadable }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The policies' names, and whether a file is unreadable.
    fn expected(files: &[&str], last_good: Option<&str>, has_enforced: bool) -> (String, bool) {
        let (policies, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for (number, text) in files.iter().enumerate() {
            fs::write(policies.path().join(format!("{number}.yaml")), text).unwrap();
        }
        if let Some(text) = last_good {
            let stored = serde_json::json!({ "format": 1, "paths": [], "policies": agent_policy::parse(text, "a").unwrap() });
            fs::write(state.path().join("policies.json"), stored.to_string()).unwrap();
        }
        let locations = Locations::new(&[policies.path().into(), "/missing".into()], state.path());
        let ExpectedPolicies { policies, unreadable } = locations.expected_policies(has_enforced);
        (Vec::from_iter(policies.into_iter().map(|policy| policy.name)).join(" "), unreadable.is_some())
    }

    #[test]
    fn the_files_and_the_last_valid_policies_both_count() {
        let (new, old, broken) = ("{ version: 1, name: new }", "{ version: 1, name: old }", "match: [");
        assert_eq!(expected(&[new, broken], Some(old), true), ("old new".into(), false));
        assert_eq!(expected(&[new, broken], None, true), ("new".into(), true));
        assert_eq!(expected(&[], None, true), (String::new(), false));
    }

    #[test]
    fn the_example_counts_once_it_is_edited_or_has_been_enforced() {
        assert_eq!(expected(&[EXAMPLE], None, false).0, "");
        assert_eq!(expected(&[EXAMPLE], None, true).0, "example");
        assert_eq!(expected(&[&EXAMPLE.replace("/var/tmp", "/srv")], None, false).0, "example");
    }
}
