//! Sends a message on an HTTP/2 stream, and waits until h2 has written it.
//!
//! h2 queues whatever it is given, and does not say when it has left. So each frame owns a permit, which returns when
//! h2 drops the frame. That bounds the queue, and lets a stream stay in its sandbox's quota while it occupies memory.

use std::{future::poll_fn, sync::Arc};

use bytes::Bytes;
use h2::{Reason, SendStream};
use http_body_util::BodyExt;
use hyper::{HeaderMap, body::Body, header::HeaderValue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{body::BodyError, limits::BUFFER_BYTES, stream::Activity};

/// What a small frame counts as, since it has overhead and may be a slice of a larger buffer.
const LEAST_FRAME_BYTES: usize = 16 << 10;

pub struct Outbox {
    room: Arc<Semaphore>,
    activity: Activity,
}

struct Queued<T> {
    bytes: T,
    _room: OwnedSemaphorePermit,
    activity: Activity,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Queued<T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

impl<T> Drop for Queued<T> {
    fn drop(&mut self) {
        self.activity.touch();
    }
}

/// Resets a stream whose message was not sent in full, which also discards its queued frames.
struct Unfinished {
    stream: SendStream<Bytes>,
    reason: Option<Reason>,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(reason) = self.reason {
            self.stream.send_reset(reason);
        }
    }
}

enum Next {
    Data(Bytes),
    Trailers(HeaderMap),
    End,
}

impl Outbox {
    pub fn new(activity: &Activity) -> Self {
        Self { room: Arc::new(Semaphore::new(BUFFER_BYTES)), activity: activity.clone() }
    }

    /// Waits for room in the queue, and makes the headers hold it until they are dropped.
    pub async fn count_headers(&self, headers: &mut HeaderMap) {
        let Some(value) = headers.values_mut().next() else { return };
        if let Ok(counted) = HeaderValue::from_maybe_shared(self.count(value.clone()).await) {
            *value = counted;
            // Otherwise HPACK's table would keep the value, and so the permit.
            value.set_sensitive(true);
        }
    }

    /// Returns once h2 has written or discarded every frame.
    pub async fn emptied(&self) {
        _ = self.room.acquire_many(BUFFER_BYTES as u32).await;
    }

    /// Returns once the body has been written or the stream has been reset. Cancelling this resets the stream.
    pub async fn send_body(
        self,
        stream: SendStream<Bytes>,
        mut body: impl Body<Data = Bytes, Error = BodyError> + Unpin,
    ) {
        let mut sending = Unfinished { stream, reason: Some(Reason::CANCEL) };
        let mut has_ended = false;
        while !has_ended {
            let next = tokio::select! {
                biased;
                _ = poll_fn(|cx| sending.stream.poll_reset(cx)) => return,
                next = self.next(&mut body) => next,
            };
            has_ended = !matches!(next, Ok(Next::Data(_))) || body.is_end_stream();
            let sent = next.and_then(|next| {
                Ok(match next {
                    Next::Data(data) => sending.stream.send_data(data, has_ended),
                    Next::Trailers(trailers) => sending.stream.send_trailers(trailers),
                    Next::End => sending.stream.send_data(Bytes::new(), true),
                }?)
            });
            if let Err(error) = sent {
                sending.reason = Some(error.reason());
                return;
            }
        }
        self.emptied().await;
        sending.reason = None;
    }

    async fn next(
        &self,
        body: &mut (impl Body<Data = Bytes, Error = BodyError> + Unpin),
    ) -> Result<Next, BodyError> {
        let Some(frame) = body.frame().await.transpose()? else { return Ok(Next::End) };
        Ok(match frame.into_data() {
            Ok(data) => Next::Data(self.count(data).await),
            Err(frame) => {
                let mut trailers = frame.into_trailers().unwrap_or_default();
                self.count_headers(&mut trailers).await;
                Next::Trailers(trailers)
            }
        })
    }

    async fn count(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        let cost = bytes.as_ref().len().clamp(LEAST_FRAME_BYTES, BUFFER_BYTES) as u32;
        match Arc::clone(&self.room).acquire_many_owned(cost).await {
            Ok(room) => Bytes::from_owner(Queued { bytes, _room: room, activity: self.activity.clone() }),
            Err(_never_closed) => Bytes::from_owner(bytes),
        }
    }
}
