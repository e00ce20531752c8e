//! The flags of `paddock daemon`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use agent_api::parse_duration;

use crate::{
    alerts, otlp,
    proxy::{UpstreamOptions, keys_directory},
    server::web,
    sources::{
        docker, kubernetes,
        policy_files::{self, OwnSecrets},
    },
    workloads::Records,
};

#[derive(clap::Args)]
pub struct Options {
    /// A policy file, or a directory of them; repeatable
    #[arg(long, required_unless_present = "kubernetes_node", value_name = "PATH")]
    pub(super) policy: Vec<PathBuf>,
    /// Do not watch the policy files. Apply changes only on `paddock reload` or SIGHUP
    #[arg(long)]
    pub(super) no_watch: bool,
    /// The address on which to serve the web UI, /metrics, /healthz and /readyz
    #[arg(long, default_value = "127.0.0.1:9744", value_name = "ADDR:PORT")]
    pub(super) listen: SocketAddr,
    /// The directory for the journal, and for the state that the daemon needs after a restart
    #[arg(long, default_value = agent_journal::DEFAULT_STATE_DIR, value_name = "DIR")]
    pub(super) state_dir: PathBuf,
    /// How often to repeat the self-test, which checks that each control really enforces
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub(super) prove_every: u64,
    /// Trust this program as a container runtime that may set up a sandbox, in addition to runc, crun, runsc, conmon,
    /// bwrap and systemd at their usual paths. An asterisk stands for any one directory; repeatable
    #[arg(long, value_name = "PATH", value_parser = agent_dataplane::host::runtime_path)]
    pub(super) runtime: Vec<PathBuf>,
    /// The API socket of Docker or Podman, replacing the defaults; repeatable
    #[arg(long, value_name = "PATH", default_values = docker::DEFAULT_SOCKETS)]
    pub(super) engine_socket: Vec<PathBuf>,
    /// How long a sandbox may run before `paddock inspect` reports it as long-lived
    #[arg(long, default_value = "24h", value_name = "AGE", value_parser = parse_duration)]
    pub(super) max_age: Duration,
    #[command(flatten)]
    pub(super) page: web::Options,
    /// The address on which the proxy serves clients that use `paddock env`, once a policy needs it; repeatable
    #[arg(long, default_value = "127.0.0.1:9745", value_name = "ADDR:PORT")]
    pub(super) proxy_listen: Vec<SocketAddr>,
    /// The loopback port to which a sandbox's connections are redirected if they need the proxy. The proxy listens on it
    /// in the host's network namespace and in each such sandbox's
    #[arg(long, default_value_t = 9746, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..))]
    pub(super) transparent_proxy_port: u16,
    /// The maximum lifetime of a proxy token that `paddock env` issues
    #[arg(long, default_value = "12h", value_name = "AGE", value_parser = parse_duration)]
    pub(super) token_life: Duration,
    #[command(flatten)]
    pub(super) upstream: UpstreamOptions,
    #[command(flatten)]
    pub(super) journal: agent_journal::Limits,
    #[command(flatten)]
    pub(super) otlp: otlp::Options,
    #[command(flatten)]
    pub(super) alerts: alerts::Options,
    #[command(flatten)]
    pub(super) kubernetes: kubernetes::Options,
}

impl Options {
    pub(super) fn listens_on_low_port(&self) -> bool {
        self.proxy_listen.iter().chain([&self.listen]).any(|address| (1..1024).contains(&address.port()))
    }

    pub(super) fn secrets(&self) -> OwnSecrets {
        let files = [
            &self.page.page_token_file,
            &self.otlp.otlp_headers,
            &self.alerts.alert_headers,
            &self.upstream.upstream_proxy_auth,
        ];
        OwnSecrets {
            directories: vec![
                keys_directory(&self.state_dir),
                agent_journal::directory(&self.state_dir),
                // A stored policy can name a command to run as root.
                self.state_dir.join(policy_files::FILE),
                self.state_dir.join(Records::RUNS),
            ],
            files: files.into_iter().flatten().cloned().collect(),
        }
    }
}
