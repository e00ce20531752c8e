//! The command line.

mod ask;
mod check;
mod doctor;
mod events;
mod explain;
mod export;
mod grants;
mod host_fixes;
mod inspect;
mod installed_runtimes;
mod journal_location;
mod labels;
mod learn;
mod log;
mod output;
mod profiles;
#[cfg(test)]
mod reference;
mod reload;
mod report;
mod respond;
mod run;
mod status;
mod ui;
mod unload;
mod verify;
mod why;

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
    admission, boot,
    control::{Client, ClientError, EnvRequest, Reply, Request},
    daemon, engines, github_action, pod_gate, reconciler,
};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
/// The daemon's exit code when the host cannot enforce until someone changes it. systemd does not restart it then.
const CANNOT_ENFORCE: u8 = 3;
/// The exit code when `run` itself fails, as for `env` and `timeout`. The command that it runs may use any small code.
const RUN_FAILED: u8 = 125;

/// Confines the sandboxes in which AI agents run commands
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The log level on standard error: off, error, warn, info or debug [default: info for the daemon, otherwise warn]
    #[arg(long, global = true, env = "PADDOCK_LOG", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon, which confines every cgroup that a policy matches. Enforcement continues after it stops
    Daemon(Box<daemon::Options>),
    /// Run one command in a new sandbox, with or without a daemon
    Run(run::Options),
    /// List the profiles, which are named sets of rules for an agent or a tool, or print one
    Profiles {
        /// The profile to print
        name: Option<String>,
    },
    /// Inside a sandbox, show its recent refusals, the remedy for each, and what it may do instead
    Why(why::Options),
    /// Inside a sandbox, request from an operator what was just refused. The policy must allow that with `ask`
    Ask(ask::Options),
    /// Check this machine's requirements and self-test each control, and print the remedy for any failure
    Doctor(doctor::Options),
    /// Show the self-test results, the policies, the sandboxes and the controls that apply to each
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the URL of the web UI, including its access token
    Ui(ui::Options),
    /// Validate policy files. Needs neither root nor BPF
    Check {
        /// A policy file, or a directory of them
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the JSON Schema of policies, for editors
    Schema {
        /// Print the CustomResourceDefinition of SandboxPolicy instead
        #[arg(long)]
        crd: bool,
    },
    /// Show whether a policy allows an operation, and which rule decides. Needs neither root nor BPF. Exits 0 if
    /// allowed, 1 if denied
    Explain(explain::Options),
    /// Show violations and other events from the journal, with or without a daemon
    Events(events::Options),
    /// Write one sandbox's history as an HTML page, and as JSON lines with checksums
    Report(report::Options),
    /// Verify the journal's hash chain, or a report's checksums. Exits 1 if it was changed, 2 if it could not be
    /// checked
    Verify(verify::Options),
    /// Draft a policy from the audited and allowed activity in the journal
    Learn(learn::LearnOptions),
    /// Evaluate a policy against the events in the journal. Exits 1 if it would stop something that was not stopped
    /// before
    Replay(learn::ReplayOptions),
    /// Suspend every process of a sandbox, until `paddock release`
    Freeze(respond::Options),
    /// Block all of a sandbox's network traffic, including open connections, until `paddock release`
    Isolate(respond::Options),
    /// Kill every process of a sandbox
    Kill(respond::Options),
    /// Undo `freeze` and `isolate`
    Release(respond::Options),
    /// Let one sandbox reach a destination, or read or write a path, until a deadline
    Grant(grants::GrantOptions),
    /// List the grants that have not ended
    Grants(grants::ListOptions),
    /// End a grant before its deadline
    Revoke(grants::RevokeOptions),
    /// List the requests from `paddock ask` that wait for an answer
    Requests(grants::ListOptions),
    /// Answer a request with a grant
    Approve(grants::ApproveOptions),
    /// Answer a request with a refusal
    Reject(grants::RejectOptions),
    /// Audit running sandboxes for unsafe configuration. Exits 1 on a finding at least as severe as --fail-on, 2 if a
    /// check could not run
    Inspect(inspect::Options),
    /// Copy only the expected files out of a sandbox or a directory. Exits 1 if the files are refused or missing, 2 on
    /// any other error
    Export(export::Options),
    /// Act as an OCI hook: read a container's state from standard input, and hold its start until the daemon has
    /// registered it
    Hook(admission::Options),
    /// Wrap an OCI runtime: run the real one, but create or start a container only after the daemon has registered it,
    /// and with the proxy's CA and the placeholders
    Wrap(admission::WrapOptions),
    /// Make Docker run the wrapper and Podman the hook, with no restart of either. The systemd unit does this
    LinkEngines {
        /// Undo it
        #[arg(long)]
        remove: bool,
    },
    /// Print the environment variables that make a sandbox use the proxy, for `docker run --env-file`
    Env(EnvRequest),
    /// Make the daemon reload its policies
    Reload,
    /// Stop the daemon if it is running, and remove all of Paddock's BPF programs and maps. This ends enforcement
    Unload {
        /// Print what would be removed, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// The directory of NRI plugins from which to remove the gate
        #[arg(long, default_value = "/opt/nri/plugins", value_name = "DIR")]
        nri_plugin_dir: PathBuf,
    },
    /// Print a shell completion script
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Act as a systemd generator: write the drop-ins that hold matched units back until Paddock is enforcing
    #[command(hide = true)]
    GenerateUnits { directory: PathBuf },
    /// Do the privileged work of the GitHub Action
    #[command(hide = true, subcommand)]
    GithubAction(github_action::Step),
    /// Act as the NRI plugin that holds the containers of matched pods while the daemon is away
    #[command(hide = true)]
    NriGate(pod_gate::Options),
    /// Wait for SIGTERM, to keep a pod running that has nothing left to do
    #[command(hide = true)]
    Idle,
    /// Attempt every forbidden operation. The self-test starts this in a sandbox
    #[command(hide = true)]
    Probe { cgroup: String, set: String },
}

pub fn main() -> ExitCode {
    let Cli { command, log_level } = match pod_gate::Options::from_runtime() {
        Some(options) => Cli { command: Command::NriGate(options), log_level: None },
        None => Cli::parse(),
    };
    let default_level = if matches!(command, Command::Daemon(_) | Command::NriGate(_)) {
        LevelFilter::INFO
    } else {
        LevelFilter::WARN
    };
    log::start(log_level.unwrap_or(default_level));

    if matches!(
        command,
        Command::Daemon(_)
            | Command::Doctor(_)
            | Command::Unload { .. }
            | Command::Run(_)
            | Command::Export(_)
    ) && let Err(error) = agent_dataplane::host::join_host_cgroups()
    {
        tracing::warn!("cannot join the host's cgroup namespace: {error}");
    }
    let failure_code = match command {
        Command::Run(_) => Some(RUN_FAILED),
        Command::Verify(_) | Command::Learn(_) | Command::Replay(_) => Some(BAD_INPUT),
        Command::Profiles { .. } | Command::Ask(_) => Some(BAD_INPUT),
        Command::Explain(_) | Command::Inspect(_) | Command::Export(_) => Some(BAD_INPUT),
        _ => None,
    };
    let is_daemon = matches!(command, Command::Daemon(_));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    ExitCode::from(match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(execute(command))) {
        Ok(code) => code,
        Err(error) => {
            let _ = writeln!(output::stderr(), "paddock: {error:#}");
            let is_bad_policy = error.is::<agent_policy::Error>()
                || matches!(error.downcast_ref(), Some(reconciler::Error::Policy(_)));
            let cannot_enforce = error.is::<agent_dataplane::Missing>()
                || error.downcast_ref().is_some_and(agent_dataplane::Error::is_permanent);
            match failure_code {
                Some(code) => code,
                None if is_bad_policy => BAD_INPUT,
                None if is_daemon && cannot_enforce => CANNOT_ENFORCE,
                None if error.is::<unload::OutOfReach>() => CANNOT_ENFORCE,
                None => FAILED,
            }
        }
    })
}

async fn execute(command: Command) -> Result<u8> {
    match command {
        Command::Daemon(options) => daemon::run(*options).await?,
        Command::Run(options) => return run::run(options).await,
        Command::Profiles { name } => return profiles::run(name.as_deref()),
        Command::Why(options) => why::run(&options).await?,
        Command::Ask(options) => return ask::run(options).await,
        Command::Doctor(options) => return doctor::run(&options),
        Command::Status { json } => return status::run(json).await,
        Command::Ui(options) => ui::run(options).await?,
        Command::Check { files } => return check::run(&files),
        Command::Schema { crd: false } => write!(output::stdout(), "{}", agent_policy::json_schema())?,
        Command::Schema { crd: true } => {
            write!(output::stdout(), "{}", agent_policy::resource::definition())?
        }
        Command::Explain(options) => return explain::run(options),
        Command::Events(options) => match events::run(options).await {
            Err(error) if output::is_broken_pipe(&error) => {}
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
        Command::Grant(options) => grants::grant(options).await?,
        Command::Grants(options) => grants::list_grants(&options).await?,
        Command::Revoke(options) => grants::revoke(options).await?,
        Command::Requests(options) => grants::list_requests(&options).await?,
        Command::Approve(options) => grants::approve(options).await?,
        Command::Reject(options) => grants::reject(options).await?,
        Command::Hook(wait) => admission::hook(wait).await?,
        Command::LinkEngines { remove: false } => engines::link()?,
        Command::LinkEngines { remove: true } => engines::unlink()?,
        Command::Wrap(options) => admission::wrap(options).await?,
        Command::Env(request) => {
            let Reply::Variables(variables) =
                daemon_client().await?.ask(&Request::Variables(request)).await?
            else {
                return Err(ClientError::Unexpected.into());
            };
            variables.iter().try_for_each(|(name, value)| writeln!(output::stdout(), "{name}={value}"))?;
        }
        Command::Reload => reload::run().await?,
        Command::Unload { dry_run: false, nri_plugin_dir } => unload::run(&nri_plugin_dir).await?,
        Command::Unload { dry_run: true, nri_plugin_dir } => unload::preview(&nri_plugin_dir).await?,
        Command::Completions { shell } => {
            // The library panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "paddock", &mut script);
            output::stdout().write_all(&script)?;
        }
        Command::Manual { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
        Command::GenerateUnits { directory } => boot::generate_units(&directory)?,
        Command::GithubAction(step) => github_action::run(step).await?,
        Command::NriGate(options) => pod_gate::run(options).await?,
        Command::Idle => drop(signal(SignalKind::terminate())?.recv().await),
        Command::Probe { cgroup, set } => {
            for hook in agent_dataplane::run_probe(&cgroup, &set)? {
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
            anyhow::anyhow!("the daemon is not running; its BPF programs stay pinned until `paddock unload`")
        }
    })
}

/// A value parser that uses `FromStr`, and lists the valid names in the help and in the error.
fn one_of<T>(names: impl Into<PossibleValuesParser>) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = &'static str> + Clone + Send + Sync + 'static,
{
    names.into().try_map(|name| name.parse::<T>())
}
