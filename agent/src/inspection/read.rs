//! Bounded reads of files whose size a sandbox controls. No error quotes a file's contents.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Holds some 20,000 mounts, and twice the environment that the usual stack limit allows.
pub const MAX_BYTES: usize = 4 << 20;

/// Reads a whole file. Fails if it exceeds `MAX_BYTES`, since truncated contents must not be taken as complete.
pub fn whole(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

pub fn parsed<T>(file: &Path, parse: impl FnOnce(&[u8]) -> Option<T>) -> io::Result<T> {
    parse(&whole(file)?).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

pub fn path_from(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// The absolute `path`, in a tree that is mounted at `root`.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Whether the error means that the file, or the process that it describes, does not exist.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ESRCH))
}
