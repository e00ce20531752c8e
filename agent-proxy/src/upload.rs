//! A request's body on its way to the server.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::oneshot;

use super::{
    allowance::Allowance,
    body::{BodyError, Polled, Received},
    lock,
};

/// If the request fails, this shows which side was at fault.
#[derive(Clone, Copy)]
pub enum Progress {
    Flowing,
    WaitingForClient,
    Broken,
}

struct State {
    /// None once it has been cancelled.
    body: Option<Received>,
    progress: Progress,
    is_untouched: bool,
    reader: Option<Waker>,
    kept_until_the_end: Option<(Arc<Allowance>, oneshot::Sender<()>)>,
}

/// Clones share one body, so that a request which the server did not take can be sent again.
#[derive(Clone)]
pub struct Upload(Arc<Mutex<State>>);

impl Upload {
    pub fn new(body: Received) -> Self {
        Self(Arc::new(Mutex::new(State {
            body: Some(body),
            progress: Progress::Flowing,
            is_untouched: true,
            reader: None,
            kept_until_the_end: None,
        })))
    }

    pub fn progress(&self) -> Progress {
        lock(&self.0).progress
    }

    /// Moves the body to a new `Upload`, unless some of it has been sent. An earlier attempt cannot read from that.
    pub fn take_back(&self) -> Option<Self> {
        let mut state = lock(&self.0);
        state.is_untouched.then(|| state.take_body()).flatten().map(Self::new)
    }

    /// Ties the rest of the upload to its allowance and to the guard. It can go on after the response has ended.
    pub fn guard(self, allowance: Arc<Allowance>) -> UploadGuard {
        let (sender, ended) = oneshot::channel();
        lock(&self.0).kept_until_the_end = Some((allowance, sender));
        UploadGuard { state: Arc::downgrade(&self.0), ended }
    }
}

impl State {
    fn take_body(&mut self) -> Option<Received> {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
        self.body.take()
    }
}

/// Cancels the upload on drop. Closing the connection to the server would not do, if other streams share it.
pub struct UploadGuard {
    state: Weak<Mutex<State>>,
    ended: oneshot::Receiver<()>,
}

impl UploadGuard {
    pub async fn ended(mut self) {
        _ = (&mut self.ended).await;
    }
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        if let Some(state) = self.state.upgrade() {
            lock(&state).take_body();
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let mut state = lock(&self.0);
        let Some(body) = &mut state.body else {
            return Poll::Ready(Some(Err(h2::Error::from(h2::Reason::CANCEL).into())));
        };
        let polled = Pin::new(body).poll_frame(cx);
        state.is_untouched &= polled.is_pending();
        state.reader = polled.is_pending().then(|| cx.waker().clone());
        state.progress = match polled {
            Poll::Pending => Progress::WaitingForClient,
            Poll::Ready(Some(Err(_))) => Progress::Broken,
            Poll::Ready(_) => Progress::Flowing,
        };
        // Drop trailers, which would be headers that no rule has checked.
        polled.map(|frame| frame.filter(|frame| !frame.as_ref().is_ok_and(Frame::is_trailers)))
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0).body.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match &lock(&self.0).body {
            // In HTTP/2, a body that had no declared length can turn out to be empty.
            Some(body) if body.is_end_stream() => SizeHint::with_exact(0),
            Some(body) => body.size_hint(),
            None => SizeHint::default(),
        }
    }
}
