//! The interface that the daemon implements for the proxy.

use std::{net::SocketAddr, sync::Arc};

use agent_api::{ProcessRef, Rule, SandboxRef};
use agent_common::{programs::ProgramTags, violation::Kind};
use tokio::net::TcpStream;

use super::{Host, Report, SecretSource};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub kind: Kind,
    pub rule: Rule,
    pub remedy: Option<String>,
}

/// A verdict: the rule that allows the request, or the refusal.
pub type Decision = Result<Rule, Refusal>;

/// The level of inspection for a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Inspection {
    /// The sandbox could connect directly. Any protocol passes, but TLS and HTTP must not name another host.
    Open,
    /// The SNI must name the host, and TLS is not terminated. Anything other than TLS is inspected as plain HTTP.
    Checked,
    /// TLS is terminated, and each request inside is checked.
    Inspected,
}

/// A secret to inject. The header's value is `prefix` followed by the secret, or Basic authentication if there is a
/// `username`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Credential {
    pub name: String,
    pub source: SecretSource,
    pub header: String,
    pub prefix: String,
    pub username: Option<String>,
    /// Whether to remove a key that the client sent in another header, which the server might prefer.
    pub is_only_key: bool,
}

pub trait Rules: Send + Sync {
    fn is_audited(&self) -> bool;

    /// Checks the host and port, and returns the level of inspection. Called for each tunnel and request, before
    /// any DNS lookup.
    fn inspection(&self, host: &Host, port: u16) -> Result<(Inspection, Rule), Refusal>;

    /// Checks a plain or inspected request. The path has no query, and is normalised unless the level of inspection
    /// is `Open`.
    fn request(&self, host: &Host, port: u16, method: &str, path: &str) -> Decision;

    /// Checks a resolved address. Called for each address of the host, and again before a connection is reused.
    fn address(&self, host: &Host, to: SocketAddr) -> Decision;

    /// Whether a rule names the host and allows it at every public address. Only then may an upstream proxy choose the
    /// address.
    fn allows_every_public_address(&self, host: &Host, port: u16) -> bool;

    /// Whether the two are one host, or differ only in what a wildcard matches.
    fn has_same_rules(&self, host: &Host, other: &Host) -> bool;

    fn credentials(&self, host: &Host, port: u16) -> Vec<Credential>;
}

#[derive(Clone)]
pub struct Caller {
    pub sandbox: SandboxRef,
    pub rules: Arc<dyn Rules>,
}

/// What the kernel knows of a connection.
pub struct Identity {
    /// The id of the sandbox that opened it.
    pub sandbox: u64,
    /// `None` if the kernel could not tell, as under gVisor.
    pub process: Option<Arc<ProcessRef>>,
    /// The listed programs that the process runs or descends from.
    pub programs: ProgramTags,
    /// `None` unless the kernel redirected it.
    pub original: Option<OriginalDestination>,
}

/// Where a redirected connection was going.
#[derive(Clone)]
pub struct OriginalDestination {
    pub address: SocketAddr,
    /// The hosts that a trusted resolver gave the sandbox this address for.
    pub hosts: Vec<Host>,
}

/// Identifies the sandbox behind a connection, supplies its rules, and receives the reports.
pub trait CallerSource: Send + Sync + 'static {
    fn identify(&self, connection: &TcpStream) -> impl Future<Output = Option<Identity>> + Send;

    /// The sandbox and its current rules for a process with these tags. Called for each request, so that a reload
    /// takes effect.
    fn caller(&self, sandbox: u64, programs: ProgramTags) -> impl Future<Output = Option<Caller>> + Send;

    /// Called once for each request and tunnel, before the client gets a byte that the upstream sent.
    fn report(&self, report: Report) -> impl Future<Output = ()> + Send;
}
