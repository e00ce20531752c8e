//! One client's connection, from its first request to its close. Each request is reported here, once.

use std::sync::Arc;

use agent_api::{HostPort, Origin};
use hyper::{Method, Response};
use tokio::sync::mpsc;

use super::{
    Caller, CallerSource, Inspection, OriginalDestination, Proxy, Report,
    admission::ConnectionSlot,
    allowance::CurrentAllowance,
    body::{self, Outgoing},
    http_server::{self, Ending, Exchange},
    problem::Problem,
    stream::{Activity, Duplex, Stream},
    token::Pass,
    tunnel::Tunnel,
    upstream::Upstream,
    upstream_pool::Pool,
    websocket::WebSocket,
};

pub struct Session<K> {
    pub proxy: Arc<Proxy<K>>,
    pub slot: ConnectionSlot,
    pub activity: Activity,
    pub inspected_tunnel: Option<InspectedTunnel>,
    pub upstream: Option<Upstream>,
    /// Set if this session is one stream of an HTTP/2 connection.
    pub pool: Option<Arc<Pool>>,
    pub allowance: CurrentAllowance,
}

/// The inspected tunnel that requests now come through.
#[derive(Clone)]
pub struct InspectedTunnel {
    pub origin: Origin,
    pub pass: Pass,
}

pub struct Answer {
    pub response: Response<Outgoing>,
    pub next_protocol: Option<NextProtocol>,
}

/// The protocol that the connection switches to after a response.
pub enum NextProtocol {
    Tunnel(Tunnel),
    WebSocket(WebSocket),
}

impl<K: CallerSource> Session<K> {
    pub async fn run(
        proxy: Arc<Proxy<K>>,
        slot: ConnectionSlot,
        original: Option<OriginalDestination>,
        client: impl Duplex,
    ) {
        let activity = Activity::new();
        let client = Stream::new(client, &activity);
        // Waits that can still send an error response time out after `idle_timeout`. This longer timeout ends all
        // others.
        let max_wait = proxy.limits.idle_timeout + proxy.limits.linger_timeout;
        let (allowance, sandbox, programs) = (CurrentAllowance::default(), slot.sandbox, slot.programs);
        let session = Self {
            proxy: Arc::clone(&proxy),
            slot,
            activity: activity.clone(),
            inspected_tunnel: None,
            upstream: None,
            pool: None,
            allowance: allowance.clone(),
        };
        let revocation = tokio::select! {
            biased;
            report = allowance.revoked(&proxy, sandbox, programs) => report,
            () = session.serve(original, client) => None,
            () = activity.idle_for(max_wait) => None,
        };
        if let Some(report) = revocation {
            proxy.callers.report(report).await;
        }
    }

    async fn serve(mut self, original: Option<OriginalDestination>, client: Stream) {
        let client = match original {
            Some(original) => self.enter_redirected(original, client).await,
            None => Some(client),
        };
        if let Some(client) = client {
            self.serve_requests(client).await;
        }
    }

    async fn serve_requests(mut self, mut client: Stream) {
        let limits = self.proxy.limits;
        loop {
            // Inside TLS a close means that the client gave up, so the upstream request should be cancelled.
            let may_half_close = !self.inspected_tunnel.as_ref().is_some_and(|tunnel| tunnel.origin.is_tls);
            let (sender, exchanges) = mpsc::channel(1);
            let (ending, next_protocol) = tokio::join!(
                http_server::serve(client, limits, may_half_close, sender),
                self.answer_all(exchanges)
            );
            client = match (ending, next_protocol) {
                (Ending::Clean(client), Some((NextProtocol::Tunnel(tunnel), report))) => {
                    let Some(inner) = self.enter(tunnel, client, report).await else { return };
                    inner
                }
                (_, Some((NextProtocol::Tunnel(_), report))) => {
                    return self.report_failed(report, &Problem::Disconnected).await;
                }
                (Ending::Clean(client), Some((NextProtocol::WebSocket(socket), report))) => {
                    return self.relay_websocket(socket, client, report).await;
                }
                (Ending::Unreadable(client, _), _) if self.has_begun_http2(&client) => {
                    return self.serve_streams(client).await;
                }
                (ending, _) => return self.close(ending).await,
            };
        }
    }

    async fn close(mut self, ending: Ending) {
        self.upstream = None;
        let (client, final_bytes) = match ending {
            Ending::Clean(client) => (client, Vec::new()),
            Ending::NoRequest(client) => (client, Problem::ClientTimeout("a request").to_bytes()),
            Ending::Unreadable(client, problem) => {
                self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
                self.proxy.report_unread(self.slot.sandbox, self.slot.process.clone(), &problem).await;
                (client, problem.to_bytes())
            }
            Ending::Broken => return,
        };
        client.close_gracefully(&final_bytes, self.proxy.limits.linger_timeout).await;
    }

    async fn answer_all(
        &mut self,
        mut exchanges: mpsc::Receiver<Exchange>,
    ) -> Option<(NextProtocol, Report)> {
        while let Some(exchange) = exchanges.recv().await {
            if let Some(next_protocol) = self.answer(exchange).await {
                return Some(next_protocol);
            }
        }
        None
    }

    pub async fn answer(
        &mut self,
        Exchange { request, mut reply }: Exchange,
    ) -> Option<(NextProtocol, Report)> {
        // Wait even if the client disconnects meanwhile, so that its slot stays taken and its request is still
        // reported.
        self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
        let Some(caller) = self.proxy.callers.caller(self.slot.sandbox, self.slot.programs).await else {
            self.proxy.log_unknown_caller(&format!("sandbox {}", self.slot.sandbox));
            reply.send(Problem::UnknownCaller.response().map(body::full));
            return None;
        };
        let mut report = Report::new(caller.sandbox.clone(), self.slot.process.clone());
        let work = async {
            if request.method() == Method::CONNECT {
                self.open_tunnel(request, &caller, &mut report).await
            } else {
                self.forward(request, &caller, &mut report).await
            }
        };
        let outcome = tokio::select! {
            // The rules are checked in the first poll of `work`, so even an abandoned request gets a verdict.
            biased;
            outcome = work => outcome,
            () = reply.abandoned() => Err(Problem::Disconnected),
        };
        let Answer { response, next_protocol } = match outcome {
            Ok(answer) => {
                report.status = Some(answer.response.status().as_u16());
                answer
            }
            Err(problem) => {
                report.fail(&problem);
                Answer { response: problem.response().map(body::full), next_protocol: None }
            }
        };
        if !matches!(next_protocol, Some(NextProtocol::Tunnel(_))) {
            self.report(report.clone()).await;
        }
        reply.send(response);
        next_protocol.map(|next_protocol| (next_protocol, report))
    }

    pub async fn report(&self, report: Report) {
        // The connection must not be ended as idle while its report is under way.
        self.activity.touch();
        self.proxy.callers.report(report).await;
    }

    pub fn inspection(
        &self,
        endpoint: &HostPort,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Inspection, Problem> {
        let decision = caller.rules.inspection(&endpoint.host, endpoint.port);
        let inspection = decision.as_ref().map_or(Inspection::Open, |(inspection, _)| *inspection);
        report.apply_verdict(decision.map(|(_, rule)| rule), caller.rules.is_audited())?;
        Ok(inspection)
    }

    /// Checks the token. A new pin is saved to disk before the token grants access to anything.
    pub async fn check_token(&self, pass: &Pass, caller: &Caller) -> Result<(), Problem> {
        let Pass::Token(token) = pass else { return Ok(()) };
        let token = token.as_deref();
        self.proxy.pins.check(&self.proxy.keys.signer, token.ok_or(Problem::NoToken)?, &caller.sandbox)?;
        if self.proxy.pins.need_saving() {
            let proxy = Arc::clone(&self.proxy);
            let saved = tokio::task::spawn_blocking(move || proxy.pins.save()).await;
            saved.map_err(|_| Problem::Upstream("the proxy failed while saving a token's pin".to_owned()))?;
        }
        Ok(())
    }
}
