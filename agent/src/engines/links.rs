//! Puts the runtime wrapper and the OCI hook where containerd and Podman find them, with no restart of either and no
//! change to a file of theirs.
//!
//! Each entry points to a file of the package, and both engines skip one whose target is gone. So they keep working
//! however Paddock is removed or downgraded.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
};

use agent_api::json_line;
use agent_sys::{AtomicFile, OnFile, unless_missing};
use anyhow::{Context, Result, ensure};

use super::settings::{self, PODMAN_DROP_IN};

pub const RUNTIMES: [&str; 3] = ["runc", "crun", "runsc"];
/// The only directory that Podman reads hooks from by default. CRI-O and Buildah read it too, and fail on a stage that
/// is not in the OCI specification.
pub const PODMAN_HOOK: &str = "/usr/share/containers/oci/hooks.d/50-paddock.json";
/// Below the installation's prefix.
const WRAPPER: &str = "lib/paddock/runtime";
const HOOK: &str = "lib/paddock/hook.json";
/// A running Podman keeps its runtime's path, so these links must outlast Paddock's removal, though not a reboot.
pub const PODMAN_WRAPPERS: &str = "/run/paddock-podman";
/// Where Podman looks for a runtime, in its order.
const PODMAN_RUNTIME_DIRECTORIES: [&str; 6] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/sbin", "/usr/lib/cri-o-runc/sbin"];

struct Link {
    path: PathBuf,
    target: &'static str,
    /// The mode that the engine itself gives to the directories above it.
    directory_mode: u32,
}

impl Link {
    fn for_podmans_injection() -> [Self; RUNTIMES.len()] {
        RUNTIMES.map(|name| Self {
            path: Path::new(PODMAN_WRAPPERS).join(name),
            target: WRAPPER,
            directory_mode: 0o755,
        })
    }

    fn for_starts() -> impl Iterator<Item = Self> {
        let directories = settings::containerd_bin_directories().into_iter();
        let wrappers = directories.flat_map(|directory| RUNTIMES.map(|name| directory.join(name)));
        let hook = Self { path: PODMAN_HOOK.into(), target: HOOK, directory_mode: 0o755 };
        wrappers.map(|path| Self { path, target: WRAPPER, directory_mode: 0o711 }).chain([hook])
    }

    /// Whether some installation of Paddock made it.
    fn is_paddocks(&self) -> bool {
        fs::read_link(&self.path).is_ok_and(|target| target.ends_with(self.target))
    }

    fn create(&self, prefix: &Path) -> Result<()> {
        let (path, target) = (&self.path, prefix.join(self.target));
        ensure!(target.exists(), "{target:?} is missing. Remedy: install Paddock's package or archive");
        if fs::read_link(path).is_ok_and(|present| present == target) {
            return Ok(());
        }
        let is_free = self.is_paddocks() || !path.exists() || path.starts_with(PODMAN_WRAPPERS);
        ensure!(is_free, "{path:?} is not Paddock's, so it stays");
        create_parent(path, self.directory_mode)?;
        self.point_to(&target)
    }

    /// A rename leaves no moment at which an engine finds no link.
    fn point_to(&self, target: &Path) -> Result<()> {
        let path = &self.path;
        let temporary = path.with_extension(format!("{}.new", std::process::id()));
        Ok(symlink(target, &temporary).and_then(|()| fs::rename(&temporary, path)).on_file("create", path)?)
    }
}

fn create_parent(file: &Path, mode: u32) -> Result<()> {
    let directory = file.parent().unwrap_or(file);
    Ok(DirBuilder::new().recursive(true).mode(mode).create(directory).on_file("create", directory)?)
}

pub fn is_wrapper(path: &Path) -> bool {
    fs::canonicalize(path).is_ok_and(|real| real.ends_with(WRAPPER))
}

/// Podman tries each path in turn, and then its `PATH`. A runtime that the administrator has configured is left alone.
fn write_podman_drop_in() -> Result<()> {
    let mut text =
        "# Made by `paddock link-engines`, so that a container gets the proxy's CA and its placeholders.\n\
                    [engine.runtimes]\n"
            .to_owned();
    for name in
        RUNTIMES.into_iter().filter(|name| settings::of_podman(&format!("/engine/runtimes/{name}")).is_none())
    {
        let paths = [PODMAN_WRAPPERS]
            .into_iter()
            .chain(PODMAN_RUNTIME_DIRECTORIES)
            .map(|directory| format!("{directory}/{name}"));
        text += &format!("{name} = {}\n", json_line(&Vec::from_iter(paths)));
    }
    if fs::read_to_string(PODMAN_DROP_IN).is_ok_and(|present| present == text) {
        return Ok(());
    }
    create_parent(PODMAN_DROP_IN.as_ref(), 0o755)?;
    Ok(AtomicFile::PUBLIC.replace(PODMAN_DROP_IN.as_ref(), text.as_bytes())?)
}

/// Makes every link that it can, and then reports the first failure.
pub fn link() -> Result<()> {
    let program = std::env::current_exe()?;
    let prefix = program.ancestors().nth(2).context("Paddock is not in a bin directory")?;
    let links = Link::for_starts().chain(Link::for_podmans_injection());
    links.map(|link| link.create(prefix)).fold(Ok(()), Result::and).and(write_podman_drop_in())
}

pub fn unlink() -> Result<()> {
    let remove = |file: &Path| anyhow::Ok(unless_missing(fs::remove_file(file)).on_file("remove", file)?);
    let point_to_runtime = |link: Link| {
        let name = link.path.file_name().unwrap_or_default();
        let mut runtimes = PODMAN_RUNTIME_DIRECTORIES.iter().map(|directory| Path::new(directory).join(name));
        runtimes.find(|it| it.is_file()).map_or_else(|| remove(&link.path), |runtime| link.point_to(&runtime))
    };
    let removed = Link::for_starts().filter(Link::is_paddocks).map(|link| remove(&link.path));
    let redirected =
        Link::for_podmans_injection().into_iter().filter(Link::is_paddocks).map(point_to_runtime);
    removed.chain(redirected).fold(remove(PODMAN_DROP_IN.as_ref()), Result::and)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hook_suits_every_reader_of_its_directory_and_no_annotation_skips_it() {
        let hook: serde_json::Value =
            serde_json::from_str(include_str!("../../../deploy/engines/hook.json")).unwrap();
        assert_eq!(hook["stages"], serde_json::json!(["createRuntime"]));
        assert_eq!(hook["when"], serde_json::json!({ "always": true }));
        assert_eq!(hook["hook"]["args"][2], "--only-engines");
    }

    #[test]
    fn a_link_follows_the_installation_and_never_replaces_a_real_runtime() {
        let root = tempfile::tempdir().unwrap();
        let link = Link { path: root.path().join("opt/bin/runc"), target: WRAPPER, directory_mode: 0o711 };
        assert!(link.create(root.path()).unwrap_err().to_string().contains("is missing"));
        for prefix in ["usr/local", "usr", "usr"].map(|prefix| root.path().join(prefix)) {
            create_parent(&prefix.join(WRAPPER), 0o755).unwrap();
            fs::write(prefix.join(WRAPPER), "").unwrap();
            link.create(&prefix).unwrap();
            assert!(is_wrapper(&link.path) && fs::read_link(&link.path).unwrap() == prefix.join(WRAPPER));
        }
        fs::remove_file(&link.path).and_then(|()| fs::write(&link.path, "real")).unwrap();
        assert!(link.create(&root.path().join("usr")).is_err() && !link.is_paddocks());
        assert_eq!(fs::read_to_string(&link.path).unwrap(), "real");
    }
}
