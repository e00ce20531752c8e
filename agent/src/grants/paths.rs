//! Checks a path before it is granted, against what the policy cannot know: the daemon's files and the sandbox's mounts.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use agent_api::{Printable, Scope};
use agent_dataplane::Cgroup;
use agent_policy::{Homes, Policy};
use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;

use super::mount_view::MountView;
use crate::reconciler::Reconciler;

/// Fails if the grant could have no effect, or would open too much. Otherwise it returns what the operator should know.
/// `own_paths` are the daemon's policies and state.
pub fn check(
    reconciler: &Reconciler,
    own_paths: &[PathBuf],
    sandbox: &Cgroup,
    scope: &Scope,
) -> Result<Option<String>> {
    let Some(found) = reconciler.sandbox_at(&sandbox.path)? else { return Ok(None) };
    let policy = &found.policy.policy;
    match scope {
        Scope::Allow(_) => Ok(None),
        Scope::Read(path) => look_inside(reconciler, sandbox, policy, path, 0o4),
        Scope::Write(path) => {
            let runs = reconciler.state().workloads.runs;
            let of_runs = runs
                .values()
                .filter_map(|run| Some(Path::new(&run.policy.policy.file_of_run.as_ref()?.path)));
            let real = own_paths.iter().flat_map(|own| [path::absolute(own), own.canonicalize()]).flatten();
            let mut all = real.chain(of_runs.map(Path::to_owned));
            if !policy.matches_only_images()
                && let Some(own) = all.find(|own| own.starts_with(path) || Path::new(path).starts_with(own))
            {
                bail!("a sandbox that could write {own:?} could change a policy or Paddock's state");
            }
            let caveat = "repositories and start-up files in its subdirectories are not protected, so review them afterwards";
            let of_run = policy.is_of_run.then(|| caveat.to_owned());
            Ok(look_inside(reconciler, sandbox, policy, path, 0o2)?.or(of_run))
        }
    }
}

/// Checks the path in each of the sandbox's containers. `wanted` is the permission bit that the access needs.
fn look_inside(
    reconciler: &Reconciler,
    sandbox: &Cgroup,
    policy: &Policy,
    path: &str,
    wanted: u32,
) -> Result<Option<String>> {
    // The policy's compiler reports this.
    if !path.starts_with('/') {
        return Ok(None);
    }
    let is_gvisor = reconciler.dataplane.gvisor_state(sandbox)?.is_some();
    let views = MountView::all_in(&*reconciler.dataplane, sandbox, is_gvisor)?;
    ensure!(
        !(views.is_empty() && policy.matches_images()),
        "cannot check the sandbox's mounts, as it has no process; try again once it runs"
    );
    let (homes, shown, mut found) = (Homes::of_host(), Printable(path), Vec::new());
    for view in &views {
        let file = match view.metadata(path.as_ref()) {
            Ok(Some(file)) => file,
            Ok(None) => continue,
            // The sandbox may have made the symlink, and so must not choose where the grant leads.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {
                bail!("{shown} goes through a symlink in the sandbox; give the real path")
            }
            Err(error) => bail!("cannot check {shown} in the sandbox: {error}"),
        };
        // Only at the top of a granted directory do the names of a home's secrets stay secret.
        if policy.matches_images()
            && view
                .has_homes_below(path.as_ref(), &file, &homes)
                .with_context(|| format!("cannot check the mounts below {shown}"))?
        {
            bail!(
                "home directories of the host are mounted below {shown}; grant one of them, or a path in it"
            );
        }
        found.push((view.uid, file));
    }
    // A gofer sees neither the files that gVisor keeps in memory nor the workload's user.
    if is_gvisor || views.is_empty() {
        return Ok(None);
    }
    if found.is_empty() {
        return Ok(Some(
            "the path does not exist in the sandbox, and a grant mounts nothing there".to_owned(),
        ));
    }
    let is_closed = |(uid, file): &(u32, Metadata)| {
        // The process may be in the file's group by a supplementary one, so that is taken to be so.
        let bits = if file.uid() == *uid { wanted << 6 } else { wanted << 3 | wanted };
        *uid != 0 && file.mode() & bits == 0
    };
    let closed_to = found.last().filter(|_| found.iter().all(is_closed));
    Ok(closed_to
        .map(|(uid, _)| format!("the path's owner and mode still keep out the sandbox's user, {uid}")))
}
