//! Gathers a status from the policies, the cgroup file system and the kernel's counters.

use std::collections::{BTreeMap, BTreeSet};

use agent_common::{
    sandbox::SandboxState,
    violation::{Action, Control, Kind, Loss, Tally},
};

use super::{Enforcer, Error};
use crate::{
    discovery::Cgroup,
    model::{
        ControlStatus, Counts, MatchStatus, Mode, PolicyStatus, SandboxRef, SandboxStatus, ShadowStatus,
        Status,
    },
    policy::Compiled,
    sys,
};

impl Enforcer {
    pub fn status(&self) -> Result<Status, Error> {
        let (controls, sandboxes) = (self.proof.controls(), self.sandboxes());
        let mut names = BTreeSet::new();
        let policies =
            self.in_force().chain(self.past_runs.values()).filter(|policy| names.insert(&policy.policy.name));
        let losses = Loss::ALL.iter().map(|loss| loss.name().to_owned()).zip(self.rules.maps.losses.read()?);
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: sys::node_name(),
            ready: self.proof.is_complete(),
            proven_at: self.proof.time,
            fork_counter: self.proof.fork_counter().to_owned(),
            policies: policies
                .map(|policy| self.policy_status(policy, &sandboxes))
                .collect::<Result<_, _>>()?,
            sandboxes: (sandboxes.into_iter())
                .map(|(cgroup, policy)| self.sandbox_status(cgroup, policy, &controls))
                .collect::<Result<_, _>>()?,
            controls,
            events_lost: losses.collect(),
        })
    }

    fn policy_status(
        &self,
        compiled: &Compiled,
        sandboxes: &[(Cgroup, &Compiled)],
    ) -> Result<PolicyStatus, Error> {
        let policy = &compiled.policy;
        let governed: Vec<_> = sandboxes.iter().filter(|(_, owner)| owner.key() == compiled.key()).collect();
        let matches = policy.selectors.iter().map(|selector| MatchStatus {
            cgroup: selector.value.to_string(),
            sandboxes: governed.iter().filter(|(cgroup, _)| selector.value.covers(&cgroup.path)).count(),
        });
        let shadows = self.selection.shadows.iter().filter(|shadow| shadow.policy == policy.name);
        let tally = self.rules.maps.totals.get(compiled.settings.ledger)?.unwrap_or(Tally::ZERO);
        let is_possible = |kind: Kind, action| {
            (policy.modes.of(kind.labels().0) == Mode::Audit) == (action == Action::Audited)
        };
        Ok(PolicyStatus {
            name: policy.name.clone(),
            source: policy.source.clone(),
            modes: policy.modes,
            matches: matches.collect(),
            shadowed: shadows
                .map(|shadow| ShadowStatus { cgroup: shadow.cgroup.clone(), by: shadow.by.clone() })
                .collect(),
            counts: Counts::new(&tally, is_possible),
        })
    }

    fn sandbox_status(
        &self,
        cgroup: Cgroup,
        compiled: &Compiled,
        proven: &[ControlStatus],
    ) -> Result<SandboxStatus, Error> {
        let state = self.rules.maps.sandboxes.get(cgroup.id)?.unwrap_or(SandboxState::NEW);
        let modes = compiled.policy.modes;
        let mut controls = BTreeMap::new();
        for (&control, status) in Control::ALL.iter().zip(proven) {
            let holds = match modes.of(control) {
                _ if !status.up => "unproven",
                Mode::Enforce => "enforcing",
                Mode::Audit => "auditing",
            };
            controls.insert(status.control.clone(), holds.to_owned());
        }
        Ok(SandboxStatus {
            sandbox: SandboxRef {
                id: cgroup.id.to_string(),
                name: cgroup.path,
                policy: compiled.policy.name.clone(),
            },
            modes,
            gated: state.ran_unconfined == 0,
            controls,
            processes: state.processes,
            counts: Counts::new(&state.tally, |_, _| false),
        })
    }
}
