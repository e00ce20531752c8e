//! Follows the running command: shows refusals, passes signals on and keeps the time.

use std::{os::unix::process::ExitStatusExt, pin::pin, process::ExitStatus, time::Duration};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::Child,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{Reporter, guard::Guard, say};
use crate::{discovery::Cgroups, sys};

/// As timeout(1) and shells report them.
const TIMED_OUT: u8 = 124;
const KILLED_BY_SIGNAL: i32 = 128;
/// Between a timeout's TERM and its KILL.
const GRACE: Duration = Duration::from_secs(5);

pub struct Signals(mpsc::Receiver<Signal>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let (caught, receiver) = mpsc::channel(1);
        // A handler would end the ignoring, for the command too.
        for kind in [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2]
            .into_iter()
            .filter(|&kind| !sys::is_ignored(kind))
        {
            let (mut arrivals, caught) = (signal(SignalKind::from_raw(kind.as_raw()))?, caught.clone());
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() && caught.send(kind).await.is_ok() {}
            });
        }
        Ok(Self(receiver))
    }
}

/// Returns the exit code. The caller kills whatever is still running.
pub async fn until_end(
    mut child: Child,
    mut signals: Signals,
    timeout: Option<Duration>,
    cgroups: &Cgroups,
    guard: &mut Guard,
    reporter: &mut Reporter,
) -> Result<u8> {
    let timeout = timeout.unwrap_or(Duration::MAX);
    let mut alarm = pin!(tokio::time::sleep(timeout));
    loop {
        let received = tokio::select! {
            status = child.wait() => return Ok(exit_code(status?)),
            events = guard.next_events() => {
                events.iter().for_each(|event| reporter.show(event));
                continue;
            }
            () = &mut alarm => {
                say(format_args!("timed out after {timeout:?}"));
                ask_all_to_end(cgroups, guard.cgroup());
                return Ok(TIMED_OUT);
            }
            Some(received) = signals.0.recv() => received,
        };
        // A terminal sends these two to the command itself.
        let is_from_terminal = [Signal::INT, Signal::QUIT].contains(&received) && sys::is_in_foreground();
        if let Some(pid) = child.id().and_then(pid).filter(|_| !is_from_terminal) {
            kill_process(pid, received)?;
        }
    }
}

fn ask_all_to_end(cgroups: &Cgroups, cgroup: &str) {
    for pid in cgroups.processes(cgroup).into_iter().filter_map(pid) {
        // It may have ended since. One that is stopped must run to see the signal.
        let _ = kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT));
    }
    sys::wait_until(GRACE, || !cgroups.is_populated(cgroup));
}

fn pid(number: u32) -> Option<Pid> {
    Pid::from_raw(number.cast_signed())
}

fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| KILLED_BY_SIGNAL + status.signal().unwrap_or(0)) as u8
}
