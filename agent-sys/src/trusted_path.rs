//! Resolves a path without trusting any part of it that a user other than root can change.
//!
//! Each directory is checked before anything in it is looked at. So nobody else can change what a checked path leads to,
//! and it is safe to open or execute it afterwards.

use std::{
    fmt, fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::links::MAX_SYMLINKS;

/// Follows the symlinks in the part of `path` that exists, in a tree mounted at `root`. It stops at the first file or
/// directory that `check` rejects, and returns that one's path with the reason.
pub fn resolve_checked<E>(
    root: &Path,
    path: &Path,
    check: impl Fn(&Path, &fs::Metadata) -> Result<(), E>,
) -> Result<PathBuf, (PathBuf, E)> {
    let (mut resolved, mut rest, mut symlinks) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(component) = components.next() else { return Ok(resolved) };
        let mut below = components.as_path().to_owned();
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            let next = resolved.join(component);
            let located = root.join(next.strip_prefix("/").unwrap_or(&next));
            let Ok(found) = fs::symlink_metadata(&located) else { return Ok(resolved.join(rest)) };
            if let Ok(target) = fs::read_link(&located) {
                symlinks += 1;
                below = target.join(below);
            } else if let Err(reason) = check(&next, &found) {
                return Err((next, reason));
            } else {
                resolved = next;
            }
        }
        if symlinks > MAX_SYMLINKS {
            return Ok(path.to_owned());
        }
        rest = below;
    }
}

/// The part of a path that a user other than root can change.
#[derive(Debug, thiserror::Error)]
#[error("{part:?} {reason}")]
pub struct NotRootOnly {
    part: PathBuf,
    reason: Reason,
}

#[derive(Debug)]
enum Reason {
    Owner(u32),
    Mode(u32),
    Fuse,
    Proc,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Owner(user) => write!(f, "belongs to user {user}"),
            Self::Mode(mode) => write!(f, "has the mode {mode:04o}, so others can write to it"),
            Self::Fuse => f.write_str("is on a FUSE file system, which can claim any owner"),
            Self::Proc => f.write_str("has links that lead into other processes' files"),
        }
    }
}

/// Checks that only root, and the user that this process runs as, can change what an absolute path leads to. The path
/// need not exist.
pub fn check_root_only(path: &Path) -> Result<(), NotRootOnly> {
    check_changeable_only_by(rustix::process::geteuid().as_raw(), path)
}

/// Like `check_root_only`, as a process of `user` would see it.
pub fn check_changeable_only_by(user: u32, path: &Path) -> Result<(), NotRootOnly> {
    let is_on = |kind, part: &Path| rustix::fs::statfs(part).is_ok_and(|it| it.f_type == kind);
    // The group's bits also show the mask of an ACL. A sticky directory is no exception, since a sandbox may be root.
    let check = |part: &Path, found: &fs::Metadata| match found.mode() & 0o7777 {
        _ if ![0, user].contains(&found.uid()) => Err(Reason::Owner(found.uid())),
        mode if mode & 0o022 != 0 => Err(Reason::Mode(mode)),
        _ if is_on(libc::PROC_SUPER_MAGIC, part) => Err(Reason::Proc),
        // Only root can have mounted the root file system.
        _ if is_on(libc::FUSE_SUPER_MAGIC, part)
            && fs::metadata("/").is_ok_and(|root| root.dev() != found.dev()) =>
        {
            Err(Reason::Fuse)
        }
        _ => Ok(()),
    };
    resolve_checked(Path::new("/"), path, check)
        .map(drop)
        .map_err(|(part, reason)| NotRootOnly { part, reason })
}

/// A temporary directory for tests that passes `check_root_only`. It is beside the running program.
#[doc(hidden)]
pub fn root_only_test_directory() -> std::io::Result<tempfile::TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let parent = std::env::current_exe()?.with_file_name("");
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent)
}
