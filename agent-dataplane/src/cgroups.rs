//! The cgroup v2 file system. A path starts with `/` at the node's root cgroup, and a cgroup's id is its inode number.

use std::{
    collections::VecDeque,
    fmt::Display,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::from_bytes;
use agent_policy::OWN_CGROUP;
use agent_sys::{FileError, MountInfo, OnFile};

use crate::host::Node;

const ROOT_ID: u64 = 1;
/// How long to wait for killed processes, which may first have to finish uninterruptible I/O.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const FREEZE_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    pub id: u64,
    pub path: String,
}

impl Cgroup {
    /// The depth in the hierarchy, which is 1 for a child of the root.
    pub fn depth(&self) -> usize {
        self.path.matches('/').count()
    }
}

/// Whether a walk descends into a cgroup's children.
#[derive(PartialEq)]
pub enum Walk {
    Enter,
    Skip,
}

/// The operations on cgroups and their processes that the fake dataplane implements too.
pub trait CgroupTree: Send + Sync {
    /// Looks up a cgroup. Returns `None` only if it does not exist; any other failure is an error.
    fn get(&self, path: &str) -> Result<Option<Cgroup>, FileError>;
    /// Visits the cgroups below `top`, breadth first. It fails rather than skip any.
    fn walk(&self, top: &str, visit: &mut dyn FnMut(&Cgroup) -> Walk) -> Result<(), FileError>;
    /// Waits until every cgroup that has passed the `cgroup_mkdir` tracepoint is visible in the file system.
    fn wait_for_creations(&self) -> Result<(), FileError>;
    /// The uid that created the cgroup, or `None` if the cgroup no longer exists.
    fn creator(&self, path: &str) -> Option<u32>;

    /// Creates a cgroup and any missing ancestors. Fails if the cgroup already exists.
    fn create(&self, path: &str) -> Result<Cgroup, FileError>;
    /// Removes the cgroup and its descendants. Fails if any contains a process.
    fn remove(&self, path: &str) -> Result<(), FileError>;

    /// The pids in the cgroup itself, not in its descendants.
    fn processes(&self, path: &str) -> Vec<u32>;
    fn is_populated(&self, path: &str) -> bool;
    /// Whether no process has ever run in the cgroup.
    fn is_unused(&self, path: &str) -> bool;
    fn cgroup_of(&self, pid: u32) -> Result<String, FileError>;
    /// The process's executable. `None` if the process is exiting, in which case it may show up in any cgroup.
    fn program_of(&self, pid: u32) -> Option<PathBuf>;

    fn kill(&self, path: &str) -> Result<(), FileError>;
    /// Freezes or thaws the cgroup. A process that is still in the kernel on return freezes as it leaves the kernel.
    fn set_frozen(&self, path: &str, is_frozen: bool) -> Result<(), FileError>;
    fn is_frozen(&self, path: &str) -> bool;

    /// The cgroup that holds the sandboxes of `paddock run` and of the self-test.
    fn own_cgroup(&self) -> &str {
        OWN_CGROUP
    }

    /// Whether the cgroup has been removed. A later one may have the same path.
    fn has_ended(&self, cgroup: &Cgroup) -> Result<bool, FileError> {
        Ok(self.get(&cgroup.path)?.as_ref() != Some(cgroup))
    }

    /// The cgroup's children. Errors are ignored, so the list may be incomplete.
    fn children(&self, path: &str) -> Vec<Cgroup> {
        let mut found = Vec::new();
        let _ = self.walk(path, &mut |child| {
            found.push(child.clone());
            Walk::Skip
        });
        found
    }

    /// A cgroup and its descendants. Errors are ignored, so the list may be incomplete.
    fn tree(&self, top: &Cgroup) -> Vec<Cgroup> {
        let mut found = vec![top.clone()];
        let _ = self.walk(&top.path, &mut |below| {
            found.push(below.clone());
            Walk::Enter
        });
        found
    }

    /// Whether the process is a pod's pause process, which holds the pod's namespaces.
    fn is_pause(&self, pid: u32) -> bool {
        self.program_of(pid).is_some_and(|program| program.as_os_str() == "/pause")
    }
}

/// The v2 cgroup of a process, given as a pid or `self`.
pub fn cgroup_of(pid: impl Display) -> Result<String, FileError> {
    let file = format!("/proc/{pid}/cgroup");
    let listing = fs::read(&file).on_file("read", &file)?;
    cgroup_in(&listing).map(from_bytes).ok_or(ErrorKind::NotFound).on_file("find a v2 cgroup in", file)
}

/// The v2 cgroup in the content of /proc/PID/cgroup. A name may end in a carriage return, which `str::lines` drops.
pub fn cgroup_in(listing: &[u8]) -> Option<&[u8]> {
    listing.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"0::"))
}

/// The paths of a cgroup's ancestors and then its own, from the top down, excluding the root.
pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(end, _)| &path[..end]).chain([path])
}

/// The parent's path, which is empty for a child of the root.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Returns `None` if the cgroup has been removed, or if its path is too long. No runtime can use such a path, but any
/// user can create one.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    let codes = [libc::ENOENT, libc::ENOTDIR, libc::ENODEV, libc::ENAMETOOLONG];
    let is_gone = |error: &io::Error| error.raw_os_error().is_some_and(|code| codes.contains(&code));
    outcome.map(Some).or_else(|error| if is_gone(&error) { Ok(None) } else { Err(error) })
}

fn subdirectories(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    // A directory has two links plus one per child. Most cgroups have no children but dozens of files, so skip listing
    // those.
    if fs::metadata(directory)?.nlink() == 2 {
        return Ok(Vec::new());
    }
    let entries = fs::read_dir(directory)?;
    entries
        .filter(|entry| !matches!(entry, Ok(entry) if !entry.file_type().is_ok_and(|kind| kind.is_dir())))
        .collect()
}

/// The mounted cgroup v2 file system.
#[derive(Clone, Debug)]
pub struct Cgroups {
    mount: PathBuf,
    own_cgroup: String,
}

impl Cgroups {
    /// Finds a mount of the node's root cgroup. The subtree that a container sees would give wrong paths.
    pub fn find() -> Option<Self> {
        let node = Node::current();
        let is_root = |mount: &MountInfo| match node {
            // The kernel shows a mount's root relative to the reader's cgroup namespace.
            Ok(Node::OwnCgroups) => mount.root == Path::new("/"),
            _ => fs::metadata(&mount.point).is_ok_and(|root| root.ino() == ROOT_ID),
        };
        let mut mounts = agent_sys::mounts_of("cgroup2").into_iter();
        let mount =
            mounts.find(|mount| mount.point.join("cgroup.controllers").exists() && is_root(mount))?.point;
        let own_cgroup = match node {
            // Otherwise each daemon would take over the others' runs, and kill their self-tests. It stays below
            // `OWN_CGROUP`, which no policy may match.
            Ok(Node::SharedCgroups { pid_namespace }) => format!("{OWN_CGROUP}/pidns-{pid_namespace}"),
            _ => OWN_CGROUP.to_owned(),
        };
        Some(Self { mount, own_cgroup })
    }

    /// A hierarchy with no cgroups, for a host without cgroup v2. No path can exist below a device.
    pub(crate) fn empty() -> Self {
        Self { mount: "/dev/null".into(), own_cgroup: OWN_CGROUP.to_owned() }
    }

    /// Uses any directory as the mount, for a daemon on the fake dataplane, which has no cgroup mount.
    #[cfg(feature = "testing")]
    pub fn at(mount: PathBuf) -> Self {
        Self { mount, own_cgroup: OWN_CGROUP.to_owned() }
    }

    pub fn root(&self) -> &Path {
        &self.mount
    }

    pub fn directory(&self, path: &str) -> PathBuf {
        self.mount.join(path.trim_start_matches('/'))
    }

    /// Opens the cgroup's `cgroup.procs`. A process that writes `0` to it moves into the cgroup.
    pub fn open_procs(&self, path: &str) -> Result<File, FileError> {
        let file = self.directory(path).join("cgroup.procs");
        File::options().write(true).open(&file).on_file("open", file)
    }

    /// Enables a controller for the cgroup, through `cgroup.subtree_control` of each ancestor.
    pub fn enable(&self, path: &str, controller: &str) -> Result<(), FileError> {
        let mut above = [""].into_iter().chain(lineage(path).filter(|&level| level != path));
        above.try_for_each(|level| self.set(level, "cgroup.subtree_control", format_args!("+{controller}")))
    }

    pub fn has_controller(&self, controller: &str) -> bool {
        self.read("", "cgroup.controllers").split_whitespace().any(|name| name == controller)
    }

    pub fn set(&self, path: &str, setting: &str, value: impl Display) -> Result<(), FileError> {
        let file = self.directory(path).join(setting);
        // No O_CREAT: with it, the kernel would report a missing file as EACCES.
        let opened = File::options().write(true).open(&file);
        opened.and_then(|mut opened| opened.write_all(value.to_string().as_bytes())).on_file("write", file)
    }

    /// Reads one of the cgroup's files. Returns an empty string if it cannot be read.
    fn read(&self, path: &str, file: &str) -> String {
        fs::read_to_string(self.directory(path).join(file)).unwrap_or_default()
    }

    /// The number of OOM kills in the cgroup, or 0 without the memory controller.
    pub fn oom_kills(&self, path: &str) -> u64 {
        let events = self.read(path, "memory.events");
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    /// Kills every process in the cgroup, and waits until all have exited.
    pub fn kill_and_wait(&self, path: &str) -> Result<(), FileError> {
        self.kill(path)?;
        let is_empty = agent_sys::wait_until(KILL_TIMEOUT, || !self.is_populated(path));
        is_empty
            .then_some(())
            .ok_or(ErrorKind::TimedOut)
            .on_file("kill the processes in", self.directory(path))
    }
}

impl CgroupTree for Cgroups {
    fn own_cgroup(&self) -> &str {
        &self.own_cgroup
    }

    fn get(&self, path: &str) -> Result<Option<Cgroup>, FileError> {
        // This is how /proc shows a cgroup outside the node.
        if lineage(path).next() == Some("/..") {
            return Ok(None);
        }
        let found = unless_gone(fs::metadata(self.directory(path))).on_file("stat", self.directory(path))?;
        Ok(found.filter(fs::Metadata::is_dir).map(|found| Cgroup { id: found.ino(), path: path.to_owned() }))
    }

    fn walk(&self, top: &str, visit: &mut dyn FnMut(&Cgroup) -> Walk) -> Result<(), FileError> {
        // A name need not be UTF-8, so the directory cannot be rebuilt from the path string.
        let mut waiting = VecDeque::from([(self.directory(top), top.to_owned())]);
        while let Some((directory, path)) = waiting.pop_front() {
            for entry in
                unless_gone(subdirectories(&directory)).on_file("list", &directory)?.unwrap_or_default()
            {
                let path = format!("{path}/{}", from_bytes(entry.file_name().as_encoded_bytes()));
                let cgroup = Cgroup { id: entry.ino(), path };
                if visit(&cgroup) == Walk::Enter {
                    waiting.push_back((entry.path(), cgroup.path));
                }
            }
        }
        Ok(())
    }

    /// The kernel holds `cgroup_mutex` from before the tracepoint until the directory is visible, and reading
    /// `/proc/self/cgroup` takes the same mutex.
    fn wait_for_creations(&self) -> Result<(), FileError> {
        cgroup_of("self").map(drop)
    }

    /// A runtime may chown the cgroup to the container's user, but only root can create one in a directory that only
    /// root can write.
    fn creator(&self, path: &str) -> Option<u32> {
        const WRITABLE_BY_OTHERS: u32 = 0o022;
        let [own, above] = [path, parent(path)].map(|path| fs::metadata(self.directory(path)).ok());
        let is_below_root =
            above.is_some_and(|above| above.uid() == 0 && above.mode() & WRITABLE_BY_OTHERS == 0);
        own.map(|own| if is_below_root { 0 } else { own.uid() })
    }

    fn create(&self, path: &str) -> Result<Cgroup, FileError> {
        let directory = self.directory(path);
        let created =
            fs::create_dir_all(self.directory(parent(path))).and_then(|()| fs::create_dir(&directory));
        let id =
            created.and_then(|()| fs::metadata(&directory)).on_file("create the cgroup", &directory)?.ino();
        Ok(Cgroup { id, path: path.to_owned() })
    }

    fn remove(&self, path: &str) -> Result<(), FileError> {
        let (mut directories, mut next) = (vec![self.directory(path)], 0);
        while let Some(directory) = directories.get(next) {
            directories.extend(subdirectories(directory).into_iter().flatten().map(|entry| entry.path()));
            next += 1;
        }
        let remove =
            |directory| unless_gone(fs::remove_dir(directory)).map(drop).on_file("remove", directory);
        directories.iter().rev().try_for_each(remove)
    }

    fn processes(&self, path: &str) -> Vec<u32> {
        self.read(path, "cgroup.procs").lines().flat_map(str::parse).collect()
    }

    fn is_populated(&self, path: &str) -> bool {
        self.read(path, "cgroup.events").contains("populated 1")
    }

    fn is_unused(&self, path: &str) -> bool {
        self.read(path, "cpu.stat").starts_with("usage_usec 0\n")
    }

    fn cgroup_of(&self, pid: u32) -> Result<String, FileError> {
        cgroup_of(pid)
    }

    fn program_of(&self, pid: u32) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{pid}/exe")).ok()
    }

    fn kill(&self, path: &str) -> Result<(), FileError> {
        let directory = self.directory(path);
        agent_sys::unless_missing(fs::write(directory.join("cgroup.kill"), "1"))
            .on_file("kill the processes in", directory)
    }

    fn set_frozen(&self, path: &str, is_frozen: bool) -> Result<(), FileError> {
        self.set(path, "cgroup.freeze", u8::from(is_frozen))?;
        agent_sys::wait_until(FREEZE_TIMEOUT, || {
            !is_frozen || self.read(path, "cgroup.events").contains("frozen 1")
        });
        Ok(())
    }

    fn is_frozen(&self, path: &str) -> bool {
        self.read(path, "cgroup.freeze").trim() == "1"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_ends_in_a_carriage_return_is_not_its_siblings() {
        assert_eq!(cgroup_in(b"1:name=systemd:/b\n0::/a\r\n"), Some(&b"/a\r"[..]));
        assert_eq!(cgroup_in(b"1:name=systemd:/b\n"), None);
    }
}
