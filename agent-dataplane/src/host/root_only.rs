//! Resolves a path on the host without trusting any part of it that a user other than root can change.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::runtime::is_root_only;

/// A path component that stands for any one directory.
pub const WILDCARD: &str = "*";

/// A file system as it appears below a directory.
pub struct Tree {
    directory: PathBuf,
    /// The user who counts as root.
    owner: u32,
}

impl Tree {
    pub fn of_host() -> Self {
        Self { directory: super::accessible_path("/".as_ref()), owner: 0 }
    }

    fn locate(&self, path: &Path) -> PathBuf {
        self.directory.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Follows the symlinks in the part of the path that exists. The error is the first part that another user can
    /// change, and could have pointed at any of root's programs.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, PathBuf> {
        let check = |part: &Path, found: &fs::Metadata| {
            let is_trusted =
                part.parent().is_none() || is_root_only((found.uid() != self.owner).into(), found.mode());
            is_trusted.then_some(()).ok_or(())
        };
        agent_sys::resolve_checked(&self.directory, path, check).map_err(|(part, ())| part)
    }

    /// The paths that a pattern stands for now. They need not exist below the last wildcard.
    pub fn expand(&self, pattern: &Path) -> Vec<PathBuf> {
        pattern.iter().fold(vec![PathBuf::new()], |paths, name| {
            if name != WILDCARD {
                return paths.iter().map(|path| path.join(name)).collect();
            }
            let children = |path: &PathBuf| {
                let entries = fs::read_dir(self.locate(path)).into_iter().flatten().flatten();
                Vec::from_iter(entries.map(|entry| path.join(entry.file_name())))
            };
            paths.iter().flat_map(children).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    /// A tree with these directories and their modes, and these symlinks.
    fn tree(directories: &[(&str, u32)], symlinks: &[(&str, &str)]) -> (tempfile::TempDir, Tree) {
        let top = tempfile::tempdir().unwrap();
        let tree = Tree { directory: top.path().to_owned(), owner: top.path().metadata().unwrap().uid() };
        for (path, mode) in directories {
            fs::create_dir(tree.locate(path.as_ref())).unwrap();
            fs::set_permissions(tree.locate(path.as_ref()), fs::Permissions::from_mode(*mode)).unwrap();
        }
        symlinks.iter().for_each(|(path, target)| symlink(target, tree.locate(path.as_ref())).unwrap());
        (top, tree)
    }

    #[test]
    fn symlinks_are_followed_within_the_tree_as_far_as_the_path_exists() {
        let (_top, tree) = tree(
            &[("/var", 0o755), ("/disk", 0o700), ("/disk/1", 0o755)],
            &[("/var/absolute", "/disk"), ("/var/relative", "../disk/./1"), ("/var/loop", "loop")],
        );
        for (path, real) in [
            ("/var/absolute/*/bin/runc", "/disk/*/bin/runc"),
            ("/var/relative/runc", "/disk/1/runc"),
            ("/opt/runc", "/opt/runc"),
            ("/var/loop/runc", "/var/loop/runc"),
        ] {
            assert_eq!(tree.resolve(path.as_ref()), Ok(real.into()));
        }
        assert_eq!(tree.expand("/disk/*/runc".as_ref()), [Path::new("/disk/1/runc")]);
    }

    #[test]
    fn a_symlink_that_another_user_could_have_made_is_not_followed() {
        let (_top, mut tree) = tree(
            &[("/bin", 0o755), ("/shared", 0o775), ("/tmp", 0o1777)],
            &[("/shared/runsc", "/bin/sh"), ("/bin/runc", "/tmp/runc")],
        );
        assert_eq!(tree.resolve("/shared/runsc".as_ref()), Err("/shared".into()));
        assert_eq!(tree.resolve("/bin/runc".as_ref()), Err("/tmp".into()));
        tree.owner += 1;
        assert_eq!(tree.resolve("/bin/crun".as_ref()), Err("/bin".into()));
    }
}
