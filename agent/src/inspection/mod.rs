//! Audits the configuration of a running sandbox. `host`, `process` and `limits` gather facts; `evaluate` and
//! `declared` turn them into findings.

mod capabilities;
mod checks;
mod declared;
mod environment;
mod evaluate;
mod host;
mod layer;
mod limits;
mod process;
mod read;
mod report;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

pub use self::checks::{CHECKS, NO_CONTAINER_LAYER};
use agent_api::{Declared, Inspection, SandboxRef};

use self::{host::Host, process::Process, report::Report};

/// Bounds the work that one sandbox can cause. The oldest processes show best how it was started.
const MAX_PROCESSES: usize = 64;

/// The sandbox to inspect.
pub struct Subject {
    pub sandbox: SandboxRef,
    /// The cgroup v2 mount. The sandbox's name is its path below this.
    pub cgroup_root: PathBuf,
    /// The workload's PIDs in the host's PID namespace. Any of them may have exited.
    pub pids: Vec<u32>,
    pub declared: Option<Declared>,
    /// True for gVisor and Kata, where /proc shows the runtime and not the workload.
    pub has_own_kernel: bool,
    /// Whether its policy has `files.containerLayer: writable`.
    pub asks_for_layer: bool,
}

/// Runs one round of inspections. It reads the host's state once for all of them.
pub struct Inspector {
    proc: PathBuf,
    host: Host,
    since_boot: Duration,
    max_age: Duration,
}

impl Inspector {
    /// `engine_sockets` are paths on the host, to look for besides the usual ones.
    pub fn new(engine_sockets: &[PathBuf], max_age: Duration) -> Self {
        let proc = PathBuf::from("/proc");
        let host = Host::read(&proc, Path::new("/"), engine_sockets);
        Self { proc, host, since_boot: agent_sys::time_since_boot(), max_age }
    }

    pub fn inspect(&self, subject: &Subject) -> Inspection {
        let mut report = Report::default();
        self.host.unchecked.iter().for_each(|gap| report.unchecked(gap));
        if subject.declared.as_ref().is_some_and(|declared| declared.privileged) {
            report.add(&checks::PRIVILEGED, "it was started with --privileged");
        }
        if !subject.has_own_kernel {
            report.add(&checks::SHARED_KERNEL, "one flaw in it can undo all confinement");
        } else if subject.asks_for_layer {
            report.add(&NO_CONTAINER_LAYER, "its own kernel handles its root file system");
        }

        let processes = self.examine_processes(subject, &mut report);
        if let Some(oldest) = processes.first() {
            evaluate::age(oldest, self.since_boot, self.max_age, &mut report);
        }
        for cgroup in processes.iter().map(|process| &process.cgroup).collect::<BTreeSet<_>>() {
            evaluate::limits(cgroup, &limits::read(&subject.cgroup_root, cgroup), &mut report);
        }

        match (&subject.declared, subject.has_own_kernel, processes.is_empty()) {
            (_, false, false) => {}
            (None, false, true) => report.unchecked("nearly everything: no process could be read"),
            (Some(declared), false, true) => {
                report.unchecked("everything except the engine's configuration: no process could be read");
                declared::evaluate(declared, &self.host, &mut report);
            }
            (declared, true, has_no_process) => {
                if has_no_process {
                    report.unchecked("limits and age: no process could be read");
                }
                match declared {
                    Some(declared) => declared::evaluate(declared, &self.host, &mut report),
                    None => report.unchecked(
                        "privileges, user, capabilities, namespaces, mounts and environment: \
                         it has a kernel of its own, and no engine has described it",
                    ),
                }
            }
        }
        report.finish(subject.sandbox.clone())
    }

    /// Checks the sandbox's processes, and returns those that could be read, oldest first.
    fn examine_processes(&self, subject: &Subject, report: &mut Report) -> Vec<Process> {
        let mut waiting = process::oldest_first(&self.proc, subject, report).into_iter();
        let mut examined = Vec::new();
        let mut known_mounts = HashSet::new();
        while let Some(process) = waiting.next() {
            if !subject.has_own_kernel {
                let Some(details) = process.details(&known_mounts) else { continue };
                if let (Ok(namespaces), Some(Ok(_))) = (&details.namespaces, &details.mounts) {
                    known_mounts.insert(namespaces.mount.clone());
                }
                evaluate::process(&process, &details, subject, &self.host, report);
            }
            examined.push(process);
            if examined.len() == MAX_PROCESSES && waiting.len() > 0 {
                report.unchecked(format_args!("processes other than the {MAX_PROCESSES} oldest"));
                break;
            }
        }
        examined
    }
}
