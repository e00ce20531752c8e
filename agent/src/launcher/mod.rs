//! `paddock run`: one command in a new sandbox, with each refusal on standard error.

mod guard;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus},
};

use anyhow::Result;
use rustix::process::{Pid, Signal};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use self::guard::Guard;
use crate::{
    discovery::Cgroups,
    kernel::Requirement,
    model::{Event, Printable},
    policy::Policy,
    sys,
};

/// As shells report them.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY_SIGNAL: i32 = 128;

/// Returns the command's exit code.
pub async fn run(policy: Policy, program: &OsString, arguments: &[OsString]) -> Result<u8> {
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    let mut guard = Guard::start(policy).await?;
    let mut reporter = Reporter::default();

    let mut command = Command::new(program);
    command.args(arguments);
    let outcome = supervise(command, &cgroups, &mut guard, &mut reporter).await;

    // Nothing that the command started may outlive its confinement.
    let emptied = cgroups.empty(guard.cgroup()).map_err(anyhow::Error::from);
    let finished = match emptied {
        Ok(()) => guard.finish(&cgroups, |event| reporter.show(event)).await,
        Err(error) => Err(error.context("the sandbox stays confined")),
    };
    match finished {
        Ok(violations) => reporter.conclude(violations),
        Err(error) => say(format_args!("{error:#}")),
    }
    outcome
}

async fn supervise(
    mut command: Command,
    cgroups: &Cgroups,
    guard: &mut Guard,
    reporter: &mut Reporter,
) -> Result<u8> {
    let (caught, mut next_signal) = mpsc::channel(1);
    // A handler would end the ignoring, for the command too.
    for kind in [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT]
        .into_iter()
        .filter(|&kind| !sys::is_ignored(kind))
    {
        let (mut arrivals, caught) = (signal(SignalKind::from_raw(kind.as_raw()))?, caught.clone());
        tokio::spawn(
            async move { while arrivals.recv().await.is_some() && caught.send(kind).await.is_ok() {} },
        );
    }
    sys::join_cgroup_on_start(&mut command, cgroups.entrance(guard.cgroup())?);
    let program = command.get_program().to_string_lossy().into_owned();
    let mut child = match tokio::process::Command::from(command).spawn() {
        Ok(child) => child,
        Err(error) => {
            say(format_args!("cannot run {}: {error}", Printable(&program)));
            return Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE });
        }
    };
    loop {
        let received = tokio::select! {
            status = child.wait() => return Ok(exit_code(status?)),
            events = guard.next_events() => {
                events.iter().for_each(|event| reporter.show(event));
                continue;
            }
            Some(received) = next_signal.recv() => received,
        };
        // A terminal sends these two to the command itself.
        let is_from_terminal = [Signal::INT, Signal::QUIT].contains(&received) && sys::is_in_foreground();
        if let Some(pid) =
            child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())).filter(|_| !is_from_terminal)
        {
            rustix::process::kill_process(pid, received)?;
        }
    }
}

fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| KILLED_BY_SIGNAL + status.signal().unwrap_or(0)) as u8
}

/// One write, so that the command's own output cannot land inside the line.
fn say(message: impl std::fmt::Display) {
    // With standard error closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("paddock: {message}\n").as_bytes());
}

#[derive(Default)]
struct Reporter {
    shown: u64,
}

impl Reporter {
    fn show(&mut self, event: &Event) {
        self.shown += event.count;
        say(event);
    }

    fn conclude(&self, violations: u64) {
        if violations > self.shown {
            say(format_args!("{} more violations came too fast to be shown", violations - self.shown));
        }
    }
}
