//! CONNECT tunnels. A client sends its ClientHello only after the 200, so the report waits until that has been checked.

use std::sync::{Arc, OnceLock};

use agent_api::{HostPort, Operation, Origin, Target};
use hyper::{Request, Response, body::Body};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    Caller, CallerSource, Host, Inspection, Report, Rules,
    allowance::Allowance,
    authority::HTTP_2,
    body,
    client_hello::{self, FirstMessage},
    problem::Problem,
    server_name,
    session::{Answer, InspectedTunnel, NextProtocol, Session},
    stream::Stream,
    target,
    token::{self, Pass},
};

pub struct Tunnel {
    endpoint: HostPort,
    inspection: Inspection,
    /// `None` for an inspected tunnel, whose first allowed request opens the connection.
    upstream: Option<TcpStream>,
    pass: Pass,
    rules: Arc<dyn Rules>,
    allowance: Arc<Allowance>,
}

/// Why a tunnel is closed at its start, and the bytes that are sent to the client.
pub struct Rejection(Problem, Vec<u8>);

impl Rejection {
    pub fn in_tls(problem: Problem) -> Self {
        Self(problem, client_hello::ACCESS_DENIED_ALERT.to_vec())
    }

    pub fn in_text(problem: Problem) -> Self {
        let text = problem.to_bytes();
        Self(problem, text)
    }
}

impl<K: CallerSource> Session<K> {
    pub async fn open_tunnel(
        &mut self,
        request: Request<body::Received>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Answer, Problem> {
        let (head, body) = request.into_parts();
        report.operation = Operation::Tunnel;
        report.set_target(Target::Malformed(None));
        let endpoint = target::endpoint_of(&head.uri, None)?;
        report.host = Some(endpoint.host.bare());
        report.set_target(Target::Tunnel(endpoint.clone()));
        if self.inspected_tunnel.is_some() || head.uri.scheme().is_some() || !body.is_end_stream() {
            return Err(Problem::malformed("CONNECT takes no URL and no body, and does not nest"));
        }
        target::check_host_header(&head, &endpoint, endpoint.port)?;
        let tunnel =
            self.admit_tunnel(endpoint, Pass::Token(token::presented(&head.headers)), caller, report).await?;
        Ok(Answer {
            response: Response::new(body::full("".into())),
            next_protocol: Some(NextProtocol::Tunnel(tunnel)),
        })
    }

    /// Checks a tunnel against the rules, and connects to its host unless its requests are to be inspected.
    pub async fn admit_tunnel(
        &mut self,
        endpoint: HostPort,
        pass: Pass,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Tunnel, Problem> {
        let inspection = self.inspection(&endpoint, caller, report)?;
        if !caller.rules.credentials(&endpoint.host, endpoint.port).is_empty() {
            self.check_token(&pass, caller).await?;
        }
        self.upstream = None;
        let allowance = self.hold_tunnel(&endpoint, inspection, report);
        let mut upstream = None;
        if inspection != Inspection::Inspected {
            let (stream, address) =
                self.proxy.dialer.connect(&endpoint, &self.slot, &*caller.rules, report).await?;
            allowance.address.get_or_init(|| address);
            upstream = Some(stream);
        }
        Ok(Tunnel { endpoint, inspection, upstream, pass, rules: Arc::clone(&caller.rules), allowance })
    }

    pub fn hold_tunnel(
        &self,
        endpoint: &HostPort,
        inspection: Inspection,
        report: &Report,
    ) -> Arc<Allowance> {
        self.allowance.hold(Allowance {
            endpoint: endpoint.clone(),
            inspection,
            request: None,
            credentials: Vec::new(),
            address: OnceLock::new(),
            report: report.clone(),
        })
    }

    /// Relays the tunnel until it closes, or returns the stream inside it if its requests are to be inspected.
    pub async fn enter(&mut self, tunnel: Tunnel, mut client: Stream, report: Report) -> Option<Stream> {
        let first_message = match self.check_first_message(&tunnel, &mut client).await {
            Ok(first_message) => first_message,
            Err(rejection) => {
                self.reject(rejection, client, report).await;
                return None;
            }
        };
        let Tunnel { endpoint, inspection, upstream, pass, rules, allowance: _held } = tunnel;
        let is_tls = matches!(first_message, FirstMessage::Hello(_));
        if inspection == Inspection::Inspected && is_tls {
            client = match self.terminate_tls(&endpoint.host, client).await {
                Ok(inner) => inner,
                Err(problem) => {
                    self.report_failed(report, &problem).await;
                    return None;
                }
            };
        }
        self.report(report.clone()).await;
        // Without a ClientHello, a checked tunnel relays nothing, not even the server's greeting.
        if let Some(mut upstream) = upstream.filter(|_| is_tls || inspection == Inspection::Open) {
            let named = match inspection {
                Inspection::Open if !rules.is_audited() => {
                    server_name::relay_until_named(&mut client, &mut upstream, &endpoint, &*rules).await
                }
                _ => Ok(()),
            };
            match named {
                Ok(()) => client.relay(upstream).await,
                Err(Problem::Disconnected) => {}
                Err(problem) => self.report_failed(report, &problem).await,
            }
            return None;
        }
        self.inspected_tunnel = Some(InspectedTunnel { origin: Origin { endpoint, is_tls }, pass });
        Some(client)
    }

    pub async fn reject(&self, Rejection(problem, final_bytes): Rejection, client: Stream, report: Report) {
        self.report_failed(report, &problem).await;
        client.close_gracefully(&final_bytes, self.proxy.limits.linger_timeout).await;
    }

    pub async fn report_failed(&self, mut report: Report, problem: &Problem) {
        report.fail(problem);
        report.status = None;
        self.report(report).await;
    }

    async fn check_first_message(
        &self,
        tunnel: &Tunnel,
        client: &mut Stream,
    ) -> Result<FirstMessage, Rejection> {
        let (host, limits) = (&tunnel.endpoint.host, &self.proxy.limits);
        if let (Inspection::Open, Some(upstream)) = (tunnel.inspection, &tunnel.upstream) {
            if matches!(host, Host::Address(_)) {
                return Ok(FirstMessage::Other);
            }
            let mut greeting = [0];
            tokio::select! {
                biased;
                () = client.wait_for_input() => {}
                // A server that speaks first does not speak TLS.
                _ = upstream.peek(&mut greeting) => return Ok(FirstMessage::Other),
                () = self.activity.idle_for(limits.idle_timeout) => {
                    return Err(Rejection(Problem::Timeout("the tunnel's first byte".to_owned()), Vec::new()));
                }
            }
        }
        let first_message = timeout(limits.handshake_timeout, client_hello::read(client))
            .await
            .map_err(|_| Rejection::in_text(Problem::ClientTimeout("the tunnel's first message")))?
            .map_err(Rejection::in_tls)?;
        let needs_name = tunnel.inspection != Inspection::Open && matches!(host, Host::Name(_));
        match &first_message {
            FirstMessage::Hello(Some(named)) if named != host => Err(Rejection::in_tls(Problem::forbidden(
                format_args!("the TLS ClientHello names {named}, not {host}"),
            ))),
            FirstMessage::Hello(None) if needs_name => Err(Rejection::in_tls(Problem::forbidden(
                format_args!("the TLS ClientHello does not name {host}"),
            ))),
            _ => Ok(first_message),
        }
    }

    async fn terminate_tls(&mut self, host: &Host, client: Stream) -> Result<Stream, Problem> {
        let mut config = self
            .proxy
            .keys
            .authority
            .server_for(host)
            .map_err(|error| Problem::Upstream(error.to_string()))?;
        if !self.slot.claim_http2() {
            Arc::make_mut(&mut config).alpn_protocols.retain(|protocol| protocol != HTTP_2);
        }
        let handshake =
            timeout(self.proxy.limits.handshake_timeout, TlsAcceptor::from(config).accept(client));
        let inner = handshake
            .await
            .map_err(|_| Problem::ClientTimeout("its side of the TLS handshake"))?
            .map_err(|cause| {
                Problem::Upstream(format!("TLS with the client failed; it must trust Paddock's CA: {cause}"))
            })?;
        if inner.get_ref().1.alpn_protocol() != Some(HTTP_2) {
            self.slot.release_http2();
        }
        Ok(Stream::new(inner, &self.activity))
    }
}
