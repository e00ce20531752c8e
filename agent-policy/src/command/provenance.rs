//! Whether a command was named by a policy file that only root can change.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{Credential, Error, Policy, SecretSource, source};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Provenance {
    /// The absolute path of the policy file. Only root could change it when it was read.
    RootOnly(PathBuf),
    /// Why the command may not run.
    Untrusted(String),
}

impl Default for Provenance {
    fn default() -> Self {
        Self::Untrusted("this policy was not read from a file".to_owned())
    }
}

impl Provenance {
    /// The provenance of `text`, which was read from `file`. The file is read again after its path has been checked,
    /// because the path may have led elsewhere before.
    fn of(file: &Path, text: &str) -> Self {
        let check = || {
            if file.with_file_name("..data").is_symlink() {
                return Err("this one is in a Kubernetes volume; use `secretKeyRef` instead".to_owned());
            }
            let file = root_only(file)?;
            if !file.is_file() {
                return Err("this is not a regular file".to_owned());
            }
            if source::read(&file)? == text {
                Ok(file)
            } else {
                Err("it changed while it was read".to_owned())
            }
        };
        check().map_or_else(Self::Untrusted, Self::RootOnly)
    }

    pub(super) fn check(&self) -> Result<&Path, String> {
        match self {
            Self::RootOnly(file) => Ok(file),
            Self::Untrusted(cause) => Err(refusal(cause)),
        }
    }

    /// Like `check`, but it also rejects a file of the user that this process runs as.
    pub(super) fn check_for_root(&self) -> Result<(), String> {
        agent_sys::check_changeable_only_by(0, self.check()?).map_err(refusal)
    }
}

/// The file's absolute path, if only root can change it.
fn root_only(file: &Path) -> Result<PathBuf, String> {
    let file = std::path::absolute(file).map_err(|error| error.to_string())?;
    agent_sys::check_root_only(&file).map_err(|cause| cause.to_string())?;
    Ok(file)
}

fn refusal(cause: impl std::fmt::Display) -> String {
    format!(
        "`command` runs as root, so only a policy file that nobody else can change may have one, but {cause}"
    )
}

impl Policy {
    /// Records that this policy was parsed from `text`, the content of `file`.
    pub(crate) fn set_provenance(&mut self, file: &Path, text: &str) {
        if self.has_commands() {
            let provenance = Provenance::of(file, text);
            self.commands_mut().for_each(|command| command.provenance = provenance.clone());
        }
    }

    /// Fails if it has a command, and did not come from a file that only root can change.
    pub fn check_provenance(&self) -> Result<(), Error> {
        self.commands().try_for_each(|(command, position)| {
            command.provenance.check().map(drop).map_err(|cause| self.error(position, cause))
        })
    }

    /// Like `check_provenance`, for a policy that another process has read. The file must still have each command.
    pub fn confirm_provenance(&self) -> Result<(), Error> {
        self.check_provenance()?;
        let files = self.commands().flat_map(|(command, _)| command.provenance.check());
        let mut written = Vec::<Credential>::new();
        for file in BTreeSet::from_iter(files) {
            let policies = source::load(&[file.to_owned()])?;
            policies.iter().try_for_each(Self::check_provenance)?;
            written.extend(policies.into_iter().flat_map(|it| it.credentials).map(|it| it.value));
        }
        let mut commands =
            self.credentials.iter().filter(|it| matches!(it.value.source, SecretSource::Command(_)));
        match commands.find(|credential| !written.contains(&credential.value)) {
            Some(stray) => Err(self.error(stray.position, refusal("the file no longer has this credential"))),
            None => Ok(()),
        }
    }

    /// Records that it was read back from a copy in `file`. If others can change that, its commands do not run, but its
    /// rules are still enforced.
    pub fn restored_from(mut self, file: &Path) -> Self {
        if let Some(Err(cause)) = self.has_commands().then(|| root_only(file)) {
            let provenance =
                Provenance::Untrusted(format!("this one was restored from {file:?}, and {cause}"));
            self.commands_mut().for_each(|command| command.provenance = provenance.clone());
        }
        self
    }
}
