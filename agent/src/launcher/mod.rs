//! `paddock run`: one command in a new sandbox, with each refusal on standard error.

mod calls;
mod copies;
mod deadline;
mod environment;
mod git;
mod grants;
mod guard;
mod home;
mod limits;
mod links;
mod mounts;
mod notices;
mod owners;
mod pause;
mod plan;
mod seccomp;
mod signals;
mod streams;
mod tools;
mod user;
mod watch;
mod width;
mod workspace;

use std::{
    ffi::OsString,
    io,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::oneshot;

use self::{
    deadline::GRACE,
    environment::Environment,
    guard::Guard,
    notices::{Reporter, say},
    plan::Plan,
    signals::Signals,
    workspace::Workspace,
};
pub use self::{
    environment::Variable,
    limits::{Cpus, Limits, Memory, parse_timeout},
    links::Route,
    user::UserChoice,
};
use agent_api::{Mode, Printable};
use agent_dataplane::{Cgroups, Requirement};
use agent_policy::Policy;
use agent_sys::{self, StartError};

/// As shells report them.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// Enough to write to a standard error that somebody reads.
const MOMENT: Duration = Duration::from_secs(1);

/// The command, and what was asked of its sandbox besides the policy.
pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub user: Option<UserChoice>,
    pub variables: Vec<Variable>,
    pub policy_file: Option<Route>,
    pub current_folder: Route,
    pub writes_current_folder: bool,
    pub limits: Limits,
}

/// Returns the command's exit code.
pub async fn run(policy: Policy, job: &Job) -> Result<u8> {
    // Before there is anything to leave behind.
    let signals = Signals::catch()?;
    let began = Instant::now();
    let outcome = confine(policy, job, &signals).await;

    signals.release_stops()?;
    let time_left = job.limits.timeout.map_or(Duration::MAX, |all| all.saturating_sub(began.elapsed()));
    notices::flush(MOMENT).await;
    tokio::select! {
        () = notices::flush(time_left.max(GRACE)) => {}
        _ = signals.interrupted() => {}
    }
    outcome
}

async fn confine(mut policy: Policy, job: &Job, signals: &Signals) -> Result<u8> {
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    let plan = Plan::make(&mut policy, job)?;
    let mut environment = plan.environment()?;
    let most_tasks = (policy.modes.process == Mode::Enforce)
        .then(|| u64::from(policy.process.thread_limit()) + 2 * u64::from(policy.process.max_processes));

    // Only the wait for a daemon can be cut short, and the daemon tidies up after that.
    let started = tokio::select! {
        started = Guard::start(policy, &cgroups) => started,
        code = signals.interrupted() => return Ok(code?),
    };
    let (mut guard, variables) = match started {
        Ok(started) => started,
        // A signal makes the verifier give up.
        Err(error) => return signals.interruption().ok_or(error),
    };
    let mut reporter = Reporter::default();
    variables.into_iter().for_each(|(name, value)| environment.set(name, value));
    let outcome = match job.limits.apply(&cgroups, guard.cgroup(), most_tasks) {
        Ok(()) => supervise(job, &plan, environment, signals, &cgroups, &mut guard, &mut reporter).await,
        Err(error) => Err(error),
    };

    // Nothing that the command started may outlive its confinement.
    let emptied = cgroups.empty(guard.cgroup()).map_err(anyhow::Error::from);
    job.limits.report_kills(&cgroups, guard.cgroup());
    let finished = match emptied {
        Ok(()) => guard.finish(&cgroups, |event| reporter.show(event)).await,
        Err(error) => Err(error.context("the sandbox stays confined")),
    };
    match finished {
        Ok(violations) => reporter.conclude(violations, matches!(outcome, Ok(0))),
        Err(error) => say(format_args!("{error:#}")),
    }
    list_leftovers(plan.workspace, signals, job.limits.timeout.is_some()).await;
    outcome
}

/// A wide root on a slow disk can take minutes, so a signal ends the search. A run with a timeout bounds it too.
async fn list_leftovers(workspace: Workspace, signals: &Signals, has_timeout: bool) {
    let (sender, leftovers) = oneshot::channel();
    // Not one of the runtime's threads, for which the exit would wait.
    let _ = thread::Builder::new().spawn(move || sender.send(workspace.leftovers()));
    let leftovers = tokio::select! {
        leftovers = leftovers => leftovers.ok(),
        _ = signals.interrupted() => None,
        () = tokio::time::sleep(4 * GRACE), if has_timeout => None,
    };
    let cut_short = || vec!["the search for new repositories and start-up files was cut short".to_owned()];
    notices::list_leftovers(&leftovers.unwrap_or_else(cut_short));
}

/// `--env` has the last word over `environment`.
async fn supervise(
    job: &Job,
    plan: &Plan,
    mut environment: Environment,
    signals: &Signals,
    cgroups: &Cgroups,
    guard: &mut Guard,
    reporter: &mut Reporter,
) -> Result<u8> {
    let confinement = plan.confinement(cgroups, guard.cgroup(), job.limits.tmpfs_bytes())?;

    environment.apply(&job.variables);
    let mut command = Command::new(&job.program);
    command.args(&job.arguments).env_clear().envs(environment.variables());
    streams::share(&mut command, &plan.user);

    // The notices come before the command's own output.
    notices::flush(MOMENT).await;
    if let Some(code) = signals.interruption() {
        return Ok(code);
    }
    signals.catch_stops()?;
    match agent_sys::start_confined(command, confinement) {
        Ok(child) => watch::until_end(child, signals, job.limits.timeout, cgroups, guard, reporter).await,
        Err(StartError::Exec(mut error)) => {
            // A search also ends in EACCES if it only came by a folder that the user cannot enter.
            if error.kind() == io::ErrorKind::PermissionDenied && environment.path_lacks(&job.program) {
                error = rustix::io::Errno::NOENT.into();
            }
            say(format_args!("cannot run {}: {error}", Printable(&job.program.to_string_lossy())));
            Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
        Err(error) => Err(error.into()),
    }
}
