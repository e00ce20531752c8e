//! Bodies, and the filters that responses stream through.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap,
    body::{Body, Frame, Incoming},
};
use tokio::task::coop;

pub type Outgoing = UnsyncBoxBody<Bytes, BodyError>;
/// A body as a client or a server sends it, in either version of HTTP.
pub type Received = UnsyncBoxBody<Bytes, BodyError>;
pub type Polled = Poll<Option<Result<Frame<Bytes>, BodyError>>>;

pub fn full(body: Full<Bytes>) -> Outgoing {
    body.map_err(|never| match never {}).boxed_unsync()
}

pub fn of_http1(body: Incoming) -> Received {
    body.map_err(Into::into).boxed_unsync()
}

/// Why a body ends early.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("{0}")]
    Peer(#[from] hyper::Error),
    #[error("the HTTP/2 stream failed")]
    Reset(#[from] h2::Error),
    #[error("the connection ended before the request was sent")]
    NotSent,
    #[error(transparent)]
    Unsearchable(#[from] Unsearchable),
}

impl BodyError {
    /// The code with which to reset the HTTP/2 stream that the body was being sent on.
    pub fn reason(&self) -> h2::Reason {
        let passed_on = if let Self::Reset(error) = self { error.reason() } else { None };
        passed_on.unwrap_or(h2::Reason::INTERNAL_ERROR)
    }
}

/// Why a response cannot be searched for the secret. No message quotes the server, which could be echoing it.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unsearchable {
    #[error("it is compressed with {0}, and the proxy decodes only gzip, deflate and br")]
    Coding(&'static str),
    #[error("it is compressed more than twice")]
    Layers,
    #[error("its {0} data is corrupt or cut short")]
    Corrupt(&'static str),
    #[error("decoding it would exceed the sandbox's memory for compressed responses")]
    Memory,
    #[error("it has a compressed message, but names no encoding")]
    UndeclaredCoding,
    #[error("it has {0}")]
    WebSocket(&'static str),
}

pub trait Filter: Send + Unpin + 'static {
    /// Consumes some of the input, and returns a bounded amount of output. It is called until both are empty.
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Unsearchable>;

    /// Returns the last output, once the input has ended.
    fn finish(&mut self) -> Result<Bytes, Unsearchable>;

    fn edit_trailers(&self, _trailers: &mut HeaderMap) {}

    fn apply(self, body: Outgoing) -> Outgoing
    where
        Self: Sized,
    {
        // An empty body must stay visibly empty, or a gRPC trailers-only response would gain a DATA frame.
        let body = (!body.is_end_stream()).then_some(body);
        Filtered { body, filter: self, input: None, trailers: None }.boxed_unsync()
    }
}

struct Filtered<F> {
    /// None once it has ended.
    body: Option<Outgoing>,
    filter: F,
    /// The rest of the last chunk, for as long as the filter may have more output for it.
    input: Option<Bytes>,
    trailers: Option<HeaderMap>,
}

impl<F: Filter> Filtered<F> {
    fn end(&mut self, mut trailers: Option<HeaderMap>) -> Result<Bytes, Unsearchable> {
        let output = self.filter.finish()?;
        if let Some(trailers) = &mut trailers {
            self.filter.edit_trailers(trailers);
        }
        (self.body, self.trailers) = (None, trailers);
        Ok(output)
    }
}

impl<F: Filter> Body for Filtered<F> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        while let Some(body) = &mut this.body {
            let output = if let Some(input) = &mut this.input {
                // A compression bomb needs no I/O for a long time, and all sandboxes share this thread.
                ready!(coop::poll_proceed(cx)).made_progress();
                let output = this.filter.step(input)?;
                this.input.take_if(|input| input.is_empty() && output.is_empty());
                output
            } else {
                match ready!(Pin::new(body).poll_frame(cx)?).map(Frame::into_data) {
                    Some(Ok(data)) => {
                        this.input = Some(data);
                        continue;
                    }
                    Some(Err(frame)) => this.end(frame.into_trailers().ok())?,
                    None => this.end(None)?,
                }
            };
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(output))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none() && self.trailers.is_none()
    }
}
