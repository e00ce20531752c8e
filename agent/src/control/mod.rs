//! The protocol of the daemon's control socket, a Unix socket that only root outside every sandbox may use. Each side
//! sends one JSON value per line.

mod client;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
};

pub use self::client::{Client, ClientError};
use agent_api::{
    ContainerRef, Event, Injection, Inspection, Response, SandboxId, SandboxRef, Scope, Status, Synced,
    parse_duration,
};
use agent_policy::{Policy, SourceFile};

use crate::{
    grants::{Change, Operator},
    proxy::Variables,
};

pub const ONLY_FROM_OUTSIDE: &str = "the daemon takes commands only from root outside every sandbox";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Events {
        follow: bool,
        /// Whether to stream allowed activity too.
        activity: bool,
        /// The `seq` and time of the last event that the client has.
        after: Option<(u64, Timestamp)>,
    },
    /// Flushes all events so far to the journal. It may be repeated on one connection.
    Sync,
    Reload,
    Stop,
    /// Creates a sandbox for `paddock run`, and streams its events until `Finish`.
    Run(Box<Policy>),
    /// Resumes a run after the daemon has restarted, from the event after the last one that the launcher received.
    Resume {
        cgroup: String,
        after: Option<(u64, Timestamp)>,
    },
    Finish,
    /// Asks for a container's admission. The reply comes once the container may start.
    #[serde(rename = "gate")]
    Admit(Box<Admission>),
    Inspect {
        sandbox: Option<String>,
        max_age: Option<Duration>,
    },
    Variables(EnvRequest),
    Respond(ResponseRequest),
    Grants(GrantOrder, Operator),
    Page,
    /// The policy in force for the sandbox with this id.
    PolicyOf(SandboxId),
    /// The PIDs of the workload in the sandbox with this id, without monitors and runtimes.
    ProcessesOf(SandboxId),
    /// The name and the policy file of each run that has one.
    FilesOfRuns,
}

/// An operator's order about grants, or about a request for one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantOrder {
    Grant {
        sandbox: String,
        scopes: Vec<Scope>,
        duration: Duration,
    },
    /// The id of a grant, or a sandbox.
    Revoke(String),
    Approve {
        id: String,
        duration: Option<Duration>,
    },
    Reject(String),
}

/// The address of the web UI, and its access token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub address: SocketAddr,
    pub token: String,
}

/// A request to freeze, isolate, kill or release a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResponseRequest {
    pub response: Response,
    pub sandbox: String,
    pub by: String,
    pub note: Option<String>,
}

/// The result of freezing, isolating, killing or releasing a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResponseOutcome {
    pub sandbox: SandboxRef,
    /// Whether the response changed anything. False if the sandbox was already in that state.
    #[serde(rename = "is_news")]
    pub has_changed: bool,
    /// Why the response is not in the journal yet, if it is not.
    pub fault: Option<String>,
}

/// The arguments of `paddock env`: a sandbox that another program starts, and that will use the proxy.
#[derive(Debug, Serialize, Deserialize, clap::Args)]
pub struct EnvRequest {
    /// The container's name, or the cgroup's path. It need not exist yet
    pub sandbox: String,
    /// The policy that will apply to the sandbox. Needed if several policies use the proxy
    #[arg(long, value_name = "NAME")]
    pub policy: Option<String>,
    /// The address at which the sandbox reaches this machine [default: the first --proxy-listen address that is not
    /// loopback]
    #[arg(long, value_name = "ADDR")]
    pub via: Option<IpAddr>,
    /// How long the sandbox's proxy token stays valid [default: the daemon's --token-life]
    #[arg(long, value_name = "AGE", value_parser = parse_duration)]
    pub life: Option<Duration>,
}

/// A container that is about to start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Admission {
    pub id: String,
    /// The container's first process, if that already exists and is waiting to start.
    pub pid: Option<u32>,
    /// The record that Docker or Podman has of it, if that could be read.
    pub description: Option<ContainerRef>,
    /// The cgroup that its spec asks for.
    pub cgroup: Option<String>,
    /// Whether its spec can still be changed. The reply is then `Reply::Injection` if its policy needs one.
    pub wants_injection: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(String),
    Status(Box<Status>),
    Event(#[serde(serialize_with = "agent_api::with_types")] Arc<Event>),
    Synced(Synced),
    /// The reply to `Request::Respond`.
    #[serde(rename = "obeyed")]
    Responded(Box<ResponseOutcome>),
    Granted {
        changes: Vec<Change>,
        /// Why they are not in the journal or the state directory yet, if they are not.
        fault: Option<String>,
    },
    Inspected(Vec<Inspection>),
    /// This many events were dropped because the client read too slowly.
    Missed(u64),
    Started {
        cgroup: String,
        variables: Variables,
    },
    Variables(Variables),
    Injection(Injection),
    Page(Page),
    Policy(Box<Policy>),
    Processes(Vec<u32>),
    FilesOfRuns(Vec<(String, SourceFile)>),
    Finished {
        violations: u64,
    },
}

pub fn socket_path() -> PathBuf {
    PathBuf::from(agent_sys::RUNTIME_DIR).join("control.sock")
}

pub struct Connection {
    lines: Lines<BufReader<OwnedReadHalf>>,
    writer: OwnedWriteHalf,
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self { lines: BufReader::new(reader).lines(), writer }
    }

    pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        Ok(line)
    }

    pub async fn send_line(&mut self, line: &[u8]) -> io::Result<()> {
        self.writer.write_all(line).await
    }

    pub async fn send(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        self.send_line(&Self::encode(message)?).await
    }

    /// Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let line = self.lines.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(serde_json::from_str(&line)?)
    }
}
