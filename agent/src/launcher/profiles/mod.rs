//! Merges a run's profiles into its policy, with what they take from the caller: keys, registries and kept state.

mod keys;
mod registries;
mod state;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use agent_policy::{PathList, Policy};
use anyhow::Result;

use self::keys::CallerKeys;
use super::{
    notice,
    tools::Toolchain,
    user::{Home, User},
};

#[derive(Default)]
pub struct Profiles {
    /// Whether `HOME` must be the sandbox's own, which links to what the profiles keep.
    pub needs_own_home: bool,
    /// The symlinks for that home.
    pub links: Vec<Toolchain>,
    /// Each entry of a profile's `state`, and the directory that keeps it.
    state: Vec<(PathBuf, PathBuf)>,
    variables: Vec<(String, String)>,
    /// The home of the user that runs the command, if it has one.
    real_home: Option<PathBuf>,
    _keys: CallerKeys,
}

impl Profiles {
    pub fn merge(policy: &mut Policy, user: &User, owner: Option<&Home>) -> Result<Self> {
        let profiles = policy.load_profiles()?;
        let settings =
            Vec::from_iter(profiles.iter().filter_map(|it| registries::choose(policy, &it.value, owner)));
        let keys = CallerKeys::take(&profiles, policy)?;
        policy.merge_profiles(&profiles, &mut |credential| keys.source_of(credential))?;
        for profile in &policy.profiles {
            profile.missing_key.iter().for_each(|it| notice(format_args!("profile {}: {it}", profile.name)));
        }

        let real_home = owner.filter(|home| home.uid == user.uid.as_raw()).map(|home| home.path.clone());
        let needs_own_home =
            policy.profiles.iter().any(|it| !(it.state.is_empty() && it.home_paths.is_empty()));
        let state = state::keep(policy, owner)?;
        let mut links = state.clone();
        if let Some(home) = real_home.as_ref().filter(|_| needs_own_home) {
            let of_profiles = policy.profiles.iter().flat_map(|profile| &profile.home_paths);
            let caches = of_profiles.filter(|(list, _)| *list != PathList::Secret).map(|(_, name)| name);
            let names =
                caches.chain(policy.presets.iter().flat_map(|preset| preset.caches())).chain(&settings);
            links.extend(names.map(|name| (name.into(), home.join(name))).filter(|(_, real)| real.exists()));
        }
        Ok(Self {
            needs_own_home,
            links: links
                .into_iter()
                .map(|(name, real)| Toolchain { name, real, is_granted: false })
                .collect(),
            state,
            variables: policy.profiles.iter().flat_map(|profile| profile.variables.clone()).collect(),
            real_home,
            _keys: keys,
        })
    }

    pub fn state_directories(&self) -> impl Iterator<Item = &PathBuf> {
        self.state.iter().map(|(_, directory)| directory)
    }

    /// The profiles' variables. `~/` stands for where the state is kept, or else for the user's home.
    pub fn variables(&self, own_home: &Path) -> impl Iterator<Item = (&String, OsString)> {
        self.variables.iter().map(move |(name, value)| {
            let Some(path) = value.strip_prefix("~/").map(Path::new) else { return (name, value.into()) };
            let in_state =
                self.state.iter().find_map(|(entry, kept)| Some(kept.join(path.strip_prefix(entry).ok()?)));
            let expanded =
                in_state.unwrap_or_else(|| self.real_home.as_deref().unwrap_or(own_home).join(path));
            (name, expanded.components().collect::<PathBuf>().into())
        })
    }
}
