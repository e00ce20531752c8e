//! CONNECT. A client sends its hello only after the 200, so the report waits until the hello is judged.

use std::sync::{Arc, OnceLock};

use agent_api::{HostPort, Operation, Origin, Target};
use hyper::{
    Request, Response,
    body::{Body, Incoming},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    Caller, Host, Keeper, Passage, Report, Rules, body,
    claim::Claim,
    hello::{self, Opening},
    problem::Problem,
    server_name,
    session::{Answer, Inside, Sequel, Session},
    stream::Stream,
    target, token,
};

pub struct Tunnel {
    endpoint: HostPort,
    passage: Passage,
    /// An inspected tunnel has none: its first allowed request makes the connection.
    upstream: Option<TcpStream>,
    token: Option<String>,
    rules: Arc<dyn Rules>,
    claim: Arc<Claim>,
}

/// Why a tunnel ends at its start, and what the client is sent.
struct Rejection(Problem, Vec<u8>);

impl Rejection {
    fn in_tls(problem: Problem) -> Self {
        Self(problem, hello::DENIAL.to_vec())
    }

    fn in_text(problem: Problem) -> Self {
        let text = problem.written_out();
        Self(problem, text)
    }
}

impl<K: Keeper> Session<K> {
    pub async fn open_tunnel(
        &mut self,
        request: Request<Incoming>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Answer, Problem> {
        let (head, body) = request.into_parts();
        report.operation = Operation::Tunnel;
        report.aim(Target::Malformed(None));
        let endpoint = target::endpoint_of(&head.uri, None)?;
        report.host = Some(endpoint.host.bare());
        report.aim(Target::Tunnel(endpoint.clone()));
        if self.inside.is_some() || head.uri.scheme().is_some() || !body.is_end_stream() {
            return Err(Problem::malformed("CONNECT takes no URL and no body, and does not nest"));
        }
        target::check_host_header(&head, &endpoint, endpoint.port)?;
        let passage = self.passage(&endpoint, caller, report)?;
        let token = token::presented(&head.headers);
        if !caller.rules.credentials(&endpoint.host, endpoint.port).is_empty() {
            self.check_token(token.as_deref(), caller).await?;
        }
        self.upstream = None;
        let claim = self.claim.hold(Claim {
            endpoint: endpoint.clone(),
            passage,
            request: None,
            credentials: Vec::new(),
            address: OnceLock::new(),
            report: report.clone(),
        });
        let mut upstream = None;
        if passage != Passage::Inspected {
            let (stream, address) =
                self.proxy.dialer.connect(&endpoint, &self.seat, &*caller.rules, report).await?;
            claim.address.get_or_init(|| address);
            upstream = Some(stream);
        }
        let sequel = Sequel::Tunnel(Tunnel {
            endpoint,
            passage,
            upstream,
            token,
            rules: Arc::clone(&caller.rules),
            claim,
        });
        Ok(Answer { response: Response::new(body::whole("".into())), sequel: Some(sequel) })
    }

    /// Carries the tunnel to its end, or gives back the stream of requests inside it.
    pub async fn enter(&mut self, tunnel: Tunnel, mut client: Stream, report: Report) -> Option<Stream> {
        let opening = match self.judge_opening(&tunnel, &mut client).await {
            Ok(opening) => opening,
            Err(Rejection(problem, last_words)) => {
                self.report_failed(report, &problem).await;
                client.part(&last_words, self.proxy.limits.parting_time).await;
                return None;
            }
        };
        let Tunnel { endpoint, passage, upstream, token, rules, claim: _held } = tunnel;
        let is_tls = matches!(opening, Opening::Hello(_));
        if passage == Passage::Inspected && is_tls {
            client = match self.end_tls(&endpoint.host, client).await {
                Ok(inner) => inner,
                Err(problem) => {
                    self.report_failed(report, &problem).await;
                    return None;
                }
            };
        }
        self.report(report.clone()).await;
        // Without a hello, a checked tunnel relays nothing, not even the server's greeting.
        if let Some(mut upstream) = upstream.filter(|_| is_tls || passage == Passage::Open) {
            let named = match passage {
                Passage::Open if !rules.is_audited() => {
                    server_name::relay_until_named(&mut client, &mut upstream, &endpoint, &*rules).await
                }
                _ => Ok(()),
            };
            match named {
                Ok(()) => client.relay(upstream).await,
                Err(Problem::Gone) => {}
                Err(problem) => self.report_failed(report, &problem).await,
            }
            return None;
        }
        self.inside = Some(Inside { origin: Origin { endpoint, is_tls }, token });
        Some(client)
    }

    pub async fn report_failed(&self, mut report: Report, problem: &Problem) {
        report.fail(problem);
        report.status = None;
        self.report(report).await;
    }

    async fn judge_opening(&self, tunnel: &Tunnel, client: &mut Stream) -> Result<Opening, Rejection> {
        let (host, limits) = (&tunnel.endpoint.host, &self.proxy.limits);
        if let (Passage::Open, Some(upstream)) = (tunnel.passage, &tunnel.upstream) {
            if matches!(host, Host::Address(_)) {
                return Ok(Opening::Other);
            }
            let mut greeting = [0];
            tokio::select! {
                biased;
                () = client.wait_for_input() => {}
                // A server that speaks first does not speak TLS.
                _ = upstream.peek(&mut greeting) => return Ok(Opening::Other),
                () = self.activity.silence(limits.idle_time) => {
                    return Err(Rejection(Problem::Silent("the tunnel's first byte".to_owned()), Vec::new()));
                }
            }
        }
        let opening = timeout(limits.hello_time, hello::read(client))
            .await
            .map_err(|_| Rejection::in_text(Problem::Slow("the tunnel's first message")))?
            .map_err(Rejection::in_tls)?;
        let needs_name = tunnel.passage != Passage::Open && matches!(host, Host::Name(_));
        match &opening {
            Opening::Hello(Some(named)) if named != host => Err(Rejection::in_tls(Problem::forbidden(
                format_args!("the TLS hello names {named}, not {host}"),
            ))),
            Opening::Hello(None) if needs_name => {
                Err(Rejection::in_tls(Problem::forbidden(format_args!("the TLS hello does not name {host}"))))
            }
            _ => Ok(opening),
        }
    }

    async fn end_tls(&self, host: &Host, client: Stream) -> Result<Stream, Problem> {
        let config = self
            .proxy
            .keys
            .authority
            .server_for(host)
            .map_err(|error| Problem::Upstream(error.to_string()))?;
        let handshake = timeout(self.proxy.limits.hello_time, TlsAcceptor::from(config).accept(client));
        let inner = handshake.await.map_err(|_| Problem::Slow("its side of the TLS handshake"))?.map_err(
            |cause| {
                Problem::Upstream(format!("TLS with the client failed; it must trust Paddock's CA: {cause}"))
            },
        )?;
        Ok(Stream::new(inner, &self.activity))
    }
}
