//! The CA and the token key, kept in one file so that sandboxes outlive a restart of the daemon.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use agent_sys::{self, OnFile, WholeFile};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    Error,
    authority::Authority,
    error::Flaw,
    files, roots,
    token::{self, Signer},
};

const FILE: &str = "keys.json";
const FILE_BYTES: usize = 64 << 10;
const VERSION: u32 = 1;
const PEM_LINE: usize = 64;

pub struct Keys {
    pub(super) authority: Authority,
    pub(super) signer: Signer,
    /// None if the keys end with this process.
    pub(super) folder: Option<PathBuf>,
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
    /// Makes the keys if the folder has none.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(FILE);
        if !path.try_exists().on_file("find", &path)? {
            agent_sys::make_private_folder(folder)?;
            WholeFile::PRIVATE.create(&path, &generate()?)?;
        }
        let keys = Self::parse(&files::read_private(&path, FILE_BYTES)?).map_err(|flaw| flaw.of(path))?;
        Ok(Self { folder: Some(folder.to_owned()), ..keys })
    }

    pub fn ephemeral() -> Result<Self, Error> {
        Self::parse(&generate()?).map_err(|flaw| flaw.of(FILE))
    }

    /// The parser's own errors are left out: they may quote a key.
    fn parse(json: &[u8]) -> Result<Self, Flaw> {
        let Versioned { version } = serde_json::from_slice(json).map_err(|_| Flaw::Damaged)?;
        if version != VERSION {
            return Err(Flaw::Version(version));
        }
        let stored: Stored = serde_json::from_slice(json).map_err(|_| Flaw::Damaged)?;
        let decode = |text: &str| STANDARD.decode(text).map_err(|_| Flaw::Damaged);
        let authority =
            Authority::load(&stored.ca_name, decode(&stored.ca_certificate)?, &decode(&stored.ca_key)?);
        let token_key = decode(&stored.token_key)?.try_into().map_err(|_| Flaw::Damaged)?;
        Ok(Self { authority: authority.ok_or(Flaw::Damaged)?, signer: Signer::new(token_key), folder: None })
    }

    /// Writes `ca.pem`, and `bundle.pem`, which has the system's roots too, for sandboxes to read.
    pub fn publish(&self, folder: &Path) -> Result<(), Error> {
        files::make_public_folder(folder)?;
        let ca = &self.authority.certificate;
        let roots = roots::of_system();
        let bundle: String =
            roots.iter().filter(|&root| root != ca).chain([ca]).map(|der| pem(der)).collect();
        WholeFile::PUBLIC.replace(&folder.join("ca.pem"), pem(ca).as_bytes())?;
        Ok(WholeFile::PUBLIC.replace(&folder.join("bundle.pem"), bundle.as_bytes())?)
    }

    /// The subject is a sandbox's cgroup path, or its container's name.
    pub fn token(&self, subject: &str, life: Duration) -> String {
        self.signer.sign(subject, life)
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

fn pem(der: &[u8]) -> String {
    let lines: String = der.chunks(PEM_LINE / 4 * 3).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
