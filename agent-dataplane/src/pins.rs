//! Paddock's directory on the BPF file system. Each directory in it holds one set of programs and maps,
//! which stays in force until its pins are removed.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_common::hook::Hook;
use agent_sys::{self, OnFile};
use aya::programs::{
    ProgramInfo,
    iter::IterLink,
    links::{FdLink, PinnedLink},
    loaded_programs,
};

use crate::{
    Error,
    error::During,
    host::{self, Node},
    node_bpffs,
};

const BPF_FS: &str = "/sys/fs/bpf";
/// The task iterator's program and pin name.
pub(crate) const TASK_ITERATOR: &str = "census";
/// The name of the iterator that reads the preemption mode. Only a set that uses fmod_ret has it.
pub(crate) const PREEMPTION_ITERATOR: &str = "preemption";
/// The name prefix of the daemon's program sets.
pub(crate) const DAEMON_PREFIX: &str = "daemon-";
const ABSENT: &str = "absent";
const WITH_EXEC: &str = "with-exec";
/// How long to wait for detached programs, which the kernel frees in the background.
const DETACH_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Pins;

impl Pins {
    fn directory() -> PathBuf {
        Path::new(if Node::is_nested() { node_bpffs::PATH } else { BPF_FS }).join("paddock")
    }

    pub fn sets() -> Vec<ProgramSet> {
        agent_sys::subdirectories_of(&Self::directory())
            .iter()
            .map(|entry| ProgramSet { directory: entry.path() })
            .collect()
    }

    /// Whether some daemon has left programs that enforce policies.
    pub fn hold_a_daemons_policies() -> bool {
        Self::sets().iter().any(|set| set.name().starts_with(DAEMON_PREFIX) && set.has_policies())
    }

    pub fn is_mounted() -> bool {
        agent_sys::mount_points("bpf").contains(&BPF_FS.into())
    }

    /// Whether the machine has pins that this container does not see.
    pub(crate) fn are_hidden() -> bool {
        !Node::is_nested() && !Self::is_mounted() && host::accessible_path(&Self::directory()).exists()
    }

    /// Mounts the BPF file system of a node that has namespaces of its own. It does nothing on a machine.
    pub fn mount_on_nested_node() -> Result<(), Error> {
        if Node::is_nested() { node_bpffs::mount() } else { Ok(()) }
    }

    pub fn create(name: &str) -> Result<ProgramSet, Error> {
        Self::mount_on_nested_node()?;
        if !Node::is_nested() && !Self::is_mounted() {
            agent_sys::mount_bpffs(BPF_FS).on_file("mount the BPF file system at", BPF_FS)?;
        }
        let directory = Self::directory().join(name);
        agent_sys::create_private_directory(&directory)?;
        Ok(ProgramSet { directory })
    }

    /// Removes every set, and waits until the kernel has freed its programs. Returns the number of programs.
    pub fn remove_all() -> Result<usize, Error> {
        let programs: Vec<u32> = Self::sets().iter().flat_map(ProgramSet::program_ids).collect();
        agent_sys::unless_missing(fs::remove_dir_all(Self::directory()))
            .on_file("remove", Self::directory())?;
        let outcome = wait_until_unloaded(&programs).then_some(programs.len());
        outcome.ok_or(io::Error::other("another process still holds them")).during("unload the programs")
    }
}

/// One build's programs and maps, pinned together in one directory.
#[derive(Clone, Debug, PartialEq)]
pub struct ProgramSet {
    directory: PathBuf,
}

impl ProgramSet {
    pub fn name(&self) -> String {
        self.directory.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn pin(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn has(&self, hook: Hook) -> bool {
        self.pin(hook.facts().program).exists()
    }

    pub(crate) fn fork_counter(&self) -> Hook {
        if self.has(Hook::ForkTracepoint) { Hook::ForkTracepoint } else { Hook::ForkKprobe }
    }

    /// Records that the kernel lacks this hook, for the daemon that takes the set over. The marker is a directory,
    /// because bpffs has no regular files.
    pub(crate) fn mark_absent(&self, hook: Hook) -> Result<(), Error> {
        Ok(agent_sys::create_private_directory(self.pin(ABSENT).join(hook.facts().program))?)
    }

    pub fn kernel_lacks(&self, hook: Hook) -> bool {
        self.pin(ABSENT).join(hook.facts().program).exists()
    }

    /// Records that the hooks of the exec control belong to this set from now on.
    pub(crate) fn mark_with_exec(&self) -> Result<(), Error> {
        Ok(agent_sys::create_private_directory(self.pin(WITH_EXEC))?)
    }

    pub(crate) fn is_with_exec(&self) -> bool {
        self.pin(WITH_EXEC).exists()
    }

    pub fn detach(&self, hook: Hook) -> Result<(), Error> {
        let pin = self.pin(hook.facts().program);
        Ok(agent_sys::unless_missing(fs::remove_file(&pin)).on_file("remove", pin)?)
    }

    /// Detaches the programs but keeps the maps. Nothing more is counted in them once this returns.
    pub fn detach_all(&self) -> Result<(), Error> {
        // The packet hooks go last. They fill the DNS cache, without which the others would refuse each new address.
        let last = [Hook::Egress, Hook::Ingress].map(|hook| hook.facts().program.to_owned());
        let others =
            self.pin_names().filter(|name| !is_map(name) && !is_device_hook(name) && !last.contains(name));
        self.detach_programs(&Vec::from_iter(others))?;
        self.detach_programs(&last)
    }

    fn detach_programs(&self, names: &[String]) -> Result<(), Error> {
        let mut programs = Vec::new();
        for name in names {
            if let Ok(program) = self.program_id(name) {
                programs.push(program);
                fs::remove_file(self.pin(name)).on_file("remove", self.pin(name))?;
            }
        }
        if !wait_until_unloaded(&programs) {
            tracing::warn!("another process still holds programs of {}", self.name());
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<(), Error> {
        Ok(agent_sys::unless_missing(fs::remove_dir_all(&self.directory))
            .on_file("remove", &self.directory)?)
    }

    /// Runs the task iterator, which counts the processes that were in a sandbox before its enrolment.
    pub fn iterate_tasks(&self) -> Result<(), Error> {
        let output = io::copy(&mut self.iterator(TASK_ITERATOR)?, &mut io::sink());
        output.map(drop).during("count the sandboxes' processes")
    }

    /// Opens a pinned iterator. Reading the file runs it.
    pub(crate) fn iterator(&self, name: &str) -> Result<fs::File, Error> {
        let step = format!("open the iterator {name}");
        IterLink::try_from(self.link(name)?).during(&step)?.into_file().during(step)
    }

    fn link(&self, name: &str) -> Result<FdLink, Error> {
        PinnedLink::from_pin(self.pin(name))
            .map(FdLink::from)
            .during(format_args!("open the pinned program {name}"))
    }

    pub(crate) fn program_id(&self, name: &str) -> Result<u32, Error> {
        if is_device_hook(name) {
            return Ok(ProgramInfo::from_pin(self.pin(name))
                .during(format_args!("query the program {name}"))?
                .id());
        }
        Ok(self.link(name)?.info().during(format_args!("query the program {name}"))?.program_id())
    }

    /// The ids of the pinned programs. It lists the directory, since another build may have pinned different programs.
    pub fn program_ids(&self) -> Vec<u32> {
        self.pin_names().filter(|name| !is_map(name)).flat_map(|name| self.program_id(&name)).collect()
    }

    pub(crate) fn map_names(&self) -> Vec<String> {
        self.pin_names().filter(|name| is_map(name)).collect()
    }

    fn pin_names(&self) -> impl Iterator<Item = String> {
        fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|pin| pin.file_name().into_string())
    }
}

fn wait_until_unloaded(programs: &[u32]) -> bool {
    agent_sys::wait_until(DETACH_TIMEOUT, || {
        !loaded_programs().flatten().any(|program| programs.contains(&program.id()))
    })
}

fn is_map(pin: &str) -> bool {
    !pin.contains(char::is_lowercase)
}

fn is_device_hook(pin: &str) -> bool {
    [Hook::DeviceIngress, Hook::DeviceEgress].iter().any(|hook| hook.facts().program == pin)
}
