//! The command line.

mod doctor;
mod events;
mod explain;
mod export;
mod gate;
mod inspect;
mod learn;
mod log;
mod offline;
mod output;
#[cfg(test)]
mod reference;
mod report;
mod respond;
mod run;
mod status;
mod stored;
mod ui;
mod unload;
mod verify;

use std::{io::Write, path::PathBuf, process::ExitCode, str::FromStr};

use agent_api::Response;
use agent_dataplane::Pins;
use anyhow::Result;
use clap::{
    CommandFactory, Parser, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use crate::{
    control::{Client, ClientError, Newcomer, Reply, Request},
    daemon, reconciler,
};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
/// Commands use every small code themselves, so `run` fails as `env` and `timeout` do.
const RUN_FAILED: u8 = 125;

/// Confines the sandboxes in which AI agents run commands
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// What to log on standard error: off, error, warn, info or debug [default: info for the daemon, else warn]
    #[arg(long, global = true, env = "PADDOCK_LOG", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    /// Confine every cgroup that a policy matches. Stopping it leaves enforcement on
    Daemon(Box<daemon::Options>),
    /// Run one command in a new sandbox, with or without a daemon
    Run(run::Options),
    /// Prove each control on this machine, or print the remedy
    Doctor,
    /// Show the policies, the sandboxes and the controls that hold for each
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print a link to the live page, with its token
    Ui(ui::Options),
    /// Validate policies, without root or a kernel
    Check {
        /// A policy file, or a folder of them
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the JSON Schema of policies, for editors
    Schema {
        /// Print the CustomResourceDefinition of SandboxPolicy instead
        #[arg(long)]
        crd: bool,
    },
    /// Give a verdict and its rule, without root or a kernel. Exits 0 if allowed, 1 if denied
    Explain(explain::Options),
    /// Show what sandboxes did, from the journal, with or without a daemon
    Events(events::Options),
    /// Write one sandbox's history as an HTML page, and as JSON lines with checksums
    Report(report::Options),
    /// Check the journal's chain, or a report's checksums. Exits 1 if it was changed, 2 if it could not look
    Verify(verify::Options),
    /// Draft a policy from the journal's audited and allowed activity
    Learn(learn::LearnOptions),
    /// Say what a policy would have made of the journal's history. Exits 1 if it stops something new
    Replay(learn::ReplayOptions),
    /// Stop every process of a sandbox where it is, until its release
    Freeze(respond::Options),
    /// Cut a sandbox off the network, open connections too, until its release
    Isolate(respond::Options),
    /// End every process of a sandbox
    Kill(respond::Options),
    /// Undo `freeze` and `isolate`
    Release(respond::Options),
    /// Audit how sandboxes were built. Exits 1 on a finding, 2 if it could not look
    Inspect(inspect::Options),
    /// Copy only the expected files out of a sandbox or a folder. Exits 1 on a refusal, 2 if it could not try
    Export(export::Options),
    /// An OCI hook: let the container on standard input start only once the daemon has registered it
    Hook,
    /// An OCI runtime: run the real one, and create a container only once the daemon has registered it
    Wrap(gate::WrapOptions),
    /// Print the variables that lead a sandbox to the proxy, for `docker run --env-file`
    Env(Newcomer),
    /// Have the daemon read its policies again
    Reload,
    /// Stop the daemon, if it runs, and remove everything of Paddock's from the kernel
    Unload {
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Print the script that completes commands and flags in a shell
    Completions {
        /// Whose script to print
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Wait for SIGTERM, as a pod must that has nothing left to do
    #[command(hide = true)]
    Idle,
    /// The process that the self-test starts
    #[command(hide = true)]
    Probe { cgroup: String, set: String },
}

pub fn main() -> ExitCode {
    let Cli { command, log_level } = Cli::parse();
    let usual_level =
        if matches!(command, Command::Daemon(_)) { LevelFilter::INFO } else { LevelFilter::WARN };
    log::start(log_level.unwrap_or(usual_level));

    if matches!(command, Command::Daemon(_) | Command::Doctor | Command::Unload { .. })
        && let Err(error) = agent_dataplane::host::join_host_cgroups()
    {
        tracing::warn!("cannot join the host's cgroup namespace: {error}");
    }
    let failure_code = match command {
        Command::Run(_) => Some(RUN_FAILED),
        Command::Verify(_) | Command::Learn(_) | Command::Replay(_) => Some(BAD_INPUT),
        Command::Explain(_) | Command::Inspect(_) | Command::Export(_) => Some(BAD_INPUT),
        _ => None,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    ExitCode::from(match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(execute(command))) {
        Ok(code) => code,
        Err(error) => {
            let _ = writeln!(output::stderr(), "paddock: {error:#}");
            let is_bad_policy = error.is::<agent_policy::Error>()
                || matches!(error.downcast_ref(), Some(reconciler::Error::Policy(_)));
            failure_code.unwrap_or(if is_bad_policy { BAD_INPUT } else { FAILED })
        }
    })
}

async fn execute(command: Command) -> Result<u8> {
    match command {
        Command::Daemon(options) => daemon::run(*options).await?,
        Command::Run(options) => return run::run(options).await,
        Command::Doctor => return doctor::run(),
        Command::Status { json } => return status::run(json).await,
        Command::Ui(options) => ui::run(options).await?,
        Command::Check { files } => return offline::check(&files),
        Command::Schema { crd: false } => write!(output::stdout(), "{}", agent_policy::json_schema())?,
        Command::Schema { crd: true } => {
            write!(output::stdout(), "{}", agent_policy::resource::definition())?
        }
        Command::Explain(options) => return explain::run(options),
        Command::Events(options) => match events::run(options).await {
            Err(error) if output::has_reader_left(&error) => {}
            outcome => outcome?,
        },
        Command::Report(options) => report::run(options).await?,
        Command::Verify(options) => return verify::run(options).await,
        Command::Inspect(options) => return inspect::run(options).await,
        Command::Export(options) => return export::run(options).await,
        Command::Learn(options) => return learn::learn(options).await,
        Command::Replay(options) => return learn::replay(options).await,
        Command::Freeze(options) => respond::run(Response::Freeze, options).await?,
        Command::Isolate(options) => respond::run(Response::Isolate, options).await?,
        Command::Kill(options) => respond::run(Response::Kill, options).await?,
        Command::Release(options) => respond::run(Response::Release, options).await?,
        Command::Hook => gate::hook().await?,
        Command::Wrap(options) => gate::wrap(options).await?,
        Command::Env(newcomer) => {
            let Reply::Variables(variables) =
                daemon_client().await?.ask(&Request::Variables(newcomer)).await?
            else {
                return Err(ClientError::Unexpected.into());
            };
            variables.iter().try_for_each(|(name, value)| writeln!(output::stdout(), "{name}={value}"))?;
        }
        Command::Reload => {
            daemon_client().await?.ask(&Request::Reload).await?;
            writeln!(output::stdout(), "reloaded")?;
        }
        Command::Unload { dry_run: false } => unload::run().await?,
        Command::Unload { dry_run: true } => unload::preview().await?,
        Command::Completions { shell } => {
            // The library panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "paddock", &mut script);
            output::stdout().write_all(&script)?;
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        Command::Idle => drop(signal(SignalKind::terminate())?.recv().await),
        Command::Probe { cgroup, set } => {
            for hook in agent_dataplane::attempt_everything(&cgroup, &set)? {
                writeln!(output::stdout(), "{}", hook.facts().program)?;
            }
        }
    }
    Ok(0)
}

async fn daemon_client() -> Result<Client> {
    Client::connect().await?.ok_or_else(|| match Pins::sets().is_empty() {
        true => anyhow::anyhow!("the daemon is not running"),
        false => {
            anyhow::anyhow!("the daemon is not running; programs are still pinned, until `paddock unload`")
        }
    })
}

/// Parses through `FromStr`, and lists the names in the help and in the error.
fn one_of<T>(names: impl Into<PossibleValuesParser>) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = &'static str> + Clone + Send + Sync + 'static,
{
    names.into().try_map(|name| name.parse::<T>())
}
