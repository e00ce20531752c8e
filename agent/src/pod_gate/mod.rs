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
mod view;

use std::{
    convert::Infallible,
    env, fs,
    os::unix::net,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agent_kubernetes::{Client, serve_gate};
use agent_sys::{OnFile, unless_missing};
use anyhow::{Context, Result, ensure};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use tokio::{
    net::UnixStream,
    signal::unix::{SignalKind, signal},
    sync::{Notify, watch},
    time::sleep,
};
use tracing::warn;

pub use self::{installation::Installation, keeper::is_connected, matches::Matches};
use self::{
    keeper::{Keeper, Role},
    view::View,
};

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Each connection makes the runtime list all its containers, so one that it has dropped at that step is retried slowly.
const RETRY_LIST_AFTER: Duration = Duration::from_secs(1);
/// How long the gate's pod goes on after SIGTERM, so that its successor has time to connect.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Default, clap::Args)]
pub struct Options {
    /// The runtime's NRI socket
    #[arg(long, required_unless_present = "probe", value_name = "PATH")]
    nri_socket: Option<PathBuf>,
    /// The node whose pods to follow
    #[arg(long, required_unless_present = "probe", value_name = "NAME")]
    kubernetes_node: Option<String>,
    /// The daemon's policy files
    #[arg(long, value_name = "PATH")]
    policy: Vec<PathBuf>,
    /// A file to create once this gate can replace an earlier one
    #[arg(long, default_value = "/run/gate/ready", value_name = "PATH")]
    ready_file: PathBuf,
    /// Only check whether the running gate is ready
    #[arg(long)]
    probe: bool,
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
        Some(Self { state_dir, launched: Some((installation, descriptor)), ..Self::default() })
    }
}

pub async fn run(mut options: Options) -> Result<()> {
    if options.probe {
        ensure!(
            options.ready_file.exists(),
            "the gate still waits for the API server or the runtime; see its log"
        );
        return Ok(());
    }
    if let Some((installation, descriptor)) = options.launched.take() {
        let own = pidfd_open(getpid(), PidfdFlags::empty())?;
        let stream = net::UnixStream::from(pidfd_getfd(own, descriptor, PidfdGetfdFlags::empty())?);
        stream.set_nonblocking(true)?;
        let mut keeper = Keeper::new(options.state_dir, Role::Installed(installation));
        // The runtime starts a new copy each time that it starts.
        serve_gate(UnixStream::from_std(stream)?, &mut keeper).await;
        return Ok(());
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let stopped = async {
        terminate.recv().await;
        sleep(LINGER).await;
    };
    tokio::select! {
        Err(error) = run_as_pod(options, Client::in_cluster()?) => Err(error),
        () = stopped => Ok(()),
    }
}

async fn run_as_pod(options: Options, client: Client) -> Result<Infallible> {
    let Options { nri_socket, kubernetes_node, policy, ready_file, state_dir, .. } = options;
    let (socket, node) = nri_socket.zip(kubernetes_node).context("the socket or the node is missing")?;
    // The file outlasts a restart of the container.
    unless_missing(fs::remove_file(&ready_file)).on_file("remove", &ready_file)?;
    let (view, settled) = (View::follow(client, &node, policy), Arc::new(Notify::new()));
    let become_ready = async {
        view.clone().wait_for(View::has_listed_all).await.map(drop)?;
        settled.notified().await;
        anyhow::Ok(fs::write(&ready_file, "").on_file("create", &ready_file)?)
    };
    tokio::select! {
        never = keep_serving(&socket, &state_dir, &view, &settled) => match never {},
        Err(error) = become_ready => Err(error),
    }
}

/// Notifies `settled` once the gate is connected, or the node turns out to have no NRI.
async fn keep_serving(
    socket: &Path,
    state_dir: &Path,
    view: &watch::Receiver<View>,
    settled: &Arc<Notify>,
) -> Infallible {
    let mut last = String::new();
    loop {
        let (cause, pause) = match UnixStream::connect(socket).await {
            Ok(stream) => {
                let role = Role::Pod { view: view.clone(), connected: Arc::clone(settled) };
                let mut keeper = Keeper::new(state_dir.to_owned(), role);
                let cause = serve_gate(stream, &mut keeper).await;
                (cause, if keeper.has_connected() { RETRY_AFTER } else { RETRY_LIST_AFTER })
            }
            Err(error) => {
                settled.notify_one();
                (error.to_string(), RETRY_AFTER)
            }
        };
        if cause != last {
            warn!("the gate holds no pod until it is connected to {}: {cause}", socket.display());
            last = cause;
        }
        sleep(pause).await;
    }
}
