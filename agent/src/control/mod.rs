//! The daemon's Unix socket, for root outside every sandbox. Each side sends one JSON value a line.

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
use agent_api::{Event, Inspection, Response, SandboxId, SandboxRef, Status, Synced, parse_age};
use agent_policy::Policy;

use crate::proxy::Variables;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Events {
        follow: bool,
        /// Has activity follow too.
        activity: bool,
        /// The `seq` and time of the last event that the client has.
        after: Option<(u64, Timestamp)>,
    },
    /// Has the journal store what has happened so far. It may be sent again and again.
    Sync,
    Reload,
    Stop,
    /// Makes a sandbox, whose events then follow until `Finish`.
    Run(Box<Policy>),
    /// Goes on with a run whose daemon has restarted, from the event after the last that the launcher has.
    Resume {
        cgroup: String,
        after: Option<(u64, Timestamp)>,
    },
    Finish,
    /// Is answered once the container may start.
    Gate(Start),
    Inspect {
        sandbox: Option<String>,
        max_age: Option<Duration>,
    },
    Variables(Newcomer),
    Respond(Order),
    Page,
    /// The policy in force for the sandbox with this id.
    PolicyOf(SandboxId),
}

/// Where the live page is served, and the token that opens it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub address: SocketAddr,
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub response: Response,
    pub sandbox: String,
    pub by: String,
    pub note: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Obeyed {
    pub sandbox: SandboxRef,
    /// False if it was like that already.
    pub is_news: bool,
    /// Why the journal does not have it yet.
    pub fault: Option<String>,
}

/// A sandbox that someone else starts, and that is to use the proxy.
#[derive(Debug, Serialize, Deserialize, clap::Args)]
pub struct Newcomer {
    /// The container's name, or the cgroup's path. It need not exist yet
    pub sandbox: String,
    /// The policy that it will get, if several need the proxy
    #[arg(long, value_name = "NAME")]
    pub policy: Option<String>,
    /// The address at which it reaches this machine [default: the first of --proxy-listen that is not loopback]
    #[arg(long, value_name = "ADDR")]
    pub via: Option<IpAddr>,
    /// How long its token is good [default: the daemon's --token-life]
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    pub life: Option<Duration>,
}

/// The part of a container's OCI state that matters.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    #[serde(rename = "id")]
    pub container: String,
    /// Its first process, if that is waiting already.
    pub pid: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(String),
    Status(Box<Status>),
    Event(#[serde(serialize_with = "agent_api::with_types")] Arc<Event>),
    Synced(Synced),
    Obeyed(Box<Obeyed>),
    Inspected(Vec<Inspection>),
    /// The client was too slow for this many events.
    Missed(u64),
    Started {
        cgroup: String,
        variables: Variables,
    },
    Variables(Variables),
    Page(Page),
    Policy(Box<Policy>),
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
