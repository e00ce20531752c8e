//! The whole daemon on the fake dataplane, with mocks of the container engine and the API server.

mod cluster;
mod containers;
mod faults;
mod policies;
mod secrets;
mod unenforced;

use std::{fs, io, path::PathBuf, sync::Arc, time::Duration};

use agent_api::Status;
use agent_dataplane::{Cgroups, Dataplane, DeliveryCounters, fake::Fake};
use agent_kubernetes::Client;
use anyhow::Result;
use clap::{Args, FromArgMatches};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    Options,
    components::{Components, Platform, ValidatedConfig},
};
use crate::{control::Admission, reconciler::tests::id, server::Services, testing::until};

/// What survives a restart of the daemon: the fake kernel and the files.
struct Node {
    fake: Arc<Fake>,
    directory: TempDir,
}

struct Daemon(Components);

impl Node {
    fn new(policies: &[&str]) -> Self {
        let node = Self { fake: Arc::default(), directory: TempDir::new().unwrap() };
        fs::create_dir(node.path("policies")).unwrap();
        node.write_policies(policies);
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write_policies(&self, policies: &[&str]) {
        fs::write(self.path("policies/a.yaml"), policies.join("\n---\n")).unwrap();
    }

    /// Starts a daemon. `flags` can override the default flags, except the repeatable ones.
    async fn try_start(&self, flags: &str, client: Option<Client>) -> Result<Daemon> {
        let platform = Platform {
            dataplane: Arc::clone(&self.fake) as _,
            self_test: self.fake.self_test(),
            delivery: DeliveryCounters::in_memory(),
            cgroups: Cgroups::at(self.path("cgroups")),
            own_cgroup: "/daemon".to_owned(),
            shared_directory: self.path("shared"),
            has_earlier_programs: false,
        };
        self.try_start_on(platform, flags, client).await
    }

    async fn try_start_on(&self, platform: Platform, flags: &str, client: Option<Client>) -> Result<Daemon> {
        let home = self.directory.path().display();
        let usual = format!(
            "--policy {home}/policies --state-dir {home}/state --engine-socket {home}/engine.sock --listen 127.0.0.1:0"
        );
        let command =
            Options::augment_args(clap::Command::new("").no_binary_name(true).args_override_self(true));
        let matches = command.try_get_matches_from(usual.split(' ').chain(flags.split_whitespace()))?;
        let mut validated = ValidatedConfig::new(Options::from_arg_matches(&matches)?)?;
        validated.join_cluster(|| Ok(client.unwrap())).await?;
        validated.start(platform, io::sink()).await.map(Daemon)
    }

    async fn start(&self) -> Daemon {
        self.try_start("", None).await.unwrap()
    }

    /// Makes these dataplane methods report that they were entered, and then block until the second value is dropped.
    fn hold(
        &self,
        methods: &'static [&str],
    ) -> (tokio::sync::mpsc::UnboundedReceiver<&'static str>, impl Sized + use<>) {
        let ((entered, next_entered), (release, released)) =
            (tokio::sync::mpsc::unbounded_channel(), std::sync::mpsc::channel::<()>());
        let released = std::sync::Mutex::new(released);
        self.fake.intercept(move |method| {
            if methods.contains(&method) {
                let _ = (entered.send(method), agent_sys::lock(&released).recv());
            }
            false
        });
        (next_entered, release)
    }

    fn spawn(&self, cgroup: &str) -> u32 {
        self.fake.contents().spawn(cgroup, "/bin/sh")
    }

    /// The name of the policy that the kernel would apply to the cgroup, or `-` for none.
    fn policy_at(&self, cgroup: &str) -> String {
        self.fake.contents().policy_at(cgroup).unwrap_or("-").to_owned()
    }
}

impl Daemon {
    fn services(&self) -> &Arc<Services> {
        &self.0.services
    }

    async fn status(&self) -> Status {
        self.services().status().await.unwrap()
    }

    async fn reload(&self) -> Result<()> {
        self.services().policies.reload().await
    }

    /// Asks for admission, as `paddock hook` does with a pid and `paddock wrap` does without one.
    async fn admit(&self, container: usize, pid: Option<u32>) -> Result<(), String> {
        let admission = Admission { id: id(container), pid, ..Admission::default() };
        self.0.services.admit(admission).await.map(drop).map_err(|error| error.to_string())
    }

    /// Sends a GET request, and returns the response with its headers.
    async fn get(&self, route: &str) -> String {
        let mut stream = TcpStream::connect(self.services().page().unwrap().address).await.unwrap();
        let (request, mut response) =
            (format!("GET {route} HTTP/1.0\r\nHost: localhost\r\n\r\n"), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    async fn assert_metrics(&self, lines: &[&str]) {
        let metrics = self.get("/metrics").await;
        for line in lines {
            assert!(metrics.lines().any(|own| own == *line), "no {line} in {metrics}");
        }
    }

    async fn stop(self) {
        self.0.stop().await;
    }
}

#[track_caller]
fn assert_has(text: impl ToString, words: &str) {
    assert!(text.to_string().contains(words), "no {words:?} in {:?}", text.to_string());
}
