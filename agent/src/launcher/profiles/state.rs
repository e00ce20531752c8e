//! Keeps an agent's settings and sessions between runs.
//!
//! They are kept apart from those of the same agent outside, which would execute a hook that a sandbox added.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
};

use agent_policy::{PathList, PathPattern, Policy};
use agent_sys::OnFile;
use anyhow::{Context, Result, ensure};
use rustix::process::{Gid, Uid};

use crate::launcher::{notice, tools::trusted_user_path, user::Home};

const STATE_HOME: &str = ".local/state/paddock";

/// Creates a directory for each entry of the profiles' `state`, makes it writable, and returns both.
pub fn keep(policy: &mut Policy, home: Option<&Home>) -> Result<Vec<(PathBuf, PathBuf)>> {
    let (mut kept, mut rules) = (Vec::new(), Vec::new());
    for profile in policy.profiles.iter().filter(|profile| !profile.state.is_empty()) {
        let Some(home) = home else {
            notice(format_args!(
                "profile {}: the user has no home, so the state is lost when the run ends",
                profile.name
            ));
            continue;
        };
        let base = home.path.join(STATE_HOME);
        create_as_owner(home, &base)?;
        let base = trusted_user_path(home, &base).with_context(|| {
            format!(
                "{base:?} is closed to root, belongs to another user, or lies behind a symlink that a sandbox could have made"
            )
        })?;
        // It may hold a login, so it is a secret to every other sandbox.
        rules.push((PathList::AllowRead, base.join(&profile.name)));
        for entry in profile.state.iter().filter(|entry| !entry.contains('*')) {
            let directory = base.join(&profile.name).join(entry);
            // A sandbox can replace its write root, and must not choose the next one that way.
            let link = directory.ancestors().find(|step| step.is_symlink());
            ensure!(
                link.is_none(),
                "{:?} is a symlink, which a sandbox may have made; remove it",
                link.unwrap_or(&base)
            );
            create_as_owner(home, &directory)?;
            rules.push((PathList::Write, directory.clone()));
            kept.push((entry.into(), directory));
        }
    }
    for (list, directory) in rules {
        let pattern = directory.to_str().and_then(|path| PathPattern::literal(path).ok());
        policy
            .add_path(list, pattern.with_context(|| format!("no rule can express the path {directory:?}"))?);
    }
    Ok(kept)
}

/// Root would follow the user's symlinks anywhere.
fn create_as_owner(home: &Home, directory: &Path) -> Result<()> {
    let create = || {
        agent_sys::become_user(Uid::from_raw(home.uid), Gid::from_raw(home.gid))?;
        DirBuilder::new().recursive(true).mode(0o700).create(directory)
    };
    let outcome = thread::scope(|scope| scope.spawn(create).join());
    Ok(outcome.unwrap_or_else(|cause| std::panic::resume_unwind(cause)).on_file("create", directory)?)
}
