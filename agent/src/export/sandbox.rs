//! Opens a folder as a running sandbox sees it, through one of its processes.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use agent_api::{SandboxRef, SandboxStatus};
use agent_sys::{MountInfo, OnFile, ProcessStat};

use super::{
    Error, Source,
    error::{Refusal, Unreachable},
    handle::Handle,
};
use agent_dataplane::{CgroupTree, Cgroups};

/// Whose sight of the files counts.
#[derive(clap::Args)]
pub struct View {
    /// Look through this process of the sandbox, as the host numbers it [default: the oldest]
    #[arg(long)]
    pid: Option<u32>,
    /// Export even if the sandbox could have put another folder at --from, by a mount or a chroot
    #[arg(long)]
    trust_mounts: bool,
}

impl View {
    pub fn is_chosen(&self) -> bool {
        self.pid.is_some() || self.trust_mounts
    }
}

impl Source {
    pub fn in_sandbox(entry: &SandboxStatus, from: &Path, view: &View) -> Result<Self, Error> {
        let sandbox = &entry.sandbox;
        let unreachable = |why| Error::Sandbox { sandbox: sandbox.title().into_owned(), why };
        if let Some(kernel) = &entry.kernel {
            return Err(unreachable(Unreachable::OwnKernel(kernel.clone())));
        }
        let cgroups = Cgroups::find().ok_or_else(|| unreachable(Unreachable::NoCgroups))?;
        let pids = view.pid.map_or_else(|| oldest_first(&cgroups, sandbox), |pid| Ok(vec![pid]))?;
        for pid in pids {
            let Some((process, root)) = hold(pid, &cgroups, sandbox)? else { continue };
            let source = Self::below(root, &Path::new("/").join(from))?;
            // The export reads as the host's root, and knows secrets by path. A bind mount must not give one another.
            let is_trusted = view.trust_mounts
                || Self::on_host(&source.path).is_ok_and(|host| host.folder.is_same_as(&source.folder))
                || is_mounted_by_host(&process, &source.folder)
                    .on_file("read the mounts of", format!("/proc/{pid}"))?;
            if !is_trusted {
                return Err(Refusal::OwnView.of(source.path));
            }
            return Ok(Self { sandbox: Some(sandbox.clone()), ..source.mounted_at(from) });
        }
        Err(unreachable(view.pid.map_or(Unreachable::NoProcess, Unreachable::NoSuchProcess)))
    }
}

/// The oldest process is the likeliest to see the files as the sandbox was built.
fn oldest_first(cgroups: &Cgroups, sandbox: &SandboxRef) -> Result<Vec<u32>, Error> {
    let tree = cgroups.get(&sandbox.name)?.map(|top| cgroups.tree(&top)).unwrap_or_default();
    let pids = tree.iter().flat_map(|cgroup| cgroups.processes(&cgroup.path));
    let pids = pids.filter(|&pid| sandbox.pod.is_none() || !cgroups.is_pause(pid));
    let stat = |pid| ProcessStat::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?);
    let mut by_age: Vec<_> = pids.filter_map(|pid| Some((stat(pid)?.started, pid))).collect();
    by_age.sort_unstable();
    Ok(by_age.into_iter().map(|(_, pid)| pid).collect())
}

/// The process's folder in /proc and its root; `None` if it has ended or is not the sandbox's.
fn hold(pid: u32, cgroups: &Cgroups, sandbox: &SandboxRef) -> Result<Option<(Handle, Handle)>, Error> {
    // An open folder in /proc stays with its process, and never passes to the next owner of the number.
    let folder = format!("/proc/{pid}");
    let held = Handle::trusted_folder(&folder)
        .and_then(|process| Ok((Handle::trusted_folder(process.path().join("root"))?, process)));
    let (root, process) = match held {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => return Ok(None),
        held => held.on_file("open the root of", folder)?,
    };
    let cgroup = agent_dataplane::cgroup_of(format_args!("self/fd/{}", process.as_fd().as_raw_fd()));
    let is_inside = cgroup.is_ok_and(|path| Path::new(&path).starts_with(&sandbox.name));
    // A cgroup's path can be used again too.
    let is_same_sandbox = cgroups.get(&sandbox.name)?.is_some_and(|now| Some(now.id) == sandbox.id.cgroup());
    // A runtime works in a container's cgroup before it leaves the host's root.
    let host = agent_dataplane::host::reach("/".as_ref());
    let is_runtime = (sandbox.container.is_some() || sandbox.pod.is_some())
        && root.is_same_as(&Handle::trusted_folder(&host).on_file("open", &host)?);
    Ok((is_inside && is_same_sandbox && !is_runtime).then_some((process, root)))
}

/// A sandbox mounts only in a user namespace of its own, and cannot come back from one. It could chroot
/// into another process's mounts, but then its own table does not list them.
fn is_mounted_by_host(process: &Handle, folder: &Handle) -> io::Result<bool> {
    let table = BufReader::new(File::open(process.path().join("mountinfo"))?);
    if fs::read_link(process.path().join("ns/user"))? != fs::read_link("/proc/self/ns/user")? {
        return Ok(false);
    }
    let id = folder.mount_id()?;
    Ok(table
        .split(b'\n')
        .map_while(Result::ok)
        .filter_map(|row| MountInfo::parse(&row))
        .any(|row| row.id == id))
}
