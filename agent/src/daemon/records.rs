//! Keeps on disk what the engines said of each container, so that a restarted daemon can match
//! and name them while an engine does not answer.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use agent_api::json_line;
use agent_sys::{self, FileError, OnFile, WholeFile};
use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::versioned;
use crate::discovery::{Container, is_container_id};

const FORMAT: u32 = 1;
const HEARD: &str = "heard";

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    container: Container,
}

pub struct Records {
    folder: PathBuf,
}

impl Records {
    pub fn open(state_dir: &Path) -> Result<Self, FileError> {
        let folder = state_dir.join("containers");
        agent_sys::make_private_folder(&folder)?;
        Ok(Self { folder })
    }

    /// The kernel still has the container of one that cannot be read, which stays confined without it.
    pub fn read_all(&self) -> Result<Vec<Container>, FileError> {
        let mut containers = Vec::new();
        for entry in fs::read_dir(&self.folder).on_file("list", &self.folder)? {
            let file = entry.on_file("list", &self.folder)?.path();
            let id = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"));
            if id.is_some_and(is_container_id) {
                containers.extend(
                    read(&file).inspect_err(|error| tracing::warn!("cannot read {file:?}: {error:#}")),
                );
            }
        }
        Ok(containers)
    }

    pub fn write(&self, container: &Container) {
        self.replace(
            &format!("{}.json", container.now.id),
            &Stored { format: FORMAT, container: container.clone() },
        );
    }

    pub fn remove(&self, id: &str) {
        let file = self.folder.join(format!("{id}.json"));
        if let Err(error) = agent_sys::unless_missing(fs::remove_file(&file)).on_file("remove", file) {
            tracing::warn!("{error}");
        }
    }

    /// Up to when the events of each socket were handled.
    pub fn heard(&self) -> BTreeMap<String, Timestamp> {
        fs::read(self.folder.join(HEARD))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub fn set_heard(&self, times: &BTreeMap<String, Timestamp>) {
        self.replace(HEARD, times);
    }

    /// A failure must not keep a container from being confined now.
    fn replace(&self, name: &str, value: &impl Serialize) {
        if let Err(error) = WholeFile::UNSYNCED.replace(&self.folder.join(name), json_line(value).as_bytes())
        {
            tracing::warn!("{error}");
        }
    }
}

fn read(file: &Path) -> Result<Container> {
    Ok(versioned::read::<Stored>(file, FORMAT)?.container)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens_and_a_damaged_one_is_passed_over() {
        let state = tempfile::tempdir().unwrap();
        let (records, id) = (Records::open(state.path()).unwrap(), "ab".repeat(32));
        let file = records.folder.join(format!("{id}.json"));
        let now = format!(r#"{{"id":"{id}","engine":"docker","name":"a","image":"b","labels":{{"c":"d"}}}}"#);
        fs::write(
            &file,
            format!(r#"{{"format":1,"container":{{"now":{now},"formerly":[],"declared":null}}}}"#),
        )
        .unwrap();
        let read = records.read_all().unwrap();
        assert_eq!(read[0].now.labels["c"], "d");
        records.write(&read[0]);
        assert_eq!(records.read_all().unwrap(), read);

        fs::write(&file, "").unwrap();
        assert_eq!(records.read_all().unwrap(), []);
    }
}
