//! Resolves symlinks as the kernel does when it creates a file, so the final target need not exist.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

/// The kernel's `MAXSYMLINKS`.
pub const MAX_SYMLINKS: usize = 40;

/// Resolves `path` from `real`, and leaves the result in `real`. Appends the resolved path of each symlink on the way
/// to `links`.
pub fn follow_links(real: &mut PathBuf, path: &Path, links: &mut Vec<PathBuf>) -> io::Result<()> {
    follow_links_below(Path::new("/"), real, path, links)
}

/// Like `follow_links`, in a tree mounted at `root`. The kernel would resolve an absolute symlink from this process's
/// root instead.
pub fn follow_links_below(
    root: &Path,
    real: &mut PathBuf,
    path: &Path,
    links: &mut Vec<PathBuf>,
) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(real.pop()),
            name => {
                real.push(name);
                if let Ok(target) = fs::read_link(root.join(real.strip_prefix("/").unwrap_or(real))) {
                    if links.len() == MAX_SYMLINKS {
                        return Err(io::Error::other("it passes through too many symlinks"));
                    }
                    links.push(real.clone());
                    real.pop();
                    follow_links_below(root, real, &target, links)?;
                }
            }
        }
    }
    Ok(())
}
