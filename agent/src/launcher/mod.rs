//! `paddock run`: one command in a new sandbox, with each refusal on standard error.

mod calls;
mod environment;
mod grants;
mod guard;
mod limits;
mod mounts;
mod owners;
mod seccomp;
mod streams;
mod user;
mod watch;
mod width;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    process::Command,
};

use anyhow::{Context, Result};

use self::{
    environment::Environment, grants::Grants, guard::Guard, seccomp::Reach, user::User, watch::Signals,
};
pub use self::{
    environment::Variable,
    limits::{Cpus, Limits, Memory, parse_timeout},
    user::UserChoice,
};
use crate::{
    discovery::Cgroups,
    kernel::Requirement,
    model::{Event, Printable},
    policy::Policy,
    sys::{self, Confinement, StartError},
};

/// As shells report them.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The command, and what was asked of its sandbox besides the policy.
pub struct Job {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub user: Option<UserChoice>,
    pub variables: Vec<Variable>,
    pub writes_current_folder: bool,
    pub limits: Limits,
}

/// What is settled before the sandbox exists.
struct Plan {
    user: User,
    grants: Grants,
    reach: Reach,
}

/// Returns the command's exit code.
pub async fn run(mut policy: Policy, job: &Job) -> Result<u8> {
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    let current = env::current_dir().context("cannot find the current folder")?;
    let user = User::choose(job.user.as_ref(), &current)?;
    let grants = Grants::add_to(&mut policy, current, job.writes_current_folder, &user)?;
    let plan = Plan { user, grants, reach: Reach::of(&policy) };

    let (mut guard, variables) = Guard::start(policy).await?;
    let mut reporter = Reporter::default();
    let mut environment = Environment::basic(env::vars_os(), &plan.user.name, &plan.grants.home);
    variables.into_iter().for_each(|(name, value)| environment.set(name, value));
    let outcome = supervise(job, &plan, environment, &cgroups, &mut guard, &mut reporter).await;

    // Nothing that the command started may outlive its confinement.
    let emptied = cgroups.empty(guard.cgroup()).map_err(anyhow::Error::from);
    job.limits.report_kills(&cgroups, guard.cgroup());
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

/// `--env` has the last word over `environment`.
async fn supervise(
    job: &Job,
    plan: &Plan,
    mut environment: Environment,
    cgroups: &Cgroups,
    guard: &mut Guard,
    reporter: &mut Reporter,
) -> Result<u8> {
    let signals = Signals::catch()?;
    job.limits.apply(cgroups, guard.cgroup())?;
    let confinement = plan.confinement(cgroups, guard.cgroup())?;

    environment.apply(&job.variables);
    let mut command = Command::new(&job.program);
    command.args(&job.arguments).env_clear().envs(environment.variables());
    streams::share(&mut command, &plan.user);

    match sys::start_confined(command, confinement) {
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

impl Plan {
    fn confinement(&self, cgroups: &Cgroups, cgroup: &str) -> Result<Confinement> {
        let view = mounts::build(&self.grants, &self.user).context("cannot set up the sandbox's mounts")?;
        let bars_set_id = view.maps_owners || self.user.uid.is_root() || self.user.gid.is_root();
        Ok(Confinement {
            mount_namespace: view.namespace,
            folder: view.current,
            uid: self.user.uid,
            gid: self.user.gid,
            filters: self.reach.filters(bars_set_id).context("cannot build the seccomp filter")?,
            cgroup_procs: cgroups.entrance(cgroup)?,
        })
    }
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
        if event.is_violation() {
            self.shown += event.count;
            say(event);
        }
    }

    fn conclude(&self, violations: u64) {
        if violations > self.shown {
            say(format_args!("{} more violations came too fast to be shown", violations - self.shown));
        }
    }
}
