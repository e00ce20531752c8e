//! The cgroup v2 file system. Paths start with `/` at its root, and an id is an inode number.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use agent_common::limits;
use agent_sys::{self, FileError, OnFile};

use super::tenant;

const ROOT_ID: u64 = 1;
/// A killed process may first have to finish I/O that cannot be interrupted.
const KILL_LIMIT: Duration = Duration::from_secs(10);
const FREEZE_LIMIT: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Cgroups {
    mount: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    pub id: u64,
    pub path: String,
}

/// The v2 cgroup of a process.
pub fn cgroup_of(pid: impl Display) -> Result<String, FileError> {
    let file = format!("/proc/{pid}/cgroup");
    let listing = agent_api::from_bytes(&fs::read(&file).on_file("read", &file)?);
    let path = listing.lines().find_map(|line| line.strip_prefix("0::"));
    path.map(str::to_owned).ok_or(io::ErrorKind::NotFound).on_file("find a v2 cgroup in", file)
}

/// A cgroup's path and those above it, from the top and without the root.
pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(end, _)| &path[..end]).chain([path])
}

/// Empty for a child of the root.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

impl Cgroups {
    /// A mount of the whole hierarchy. The part that a container sees would give wrong paths.
    pub fn find() -> Option<Self> {
        let is_whole = |mount: &PathBuf| {
            mount.join("cgroup.controllers").exists()
                && fs::metadata(mount).is_ok_and(|root| root.ino() == ROOT_ID)
        };
        agent_sys::mount_points("cgroup2").into_iter().find(is_whole).map(|mount| Self { mount })
    }

    pub fn root(&self) -> &Path {
        &self.mount
    }

    pub fn folder(&self, path: &str) -> PathBuf {
        self.mount.join(path.trim_start_matches('/'))
    }

    /// `None` only if it does not exist: another failure must not pass for that.
    pub fn get(&self, path: &str) -> Result<Option<Cgroup>, FileError> {
        match fs::metadata(self.folder(path)) {
            Ok(folder) => Ok(folder.is_dir().then(|| Cgroup { id: folder.ino(), path: path.to_owned() })),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Ok(None)
            }
            Err(error) => Err(error).on_file("look at", self.folder(path)),
        }
    }

    pub fn children(&self, path: &str) -> Vec<Cgroup> {
        // A folder has two links and one for each child. Most have none, and dozens of files to list.
        if fs::metadata(self.folder(path)).is_ok_and(|folder| folder.nlink() == 2) {
            return Vec::new();
        }
        let child = |entry: fs::DirEntry| Cgroup {
            id: entry.ino(),
            path: format!("{path}/{}", agent_api::from_bytes(entry.file_name().as_encoded_bytes())),
        };
        agent_sys::folders_in(&self.folder(path)).into_iter().map(child).collect()
    }

    /// A cgroup and all below it.
    pub fn tree(&self, top: &Cgroup) -> Vec<Cgroup> {
        let (mut found, mut next) = (vec![top.clone()], 0);
        while let Some(cgroup) = found.get(next) {
            found.extend(self.children(&cgroup.path));
            next += 1;
        }
        found
    }

    /// The cgroups of the wanted containers and pods, wherever they are, as deep as the kernel looks for a sandbox.
    pub fn of_tenants(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Cgroup> {
        let (mut found, mut level) = (Vec::new(), self.children(""));
        for _ in 0..limits::CGROUP_DEPTH {
            let (wanted, others): (Vec<_>, Vec<_>) =
                level.into_iter().partition(|cgroup| tenant(&cgroup.path).is_some_and(|id| is_wanted(&id)));
            found.extend(wanted);
            level = others.iter().flat_map(|cgroup| self.children(&cgroup.path)).collect();
        }
        found
    }

    /// Those in the cgroup itself.
    pub fn processes(&self, path: &str) -> Vec<u32> {
        let listing = fs::read_to_string(self.folder(path).join("cgroup.procs")).unwrap_or_default();
        listing.lines().flat_map(str::parse).collect()
    }

    /// Whether no process has ever run in it.
    pub fn is_unused(&self, path: &str) -> bool {
        fs::read_to_string(self.folder(path).join("cpu.stat"))
            .is_ok_and(|usage| usage.starts_with("usage_usec 0\n"))
    }

    /// Makes a cgroup that does not exist yet, and those above it.
    pub fn make(&self, path: &str) -> Result<Cgroup, FileError> {
        let folder = self.folder(path);
        let made =
            fs::create_dir_all(folder.parent().unwrap_or(&self.mount)).and_then(|()| fs::create_dir(&folder));
        let id = made.and_then(|()| fs::metadata(&folder)).on_file("make the cgroup", &folder)?.ino();
        Ok(Cgroup { id, path: path.to_owned() })
    }

    /// Writing `0` to this moves the writer in.
    pub fn entrance(&self, path: &str) -> Result<File, FileError> {
        let file = self.folder(path).join("cgroup.procs");
        File::options().write(true).open(&file).on_file("open", file)
    }

    /// Has each cgroup above it hand the controller down.
    pub fn enable(&self, path: &str, controller: &str) -> Result<(), FileError> {
        let mut above = [""].into_iter().chain(lineage(path).filter(|&level| level != path));
        above.try_for_each(|level| self.set(level, "cgroup.subtree_control", format_args!("+{controller}")))
    }

    pub fn has_controller(&self, controller: &str) -> bool {
        fs::read_to_string(self.mount.join("cgroup.controllers"))
            .is_ok_and(|listing| listing.split_whitespace().any(|name| name == controller))
    }

    pub fn set(&self, path: &str, setting: &str, value: impl Display) -> Result<(), FileError> {
        let file = self.folder(path).join(setting);
        // Asked to create a missing one, the kernel would say EACCES.
        let opened = File::options().write(true).open(&file);
        opened.and_then(|mut opened| opened.write_all(value.to_string().as_bytes())).on_file("write", file)
    }

    /// How many of its processes were killed for want of memory; 0 without that controller.
    pub fn memory_kills(&self, path: &str) -> u64 {
        let events = fs::read_to_string(self.folder(path).join("memory.events")).unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    pub fn kill(&self, path: &str) -> Result<(), FileError> {
        let folder = self.folder(path);
        agent_sys::unless_missing(fs::write(folder.join("cgroup.kill"), "1"))
            .on_file("end the processes in", folder)
    }

    /// Kills every process in it, and waits until they are gone.
    pub fn empty(&self, path: &str) -> Result<(), FileError> {
        let folder = self.folder(path);
        self.kill(path)?;
        let is_empty = agent_sys::wait_until(KILL_LIMIT, || !self.is_populated(path));
        is_empty.then_some(()).ok_or(io::ErrorKind::TimedOut).on_file("end the processes in", folder)
    }

    /// Waits a little for it. A process that is still in the kernel by then freezes on its way out.
    pub fn freeze(&self, path: &str) -> Result<(), FileError> {
        self.set(path, "cgroup.freeze", 1)?;
        agent_sys::wait_until(FREEZE_LIMIT, || self.reports(path, "frozen 1"));
        Ok(())
    }

    pub fn is_frozen(&self, path: &str) -> bool {
        fs::read_to_string(self.folder(path).join("cgroup.freeze")).is_ok_and(|state| state.trim() == "1")
    }

    pub fn thaw(&self, path: &str) -> Result<(), FileError> {
        self.set(path, "cgroup.freeze", 0)
    }

    pub fn is_populated(&self, path: &str) -> bool {
        self.reports(path, "populated 1")
    }

    fn reports(&self, path: &str, state: &str) -> bool {
        fs::read_to_string(self.folder(path).join("cgroup.events")).is_ok_and(|events| events.contains(state))
    }

    /// Removes it with the cgroups below it. Fails if it holds a process.
    pub fn remove(&self, path: &str) -> Result<(), FileError> {
        let mut folders = vec![self.folder(path)];
        let mut next = 0;
        while let Some(folder) = folders.get(next) {
            folders.extend(agent_sys::folders_in(folder).iter().map(fs::DirEntry::path));
            next += 1;
        }
        folders.iter().rev().try_for_each(|folder| {
            agent_sys::unless_missing(fs::remove_dir(folder)).on_file("remove", folder)
        })
    }
}
