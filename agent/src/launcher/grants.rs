//! What a run may read and write besides what its policy lists, and which of the host's folders it must reach.

use std::{
    collections::BTreeMap,
    fs, mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::{files::Access, limits, violation::Kind};
use agent_policy::{Located, Names, PathList, PathPattern, PathRule, Policy};
use agent_sys::OnFile;
use anyhow::{Context, Result, ensure};

use super::{
    Job,
    git::Repository,
    links::Route,
    say,
    user::User,
    width::{is_below, too_wide},
};

/// How far a folder's owner and mode must not be in the user's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Only the sandbox's own `/tmp` must not hide it.
    Sight,
    Read,
    Write,
}

pub struct Grants {
    pub current: PathBuf,
    /// The real names of `/tmp` and `/dev/shm`.
    pub scratch: Vec<PathBuf>,
    /// The user's own home, if the policy lets tools keep something there.
    pub real_home: Option<PathBuf>,
    /// Each comes after those above it.
    pub folders: BTreeMap<PathBuf, Need>,
}

impl Grants {
    /// `readable` are the real paths of the user's tools and settings.
    pub fn add_to(
        policy: &mut Policy,
        job: &Job,
        user: &User,
        repository: Option<&Repository>,
        readable: &[PathBuf],
    ) -> Result<Self> {
        let tmp = fs::canonicalize("/tmp").on_file("find", "/tmp")?;
        let mut grants = Self {
            current: job.current_folder.real.clone(),
            scratch: [tmp.clone()].into_iter().chain(fs::canonicalize("/dev/shm")).collect(),
            real_home: real_home(policy, user),
            folders: BTreeMap::new(),
        };
        policy.paths.iter().for_each(|rule| grants.keep_in_reach(rule, user));
        grants.add_current(policy, job, user);
        if let Some(repository) = repository {
            grants.add_repository(policy, repository, user);
        }
        grants.add_reads(policy, readable);
        if !may_write(policy, &tmp) && !is_withheld(policy, &tmp) {
            add_rule(policy, PathList::Write, &tmp)?;
        }
        grants.protect_the_visible(policy)?;
        grants.lend_no_secret(policy);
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
            && (need > Need::Sight || self.is_below_scratch(path))
        {
            let known = self.folders.entry(path.to_owned()).or_insert(need);
            *known = need.max(*known);
        }
    }

    fn keep_in_reach(&mut self, Located { value: rule, position }: &Located<PathRule>, user: &User) {
        let path = rule.pattern.literal_part();
        let (is_root, is_flag) =
            (rule.list == PathList::Write && rule.pattern.is_literal(), position.is_none());
        let is_narrow = rule.pattern.is_literal()
            && path.parent().is_some()
            && (is_flag || too_wide(&path, user).is_none());
        // A name that passes through a symlink grants nothing.
        if !fs::canonicalize(&path).is_ok_and(|real| real == path) {
            if is_root && self.is_below_scratch(&path) {
                say(format_args!(
                    "{path:?} is no folder of the host's, so what is written there ends with the run"
                ));
            }
        } else if is_narrow && matches!(rule.list, PathList::Write | PathList::Read) {
            self.need(&path, if is_root { Need::Write } else { Need::Read });
        } else if matches!(rule.list, PathList::Write | PathList::Read | PathList::UnixSockets) {
            self.need(&path, Need::Sight);
        }
    }

    fn add_current(&mut self, policy: &mut Policy, job: &Job, user: &User) {
        let current = self.current.clone();
        if self.scratch.contains(&current) {
            say(format_args!(
                "the sandbox has its own, empty {current:?}; to share files, start in a folder below it"
            ));
            return;
        }
        let objection = match job.current_folder.doubtful_link() {
            Some(link) => Some(format!(
                "a sandbox could have made the symlink {link:?} that led to it; --write {current:?} allows it all the same"
            )),
            None => {
                too_wide(&current, user).map(|what| format!("it is {what}; --write . allows it all the same"))
            }
        };
        let at_most = |need| if objection.is_some() { Need::Sight } else { need };
        if may_write(&self.for_the_hosts_files(policy), &current) {
            self.need(&current, at_most(Need::Write));
            return;
        }
        if job.writes_current_folder && !is_withheld(policy, &current) {
            let granted = match &objection {
                Some(objection) => Err(anyhow::anyhow!("{objection}")),
                None => add_rule(policy, PathList::Write, &current),
            };
            match granted {
                Ok(()) => {
                    self.need(&current, Need::Write);
                    return;
                }
                Err(cause) => say(format_args!("the current folder is not writable: {cause:#}")),
            }
        }
        if objection.is_none() {
            self.add_reads(policy, std::slice::from_ref(&current));
        } else if files_of(policy, &[&current])
            .is_some_and(|files| !files.verdict(&current, Access::Read).allows())
        {
            say("the current folder is not readable; --read . opens it");
        }
        self.need(&current, at_most(Need::Read));
    }

    /// From a subdirectory or a linked worktree, git reads the whole working tree and writes directories that lie outside the current one.
    fn add_repository(&mut self, policy: &mut Policy, repository: &Repository, user: &User) {
        let Some(&need @ (Need::Read | Need::Write)) = self.folders.get(&self.current) else { return };
        let Repository { top, common_dir, .. } = repository;
        if common_dir.starts_with(&self.current)
            || self.scratch.contains(top)
            || (*top != self.current && too_wide(top, user).is_some())
        {
            return;
        }
        if !repository.is_genuine() {
            say(format_args!(
                "a sandbox could have written {:?}; for git to work, add --write {common_dir:?}",
                top.join(".git")
            ));
            return;
        }
        self.add_reads(policy, std::slice::from_ref(top));
        let may_commit = need == Need::Write && !is_withheld(policy, common_dir);
        if may_commit
            && (may_write(&self.for_the_hosts_files(policy), common_dir)
                || add_rule(policy, PathList::Write, common_dir).is_ok())
        {
            self.need(common_dir, Need::Write);
        } else {
            self.add_reads(policy, std::slice::from_ref(common_dir));
        }
    }

    /// A secret stays closed, and so does what no rule can name.
    fn add_reads(&mut self, policy: &mut Policy, paths: &[PathBuf]) {
        let Some(files) = files_of(policy, paths) else { return };
        for path in paths {
            let verdict = files.verdict(path, Access::Read);
            if verdict.allows()
                || (!verdict.is(Kind::Secret) && add_rule(policy, PathList::Read, path).is_ok())
            {
                self.need(path, Need::Read);
            }
        }
    }

    /// Without the roots that mean the sandbox's own `/tmp` and `/dev/shm`.
    fn for_the_hosts_files(&self, policy: &Policy) -> Policy {
        let is_scratch = |rule: &PathRule| self.scratch.contains(&rule.pattern.to_string().into());
        let mut narrower = policy.clone();
        narrower.paths.retain(|rule| rule.value.list != PathList::Write || !is_scratch(&rule.value));
        narrower
    }

    /// What is brought into the sandbox's `/tmp` would be writable as a part of it. Deeper roots still count.
    fn protect_the_visible(&self, policy: &mut Policy) -> Result<()> {
        let meant = self.for_the_hosts_files(policy);
        for path in self.folders.keys().filter(|path| self.is_below_scratch(path)) {
            if may_write(policy, path) && !may_write(&meant, path) {
                add_rule(policy, PathList::ReadOnly, path).context("cannot keep a folder read-only")?;
            }
        }
        Ok(())
    }

    /// In `audit` mode only its owner and mode protect one.
    fn lend_no_secret(&mut self, policy: &Policy) {
        let Some(files) = files_of(policy, &Vec::from_iter(self.folders.keys())) else { return };
        for (path, need) in mem::take(&mut self.folders) {
            let is_secret = files.verdict(&path, Access::Read).is(Kind::Secret);
            self.need(&path, if is_secret { Need::Sight } else { need });
        }
    }
}

/// Or the command would write the next run's policy. A rule also pins the folders on its way.
fn protect_policy_file(policy: &mut Policy, file: &Route) -> Result<()> {
    // A pipe has nothing to rewrite.
    let Some(found) = fs::metadata(&file.real).ok().filter(fs::Metadata::is_file) else { return Ok(()) };
    let names = Vec::from_iter(file.links.iter().chain([&file.real]));
    let Some(files) = files_of(policy, &names) else { return Ok(()) };
    for name in names {
        if name.ancestors().any(|step| files.verdict(step, Access::Write).allows()) {
            add_rule(policy, PathList::ReadOnly, name).context("cannot keep the policy read-only")?;
        }
    }
    if found.nlink() > 1 {
        say(format_args!("{:?} has other hard links, which are not made read-only", file.real));
    }
    Ok(())
}

fn add_rule(policy: &mut Policy, list: PathList, path: &Path) -> Result<()> {
    let pattern = path.to_str().context("it is not UTF-8").and_then(|path| Ok(PathPattern::literal(path)?));
    let pattern = pattern.with_context(|| format!("no policy can name {path:?}"))?;
    policy.paths.push(Located { value: PathRule { list, pattern }, position: None });
    Ok(())
}

/// A policy that is wrong gets its error when it is loaded.
fn files_of(policy: &Policy, paths: &[impl AsRef<Path>]) -> Option<Names> {
    Names::around(policy, paths).ok()
}

fn may_write(policy: &Policy, path: &Path) -> bool {
    files_of(policy, &[path]).is_some_and(|files| files.verdict(path, Access::Write).allows())
}

/// Whether it is read-only or secret. A root of its own would override the one, and clash with the other.
fn is_withheld(policy: &Policy, path: &Path) -> bool {
    let mut open = policy.clone();
    add_rule(&mut open, PathList::Write, Path::new("/")).is_err() || !may_write(&open, path)
}

fn real_home(policy: &Policy, user: &User) -> Option<PathBuf> {
    let home = user.home.as_ref()?;
    let cache = policy.presets.iter().find_map(|preset| preset.caches().first());
    let is_own = fs::metadata(home).ok()?.uid() == user.uid.as_raw();
    (is_own && may_write(policy, &home.join(cache.unwrap_or(&"")))).then(|| home.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_policy_protects_is_withheld_though_no_root_covers_it() {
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
            assert_eq!(is_withheld(&policy, path.as_ref()), expected, "{path}");
        }
    }
}
