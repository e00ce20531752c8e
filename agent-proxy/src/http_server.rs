//! Runs hyper's server on a client's stream, and hands its requests over one by one.
//!
//! When hyper cannot parse a request's head, it sends its own response at once, with no body. That response is
//! discarded here, so that the request can be reported first and the client can be given the cause.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{mpsc, oneshot},
};

use super::{
    body::{self, Outgoing, Received},
    limits::{BUFFER_BYTES, HEADER_LINES, Limits},
    lock,
    problem::Problem,
    stream::Stream,
};

pub struct Exchange {
    pub request: Request<Received>,
    pub reply: Reply,
}

pub struct Reply {
    sender: oneshot::Sender<Response<Outgoing>>,
    guard: Option<ResponseGuard>,
}

impl Reply {
    /// The reply for an HTTP/2 stream, and where its response arrives.
    pub fn of_stream() -> (Self, oneshot::Receiver<Response<Outgoing>>) {
        let (sender, response) = oneshot::channel();
        (Self { sender, guard: None }, response)
    }

    pub async fn abandoned(&mut self) {
        self.sender.closed().await;
    }

    pub fn send(self, response: Response<Outgoing>) {
        let Self { sender, guard } = self;
        // The body owns the guard, and hyper drops a body once it has read all of it.
        let keep_guard = move |error| {
            let _guard = &guard;
            error
        };
        _ = sender.send(response.map(|body| body.map_err(keep_guard).boxed_unsync()));
    }
}

pub enum Ending {
    /// The last response has been sent, and the stream is at the first byte after the last request.
    Clean(Stream),
    /// The client opened the connection and sent nothing.
    NoRequest(Stream),
    /// The client sent something that is not a valid request, and needs an error response.
    Unreadable(Stream, Problem),
    Broken,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Fresh,
    /// The number of responses in progress. hyper may read a pipelined request before it drops the last body.
    Answering(usize),
    Flushing,
    Between,
}

/// Keeps the phase at `Answering` while the response to one request is in progress.
struct ResponseGuard(Arc<Mutex<Phase>>);

impl ResponseGuard {
    fn begin(shared: &Arc<Mutex<Phase>>) -> Self {
        let mut phase = lock(shared);
        *phase = Phase::Answering(if let Phase::Answering(count) = *phase { count + 1 } else { 1 });
        Self(Arc::clone(shared))
    }
}

impl Drop for ResponseGuard {
    fn drop(&mut self) {
        let mut phase = lock(&self.0);
        *phase = match *phase {
            Phase::Answering(count @ 2..) => Phase::Answering(count - 1),
            _ => Phase::Flushing,
        };
    }
}

/// Serves requests until the connection ends. With `may_half_close`, a client that has closed its sending side
/// still gets its response.
pub async fn serve(
    client: Stream,
    limits: Limits,
    may_half_close: bool,
    exchanges: mpsc::Sender<Exchange>,
) -> Ending {
    let phase = Arc::new(Mutex::new(Phase::Fresh));
    let filter = WriteFilter { client, phase: Arc::clone(&phase) };
    let service = service_fn(move |request: Request<Incoming>| {
        let (sender, response) = oneshot::channel();
        // The channel has capacity, as hyper waits for each response. Otherwise the dropped sender ends the connection.
        _ = exchanges.try_send(Exchange {
            request: request.map(body::of_http1),
            reply: Reply { sender, guard: Some(ResponseGuard::begin(&phase)) },
        });
        response
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.head_timeout)
        .max_header_size(limits.head_bytes)
        .max_headers(HEADER_LINES)
        .max_buf_size(BUFFER_BYTES)
        .half_close(may_half_close)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(filter), service);
    let outcome = poll_fn(|cx| connection.poll_without_shutdown(cx)).await;
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let WriteFilter { mut client, phase } = io.into_inner();
    client.put_back(&read_buf);
    let phase = *lock(&phase);
    let Err(error) = outcome else { return Ending::Clean(client) };
    match phase {
        Phase::Answering(_) | Phase::Flushing => Ending::Broken,
        _ if error.is_parse_too_large() => Ending::Unreadable(client, Problem::TooLarge),
        _ if error.is_parse() => Ending::Unreadable(client, Problem::malformed(error)),
        Phase::Fresh if read_buf.is_empty() => Ending::NoRequest(client),
        _ if read_buf.trim_ascii().is_empty() => Ending::Clean(client),
        _ if error.is_timeout() => Ending::Unreadable(client, Problem::ClientTimeout("the request's head")),
        _ => Ending::Unreadable(client, Problem::malformed("its head was cut short")),
    }
}

/// Discards whatever hyper writes, except for responses to requests that it handed over.
struct WriteFilter {
    client: Stream,
    phase: Arc<Mutex<Phase>>,
}

impl AsyncRead for WriteFilter {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_read(cx, into)
    }
}

impl AsyncWrite for WriteFilter {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if matches!(*lock(&self.phase), Phase::Fresh | Phase::Between) {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.client).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.client).poll_flush(cx))?;
        let mut phase = lock(&self.phase);
        if *phase == Phase::Flushing {
            *phase = Phase::Between;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_shutdown(cx)
    }
}
