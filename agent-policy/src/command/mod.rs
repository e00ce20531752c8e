//! A command that prints a secret. It runs as root outside every sandbox, so only root may have chosen it.
//!
//! `provenance` checks the policy file that names it, and `program` checks the files that it executes.

mod program;
mod provenance;

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{program::search_path, provenance::Provenance};
use super::{Compiled, Error, PathPattern, Policy, Position, SecretSource};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretCommand {
    /// The program, and then its arguments.
    pub arguments: Vec<String>,
    pub refresh: Duration,
    /// The file with its environment variables.
    pub env_file: Option<PathPattern>,
    pub provenance: Provenance,
}

impl SecretCommand {
    /// The program as it is written: a name or an absolute path.
    pub fn program(&self) -> &str {
        self.arguments.first().map_or("", String::as_str)
    }

    pub fn name(&self) -> &str {
        self.program().rsplit('/').next().unwrap_or_default()
    }

    /// Returns the file to execute, if the command may run now, while `in_force` are the sandboxes' policies.
    pub fn authorise<'a>(&self, in_force: impl IntoIterator<Item = &'a Compiled>) -> Result<PathBuf, String> {
        self.provenance.check()?;
        let (program, paths) = (self.trusted_program()?, self.deciding_paths());
        in_force.into_iter().try_for_each(|compiled| compiled.check_cannot_write(&paths))?;
        Ok(program)
    }
}

impl Policy {
    fn commands(&self) -> impl Iterator<Item = (&SecretCommand, Option<Position>)> {
        self.credentials.iter().filter_map(|credential| match &credential.value.source {
            SecretSource::Command(command) => Some((command, credential.position)),
            SecretSource::File(_) | SecretSource::SecretKeyRef(_) => None,
        })
    }

    pub fn has_commands(&self) -> bool {
        self.commands().next().is_some()
    }

    fn commands_mut(&mut self) -> impl Iterator<Item = &mut SecretCommand> {
        self.credentials.iter_mut().filter_map(|credential| match &mut credential.value.source {
            SecretSource::Command(command) => Some(command),
            SecretSource::File(_) | SecretSource::SecretKeyRef(_) => None,
        })
    }

    /// Why its commands would not run on this machine. They are only warnings, since a policy is often checked on a
    /// laptop.
    pub fn command_warnings(&self) -> impl Iterator<Item = Error> {
        self.commands().filter_map(|(command, position)| {
            let cause = command.provenance.check_for_root().and_then(|()| command.trusted_program()).err()?;
            Some(self.warning(position, cause))
        })
    }
}

/// Fails if a sandbox under one of `writers` could change what a command of one of `owners` runs.
pub fn check_commands_out_of_reach(owners: &[&Compiled], writers: &[&Compiled]) -> Result<(), Error> {
    for Compiled { policy, .. } in owners {
        for (command, position) in policy.commands() {
            let paths = command.deciding_paths();
            let checked = writers.iter().try_for_each(|writer| writer.check_cannot_write(&paths));
            checked.map_err(|cause| policy.error(position, cause))?;
        }
    }
    Ok(())
}
