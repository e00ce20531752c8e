//! Serves HTTP/2 inside an inspected tunnel.
//!
//! Each stream is a `Session` of its own, with one request. So it gets the same checks, the same rate limit and the same
//! report as a request in HTTP/1.1, it counts as a connection in the sandbox's quota, and a policy change ends it alone.

use std::{error::Error, sync::Arc};

use futures_util::future::BoxFuture;
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    rt::Executor,
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    CallerSource,
    body::{self, Outgoing},
    grant::CurrentGrant,
    headers,
    http_server::{Exchange, Reply},
    limits::{BUFFER_BYTES, CLIENT_WINDOW_BYTES, STREAMS},
    problem::{OwnResponse, Problem},
    session::Session,
    stream::Stream,
    upstream_pool::Pool,
};

/// As much of the client's preface as an HTTP/1.1 parser reads before it fails.
const PREFACE_START: &[u8] = b"PRI * HTTP/2";
const ESCAPED_IN_GRPC_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// hyper's task for one stream, which waits for the response and sends it. Dropping it resets the stream.
type Responder = BoxFuture<'static, ()>;

/// Collects the responders, which hyper would otherwise spawn. It makes one right after each call of the service.
#[derive(Clone)]
struct Responders(mpsc::UnboundedSender<Responder>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Responders {
    fn execute(&self, responder: F) {
        _ = self.0.send(Box::pin(responder));
    }
}

/// The streams of one connection.
struct Streams {
    tasks: JoinSet<()>,
    pool: Arc<Pool>,
    is_open: watch::Sender<bool>,
}

impl<K: CallerSource> Session<K> {
    /// Whether the client has begun HTTP/2, after ALPN or with prior knowledge.
    pub fn has_begun_http2(&self, client: &Stream) -> bool {
        self.inspected_tunnel.is_some() && client.unread().starts_with(PREFACE_START)
    }

    pub async fn serve_streams(self, client: Stream) {
        // Both are emptied before hyper is polled again.
        let (exchange_sender, mut exchanges) = mpsc::unbounded_channel();
        let (responder_sender, mut responders) = mpsc::unbounded_channel();
        let service = service_fn(move |request: Request<Incoming>| {
            let (is_grpc, (reply, response)) = (headers::is_grpc(request.headers()), Reply::of_stream());
            _ = exchange_sender.send(Exchange { request, reply });
            async move { for_stream(response.await.map_err(|_| h2::Reason::CANCEL)?, is_grpc) }
        });
        let mut connection = Box::pin(
            http2::Builder::new(Responders(responder_sender))
                .max_concurrent_streams(STREAMS)
                .max_pending_accept_reset_streams(STREAMS as usize)
                .max_header_list_size(self.proxy.limits.head_bytes as u32)
                .initial_stream_window_size(CLIENT_WINDOW_BYTES)
                // Streams that wait must not use up the window of the others.
                .initial_connection_window_size(CLIENT_WINDOW_BYTES * STREAMS)
                .max_send_buf_size(BUFFER_BYTES)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(client), service),
        );
        let mut streams =
            Streams { tasks: JoinSet::new(), pool: Arc::default(), is_open: watch::Sender::new(true) };
        let mut outcome = None;
        let problem = loop {
            tokio::select! {
                biased;
                Some(_) = streams.tasks.join_next() => {}
                Some(exchange) = exchanges.recv(), if outcome.is_none() || !exchanges.is_empty() => {
                    let Ok(responder) = responders.try_recv() else { break None };
                    if let Err(problem) = self.start_stream(exchange, responder, &mut streams) {
                        break Some(problem);
                    }
                }
                ended = &mut connection, if outcome.is_none() => outcome = Some(ended),
            }
            // The requests that arrived with the connection's end are still reported.
            if let Some(ended) = outcome.as_ref().filter(|_| exchanges.is_empty()) {
                break ended.as_ref().err().and_then(protocol_violation);
            }
        };
        drop((connection, exchanges, responders));
        streams.is_open.send_replace(false);
        if let Some(problem) = problem {
            self.proxy.rate_limiter.acquire(self.slot.sandbox).await;
            self.proxy.report_unread(self.slot.sandbox, &problem).await;
        }
        while streams.tasks.join_next().await.is_some() {}
    }

    /// Fails if the connection must be closed.
    fn start_stream(
        &self,
        exchange: Exchange,
        responder: Responder,
        streams: &mut Streams,
    ) -> Result<(), Problem> {
        let (proxy, sandbox) = (Arc::clone(&self.proxy), self.slot.sandbox);
        match self.slot.for_stream(&proxy.limits) {
            Ok(slot) => {
                let session = Self {
                    proxy,
                    slot,
                    activity: self.activity.clone(),
                    inspected_tunnel: self.inspected_tunnel.clone(),
                    upstream: None,
                    pool: Some(Arc::clone(&streams.pool)),
                    grant: CurrentGrant::default(),
                };
                streams.tasks.spawn(session.serve_stream(exchange, responder, streams.is_open.subscribe()));
            }
            Err(problem) if proxy.rate_limiter.try_acquire(sandbox) => {
                streams.tasks.spawn(async move {
                    proxy.report_unread(sandbox, &problem).await;
                    exchange.reply.send(problem.response().map(body::full));
                    responder.await;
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
        responder: Responder,
        mut is_open: watch::Receiver<bool>,
    ) {
        let (proxy, grant, sandbox) = (Arc::clone(&self.proxy), self.grant.clone(), self.slot.sandbox);
        let work = async {
            tokio::join!(responder, self.answer(exchange));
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
            report = grant.revoked(&proxy, sandbox) => report,
            () = work => None,
        };
        self.upstream = None;
        if let Some(report) = revocation {
            proxy.callers.report(report).await;
        }
    }
}

/// The problem, if it was the proxy that ended the connection because the client broke the protocol.
fn protocol_violation(error: &hyper::Error) -> Option<Problem> {
    let cause = error.source()?.downcast_ref::<h2::Error>().filter(|cause| cause.is_library())?;
    let reason = cause.reason().filter(|&reason| reason != h2::Reason::NO_ERROR)?;
    Some(Problem::malformed(format_args!("its HTTP/2 connection was closed with {reason:?}: {reason}")))
}

/// Puts the proxy's own error responses in the form that the client acts on.
fn for_stream(response: Response<Outgoing>, is_grpc: bool) -> Result<Response<Outgoing>, h2::Error> {
    match response.extensions().get::<OwnResponse>() {
        // This tells the client that it is safe to send the request again.
        Some(own) if own.may_retry => Err(h2::Reason::REFUSED_STREAM.into()),
        // A gRPC client shows neither the status nor the body of an ordinary response.
        Some(own) if is_grpc => {
            let code = match response.status() {
                StatusCode::FORBIDDEN => 7,                      // PERMISSION_DENIED
                StatusCode::PROXY_AUTHENTICATION_REQUIRED => 16, // UNAUTHENTICATED
                status if status.is_server_error() => 14,        // UNAVAILABLE
                _ => 13,                                         // INTERNAL
            };
            Ok(Response::builder()
                .header(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"))
                .header("grpc-status", code)
                .header(
                    "grpc-message",
                    utf8_percent_encode(own.text.trim_end(), ESCAPED_IN_GRPC_MESSAGE).to_string(),
                )
                .body(body::full("".into()))
                .map_err(|_| h2::Reason::INTERNAL_ERROR)?)
        }
        _ => Ok(response),
    }
}
