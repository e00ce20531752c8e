//! Writes files that are never seen half written.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

use super::{FileError, OnFile};

#[derive(Clone, Copy)]
pub struct WholeFile {
    mode: u32,
    /// It is on the disk, under its name, before the call returns.
    outlasts_power: bool,
}

impl WholeFile {
    pub const PRIVATE: Self = Self { mode: 0o600, outlasts_power: true };
    pub const PUBLIC: Self = Self { mode: 0o644, outlasts_power: true };
    /// For a caller that must not wait for the disk.
    pub const UNSYNCED: Self = Self { mode: 0o600, outlasts_power: false };

    pub fn replace(self, path: &Path, content: &[u8]) -> Result<(), FileError> {
        self.write(path, content, |draft| Ok(draft.persist(path).map(drop)?))
    }

    /// Leaves alone a file that is already there.
    pub fn create(self, path: &Path, content: &[u8]) -> Result<(), FileError> {
        self.write(path, content, |draft| match draft.persist_noclobber(path) {
            Err(refused) if refused.error.kind() != io::ErrorKind::AlreadyExists => Err(refused.error),
            _ => Ok(()),
        })
    }

    fn write(
        self,
        path: &Path,
        content: &[u8],
        give_name: impl FnOnce(NamedTempFile) -> io::Result<()>,
    ) -> Result<(), FileError> {
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let sync = |file: &File| if self.outlasts_power { file.sync_all() } else { Ok(()) };
        let write = || {
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(content)?;
            draft.as_file().set_permissions(Permissions::from_mode(self.mode))?;
            sync(draft.as_file())?;
            give_name(draft)?;
            sync(&File::open(folder)?)
        };
        write().on_file("write", path)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn creating_keeps_a_file_replacing_does_not_and_neither_leaves_a_draft() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let found = || (fs::read(&file).unwrap(), file.metadata().unwrap().permissions().mode() & 0o777);
        WholeFile::PRIVATE.create(&file, b"first").unwrap();
        WholeFile::PUBLIC.create(&file, b"second").unwrap();
        assert_eq!(found(), (b"first".to_vec(), 0o600));
        WholeFile::PUBLIC.replace(&file, b"third").unwrap();
        assert_eq!(found(), (b"third".to_vec(), 0o644));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
