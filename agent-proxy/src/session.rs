//! One client's connection, from its first request to its close. Each request is reported here, once.

use std::sync::Arc;

use agent_api::{HostPort, Origin};
use hyper::{Method, Response, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;

use super::{
    Caller, Keeper, Passage, Proxy, Report,
    admission::Seat,
    body::{self, Outgoing},
    claim::{Claim, Current},
    problem::Problem,
    stream::{Activity, Duplex, Stream},
    tunnel::Tunnel,
    upstream::Upstream,
    wire::{self, Ending, Exchange},
};

pub struct Session<K> {
    pub proxy: Arc<Proxy<K>>,
    pub seat: Seat,
    pub activity: Activity,
    pub inside: Option<Inside>,
    pub upstream: Option<Upstream>,
    pub claim: Current,
}

/// The inspected tunnel that requests now come through, and the token that its CONNECT bore.
pub struct Inside {
    pub origin: Origin,
    pub token: Option<String>,
}

pub struct Answer {
    pub response: Response<Outgoing>,
    pub sequel: Option<Sequel>,
}

/// What the connection turns into after a response.
pub enum Sequel {
    Tunnel(Tunnel),
    WebSocket(OnUpgrade, Arc<Claim>),
}

impl<K: Keeper> Session<K> {
    pub async fn run(proxy: Arc<Proxy<K>>, seat: Seat, client: impl Duplex) {
        let activity = Activity::new();
        let client = Stream::new(client, &activity);
        // A wait that can still be answered gives up after the idle time. This ends all others.
        let patience = proxy.limits.idle_time + proxy.limits.parting_time;
        let (claim, sandbox) = (Current::default(), seat.sandbox);
        let session = Self {
            proxy: Arc::clone(&proxy),
            seat,
            activity: activity.clone(),
            inside: None,
            upstream: None,
            claim: claim.clone(),
        };
        let revocation = tokio::select! {
            biased;
            report = claim.revoked(&proxy, sandbox) => report,
            () = session.converse(client) => None,
            () = activity.silence(patience) => None,
        };
        if let Some(report) = revocation {
            proxy.keeper.report(report).await;
        }
    }

    async fn converse(mut self, mut client: Stream) {
        let limits = self.proxy.limits;
        loop {
            // Inside TLS a close means that the client gave up, and the upstream should stop working for it.
            let may_half_close = !self.inside.as_ref().is_some_and(|inside| inside.origin.is_tls);
            let (sender, exchanges) = mpsc::channel(1);
            let (ending, sequel) =
                tokio::join!(wire::serve(client, limits, may_half_close, sender), self.answer_all(exchanges));
            client = match (ending, sequel) {
                (Ending::Clean(client), Some((Sequel::Tunnel(tunnel), report))) => {
                    let Some(inner) = self.enter(tunnel, client, report).await else { return };
                    inner
                }
                (_, Some((Sequel::Tunnel(_), report))) => {
                    return self.report_failed(report, &Problem::Gone).await;
                }
                (Ending::Clean(client), Some((Sequel::WebSocket(upgrade, _claim), _))) => {
                    let Ok(upstream) = upgrade.await else { return };
                    return client.relay(TokioIo::new(upstream)).await;
                }
                (ending, _) => return self.close(ending).await,
            };
        }
    }

    async fn close(mut self, ending: Ending) {
        self.upstream = None;
        let (client, last_words) = match ending {
            Ending::Clean(client) => (client, Vec::new()),
            Ending::Mute(client) => (client, Problem::Slow("a request").written_out()),
            Ending::Unreadable(client, problem) => {
                self.proxy.pacer.wait_for_turn(self.seat.sandbox).await;
                self.proxy.report_unread(self.seat.sandbox, &problem).await;
                (client, problem.written_out())
            }
            Ending::Broken => return,
        };
        client.part(&last_words, self.proxy.limits.parting_time).await;
    }

    async fn answer_all(&mut self, mut exchanges: mpsc::Receiver<Exchange>) -> Option<(Sequel, Report)> {
        while let Some(exchange) = exchanges.recv().await {
            if let Some(sequel) = self.answer(exchange).await {
                return Some(sequel);
            }
        }
        None
    }

    async fn answer(&mut self, Exchange { request, mut reply }: Exchange) -> Option<(Sequel, Report)> {
        // Even if the client leaves meanwhile: its seat stays taken, and its request is still reported.
        self.proxy.pacer.wait_for_turn(self.seat.sandbox).await;
        let Some(caller) = self.proxy.keeper.caller(self.seat.sandbox).await else {
            self.proxy.log_stranger(&format!("sandbox {}", self.seat.sandbox));
            reply.send(Problem::Stranger.response().map(body::whole));
            return None;
        };
        let mut report = Report::new(caller.sandbox.clone());
        let work = async {
            if request.method() == Method::CONNECT {
                self.open_tunnel(request, &caller, &mut report).await
            } else {
                self.forward(request, &caller, &mut report).await
            }
        };
        let outcome = tokio::select! {
            // The work is judged in its first poll, so even an abandoned request has its verdict.
            biased;
            outcome = work => outcome,
            () = reply.abandoned() => Err(Problem::Gone),
        };
        let Answer { response, sequel } = match outcome {
            Ok(answer) => {
                report.status = Some(answer.response.status().as_u16());
                answer
            }
            Err(problem) => {
                report.fail(&problem);
                Answer { response: problem.response().map(body::whole), sequel: None }
            }
        };
        if !matches!(sequel, Some(Sequel::Tunnel(_))) {
            self.report(report.clone()).await;
        }
        reply.send(response);
        sequel.map(|sequel| (sequel, report))
    }

    pub async fn report(&self, report: Report) {
        // The connection must not be ended as idle while its report is under way.
        self.activity.touch();
        self.proxy.keeper.report(report).await;
    }

    pub fn passage(
        &self,
        endpoint: &HostPort,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Passage, Problem> {
        let ruling = caller.rules.passage(&endpoint.host, endpoint.port);
        let passage = ruling.as_ref().map_or(Passage::Open, |(passage, _)| *passage);
        report.weigh(ruling.map(|(_, rule)| rule), caller.rules.is_audited())?;
        Ok(passage)
    }

    /// A new pin is on disk before the token opens anything.
    pub async fn check_token(&self, token: Option<&str>, caller: &Caller) -> Result<(), Problem> {
        self.proxy.pins.check(&self.proxy.keys.signer, token.ok_or(Problem::NoToken)?, &caller.sandbox)?;
        if self.proxy.pins.need_saving() {
            let proxy = Arc::clone(&self.proxy);
            let saved = tokio::task::spawn_blocking(move || proxy.pins.save()).await;
            saved.map_err(|_| Problem::Upstream("the proxy failed while saving a token's pin".to_owned()))?;
        }
        Ok(())
    }
}
