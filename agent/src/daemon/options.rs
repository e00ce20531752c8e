//! The flags of `paddock daemon`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use agent_api::parse_age;

use super::proxying;
use crate::{alerts, discovery, otlp, web};

#[derive(clap::Args)]
pub struct Options {
    /// A policy file, or a folder of them; repeatable
    #[arg(long, required_unless_present = "kubernetes_node", value_name = "PATH")]
    pub(super) policy: Vec<PathBuf>,
    /// Apply changed policy files only on `paddock reload` or SIGHUP
    #[arg(long)]
    pub(super) no_watch: bool,
    /// Where to serve the live page, /metrics, /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:9744", value_name = "ADDR:PORT")]
    pub(super) listen: SocketAddr,
    /// Where to keep the journal, and what a restarted daemon needs
    #[arg(long, default_value = agent_journal::USUAL_STATE_DIR, value_name = "DIR")]
    pub(super) state_dir: PathBuf,
    /// How often to prove the controls again
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub(super) prove_every: u64,
    /// A program that may set a sandbox up, besides runc, crun, runsc, bwrap and systemd in their usual places; repeatable
    #[arg(long, value_name = "PATH", value_parser = discovery::runtime_path)]
    pub(super) runtime: Vec<PathBuf>,
    /// Where Docker or Podman listens, in place of the usual sockets; repeatable
    #[arg(long, value_name = "PATH", default_values = discovery::USUAL_SOCKETS)]
    pub(super) engine_socket: Vec<PathBuf>,
    /// How long a sandbox may live before `inspect` finds fault with it
    #[arg(long, default_value = "24h", value_name = "AGE", value_parser = parse_age)]
    pub(super) max_age: Duration,
    #[command(flatten)]
    pub(super) page: web::Options,
    #[command(flatten)]
    pub(super) proxy: proxying::Options,
    #[command(flatten)]
    pub(super) journal: agent_journal::Limits,
    #[command(flatten)]
    pub(super) otlp: otlp::Options,
    #[command(flatten)]
    pub(super) alerts: alerts::Options,
    #[command(flatten)]
    pub(super) kubernetes: KubernetesOptions,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct KubernetesOptions {
    /// Run as the pod of a DaemonSet on this node: match its pods, and take SandboxPolicy resources
    #[arg(long, value_name = "NAME")]
    pub kubernetes_node: Option<String>,
    /// The runtime's NRI socket, through which a pod is confined before it starts
    #[arg(long, value_name = "PATH", requires = "kubernetes_node")]
    pub nri_socket: Option<PathBuf>,
    /// The key of a taint to take off the node once it is enforcing
    #[arg(long, value_name = "KEY", requires = "kubernetes_node")]
    pub startup_taint: Option<String>,
    /// A range of pods, services or nodes that must count as private though it is public; repeatable
    #[arg(long, value_name = "CIDR", value_parser = agent_policy::parse_prefix, requires = "kubernetes_node")]
    pub cluster_network: Vec<ipnet::IpNet>,
}
