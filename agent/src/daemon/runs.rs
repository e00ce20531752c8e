//! Remembers the policy of each `run` on disk, so that a restarted daemon goes on confining it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use agent_policy::{Compiled, OWN_CGROUP, Policy};
use agent_sys::{self, OnFile};
use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::versioned;
use crate::discovery::{Cgroup, Cgroups};

const PREFIX: &str = "run-";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    policy: Policy,
}

pub struct Runs {
    folder: PathBuf,
    /// Those whose launcher will not say when they end.
    abandoned: Vec<Cgroup>,
}

impl Runs {
    /// Also gives the runs that outlived the last daemon, by cgroup path.
    pub fn recover(state_dir: &Path, cgroups: &Cgroups) -> Result<(Self, Vec<(String, Compiled)>)> {
        let folder = state_dir.join("runs");
        agent_sys::make_private_folder(&folder)?;
        let mut abandoned = cgroups.children(OWN_CGROUP);
        abandoned.retain(|cgroup| last_name(&cgroup.path).starts_with(PREFIX));
        let runs = Self { folder, abandoned };

        let mut surviving = Vec::new();
        for Cgroup { path, .. } in &runs.abandoned {
            let policy = runs.read(path).or_else(|error| {
                tracing::warn!("{path} gets the strictest policy, as its own cannot be read: {error:#}");
                Compiled::new(Policy::named("run", "built-in"))
            })?;
            surviving.push((path.clone(), policy));
        }
        for entry in fs::read_dir(&runs.folder).on_file("list", &runs.folder)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(PREFIX) && !surviving.iter().any(|(path, _)| runs.file(path) == entry.path())
            {
                runs.remove(&entry.path());
            }
        }
        Ok((runs, surviving))
    }

    /// Stores a policy before its sandbox exists, and gives that sandbox's name.
    pub fn record(&self, policy: &Policy) -> Result<String> {
        let name = format!("{PREFIX}{:x}", Timestamp::now().as_microsecond());
        let stored = serde_json::to_vec(&Stored { format: FORMAT, policy: policy.clone() })?;
        fs::write(self.file(&name), stored).on_file("write", self.file(&name))?;
        Ok(name)
    }

    /// Takes a run's name or its cgroup's path.
    pub fn forget(&mut self, run: &str) {
        self.abandoned.retain(|cgroup| cgroup.path != run);
        self.remove(&self.file(run));
    }

    pub fn abandon(&mut self, cgroup: Cgroup) {
        self.abandoned.push(cgroup);
    }

    /// The abandoned runs in which no process is left.
    pub fn ended(&self, cgroups: &Cgroups) -> Vec<Cgroup> {
        self.abandoned.iter().filter(|cgroup| !cgroups.is_populated(&cgroup.path)).cloned().collect()
    }

    fn file(&self, run: &str) -> PathBuf {
        self.folder.join(format!("{}.json", last_name(run)))
    }

    fn read(&self, run: &str) -> Result<Compiled> {
        let stored: Stored = versioned::read(&self.file(run), FORMAT)?;
        Ok(Compiled::new(stored.policy)?)
    }

    fn remove(&self, file: &Path) {
        if let Err(error) = agent_sys::unless_missing(fs::remove_file(file)).on_file("remove", file) {
            tracing::warn!("{error}");
        }
    }
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
