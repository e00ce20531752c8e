//! Gathers a status from the policies, the cgroup file system and the kernel's counters.

use std::collections::BTreeSet;

use agent_api::{
    ContainerMatchStatus, Counts, Disposition, Holds, MatchStatus, Mode, NotCovered, PodMatchStatus,
    PolicyStatus, SandboxStatus, ShadowStatus, Status,
};
use agent_common::violation::{Action, Kind, ProxyTally};
use agent_policy::{Compiled, Shadow};

use super::{Enforcer, Error, coverage::Coverage, registry};
use crate::discovery::{self, Cgroup};

impl Enforcer {
    pub fn status(&self) -> Result<Status, Error> {
        let (controls, sandboxes) = (self.proof.controls(), self.sandboxes());
        let mut names = BTreeSet::new();
        let policies =
            self.in_force().chain(self.past_runs.values()).filter(|policy| names.insert(&policy.policy.name));
        let (gvisors, shadows) = (self.rules.maps.gvisors.keys()?, self.tenant_shadows(&sandboxes));
        let (mut entries, mut not_covered) = (Vec::new(), self.strays(&sandboxes));
        for (cgroup, policy) in &sandboxes {
            let entry = self.sandbox_status(
                cgroup,
                policy,
                self.coverage(cgroup, policy.policy.modes, &controls, &gvisors),
            )?;
            if entry.controls.values().all(|&holds| holds == Holds::NotCovered) {
                not_covered.push(NotCovered {
                    sandbox: entry.sandbox.clone(),
                    cause: entry.caveat.clone().unwrap_or_default(),
                });
            }
            entries.push(entry);
        }
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: agent_sys::node_name(),
            ready: self.proof.is_complete(),
            proven_at: self.proof.time,
            fork_counter: self.proof.fork_counter().to_owned(),
            policies: policies
                .map(|policy| self.policy_status(policy, &sandboxes, &shadows))
                .collect::<Result<_, _>>()?,
            hooks_repaired: self.repairs,
            policy_rejected: None,
            sandboxes: entries,
            controls,
            events_lost: self.losses()?,
            activity_lost: 0,
            otlp: None,
            alerts: None,
            kubernetes: None,
            engines: Vec::new(),
            not_covered,
            gaps: self.gaps.recent.iter().cloned().collect(),
            journal: None,
        })
    }

    /// Where the match of a container or a pod meets another, only a running one shows which policy loses.
    fn tenant_shadows(&self, sandboxes: &[(Cgroup, &Compiled)]) -> Vec<Shadow> {
        let mut shadows = Vec::new();
        for (id, cgroup) in registry::cgroups_of(&self.cgroups, &self.registry) {
            let governing = discovery::lineage(&cgroup.path)
                .find_map(|path| sandboxes.iter().find(|found| found.0.path == path));
            let Some((_, winner)) = governing else { continue };
            let guises = self.container(&id).map(|container| container.guises()).unwrap_or_default();
            let pod = self.pods.known.get(&id).into_iter();
            let by_labels =
                pod.flat_map(|pod| self.selection.claims_on_pod(&pod.now.namespace, &pod.now.labels));
            let by_path = self.selection.covering(&cgroup.path).map(|(_, owner)| owner);
            let claims = self.selection.claims_on(&guises).chain(by_labels).chain(by_path);
            // One that has handed a pod over means to lose it.
            let losers = claims.filter(|owner| !owner.policy.hand_over_to.contains(&winner.policy.name));
            let losers: BTreeSet<_> = losers.map(|owner| &owner.policy.name).collect();
            shadows.extend(losers.into_iter().filter(|&name| *name != winner.policy.name).map(|name| {
                Shadow { policy: name.clone(), cgroup: cgroup.path.clone(), by: winner.policy.name.clone() }
            }));
        }
        shadows
    }

    fn policy_status(
        &self,
        compiled: &Compiled,
        sandboxes: &[(Cgroup, &Compiled)],
        tenant_shadows: &[Shadow],
    ) -> Result<PolicyStatus, Error> {
        let policy = &compiled.policy;
        let governed: Vec<_> = sandboxes.iter().filter(|(_, owner)| owner.key() == compiled.key()).collect();
        let matches = policy.selectors.iter().map(|selector| MatchStatus {
            cgroup: selector.value.to_string(),
            sandboxes: governed.iter().filter(|(cgroup, _)| selector.value.covers(&cgroup.path)).count(),
        });
        let containers =
            governed.iter().filter_map(|(cgroup, _)| self.container(discovery::container_id(&cgroup.path)?));
        let guises: Vec<_> = containers.map(|container| container.guises()).collect();
        let container_matches = policy.containers.iter().map(|wanted| ContainerMatchStatus {
            container: wanted.value.to_string(),
            sandboxes: guises
                .iter()
                .filter(|guises| guises.iter().any(|guise| wanted.value.matches(guise)))
                .count(),
        });
        let pods = Vec::from_iter(governed.iter().filter_map(|(cgroup, _)| self.pods.at(&cgroup.path)));
        let pod_matches = policy.pods.iter().map(|wanted| PodMatchStatus {
            pod: wanted.value.to_string(),
            sandboxes: pods
                .iter()
                .filter(|pod| {
                    pod.placed_by
                        .iter()
                        .chain([&pod.now.labels])
                        .any(|labels| wanted.value.matches(&pod.now.namespace, labels))
                })
                .count(),
        });
        let shadows =
            self.selection.shadows.iter().chain(tenant_shadows).filter(|shadow| shadow.policy == policy.name);
        let tally = self.totals(compiled.settings.ledger)?;
        let proxied = self.rules.maps.proxy_totals.get(compiled.settings.ledger)?.unwrap_or(ProxyTally::ZERO);
        let refused = |&action: &Action| {
            (action.name(), proxied.violations.iter().map(|kind| kind[action as usize]).sum())
        };
        let requests =
            Action::ALL.iter().map(refused).chain([(Disposition::Allowed.name(), proxied.allowed)]);
        let uses_proxy = policy.needs_proxy() || proxied != ProxyTally::ZERO;
        let is_possible = |kind: Kind, action| {
            (policy.modes.of(kind.labels().0) == Mode::Audit) == (action == Action::Audited)
        };
        Ok(PolicyStatus {
            name: policy.name.clone(),
            source: policy.source.clone(),
            modes: policy.modes,
            matches: matches.collect(),
            container_matches: container_matches.collect(),
            pod_matches: pod_matches.collect(),
            gaps: self.gaps.by_policy.get(&policy.name).copied().unwrap_or_default(),
            shadowed: shadows
                .map(|shadow| ShadowStatus { cgroup: shadow.cgroup.clone(), by: shadow.by.clone() })
                .collect(),
            responses: self.responses.get(&policy.name).cloned().unwrap_or_default(),
            proxy_requests: requests
                .filter(|_| uses_proxy)
                .map(|(action, count)| (action.to_owned(), count))
                .collect(),
            counts: Counts::new(&proxied.added_to(tally), is_possible),
        })
    }

    fn sandbox_status(
        &self,
        cgroup: &Cgroup,
        compiled: &Compiled,
        coverage: Coverage,
    ) -> Result<SandboxStatus, Error> {
        let state = self.state(cgroup.id)?;
        let unguarded = self.unguarded(cgroup, state.ran_unconfined);
        Ok(SandboxStatus {
            sandbox: self.reference(cgroup, compiled),
            modes: compiled.policy.modes,
            gated: unguarded.is_zero(),
            unguarded_seconds: unguarded.as_secs_f64(),
            controls: coverage.controls,
            kernel: coverage.kernel.map(str::to_owned),
            caveat: coverage.caveat,
            findings: None,
            restraints: self.restraints(cgroup)?,
            containers: self.pods.containers(&cgroup.path),
            processes: state.processes,
            counts: Counts::new(&self.with_proxied(cgroup.id, state.tally), |_, _| false),
        })
    }
}
