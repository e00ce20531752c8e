//! The folders that are too much to make writable just because a run started in them.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_policy::HOMES;

use super::user::User;

/// What root owns in these is the system's, unless it lies below one of `WORKPLACES`.
const SYSTEM: [&str; 12] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var"];
const WORKPLACES: [&str; 9] =
    ["/dev/shm", "/media", "/mnt", "/opt", "/srv", "/usr/local/src", "/usr/src", "/var/tmp", "/var/www"];
const SYSTEMS: &str = "the system's";

pub fn is_below(path: &Path, top: impl AsRef<Path>) -> bool {
    path.starts_with(&top) && path != top.as_ref()
}

/// What the folder is, if it is one of them.
pub fn too_wide(folder: &Path, user: &User) -> Option<&'static str> {
    let is_roots = fs::metadata(folder).is_ok_and(|folder| folder.uid() == 0);
    width(folder, is_roots, user.home.as_deref())
}

/// Whether only root, outside a sandbox, or a run that was told to can put a name in the folder.
pub fn is_closed_to_runs(folder: &Path) -> bool {
    const OTHERS_WRITE: u32 = 0o002;
    let is_roots_alone =
        |step| fs::metadata(step).is_ok_and(|step| step.uid() == 0 && step.mode() & OTHERS_WRITE == 0);
    let holds_homes = homes().iter().any(|(top, has_many)| *has_many && folder == top);
    folder.ancestors().all(is_roots_alone) && (holds_homes || width(folder, true, None) == Some(SYSTEMS))
}

/// Each with whether it holds many. Some systems keep them under `/var`.
fn homes() -> [(PathBuf, bool); HOMES.len()] {
    HOMES.map(|home| {
        let (top, has_many) = home.strip_suffix("/*").map_or((home, false), |top| (top, true));
        (fs::canonicalize(top).unwrap_or_else(|_| top.into()), has_many)
    })
}

fn width(folder: &Path, is_roots: bool, own_home: Option<&Path>) -> Option<&'static str> {
    let homes = homes();
    let is_home = |folder: &Path| {
        own_home == Some(folder)
            || homes
                .iter()
                .any(|(top, has_many)| folder == top || (*has_many && folder.parent() == Some(top)))
    };
    let is_dot_folder = |step: &Path| {
        step.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            && step.parent().is_some_and(is_home)
    };
    let is_for_work = WORKPLACES.iter().any(|top| is_below(folder, top))
        || homes.iter().any(|(top, _)| is_below(folder, top));
    let is_systems = SYSTEM.iter().chain(&WORKPLACES).any(|top| folder.starts_with(top));
    if folder.parent().is_none() || (is_roots && is_systems && !is_for_work) {
        Some(SYSTEMS)
    } else if is_home(folder) || own_home.is_some_and(|home| home.starts_with(folder)) {
        Some("a whole home")
    } else {
        folder.ancestors().any(is_dot_folder).then_some("among a home's settings")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_and_whole_homes_are_too_wide() {
        let is_wide =
            |folder: &str, is_roots| width(folder.as_ref(), is_roots, Some("/data/alice".as_ref())).is_some();
        for folder in
            ["/", "/etc/cron.d", "/usr/local/bin", "/var/lib", "/opt", "/root", "/home", "/home/bob", "/data"]
        {
            assert!(is_wide(folder, true), "{folder}");
        }
        for folder in
            ["/ws", "/root/app", "/home/bob/app", "/data/alice/app", "/usr/src/app", "/opt/app", "/tmp/a"]
        {
            assert!(!is_wide(folder, true), "{folder}");
        }
        for folder in ["/root/.config", "/home/bob/.local/bin", "/data/alice/.config/systemd"] {
            assert!(is_wide(folder, false), "{folder}");
        }
        assert!(!is_wide("/home/bob/app/.build", false));
        assert!(is_wide("/data/alice", false) && !is_wide("/var/lib/ci/job", false));
    }
}
