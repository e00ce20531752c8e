//! Copies without credentials, for files that a tool cannot start without.

use std::path::{Path, PathBuf};

use agent_common::files::Access;
use agent_policy::{Names, PathList, PathPattern, Policy, holds_credential};
use anyhow::Result;

use super::{
    git::{self, config},
    say,
};

/// A file of the host's, and the text that the run reads there.
pub struct CleanCopy {
    pub file: PathBuf,
    pub text: String,
}

/// CI jobs and `git clone` leave tokens in a repository's configuration, or in a file that it includes.
pub fn of_git(policy: &mut Policy, configs: impl Iterator<Item = PathBuf>) -> Result<Vec<CleanCopy>> {
    let configs = Vec::from_iter(configs);
    let (files, mut copies) = (Names::around(policy, &configs)?, Vec::new());
    for file in configs {
        // Root must not read it on behalf of a repository that a sandbox may have made.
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
                    say(format_args!("{file:?} is writable, so the command can read the credential in it"))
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

/// Yarn 1 reads each `.npmrc` above its project whatever `HOME` is, and stops at one that it cannot.
pub fn of_yarn(policy: &Policy, current: &Path, home: Option<&Path>) -> Option<CleanCopy> {
    let file = home.filter(|home| current.starts_with(home))?.join(".npmrc").canonicalize().ok()?;
    let is_closed =
        || Names::around(policy, &[&file]).is_ok_and(|files| !files.verdict(&file, Access::Read).allows());
    (current.ancestors().any(|directory| directory.join("yarn.lock").exists()) && is_closed())
        .then(|| CleanCopy { file, text: String::new() })
}
