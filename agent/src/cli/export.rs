//! `paddock export`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use agent_api::{Printable, SandboxStatus, json_line};
use agent_policy::{self, Compiled, Policy};
use anyhow::{Context, Result, anyhow, bail};
use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{FAILED, daemon_client, labels::Labels, output};
use crate::{
    control::{ClientError, Reply, Request},
    export::{self, Glob, Limits, Manifest, Source, Staging, View},
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Shorter, because for a directory the daemon is only asked whether a sandbox has the same name.
const REPLY_TIMEOUT_FOR_DIRECTORY: Duration = Duration::from_secs(10);
/// The default for `--from`. A process's working directory would be unsafe, as the workload chooses it.
const DEFAULT_FROM: &str = "/workspace";
const KILLED_BY_SIGNAL: u8 = 128;

#[derive(clap::Args)]
pub struct Options {
    /// The source: a sandbox's or container's id or name, or a directory. A leading ./ or trailing / always means a
    /// directory
    #[arg(value_name = "SANDBOX|DIR", required_unless_present = "label", conflicts_with = "label")]
    source: Option<PathBuf>,
    #[command(flatten)]
    labels: Labels,
    /// The destination directory. It must not exist yet, or be empty
    #[arg(long, value_name = "DEST")]
    to: PathBuf,
    /// A glob for the files to copy, such as 'dist/*.whl' or '**/*.xml'; repeatable. Each glob must match a file
    #[arg(long, required = true, value_name = "GLOB")]
    expect: Vec<Glob>,
    /// The directory that the globs are relative to: a path inside the sandbox, or below DIR [default: /workspace, or
    /// DIR]
    #[arg(long, value_name = "PATH", value_parser = export::parse_from)]
    from: Option<PathBuf>,
    /// When the source is a directory: refuse the files that this policy lists as secret, as well as the default
    /// secrets. For a sandbox, its own policy applies
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// When DIR is a container's volume: its mount point in the container, so that the policy's paths match its files
    #[arg(long, value_name = "PATH", value_parser = export::parse_from)]
    mounted_at: Option<PathBuf>,
    /// Print the manifest as JSON instead of a summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    view: View,
}

impl Options {
    fn source(&self) -> &Path {
        self.source.as_deref().unwrap_or("--label".as_ref())
    }
}

pub async fn run(options: Options) -> Result<u8> {
    let sandbox = match &options.source {
        Some(source) => find_sandbox(source).await?,
        None => Some(find_labelled(&options.labels).await?),
    };
    if sandbox.is_none() && options.view.is_chosen() {
        bail!("--pid and --trust-mounts are for a sandbox, and {:?} is a directory", options.source());
    }
    if sandbox.is_some() && (options.policy.is_some() || options.mounted_at.is_some()) {
        bail!("--policy and --mounted-at are for a directory, and {:?} is a sandbox", options.source());
    }
    let policy = match (&sandbox, &options.policy) {
        (Some(entry), _) => policy_of(entry).await.with_context(|| {
            format!("cannot tell which files of {} are secret", Printable(&entry.sandbox.title()))
        })?,
        (None, Some(file)) => Compiled::new(agent_policy::load_one(file)?)?,
        (None, None) => Compiled::new(Policy::named("export", "built-in"))?,
    };
    let workload = match &sandbox {
        Some(entry) => processes_of(entry)
            .await
            .with_context(|| format!("cannot list the processes of {}", Printable(&entry.sandbox.title())))?,
        None => Vec::new(),
    };
    let (options, mut signals) = (Arc::new(options), catch_signals()?);
    let staging = Arc::new(Staging::new(options.to.clone()));
    // A read can hang, so the copy runs on its own thread, and a signal can exit without waiting for it.
    let (done, mut finished) = oneshot::channel();
    thread::Builder::new().spawn({
        let (options, staging) = (Arc::clone(&options), Arc::clone(&staging));
        move || drop(done.send(copy(sandbox.as_ref(), &workload, &policy, &options, &staging)))
    })?;
    let outcome = tokio::select! {
        outcome = &mut finished => outcome,
        Some(received) = signals.recv() => {
            if staging.discard() {
                let _ = writeln!(io::stderr(), "paddock: interrupted; nothing was exported");
                return Ok(KILLED_BY_SIGNAL + received.as_raw() as u8);
            }
            finished.await
        }
    };
    staging.discard();
    // The exit code must say whether the export is in place, so errors from printing are ignored.
    match outcome.context("the copy ended without a result")? {
        Ok(manifest) => {
            let _ = print(&mut output::stdout(), &manifest, &options);
            Ok(0)
        }
        Err(error) if error.is_refusal() => {
            let _ = writeln!(io::stderr(), "paddock: {error}\npaddock: nothing was exported");
            Ok(FAILED)
        }
        Err(error) => Err(error.into()),
    }
}

fn copy(
    sandbox: Option<&SandboxStatus>,
    workload: &[u32],
    policy: &Compiled,
    options: &Options,
    staging: &Staging,
) -> Result<Manifest, export::Error> {
    let mut source = match (sandbox, options.from.as_deref()) {
        (Some(entry), from) => {
            Source::in_sandbox(entry, workload, from.unwrap_or(DEFAULT_FROM.as_ref()), &options.view)
        }
        (None, Some(from)) => Source::on_host(&options.source().join(from)),
        (None, None) => Source::on_host(options.source()),
    }?;
    if let Some(mount_point) = &options.mounted_at {
        source = source.mounted_at(&mount_point.join(options.from.clone().unwrap_or_default()));
    }
    export::run(&source, policy, &options.expect, &options.limits, staging)
}

async fn find_labelled(labels: &Labels) -> Result<SandboxStatus> {
    let found =
        timeout(REPLY_TIMEOUT, labels.find(None)).await.ok().context("the daemon does not answer")??;
    <[_; 1]>::try_from(found).map(|[only]| only).map_err(|found| {
        anyhow!(
            "{} are all {}. Remedy: give the id of one",
            Printable(&titles(&found)),
            labels.with_name(None)
        )
    })
}

fn titles(sandboxes: &[SandboxStatus]) -> String {
    Vec::from_iter(sandboxes.iter().map(|it| format!("{} (id {})", it.sandbox.title(), it.sandbox.id)))
        .join(", ")
}

/// Returns the sandbox that `name` refers to, or `None` if it is a directory.
async fn find_sandbox(name: &Path) -> Result<Option<SandboxStatus>> {
    let could_be_sandbox =
        |text: &&str| !name.starts_with(".") && !name.starts_with("..") && !text.ends_with('/');
    let Some(wanted) = name.to_str().filter(could_be_sandbox) else { return Ok(None) };
    let is_directory = name.is_dir();
    let limit = if is_directory { REPLY_TIMEOUT_FOR_DIRECTORY } else { REPLY_TIMEOUT };
    choose(wanted, is_directory, timeout(limit, sandboxes()).await.ok())
}

/// Decides whether `wanted` is a sandbox or a directory. `answer` is `None` if the daemon did not reply in time.
fn choose(
    wanted: &str,
    is_directory: bool,
    answer: Option<Result<Vec<SandboxStatus>>>,
) -> Result<Option<SandboxStatus>> {
    let mut found = match answer.context("the daemon does not answer").and_then(|answer| answer) {
        Ok(all) => all,
        Err(_) if is_directory => return Ok(None),
        Err(error) => bail!("{wanted:?} is not a directory, and cannot be looked up as a sandbox: {error}"),
    };
    found.retain(|entry| entry.sandbox.is_identified_by(wanted));
    let titles = titles(&found);
    match (found.len(), is_directory) {
        (0, true) | (1, false) => Ok(found.pop()),
        (0, false) => {
            bail!("no directory or sandbox is called {wanted:?}; `paddock status` lists the sandboxes")
        }
        (_, false) => bail!("{wanted:?} could be any of {}. Remedy: give its id", Printable(&titles)),
        (_, true) => bail!(
            "{wanted:?} is both a directory and the sandbox {}. Remedy: add a trailing / for the directory, or give the sandbox's id",
            Printable(&titles)
        ),
    }
}

async fn sandboxes() -> Result<Vec<SandboxStatus>> {
    Ok(daemon_client().await?.status().await?.sandboxes)
}

/// Asks the daemon for the sandbox's policy. The policy file may have changed, and a `run` may have had none.
async fn policy_of(entry: &SandboxStatus) -> Result<Compiled> {
    match ask(&Request::PolicyOf(entry.sandbox.id)).await? {
        Reply::Policy(policy) => Ok(Compiled::new(*policy)?),
        _ => Err(ClientError::Unexpected.into()),
    }
}

/// Only the daemon can tell a monitor from a workload, which chooses its executable's name.
async fn processes_of(entry: &SandboxStatus) -> Result<Vec<u32>> {
    match ask(&Request::ProcessesOf(entry.sandbox.id)).await? {
        Reply::Processes(pids) => Ok(pids),
        _ => Err(ClientError::Unexpected.into()),
    }
}

async fn ask(request: &Request) -> Result<Reply> {
    let mut client = daemon_client().await?;
    Ok(timeout(REPLY_TIMEOUT, client.ask(request)).await.ok().context("the daemon does not answer")??)
}

fn catch_signals() -> io::Result<mpsc::Receiver<Signal>> {
    let (caught, signals) = mpsc::channel(1);
    for kind in [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT] {
        if !agent_sys::is_ignored(kind) {
            let (mut arrivals, caught) = (signal(SignalKind::from_raw(kind.as_raw()))?, caught.clone());
            tokio::spawn(async move { arrivals.recv().await.is_some() && caught.send(kind).await.is_ok() });
        }
    }
    // The handler outlives its stream. With it, `ulimit -f` fails a write instead of killing the process.
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
    Ok(signals)
}

fn print(out: &mut impl Write, manifest: &Manifest, options: &Options) -> io::Result<()> {
    if options.json {
        return writeln!(out, "{}", json_line(manifest));
    }
    let (count, size, left) = (manifest.files.len(), manifest.total_size, manifest.left_behind);
    let files = if count == 1 { "file" } else { "files" };
    writeln!(out, "exported {count} {files} ({size} bytes) to {:?}; left {left} behind", options.to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_needs_the_daemon_to_answer() {
        assert!(matches!(choose("work", true, None), Ok(None)));
        assert!(
            choose("work", false, None).is_err_and(|error| error.to_string().contains("does not answer"))
        );
    }
}
