//! Why an export left nothing.

use std::{io, path::Path};

use agent_api::{Printable, from_bytes};
use agent_sys::FileError;

use super::{limits::MAX_DEPTH, names::Flaw};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("refused \"{}\": {why}", Printable(.path))]
    Refused { path: String, why: Refusal },
    #[error("no file matches \"{}\"; a folder's files are FOLDER/* or FOLDER/**", Printable(.0))]
    NoMatch(String),
    #[error("cannot open \"{}\": {cause}", Printable(.path))]
    Source { path: String, cause: io::Error },
    #[error("cannot export to \"{}\": {why}", Printable(.path))]
    Destination { path: String, why: Unfit },
    #[error("cannot write \"{}\": {cause}", Printable(.path))]
    Write { path: String, cause: io::Error },
    #[error("cannot look into {}: {why}", Printable(.sandbox))]
    Sandbox { sandbox: String, why: Unreachable },
    #[error(transparent)]
    File(#[from] FileError),
}

/// What is wrong with something that the workload controls.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is a symbolic link")]
    Symlink,
    /// With the rule.
    #[error("it is a secret ({}). Remedy: narrow --expect so that it does not match", Printable(.0))]
    Secret(String),
    #[error("it has {0} hard links")]
    HardLinks(u64),
    #[error("it is {0}, not a regular file")]
    Special(&'static str),
    #[error("it is a mount point")]
    MountPoint,
    #[error("it is on one of the kernel's own file systems")]
    KernelFileSystem,
    #[error(
        "the sandbox may have mounted or chrooted its way to another folder by this name. \
         Remedy: export the host's folder with --policy, or add --trust-mounts"
    )]
    OwnView,
    #[error("it changed while it was being exported")]
    Changed,
    #[error(transparent)]
    Name(#[from] Flaw),
    #[error("it has {size} bytes, and --max-file-size is {limit}")]
    FileSize { size: u64, limit: u64 },
    #[error("it takes the export past --max-total-size, which is {0} bytes")]
    TotalSize(u64),
    #[error("it takes the export past --max-files, which is {0}")]
    Files(usize),
    #[error("it takes the search past --max-entries, which is {0}")]
    Entries(usize),
    #[error("it is more than {MAX_DEPTH} folders deep")]
    Depth,
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("it must end in a folder's name")]
    Nameless,
    #[error("it exists, and is not an empty folder")]
    Taken,
    #[error("it is a mount point. Remedy: name a new folder in it")]
    MountPoint,
    #[error("it is inside the source")]
    InsideSource,
    #[error("the export was called off")]
    Discarded,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("it has no process. Remedy: export its folder on the host, with --policy")]
    NoProcess,
    #[error("it has no process {0}")]
    NoSuchProcess(u32),
    #[error(
        "it has a kernel of its own ({0}). Remedy: export its volume's folder on the host, with --policy and --mounted-at"
    )]
    OwnKernel(String),
    #[error("the whole cgroup v2 hierarchy is not mounted here")]
    NoCgroups,
}

pub fn text_of(path: impl AsRef<Path>) -> String {
    from_bytes(path.as_ref().as_os_str().as_encoded_bytes())
}

impl Refusal {
    pub fn of(self, path: impl AsRef<Path>) -> Error {
        Error::Refused { path: text_of(path), why: self }
    }
}

impl Error {
    pub(super) fn writing(path: &str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }

    /// Whether the source's contents are at fault, rather than the request or the machine.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused { .. } | Self::NoMatch(_))
    }
}
