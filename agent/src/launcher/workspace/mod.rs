//! Keeps a run from writing what the user's next git command, editor or agent would execute outside the sandbox.

mod executed;
mod leftovers;
#[cfg(test)]
mod tests;
mod walk;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use agent_api::Printable;
use agent_common::files::Access;
use agent_policy::{PathList, PathPattern, PathTrie, Policy, component_matches};
use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use self::{
    executed::Executed,
    walk::{is_generated, walk},
};
use super::{
    git::{Repository, config::Setting, is_git_dir},
    notice,
};

// These limits keep the start fast. Anything beyond them is reported after the run, if it has changed.
const MAX_ENTRIES: usize = 100_000;
const MAX_GIT_DIRS: usize = 128;

pub struct Workspace {
    /// The host's directories that the run may write.
    roots: Vec<PathBuf>,
    /// What was found at the start, and so is read-only or watched.
    known: BTreeSet<PathBuf>,
    /// Executed files that stay writable: a `write` entry names them, a build creates them, or no rule can express
    /// their path.
    watched: BTreeSet<PathBuf>,
    git_configs: BTreeSet<PathBuf>,
    /// Working trees whose hooks run the project's own tools.
    run_by_hooks: Vec<PathBuf>,
    /// When the run started, in seconds and nanoseconds, for comparison with ctimes.
    began: (i64, i64),
}

/// What `Workspace::protect` needs to know about the user and the current directory.
pub struct WorkspaceContext<'a> {
    pub home: Option<&'a Path>,
    pub git_settings: &'a [Setting],
    /// The repository that contains the current directory.
    pub repository: Option<&'a Repository>,
    /// Write roots that nothing outside executes: the sandbox's own, empty directories, and the profiles' state.
    pub scratch: &'a [PathBuf],
}

impl Workspace {
    pub fn protect(policy: &mut Policy, context: &WorkspaceContext<'_>) -> Result<Self> {
        let WorkspaceContext { home, git_settings, repository, scratch } = *context;
        let roots = BTreeSet::from_iter(policy.listed(PathList::Write).flat_map(directories));
        let roots = Vec::from_iter(roots.into_iter().filter(|root| !scratch.contains(root)));
        let (mut tops, git_dirs) = find_repositories(&roots);
        tops.extend(repository.map(|repository| repository.top.clone()));
        tops.extend(roots.iter().filter(|root| !is_git_dir(root)).cloned());

        let (mut paths, mut run_by_hooks) = (BTreeSet::new(), Vec::new());
        let (mut watched, mut git_configs) = (BTreeSet::new(), BTreeSet::new());
        for top in &tops {
            let mut executed = Executed::at(top, home);
            if let Some(Err(error)) =
                Repository::at(top).map(|found| executed.add_repository(&found, git_settings))
            {
                notice(format_args!(
                    "cannot tell what the repository {top:?} executes: {}",
                    Printable(&error.to_string())
                ));
            }
            run_by_hooks.extend(executed.hooks_run_the_project.then(|| top.clone()));
            paths.append(&mut executed.paths);
            watched.append(&mut executed.generated);
            git_configs.append(&mut executed.configs);
        }
        // A home directory's start-up files may be symlinks into a repository of dotfiles.
        paths.extend(home.into_iter().flat_map(|home| Executed::at(home, Some(home)).paths));
        paths.extend(git_dirs.iter().flat_map(|git_dir| executed::IN_GIT_DIR.map(|name| git_dir.join(name))));

        let writable = PathTrie::around(policy, &roots)?;
        let is_on_host = |path: &PathBuf| roots.iter().any(|root| path.starts_with(root));
        let is_exposed = |path: &PathBuf| is_on_host(path) && writable.verdict(path, Access::Write).allows();
        let mut known = BTreeSet::new();
        for path in paths {
            match path.to_str().map(PathPattern::literal) {
                // A `write` entry for exactly this path lifts the protection.
                Some(Ok(pattern)) if policy.listed(PathList::Write).any(|root| *root == pattern) => {}
                Some(Ok(pattern)) if is_exposed(&path) => policy.add_path(PathList::Protected, pattern),
                _ if is_exposed(&path) => _ = watched.insert(path.clone()),
                _ => {}
            }
            known.insert(path);
        }
        let entries = policy.listed(PathList::Write).map(PathPattern::literal_part);
        watched.extend(entries.filter(|entry| entry.ancestors().any(|above| known.contains(above))));
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Ok(Self { roots, known, watched, git_configs, run_by_hooks, began: (now.tv_sec, now.tv_nsec) })
    }

    /// The real paths of the repositories' own configuration, with what that includes.
    pub fn git_configs(&self) -> impl Iterator<Item = &PathBuf> {
        self.git_configs.iter()
    }
}

/// The tops of working trees and bare repositories, and every git directory, also those of worktrees and submodules.
fn find_repositories(roots: &[PathBuf]) -> (BTreeSet<PathBuf>, BTreeSet<PathBuf>) {
    let (mut tops, mut git_dirs) = (BTreeSet::new(), BTreeSet::<PathBuf>::new());
    walk(roots, MAX_ENTRIES, |directory, entries| {
        let has = |name: &str| entries.iter().any(|entry| entry.file_name() == name);
        if git_dirs.len() == MAX_GIT_DIRS {
            return entries.clear();
        }
        if has(".git") && tops.len() < MAX_GIT_DIRS {
            tops.insert(directory.to_owned());
        }
        if has("HEAD") && is_git_dir(directory) {
            let is_bare =
                !directory.ends_with(".git") && !git_dirs.iter().any(|outer| directory.starts_with(outer));
            tops.extend(is_bare.then(|| directory.to_owned()));
            git_dirs.insert(directory.to_owned());
            entries.retain(|entry| entry.file_name() == "modules" || entry.file_name() == "worktrees");
        } else if !directory.iter().any(|name| name == ".git") {
            entries.retain(|entry| !is_generated(&entry.file_name()));
        }
    });
    (tops, git_dirs)
}

/// Returns the directories that a write root's pattern matches now.
fn directories(pattern: &PathPattern) -> Vec<PathBuf> {
    let step = |found: Vec<PathBuf>, component: &String| -> Vec<PathBuf> {
        if !component.contains('*') {
            return found.iter().map(|directory| directory.join(component)).collect();
        }
        let entries = found.iter().flat_map(fs::read_dir).flatten().flatten();
        entries
            .filter(|entry| component_matches(component, &entry.file_name().to_string_lossy()))
            .map(|entry| entry.path())
            .collect()
    };
    let mut found = pattern.components().iter().fold(vec!["/".into()], step);
    // A root that does not exist yet may be created, and a path that passes through a symlink grants nothing.
    found.retain(|path| {
        path.canonicalize().map_or(pattern.is_literal(), |real| real == *path && real.is_dir())
    });
    found
}
