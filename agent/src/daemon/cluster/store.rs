//! Keeps the policies and the confined pods on disk, so that a daemon can start while the API server is away.

use std::path::{Path, PathBuf};

use agent_sys::{self, FileError, WholeFile};
use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::daemon::versioned;

const FORMAT: u32 = 1;

pub struct Store {
    file: PathBuf,
    manner: WholeFile,
    written: String,
}

impl Store {
    pub fn new(state_dir: &Path, name: &str, manner: WholeFile) -> Result<Self, FileError> {
        let folder = state_dir.join("kubernetes");
        agent_sys::make_private_folder(&folder)?;
        Ok(Self { file: folder.join(name), manner, written: String::new() })
    }

    /// The API server and the kernel have most of what a damaged file held.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let read = || -> Result<T> {
            let mut stored: Value = versioned::read(&self.file, FORMAT)?;
            Ok(serde_json::from_value(stored["content"].take())?)
        };
        let outcome = self.file.exists().then(read)?;
        outcome.inspect_err(|error| tracing::warn!("cannot read {:?}: {error:#}", self.file)).ok()
    }

    /// A failure must not keep a pod from being confined now.
    pub fn write(&mut self, content: &impl Serialize) {
        let text = json!({ "format": FORMAT, "content": content }).to_string();
        if text != self.written {
            match self.manner.replace(&self.file, text.as_bytes()) {
                Ok(()) => self.written = text,
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::discovery::Pod;

    #[test]
    fn pods_of_format_1_open_and_a_damaged_file_is_passed_over() {
        let state = tempfile::tempdir().unwrap();
        let store = Store::new(state.path(), "pods.json", WholeFile::UNSYNCED).unwrap();
        let now = r#"{"uid":"u","namespace":"n","name":"p","owner":"","labels":{}}"#;
        fs::write(
            &store.file,
            format!(r#"{{"format":1,"content":[{{"now":{now},"placed_by":{{"a":"b"}}}}]}}"#),
        )
        .unwrap();
        assert_eq!(store.read::<Vec<Pod>>().unwrap()[0].placed_by.as_ref().unwrap()["a"], "b");
        fs::write(&store.file, "[").unwrap();
        assert_eq!(store.read::<Vec<Pod>>(), None);
    }
}
