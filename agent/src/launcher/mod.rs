//! `paddock run`: runs one command in a new sandbox, and prints each violation on standard error.

mod allowed_syscalls;
mod broad_directories;
mod copies;
mod deadline;
mod enforcer;
mod environment;
mod git;
mod grants;
mod home;
mod idmap;
mod installs;
mod job_control;
mod limits;
mod mounts;
mod notices;
mod plan;
mod profiles;
mod seccomp;
mod signals;
mod streams;
mod symlinks;
mod tools;
mod user;
mod watch;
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
    deadline::GRACE_PERIOD,
    enforcer::Enforcer,
    environment::Environment,
    notices::{Reporter, notice},
    plan::Plan,
    signals::Signals,
    workspace::Workspace,
};
pub use self::{
    environment::Variable,
    limits::{Cpus, Limits, Memory, parse_timeout},
    symlinks::ResolvedPath,
    user::UserChoice,
};
use agent_api::{Mode, Printable};
use agent_dataplane::{Cgroups, Requirement};
use agent_policy::Policy;
use agent_proxy::UpstreamProxy;
use agent_sys::{self, StartError};

/// The exit codes that shells use for these failures.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// Long enough to flush standard error, provided that something is reading it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The command to run, and the options for its sandbox other than the policy.
pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub user: Option<UserChoice>,
    pub variables: Vec<Variable>,
    pub policy_file: Option<ResolvedPath>,
    pub current_directory: ResolvedPath,
    pub writes_current_directory: bool,
    pub limits: Limits,
    pub upstream_proxy: Option<UpstreamProxy>,
}

/// Returns the command's exit code.
pub async fn run(policy: Policy, job: &Job) -> Result<u8> {
    // Catch signals before creating anything that would need cleaning up.
    let signals = Signals::catch()?;
    let began = Instant::now();
    let outcome = confine(policy, job, &signals).await;

    signals.release_stops()?;
    let time_left = job.limits.timeout.map_or(Duration::MAX, |all| all.saturating_sub(began.elapsed()));
    notices::flush(FLUSH_TIMEOUT).await;
    tokio::select! {
        () = notices::flush(time_left.max(GRACE_PERIOD)) => {}
        _ = signals.interrupted() => {}
    }
    outcome
}

async fn confine(mut policy: Policy, job: &Job, signals: &Signals) -> Result<u8> {
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    let plan = Plan::make(&mut policy, job)?;
    let mut environment = plan.environment()?;
    let max_tasks = (policy.modes.process == Mode::Enforce)
        .then(|| u64::from(policy.process.thread_limit()) + 2 * u64::from(policy.process.max_processes));

    // A signal can cancel only the wait for the daemon, which then cleans up.
    let started = tokio::select! {
        started = Enforcer::start(policy, job.upstream_proxy.as_ref(), &cgroups) => started,
        code = signals.interrupted() => return Ok(code?),
    };
    let (mut enforcer, variables) = match started {
        Ok(started) => started,
        // A signal makes the BPF verifier fail, so report the signal and not that error.
        Err(error) => return signals.interruption().ok_or(error),
    };
    let mut reporter = Reporter::default();
    variables.into_iter().for_each(|(name, value)| environment.set(name, value));
    let outcome = match job.limits.apply(&cgroups, enforcer.cgroup(), max_tasks) {
        Ok(()) => supervise(job, &plan, environment, signals, &cgroups, &mut enforcer, &mut reporter).await,
        Err(error) => Err(error),
    };

    // Nothing that the command started may outlive its confinement.
    let emptied = cgroups.kill_and_wait(enforcer.cgroup()).map_err(anyhow::Error::from);
    job.limits.report_kills(&cgroups, enforcer.cgroup());
    let finished = match emptied {
        Ok(()) => enforcer.finish(&cgroups, |event| reporter.show(event)).await,
        Err(error) => Err(error.context("the sandbox stays confined")),
    };
    match finished {
        Ok(violations) => reporter.finish(violations, matches!(outcome, Ok(0))),
        Err(error) => {
            reporter.finish(0, true);
            notice(format_args!("{error:#}"));
        }
    }
    drop(plan.profiles);
    list_leftovers(plan.workspace, signals, job.limits.timeout.is_some()).await;
    outcome
}

/// Lists the files that the run left and that programs outside would execute. A large write root on a slow disk can
/// take minutes, so a signal ends the search. It is also time-limited if the run has a timeout.
async fn list_leftovers(workspace: Workspace, signals: &Signals, has_timeout: bool) {
    let (sender, leftovers) = oneshot::channel();
    // Not a Tokio blocking thread, because the process would wait for that at exit.
    let _ = thread::Builder::new().spawn(move || sender.send(workspace.leftovers()));
    let leftovers = tokio::select! {
        leftovers = leftovers => leftovers.ok(),
        _ = signals.interrupted() => None,
        () = tokio::time::sleep(4 * GRACE_PERIOD), if has_timeout => None,
    };
    let cut_short = || vec!["the search for new repositories and start-up files was cut short".to_owned()];
    notices::list_leftovers(&leftovers.unwrap_or_else(cut_short));
}

/// Starts the command and waits for it. `--env` overrides `environment`.
async fn supervise(
    job: &Job,
    plan: &Plan,
    mut environment: Environment,
    signals: &Signals,
    cgroups: &Cgroups,
    enforcer: &mut Enforcer,
    reporter: &mut Reporter,
) -> Result<u8> {
    let confinement = plan.confinement(cgroups, enforcer.cgroup(), job.limits.tmpfs_bytes())?;

    environment.apply(&job.variables);
    let mut command = Command::new(&job.program);
    command.args(&job.arguments).env_clear().envs(environment.variables());
    streams::share(&mut command, &plan.user);

    // The notices come before the command's own output.
    notices::flush(FLUSH_TIMEOUT).await;
    if let Some(code) = signals.interruption() {
        return Ok(code);
    }
    signals.catch_stops()?;
    match agent_sys::start_confined(command, confinement) {
        Ok(child) => watch::until_exit(child, signals, job.limits.timeout, cgroups, enforcer, reporter).await,
        Err(StartError::Exec(mut error)) => {
            // A `PATH` search also fails with EACCES if it merely passed a directory that the user cannot enter.
            if error.kind() == io::ErrorKind::PermissionDenied && environment.path_lacks(&job.program) {
                error = rustix::io::Errno::NOENT.into();
            }
            notice(format_args!("cannot run {}: {error}", Printable(&job.program.to_string_lossy())));
            Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
        Err(error) => Err(error.into()),
    }
}
