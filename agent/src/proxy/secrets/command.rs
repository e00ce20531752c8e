//! Keeps a secret current by running a command.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use agent_api::{hex, json_line};
use agent_policy::{Compiled, SecretCommand};
use agent_proxy::SecretText;
use agent_sys::{AtomicFile, Sha256, time_since_boot};
use tokio::{sync::Semaphore, task::spawn_blocking, time::sleep};

use super::{cache::Cache, env_file, process::Process};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How many different commands run at once.
const CONCURRENT_COMMANDS: usize = 4;
/// The time between two attempts doubles from the first of these to the second while a command fails.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(10);
/// How soon after a failure a request that found no value may cause another attempt.
const RETRY_ON_DEMAND: Duration = Duration::from_secs(5);
/// Timers stop while the host is suspended, but tokens go on expiring. So a long sleep checks the clock this often.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

type PoliciesInForce = Box<dyn Fn() -> Vec<Arc<Compiled>> + Send + Sync>;

pub struct Runner {
    /// The commands' home and working directory.
    home: PathBuf,
    in_force: PoliciesInForce,
    slots: Semaphore,
    pub timeout: Duration,
}

impl Runner {
    pub fn new(home: PathBuf, in_force: PoliciesInForce) -> Self {
        let home = std::path::absolute(&home).unwrap_or(home);
        Self { home, in_force, slots: Semaphore::new(CONCURRENT_COMMANDS), timeout: TIMEOUT }
    }

    pub fn policies_in_force(&self) -> Vec<Arc<Compiled>> {
        (self.in_force)()
    }

    pub async fn keep_current(self: Arc<Self>, command: SecretCommand, cache: &Cache) {
        let (command, mut retry) = (Arc::new(command), FIRST_RETRY / 2);
        loop {
            let pause = match self.run(&command).await {
                Ok(value) => {
                    cache.store(value);
                    retry = FIRST_RETRY / 2;
                    command.refresh
                }
                Err(cause) => {
                    cache.fail(cause);
                    retry = (2 * retry).min(command.refresh).min(LONGEST_RETRY);
                    retry
                }
            };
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
    pub async fn run(self: &Arc<Self>, command: &Arc<SecretCommand>) -> Result<SecretText, String> {
        let _slot = self.slots.acquire().await;
        let process = self.blocking(command, Self::start).await?;
        let (outcome, errors) = process.finish(self.timeout, SecretText::MAX_BYTES).await;
        let program = command.program();
        let outcome =
            outcome.map_err(|failure| format!("the command {program} {failure}")).and_then(|output| {
                SecretText::parse(&output)
                    .map_err(|defect| format!("cannot use the output of the command {program}: {defect}"))
            });
        self.blocking(command, move |this, command| this.keep_errors(command, outcome, &errors)).await
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        command: &Arc<SecretCommand>,
        work: impl FnOnce(&Self, &SecretCommand) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let (this, command) = (Arc::clone(self), Arc::clone(command));
        spawn_blocking(move || work(&this, &command)).await.map_err(|error| error.to_string())?
    }

    fn start(&self, command: &SecretCommand) -> Result<Process, String> {
        let program = command.authorise(self.policies_in_force().iter().map(Arc::as_ref))?;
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

    /// Saves the standard error of a failed run in a private file. It may quote the secret or the tool's own token, so
    /// the cause only names that file.
    fn keep_errors(
        &self,
        command: &SecretCommand,
        outcome: Result<SecretText, String>,
        errors: &[u8],
    ) -> Result<SecretText, String> {
        let digest = hex(&Sha256::digest(json_line(&(&command.arguments, &command.env_file))));
        let file = self.home.join(format!("{:.64}-{digest:.8}.stderr", command.name()));
        match outcome {
            Err(cause) if !errors.is_empty() => Err(match AtomicFile::UNSYNCED.replace(&file, errors) {
                Ok(()) => format!("{cause}; its standard error is in {file:?}"),
                Err(error) => format!("{cause}; its standard error is lost: {error}"),
            }),
            outcome => {
                // There is usually no such file.
                let _ = fs::remove_file(file);
                outcome
            }
        }
    }
}

async fn sleep_through_suspend(pause: Duration) {
    let end = time_since_boot() + pause;
    while let Some(left) = end.checked_sub(time_since_boot()) {
        sleep(left.min(CLOCK_CHECK)).await;
    }
}
