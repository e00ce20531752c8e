//! Extends a run's policy with the paths that it may also read and write, and collects the host directories that must
//! be accessible in its mount namespace.

use std::{
    collections::BTreeMap,
    fs, mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::{files::Access, limits, violation::Kind};
use agent_policy::{Located, PathList, PathPattern, PathRule, PathTrie, Policy};
use agent_sys::OnFile;
use anyhow::{Context, Result, ensure};

use super::{
    Job,
    broad_directories::{is_below, too_broad},
    git::Repository,
    notice,
    symlinks::ResolvedPath,
    user::User,
};

/// The access that the user needs to a directory, regardless of its owner and mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// No access is needed, but the sandbox's own `/tmp` must not hide it.
    Visible,
    Read,
    Write,
}

pub struct Grants {
    pub current: PathBuf,
    /// The canonical paths of `/tmp` and `/dev/shm`.
    pub scratch: Vec<PathBuf>,
    /// The user's own home, if the policy lets tools keep something there.
    pub real_home: Option<PathBuf>,
    /// The host directories that the sandbox needs. The order puts each after its ancestors.
    pub directories: BTreeMap<PathBuf, Need>,
}

impl Grants {
    /// Adds the grants to `policy`. `readable` holds the canonical paths of the user's tools and settings.
    pub fn add_to(
        policy: &mut Policy,
        job: &Job,
        user: &User,
        repository: Option<&Repository>,
        readable: &[PathBuf],
    ) -> Result<Self> {
        let tmp = fs::canonicalize("/tmp").on_file("find", "/tmp")?;
        let mut grants = Self {
            current: job.current_directory.real.clone(),
            scratch: [tmp.clone()].into_iter().chain(fs::canonicalize("/dev/shm")).collect(),
            real_home: real_home(policy, user),
            directories: BTreeMap::new(),
        };
        policy.paths.iter().for_each(|rule| grants.require_rule_path(rule, user));
        grants.add_current(policy, job, user);
        if let Some(repository) = repository {
            grants.add_repository(policy, repository, user);
        }
        grants.add_reads(policy, readable);
        if !may_write(policy, &tmp) && !is_protected(policy, &tmp) {
            add_rule(policy, PathList::Write, &tmp)?;
        }
        grants.protect_mounts_in_scratch(policy)?;
        grants.exclude_secrets_from_idmap(policy);
        if let Some(file) = &job.policy_file {
            protect_policy_file(policy, file)?;
        }
        ensure!(policy.paths.len() <= limits::PATHS, "a policy takes at most {} paths", limits::PATHS);
        Ok(grants)
    }

    fn is_below_scratch(&self, path: &Path) -> bool {
        self.scratch.iter().any(|scratch| is_below(path, scratch))
    }

    fn need(&mut self, path: &Path, need: Need) {
        if !self.scratch.iter().any(|scratch| scratch == path)
            && (need > Need::Visible || self.is_below_scratch(path))
        {
            let known = self.directories.entry(path.to_owned()).or_insert(need);
            *known = need.max(*known);
        }
    }

    fn require_rule_path(&mut self, Located { value: rule, position }: &Located<PathRule>, user: &User) {
        let path = rule.pattern.literal_part();
        let (is_root, is_flag) =
            (rule.list == PathList::Write && rule.pattern.is_literal(), position.is_none());
        let is_narrow = rule.pattern.is_literal()
            && path.parent().is_some()
            && (is_flag || too_broad(&path, user).is_none());
        // A path that passes through a symlink grants nothing.
        if !fs::canonicalize(&path).is_ok_and(|real| real == path) {
            if is_root && self.is_below_scratch(&path) {
                notice(format_args!(
                    "{path:?} is not a directory on the host, so what is written there is lost when the run ends"
                ));
            }
        } else if is_narrow && matches!(rule.list, PathList::Write | PathList::Read) {
            self.need(&path, if is_root { Need::Write } else { Need::Read });
        } else if matches!(rule.list, PathList::Write | PathList::Read | PathList::UnixSockets) {
            self.need(&path, Need::Visible);
        }
    }

    fn add_current(&mut self, policy: &mut Policy, job: &Job, user: &User) {
        let current = self.current.clone();
        if self.scratch.contains(&current) {
            notice(format_args!(
                "the sandbox has its own, empty {current:?}; to share files, start in a directory below it"
            ));
            return;
        }
        let objection = match job.current_directory.untrusted_symlink() {
            Some(link) => Some(format!(
                "a sandbox could have made the symlink {link:?} that led to it; --write {current:?} allows it anyway"
            )),
            None => too_broad(&current, user).map(|what| format!("it is {what}; --write . allows it anyway")),
        };
        let at_most = |need| if objection.is_some() { Need::Visible } else { need };
        if may_write(&self.without_scratch_roots(policy), &current) {
            self.need(&current, at_most(Need::Write));
            return;
        }
        if job.writes_current_directory && !is_protected(policy, &current) {
            let granted = match &objection {
                Some(objection) => Err(anyhow::anyhow!("{objection}")),
                None => add_rule(policy, PathList::Write, &current),
            };
            match granted {
                Ok(()) => {
                    self.need(&current, Need::Write);
                    return;
                }
                Err(cause) => notice(format_args!("the current directory is not writable: {cause:#}")),
            }
        }
        if objection.is_none() {
            self.add_reads(policy, std::slice::from_ref(&current));
        } else if path_rules(policy, &[&current])
            .is_some_and(|files| !files.verdict(&current, Access::Read).allows())
        {
            notice("the current directory is not readable; --read . allows it");
        }
        self.need(&current, at_most(Need::Read));
    }

    /// Grants access to the enclosing repository. From a subdirectory or a linked worktree, git reads the whole working
    /// tree and writes to directories outside the current one.
    fn add_repository(&mut self, policy: &mut Policy, repository: &Repository, user: &User) {
        let Some(&need @ (Need::Read | Need::Write)) = self.directories.get(&self.current) else { return };
        let Repository { top, common_dir, .. } = repository;
        if common_dir.starts_with(&self.current)
            || self.scratch.contains(top)
            || (*top != self.current && too_broad(top, user).is_some())
        {
            return;
        }
        if !repository.is_genuine() {
            notice(format_args!(
                "a sandbox could have written {:?}; for git to work, add --write {common_dir:?}",
                top.join(".git")
            ));
            return;
        }
        self.add_reads(policy, std::slice::from_ref(top));
        let may_commit = need == Need::Write && !is_protected(policy, common_dir);
        if may_commit
            && (may_write(&self.without_scratch_roots(policy), common_dir)
                || add_rule(policy, PathList::Write, common_dir).is_ok())
        {
            self.need(common_dir, Need::Write);
        } else {
            self.add_reads(policy, std::slice::from_ref(common_dir));
        }
    }

    /// Makes `paths` readable, except for secrets and paths that no rule can express.
    fn add_reads(&mut self, policy: &mut Policy, paths: &[PathBuf]) {
        let Some(files) = path_rules(policy, paths) else { return };
        for path in paths {
            let verdict = files.verdict(path, Access::Read);
            if verdict.allows()
                || (!verdict.is(Kind::Secret) && add_rule(policy, PathList::Read, path).is_ok())
            {
                self.need(path, Need::Read);
            }
        }
    }

    /// Returns the policy without the write roots that refer to the sandbox's own `/tmp` and `/dev/shm`.
    fn without_scratch_roots(&self, policy: &Policy) -> Policy {
        let is_scratch = |rule: &PathRule| self.scratch.contains(&rule.pattern.to_string().into());
        let mut narrower = policy.clone();
        narrower.paths.retain(|rule| rule.value.list != PathList::Write || !is_scratch(&rule.value));
        narrower
    }

    /// Keeps host directories read-only that are mounted into the sandbox's `/tmp`, and would otherwise be writable as
    /// part of it. Deeper write roots still apply.
    fn protect_mounts_in_scratch(&self, policy: &mut Policy) -> Result<()> {
        let meant = self.without_scratch_roots(policy);
        for path in self.directories.keys().filter(|path| self.is_below_scratch(path)) {
            if may_write(policy, path) && !may_write(&meant, path) {
                add_rule(policy, PathList::ReadOnly, path).context("cannot keep a directory read-only")?;
            }
        }
        Ok(())
    }

    /// Ensures that no secret gets an idmapped mount. In `audit` mode, its owner and mode are its only protection.
    fn exclude_secrets_from_idmap(&mut self, policy: &Policy) {
        let Some(files) = path_rules(policy, &Vec::from_iter(self.directories.keys())) else { return };
        for (path, need) in mem::take(&mut self.directories) {
            let is_secret = files.verdict(&path, Access::Read).is(Kind::Secret);
            self.need(&path, if is_secret { Need::Visible } else { need });
        }
    }
}

/// Makes the policy file read-only, or the command could rewrite the next run's policy. The rule also keeps its
/// ancestors from being renamed.
fn protect_policy_file(policy: &mut Policy, file: &ResolvedPath) -> Result<()> {
    // A pipe has nothing to rewrite.
    let Some(found) = fs::metadata(&file.real).ok().filter(fs::Metadata::is_file) else { return Ok(()) };
    let names = Vec::from_iter(file.links.iter().chain([&file.real]));
    let Some(files) = path_rules(policy, &names) else { return Ok(()) };
    for name in names {
        if name.ancestors().any(|step| files.verdict(step, Access::Write).allows()) {
            add_rule(policy, PathList::ReadOnly, name).context("cannot keep the policy read-only")?;
        }
    }
    if found.nlink() > 1 {
        notice(format_args!("{:?} has other hard links, which are not made read-only", file.real));
    }
    Ok(())
}

fn add_rule(policy: &mut Policy, list: PathList, path: &Path) -> Result<()> {
    let pattern = path.to_str().context("it is not UTF-8").and_then(|path| Ok(PathPattern::literal(path)?));
    let pattern = pattern.with_context(|| format!("no policy rule can express the path {path:?}"))?;
    policy.paths.push(Located { value: PathRule { list, pattern }, position: None });
    Ok(())
}

/// Compiles the policy's file rules for `paths`. An invalid policy gives `None`; its error is reported when it is
/// loaded.
fn path_rules(policy: &Policy, paths: &[impl AsRef<Path>]) -> Option<PathTrie> {
    PathTrie::around(policy, paths).ok()
}

fn may_write(policy: &Policy, path: &Path) -> bool {
    path_rules(policy, &[path]).is_some_and(|files| files.verdict(path, Access::Write).allows())
}

/// Whether the policy makes `path` read-only or secret. A write root there would override the former and conflict with
/// the latter.
fn is_protected(policy: &Policy, path: &Path) -> bool {
    let mut open = policy.clone();
    add_rule(&mut open, PathList::Write, Path::new("/")).is_err() || !may_write(&open, path)
}

fn real_home(policy: &Policy, user: &User) -> Option<PathBuf> {
    let home = user.home.as_ref()?;
    let cache = policy.presets.iter().find_map(|preset| preset.caches().first()).map(String::as_str);
    let is_own = fs::metadata(home).ok()?.uid() == user.uid.as_raw();
    (is_own && may_write(policy, &home.join(cache.unwrap_or_default()))).then(|| home.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_only_and_secret_paths_are_protected_even_outside_write_roots() {
        let mut policy = Policy::named("run", "a test");
        for (list, path) in
            [(PathList::ReadOnly, "/a"), (PathList::Write, "/a/out"), (PathList::Secret, "/b")]
        {
            add_rule(&mut policy, list, path.as_ref()).unwrap();
        }
        for (path, expected) in [
            ("/a", true),
            ("/a/x", true),
            ("/b/x", true),
            ("/root/.ssh", true),
            ("/a/out", false),
            ("/c", false),
        ] {
            assert_eq!(is_protected(&policy, path.as_ref()), expected, "{path}");
        }
    }
}
