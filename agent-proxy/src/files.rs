//! Reads private files.

use std::{
    fs::File,
    io::Read,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use agent_sys::OnFile;

use super::{Error, error::FileDefect};

/// Reads a file that only its owner, root or this user, can access. It follows symlinks, which is how Kubernetes
/// mounts secrets, and checks the file that it opened.
pub fn read_private(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    // Opening a FIFO must not block.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).on_file("open", path)?;
    let metadata = file.metadata().on_file("stat", path)?;
    if !metadata.is_file() {
        return Err(FileDefect::NotRegular.of(path));
    }
    if ![0, rustix::process::geteuid().as_raw()].contains(&metadata.uid()) {
        return Err(FileDefect::Owner(metadata.uid()).of(path));
    }
    if metadata.mode() & 0o077 != 0 {
        return Err(FileDefect::Mode(metadata.mode() & 0o7777).of(path));
    }
    let mut content = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut content).on_file("read", path)?;
    if content.len() > limit { Err(FileDefect::Long(limit).of(path)) } else { Ok(content) }
}
