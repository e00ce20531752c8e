//! A job-control stop. A process can ignore one or leave the job, so the whole sandbox is frozen for it.

use std::time::{Duration, Instant};

use agent_common::sandbox::restraint::FROZEN;
use agent_dataplane::{Cgroup, CgroupTree, Cgroups, Pins};
use agent_sys::ProcessStatus;
use anyhow::Result;
use rustix::process::Signal;

use super::signals::Signals;

/// An editor puts the terminal right before it stops itself. Frozen halfway, it would stop after `fg`.
const TIME_TO_STOP: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// One that was asked for, and that a CONT can still call off.
#[derive(Clone, Copy)]
pub struct Pause {
    signal: Signal,
    asked: Instant,
}

impl Pause {
    pub fn new(signal: Signal) -> Self {
        Self { signal, asked: Instant::now() }
    }

    /// Safe to cancel. Without a pause it never returns.
    pub async fn due(pause: Option<Self>, cgroups: &Cgroups, cgroup: &str) -> Self {
        let Some(pause) = pause else { return std::future::pending().await };
        while pause.asked.elapsed() < TIME_TO_STOP {
            tokio::time::sleep(LOOK_EVERY).await;
            if cgroups.processes(cgroup).into_iter().all(is_stopped) {
                break;
            }
        }
        pause
    }

    /// Returns when the launcher is continued.
    pub fn take(self, signals: &Signals, cgroups: &Cgroups, cgroup: &str) -> Result<()> {
        cgroups.set_frozen(cgroup, true)?;
        signals.0.yield_to(self.signal)?;
        // What a response has frozen, only `release` thaws.
        let is_held =
            |cgroup: Cgroup| Pins::sets().iter().any(|set| set.restraints_of(cgroup.id) & FROZEN != 0);
        if cgroups.get(cgroup)?.is_some_and(is_held) {
            Ok(())
        } else {
            Ok(cgroups.set_frozen(cgroup, false)?)
        }
    }
}

fn is_stopped(pid: u32) -> bool {
    ProcessStatus::of(pid).is_some_and(|status| status.is_stopped)
}
