//! Keeps a secret current by running a command.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use agent_policy::{Compiled, SecretCommand};
use agent_proxy::SecretText;
use agent_sys::{lock, time_since_boot};
use tokio::{sync::Semaphore, task::spawn_blocking, time::sleep};

use super::{cache::Cache, env_file, error_output::ErrorOutput, process::Process};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How many different commands start at once.
const SLOTS: usize = 4;
/// A run gives up its slot after this long, so that commands that hang do not hold up the others.
const SLOT_TIME: Duration = Duration::from_secs(2);
/// The time between two attempts doubles from the first of these to the second while a command fails.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(10);
/// How soon after a failure a request that found no value may cause another attempt.
const RETRY_ON_DEMAND: Duration = Duration::from_secs(5);
/// Timers stop while the host is suspended, but tokens go on expiring. So a long sleep checks the clock this often.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

type PoliciesInForce = Box<dyn Fn() -> Vec<Arc<Compiled>> + Send + Sync>;

/// One command, as each policy names it. They differ only in their `refresh` and their policy file.
pub type Mentions = Arc<Mutex<Vec<SecretCommand>>>;

pub struct Runner {
    /// The commands' home and working directory.
    home: PathBuf,
    in_force: PoliciesInForce,
    slots: Semaphore,
    pub timeout: Duration,
    /// Whether this process lives on after a failure, so that someone can read the command's standard error.
    pub keeps_errors: bool,
}

impl Runner {
    pub fn new(home: PathBuf, in_force: PoliciesInForce) -> Self {
        let home = std::path::absolute(&home).unwrap_or(home);
        Self { home, in_force, slots: Semaphore::new(SLOTS), timeout: TIMEOUT, keeps_errors: true }
    }

    pub fn policies_in_force(&self) -> Vec<Arc<Compiled>> {
        (self.in_force)()
    }

    pub async fn keep_current(self: Arc<Self>, mentions: Mentions, cache: &Cache) {
        let (mut errors, mut retry) = (ErrorOutput::default(), None::<Duration>);
        loop {
            let current = lock(&mentions).clone();
            retry = match self.run(current, &mut errors).await {
                Ok(value) => {
                    cache.store(value);
                    None
                }
                Err(cause) => {
                    cache.fail(cause);
                    Some(retry.map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last)))
                }
            };
            // A reload may change `refresh` during the pause.
            let pause =
                || lock(&mentions).iter().map(|it| it.refresh).chain(retry).min().unwrap_or(LONGEST_RETRY);
            let on_demand = async {
                sleep(RETRY_ON_DEMAND).await;
                cache.missed.notified().await;
            };
            tokio::select! {
                () = sleep_through_suspend(pause) => {}
                () = cache.refresh.notified() => {}
                () = on_demand, if !cache.health().0 => {}
            }
        }
    }

    /// Runs the command once. An error never quotes its arguments or its output.
    pub async fn run(
        self: &Arc<Self>,
        mentions: Vec<SecretCommand>,
        errors: &mut ErrorOutput,
    ) -> Result<SecretText, String> {
        let slot = self.slots.acquire().await;
        let (this, program) =
            (Arc::clone(self), mentions.first().map_or("", SecretCommand::program).to_owned());
        let process =
            spawn_blocking(move || this.start(&mentions)).await.map_err(|error| error.to_string())??;
        let yield_slot = async move {
            sleep(SLOT_TIME).await;
            drop(slot);
            std::future::pending().await
        };
        let (outcome, text) = tokio::select! {
            ended = process.finish(self.timeout, SecretText::MAX_BYTES) => ended,
            never = yield_slot => never,
        };
        let outcome =
            outcome.map_err(|failure| format!("the command {program} {failure}")).and_then(|output| {
                SecretText::parse(&output)
                    .map_err(|defect| format!("cannot use the output of the command {program}: {defect}"))
            });
        match outcome {
            Err(cause) if !text.is_empty() => Err(match self.keeps_errors.then(|| errors.keep(&text)) {
                Some(Ok(file)) => format!("{cause}; its standard error is in {file:?}"),
                Some(Err(error)) => format!("{cause}; its standard error is lost: {error}"),
                None => {
                    format!("{cause}; its standard error may quote a secret, so only the daemon keeps it")
                }
            }),
            outcome => {
                *errors = ErrorOutput::default();
                outcome
            }
        }
    }

    fn start(&self, mentions: &[SecretCommand]) -> Result<Process, String> {
        let in_force = self.policies_in_force();
        let authorise = |command: &SecretCommand| command.authorise(in_force.iter().map(Arc::as_ref));
        // Each policy gets the output, so each one must be allowed to run the command.
        let (command, others) = mentions.split_first().ok_or("no policy names the command")?;
        others.iter().try_for_each(|other| authorise(other).map(drop))?;
        let program = authorise(command)?;
        let (home, temporary) = (&self.home, self.home.join("tmp"));
        // A tool's configuration can name other programs to run.
        agent_sys::check_root_only(&temporary).map_err(|cause| {
            format!("only root may be able to change the command's home {home:?}, but {cause}")
        })?;
        agent_sys::create_private_directory(&temporary).map_err(|error| error.to_string())?;
        let variables =
            command.env_file.as_ref().map(|file| env_file::read(file.to_string().as_ref())).transpose()?;

        let mut child = Command::new(&program);
        child.args(command.arguments.iter().skip(1)).current_dir(home);
        child.env_clear().env("PATH", agent_policy::search_path()).env("HOME", home).env("TMPDIR", temporary);
        child
            .envs([("USER", "root"), ("LOGNAME", "root"), ("LANG", "C.UTF-8")])
            .envs(variables.unwrap_or_default());
        child.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        agent_sys::isolate_helper(&mut child);
        let spawned = tokio::process::Command::from(child).spawn();
        spawned.map(Process::new).map_err(|error| format!("cannot run {program:?}: {error}"))
    }
}

async fn sleep_through_suspend(pause: impl Fn() -> Duration) {
    let start = time_since_boot();
    while let Some(left) = (start + pause()).checked_sub(time_since_boot()) {
        sleep(left.min(CLOCK_CHECK)).await;
    }
}
