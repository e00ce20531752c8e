//! Keeps count of the sandboxes that ran before they were confined, and of how long.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use agent_api::{Gap, GapTotals, Printable, SandboxRef};
use jiff::Timestamp;

use super::{Enforcer, Error, Notice};
use crate::discovery::Cgroup;

const REMEMBERED: usize = 100;

#[derive(Default)]
pub struct Gaps {
    pub by_policy: BTreeMap<String, GapTotals>,
    pub recent: VecDeque<Gap>,
    /// The live sandboxes that have been counted.
    counted: BTreeSet<u64>,
}

impl Enforcer {
    /// Finishes confining sandboxes that were enrolled while they existed.
    pub(super) fn adopt(&mut self) -> Result<(), Error> {
        self.set.take_census()?;
        let sandboxes =
            self.sandboxes().into_iter().map(|(cgroup, policy)| (self.reference(&cgroup, policy), cgroup));
        let mut late = Vec::new();
        for (sandbox, cgroup) in Vec::from_iter(sandboxes) {
            let measured = self.state(cgroup.id)?.ran_unconfined;
            if measured > 0 && !self.gaps.counted.contains(&cgroup.id) {
                self.excuse_pause(&cgroup, measured)?;
            }
            // If an excused pod turns out to have run, the review of its containers counts that.
            let is_excused = self.pods.at(&cgroup.path).is_some_and(|pod| pod.excused == measured);
            late.extend((measured > 0 && !is_excused).then_some((
                cgroup.id,
                sandbox,
                Duration::from_nanos(measured),
            )));
        }
        let counted = std::mem::replace(&mut self.gaps.counted, late.iter().map(|found| found.0).collect());
        for (_, sandbox, unguarded) in late.into_iter().filter(|found| !counted.contains(&found.0)) {
            self.note_gap(sandbox, unguarded);
        }
        self.guard_gvisors()
    }

    /// Takes what the kernel measured.
    pub(super) fn unguarded(&self, sandbox: &Cgroup, nanoseconds: u64) -> Duration {
        let is_excused =
            self.pods.at(&sandbox.path).is_some_and(|pod| pod.excused == nanoseconds && !pod.has_run_free());
        Duration::from_nanos(if is_excused { 0 } else { nanoseconds })
    }

    pub fn note_gap(&mut self, sandbox: SandboxRef, unguarded: Duration) {
        let seconds = unguarded.as_secs_f64();
        tracing::warn!(
            "{} ran unguarded by policy {} for {seconds:.3} s",
            Printable(&sandbox.title()),
            sandbox.policy
        );
        if let Some(pod) = sandbox.pod.as_ref().and_then(|pod| self.pods.known.get_mut(&pod.uid)) {
            // So that the end of the same run is no second gap.
            (pod.confined_since, pod.ran_free_at) = (Some(Timestamp::MIN), Some(Timestamp::now()));
            let message = format!("ran for {seconds:.3} s before policy {} confined it", sandbox.policy);
            self.pods.notices.push(Notice { pod: pod.now.clone(), reason: "NotGated", message });
        }
        let totals = self.gaps.by_policy.entry(sandbox.policy.clone()).or_default();
        (totals.unguarded_starts, totals.unguarded_seconds) =
            (totals.unguarded_starts + 1, totals.unguarded_seconds + seconds);
        if self.gaps.recent.len() == REMEMBERED {
            self.gaps.recent.pop_front();
        }
        self.gaps.recent.push_back(Gap { sandbox, seconds });
    }
}
