//! Walks the directories that a run may write, shallow ones first.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs::{self, DirEntry},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// What builds and package managers fill, and remove again. Nothing in them can be kept read-only.
const GENERATED: [&str; 11] = [
    ".cache",
    ".terraform",
    ".tox",
    ".venv",
    "__pycache__",
    "_deps",
    "build",
    "node_modules",
    "site-packages",
    "target",
    "venv",
];

pub fn is_generated(name: &OsStr) -> bool {
    GENERATED.iter().any(|generated| name == *generated)
}

/// `visit` gets each directory with its entries, and removes those not to go into. It follows no symlink, and stays on the
/// file system of each root. Returns false if it gave up after `most_entries`.
pub fn walk(
    roots: &[PathBuf],
    most_entries: usize,
    mut visit: impl FnMut(&Path, &mut Vec<DirEntry>),
) -> bool {
    let mut waiting = VecDeque::from_iter(
        roots.iter().filter_map(|root| Some((root.clone(), fs::metadata(root).ok()?.dev()))),
    );
    let mut seen = 0;
    while let Some((directory, device)) = waiting.pop_front() {
        let mut entries =
            Vec::from_iter(fs::read_dir(&directory).into_iter().flatten().flatten().take(most_entries));
        seen += entries.len();
        visit(&directory, &mut entries);
        if seen >= most_entries {
            return false;
        }
        let is_below = |entry: &&DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && entry.metadata().is_ok_and(|found| found.dev() == device)
                && !roots.contains(&entry.path())
        };
        waiting.extend(entries.iter().filter(is_below).map(|entry| (entry.path(), device)));
    }
    true
}
