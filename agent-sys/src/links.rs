//! Follows symlinks as the kernel does when it creates a file: also to a name that does not exist yet.

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

/// As in the kernel.
const MOST_LINKS: usize = 40;

/// Moves `real` along `path`, and adds each symlink on the way to `links`, by its own real name.
pub fn follow_links(real: &mut PathBuf, path: &Path, links: &mut Vec<PathBuf>) -> io::Result<()> {
    follow_links_below(Path::new("/"), real, path, links)
}

/// The same, in a tree that is mounted at `root`. The kernel would take an absolute link from our own root.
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
                    if links.len() == MOST_LINKS {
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
