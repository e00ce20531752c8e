//! The folders that are too much to make writable just because a run started in them.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use super::user::User;
use crate::policy::HOMES;

/// What root owns in these is the system's, unless it lies below one of `WORKPLACES`.
const SYSTEM: [&str; 12] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var"];
const WORKPLACES: [&str; 9] =
    ["/dev/shm", "/media", "/mnt", "/opt", "/srv", "/usr/local/src", "/usr/src", "/var/tmp", "/var/www"];

pub fn is_below(path: &Path, top: impl AsRef<Path>) -> bool {
    path.starts_with(&top) && path != top.as_ref()
}

/// What the folder is, if it is one of them.
pub fn too_wide(folder: &Path, user: &User) -> Option<&'static str> {
    let is_roots = fs::metadata(folder).is_ok_and(|folder| folder.uid() == 0);
    width(folder, is_roots, user.home.as_deref())
}

fn width(folder: &Path, is_roots: bool, own_home: Option<&Path>) -> Option<&'static str> {
    // Some systems keep them under `/var`.
    let homes = HOMES.map(|home| {
        let (top, has_many) = home.strip_suffix("/*").map_or((home, false), |top| (top, true));
        (fs::canonicalize(top).unwrap_or_else(|_| top.into()), has_many)
    });
    let is_home = own_home == Some(folder)
        || homes.iter().any(|(top, has_many)| folder == top || (*has_many && folder.parent() == Some(top)));
    let is_for_work = WORKPLACES.iter().any(|top| is_below(folder, top))
        || homes.iter().any(|(top, _)| is_below(folder, top));
    let is_systems = SYSTEM.iter().chain(&WORKPLACES).any(|top| folder.starts_with(top));
    if folder.parent().is_none() || (is_roots && is_systems && !is_for_work) {
        Some("the system's")
    } else {
        (is_home || own_home.is_some_and(|home| home.starts_with(folder))).then_some("a whole home")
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
        assert!(is_wide("/data/alice", false) && !is_wide("/var/lib/ci/job", false));
    }
}
