//! How much of the journal has been dealt with. It outlasts the daemon.

use std::{fs, io::ErrorKind, path::Path};

use agent_api::json_line;
use agent_sys::{FileError, WholeFile};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tracing::warn;

pub const FILE: &str = "otlp.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// When the journal began, which tells it from one that replaces it.
    pub journal: Timestamp,
    /// The last entry that was dealt with, and its time.
    pub id: u64,
    pub time: Timestamp,
    /// Whether the two counts include the kernel's allowed acts.
    pub with_activity: bool,
    /// How many events the journal was known to have taken, and how many of them are dealt with.
    /// What is missing once all have been read was pruned.
    pub stored: u64,
    pub settled: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "format")]
enum Stored {
    #[serde(rename = "1")]
    First(Cursor),
}

impl Cursor {
    /// Without one that can be read, events are sent twice rather than never.
    pub fn load(state_dir: &Path) -> Option<Self> {
        let file = state_dir.join(FILE);
        match fs::read(&file).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(Stored::First(cursor)) => return Some(cursor),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => warn!("cannot read {file:?}, so the whole journal is sent again: {error}"),
        }
        None
    }

    pub fn save(&self, state_dir: &Path) -> Result<(), FileError> {
        WholeFile::PRIVATE.replace(&state_dir.join(FILE), json_line(&Stored::First(self.clone())).as_bytes())
    }

    pub fn backlog(&self) -> u64 {
        self.stored.saturating_sub(self.settled)
    }
}
