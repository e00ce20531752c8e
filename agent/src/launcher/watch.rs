//! Follows the running command: shows refusals, and passes signals on.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use agent_dataplane::Cgroups;
use agent_sys::Arrival;
use anyhow::Result;
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};
use tokio::process::Child;

use super::{
    deadline::Deadline,
    guard::Guard,
    notices::Reporter,
    pause::Pause,
    signals::{KILLED_BY_SIGNAL, STOPPING, Signals},
};

/// As timeout(1) reports it.
const TIMED_OUT: u8 = 124;

/// Returns the exit code. The caller kills whatever is still running.
pub async fn until_end(
    mut child: Child,
    signals: &Signals,
    timeout: Option<Duration>,
    cgroups: &Cgroups,
    guard: &mut Guard,
    reporter: &mut Reporter,
) -> Result<u8> {
    let cgroup = guard.cgroup().to_owned();
    let deadline = Deadline::start(timeout, cgroups, &cgroup)?;
    let mut pause = None;
    loop {
        tokio::select! {
            // A CONT must be seen before the pause that it calls off, and a flood of events may delay nothing.
            biased;
            () = deadline.enforced() => return Ok(TIMED_OUT),
            status = child.wait(), if child.id().is_some() => {
                // After a timeout the other processes still have their grace.
                if !deadline.has_passed() {
                    return Ok(exit_code(status?));
                }
            }
            arrival = signals.0.next() => {
                let arrival = arrival?;
                if STOPPING.contains(&arrival.signal) {
                    pause = pause.or_else(|| Some(Pause::new(arrival.signal)));
                } else if arrival.signal == Signal::CONT {
                    pause = None;
                }
                pass_on(arrival, &child)?;
            }
            due = Pause::due(pause, cgroups, &cgroup) => {
                pause = None;
                due.take(signals, cgroups, &cgroup)?;
            }
            events = guard.next_events() => events.iter().for_each(|event| reporter.show(event)),
        }
    }
}

fn pass_on(Arrival { signal, is_from_kernel }: Arrival, child: &Child) -> Result<()> {
    let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) else { return Ok(()) };
    // A terminal sends these to the whole group. Its HUP may go to the session's leader alone.
    let has_it_already = is_from_kernel && signal != Signal::HUP && getpgid(Some(pid)) == Ok(getpgrp());
    if !has_it_already {
        kill_process(pid, signal)?;
    }
    Ok(())
}

fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| KILLED_BY_SIGNAL + status.signal().unwrap_or(0)) as u8
}
