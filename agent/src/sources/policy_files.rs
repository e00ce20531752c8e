//! Reads the daemon's policy files, and falls back on the last good set while the files are invalid.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use agent_dataplane::{Cgroups, Requirement, cgroup_of};
use agent_policy::{Compiled, FilesFingerprint, Homes, PathPattern, Policy, SecretSource, Selection};
use agent_sys::AtomicFile;
use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use tracing::{error, warn};

use crate::{
    proxy::Secrets,
    state_dir::{StateDir, read_versioned},
};

pub const FILE: &str = "policies.json";
/// How often to try reading the files. A ConfigMap's files change all at once, but are read one by one.
const READ_ATTEMPTS: usize = 3;

#[derive(Deserialize)]
struct Stored {
    /// The `--policy` paths. A daemon that is started with other paths must not fall back on these policies.
    paths: Vec<String>,
    policies: Vec<Policy>,
}

/// The last good policies, whatever paths they came from. There are none if the state directory cannot be read.
pub fn last_good(state_dir: &Path) -> Vec<Policy> {
    read_versioned::<Stored>(&state_dir.join(FILE)).map(|stored| stored.policies).unwrap_or_default()
}

/// The daemon's own secrets, which root in any sandbox must not read.
#[derive(Clone, Default)]
pub struct OwnSecrets {
    /// They need not exist yet.
    pub directories: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
}

impl OwnSecrets {
    /// The patterns to hide from sandboxes: these secrets, with their symlinks resolved now, and the secret files of
    /// all the policies.
    pub fn with<'a>(&self, policies: impl Iterator<Item = &'a Policy>) -> Vec<PathPattern> {
        let directory = |path: &PathBuf| {
            let mut real = PathBuf::new();
            let found = std::path::absolute(path)
                .and_then(|path| agent_sys::follow_links(&mut real, &path, &mut Vec::new()));
            let pattern = found.ok().and_then(|()| PathPattern::literal(real.to_str()?).ok());
            if pattern.is_none() {
                warn!("no rule can name {path:?}, so add a directory above it to files.secret");
            }
            pattern
        };
        let files = self
            .files
            .iter()
            .filter_map(|file| PathPattern::of_file(file))
            .flat_map(|file| file.with_resolved_path());
        policies
            .flat_map(Policy::secret_files)
            .chain(self.directories.iter().filter_map(directory))
            .chain(files)
            .collect()
    }
}

/// Rejects a selection that matches PID 1 or this process. The check is skipped on an unsupported host, which the
/// daemon reports when it starts.
pub fn check_host_not_matched(selection: &Selection) -> Result<(), agent_policy::Error> {
    let is_supported =
        [Requirement::Root, Requirement::HostNamespaces].iter().all(|needed| needed.check().is_ok());
    for (process, who) in [("1", "PID 1"), ("self", "Paddock itself")] {
        let cgroup = cgroup_of(process).ok().filter(|_| is_supported && Cgroups::find().is_some());
        cgroup.map_or(Ok(()), |cgroup| selection.reject_match_on(&cgroup, who))?;
    }
    Ok(())
}

pub struct PolicyFiles {
    paths: Vec<PathBuf>,
    pub secrets: OwnSecrets,
    may_match_pods: bool,
    state_dir: StateDir,
    read: FilesFingerprint,
    seen: FilesFingerprint,
    /// The files of the last valid policies, once any have been read.
    sources: Option<Vec<String>>,
}

impl PolicyFiles {
    pub fn new(paths: Vec<PathBuf>, secrets: OwnSecrets, may_match_pods: bool, state_dir: StateDir) -> Self {
        Self {
            paths,
            secrets,
            may_match_pods,
            state_dir,
            read: FilesFingerprint::default(),
            seen: FilesFingerprint::default(),
            sources: None,
        }
    }

    pub fn read(&mut self) -> Result<Vec<Arc<Compiled>>> {
        Homes::rescan();
        for _ in 0..READ_ATTEMPTS {
            self.read = FilesFingerprint::of(&self.paths);
            let policies = agent_policy::load(&self.paths_to_read());
            if FilesFingerprint::of(&self.paths) == self.read {
                let compiled = self.compile(policies?)?;
                compiled.iter().try_for_each(|it| it.policy.check_provenance())?;
                let all = Vec::from_iter(compiled.iter().map(Arc::as_ref));
                agent_policy::check_commands_out_of_reach(&all, &all)?;
                self.sources = Some(compiled.iter().map(|it| it.policy.source.clone()).collect());
                return Ok(compiled);
            }
        }
        anyhow::bail!("the policy files kept changing while they were read")
    }

    /// Leaves out each directory that has always been empty, as for a daemon that only serves `paddock run`. One that
    /// has lost its policies is an error, since a failed mount must not end their enforcement.
    fn paths_to_read(&self) -> Vec<PathBuf> {
        let stored = || self.state_dir.read::<Stored>(FILE).into_iter().flat_map(|stored| stored.policies);
        let had_policies = |directory: &Path| {
            let sources =
                self.sources.clone().unwrap_or_else(|| stored().map(|policy| policy.source).collect());
            sources.iter().any(|source| Path::new(source).starts_with(directory))
        };
        let is_unused = |path: &Path| agent_policy::is_empty_directory(path) && !had_policies(path);
        self.paths.iter().filter(|path| !is_unused(path)).cloned().collect()
    }

    /// Reads the files, or else falls back on the last good policies, in which case it also returns the error in the
    /// files.
    pub fn read_or_fall_back(&mut self) -> Result<(Vec<Arc<Compiled>>, Option<String>)> {
        let rejection = match self.read() {
            Ok(policies) => return Ok((policies, None)),
            Err(rejection) => rejection,
        };
        let stored =
            self.state_dir.read::<Stored>(FILE).filter(|stored| stored.paths == self.absolute_paths());
        let restore = |policy: Policy| policy.restored_from(&self.state_dir.path(FILE));
        match stored.map(|stored| self.compile(stored.policies.into_iter().map(restore).collect())) {
            Some(Ok(policies)) => {
                error!("starting with the last good policies: {rejection:#}");
                return Ok((policies, Some(format!("{rejection:#}"))));
            }
            Some(Err(error)) => warn!("cannot fall back on the last good policies: {error:#}"),
            None => {}
        }
        Err(rejection)
    }

    /// Whether the files have changed and then stayed the same between two calls. It waits because a half-written
    /// file may be a valid policy too.
    pub fn have_changed(&mut self) -> bool {
        let earlier = std::mem::replace(&mut self.seen, FilesFingerprint::of(&self.paths));
        self.seen == earlier && self.seen != self.read
    }

    pub fn compile(&self, policies: Vec<Policy>) -> Result<Vec<Arc<Compiled>>> {
        let mut for_pods = policies.iter().filter_map(|policy| Some((policy, policy.pods.first()?)));
        if let Some((policy, first)) = for_pods.next().filter(|_| !self.may_match_pods) {
            return Err(policy
                .error(first.position, "only a daemon with --kubernetes-node can match pods")
                .into());
        }
        for policy in policies.iter().filter(|_| !self.may_match_pods) {
            if let Some(it) =
                policy.credentials.iter().find(|it| matches!(it.value.source, SecretSource::SecretKeyRef(_)))
            {
                return Err(policy.error(it.position, Secrets::NO_CLUSTER).into());
            }
        }
        let hidden = self.secrets.with(policies.iter());
        let compile = |policy| Compiled::new(Policy { hidden: hidden.clone(), ..policy }).map(Arc::new);
        let compiled = policies.into_iter().map(compile).collect::<Result<Vec<_>, _>>()?;
        check_host_not_matched(&Selection::new(&compiled)?)?;
        Ok(compiled)
    }

    fn absolute_paths(&self) -> Vec<String> {
        let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
        self.paths
            .iter()
            .map(|path| absolute(path).components().collect::<PathBuf>().display().to_string())
            .collect()
    }

    /// Saves the policies that are in force. The file is synced, because the pinned maps do not survive a power loss
    /// either.
    pub async fn save(&self, policies: &[Arc<Compiled>]) {
        let policies = Vec::from_iter(policies.iter().map(|compiled| &compiled.policy));
        self.state_dir.write(
            FILE,
            json!({ "paths": self.absolute_paths(), "policies": policies }),
            AtomicFile::PRIVATE,
        );
        self.state_dir.flush().await;
    }
}
