//! The files as one of a sandbox's processes sees them. Each container of a pod has its own mounts.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs::{self, File, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_dataplane::{Cgroup, Dataplane, host};
use agent_policy::Homes;
use agent_sys::MountInfo;
use anyhow::{Result, bail};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

pub struct MountView {
    pub uid: u32,
    root: File,
    mountinfo: Vec<u8>,
}

impl MountView {
    /// One view for each mount namespace and root directory in the sandbox. Under gVisor they are its gofers'.
    pub fn all_in(
        dataplane: &(dyn Dataplane + 'static),
        sandbox: &Cgroup,
        is_gvisor: bool,
    ) -> Result<Vec<Self>> {
        let cgroups = dataplane.cgroups();
        let pids = if is_gvisor {
            let all = cgroups.tree(sandbox).into_iter().flat_map(|cgroup| cgroups.processes(&cgroup.path));
            all.filter(|&pid| host::is_gofer(pid)).collect()
        } else {
            dataplane.workload_processes(sandbox)?
        };
        let mut views = BTreeMap::new();
        for pid in pids {
            let at = PathBuf::from(format!("/proc/{pid}"));
            let mut add = || {
                let (root, namespace) = (File::open(at.join("root"))?, fs::metadata(at.join("ns/mnt"))?);
                let key = root.metadata().map(|root| (namespace.ino(), root.dev(), root.ino()))?;
                if let Entry::Vacant(entry) = views.entry(key) {
                    entry.insert(Self {
                        uid: fs::metadata(&at)?.uid(),
                        root,
                        mountinfo: fs::read(at.join("mountinfo"))?,
                    });
                }
                io::Result::Ok(())
            };
            // A process that is exiting has no program.
            if let Err(error) = add()
                && cgroups.program_of(pid).is_some()
            {
                bail!("cannot read the mounts of the sandbox's process {pid}: {error}");
            }
        }
        Ok(views.into_values().collect())
    }

    /// `None` if the path does not exist. It fails with ELOOP if the path goes through a symlink.
    pub fn metadata(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        match openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            opened => File::from(opened?).metadata().map(Some),
        }
    }

    /// Whether a home directory of the host lies below `path`, which is `directory`. It is false in a view of the
    /// host's own root, where the rules name each home's secrets.
    pub fn has_homes_below(&self, path: &Path, directory: &Metadata, homes: &Homes) -> io::Result<bool> {
        if homes.levels_below(&self.root.metadata()?).is_some() {
            return Ok(false);
        }
        for mount in MountInfo::rows(&self.mountinfo).flatten() {
            if mount.point.starts_with(path)
                && mount.point != path
                && self.metadata(&mount.point)?.is_some_and(|top| homes.levels_below(&top).is_some())
            {
                return Ok(true);
            }
        }
        Ok(homes.levels_below(directory) > Some(0))
    }
}
