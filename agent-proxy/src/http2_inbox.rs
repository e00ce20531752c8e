//! A body that arrives on an HTTP/2 stream, from a client or from a server.
//!
//! h2 queues each DATA frame as a slice of its read buffer, so a small frame can keep 16 KiB allocated, and flow control
//! does not bound the memory. The frames are therefore copied as they arrive. The window reopens as the copy is read.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use bytes::{Buf, Bytes};
use h2::RecvStream;
use hyper::{
    HeaderMap,
    body::{Body, Frame, SizeHint},
    header,
};
use tokio::sync::oneshot;

use super::{
    body::{BodyError, Polled},
    limits::RELAY_BUFFER_BYTES,
    lock,
    stream::Activity,
};

pub struct Inbox {
    shared: Arc<Mutex<Shared>>,
    /// What is left of the `Content-Length`, which h2 enforces.
    remaining: Option<u64>,
    activity: Activity,
    first_read: Option<oneshot::Sender<()>>,
}

struct Shared {
    stream: RecvStream,
    bytes: VecDeque<u8>,
    has_all_data: bool,
    error: Option<h2::Error>,
    reader: Option<Waker>,
    copier: Option<Waker>,
}

impl Inbox {
    /// Also returns the copier, which the caller must run. It ends with the data, or when the inbox is dropped.
    pub fn new(
        stream: RecvStream,
        headers: &HeaderMap,
        activity: &Activity,
    ) -> (Self, impl Future<Output = ()> + Send + use<>) {
        let shared = Arc::new(Mutex::new(Shared {
            stream,
            bytes: VecDeque::new(),
            has_all_data: false,
            error: None,
            reader: None,
            copier: None,
        }));
        let weak = Arc::downgrade(&shared);
        let copier =
            poll_fn(move |cx| weak.upgrade().map_or(Poll::Ready(()), |shared| lock(&shared).copy(cx)));
        let remaining =
            headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        (Self { shared, remaining, activity: activity.clone(), first_read: None }, copier)
    }

    pub fn on_first_read(&mut self, sender: oneshot::Sender<()>) {
        self.first_read = Some(sender);
    }
}

impl Shared {
    fn copy(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.has_all_data {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) => {
                    let length = self.bytes.len();
                    self.bytes.reserve_exact((length + data.len()).next_power_of_two() - length);
                    self.bytes.extend(&data[..]);
                }
                Poll::Ready(end) => (self.has_all_data, self.error) = (true, end.and_then(Result::err)),
                Poll::Pending => {
                    self.copier = Some(cx.waker().clone());
                    return Poll::Pending;
                }
            }
            if let Some(reader) = self.reader.take() {
                reader.wake();
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(copier) = self.copier.take() {
            copier.wake();
        }
    }
}

impl Body for Inbox {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        if let Some(sender) = this.first_read.take() {
            _ = sender.send(());
        }
        let mut shared = lock(&this.shared);
        let length = shared.bytes.len().min(RELAY_BUFFER_BYTES);
        if length > 0 {
            // This fails only if the stream is gone, which the copier finds out.
            _ = shared.stream.flow_control().release_capacity(length);
            this.remaining = this.remaining.map(|remaining| remaining.saturating_sub(length as u64));
            this.activity.touch();
            return Poll::Ready(Some(Ok(Frame::data(shared.bytes.copy_to_bytes(length)))));
        }
        if !shared.has_all_data {
            shared.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        if let Some(error) = shared.error.take() {
            return Poll::Ready(Some(Err(error.into())));
        }
        let trailers = shared.stream.poll_trailers(cx);
        trailers.map(|trailers| trailers.map(|it| it.map(Frame::trailers)).map_err(Into::into).transpose())
    }

    fn is_end_stream(&self) -> bool {
        let shared = lock(&self.shared);
        shared.bytes.is_empty() && shared.error.is_none() && shared.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}
