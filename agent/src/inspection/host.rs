//! What the host has that a sandbox should not: its namespaces, engine sockets, secrets and homes.

use std::{
    fs::{self, FileType},
    io,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
};

use agent_policy::{HOMES, SECRETS};
use agent_sys::mount_table::{MountTable, Place};

use super::{process::Namespaces, read, report::shown_path};

const RUN_FOLDERS: [&str; 3] = ["/run", "/var/run", "/run/user/*"];
/// Below each of `RUN_FOLDERS`.
const SOCKETS: [&str; 8] = [
    "docker.sock",
    "cri-dockerd.sock",
    "podman/podman.sock",
    "containerd/containerd.sock",
    "docker/containerd/containerd.sock",
    "k3s/containerd/containerd.sock",
    "crio/crio.sock",
    "nri/nri.sock",
];
/// As in the kernel.
const MAX_SYMLINKS: usize = 40;

/// A file or folder that exists on the host.
pub struct Landmark {
    /// As people know it.
    pub name: PathBuf,
    /// After symlinks.
    pub real: PathBuf,
    pub place: Option<Place>,
}

#[derive(Default)]
pub struct Host {
    /// Where this process finds the host's `/`.
    root: PathBuf,
    mounts: Option<MountTable>,
    pub namespaces: Option<Namespaces>,
    pub sockets: Vec<Landmark>,
    pub secrets: Vec<Landmark>,
    pub homes: Vec<Landmark>,
    pub unchecked: Vec<String>,
}

impl Host {
    /// The host is what PID 1 sees. `own_root` serves if that process's root is closed to this one.
    pub fn read(proc: &Path, own_root: &Path, engine_sockets: &[PathBuf]) -> Self {
        let init = proc.join("1");
        let mut host = Self::default();
        let root = init.join("root");
        let listing = host.note("files of the host that Paddock itself does not see", fs::read_dir(&root));
        host.root = if listing.is_some() { root } else { own_root.to_owned() };
        host.namespaces = host.note("what it shares of PID 1's namespaces", Namespaces::read(&init));
        let mounts = read::parsed(&init.join("mountinfo"), MountTable::parse);
        host.mounts = host.note("what it sees of PID 1's mounts", mounts);

        let homes = host.expand(&HOMES);
        let run_folders = host.expand(&RUN_FOLDERS);
        let sockets = each_below(&run_folders, &SOCKETS).chain(engine_sockets.iter().cloned());
        host.sockets = host.landmarks(sockets, |kind| kind.is_socket());
        // A link to /dev/null is a way to have no such secret.
        host.secrets = host.landmarks(each_below(&homes, SECRETS), |kind| kind.is_file() || kind.is_dir());
        host.homes = host.landmarks(homes, |kind| kind.is_dir());
        host
    }

    /// Follows symlinks as the host would. The kernel would take an absolute one from our own root.
    pub fn resolve(&self, path: &Path) -> io::Result<(PathBuf, FileType)> {
        let mut real = PathBuf::from("/");
        let mut rest = path.to_owned();
        let mut links = 0;
        loop {
            let mut components = rest.components();
            let Some(next) = components.next() else {
                let kind = fs::metadata(read::below(&self.root, &real))?.file_type();
                return Ok((real, kind));
            };
            let mut after = components.as_path().to_owned();
            if next == Component::ParentDir {
                real.pop();
            } else if next != Component::CurDir {
                real.push(next);
                let file = read::below(&self.root, &real);
                if next != Component::RootDir && fs::symlink_metadata(&file)?.is_symlink() {
                    links += 1;
                    if links > MAX_SYMLINKS {
                        return Err(io::Error::from_raw_os_error(libc::ELOOP));
                    }
                    after = fs::read_link(&file)?.join(after);
                    real.pop();
                }
            }
            rest = after;
        }
    }

    fn note<T>(&mut self, what: &str, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.unchecked.push(format!("{what}: {error}"))).ok()
    }

    fn unless_missing<T>(&mut self, path: &Path, outcome: io::Result<T>) -> Option<T> {
        if outcome.as_ref().is_err_and(read::is_gone) {
            return None;
        }
        self.note(&format!("the host's {}", shown_path(path)), outcome)
    }

    /// A pattern that ends in `/*` stands for all that its folder holds.
    fn expand(&mut self, patterns: &[&str]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for pattern in patterns {
            let Some(folder) = pattern.strip_suffix("/*").map(Path::new) else {
                paths.push(pattern.into());
                continue;
            };
            let entries = self.resolve(folder).and_then(|(real, _)| {
                let entries = fs::read_dir(read::below(&self.root, &real))?;
                entries.map(|entry| Ok(folder.join(entry?.file_name()))).collect()
            });
            let mut entries: Vec<_> = self.unless_missing(folder, entries).unwrap_or_default();
            entries.sort();
            paths.extend(entries);
        }
        paths
    }

    fn landmarks(
        &mut self,
        names: impl IntoIterator<Item = PathBuf>,
        is_wanted: fn(FileType) -> bool,
    ) -> Vec<Landmark> {
        let mut found: Vec<Landmark> = Vec::new();
        for name in names {
            let Some((real, kind)) = self.unless_missing(&name, self.resolve(&name)) else { continue };
            if is_wanted(kind) && found.iter().all(|other| other.real != real) {
                let place = self.mounts.as_ref().and_then(|mounts| mounts.place_of(&real));
                if place.is_none() && self.mounts.is_some() {
                    self.unchecked.push(format!("the host's {}: no mount holds it", shown_path(&name)));
                }
                found.push(Landmark { name, real, place });
            }
        }
        found
    }
}

fn each_below(folders: &[PathBuf], names: &[&str]) -> impl Iterator<Item = PathBuf> {
    folders.iter().flat_map(move |folder| names.iter().map(|name| folder.join(name)))
}
