//! Keeps on disk what the engines said of each container, so that a restarted daemon goes on
//! confining them while an engine does not answer.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    discovery::{Container, is_container_id},
    sys::{self, FileError, OnFile},
};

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
        sys::make_private_folder(&folder)?;
        Ok(Self { folder })
    }

    /// Fails on a record that cannot be read: going on would release its container.
    pub fn read_all(&self) -> Result<Vec<Container>> {
        let mut containers = Vec::new();
        for entry in fs::read_dir(&self.folder).on_file("list", &self.folder)? {
            let file = entry.on_file("list", &self.folder)?.path();
            let id = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"));
            if id.is_some_and(is_container_id) {
                match read(&file) {
                    Ok(container) => containers.push(container),
                    // It was written without a sync, and no container outlives a boot.
                    Err(_) if is_from_earlier_boot(&file) => {}
                    Err(error) => {
                        return Err(error).with_context(|| {
                            format!("cannot read the record {file:?}. Remedy: remove it while the container's engine is up")
                        });
                    }
                }
            }
        }
        Ok(containers)
    }

    pub fn write(&self, container: &Container) {
        let stored = serde_json::to_vec(&Stored { format: FORMAT, container: container.clone() });
        self.replace(&format!("{}.json", container.now.id), &stored.unwrap_or_default());
    }

    pub fn remove(&self, id: &str) {
        let file = self.folder.join(format!("{id}.json"));
        if let Err(error) = sys::unless_missing(fs::remove_file(&file)).on_file("remove", file) {
            tracing::warn!("{error}");
        }
    }

    /// Up to when the engines' events were handled.
    pub fn heard(&self) -> Option<Timestamp> {
        fs::read_to_string(self.folder.join(HEARD)).ok()?.parse().ok()
    }

    pub fn set_heard(&self, time: Timestamp) {
        self.replace(HEARD, time.to_string().as_bytes());
    }

    /// A failure must not keep a container from being confined now.
    fn replace(&self, name: &str, content: &[u8]) {
        let (draft, file) = (self.folder.join("draft"), self.folder.join(name));
        if let Err(error) =
            fs::write(&draft, content).and_then(|()| fs::rename(draft, &file)).on_file("write", file)
        {
            tracing::warn!("{error}");
        }
    }
}

fn read(file: &Path) -> Result<Container> {
    let stored: Stored = serde_json::from_slice(&fs::read(file)?)?;
    ensure!(stored.format == FORMAT, "it has format {}", stored.format);
    Ok(stored.container)
}

fn is_from_earlier_boot(file: &Path) -> bool {
    let age = fs::metadata(file).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > sys::time_since_boot())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_record_of_format_1_opens_and_a_damaged_one_counts_only_if_its_container_may_be_running() {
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
        assert!(format!("{:#}", records.read_all().unwrap_err()).contains(&id));
        fs::File::open(&file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(records.read_all().unwrap(), []);
    }
}
