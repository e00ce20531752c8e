//! The CA and the token key, stored in one file so that running sandboxes keep working after a restart of the daemon.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use agent_sys::{self, AtomicFile, OnFile};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    Error,
    authority::Authority,
    error::FileDefect,
    files,
    token::{self, Signer},
    trust_files,
};

const FILE: &str = "keys.json";
const FILE_BYTES: usize = 64 << 10;
const VERSION: u32 = 1;

pub struct Keys {
    pub(super) authority: Authority,
    pub(super) signer: Signer,
    /// Where the keys are stored. `None` if they exist only in memory.
    pub(super) directory: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct Versioned {
    pub version: u32,
}

/// The keys and the certificate are in base64.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    ca_name: String,
    ca_certificate: String,
    ca_key: String,
    token_key: String,
}

impl Keys {
    /// Loads the keys from the directory, after generating them if it has none.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(FILE);
        if !path.try_exists().on_file("find", &path)? {
            agent_sys::create_private_directory(directory)?;
            AtomicFile::PRIVATE.create(&path, &generate()?)?;
        }
        let keys = Self::parse(&files::read_private(&path, FILE_BYTES)?).map_err(|defect| defect.of(path))?;
        Ok(Self { directory: Some(directory.to_owned()), ..keys })
    }

    pub fn ephemeral() -> Result<Self, Error> {
        Self::parse(&generate()?).map_err(|defect| defect.of(FILE))
    }

    /// Parses the key file. The parser's own errors are discarded, because they may quote a key.
    fn parse(json: &[u8]) -> Result<Self, FileDefect> {
        let Versioned { version } = serde_json::from_slice(json).map_err(|_| FileDefect::Damaged)?;
        if version != VERSION {
            return Err(FileDefect::Version(version));
        }
        let stored: Stored = serde_json::from_slice(json).map_err(|_| FileDefect::Damaged)?;
        let decode = |text: &str| STANDARD.decode(text).map_err(|_| FileDefect::Damaged);
        let authority =
            Authority::load(&stored.ca_name, decode(&stored.ca_certificate)?, &decode(&stored.ca_key)?);
        let token_key = decode(&stored.token_key)?.try_into().map_err(|_| FileDefect::Damaged)?;
        Ok(Self {
            authority: authority.ok_or(FileDefect::Damaged)?,
            signer: Signer::new(token_key),
            directory: None,
        })
    }

    /// Writes the CA's certificate into the directory, in each form that a sandbox's programs read.
    pub fn publish(&self, directory: &Path) -> Result<(), Error> {
        trust_files::publish(&self.authority.certificate, directory)
    }

    /// Issues a token. The subject is a sandbox's cgroup path, or its container's name.
    pub fn token(&self, subject: &str, lifetime: Duration) -> String {
        self.signer.sign(subject, lifetime)
    }
}

fn generate() -> Result<Vec<u8>, Error> {
    // Clients find a CA by name, and may trust those of several nodes.
    let ca_name = format!("Paddock CA {:08x}", u32::from_be_bytes(token::random()));
    let (certificate, key) = Authority::generate(&ca_name)?;
    let stored = Stored {
        version: VERSION,
        ca_name,
        ca_certificate: STANDARD.encode(certificate),
        ca_key: STANDARD.encode(key),
        token_key: STANDARD.encode(token::random::<{ token::KEY_BYTES }>()),
    };
    Ok(serde_json::to_vec_pretty(&stored).expect("it holds only strings and a number"))
}
