//! What holds for a sandbox, given what runs in it, and which matched containers nothing holds for.

use std::collections::BTreeMap;

use agent_api::{ControlStatus, Holds, Mode, Modes, NotCovered, SandboxRef};
use agent_common::violation::Control;
use agent_policy::Compiled;

use super::Enforcer;
use crate::discovery::{self, Cgroup, Container};

const IN_VIRTUAL_MACHINE: &str =
    "it runs in a virtual machine, whose calls and packets the host's kernel does not see";

pub(super) struct Coverage {
    /// What runs the workload, if the host's kernel does not.
    pub kernel: Option<&'static str>,
    pub controls: BTreeMap<String, Holds>,
    pub caveat: Option<String>,
}

impl Enforcer {
    fn container_in(&self, cgroup: &str) -> Option<&Container> {
        self.container(discovery::container_id(cgroup)?)
    }

    /// Kata names the cgroup of its virtual machine after itself, whichever engine started it.
    fn holds_virtual_machine(&self, sandbox: &Cgroup) -> bool {
        let is_one = |cgroup: &Cgroup| {
            cgroup.path.rsplit('/').next().is_some_and(|name| name.starts_with("kata_"))
                || self.container_in(&cgroup.path).is_some_and(Container::is_virtual_machine)
        };
        self.pods.at(&sandbox.path).is_some_and(|pod| discovery::is_virtual_machine(&pod.runtime_class))
            || is_one(sandbox)
            || self.cgroups.children(&sandbox.path).iter().any(is_one)
    }

    pub(super) fn coverage(
        &self,
        sandbox: &Cgroup,
        modes: Modes,
        proven: &[ControlStatus],
        gvisors: &[u64],
    ) -> Coverage {
        let (gvisors, is_virtual_machine) =
            (self.gvisors_in(sandbox, gvisors), self.holds_virtual_machine(sandbox));
        let unguarded = gvisors.iter().find_map(|cgroup| match self.guards.get(&cgroup.id) {
            Some(outcome) => outcome.as_ref().err().cloned(),
            None => Some("it has not started yet".to_owned()),
        });
        let has_served = |cgroup: &Cgroup| matches!(self.rules.maps.gvisors.get(cgroup.id), Ok(Some(gvisor)) if gvisor.has_served != 0);
        let sees_volumes = !gvisors.is_empty() && gvisors.iter().all(has_served);
        let holds = |control, is_up: bool| match modes.of(control) {
            _ if is_virtual_machine => Holds::NotCovered,
            Mode::Enforce if sees_volumes && control == Control::File && is_up => Holds::EnforcingOnVolumes,
            Mode::Audit if sees_volumes && control == Control::File && is_up => Holds::AuditingOnVolumes,
            _ if !gvisors.is_empty() && control != Control::Network => Holds::LeftToGvisor,
            _ if !is_up => Holds::Unproven,
            Mode::Enforce if unguarded.is_some() => Holds::Blocking,
            Mode::Audit if unguarded.is_some() => Holds::Unproven,
            Mode::Enforce => Holds::Enforcing,
            Mode::Audit => Holds::Auditing,
        };
        let controls = Control::ALL
            .iter()
            .zip(proven)
            .map(|(&control, status)| (status.control.clone(), holds(control, status.up)));
        let controls = controls.collect();
        let name = sandbox.path.rsplit('/').next().unwrap_or_default();
        let (kernel, caveat) = if is_virtual_machine {
            (Some("virtual machine"), Some(IN_VIRTUAL_MACHINE.to_owned()))
        } else if !gvisors.is_empty() {
            (Some("gVisor"), unguarded.map(|cause| format!("its network devices have no filter: {cause}")))
        } else {
            let is_conmon = name == "conmon" || name.starts_with("libpod-conmon-");
            (None, is_conmon.then(|| "this is Podman's monitor. Remedy: pass --cgroups=no-conmon".to_owned()))
        };
        Coverage { kernel, controls, caveat: caveat.or_else(|| self.pods.caveat(&sandbox.path)) }
    }

    /// Running containers that a policy matches, and whose first process is in no sandbox.
    pub(super) fn strays(&self, sandboxes: &[(Cgroup, &Compiled)]) -> Vec<NotCovered> {
        let stray = |container: &Container| {
            let guises = container.guises();
            let policy = self.selection.claims_on(&guises).next()?;
            let pid = container.pid?;
            let cgroup = discovery::cgroup_of(pid).ok().filter(|_| discovery::is_alive(pid))?;
            let is_inside =
                discovery::lineage(&cgroup).any(|path| sandboxes.iter().any(|found| found.0.path == path));
            let cause = match container.is_virtual_machine() {
                true => IN_VIRTUAL_MACHINE.to_owned(),
                false => format!("it runs in the cgroup {cgroup}, which is no sandbox"),
            };
            let sandbox = SandboxRef::without_cgroup(&policy.policy.name, container.now.clone());
            (!is_inside).then_some(NotCovered { sandbox, cause })
        };
        self.containers().filter_map(stray).chain(self.stray_pods(sandboxes)).collect()
    }
}
