//! The gate: a small NRI plugin that refuses a container of a matched pod unless the daemon has admitted it. The
//! runtime ignores a plugin that is dead or slow, so the daemon cannot do that for itself.
//!
//! The gate runs as a pod of its own, which an upgrade overlaps with its successor. The runtime also starts an
//! installed copy before it accepts any pod, which covers a reboot. Any number of gates can run at once.

mod installation;
mod keeper;
mod matches;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    env,
    os::unix::net,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_kubernetes::{Client, Sources, serve_gate};
use anyhow::{Context, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use tokio::{
    net::UnixStream,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::sleep,
};
use tracing::warn;

pub use self::{installation::Installation, keeper::is_connected, matches::Matches};
use self::{keeper::Keeper, matches::Resources};

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// How long the gate's pod goes on after SIGTERM, so that its successor has time to connect.
const LINGER: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// The runtime's NRI socket
    #[arg(long, required = true, value_name = "PATH")]
    nri_socket: Option<PathBuf>,
    /// The daemon's state directory
    #[arg(long, default_value = agent_journal::DEFAULT_STATE_DIR, value_name = "DIR")]
    state_dir: PathBuf,
    /// The installed copy that this is, and the descriptor that connects it to the runtime.
    #[arg(skip)]
    launched: Option<(Installation, i32)>,
}

impl Options {
    /// The options of the installed copy, if the runtime has started this process. It passes no arguments.
    pub fn from_runtime() -> Option<Self> {
        let descriptor = env::var("NRI_PLUGIN_SOCKET").ok()?.parse().ok()?;
        let installation = Installation::of_program(Path::new(&env::args_os().next()?))?;
        let state_dir = installation.state_dir();
        Some(Self { nri_socket: None, state_dir, launched: Some((installation, descriptor)) })
    }
}

pub async fn run(Options { nri_socket, state_dir, launched }: Options) -> Result<()> {
    let (resources, next_resources) = watch::channel(Resources::default());
    if let Some((installation, descriptor)) = launched {
        let own = pidfd_open(getpid(), PidfdFlags::empty())?;
        let stream = net::UnixStream::from(pidfd_getfd(own, descriptor, PidfdGetfdFlags::empty())?);
        stream.set_nonblocking(true)?;
        let mut keeper = Keeper::new(state_dir, next_resources, Some(installation));
        // The runtime starts a new copy each time that it starts.
        serve_gate(UnixStream::from_std(stream)?, &mut keeper).await;
        return Ok(());
    }
    let (socket, client) = (nri_socket.context("--nri-socket is missing")?, Client::in_cluster()?);
    // A policy that is created while the daemon is away must hold its pods too.
    let mut events = Sources::watch_policies(&client);
    crate::worker::spawn_critical(async move {
        while let Some(event) = events.recv().await {
            resources.send_modify(|resources| resources.take(client.namespace(), event));
        }
    });
    let mut terminate = signal(SignalKind::terminate())?;
    let stopped = async {
        terminate.recv().await;
        sleep(LINGER).await;
    };
    tokio::select! {
        never = keep_serving(&socket, || Keeper::new(state_dir.clone(), next_resources.clone(), None)) => match never {},
        () = stopped => Ok(()),
    }
}

async fn keep_serving(socket: &Path, new_keeper: impl Fn() -> Keeper) -> Infallible {
    let mut last = String::new();
    loop {
        let cause = match UnixStream::connect(socket).await {
            Ok(stream) => serve_gate(stream, &mut new_keeper()).await,
            Err(error) => error.to_string(),
        };
        if cause != last {
            warn!("the gate holds no pod until it is connected to {}: {cause}", socket.display());
            last = cause;
        }
        sleep(RETRY_AFTER).await;
    }
}
