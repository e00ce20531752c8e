//! A byte stream, plain or TLS, that supports peeking and records the time of its last activity.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::{Instant, sleep_until, timeout},
};

use super::{limits::RELAY_BUFFER_BYTES, lock};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

/// When a byte last passed for one client's connection, or a part of a message for one of its HTTP/2 streams.
#[derive(Clone)]
pub struct Activity {
    last: Arc<Mutex<Instant>>,
    of_connection: Option<Arc<Mutex<Instant>>>,
}

impl Activity {
    pub fn new() -> Self {
        Self { last: Arc::new(Mutex::new(Instant::now())), of_connection: None }
    }

    /// A stream's activity counts for its connection, but not the other way round.
    pub fn of_stream(&self) -> Self {
        Self { of_connection: Some(Arc::clone(&self.last)), ..Self::new() }
    }

    pub fn touch(&self) {
        let now = Instant::now();
        for last in self.of_connection.iter().chain([&self.last]) {
            *lock(last) = now;
        }
    }

    /// Returns once it has been idle for `length`.
    pub async fn idle_for(&self, length: Duration) {
        let end = || *lock(&self.last) + length;
        while Instant::now() < end() {
            sleep_until(end()).await;
        }
    }
}

pub struct Stream {
    inner: Box<dyn Duplex>,
    unread: Bytes,
    activity: Activity,
}

impl Stream {
    pub fn new(inner: impl Duplex, activity: &Activity) -> Self {
        Self { inner: Box::new(inner), unread: Bytes::new(), activity: activity.clone() }
    }

    /// Makes these the next bytes to be read.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// The bytes that were put back and have not been read again.
    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// Waits for a byte or the end, and consumes nothing.
    pub async fn wait_for_input(&mut self) {
        if let Ok(byte) = self.read_u8().await {
            self.put_back(&[byte]);
        }
    }

    /// Copies both ways until both have ended. The end of one is passed on at once.
    pub async fn relay(mut self, mut other: impl Duplex) {
        let size = RELAY_BUFFER_BYTES;
        // An error here is one side leaving, which the other learns by the close.
        _ = tokio::io::copy_bidirectional_with_sizes(&mut self, &mut other, size, size).await;
    }

    /// Sends the final bytes, shuts down the write side, and drains the input. Closing with unread input would
    /// reset the connection, and the client might lose the last response.
    pub async fn close_gracefully(mut self, final_bytes: &[u8], limit: Duration) {
        let linger = async {
            self.write_all(final_bytes).await?;
            self.shutdown().await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        _ = timeout(limit, linger).await;
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(into.remaining());
            into.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            return Poll::Ready(Ok(()));
        }
        let outcome = ready!(Pin::new(&mut self.inner).poll_read(cx, into));
        self.activity.touch();
        Poll::Ready(match outcome {
            // Many peers skip TLS's `close_notify`. HTTP's own framing still reveals a truncated body.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            outcome => outcome,
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = ready!(Pin::new(&mut self.inner).poll_write(cx, bytes));
        self.activity.touch();
        Poll::Ready(outcome)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
