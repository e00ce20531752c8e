//! What the proxy asks of the daemon.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use agent_api::{Rule, SandboxRef};
use agent_common::violation::Kind;
use tokio::net::TcpStream;

use super::{Host, Report};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub kind: Kind,
    pub rule: Rule,
    pub remedy: Option<String>,
}

/// The rule that allows, or the refusal.
pub type Ruling = Result<Rule, Refusal>;

/// How closely a tunnel is looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Passage {
    /// The sandbox could go there directly. Any protocol passes, but TLS and HTTP must not name another host.
    Open,
    /// A TLS hello must name the host, and TLS is not ended. Anything else is judged as inspected plain HTTP.
    Checked,
    /// TLS is ended, and each request inside is judged.
    Inspected,
}

/// The header's value is `prefix` and the secret, or with a `username`, Basic authentication.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Credential {
    pub name: String,
    pub file: PathBuf,
    pub header: String,
    pub prefix: String,
    pub username: Option<String>,
}

pub trait Rules: Send + Sync {
    fn is_audited(&self) -> bool;

    /// Asked for each tunnel and each request, before any look-up.
    fn passage(&self, host: &Host, port: u16) -> Result<(Passage, Rule), Refusal>;

    /// Asked for plain and inspected requests. The path has no query, and is normalised unless the passage is open.
    fn request(&self, host: &Host, port: u16, method: &str, path: &str) -> Ruling;

    /// Asked for each address of the host, and again before a connection is reused.
    fn address(&self, host: &Host, to: SocketAddr) -> Ruling;

    fn credentials(&self, host: &Host, port: u16) -> Vec<Credential>;
}

#[derive(Clone)]
pub struct Caller {
    pub sandbox: SandboxRef,
    pub rules: Arc<dyn Rules>,
}

pub trait Keeper: Send + Sync + 'static {
    /// The id of the sandbox that made the connection.
    fn identify(&self, connection: &TcpStream) -> impl Future<Output = Option<u64>> + Send;

    /// Asked for each request, so that a reload takes effect.
    fn caller(&self, sandbox: u64) -> impl Future<Output = Option<Caller>> + Send;

    /// Called once for each request and tunnel, before the client gets a byte that the upstream sent.
    fn report(&self, report: Report) -> impl Future<Output = ()> + Send;
}
