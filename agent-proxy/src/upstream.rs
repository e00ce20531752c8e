//! An HTTP connection to an origin. It serves one client's connection, so sandboxes never share one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
};

use agent_api::Origin;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::Body,
    client::conn::http1,
    header::{ACCEPT, HeaderValue},
};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use super::{
    CallerSource, Report, Rules,
    authority::HTTP_2,
    body::{self, BodyError, Received},
    dial::{Offer, Route},
    http2_inbox::Inbox,
    http2_outbox::Outbox,
    limits::{BUFFER_BYTES, HEADER_LINES, SERVER_WINDOW_BYTES, STREAMS},
    problem::Problem,
    session::Session,
    stream::{Activity, Duplex, Stream},
    upload::{Progress, Upload, UploadGuard},
};

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2 {
        sender: h2::client::SendRequest<Bytes>,
        /// Bounds the requests that wait for a stream. h2 keeps even the cancelled ones until it has sent them.
        queue: Arc<Outbox>,
        /// The task that sends the last request's body. Dropping it resets that stream.
        uploading: JoinSet<()>,
    },
}

impl Sender {
    async fn send(
        &mut self,
        request: Request<Upload>,
        activity: &Activity,
    ) -> Result<Response<Received>, BodyError> {
        let (sender, queue, uploading) = match self {
            Self::Http1(sender) => return Ok(sender.send_request(request).await?.map(body::of_http1)),
            Self::Http2 { sender, queue, uploading } => (sender, queue, uploading),
        };
        let (mut head, upload) = request.into_parts();
        if head.headers.is_empty() {
            // Only a header can hold room in the queue, and this one means the same as its absence.
            head.headers.insert(ACCEPT, HeaderValue::from_static("*/*"));
        }
        queue.count_headers(&mut head.headers).await;
        let is_empty = upload.is_end_stream();
        // A clone can queue a request while the server's limit on streams is reached. A failure means that the
        // connection has ended, and that nothing was sent.
        let started = sender.clone().send_request(Request::from_parts(head, ()), is_empty);
        let (response, stream) = started.map_err(|_| BodyError::NotSent)?;
        *uploading = JoinSet::new();
        if !is_empty {
            uploading.spawn(Outbox::new(activity).send_body(stream, upload));
        }
        let (head, body) = response.await?.into_parts();
        let (body, copier) = Inbox::new(body, &head.headers, activity);
        tokio::spawn(copier);
        Ok(Response::from_parts(head, body.boxed_unsync()))
    }
}

/// The task that drives a connection. Dropping it closes the connection.
#[derive(Default)]
struct Driver {
    task: JoinSet<()>,
    /// Set once the server has refused a request. It may still be answering others.
    is_retired: AtomicBool,
}

pub struct Upstream {
    origin: Origin,
    pub route: Route,
    sender: Sender,
    driver: Arc<Driver>,
    has_answered: bool,
    /// The body of the last request that got a response.
    pub upload: Option<UploadGuard>,
}

impl Upstream {
    async fn handshake(
        origin: &Origin,
        route: Route,
        stream: Stream,
        is_http2: bool,
    ) -> Result<Self, BodyError> {
        let mut driver = Driver::default();
        let sender = if is_http2 {
            let handshake = h2::client::Builder::new()
                .enable_push(false)
                .initial_max_send_streams(STREAMS as usize)
                .initial_window_size(SERVER_WINDOW_BYTES)
                // A response that the client does not read must not use up the window of the others.
                .initial_connection_window_size(SERVER_WINDOW_BYTES * STREAMS)
                .max_header_list_size(BUFFER_BYTES as u32)
                .handshake(stream);
            let (sender, connection) = handshake.await?;
            driver.task.spawn(async { drop(connection.await) });
            Sender::Http2 {
                sender,
                queue: Arc::new(Outbox::new(&Activity::new())),
                uploading: JoinSet::new(),
            }
        } else {
            let handshake = http1::Builder::new()
                .max_buf_size(BUFFER_BYTES)
                .max_headers(HEADER_LINES)
                .preserve_header_case(true)
                .handshake(TokioIo::new(stream));
            let (sender, connection) = handshake.await?;
            driver.task.spawn(async { drop(connection.with_upgrades().await) });
            Sender::Http1(sender)
        };
        let driver = Arc::new(driver);
        Ok(Self { origin: origin.clone(), route, sender, driver, has_answered: false, upload: None })
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2 { .. })
    }

    /// Another handle to the connection, if it can carry several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2 { sender, queue, .. } = &self.sender else { return None };
        Some(Self {
            origin: self.origin.clone(),
            route: self.route,
            sender: Sender::Http2 {
                sender: sender.clone(),
                queue: Arc::clone(queue),
                uploading: JoinSet::new(),
            },
            driver: Arc::clone(&self.driver),
            has_answered: false,
            upload: None,
        })
    }

    pub fn is_ready(&self) -> bool {
        let is_ready = match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2 { sender, .. } => {
                matches!(
                    sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
                    Poll::Ready(Ok(()))
                )
            }
        };
        is_ready && !self.driver.is_retired.load(Ordering::Relaxed)
    }
}

/// Lets a connection's task see that the last response has ended, or that the upstream has closed.
pub async fn settle() {
    tokio::task::yield_now().await;
}

/// Whether the error proves that the server did not act on the request, as when its GOAWAY crossed it.
fn was_not_processed(error: &BodyError) -> bool {
    match error {
        BodyError::NotSent => true,
        BodyError::Peer(cause) => cause.is_canceled(),
        BodyError::Reset(cause) if cause.is_remote() => match cause.reason() {
            Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
            reason => reason == Some(h2::Reason::REFUSED_STREAM),
        },
        _ => false,
    }
}

impl<K: CallerSource> Session<K> {
    /// Reuses an open connection if it suits this request, and otherwise opens a new one.
    pub async fn connect_upstream(
        &mut self,
        origin: &Origin,
        offer: Offer,
        rules: &dyn Rules,
        report: &mut Report,
    ) -> Result<Upstream, Problem> {
        let mut is_suitable = |upstream: &Upstream| {
            upstream.origin == *origin
                && upstream.is_ready()
                && !(offer == Offer::OnlyHttp1 && upstream.is_http2())
                && upstream.route.check(&origin.endpoint, rules, report).is_ok()
        };
        if let Some(last) = self.upstream.take() {
            settle().await;
            if is_suitable(&last) {
                return Ok(last);
            }
        }
        let Some(pool) = &self.pool else { return self.open_upstream(origin, offer, rules, report).await };
        if let Some(found) = pool.take(&mut is_suitable) {
            return Ok(found);
        }
        let _turn = pool.turn_to_connect().await;
        if let Some(found) = pool.take(&mut is_suitable) {
            return Ok(found);
        }
        self.open_upstream(origin, offer, rules, report).await.inspect(|upstream| pool.add_new(upstream))
    }

    async fn open_upstream(
        &self,
        origin: &Origin,
        offer: Offer,
        rules: &dyn Rules,
        report: &mut Report,
    ) -> Result<Upstream, Problem> {
        let (dialer, endpoint) = (&self.proxy.dialer, &origin.endpoint);
        let (stream, route, is_http2) = if origin.is_tls {
            let (stream, route) = dialer.connect_tls(endpoint, offer, &self.slot, rules, report).await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP_2);
            (self.watched(stream, is_http2), route, is_http2)
        } else {
            let (stream, route) = dialer.connect(endpoint, &self.slot, rules, report).await?;
            // Without TLS there is nothing to negotiate, so the server gets what the client expects it to speak.
            (self.watched(stream, self.is_stream()), route, self.is_stream())
        };
        Upstream::handshake(origin, route, stream, is_http2)
            .await
            .map_err(|error| Problem::unusable(origin, &error))
    }

    /// Only a connection that carries nothing but this session's messages shows that the session is active.
    fn watched(&self, stream: impl Duplex, is_http2: bool) -> Stream {
        let activity = if is_http2 || self.is_stream() { Activity::new() } else { self.activity.clone() };
        Stream::new(stream, &activity)
    }

    /// Whether this session is one stream of an HTTP/2 connection.
    pub fn is_stream(&self) -> bool {
        self.pool.is_some()
    }

    /// Sends the request and waits for the response's head, until the session has been idle for too long.
    pub async fn send(
        &mut self,
        upstream: Upstream,
        request: Request<Upload>,
    ) -> Result<Response<Received>, Problem> {
        let (upload, is_stream) = (request.body().clone(), self.is_stream());
        // A server that closes a new HTTP/1.1 connection would close the next one too.
        let may_retry = upstream.has_answered || upstream.is_http2();
        let Upstream { origin, sender, driver, has_answered, .. } = self.upstream.insert(upstream);
        self.activity.touch();
        let error = tokio::select! {
            biased;
            outcome = sender.send(request, &self.activity) => match outcome {
                Ok(response) => {
                    *has_answered = true;
                    return Ok(response);
                }
                Err(error) => Some(error),
            },
            () = self.activity.idle_for(self.proxy.limits.idle_timeout) => None,
        };
        Err(match (error, upload.progress()) {
            // Resetting its stream is how an HTTP/2 client cancels a request.
            (_, Progress::Broken) if is_stream => Problem::Disconnected,
            (_, Progress::Broken) => Problem::malformed("its body is cut short or wrongly chunked"),
            (Some(error), _) if may_retry && was_not_processed(&error) => {
                driver.is_retired.store(true, Ordering::Relaxed);
                Problem::NotProcessed(origin.to_string())
            }
            (Some(error), _) => Problem::unusable(origin, &error),
            (None, Progress::WaitingForClient) => Problem::ClientTimeout("the request's body"),
            (None, Progress::Flowing) => Problem::Timeout(format!("the response from {origin}")),
        })
    }
}
