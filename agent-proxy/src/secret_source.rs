//! Where a credential's secret comes from, and what a usable secret looks like.

use std::{
    fmt,
    hash::{Hash, Hasher},
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
};

use super::{
    Error,
    error::FileDefect,
    files,
    limits::{SECRET_BYTES, SHORTEST_SECRET},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SecretSource {
    /// Read for each request.
    File(PathBuf),
    Supplied(Arc<dyn SecretSupplier>),
}

/// The current secret, or why there is none. The cause goes into events, so it must not quote a secret.
pub type SuppliedSecret<'a> = Pin<Box<dyn Future<Output = Result<SecretText, String>> + Send + 'a>>;

/// A secret that the daemon caches and keeps current, such as the output of a command.
pub trait SecretSupplier: Send + Sync {
    /// Suppliers with the same id supply the same secret, and share its previous values.
    fn id(&self) -> &str;

    /// Called for each request. It may wait for a first value, but only for a bounded time.
    fn current(&self) -> SuppliedSecret<'_>;
}

impl PartialEq for dyn SecretSupplier {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for dyn SecretSupplier {}

impl Hash for dyn SecretSupplier {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for dyn SecretSupplier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretSupplier").finish_non_exhaustive()
    }
}

/// A secret that fits in a header.
#[derive(Clone, PartialEq)]
pub struct SecretText(Arc<str>);

impl SecretText {
    pub const MAX_BYTES: usize = SECRET_BYTES;

    /// Ignores a byte order mark, and white space around the secret.
    pub fn parse(content: &[u8]) -> Result<Self, FileDefect> {
        if content.len() > SECRET_BYTES {
            return Err(FileDefect::Long(SECRET_BYTES));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(content);
        let secret = text.trim_ascii();
        if !secret.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            return Err(FileDefect::NotForHeader);
        }
        if secret.len() < SHORTEST_SECRET {
            return Err(FileDefect::Short(SHORTEST_SECRET));
        }
        Ok(Self(secret.into()))
    }

    /// Reads a file that only root can access. This blocks.
    pub fn read(file: &Path) -> Result<Self, Error> {
        Self::parse(&files::read_private(file, SECRET_BYTES)?).map_err(|defect| defect.of(file))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretText").finish_non_exhaustive()
    }
}

impl SecretSource {
    pub(super) async fn current(&self) -> Result<SecretText, Error> {
        match self {
            Self::File(file) => {
                let file = file.clone();
                let read = tokio::task::spawn_blocking(move || SecretText::read(&file)).await;
                read.map_err(|_| Error::NoSecret("the proxy failed while reading it".to_owned()))?
            }
            Self::Supplied(supplier) => supplier.current().await.map_err(Error::NoSecret),
        }
    }
}
