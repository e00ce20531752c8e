//! Confines the pods that a policy matches.
//!
//! The sandbox is the pod's own cgroup. So every container that it ever gets is in it, and a restart of
//! one undoes no response. Like a container, a pod is registered under the names that its cgroup can have.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use agent_api::{Event, NotCovered, PodContainerStatus, PodRef, Printable, SandboxRef, until_zero};
use agent_common::sandbox::Enrolment;
use agent_kubernetes::PodUpdate;
use agent_policy::{Compiled, Selection};
use jiff::Timestamp;

use super::{
    Enforcer, Error,
    placement::{Placement, place},
    registry::{Registry, enrolment},
};
use crate::discovery::{self, Cgroup, Pod};

/// Something that the pod's owner should hear of.
pub struct Notice {
    pub pod: PodRef,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Default)]
pub struct Pods {
    /// All on this node, by uid.
    pub known: BTreeMap<String, Pod>,
    pub notices: Vec<Notice>,
    pub(super) own_namespace: String,
    /// Those whose labels no longer lead to their policy.
    held: BTreeSet<String>,
}

impl Pods {
    pub fn at(&self, cgroup: &str) -> Option<&Pod> {
        self.known.get(&discovery::pod_uid(cgroup)?)
    }

    fn merge(&mut self, news: &PodUpdate) {
        self.known.entry(news.pod.uid.clone()).or_default().update(news);
    }

    pub(super) fn caveat(&self, cgroup: &str) -> Option<String> {
        let is_held = self.held.contains(&discovery::pod_uid(cgroup)?);
        is_held.then(|| {
            "its labels have changed, and lead to no policy that this one names in handOverTo".to_owned()
        })
    }

    pub(super) fn containers(&self, cgroup: &str) -> Vec<PodContainerStatus> {
        let Some(pod) = self.at(cgroup) else { return Vec::new() };
        let latest = BTreeMap::from_iter(pod.containers.iter().map(|container| (&container.name, container)));
        let status = |(name, container): (&String, &_)| PodContainerStatus {
            container: Clone::clone(container),
            violations: pod.violations.get(name).copied().unwrap_or(0),
        };
        latest.into_iter().map(status).collect()
    }

    /// The kernel counts by pod, so only events tell a container's share.
    pub fn count(&mut self, event: &Event) {
        if let (Some(pod), Some(container), true) =
            (&event.sandbox.pod, &event.sandbox.container, event.is_violation())
            && let Some(pod) = self.known.get_mut(&pod.uid)
        {
            *pod.violations.entry(container.name.clone()).or_default() += event.count;
        }
    }
}

impl Enforcer {
    /// Takes those that the last daemon recorded and those that are listed now, and keeps any other that the
    /// kernel has. Call it before `take_over`, and `learn_pods` after.
    pub fn recall_pods(&mut self, own_namespace: &str, recorded: Vec<Pod>, listed: &[PodUpdate]) {
        let registered = self.registrations();
        self.pods.own_namespace = own_namespace.to_owned();
        self.pods.known.extend(recorded.into_iter().map(|pod| (pod.now.uid.clone(), pod)));
        for orphan in
            registered.iter().filter_map(|(name, policy)| Pod::orphan(&until_zero(name), until_zero(policy)))
        {
            self.pods.known.entry(orphan.now.uid.clone()).or_insert(orphan).confined_since =
                Some(Timestamp::MIN);
        }
        listed.iter().for_each(|news| self.pods.merge(news));
    }

    /// A static pod is never matched, since anyone who may make pods can forge the API server's copy of one.
    pub(super) fn placement<'a>(&self, selection: &'a Selection, pod: &Pod) -> Option<Placement<'a>> {
        place(selection, pod, &self.pods.own_namespace)
            .filter(|_| !pod.is_static && !self.is_own(&pod.now.uid))
    }

    /// The name of the policy that a pod should be under.
    pub fn policy_for(&self, uid: &str) -> Option<&str> {
        Some(&self.placement(&self.selection, self.pods.known.get(uid)?)?.policy.policy.name)
    }

    pub(super) fn pod_enrolments<'a>(
        &self,
        selection: &Selection,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> Registry {
        let entry = |pod: &Pod| -> Option<(String, Enrolment)> {
            Some((pod.now.uid.clone(), enrolment(selection, self.placement(selection, pod)?.policy)))
        };
        pods.filter_map(entry).collect()
    }

    /// Confines the pods that a policy matches. Returns whether any has come under another policy.
    pub fn learn_pods(&mut self, all: &[PodUpdate]) -> Result<bool, Error> {
        all.iter().for_each(|news| self.pods.merge(news));
        let mut changed =
            self.pod_enrolments(&self.selection, all.iter().map(|news| &self.pods.known[&news.pod.uid]));
        changed.retain(|uid, new| self.registry.get(uid) != Some(new));
        let has_changed = !changed.is_empty();
        self.register(changed)?;
        self.note_placements();
        all.iter().for_each(|news| self.review_runs(news));
        Ok(has_changed)
    }

    /// Call it once the kernel has them.
    pub(super) fn note_placements(&mut self) {
        let (mut known, mut held) = (std::mem::take(&mut self.pods.known), BTreeSet::new());
        for (uid, pod) in &mut known {
            let placement = self.placement(&self.selection, pod).filter(|_| self.registry.contains_key(uid));
            pod.confined_since =
                placement.as_ref().map(|_| pod.confined_since.unwrap_or_else(Timestamp::now));
            let Some(Placement { policy, has_moved, is_held }) = placement else { continue };
            let name = &policy.policy.name;
            if has_moved {
                tracing::info!("the pod {} is under policy {name}", Printable(&pod.now.to_string()));
                (pod.placed_by, pod.kept_under) = (Some(pod.now.labels.clone()), None);
            }
            if is_held && held.insert(uid.clone()) && !self.pods.held.contains(uid) {
                let message = format!(
                    "stays under policy {name}: its new labels lead to none that {name} names in handOverTo"
                );
                tracing::warn!("the pod {} {message}", Printable(&pod.now.to_string()));
                self.pods.notices.push(Notice { pod: pod.now.clone(), reason: "HandOverRefused", message });
            }
        }
        (self.pods.known, self.pods.held) = (known, held);
    }

    /// Reports the containers that came and went before the pod was confined, which the kernel never saw.
    fn review_runs(&mut self, news: &PodUpdate) {
        let Some(pod) = self.pods.known.get_mut(&news.pod.uid) else { return };
        let (booted, reviewed) = (agent_sys::booted_at(), pod.reviewed_until);
        pod.reviewed_until = news.runs.iter().map(|run| run.1).max().max(reviewed);
        let was_unguarded = |&&(start, end): &&(Timestamp, Timestamp)| {
            let began_before = |since| start + Duration::from_secs(1) <= since;
            Some(end) > reviewed && start >= booted && pod.confined_since.is_some_and(began_before)
        };
        let unguarded = news
            .runs
            .iter()
            .filter(was_unguarded)
            .map(|(start, end)| end.duration_since(*start).unsigned_abs());
        if let Some(longest) = unguarded.max()
            && let Some(policy) = self.policy_of_tenant(&news.pod.uid)
        {
            self.note_gap(SandboxRef::of_pod(&policy.policy.name, &news.pod), longest);
        }
    }

    /// A gate holds back a pod's containers, but not its pause container, which is none of the workload.
    pub(super) fn excuse_pause(&mut self, sandbox: &Cgroup, ran_unconfined: u64) -> Result<(), Error> {
        if let Some(uid) = discovery::pod_uid(&sandbox.path)
            && !self.pods.known.get(&uid).is_some_and(Pod::has_run_free)
            && let [only] = self.workload(&sandbox.path)?[..]
            && discovery::is_pause(only)
        {
            self.pods.known.entry(uid).and_modify(|pod| pod.excused = ran_unconfined);
        }
        Ok(())
    }

    /// Whether the kernel will confine the pod in a cgroup of this name.
    pub fn expects_pod_at(&self, uid: &str, cgroup: &str) -> bool {
        let name = cgroup.rsplit('/').next().unwrap_or_default();
        self.registry.contains_key(uid) && self.cgroup_names(uid).iter().any(|known| known == name)
    }

    /// Running pods that a policy matches, and that are in no sandbox.
    pub(super) fn stray_pods(&self, sandboxes: &[(Cgroup, &Compiled)]) -> Vec<NotCovered> {
        let confined =
            BTreeSet::from_iter(sandboxes.iter().filter_map(|found| discovery::pod_uid(&found.0.path)));
        let everything =
            std::cell::LazyCell::new(|| self.cgroups.tree(&Cgroup { id: 0, path: String::new() }));
        let stray = |pod: &Pod| {
            let policy = &place(&self.selection, pod, &self.pods.own_namespace)?.policy.policy.name;
            let is_own = |cgroup: &&Cgroup| {
                discovery::container_in_pod(&cgroup.path)
                    .is_some_and(|id| pod.running.iter().any(|own| own == id))
            };
            let free = everything.iter().filter(is_own).find(|cgroup| !self.is_sandboxed(&cgroup.path))?;
            let cause = match pod.is_static {
                true => "it is a static pod, which only a `cgroup` can match".to_owned(),
                false => format!("it runs in the cgroup {}, which is no sandbox", free.path),
            };
            Some(NotCovered { sandbox: SandboxRef::of_pod(policy, &pod.now), cause })
        };
        let is_in_doubt = |pod: &&Pod| {
            !pod.running.is_empty() && !confined.contains(&pod.now.uid) && !self.is_own(&pod.now.uid)
        };
        self.pods.known.values().filter(is_in_doubt).filter_map(stray).collect()
    }
}
