//! `paddock hook` and `paddock wrap`, which hold a container's start until the daemon has admitted it, and add what it
//! needs to use the proxy.

mod arguments;
mod hook;
mod need;
mod wrap;

use std::{fs, path::PathBuf, pin::pin, time::Duration};

use agent_api::{Injection, Printable, parse_duration};
use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

pub use self::{
    hook::hook,
    wrap::{WrapOptions, wrap},
};
use crate::control::{Admission, Client, ClientError, ONLY_FROM_OUTSIDE, Reply, Request};

/// Longer than the daemon's own timeout for an engine, so that the daemon's error is the one reported.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a container that no policy matches waits for a daemon that is slow.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, clap::Args)]
pub struct Options {
    /// Do not hold a container that is neither Docker's nor Podman's, such as a pod's
    #[arg(long)]
    only_engines: bool,
    /// How long a matched container of Docker or Podman waits for a daemon that is not running
    #[arg(long, default_value = "30s", value_name = "AGE", value_parser = parse_duration)]
    wait: Duration,
}

/// The fields of a container's OCI state that admission needs.
#[derive(Deserialize)]
struct OciState {
    id: String,
    /// The container's first process, if that already exists and is waiting to start.
    pid: Option<u32>,
    #[serde(default)]
    bundle: PathBuf,
}

/// Whether this is root in the initial user namespace. Only that can reach the daemon, and a rootless engine is root
/// only in its own.
fn is_host_root() -> bool {
    let is_initial_namespace = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root()
        && fs::read_to_string("/proc/self/uid_map").map_or(true, is_initial_namespace)
}

fn refusal(admission: &Admission) -> String {
    format!("the container {} may not start", Printable(&admission.id))
}

/// Asks the daemon once. `None` if it is not running, or exits before it answers.
async fn ask(admission: &Admission) -> Result<Option<Option<Injection>>> {
    let ask = async {
        let mut client = Client::connect().await?.ok_or(ClientError::Gone)?;
        client.ask(&Request::Admit(Box::new(admission.clone()))).await
    };
    match timeout(REPLY_TIMEOUT, ask).await.ok().context("the daemon does not answer")? {
        Ok(Reply::Injection(injection)) => Ok(Some(Some(injection))),
        Ok(_) => Ok(Some(None)),
        Err(ClientError::Gone) => Ok(None),
        // The queue of a daemon that accepts no connections is full.
        Err(ClientError::Io(error)) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Whether the daemon has not judged the container, as when Podman itself runs in a sandbox that is only audited.
fn is_unreachable(error: &anyhow::Error) -> bool {
    !matches!(error.downcast_ref(), Some(ClientError::Refused(cause)) if cause != ONLY_FROM_OUTSIDE)
}

/// Admits a container that is neither Docker's nor Podman's, such as a pod's. Only the daemon can tell what matches it.
async fn admit_other(admission: &Admission) -> Result<Option<Injection>> {
    let answer = ask(admission).await.and_then(|answer| answer.ok_or(anyhow!("the daemon is not running")));
    answer.with_context(|| refusal(admission))
}

/// Admits a container of Docker or Podman. It waits for an absent or slow daemon only if the container needs it.
async fn admit(admission: &Admission, wait: Duration) -> Result<Option<Injection>> {
    let (started, mut checked) = (Instant::now(), None::<(Instant, String)>);
    let decide = async {
        loop {
            let mut asking = pin!(ask(admission));
            let answer = match timeout(PATIENCE, &mut asking).await {
                Ok(answer) => answer,
                Err(_) if need::of_daemon(admission).is_none() => return Ok(None),
                Err(_) => asking.await,
            };
            if answer.as_ref().is_err_and(is_unreachable) && need::of_daemon(admission).is_none() {
                return Ok(None);
            }
            if let Some(injection) = answer? {
                return Ok(injection);
            }
            // It is checked again now and then, because `paddock unload` ends the wait.
            let (at, need) = match checked.take().filter(|(at, _)| at.elapsed() < PATIENCE) {
                Some(recent) => recent,
                None => match need::of_daemon(admission) {
                    Some(need) => (Instant::now(), need),
                    None => return Ok(None),
                },
            };
            if started.elapsed() >= wait {
                bail!(
                    "{need}, and the daemon is not running after {wait:?}. Remedy: start it, or run `paddock unload` to \
                     confine nothing"
                );
            }
            checked = Some((at, need));
            sleep(RETRY_INTERVAL).await;
        }
    };
    decide.await.with_context(|| refusal(admission))
}
