//! An HTTP connection to an origin. It serves one client's connection, so sandboxes never share one.

use std::{
    error::Error,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use agent_api::Origin;
use futures_util::future::Either;
use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::{http1, http2},
    rt::Executor,
};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use super::{
    CallerSource, Report, Rules,
    authority::HTTP_2,
    dial::{Offer, Route},
    limits::{BUFFER_BYTES, HEADER_LINES, SERVER_WINDOW_BYTES, STREAMS},
    lock,
    problem::Problem,
    session::Session,
    stream::Stream,
    upload::{Progress, Upload, UploadGuard},
};

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// The tasks that drive a connection. Dropping it closes the connection.
#[derive(Default)]
struct Driver {
    tasks: Mutex<JoinSet<()>>,
    /// Set once the server has refused a request. It may still be answering others.
    is_retired: AtomicBool,
}

#[derive(Clone)]
struct Spawner(Weak<Driver>);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Spawner {
    fn execute(&self, task: F) {
        if let Some(driver) = self.0.upgrade() {
            let mut tasks = lock(&driver.tasks);
            while tasks.try_join_next().is_some() {}
            tasks.spawn(async { drop(task.await) });
        }
    }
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
    async fn handshake(origin: &Origin, route: Route, stream: Stream, is_http2: bool) -> hyper::Result<Self> {
        let (driver, stream) = (Arc::<Driver>::default(), TokioIo::new(stream));
        let spawner = Spawner(Arc::downgrade(&driver));
        let sender = if is_http2 {
            let handshake = http2::Builder::new(spawner.clone())
                .initial_stream_window_size(SERVER_WINDOW_BYTES)
                // A response that the client does not read must not use up the window of the others.
                .initial_connection_window_size(SERVER_WINDOW_BYTES * STREAMS)
                .max_header_list_size(BUFFER_BYTES as u32)
                .max_send_buf_size(BUFFER_BYTES)
                .handshake(stream);
            let (sender, connection) = handshake.await?;
            spawner.execute(connection);
            Sender::Http2(sender)
        } else {
            let handshake = http1::Builder::new()
                .max_buf_size(BUFFER_BYTES)
                .max_headers(HEADER_LINES)
                .preserve_header_case(true)
                .handshake(stream);
            let (sender, connection) = handshake.await?;
            spawner.execute(connection.with_upgrades());
            Sender::Http1(sender)
        };
        Ok(Self { origin: origin.clone(), route, sender, driver, has_answered: false, upload: None })
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// Another handle to the connection, if it can carry several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else { return None };
        let (sender, driver) = (Sender::Http2(sender.clone()), Arc::clone(&self.driver));
        Some(Self {
            origin: self.origin.clone(),
            route: self.route,
            sender,
            driver,
            has_answered: false,
            upload: None,
        })
    }

    /// Lets the connection's task see that the last response has ended, or that the upstream has closed.
    pub async fn settle(&self) {
        tokio::task::yield_now().await;
    }

    pub fn is_ready(&self) -> bool {
        let is_ready = match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => sender.is_ready(),
        };
        is_ready && !self.driver.is_retired.load(Ordering::Relaxed)
    }
}

/// Whether the error proves that the server did not act on the request, as when its GOAWAY crossed it.
fn was_not_processed(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    error.is_canceled()
        || cause.is_some_and(|cause| match cause.reason() {
            Some(h2::Reason::NO_ERROR) => cause.is_remote() && cause.is_go_away(),
            reason => cause.is_remote() && reason == Some(h2::Reason::REFUSED_STREAM),
        })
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
            last.settle().await;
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
            (Stream::new(stream, &self.activity), route, is_http2)
        } else {
            let (stream, route) = dialer.connect(endpoint, &self.slot, rules, report).await?;
            // Without TLS there is nothing to negotiate, so the server gets what the client expects it to speak.
            (Stream::new(stream, &self.activity), route, self.is_stream())
        };
        Upstream::handshake(origin, route, stream, is_http2)
            .await
            .map_err(|error| Problem::unusable(origin, &error.into()))
    }

    /// Whether this session is one stream of an HTTP/2 connection.
    pub fn is_stream(&self) -> bool {
        self.pool.is_some()
    }

    /// Sends the request and waits for the response's head, until the connection has been idle for too long.
    pub async fn send(
        &mut self,
        upstream: Upstream,
        request: Request<Upload>,
    ) -> Result<Response<Incoming>, Problem> {
        let (upload, is_stream) = (request.body().clone(), self.is_stream());
        // A server that closes a new HTTP/1.1 connection would close the next one too.
        let may_retry = upstream.has_answered || upstream.is_http2();
        let Upstream { origin, sender, driver, has_answered, .. } = self.upstream.insert(upstream);
        let response = match sender {
            Sender::Http1(sender) => Either::Left(sender.send_request(request)),
            Sender::Http2(sender) => Either::Right(sender.send_request(request)),
        };
        let error = tokio::select! {
            biased;
            outcome = response => match outcome {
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
            (Some(error), _) => Problem::unusable(origin, &error.into()),
            (None, Progress::WaitingForClient) => Problem::ClientTimeout("the request's body"),
            (None, Progress::Flowing) => Problem::Timeout(format!("the response from {origin}")),
        })
    }
}
