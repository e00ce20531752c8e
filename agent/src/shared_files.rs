//! The files that the daemon puts in the directory which containers mount: this program, and what profiles install.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use agent_api::hex;
use agent_sys::{AtomicFile, FileError, OnFile, Sha256, create_public_directory};
use tempfile::NamedTempFile;

const OWN_BINARY: &str = "/proc/self/exe";

pub fn bin_directory(shared: &Path) -> PathBuf {
    shared.join("bin")
}

/// Copies this program, unless the copy is there. A runtime could not mount it from the daemon's own container.
pub fn publish_binary(shared: &Path) -> Result<(), FileError> {
    let (directory, mut own) = (bin_directory(shared), File::open(OWN_BINARY).on_file("open", OWN_BINARY)?);
    let path = directory.join("paddock");
    create_public_directory(&directory)?;
    let mut copy = || {
        let identity = |file: fs::Metadata| file.modified().map(|time| (file.len(), time));
        let (size, modified) = own.metadata().and_then(identity)?;
        if path.metadata().and_then(identity).is_ok_and(|found| found == (size, modified)) {
            return Ok(());
        }
        let mut temporary = NamedTempFile::new_in(&directory)?;
        io::copy(&mut own, temporary.as_file_mut())?;
        temporary.as_file().set_permissions(Permissions::from_mode(0o755))?;
        temporary.as_file().set_modified(modified)?;
        // A file that is open for writing cannot be executed.
        io::Result::Ok(temporary.into_temp_path().persist(&path)?)
    };
    copy().on_file("write", &path)
}

/// Returns a file with this content. It is named by its digest, so it never changes under a container.
pub fn publish(shared: &Path, content: &str) -> Result<PathBuf, FileError> {
    let directory = shared.join("profiles");
    let file = directory.join(hex(&Sha256::digest(content)[..16]));
    if !file.exists() {
        create_public_directory(&directory)?;
        AtomicFile::PUBLIC.create(&file, content.as_bytes())?;
    }
    Ok(file)
}
