//! Bodies on their way through, a piece at a time.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap,
    body::{Body, Frame, Incoming, SizeHint},
};

use super::{lock, scrub::Scrubber};

pub type Outgoing = UnsyncBoxBody<Bytes, hyper::Error>;
type Polled = Poll<Option<hyper::Result<Frame<Bytes>>>>;

pub fn whole(body: Full<Bytes>) -> Outgoing {
    body.map_err(|never| match never {}).boxed_unsync()
}

#[derive(Clone, Copy, Default)]
pub enum Progress {
    #[default]
    Flowing,
    WaitingForClient,
    Broken,
}

/// A request's body. If the request fails, its progress shows which side was at fault.
pub struct Upload {
    pub body: Incoming,
    pub progress: Arc<Mutex<Progress>>,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        *lock(&self.progress) = match polled {
            Poll::Pending => Progress::WaitingForClient,
            Poll::Ready(Some(Err(_))) => Progress::Broken,
            Poll::Ready(_) => Progress::Flowing,
        };
        // Trailers would be headers that nothing judged.
        polled.map(|frame| frame.filter(|frame| !frame.as_ref().is_ok_and(Frame::is_trailers)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A response's body without the secrets.
pub struct Scrubbed {
    /// None once it has ended.
    body: Option<Incoming>,
    scrubber: Scrubber,
    trailers: Option<HeaderMap>,
}

impl Scrubbed {
    pub fn new(body: Incoming, scrubber: Scrubber) -> Self {
        let body = (!body.is_end_stream()).then_some(body);
        Self { body, scrubber, trailers: None }
    }

    fn end(&mut self, mut trailers: Option<HeaderMap>) -> Bytes {
        if let Some(trailers) = &mut trailers {
            self.scrubber.clean_headers(trailers);
        }
        (self.body, self.trailers) = (None, trailers);
        self.scrubber.finish()
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        while let Some(body) = &mut this.body {
            let released = match ready!(Pin::new(body).poll_frame(cx)?).map(Frame::into_data) {
                Some(Ok(data)) => this.scrubber.push(&data),
                Some(Err(frame)) => this.end(frame.into_trailers().ok()),
                None => this.end(None),
            };
            if !released.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(released))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none() && self.trailers.is_none()
    }
}
