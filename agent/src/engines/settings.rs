//! Finds the few settings that matter in the TOML files of containerd and Podman.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::processes::CommandLine;

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
/// Imports may form a cycle.
const MAX_IMPORTS: usize = 256;
/// The first is from version 2 of the file's format.
const OPT_PATH_KEYS: [&str; 2] = ["/plugins/io.containerd.internal.v1.opt/path", "/plugins/opt/path"];
const DEFAULT_OPT_DIRECTORY: &str = "/opt/containerd";
const PODMAN_CONFIGS: [&str; 2] =
    ["/usr/share/containers/containers.conf", "/etc/containers/containers.conf"];
/// Podman reads its drop-ins in the order of their names, so any other one overrides this.
pub const PODMAN_DROP_IN: &str = "/etc/containers/containers.conf.d/00-paddock.conf";

/// An engine does not start with a file that it cannot parse, so such a file counts as empty.
fn read(file: &Path) -> Value {
    toml::from_str(&fs::read_to_string(file).unwrap_or_default()).unwrap_or_default()
}

/// The string or strings at a JSON pointer. `None` if that key is not set.
fn strings_at(config: &Value, pointer: &str) -> Option<Vec<String>> {
    let value = config.pointer(pointer)?;
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    Some(items.iter().filter_map(Value::as_str).map(str::to_owned).collect())
}

/// A configuration file of containerd, and each file that it imports.
fn with_imports(file: &Path) -> Vec<Value> {
    let (mut files, mut configs) = (vec![file.to_owned()], Vec::new());
    while let Some(file) = files.get(configs.len()).filter(|_| configs.len() < MAX_IMPORTS).cloned() {
        let config = read(&file);
        for import in strings_at(&config, "/imports").into_iter().flatten() {
            let pattern = file.with_file_name("").join(import);
            files.extend(glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten());
        }
        configs.push(config);
    }
    configs
}

fn containerd_configs() -> Vec<Value> {
    let running = CommandLine::of_containerd();
    let given = ["--config", "-config", "-c"].into_iter().find_map(|flag| running.values(flag).pop());
    with_imports(given.unwrap_or(CONTAINERD_CONFIG).as_ref())
}

fn disables_opt(config: &Value) -> bool {
    let mut disabled = strings_at(config, "/disabled_plugins").into_iter().flatten();
    disabled.any(|plugin| plugin.rsplit('.').next() == Some("opt"))
}

/// Whether containerd leaves its `PATH` as it is.
pub fn is_containerds_opt_disabled() -> bool {
    containerd_configs().iter().any(disables_opt)
}

/// The directories that containerd puts first in its `PATH`: the configured one, and the default, which a containerd
/// that dockerd starts itself uses.
pub fn containerd_bin_directories() -> Vec<PathBuf> {
    let configured = containerd_configs()
        .into_iter()
        .filter_map(|config| OPT_PATH_KEYS.iter().find_map(|key| strings_at(&config, key)));
    let configured = configured.flatten().filter(|path| path.starts_with('/'));
    let paths = configured.chain([DEFAULT_OPT_DIRECTORY.to_owned()]);
    let mut directories = Vec::from_iter(paths.map(|path| Path::new(&path).join("bin")));
    directories.dedup();
    directories
}

/// The value that Podman's files, other than Paddock's drop-in, give the key at a JSON pointer.
pub fn of_podman(pointer: &str) -> Option<Vec<String>> {
    let drop_ins = Path::new(PODMAN_DROP_IN).parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut drop_ins = Vec::from_iter(drop_ins.map(|entry| entry.path()));
    drop_ins.retain(|file| {
        file.extension().is_some_and(|end| end == "conf") && file != Path::new(PODMAN_DROP_IN)
    });
    drop_ins.sort();
    let files = PODMAN_CONFIGS.iter().map(PathBuf::from).chain(drop_ins);
    files.rev().find_map(|file| strings_at(&read(&file), pointer))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_imported_file_can_disable_the_opt_plugin() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(root.path().join(name), text).unwrap();
        let is_disabled = || super::with_imports(&root.path().join("main")).iter().any(super::disables_opt);
        write(
            "main",
            "imports = ['*.toml', 'main']\ndisabled_plugins = ['cri']\n[a]\ndisabled_plugins = ['opt']",
        );
        write("a.old", "disabled_plugins = ['opt']");
        assert!(!is_disabled());
        write("a.toml", "disabled_plugins = ['io.containerd.internal.v1.opt']");
        assert!(is_disabled());
    }

    #[test]
    fn a_key_is_found_however_the_file_was_written() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let toml = "\u{feff}[plugins.'io.containerd.internal.v1.opt'] # a\r\npath=\"/yes\"\r\n\
                    [engine]\nhooks_dir = [\n \"/a\", # b\n '/b',\n]\nruntimes.crun = []";
        std::fs::write(&file, toml).unwrap();
        let get = |key| super::strings_at(&super::read(file.path()), key).map(|strings| strings.join(" "));
        assert_eq!(get(super::OPT_PATH_KEYS[0]).as_deref(), Some("/yes"));
        assert_eq!(get("/engine/hooks_dir").as_deref(), Some("/a /b"));
        assert_eq!([get("/engine/runtimes/crun"), get("/engine/runtimes/runc")], [Some(String::new()), None]);
    }
}
