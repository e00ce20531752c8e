//! Keeps count of the sandboxes that ran before they were confined, and of how long.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{Enforcer, Error};
use crate::model::{Gap, GapTotals, Printable, SandboxRef};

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
        let mut late = Vec::new();
        for (cgroup, policy) in self.sandboxes() {
            let nanoseconds = self.state(cgroup.id)?.ran_unconfined;
            if nanoseconds > 0 {
                late.push((cgroup.id, self.reference(&cgroup, policy), Duration::from_nanos(nanoseconds)));
            }
        }
        let counted = std::mem::replace(&mut self.gaps.counted, late.iter().map(|found| found.0).collect());
        for (_, sandbox, unguarded) in late.into_iter().filter(|found| !counted.contains(&found.0)) {
            self.note_gap(sandbox, unguarded);
        }
        self.guard_gvisors()
    }

    pub fn note_gap(&mut self, sandbox: SandboxRef, unguarded: Duration) {
        let seconds = unguarded.as_secs_f64();
        tracing::warn!(
            "{} ran unguarded by policy {} for {seconds:.3} s",
            Printable(sandbox.title()),
            sandbox.policy
        );
        let totals = self.gaps.by_policy.entry(sandbox.policy.clone()).or_default();
        (totals.unguarded_starts, totals.unguarded_seconds) =
            (totals.unguarded_starts + 1, totals.unguarded_seconds + seconds);
        if self.gaps.recent.len() == REMEMBERED {
            self.gaps.recent.pop_front();
        }
        self.gaps.recent.push_back(Gap { sandbox, seconds });
    }
}
