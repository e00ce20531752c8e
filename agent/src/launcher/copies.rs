//! Copies of configuration files that a tool cannot start without: free of credentials, or with an entry added.

use std::path::{Path, PathBuf};

use agent_common::files::Access;
use agent_policy::{PathList, PathPattern, PathTrie, Policy, holds_credential};
use anyhow::Result;

use super::{
    git::{self, config},
    notice,
    user::User,
};

/// A file on the host, and the text that the sandbox reads in its place.
pub struct CleanCopy {
    pub file: PathBuf,
    pub text: String,
}

/// Returns clean copies of git configuration files. CI jobs and `git clone` leave tokens in a repository's
/// configuration, or in a file that it includes.
pub fn of_git(policy: &mut Policy, configs: impl Iterator<Item = PathBuf>) -> Result<Vec<CleanCopy>> {
    let configs = Vec::from_iter(configs);
    let (files, mut copies) = (PathTrie::around(policy, &configs)?, Vec::new());
    for file in configs {
        // The policy denies this file, and a sandbox may have created the repository that includes it, so root must not
        // copy it.
        if !files.verdict(&file, Access::Read).allows() {
            copies.push(CleanCopy { file, text: String::new() });
        } else if let Some(text) = without_credentials(&file) {
            let pattern = file.to_str().and_then(|file| PathPattern::literal(file).ok());
            match pattern.filter(|_| !files.verdict(&file, Access::Write).allows()) {
                Some(pattern) => {
                    policy.add_path(PathList::Replaced, pattern);
                    copies.push(CleanCopy { file, text });
                }
                None => {
                    notice(format_args!("{file:?} is writable, so the command can read the credential in it"))
                }
            }
        }
    }
    Ok(copies)
}

fn without_credentials(file: &Path) -> Option<String> {
    let text = git::read_small(file).filter(|text| holds_credential(&String::from_utf8_lossy(text)))?;
    Some(config::write(&git::without_credentials(&config::parse(&text).ok()?)?))
}

/// Returns an empty replacement for an unreadable `~/.npmrc`. Yarn 1 reads each `.npmrc` above its project whatever
/// `HOME` is, and fails on one that it cannot read.
pub fn of_yarn(policy: &Policy, current: &Path, home: Option<&Path>) -> Option<CleanCopy> {
    let file = home.filter(|home| current.starts_with(home))?.join(".npmrc").canonicalize().ok()?;
    let is_denied =
        || PathTrie::around(policy, &[&file]).is_ok_and(|files| !files.verdict(&file, Access::Read).allows());
    (current.ancestors().any(|directory| directory.join("yarn.lock").exists()) && is_denied())
        .then(|| CleanCopy { file, text: String::new() })
}

/// Returns the account files with the user's own entries, if those come from a directory service. A sandbox cannot
/// reach that service, and ssh does not start for a user without a name.
pub fn of_accounts(user: &User) -> impl Iterator<Item = CleanCopy> {
    user.remote_entries().filter_map(|(file, line)| {
        let text = format!("{line}\n{}", String::from_utf8_lossy(&std::fs::read(&file).ok()?));
        Some(CleanCopy { file: file.canonicalize().ok()?, text })
    })
}
