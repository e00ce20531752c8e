//! Reads a container's name, image and labels from its engine's own record of it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::ContainerRef;
use rusqlite::{Connection, OpenFlags};
use serde::Deserialize;

use super::{bolt, settings};
use crate::workloads::{DOCKER, PODMAN};

/// Podman locks its whole database for each transaction.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
/// A transient store keeps its BoltDB database here.
const PODMAN_TMP_DIRECTORY: &str = "/run/libpod";

type Labels = Option<BTreeMap<String, String>>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerRecord {
    name: String,
    config: DockerConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerConfig {
    image: String,
    labels: Labels,
}

#[derive(Deserialize)]
struct PodmanRecord {
    name: String,
    #[serde(rename = "rootfsImageName", default)]
    image: String,
    labels: Labels,
}

fn described(engine: &str, id: &str, name: &str, image: String, labels: Labels) -> ContainerRef {
    let name = name.trim_start_matches('/').to_owned();
    ContainerRef {
        id: id.to_owned(),
        engine: engine.to_owned(),
        name,
        image,
        labels: labels.unwrap_or_default(),
    }
}

pub fn of_docker(data_root: &Path, id: &str) -> Option<ContainerRef> {
    let json = fs::read(data_root.join("containers").join(id).join("config.v2.json")).ok()?;
    let DockerRecord { name, config } = serde_json::from_slice(&json).ok()?;
    Some(described(DOCKER, id, &name, config.image, config.labels))
}

pub fn of_podman(storage_root: &Path, id: &str) -> Option<ContainerRef> {
    let configured = ["/engine/static_dir", "/engine/tmp_dir"].into_iter().filter_map(settings::of_podman);
    let defaults = [storage_root.to_owned(), storage_root.join("libpod"), PODMAN_TMP_DIRECTORY.into()];
    in_databases(configured.flatten().map(PathBuf::from).chain(defaults), id)
}

fn in_databases(directories: impl IntoIterator<Item = PathBuf>, id: &str) -> Option<ContainerRef> {
    let json = directories.into_iter().filter(|directory| directory.is_absolute()).find_map(|directory| {
        in_sqlite(&directory.join("db.sql"), id).or_else(|| in_bolt(&directory.join("bolt_state.db"), id))
    })?;
    let PodmanRecord { name, image, labels } = serde_json::from_slice(&json).ok()?;
    Some(described(PODMAN, id, &name, image, labels))
}

fn in_sqlite(file: &Path, id: &str) -> Option<Vec<u8>> {
    let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
    database.busy_timeout(BUSY_TIMEOUT).ok()?;
    database
        .query_row("SELECT CAST(JSON AS BLOB) FROM ContainerConfig WHERE ID = ?", [id], |row| row.get(0))
        .ok()
}

fn in_bolt(file: &Path, id: &str) -> Option<Vec<u8>> {
    let (mut file, mut content) = (File::open(file).ok()?, Vec::new());
    file.lock_shared().and_then(|()| file.read_to_end(&mut content)).ok()?;
    bolt::get(&content, &["ctr", id, "config"]).map(<[u8]>::to_vec)
}
