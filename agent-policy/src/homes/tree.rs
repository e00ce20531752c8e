//! The host's files, which a daemon in a pod sees only through PID 1.

use std::{
    fs::{self, DirEntry, File, Metadata},
    io::Read,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use agent_sys::{self, mount_table::MountTable};
use serde::{Deserialize, Serialize};

/// A directory as the kernel knows it, whatever name a mount gives it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Directory {
    pub device: u32,
    pub inode: u64,
    /// The first bytes of its name in its own file system.
    pub name: u64,
    /// Otherwise it is the host's `/`.
    pub is_home: bool,
}

/// Paths in and out are absolute, as the host names them.
pub struct Tree {
    root: PathBuf,
    mounts: Option<MountTable>,
}

impl Tree {
    /// A user who is not root, as for `check`, gets this process's own.
    pub fn of_host() -> Self {
        let process = Path::new(if fs::read_dir("/proc/1/root").is_ok() { "/proc/1" } else { "/proc/self" });
        Self::new(process.join("root"), &fs::read(process.join("mountinfo")).unwrap_or_default())
    }

    pub fn new(root: PathBuf, mountinfo: &[u8]) -> Self {
        Self { root, mounts: MountTable::parse(mountinfo) }
    }

    pub fn locate(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Does not follow a last symlink.
    pub fn metadata(&self, path: &Path) -> Option<Metadata> {
        fs::symlink_metadata(self.locate(path)).ok()
    }

    pub fn list(&self, directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
        fs::read_dir(self.locate(directory)).into_iter().flatten().flatten()
    }

    /// Follows symlinks, also to a name that does not exist.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        self.resolve_from("/".as_ref(), path)
    }

    /// `start` must be free of symlinks.
    pub fn resolve_from(&self, start: &Path, path: &Path) -> Option<PathBuf> {
        let mut real = start.to_owned();
        agent_sys::follow_links_below(&self.root, &mut real, path, &mut Vec::new()).ok().map(|()| real)
    }

    /// As `resolve_from`, but `None` past the first symlink. Those at the top, as `/home` may be, are root's and do not count.
    pub fn resolve_by_one_link(&self, start: &Path, path: &Path) -> Option<PathBuf> {
        let (mut real, mut links) = (start.to_owned(), Vec::new());
        agent_sys::follow_links_below(&self.root, &mut real, path, &mut links).ok()?;
        (links.iter().filter(|link| link.iter().count() > 2).count() <= 1).then_some(real)
    }

    /// `None` unless it is a small, regular file. Its owner may put anything there meanwhile.
    pub fn read(&self, path: &Path) -> Option<String> {
        const MOST_BYTES: u64 = 1 << 18;
        let is_fit = |found: Metadata| found.is_file() && found.len() <= MOST_BYTES;
        self.metadata(path).filter(|found| is_fit(found.clone()))?;
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(self.locate(path)).ok()?;
        let mut bytes = Vec::new();
        file.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
        Some(encoding_rs::UTF_8.decode_with_bom_removal(&bytes).0.into_owned())
    }

    /// The other names that the host's bind mounts give a real path.
    pub fn aliases(&self, real: &Path) -> Vec<PathBuf> {
        let place = self.mounts.as_ref().and_then(|mounts| Some((mounts, mounts.place_of(real)?)));
        place.iter().flat_map(|(mounts, place)| mounts.names_of(place)).filter(|name| name != real).collect()
    }

    /// The device comes from the mount table, as stat(2) gives another on btrfs and overlayfs.
    pub fn identify(&self, real: &Path, is_home: bool) -> Option<Directory> {
        let place = self.mounts.as_ref()?.place_of(real)?;
        let (major, minor) = place.device.as_ref()?.split_once(':')?;
        let mut name = [0; 8];
        let own_name = place.path.file_name().map_or(&b"/"[..], OsStrExt::as_bytes);
        name.iter_mut().zip(own_name).for_each(|(slot, byte)| *slot = *byte);
        Some(Directory {
            device: agent_sys::kernel_device(major.parse().ok()?, minor.parse().ok()?),
            inode: fs::metadata(self.locate(real)).ok()?.ino(),
            name: u64::from_ne_bytes(name),
            is_home,
        })
    }
}
