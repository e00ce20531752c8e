//! Finds the runs of containers that ended without ever being confined, which the kernel never saw.

use std::{collections::HashMap, sync::Arc, time::Duration};

use agent_api::SandboxRef;
use jiff::Timestamp;
use tokio::{
    sync::mpsc,
    time::{Instant, interval},
};

use crate::{events::Events, reconciler::Reconciler};

/// An engine's socket may be away for a while, and tell of a container afterwards.
const UNKNOWN_KEPT: Duration = Duration::from_secs(3600);
const TIDY_EVERY: Duration = Duration::from_secs(60);

pub enum Step {
    Registered(Timestamp),
    Started(Timestamp),
    Died(Timestamp),
}

struct History {
    began: Instant,
    started: Option<Timestamp>,
    /// `None` once no run can have come before it.
    registered: Option<Timestamp>,
    /// Runs that the kernel saw begin confined, and whose end has not been told.
    births: u32,
}

impl Default for History {
    fn default() -> Self {
        Self { began: Instant::now(), started: None, registered: None, births: 0 }
    }
}

impl History {
    /// Gives how long the run took, if nothing confined it. An engine tells of an end a little late.
    fn end(&mut self, time: Timestamp, was_caught: bool) -> Option<Duration> {
        let (started, was_born_confined) = (self.started.take(), self.births > 0);
        self.births = self.births.saturating_sub(1);
        let is_last_in_doubt = time >= self.registered?;
        if is_last_in_doubt {
            self.registered = None;
        }
        let was_confined = was_born_confined || (is_last_in_doubt && was_caught);
        (!was_confined).then(|| time.duration_since(started.unwrap_or(time)).unsigned_abs())
    }
}

/// Starts a task of its own, as it waits for the reconciler and the ring buffer, which no registration may.
pub fn follow(reconciler: Arc<Reconciler>, events: Events) -> mpsc::UnboundedSender<(String, Step)> {
    let (sender, mut steps) = mpsc::unbounded_channel::<(String, Step)>();
    crate::worker::spawn_vital(async move {
        let (mut all, mut tidy) = (HashMap::<String, History>::new(), interval(TIDY_EVERY));
        loop {
            let step = tokio::select! {
                Some(step) = steps.recv() => Some(step),
                _ = tidy.tick() => None,
            };
            if matches!(step, None | Some((_, Step::Died(_)))) {
                let (Ok(()), Ok(births)) = (reconciler.settled().await, events.take_container_births().await)
                else {
                    return;
                };
                births.into_iter().for_each(|id| all.entry(id).or_default().births += 1);
            }
            let state = reconciler.state();
            let Some((id, step)) = step else {
                all.retain(|id, history| {
                    state.workloads.containers.contains_key(id) || history.began.elapsed() < UNKNOWN_KEPT
                });
                continue;
            };
            let history = all.entry(id.clone()).or_default();
            match step {
                Step::Registered(time) => history.registered = Some(time),
                Step::Started(time) => history.started = Some(time),
                Step::Died(time) => {
                    let was_caught =
                        state.workloads.containers.get(&id).is_some_and(|container| container.was_caught);
                    if let Some((span, policy)) = history.end(time, was_caught).zip(state.policy_for(&id)) {
                        let sandbox = SandboxRef::without_cgroup(
                            &policy.policy.name,
                            state.workloads.container_ref(&id),
                        );
                        reconciler.record_unconfined_start(sandbox, span);
                    }
                }
            }
        }
    });
    sender
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Registers at second 10, and gives the unconfined seconds of each run.
    fn gaps(was_caught: bool, births: u32, runs: &[(i64, i64)]) -> Vec<Option<u64>> {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut history = History { births, registered: Some(at(10)), ..History::default() };
        let run = |&(start, end): &(i64, i64)| {
            history.started = Some(at(start));
            history.end(at(end), was_caught).map(|gap| gap.as_secs())
        };
        runs.iter().map(run).collect()
    }

    #[test]
    fn each_run_that_ended_before_the_registration_is_reported() {
        assert_eq!(gaps(true, 0, &[(1, 3), (4, 7), (8, 20), (21, 22)]), [Some(2), Some(3), None, None]);
        assert_eq!(gaps(false, 0, &[(9, 11), (21, 22)]), [Some(2), None]);
    }

    #[test]
    fn none_is_that_was_born_confined() {
        assert_eq!(gaps(false, 1, &[(11, 12)]), [None]);
        assert_eq!(gaps(false, 2, &[(1, 3), (4, 7)]), [None, None]);
    }
}
