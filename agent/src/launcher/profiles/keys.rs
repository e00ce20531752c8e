//! API keys from the caller's environment. The proxy may be the daemon's, and may restart, so each is handed over in a
//! file that only root can read, which lasts as long as the launcher.

use std::{
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use agent_api::PLACEHOLDER;
use agent_policy::{Credential, Located, PathPattern, Policy, Profile, RUN_SECRETS_DIRECTORY, SecretSource};
use agent_proxy::SecretText;
use agent_sys::{AtomicFile, OnFile};
use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::launcher::environment::of_caller;

#[derive(Default)]
pub struct CallerKeys {
    /// The credentials whose variable is set, each with its new source.
    found: Vec<(Credential, SecretSource)>,
    /// The lock tells other runs that the directory is in use.
    directory: Option<(TempDir, File)>,
}

impl CallerKeys {
    pub fn take(profiles: &[Located<Profile>], policy: &Policy) -> Result<Self> {
        remove_abandoned();
        let mut keys = Self::default();
        for credential in profiles.iter().flat_map(|profile| profile.value.credentials()) {
            let Some(name) = credential.variable.as_ref() else { continue };
            let is_needed =
                !keys.has_one_for(credential) && policy.credential_for(&credential.host).is_none();
            let Some(key) = of_caller(name).filter(|key| is_needed && !key.is_empty() && key != PLACEHOLDER)
            else {
                continue;
            };
            SecretText::parse(key.as_bytes()).with_context(|| format!("{name} is not a usable key"))?;
            let file = keys.directory()?.join(name);
            AtomicFile::UNSYNCED.replace(&file, key.as_bytes())?;
            keys.found.push((
                credential.clone(),
                SecretSource::File(PathPattern::literal(&file.to_string_lossy())?),
            ));
        }
        Ok(keys)
    }

    fn has_one_for(&self, credential: &Credential) -> bool {
        self.found.iter().any(|(found, _)| found.host == credential.host)
    }

    /// The caller's key for a host takes precedence over every file.
    pub fn source_of(&self, credential: &Credential) -> Option<SecretSource> {
        if !self.has_one_for(credential) {
            return credential.existing_file();
        }
        self.found.iter().find(|(found, _)| found == credential).map(|(_, source)| source.clone())
    }

    fn directory(&mut self) -> Result<&Path> {
        let directory = match self.directory.take() {
            Some(directory) => directory,
            None => {
                agent_sys::create_private_directory(RUN_SECRETS_DIRECTORY)?;
                let _turn = locked(RUN_SECRETS_DIRECTORY.as_ref())?;
                let directory = TempDir::with_prefix_in("run-", RUN_SECRETS_DIRECTORY)
                    .on_file("create a directory in", RUN_SECRETS_DIRECTORY)?;
                let lock = locked(directory.path())?;
                (directory, lock)
            }
        };
        Ok(self.directory.insert(directory).0.path())
    }
}

fn locked(directory: &Path) -> Result<File> {
    Ok(File::open(directory).and_then(|file| file.lock().map(|()| file)).on_file("lock", directory)?)
}

/// Removes the keys of launchers that were killed. A failure leaves them to the next run.
fn remove_abandoned() {
    let Ok(_turn) = locked(RUN_SECRETS_DIRECTORY.as_ref()) else { return };
    for entry in agent_sys::subdirectories_of(RUN_SECRETS_DIRECTORY.as_ref()) {
        if File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
