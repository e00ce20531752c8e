//! Errors about keys and secrets. No message includes a file's content.

use std::path::PathBuf;

use agent_sys::FileError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot use {path:?}: {defect}")]
    UnusableFile { path: PathBuf, defect: FileDefect },
    #[error("the header {0:?} cannot carry a credential")]
    Header(String),
    #[error("the credential's prefix cannot be part of a header")]
    Prefix,
    #[error("{0}")]
    NoSecret(String),
    #[error("cannot generate a key or certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileDefect {
    #[error("it is not a regular file")]
    NotRegular,
    #[error("it belongs to user {0}; chown it to root")]
    Owner(u32),
    #[error("its mode is {0:04o}, so users other than its owner have access; chmod it to 0600")]
    Mode(u32),
    #[error("it is longer than {0} bytes")]
    Long(usize),
    #[error("the secret is shorter than {0} bytes")]
    Short(usize),
    #[error("the secret must be one line of printable ASCII")]
    NotForHeader,
    #[error("it is damaged; restore it, or remove it to get a new CA and invalidate all tokens")]
    Damaged,
    #[error("it is damaged")]
    DamagedPins,
    #[error("it has format version {0}, which this version of Paddock does not support")]
    Version(u32),
}

impl FileDefect {
    pub(super) fn of(self, path: impl Into<PathBuf>) -> Error {
        Error::UnusableFile { path: path.into(), defect: self }
    }
}
