//! Checks a path before it is granted, against what the policy cannot know: the daemon's files and the sandbox's mounts.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use agent_api::{Printable, Scope};
use agent_dataplane::Cgroup;
use agent_policy::{Homes, Policy};
use agent_sys::MountInfo;
use anyhow::{Result, bail};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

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

/// `wanted` is the permission bit that the access needs.
fn look_inside(
    reconciler: &Reconciler,
    sandbox: &Cgroup,
    policy: &Policy,
    path: &str,
    wanted: u32,
) -> Result<Option<String>> {
    // gVisor's processes do not see the workload's files.
    if !path.starts_with('/') || reconciler.dataplane.gvisor_state(sandbox)?.is_some() {
        return Ok(None);
    }
    let open = |pid: &u32| {
        let at = PathBuf::from(format!("/proc/{pid}"));
        Some((
            File::open(at.join("root")).ok()?,
            fs::metadata(&at).ok()?,
            fs::read(at.join("mountinfo")).ok()?,
        ))
    };
    let Some((root, process, mounts)) =
        reconciler.dataplane.workload_processes(sandbox)?.iter().find_map(open)
    else {
        return Ok(None);
    };
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let open = |path: &Path| openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    let found = match open(path.as_ref()) {
        Ok(found) => File::from(found).metadata()?,
        // The sandbox may have made the symlink, and so must not choose where the grant leads.
        Err(Errno::LOOP) => {
            bail!("{} goes through a symlink in the sandbox; give the real path", Printable(path))
        }
        Err(Errno::NOENT) => {
            return Ok(Some(
                "the path does not exist in the sandbox, and a grant mounts nothing there".to_owned(),
            ));
        }
        Err(_) => return Ok(None),
    };
    // Only at the top of a granted directory do the names of a home's secrets stay secret.
    let homes = Homes::of_host();
    let below = MountInfo::rows(&mounts)
        .flatten()
        .filter(|mount| mount.point.starts_with(path) && mount.point != Path::new(path));
    let mut below = below.filter_map(|mount| File::from(open(&mount.point).ok()?).metadata().ok());
    if policy.matches_images()
        && homes.levels_below(&root.metadata()?).is_none()
        && (homes.levels_below(&found) > Some(0) || below.any(|mount| homes.levels_below(&mount).is_some()))
    {
        bail!(
            "home directories of the host are mounted below {}; grant one of them, or a path in it",
            Printable(path)
        );
    }
    // The process may be in the file's group by a supplementary one, so that is taken to be so.
    let bits = if found.uid() == process.uid() { wanted << 6 } else { wanted << 3 | wanted };
    let is_closed = process.uid() != 0 && found.mode() & bits == 0;
    Ok(is_closed
        .then(|| format!("the path's owner and mode still keep out the sandbox's user, {}", process.uid())))
}
