//! Finds the few settings that matter in the TOML files of containerd and Podman.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::processes::CommandLine;

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
/// Imports may form a cycle.
const MAX_IMPORTS: usize = 256;
const DEFAULT_OPT_DIRECTORY: &str = "/opt/containerd";
const PODMAN_CONFIGS: [&str; 2] =
    ["/usr/share/containers/containers.conf", "/etc/containers/containers.conf"];
/// Podman reads its drop-ins in the order of their names, so any other one overrides this.
pub const PODMAN_DROP_IN: &str = "/etc/containers/containers.conf.d/00-paddock.conf";

/// The strings in the value of `key`, in a table whose name ends with `table`, or at the top level if that is
/// empty. `None` if it is not set.
fn strings_of(toml: &str, table: &str, key: &str) -> Option<Vec<String>> {
    let unquoted = |text: &str| text.replace(['"', '\'', ' ', '\t'], "");
    let mut lines = toml.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    let mut is_in_table = table.is_empty();
    while let Some(line) = lines.next() {
        if line.starts_with('[') {
            is_in_table = !table.is_empty() && unquoted(line).trim_end_matches(']').ends_with(table);
        } else if let Some((_, value)) =
            line.split_once('=').filter(|(name, _)| is_in_table && unquoted(name) == key)
        {
            let mut value = value.trim().to_owned();
            while value.starts_with('[') && !value.ends_with(']') {
                value += lines.next()?;
            }
            return Some(value.split(['"', '\'']).skip(1).step_by(2).map(str::to_owned).collect());
        }
    }
    None
}

/// The text of a configuration file of containerd, and of each file that it imports.
fn with_imports(file: &Path) -> Vec<String> {
    let (mut files, mut texts) = (vec![file.to_owned()], Vec::new());
    while let Some(file) = files.get(texts.len()).filter(|_| texts.len() < MAX_IMPORTS).cloned() {
        let text = fs::read_to_string(&file).unwrap_or_default();
        for import in strings_of(&text, "", "imports").into_iter().flatten() {
            files.extend(matching(&file.with_file_name("").join(import)));
        }
        texts.push(text);
    }
    texts
}

/// The files that a path names, whose last part may have one `*`.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let Some((start, end)) = pattern.file_name().and_then(|name| name.to_str()?.split_once('*')) else {
        return vec![pattern.to_owned()];
    };
    let entries = pattern.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let fits = |name: &str| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    entries.filter(|entry| entry.file_name().to_str().is_some_and(fits)).map(|entry| entry.path()).collect()
}

fn containerd_configs() -> Vec<String> {
    let running = CommandLine::of_containerd();
    let given = ["--config", "-config", "-c"].into_iter().find_map(|flag| running.values(flag).pop());
    with_imports(given.unwrap_or(CONTAINERD_CONFIG).as_ref())
}

fn disables_opt(config: &str) -> bool {
    let mut disabled = strings_of(config, "", "disabled_plugins").into_iter().flatten();
    disabled.any(|plugin| plugin.rsplit('.').next() == Some("opt"))
}

/// Whether containerd leaves its `PATH` as it is.
pub fn is_containerds_opt_disabled() -> bool {
    containerd_configs().iter().any(|config| disables_opt(config))
}

/// The directories that containerd puts first in its `PATH`: the configured one, and the default, which a containerd
/// that dockerd starts itself uses.
pub fn containerd_bin_directories() -> Vec<PathBuf> {
    let configured =
        containerd_configs().into_iter().filter_map(|config| strings_of(&config, ".opt", "path"));
    let configured = configured.flatten().filter(|path| path.starts_with('/'));
    let paths = configured.chain([DEFAULT_OPT_DIRECTORY.to_owned()]);
    let mut directories = Vec::from_iter(paths.map(|path| Path::new(&path).join("bin")));
    directories.dedup();
    directories
}

/// The value that Podman's files, other than Paddock's drop-in, give a key.
pub fn of_podman(table: &str, key: &str) -> Option<Vec<String>> {
    let drop_ins = Path::new(PODMAN_DROP_IN).parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut drop_ins = Vec::from_iter(drop_ins.map(|entry| entry.path()));
    drop_ins.retain(|file| {
        file.extension().is_some_and(|end| end == "conf") && file != Path::new(PODMAN_DROP_IN)
    });
    drop_ins.sort();
    let files = PODMAN_CONFIGS.iter().map(PathBuf::from).chain(drop_ins);
    files.rev().find_map(|file| strings_of(&fs::read_to_string(file).ok()?, table, key))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_imported_file_can_disable_the_opt_plugin() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(root.path().join(name), text).unwrap();
        let is_disabled =
            || super::with_imports(&root.path().join("main")).iter().any(|it| super::disables_opt(it));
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
    fn a_key_is_found_in_its_own_table_however_it_is_quoted() {
        let toml = "[plugins.other]\npath = '/no'\r\n  [plugins.'io.containerd.internal.v1.opt'] # a\r\n # path = '/no'\n\
                    path=\"/yes\" # '/no'\n[engine]\nhooks_dir = [\n \"/a\", # b\n '/b',\n]\n[engine.runtimes]\n\"crun\" = []";
        let get = |table, key| super::strings_of(toml, table, key).map(|strings| strings.join(" "));
        assert_eq!(get(".opt", "path").as_deref(), Some("/yes"));
        assert_eq!(get("[engine", "hooks_dir").as_deref(), Some("/a /b"));
        assert_eq!([get(".runtimes", "crun"), get(".runtimes", "runc")], [Some(String::new()), None]);
    }
}
