//! Serves HTTP/2 inside an inspected tunnel.
//!
//! Each stream is a `Session` of its own, with one request. So it gets the same checks, the same rate limit and the same
//! report as a request in HTTP/1.1, it counts as a connection in the sandbox's quota, and a policy change ends it alone.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use h2::{
    RecvStream,
    server::{Builder, Connection, SendResponse},
};
use http_body_util::BodyExt;
use hyper::Request;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    CallerSource,
    allowance::CurrentAllowance,
    body,
    http_server::Exchange,
    http2_inbox::Inbox,
    http2_responder::Responder,
    limits::{CLIENT_WINDOW_BYTES, STREAMS},
    problem::Problem,
    session::Session,
    stream::Stream,
    upstream_pool::Pool,
};

/// As much of the client's preface as an HTTP/1.1 parser reads before it fails.
const PREFACE_START: &[u8] = b"PRI * HTTP/2";

/// The streams of one connection.
struct Streams {
    tasks: JoinSet<()>,
    /// These run in the connection's task, so that its frames are copied before another connection is read.
    copiers: FuturesUnordered<BoxFuture<'static, ()>>,
    pool: Arc<Pool>,
    is_open: watch::Sender<bool>,
}

impl<K: CallerSource> Session<K> {
    /// Whether the client has begun HTTP/2, after ALPN or with prior knowledge.
    pub fn has_begun_http2(&self, client: &Stream) -> bool {
        self.inspected_tunnel.is_some() && client.unread().starts_with(PREFACE_START)
    }

    pub async fn serve_streams(mut self, client: Stream) {
        if !self.slot.claim_http2() {
            return self.report_connection(&Problem::SandboxConnectionLimit).await;
        }
        let handshake = Builder::new()
            .max_concurrent_streams(STREAMS)
            .max_pending_accept_reset_streams(STREAMS as usize)
            .max_header_list_size(self.proxy.limits.head_bytes as u32)
            .initial_window_size(CLIENT_WINDOW_BYTES)
            // Streams that wait must not use up the window of the others.
            .initial_connection_window_size(CLIENT_WINDOW_BYTES * STREAMS)
            .handshake(client);
        let mut streams = Streams {
            tasks: JoinSet::new(),
            copiers: FuturesUnordered::new(),
            pool: Arc::default(),
            is_open: watch::Sender::new(true),
        };
        let problem = match timeout(self.proxy.limits.head_timeout, Box::pin(handshake)).await {
            Ok(Ok(connection)) => Box::pin(self.accept_streams(connection, &mut streams)).await,
            Ok(Err(error)) => protocol_violation(&error),
            Err(_) => Some(Problem::ClientTimeout("its HTTP/2 preface")),
        };
        streams.is_open.send_replace(false);
        while streams.copiers.next().await.is_some() {}
        if let Some(problem) = problem {
            self.report_connection(&problem).await;
        }
        while streams.tasks.join_next().await.is_some() {}
    }

    async fn report_connection(&self, problem: &Problem) {
        self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
        self.proxy.report_unread(self.slot.sandbox, self.slot.process.clone(), problem).await;
    }

    /// Drives the connection until it ends. Returns the problem, if the client was at fault.
    async fn accept_streams(
        &self,
        mut connection: Connection<Stream, Bytes>,
        streams: &mut Streams,
    ) -> Option<Problem> {
        let limits = &self.proxy.limits;
        let (mut has_served, mut is_closing) = (false, false);
        loop {
            // The limit on a time with no stream. Other frames, such as PINGs, do not extend it.
            let patience = match (is_closing, has_served) {
                (false, _) => limits.head_timeout,
                // A slow client acknowledges the GOAWAY only once it has read its last response.
                (true, true) => limits.idle_timeout,
                (true, false) => limits.linger_timeout,
            };
            let has_no_stream = streams.tasks.is_empty();
            tokio::select! {
                biased;
                Some(_) = streams.tasks.join_next() => {}
                accepted = connection.accept() => {
                    let (request, stream) = match accepted? {
                        Ok(accepted) => accepted,
                        Err(error) => return protocol_violation(&error),
                    };
                    has_served = true;
                    if let Err(problem) = self.start_stream(request, stream, streams) {
                        return Some(problem);
                    }
                }
                Some(()) = streams.copiers.next() => {}
                () = sleep(patience), if has_no_stream => {
                    if std::mem::replace(&mut is_closing, true) {
                        return None;
                    }
                    connection.graceful_shutdown();
                }
            }
        }
    }

    /// Fails if the connection must be closed.
    fn start_stream(
        &self,
        request: Request<RecvStream>,
        stream: SendResponse<Bytes>,
        streams: &mut Streams,
    ) -> Result<(), Problem> {
        let (proxy, sandbox, activity) =
            (Arc::clone(&self.proxy), self.slot.sandbox, self.activity.of_stream());
        let (head, body) = request.into_parts();
        let (body, copier) = Inbox::new(body, &head.headers, &activity);
        let mut request = Request::from_parts(head, body);
        let (mut responder, reply) = Responder::new(&mut request, stream);
        match self.slot.for_stream(&proxy.limits) {
            Ok(slot) => {
                let session = Self {
                    proxy,
                    slot,
                    activity,
                    inspected_tunnel: self.inspected_tunnel.clone(),
                    upstream: None,
                    pool: Some(Arc::clone(&streams.pool)),
                    allowance: CurrentAllowance::default(),
                };
                let exchange = Exchange { request: request.map(BodyExt::boxed_unsync), reply };
                streams.copiers.push(Box::pin(copier));
                streams.tasks.spawn(session.serve_stream(exchange, responder, streams.is_open.subscribe()));
            }
            Err(problem) if proxy.rate_limiter.try_acquire(sandbox) => {
                let process = self.slot.process.clone();
                streams.tasks.spawn(async move {
                    proxy.report_unread(sandbox, process, &problem).await;
                    reply.send(problem.response().map(body::full));
                    _ = timeout(proxy.limits.head_timeout, responder.run(&activity)).await;
                });
            }
            // A stream keeps its slot until it is reported, even if it is reset. So a rapid reset attack ends here.
            Err(problem) => return Err(problem),
        }
        Ok(())
    }

    async fn serve_stream(
        mut self,
        exchange: Exchange,
        mut responder: Responder,
        mut is_open: watch::Receiver<bool>,
    ) {
        let (proxy, allowance) = (Arc::clone(&self.proxy), self.allowance.clone());
        let (sandbox, programs) = (self.slot.sandbox, self.slot.programs);
        let activity = self.activity.clone();
        let work = async {
            tokio::join!(responder.run(&activity), self.answer(exchange));
            let Some(mut upstream) = self.upstream.take() else { return };
            if let Some(upload) = upstream.upload.take() {
                tokio::select! {
                    () = upload.ended() => {}
                    _ = is_open.wait_for(|is_open| !is_open) => return,
                }
            }
            if let Some(pool) = &self.pool {
                pool.give_back(upstream).await;
            }
        };
        let revocation = tokio::select! {
            biased;
            report = allowance.revoked(&proxy, sandbox, programs) => report,
            () = work => return,
            // This is later than the timeouts that can still send an error response.
            () = activity.idle_for(proxy.limits.idle_timeout + proxy.limits.linger_timeout) => None,
        };
        responder.cancel();
        self.upstream = None;
        if let Some(report) = revocation {
            proxy.callers.report(report).await;
        }
    }
}

/// The problem, if it was the proxy that ended the connection because the client broke the protocol.
fn protocol_violation(error: &h2::Error) -> Option<Problem> {
    let reason = error.reason().filter(|&reason| error.is_library() && reason != h2::Reason::NO_ERROR)?;
    Some(Problem::malformed(format_args!("its HTTP/2 connection was closed with {reason:?}: {reason}")))
}
