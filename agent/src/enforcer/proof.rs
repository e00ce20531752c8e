//! Proves the hooks: a probe in a sandbox of its own tries each forbidden act, and each hook must
//! count its refusal. An errno would prove nothing, since something else may have refused.

use std::{
    fs,
    process::{Command, Stdio},
    time::Duration,
};

use agent_api::ControlStatus;
use agent_common::{hook::Hook, violation::Control};
use agent_policy::{Compiled, OWN_CGROUP, Policy, Record};
use agent_sys::{self, OnFile};
use jiff::Timestamp;

use super::{Error, probe, rules::Rules, sole};
use crate::{
    discovery::Cgroups,
    kernel::{Missing, ProgramSet},
};

const PROBE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Proof {
    pub time: Timestamp,
    fork_counter: Hook,
    unproven: Vec<Hook>,
    has_run: bool,
}

impl Proof {
    pub(super) fn of_nothing(set: &ProgramSet) -> Self {
        Self { has_run: false, ..Self::new(set, |_| false) }
    }

    fn new(set: &ProgramSet, has_counted: impl Fn(Hook) -> bool) -> Self {
        let (fork_counter, spare) = match set.has(Hook::ForkTracepoint) {
            true => (Hook::ForkTracepoint, Hook::ForkKprobe),
            false => (Hook::ForkKprobe, Hook::ForkTracepoint),
        };
        let holds = |hook| hook == spare || set.kernel_lacks(hook) || (set.has(hook) && has_counted(hook));
        Self {
            time: Timestamp::now(),
            fork_counter,
            has_run: true,
            unproven: Hook::ALL.iter().copied().filter(|&hook| !holds(hook)).collect(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.unproven.is_empty()
    }

    pub(super) fn complete(self) -> Result<Self, Error> {
        if self.is_complete() { Ok(self) } else { Err(Error::Unproven(self)) }
    }

    /// The hooks that let the probe's attempt pass. None if the probe did not run.
    pub(super) fn silent_hooks(&self) -> &[Hook] {
        if self.has_run { &self.unproven } else { &[] }
    }

    pub(super) fn holds_for(&self, hook: Hook) -> bool {
        !self.unproven.contains(&hook)
    }

    pub(super) fn spare_fork_counter(&self) -> Hook {
        if self.fork_counter == Hook::ForkKprobe { Hook::ForkTracepoint } else { Hook::ForkKprobe }
    }

    pub fn fork_counter(&self) -> &'static str {
        if self.fork_counter == Hook::ForkKprobe { "kprobe" } else { "tracepoint" }
    }

    pub fn controls(&self) -> Vec<ControlStatus> {
        let status = |&control: &Control| {
            let needed = self
                .unproven
                .iter()
                .map(|hook| hook.facts())
                .filter(|hook| hook.control.is_none_or(|of| of == control));
            let unproven_hooks: Vec<_> = needed.map(|hook| hook.program.to_owned()).collect();
            ControlStatus {
                control: control.name().to_owned(),
                up: unproven_hooks.is_empty(),
                unproven_hooks,
            }
        };
        Control::ALL.iter().map(status).collect()
    }

    /// What is wrong with an incomplete proof, and what to do about it.
    pub fn complaint(&self) -> String {
        let lsm_is_silent =
            [Hook::Open, Hook::Bpf, Hook::Mount, Hook::Fork].iter().all(|&hook| !self.holds_for(hook));
        if lsm_is_silent && self.holds_for(Hook::Egress) {
            return match fs::read_to_string("/proc/sys/kernel/ftrace_enabled").as_deref() {
                Ok("0\n") => {
                    "ftrace is off, so no LSM hook runs. Remedy: sysctl kernel.ftrace_enabled=1".to_owned()
                }
                _ => Missing::bpf_lsm(None).to_string(),
            };
        }
        let hooks: Vec<_> = self.unproven.iter().map(|hook| hook.facts().program).collect();
        format!(
            "these hooks did not refuse their probe: {}. Remedy: restart the daemon, with no seccomp, AppArmor or \
             SELinux profile that refuses the probe first",
            hooks.join(", ")
        )
    }
}

pub fn run(set: &ProgramSet, rules: &mut Rules, cgroups: &Cgroups) -> Result<Proof, Error> {
    let policy = Compiled::probe(Policy {
        max_processes: probe::MAX_PROCESSES,
        record: Record::NONE,
        ..Policy::named("(probe)", "built-in")
    })?;
    let path = format!("{OWN_CGROUP}/probe-{}", set.name());
    // A process that was killed during its proof has left the cgroup behind.
    cgroups.empty(&path)?;
    cgroups.remove(&path)?;

    let before = rules.maps.proofs.read()?;
    rules.install(&policy)?;
    // Only the path is enrolled, so the proof also shows that the kernel enrols a new cgroup.
    rules.enrol(&path, sole(&policy), None)?;
    cgroups.make(&path)?;
    let outcome = spawn_probe(set, &path);
    cgroups.empty(&path)?;
    cgroups.remove(&path)?;
    rules.forget(&path)?;
    rules.uninstall(&policy)?;
    rules.maps.totals.remove(policy.settings.ledger)?;
    let out_of_reach = outcome?;

    let after = rules.maps.proofs.read()?;
    Ok(Proof::new(set, |hook| after[hook as usize] > before[hook as usize] || out_of_reach.contains(&hook)))
}

/// Gives the hooks that nothing can reach on this kernel, which the probe prints.
fn spawn_probe(set: &ProgramSet, path: &str) -> Result<Vec<Hook>, Error> {
    const MYSELF: &str = "/proc/self/exe";
    agent_sys::make_private_folder(agent_sys::RUNTIME_DIR)?;
    let mut command = Command::new(MYSELF);
    command
        .arg("probe")
        .args([path, &set.name()])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut probe = command.spawn().on_file("run", MYSELF)?;
    if !agent_sys::wait_until(PROBE_LIMIT, || !matches!(probe.try_wait(), Ok(None))) {
        probe.kill().on_file("stop", MYSELF)?;
    }
    let output = probe.wait_with_output().on_file("wait for", MYSELF)?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Probe(format!("the probe ended with {}: {}", output.status, complaint.trim())));
    }
    let printed = String::from_utf8_lossy(&output.stdout);
    Ok(Hook::ALL
        .iter()
        .copied()
        .filter(|hook| printed.lines().any(|line| line == hook.facts().program))
        .collect())
}
