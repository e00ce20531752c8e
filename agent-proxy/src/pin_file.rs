//! The pins of tokens, as they are kept beside the keys.

use std::{collections::HashMap, path::Path};

use agent_api::SandboxId;
use agent_sys::{OnFile, WholeFile};
use serde::{Deserialize, Serialize};

use super::{Error, error::Flaw, files, keys::Versioned, token::Terms};

const FILE: &str = "pins.json";
const VERSION: u32 = 1;
/// A pin with a container's id takes a third of this.
const PIN_BYTES: usize = 512;

pub type Holders = HashMap<Terms, Holder>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    pub sandbox: SandboxId,
    /// A container that restarts keeps its id and its environment, and gets a new cgroup.
    pub container: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    pins: Vec<(Terms, Holder)>,
}

pub fn read(folder: &Path, limit: usize) -> Result<Holders, Error> {
    let path = folder.join(FILE);
    if !path.try_exists().on_file("find", &path)? {
        return Ok(Holders::new());
    }
    parse(&files::read_private(&path, limit * PIN_BYTES)?, limit).map_err(|flaw| flaw.of(path))
}

fn parse(json: &[u8], limit: usize) -> Result<Holders, Flaw> {
    let Versioned { version } = serde_json::from_slice(json).map_err(|_| Flaw::DamagedPins)?;
    if version != VERSION {
        return Err(Flaw::Version(version));
    }
    let Stored { pins, .. } = serde_json::from_slice(json).map_err(|_| Flaw::DamagedPins)?;
    if pins.len() > limit { Err(Flaw::DamagedPins) } else { Ok(pins.into_iter().collect()) }
}

pub fn write(folder: &Path, holders: Holders) -> Result<(), Error> {
    let stored = Stored { version: VERSION, pins: holders.into_iter().collect() };
    let json = serde_json::to_vec(&stored).expect("it holds only strings and numbers");
    Ok(WholeFile::PRIVATE.replace(&folder.join(FILE), &json)?)
}
