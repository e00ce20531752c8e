//! Reads the daemon's state files, each of which names its format.

use std::{fs, path::Path};

use agent_sys::OnFile;
use anyhow::{Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

/// The format comes first, so that a later build's file is not taken for a damaged one.
pub fn read<T: DeserializeOwned>(file: &Path, known_format: u32) -> Result<T> {
    let json = fs::read(file).on_file("read", file)?;
    let Versioned { format } = serde_json::from_slice(&json).on_file("understand", file)?;
    ensure!(format == known_format, "{file:?} has format {format}");
    Ok(serde_json::from_slice(&json).on_file("understand", file)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_format_is_named_even_if_its_content_has_another_shape() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, r#"{"format":2,"other":[]}"#).unwrap();
        let error = read::<Vec<u8>>(file.path(), 1).unwrap_err().to_string();
        assert!(error.ends_with("has format 2"), "{error}");
    }
}
