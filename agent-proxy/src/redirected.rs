//! Connections that the kernel has redirected to the proxy. Each is treated as a CONNECT tunnel to the host that its
//! first message names.

use std::sync::Arc;

use agent_api::{HostPort, Operation, Target};
use agent_common::server_name::{Parser, Step};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{
    Caller, CallerSource, Host, Inspection, OriginalDestination, Report, allowance::Allowance,
    client_hello::RECORD_START, problem::Problem, session::Session, stream::Stream, token::Pass,
    tunnel::Rejection,
};

impl<K: CallerSource> Session<K> {
    /// As `enter`, for a connection that has had no CONNECT.
    pub async fn enter_redirected(
        &mut self,
        original: OriginalDestination,
        mut client: Stream,
    ) -> Option<Stream> {
        let (OriginalDestination { address, hosts }, limits, mut seen) =
            (original, self.proxy.limits, Vec::new());
        let reading = read_host(&mut client, address.port(), limits.head_bytes, &mut seen);
        let named = match timeout(limits.handshake_timeout, reading).await {
            // The client only wanted to see whether the port is open.
            Ok(_) if seen.is_empty() => return None,
            Ok(named) => named,
            // It may have opened the connection in advance, which is no violation.
            Err(_) if seen.is_empty() => {
                Err(Problem::Timeout("the first message, which must be TLS or HTTP,".to_owned()))
            }
            Err(_) => Err(Problem::ClientTimeout("the name of its server")),
        };
        client.put_back(&seen);

        self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
        let Some(caller) = self.proxy.callers.caller(self.slot.sandbox, self.slot.programs).await else {
            self.proxy.log_unknown_caller(&format!("sandbox {}", self.slot.sandbox));
            return None;
        };
        let host = named.as_ref().ok().or(hosts.first()).cloned().unwrap_or(Host::Address(address.ip()));
        // With the address of a host that has other rules, a client could reach that host under this one's. The
        // kernel keeps only one name for each rule and address.
        let is_its_address = hosts.iter().any(|resolved| caller.rules.has_same_rules(&host, resolved));
        self.slot.resolved = is_its_address.then_some(address);
        let endpoint = HostPort { host, port: address.port() };
        let mut report = Report {
            operation: Operation::Tunnel,
            ..Report::new(caller.sandbox.clone(), self.slot.process.clone())
        };
        report.host = Some(endpoint.host.bare());
        report.set_target(Target::Tunnel(endpoint.clone()));

        let problem = match named {
            Ok(_) => match self.admit_tunnel(endpoint, Pass::Redirected, &caller, &mut report).await {
                Ok(tunnel) => return self.enter(tunnel, client, report).await,
                Err(problem) => problem,
            },
            Err(problem) if caller.rules.is_audited() && !matches!(problem, Problem::Disconnected) => {
                match self.audit_unnamed(endpoint, &caller, &mut report).await {
                    Ok((upstream, _held)) => {
                        self.report(report).await;
                        client.relay(upstream).await;
                        return None;
                    }
                    Err(problem) => problem,
                }
            }
            Err(problem) => problem,
        };
        let rejection = if seen.starts_with(&RECORD_START) { Rejection::in_tls } else { Rejection::in_text };
        self.reject(rejection(problem), client, report).await;
        None
    }

    /// Connects a client that has named no host, as audit mode would have without the redirect.
    async fn audit_unnamed(
        &self,
        endpoint: HostPort,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<(TcpStream, Arc<Allowance>), Problem> {
        unnamed().refusal().map_or(Ok(()), |refusal| report.apply_verdict(Err(refusal), true))?;
        let allowance = self.hold_tunnel(&endpoint, Inspection::Open, report);
        let (upstream, route) =
            self.proxy.dialer.connect(&endpoint, &self.slot, &*caller.rules, report).await?;
        allowance.address.get_or_init(|| route);
        Ok((upstream, allowance))
    }
}

fn unnamed() -> Problem {
    Problem::forbidden("a connection to a host that needs the proxy must be TLS or HTTP, and name the host")
}

/// Reads into `seen` until the client has named its server, in an SNI or a `Host` header.
async fn read_host(
    client: &mut Stream,
    port: u16,
    limit: usize,
    seen: &mut Vec<u8>,
) -> Result<Host, Problem> {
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
                let host = Host::parse(&parser.name().to_string());
                return host.filter(|host| matches!(host, Host::Name(_))).ok_or_else(unnamed);
            }
            Step::Done | Step::Unnamed | Step::Malformed => return Err(unnamed()),
        }
    }
    Err(Problem::TooLarge)
}
