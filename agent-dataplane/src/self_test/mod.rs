//! The self-test: a probe process in its own sandbox attempts each forbidden operation, and each hook must count its
//! refusal. An errno would not be enough, since something other than Paddock may have refused.

mod attempts;
mod probe;

use std::{
    io,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use agent_api::{ControlStatus, from_bytes, padded};
use agent_common::{
    hook::Hook,
    sandbox::{Enrolment, FillableMap},
    violation::Control,
};
use agent_policy::{Compiled, Exec, Located, PathPattern, Policy, Process, Record};
use agent_sys::OnFile;
use jiff::Timestamp;

pub use self::probe::run_probe;
use crate::{
    CgroupTree, Cgroups, Error, Missing, ProgramSet, Requirement, Result, error::During, host, maps::Maps,
    policies,
};

const STEP: &str = "run the self-test";
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// The result of one self-test.
#[derive(Clone, Debug)]
pub struct SelfTest {
    pub time: Timestamp,
    fork_counter: Hook,
    /// Whether the hooks of the exec control are attached, and so were tested.
    pub has_exec: bool,
    failed: Vec<Hook>,
    /// Why the probe did not run, or why its result would say nothing.
    run_error: Option<String>,
}

impl SelfTest {
    /// The name prefix of the probe's cgroup, which is in `CgroupTree::own_cgroup`.
    pub const CGROUP_PREFIX: &str = "probe-";

    pub(crate) fn new(fork_counter: Hook, has_exec: bool, has_passed: impl Fn(Hook) -> bool) -> Self {
        let failed = Hook::needed_with(fork_counter, has_exec).filter(|&hook| !has_passed(hook)).collect();
        Self { time: Timestamp::now(), fork_counter, has_exec, failed, run_error: None }
    }

    pub(crate) fn not_run(fork_counter: Hook, has_exec: bool, run_error: String) -> Self {
        Self { run_error: Some(run_error), ..Self::new(fork_counter, has_exec, |_| false) }
    }

    pub(crate) fn passed(self) -> Result<Self> {
        if self.failed.is_empty() { Ok(self) } else { Err(Error::SelfTest(self)) }
    }

    pub fn has_run(&self) -> bool {
        self.run_error.is_none()
    }

    /// The hooks that did not fire for the probe's attempt. Empty if the probe did not run.
    pub(crate) fn silent_hooks(&self) -> &[Hook] {
        if self.has_run() { &self.failed } else { &[] }
    }

    pub(crate) fn has_passed(&self, hook: Hook) -> bool {
        !self.failed.contains(&hook)
    }

    pub fn fork_counter(&self) -> &'static str {
        if self.fork_counter == Hook::ForkKprobe { "kprobe" } else { "tracepoint" }
    }

    fn failed_for(&self, control: Control) -> impl Iterator<Item = &'static str> {
        let facts = self.failed.iter().map(|hook| hook.facts());
        facts.filter(move |hook| hook.control.is_none_or(|of| of == control)).map(|hook| hook.program)
    }

    fn is_tested(&self, control: Control) -> bool {
        control != Control::Exec || self.has_exec
    }

    pub fn is_up(&self, control: Control) -> bool {
        self.is_tested(control) && self.failed_for(control).next().is_none()
    }

    pub fn controls(&self) -> Vec<ControlStatus> {
        let status = |&control: &Control| ControlStatus {
            control: control.name().to_owned(),
            up: self.is_up(control),
            unproven_hooks: self.failed_for(control).map(str::to_owned).collect(),
        };
        Control::ALL.iter().filter(|&&control| self.is_tested(control)).map(status).collect()
    }

    /// The cause of the failure and its remedy; `None` if every hook has passed.
    pub fn failure(&self) -> Option<String> {
        if self.failed.is_empty() || self.run_error.is_some() {
            return self.run_error.clone();
        }
        let lsm_is_silent =
            [Hook::Open, Hook::Bpf, Hook::Mount, Hook::Fork].iter().all(|&hook| !self.has_passed(hook));
        if lsm_is_silent && self.has_passed(Hook::Egress) {
            if let Err(missing) = Requirement::Ftrace.check() {
                return Some(missing.to_string());
            }
            if let Err(error) = host::security_setting("lsm") {
                let cause = format!("Paddock cannot read the LSM list from securityfs ({error})");
                return Some(Missing::bpf_lsm(&cause, true).to_string());
            }
        }
        let hooks: Vec<_> = self.failed.iter().map(|hook| hook.facts().program).collect();
        Some(format!(
            "these hooks did not refuse their probe: {}. Remedy: restart the daemon, with no seccomp, AppArmor or \
             SELinux profile that refuses the probe first",
            hooks.join(", ")
        ))
    }
}

pub fn run(set: &ProgramSet, maps: &Maps, cgroups: &Cgroups) -> Result<SelfTest> {
    let denied = PathPattern::of_file(&Path::new(agent_sys::RUNTIME_DIR).join(attempts::PROGRAM));
    let deny = denied.filter(|_| set.is_with_exec()).map(|value| Located { value, position: None });
    let policy = Policy {
        exec: Exec { deny: deny.into_iter().collect(), ..Exec::default() },
        process: Process { max_processes: probe::MAX_PROCESSES, ..Process::default() },
        record: Record::NONE,
        ..Policy::named("(probe)", "built-in")
    };
    let policy = Compiled::probe(policy).during(STEP)?;
    let path = format!("{}/{}{}", cgroups.own_cgroup(), SelfTest::CGROUP_PREFIX, set.name());
    let remove_cgroup = || cgroups.kill_and_wait(&path).and_then(|()| cgroups.remove(&path));
    // A process that was killed during its self-test may have left the cgroup behind.
    remove_cgroup()?;

    let missed = || maps.failed_inserts.at(FillableMap::Enrolled as u32);
    let (before, missed_before) = (maps.self_test_hits.entries()?, missed()?);
    let attempt = || {
        policies::load(maps, &policy)?;
        // Only the path is enrolled, so the test also shows that the kernel enrols a new cgroup.
        maps.selectors.insert(padded(&path), Enrolment { own: policy.key(), ..Enrolment::NONE })?;
        let cgroup = cgroups.create(&path)?;
        if maps.enrolled.get(cgroup.id)?.is_none() && missed()? > missed_before {
            return Err(Error::Full(maps.enrolled.name));
        }
        spawn_probe(set, &path)
    };
    let outcome = attempt();
    remove_cgroup()?;
    maps.selectors.remove(padded(&path))?;
    policies::unload(maps, &policy)?;
    maps.totals.remove(policy.settings.ledger)?;

    let (unreachable, after) = (outcome?, maps.self_test_hits.entries()?);
    let has_counted = |hook| after.get(&(hook as u32)) > before.get(&(hook as u32));
    let has_passed = |hook| {
        set.kernel_lacks(hook) || (set.has(hook) && (has_counted(hook) || unreachable.contains(&hook)))
    };
    Ok(SelfTest::new(set.fork_counter(), set.is_with_exec(), has_passed))
}

/// Runs the probe. Returns the hooks that it printed, which are those that nothing can trigger on this kernel.
fn spawn_probe(set: &ProgramSet, path: &str) -> Result<Vec<Hook>> {
    const OWN_EXECUTABLE: &str = "/proc/self/exe";
    agent_sys::create_private_directory(agent_sys::RUNTIME_DIR)?;
    let mut command = Command::new(OWN_EXECUTABLE);
    command
        .args(["probe", path, &set.name()])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut probe = command.spawn().on_file("run", OWN_EXECUTABLE)?;
    if !agent_sys::wait_until(PROBE_TIMEOUT, || !matches!(probe.try_wait(), Ok(None))) {
        probe.kill().on_file("stop", OWN_EXECUTABLE)?;
    }
    let output = probe.wait_with_output().on_file("wait for", OWN_EXECUTABLE)?;
    if !output.status.success() {
        let cause = format!("the probe ended with {}: {}", output.status, from_bytes(&output.stderr).trim());
        return Err(io::Error::other(cause)).during(STEP);
    }
    let printed = from_bytes(&output.stdout);
    Ok(Hook::ALL
        .iter()
        .copied()
        .filter(|hook| printed.lines().any(|line| line == hook.facts().program))
        .collect())
}
