//! Connections that the kernel has redirected to the proxy. Each is treated as a CONNECT tunnel to the host that its
//! first message names.

use agent_api::{HostPort, Operation, Target};
use agent_common::server_name::{Parser, Step};
use tokio::{io::AsyncReadExt, time::timeout};

use super::{
    Caller, CallerSource, Host, OriginalDestination, Report,
    client_hello::RECORD_START,
    problem::Problem,
    server_name,
    session::Session,
    stream::Stream,
    token::Pass,
    tunnel::{Rejection, Tunnel},
};

impl<K: CallerSource> Session<K> {
    /// As `enter`, for a connection that has had no CONNECT.
    pub async fn enter_redirected(
        &mut self,
        original: OriginalDestination,
        mut client: Stream,
    ) -> Option<Stream> {
        let (limits, mut seen) = (self.proxy.limits, Vec::new());
        let reading = read_host(&mut client, original.address.port(), limits.head_bytes, &mut seen);
        let host = timeout(limits.handshake_timeout, reading).await;
        // Clients open connections in advance, and to see whether a port is open.
        if seen.is_empty() {
            return None;
        }
        client.put_back(&seen);
        let host = host.unwrap_or(Err(Problem::ClientTimeout("the name of its server")));

        self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
        let Some(caller) = self.proxy.callers.caller(self.slot.sandbox).await else {
            self.proxy.log_unknown_caller(&format!("sandbox {}", self.slot.sandbox));
            return None;
        };
        let mut report = Report { operation: Operation::Tunnel, ..Report::new(caller.sandbox.clone()) };
        match self.admit_redirected(original, host, &caller, &mut report).await {
            Ok(tunnel) => self.enter(tunnel, client, report).await,
            Err(problem) => {
                let rejection =
                    if seen.starts_with(&RECORD_START) { Rejection::in_tls } else { Rejection::in_text };
                self.reject(rejection(problem), client, report).await;
                None
            }
        }
    }

    async fn admit_redirected(
        &mut self,
        OriginalDestination { address, hosts }: OriginalDestination,
        host: Result<Host, Problem>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Tunnel, Problem> {
        let reported = host.as_ref().ok().or(hosts.first()).cloned().unwrap_or(Host::Address(address.ip()));
        report.host = Some(reported.bare());
        report.set_target(Target::Tunnel(HostPort { host: reported, port: address.port() }));
        let endpoint = HostPort { host: host?, port: address.port() };
        // With another host's address, a client could reach that host under this one's rules.
        self.slot.resolved = hosts.contains(&endpoint.host).then_some(address);
        self.admit_tunnel(endpoint, Pass::Redirected, caller, report).await
    }
}

/// Reads into `seen` until the client has named its server, in an SNI or a `Host` header.
async fn read_host(
    client: &mut Stream,
    port: u16,
    limit: usize,
    seen: &mut Vec<u8>,
) -> Result<Host, Problem> {
    let unnamed = || {
        Problem::forbidden(
            "a connection to a host that needs the proxy must be TLS or HTTP, and name the host",
        )
    };
    let (mut parser, mut buffer) = (Parser::new(port), vec![0; 4096]);
    while seen.len() < limit {
        let mut piece = match client.read(&mut buffer).await {
            Ok(length @ 1..) => &buffer[..length],
            _ => return Err(Problem::Disconnected),
        };
        seen.extend(piece);
        match parser.read(&mut piece) {
            Step::More => {}
            Step::Name => {
                let host = Host::parse(&server_name::of(&parser));
                return host.filter(|host| matches!(host, Host::Name(_))).ok_or_else(unnamed);
            }
            Step::Done | Step::Unnamed | Step::Malformed => return Err(unnamed()),
        }
    }
    Err(Problem::TooLarge)
}
