//! How the sources update the store of workloads. A workload's cgroup names are written to the kernel at once, on the
//! caller's thread.

use std::time::{Duration, Instant};

use agent_api::Printable;
use agent_common::{limits, sandbox::Enrolment};
use agent_dataplane::Key;
use agent_kubernetes::PodUpdate;
use jiff::Timestamp;

use super::{Pending, PodNotice, Reconciler, Result, plan, scan};
use crate::workloads::{Placement, Workloads};

/// How long a removed workload is remembered: long enough for its last events, and for duplicate notifications about
/// it.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(60);

impl Reconciler {
    /// Changes the workloads without writing to the kernel. The change must not affect which policy matches a
    /// workload.
    pub fn annotate<T>(&self, change: impl FnOnce(&mut Workloads) -> T) -> T {
        self.change(|state| change(&mut state.workloads))
    }

    /// Changes what is known of one container or pod, and registers it if a policy matches. The worker retries a failure.
    pub fn update(&self, id: &str, change: impl FnOnce(&mut Workloads)) {
        let mut pending = self.pending.lock();
        let pid = || self.read(|state| state.workloads.containers.get(id)?.pid);
        let earlier_pid = pid();
        self.annotate(change);
        if pid().is_some_and(|pid| Some(pid) != earlier_pid) {
            pending.started.insert(id.to_owned());
            self.wake();
        }
        if let Err(error) = self.register(&mut pending, id) {
            tracing::error!("{id} is NOT confined yet: {error}");
        }
    }

    /// Like `update`, for one item of a listing, which may be larger than the kernel's maps. It leaves the writing to
    /// `register_listed`.
    pub fn update_listed(&self, id: &str, change: impl FnOnce(&mut Workloads)) {
        let mut pending = self.pending.lock();
        self.annotate(change);
        pending.unsearched.insert(id.to_owned());
    }

    pub fn register_listed(&self) -> impl Future<Output = Result<()>> + use<> {
        self.pending.lock().needs_resync = true;
        self.settled()
    }

    pub fn update_pod(&self, update: &PodUpdate) {
        self.update(&update.pod.uid, |workloads| workloads.merge_pod(update));
        self.review_pause_container(update);
        self.review_ended_containers(update);
        // The worker saves the pods.
        self.wake();
    }

    /// Writes an entry that the current state requires. Returns whether that changed the map.
    pub(super) fn write_now(
        &self,
        pending: &mut Pending,
        key: Key,
        wanted: Option<Enrolment>,
    ) -> Result<bool> {
        let outcome = self.write(pending, &key, wanted);
        pending.newer.insert(key);
        if outcome.is_err() {
            pending.needs_resync = true;
            self.wake();
        }
        outcome
    }

    pub(super) fn register(&self, pending: &mut Pending, id: &str) -> Result<()> {
        let state = self.state();
        let wanted = plan::of_workload(&state, id).filter(|_| self.dataplane.cannot_enforce().is_none());
        let Some(enrolment) = wanted else { return Ok(()) };
        for name in state.cgroup_names(id) {
            if self.write_now(pending, Key::Selector(name), Some(enrolment))?
                && pending.unsearched.insert(id.to_owned())
            {
                pending.needs_resync |=
                    state.workloads.containers.size() + state.workloads.pods.size() > limits::CONTAINERS;
                self.wake();
            }
        }
        self.record_placement(id);
        Ok(())
    }

    pub(super) fn mark_found_live(&self, id: &str) {
        self.annotate(|workloads| {
            workloads.containers.get_mut(id).map(|container| container.was_found_live = true)
        });
    }

    /// Remembers the labels by which a pod got its current policy, because later labels must not release it.
    pub(super) fn record_placement(&self, uid: &str) {
        let state = self.state();
        let Some(before) = state.workloads.pods.get(uid) else { return };
        let (placement, mut pod) = (state.placement(before), before.clone());
        pod.confined_since = placement.as_ref().map(|_| pod.confined_since.unwrap_or_else(Timestamp::now));
        pod.is_held = placement.as_ref().is_some_and(|placement| placement.is_held);
        if let Some(Placement { policy, has_moved, .. }) = placement {
            let (name, title) = (&policy.policy.name, pod.now.to_string());
            if has_moved {
                tracing::info!("the pod {} is under policy {name}", Printable(&title));
                (pod.placed_by, pod.kept_under) = (Some(pod.now.labels.clone()), None);
            }
            if pod.is_held && !before.is_held {
                let message = format!(
                    "stays under policy {name}: its new labels match no policy that {name} lists in handOverTo"
                );
                tracing::warn!("the pod {} {message}", Printable(&title));
                let _ = self.pod_notices.send(PodNotice {
                    pod: pod.now.clone(),
                    reason: "HandOverRefused",
                    message,
                });
            }
        }
        if pod != *before {
            self.annotate(|workloads| {
                workloads.pods.get_mut(uid).map(|stored| {
                    (stored.placed_by, stored.kept_under, stored.is_held) =
                        (pod.placed_by, pod.kept_under, pod.is_held);
                    stored.confined_since =
                        pod.confined_since.map(|since| stored.confined_since.unwrap_or(since));
                })
            });
        }
    }

    /// Forgets the workloads that were removed a while ago, and returns their ids. One that still has processes is
    /// kept, whatever its source says.
    pub(super) fn forget_removed(&self, now: Instant) -> Result<Vec<String>> {
        let is_due = |workloads: &Workloads, id: &str| {
            workloads.removed.get(id).is_some_and(|&at| now > at + KEPT_AFTER_REMOVAL)
        };
        let (cgroups, workloads) = (self.dataplane.cgroups(), self.state().workloads);
        let mut due = std::collections::BTreeSet::from_iter(
            workloads.removed.keys().filter(|id| is_due(&workloads, id)).cloned(),
        );
        let found =
            if due.is_empty() { Vec::new() } else { scan::cgroups_of(cgroups, |id| due.contains(id))? };
        for (id, _) in found.into_iter().filter(|(_, cgroup)| cgroups.is_populated(&cgroup.path)) {
            due.remove(&id);
            self.annotate(|workloads| workloads.removed.get_mut(&id).map(|at| *at = now));
        }
        let mut forgotten = Vec::new();
        for id in due {
            let (mut pending, state) = (self.pending.lock(), self.state());
            if is_due(&state.workloads, &id) {
                self.annotate(|it| {
                    [it.containers.remove_mut(&id), it.pods.remove_mut(&id), it.removed.remove_mut(&id)]
                });
                // A failure is ignored here, because it triggers a resync.
                state
                    .cgroup_names(&id)
                    .into_iter()
                    .for_each(|name| _ = self.write_now(&mut pending, Key::Selector(name), None));
                forgotten.push(id);
            }
        }
        Ok(forgotten)
    }
}
