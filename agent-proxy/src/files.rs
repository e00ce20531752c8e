//! Reads files that only root may read, and makes folders that all may enter.

use std::{
    fs::{self, File, Permissions},
    io::Read,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use agent_sys::OnFile;

use super::{Error, error::Flaw};

/// Follows symlinks, which is how Kubernetes mounts secrets, and judges the file that it opened.
pub fn read_private(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    // Opening a pipe must not wait.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).on_file("open", path)?;
    let metadata = file.metadata().on_file("examine", path)?;
    if !metadata.is_file() {
        return Err(Flaw::NotRegular.of(path));
    }
    if ![0, rustix::process::geteuid().as_raw()].contains(&metadata.uid()) {
        return Err(Flaw::Owner(metadata.uid()).of(path));
    }
    if metadata.mode() & 0o077 != 0 {
        return Err(Flaw::Mode(metadata.mode() & 0o7777).of(path));
    }
    let mut content = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut content).on_file("read", path)?;
    if content.len() > limit { Err(Flaw::Long(limit).of(path)) } else { Ok(content) }
}

/// Whatever the umask, all may enter the folder, and those above it that had to be made.
pub fn make_public_folder(folder: &Path) -> Result<(), Error> {
    if let Some(parent) = folder.parent().filter(|parent| *parent != Path::new("") && !parent.exists()) {
        make_public_folder(parent)?;
    }
    fs::create_dir_all(folder).on_file("make", folder)?;
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o755)).on_file("open up", folder)?)
}
