//! Tells whether someone else has changed the database or its write-ahead log. SQLite trusts both while they are open.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

#[derive(Clone, Copy, PartialEq)]
pub struct FileState {
    pub inode: u64,
    bytes: u64,
    modified: (i64, i64),
}

impl FileState {
    pub fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        Some(Self { inode: file.ino(), bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}

/// Between commits it does not change at all.
#[derive(Clone, Copy, PartialEq)]
pub struct Fingerprint {
    pub database: Option<FileState>,
    pub log: Option<FileState>,
}

impl Fingerprint {
    /// Whether the writer itself could have made this of `earlier`, if it only added to the files.
    pub fn may_grow_from(&self, earlier: &Self) -> bool {
        self.may_follow(earlier, u64::MAX, u64::MAX)
    }

    /// The same, if it may also have cut the files down to these sizes.
    pub fn may_follow(&self, earlier: &Self, database_bytes: u64, log_bytes: u64) -> bool {
        let files = [(self.database, earlier.database, database_bytes), (self.log, earlier.log, log_bytes)];
        files.into_iter().all(|(now, then, least)| {
            then.is_none_or(|then| {
                now.is_some_and(|now| now.inode == then.inode && now.bytes >= then.bytes.min(least))
            })
        })
    }

    pub fn has_only_unlinked_log_of(&self, earlier: &Self) -> bool {
        self.database == earlier.database && self.log.map(|log| log.inode) != earlier.log.map(|log| log.inode)
    }
}
