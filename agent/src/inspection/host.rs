//! The host's resources that a sandbox should not have: its namespaces, engine sockets, secrets and home directories.

use std::{
    fs::{self, FileType},
    io,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
};

use agent_policy::{HOMES, SECRETS};
use agent_sys::mount_table::{FileLocation, MountTable};

use super::{process::Namespaces, read, report::sanitise_path};

const RUN_DIRECTORIES: [&str; 3] = ["/run", "/var/run", "/run/user/*"];
/// Below each of `RUN_DIRECTORIES`.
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

/// A file or directory that exists on the host.
pub struct HostPath {
    /// The well-known path, such as `/var/run/docker.sock`.
    pub name: PathBuf,
    /// The path with symlinks resolved.
    pub real: PathBuf,
    pub place: Option<FileLocation>,
}

#[derive(Default)]
pub struct Host {
    /// Where this process finds the host's `/`.
    root: PathBuf,
    mounts: Option<MountTable>,
    pub namespaces: Option<Namespaces>,
    pub sockets: Vec<HostPath>,
    pub secrets: Vec<HostPath>,
    pub homes: Vec<HostPath>,
    pub unchecked: Vec<String>,
}

impl Host {
    /// Reads the host as PID 1 sees it. `own_root` is the fallback if this process may not open PID 1's root.
    pub fn read(proc: &Path, own_root: &Path, engine_sockets: &[PathBuf]) -> Self {
        let init = proc.join("1");
        let mut host = Self::default();
        let root = init.join("root");
        let listing =
            host.or_unchecked("files of the host that Paddock itself does not see", fs::read_dir(&root));
        host.root = if listing.is_some() { root } else { own_root.to_owned() };
        host.namespaces = host.or_unchecked("what it shares of PID 1's namespaces", Namespaces::read(&init));
        let mounts = read::parsed(&init.join("mountinfo"), MountTable::parse);
        host.mounts = host.or_unchecked("what it sees of PID 1's mounts", mounts);

        let homes = host.expand(&HOMES);
        let run_directories = host.expand(&RUN_DIRECTORIES);
        let sockets = each_below(&run_directories, &SOCKETS).chain(engine_sockets.iter().cloned());
        host.sockets = host.host_paths(sockets, |kind| kind.is_socket());
        // A link to /dev/null is a way to have no such secret.
        host.secrets = host.host_paths(each_below(&homes, SECRETS), |kind| kind.is_file() || kind.is_dir());
        host.homes = host.host_paths(homes, |kind| kind.is_dir());
        host
    }

    pub fn root_device(&self) -> Option<String> {
        self.mounts.as_ref()?.location_of(Path::new("/"))?.device
    }

    /// Resolves symlinks within the host's root. The kernel would resolve an absolute one from this process's root.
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

    fn or_unchecked<T>(&mut self, what: &str, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.unchecked.push(format!("{what}: {error}"))).ok()
    }

    fn unless_missing<T>(&mut self, path: &Path, outcome: io::Result<T>) -> Option<T> {
        if outcome.as_ref().is_err_and(read::is_gone) {
            return None;
        }
        self.or_unchecked(&format!("the host's {}", sanitise_path(path)), outcome)
    }

    /// Expands each pattern that ends in `/*` to the entries of its directory.
    fn expand(&mut self, patterns: &[&str]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for pattern in patterns {
            let Some(directory) = pattern.strip_suffix("/*").map(Path::new) else {
                paths.push(pattern.into());
                continue;
            };
            let entries = self.resolve(directory).and_then(|(real, _)| {
                let entries = fs::read_dir(read::below(&self.root, &real))?;
                entries.map(|entry| Ok(directory.join(entry?.file_name()))).collect()
            });
            let mut entries: Vec<_> = self.unless_missing(directory, entries).unwrap_or_default();
            entries.sort();
            paths.extend(entries);
        }
        paths
    }

    fn host_paths(
        &mut self,
        names: impl IntoIterator<Item = PathBuf>,
        is_wanted: fn(FileType) -> bool,
    ) -> Vec<HostPath> {
        let mut found: Vec<HostPath> = Vec::new();
        for name in names {
            let Some((real, kind)) = self.unless_missing(&name, self.resolve(&name)) else { continue };
            if is_wanted(kind) && found.iter().all(|other| other.real != real) {
                let place = self.mounts.as_ref().and_then(|mounts| mounts.location_of(&real));
                if place.is_none() && self.mounts.is_some() {
                    self.unchecked.push(format!("the host's {}: no mount holds it", sanitise_path(&name)));
                }
                found.push(HostPath { name, real, place });
            }
        }
        found
    }
}

fn each_below(directories: &[PathBuf], names: &[&str]) -> impl Iterator<Item = PathBuf> {
    directories.iter().flat_map(move |directory| names.iter().map(|name| directory.join(name)))
}
