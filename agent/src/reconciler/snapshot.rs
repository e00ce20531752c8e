//! Reads back which sandboxes the kernel holds, and which matched workloads it does not.

use std::{
    cell::LazyCell,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use agent_api::{NotCovered, SandboxRef};
use agent_common::sandbox::NO_POLICY;
use agent_dataplane::{Binding, Cgroup, SelfTest};
use agent_policy::Compiled;

use super::{Reconciler, Result, State, coverage::IN_VIRTUAL_MACHINE, plan, scan};
use crate::workloads::{self, Pod};

#[derive(Clone)]
pub struct Sandbox {
    pub cgroup: Cgroup,
    /// The policy that the kernel applies, which during a reload may not be the desired one.
    pub policy: Arc<Compiled>,
}

pub struct Snapshot {
    pub state: State,
    /// Oldest first.
    pub sandboxes: Vec<Sandbox>,
    /// The cgroups that the kernel binds to a policy that is not loaded, or that this daemon does not know.
    unknown_bindings: Vec<Binding>,
}

impl Reconciler {
    pub fn snapshot(&self) -> Result<Snapshot> {
        let (bindings, loaded) = (self.dataplane.bindings()?, self.dataplane.loaded_policies()?);
        // The state is copied last, so that it includes every policy that the kernel had.
        let (state, mut sandboxes, mut unknown_bindings) = (self.state(), Vec::new(), Vec::new());
        let probe = format!("{}/{}", self.dataplane.cgroups().own_cgroup(), SelfTest::CGROUP_PREFIX);
        for binding in bindings.into_iter().filter(|binding| !binding.sandbox.path.starts_with(&probe)) {
            match state
                .policy(&binding.sandbox.path, binding.policy)
                .filter(|_| loaded.contains(&binding.policy))
            {
                Some(policy) => {
                    sandboxes.push(Sandbox { cgroup: binding.sandbox, policy: Arc::clone(policy) })
                }
                // A reload or the end of a run may have come between the two reads.
                None => {
                    match self.sandbox_at(&binding.sandbox.path)?.filter(|now| now.cgroup == binding.sandbox)
                    {
                        Some(now) => sandboxes.push(now),
                        None => unknown_bindings.push(binding),
                    }
                }
            }
        }
        Ok(Snapshot { state, sandboxes, unknown_bindings })
    }

    /// The sandbox that a cgroup is or lies in at this moment.
    pub fn sandbox_at(&self, cgroup: &str) -> Result<Option<Sandbox>> {
        let Some(Binding { sandbox, policy }) = self.dataplane.binding(cgroup)? else { return Ok(None) };
        let known = self.state().policy(&sandbox.path, policy).cloned();
        let is_loaded = self.dataplane.has_policy(policy)?;
        Ok(known.filter(|_| is_loaded).map(|policy| Sandbox { cgroup: sandbox, policy }))
    }

    /// The cgroups of the containers and pods that a policy matches, each with its id or uid.
    pub fn workload_cgroups(&self, state: &State) -> Result<Vec<(String, Cgroup)>> {
        let matched = plan::of_workloads(state);
        let is_matched = |id: &str| matched.contains_key(id);
        Ok(if matched.is_empty() {
            Vec::new()
        } else {
            scan::cgroups_of(self.dataplane.cgroups(), is_matched)?
        })
    }

    /// Searches the whole tree for the cgroup of one container or pod that root has created.
    pub fn find_cgroup(&self, id: &str) -> Result<Option<Cgroup>> {
        let found = scan::for_plan(self.dataplane.cgroups(), |found| found == id)?;
        Ok(found.into_iter().find(|found| found.creator == Some(0)).map(|found| found.cgroup))
    }

    /// Lists the workloads that a policy matches but the kernel does not confine. Each is looked up again, because it
    /// may be newer than the snapshot.
    pub fn not_covered(&self, snapshot: &Snapshot) -> Result<Vec<NotCovered>> {
        let mut found = self.unenrolled_paths(snapshot)?;
        for binding in &snapshot.unknown_bindings {
            if self.dataplane.binding(&binding.sandbox.path)?.as_ref() == Some(binding) {
                let Cgroup { id, path: name } = binding.sandbox.clone();
                let cause = "the kernel has it under a policy that is not loaded".to_owned();
                found.push(NotCovered {
                    sandbox: SandboxRef { id: id.into(), name, ..SandboxRef::default() },
                    cause,
                });
            }
        }
        let confined =
            BTreeSet::from_iter(snapshot.sandboxes.iter().map(|sandbox| sandbox.cgroup.path.as_str()));
        let is_outside = |cgroup: &str| -> Result<bool> {
            let is_known = agent_dataplane::lineage(cgroup).any(|path| confined.contains(path));
            Ok(!is_known
                && self.dataplane.binding(cgroup)?.is_none()
                && self.dataplane.cgroups().get(cgroup)?.is_some())
        };
        found.extend(self.unconfined_containers(&snapshot.state, is_outside)?);
        found.extend(match self.dataplane.cannot_enforce() {
            Some(_) => snapshot.state.unenforced_pods(),
            None => self.unconfined_pods(snapshot, is_outside)?,
        });
        Ok(found)
    }

    fn unenrolled_paths(&self, Snapshot { state, sandboxes, .. }: &Snapshot) -> Result<Vec<NotCovered>> {
        let (cgroups, mut found) = (self.dataplane.cgroups(), Vec::new());
        let confined = BTreeSet::from_iter(sandboxes.iter().map(|sandbox| sandbox.cgroup.id));
        // During a switch, a path that is new may be about to get its entry.
        for path in plan::paths(state).filter(|_| !state.is_switching || state.health.fault.is_some()) {
            let enrolment = plan::of_cgroup(state, path);
            let own = if enrolment.own == NO_POLICY { None } else { cgroups.get(path)? };
            let children = if enrolment.children == NO_POLICY { Vec::new() } else { cgroups.children(path) };
            for cgroup in own.into_iter().chain(children).filter(|cgroup| !confined.contains(&cgroup.id)) {
                if let Some((_, policy)) = plan::sandbox_of(&self.state(), &cgroup.path)
                    && self.dataplane.binding(&cgroup.path)?.is_none()
                    && !cgroups.has_ended(&cgroup)?
                {
                    let cause = "the kernel has not enrolled its cgroup".to_owned();
                    found.push(NotCovered { sandbox: state.reference(&cgroup, policy), cause });
                }
            }
        }
        Ok(found)
    }

    /// The running containers that a policy matches, and whose init process is outside every sandbox or is not found
    /// on this node.
    fn unconfined_containers(
        &self,
        state: &State,
        is_outside: impl Fn(&str) -> Result<bool>,
    ) -> Result<Vec<NotCovered>> {
        let (cgroups, mut found) = (self.dataplane.cgroups(), Vec::new());
        for container in state.workloads.containers.values() {
            let Some(pid) = container.pid else { continue };
            let Some(policy) = state.policies.selection.matching_container(&container.aliases()).next()
            else {
                continue;
            };
            let cgroup = cgroups.cgroup_of(pid).ok();
            // A relay hides that an engine is in another PID namespace. Its PID then names nothing here, or a stranger.
            let is_on_node =
                container.was_seen_on_node || cgroup.as_ref().is_some_and(|it| container.is_named_in(it));
            let cause = match cgroup {
                None if !is_on_node => {
                    format!(
                        "its PID {pid} does not exist here, so its engine may be in another PID namespace"
                    )
                }
                Some(cgroup) if !is_on_node => format!(
                    "it runs in the cgroup {cgroup}, which is not its own, or else its engine is in another PID namespace"
                ),
                Some(cgroup) if is_outside(&cgroup)? && cgroups.program_of(pid).is_some() => {
                    format!("it runs in the cgroup {cgroup}, which is not a sandbox")
                }
                _ => continue,
            };
            found.push(NotCovered {
                sandbox: SandboxRef::without_cgroup(&policy.policy.name, container.now.clone()),
                cause: if container.is_virtual_machine() { IN_VIRTUAL_MACHINE.to_owned() } else { cause },
            });
        }
        Ok(found)
    }

    /// The pods that a policy matches, and that have a running container outside every sandbox.
    fn unconfined_pods(
        &self,
        snapshot: &Snapshot,
        is_outside: impl Fn(&str) -> Result<bool>,
    ) -> Result<Vec<NotCovered>> {
        let (state, mut found) = (&snapshot.state, Vec::new());
        let confined = BTreeSet::from_iter(
            snapshot.sandboxes.iter().filter_map(|it| workloads::pod_uid(&it.cgroup.path)),
        );
        let by_container = LazyCell::new(|| {
            let all = self.dataplane.cgroups().tree(&Cgroup { id: 0, path: String::new() }).into_iter().rev();
            HashMap::<_, _>::from_iter(
                all.filter_map(|it| Some((workloads::container_in_pod(&it.path)?.to_owned(), it.path))),
            )
        });
        let may_be_unconfined = |pod: &&Pod| !confined.contains(&pod.now.uid) && !state.is_own(&pod.now.uid);
        for pod in state.workloads.pods.values().filter(may_be_unconfined) {
            let Some(placement) = workloads::place(&state.policies.selection, pod, &state.identity.namespace)
            else {
                continue;
            };
            for cgroup in pod.running.iter().filter_map(|id| by_container.get(id)) {
                if is_outside(cgroup)? {
                    let cause = match pod.is_static {
                        true => "it is a static pod, which only a `cgroup` can match".to_owned(),
                        false => format!("it runs in the cgroup {cgroup}, which is not a sandbox"),
                    };
                    found.push(NotCovered {
                        sandbox: SandboxRef::of_pod(&placement.policy.policy.name, &pod.now),
                        cause,
                    });
                    break;
                }
            }
        }
        Ok(found)
    }
}
