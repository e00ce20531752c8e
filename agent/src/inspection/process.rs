//! Reads a process from /proc. The process may exit at any moment.

use std::{
    collections::HashSet,
    fmt, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_sys::{ProcessStat, ProcessStatus, mount_table::MountTable};

use super::{
    Subject,
    environment::SuspectVariables,
    read,
    report::{Report, sanitise},
};

pub struct Process {
    directory: PathBuf,
    pid: u32,
    name: String,
    /// The start time, since boot.
    pub started: Duration,
    pub cgroup: PathBuf,
}

/// Each part can fail alone, as some take more rights to read than others.
pub struct Details {
    pub status: io::Result<ProcessStatus>,
    pub namespaces: io::Result<Namespaces>,
    pub environment: io::Result<SuspectVariables>,
    /// `None` if they were already read from another process in the same mount namespace.
    pub mounts: Option<io::Result<MountTable>>,
}

/// The targets of the links in `ns`, such as `net:[4026531840]`.
pub struct Namespaces {
    pub user: PathBuf,
    pub mount: PathBuf,
    pid: PathBuf,
    net: PathBuf,
    ipc: PathBuf,
    uts: PathBuf,
}

/// The subject's live processes.
pub fn oldest_first(proc: &Path, subject: &Subject, report: &mut Report) -> Vec<Process> {
    let mut processes = Vec::new();
    for &pid in &subject.pids {
        match Process::find(proc, pid, &subject.sandbox.name) {
            Ok(process) => processes.extend(process),
            Err(error) if read::is_gone(&error) => {}
            Err(error) => report.unchecked(format_args!("a process: {error}")),
        }
    }
    processes.sort_by_key(|process| (process.started, process.pid));
    processes
}

impl Process {
    fn find(proc: &Path, pid: u32, sandbox: &str) -> io::Result<Option<Self>> {
        let directory = proc.join(pid.to_string());
        let ProcessStat { name, started, is_live, .. } =
            read::parsed(&directory.join("stat"), ProcessStat::parse)?;
        if !is_live {
            return Ok(None);
        }
        let cgroup = read::parsed(&directory.join("cgroup"), |text| {
            agent_dataplane::cgroup_in(text).map(<[u8]>::to_vec)
        })?;
        // If it is in another cgroup, the PID has been reused.
        let is_inside = Path::new(&agent_api::from_bytes(&cgroup)).starts_with(sandbox);
        Ok(is_inside.then(|| Self {
            directory,
            pid,
            name: sanitise(&name),
            started,
            cgroup: read::path_from(&cgroup),
        }))
    }

    /// Reads the details, or returns `None` if the process has exited. Skips the mounts of the namespaces in
    /// `known_mounts`.
    pub fn details(&self, known_mounts: &HashSet<PathBuf>) -> Option<Details> {
        let file = |name| self.directory.join(name);
        let namespaces = Namespaces::read(&self.directory);
        let is_known = namespaces.as_ref().is_ok_and(|namespaces| known_mounts.contains(&namespaces.mount));
        let details = Details {
            status: read::parsed(&file("status"), ProcessStatus::parse),
            namespaces,
            environment: read::whole(&file("environ")).map(|block| SuspectVariables::in_block(&block)),
            mounts: (!is_known).then(|| read::parsed(&file("mountinfo"), MountTable::parse)),
        };
        // An exiting process gives all kinds of errors and empty files, so check afterwards that it is still alive.
        let has_ended = match read::parsed(&file("stat"), ProcessStat::parse) {
            Ok(stat) => !stat.is_live || stat.started != self.started,
            Err(error) => read::is_gone(&error),
        };
        (!has_ended).then_some(details)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

impl Namespaces {
    pub fn read(process: &Path) -> io::Result<Self> {
        let link = |kind| fs::read_link(process.join("ns").join(kind));
        Ok(Self {
            user: link("user")?,
            mount: link("mnt")?,
            pid: link("pid")?,
            net: link("net")?,
            ipc: link("ipc")?,
            uts: link("uts")?,
        })
    }

    /// Leaves out the user namespace, which most containers share.
    pub fn shared_with(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        let kinds = [
            ("pid", self.pid == other.pid),
            ("net", self.net == other.net),
            ("ipc", self.ipc == other.ipc),
            ("uts", self.uts == other.uts),
            ("mnt", self.mount == other.mount),
        ];
        kinds.into_iter().filter_map(|(kind, is_shared)| is_shared.then_some(kind))
    }
}
