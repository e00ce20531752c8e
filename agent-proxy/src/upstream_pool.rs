//! The connections to the server that the streams of one HTTP/2 client share.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::MutexGuard;

use super::{
    limits::IDLE_UPSTREAMS,
    lock,
    upstream::{Upstream, settle},
};

#[derive(Default)]
pub struct Pool {
    /// Idle HTTP/1.1 connections, and at most one HTTP/2 connection, which stays here while it is in use.
    upstreams: Mutex<Vec<Upstream>>,
    connecting: tokio::sync::Mutex<()>,
    is_http1: AtomicBool,
}

impl Pool {
    /// Takes a suitable connection, and discards the unsuitable ones that come before it.
    pub fn take(&self, mut is_suitable: impl FnMut(&Upstream) -> bool) -> Option<Upstream> {
        let mut upstreams = lock(&self.upstreams);
        let found = std::iter::from_fn(|| upstreams.pop()).find(|upstream| is_suitable(upstream))?;
        upstreams.extend(found.share());
        Some(found)
    }

    /// Lets one stream connect while the others wait to see if they can share its connection. They wait for one attempt
    /// only, so that their timeouts do not add up.
    pub async fn turn_to_connect(&self) -> Option<MutexGuard<'_, ()>> {
        if self.is_http1.load(Ordering::Relaxed) {
            return None;
        }
        let turn = self.connecting.try_lock().ok();
        if turn.is_none() {
            drop(self.connecting.lock().await);
        }
        turn
    }

    pub fn add_new(&self, upstream: &Upstream) {
        self.is_http1.store(!upstream.is_http2(), Ordering::Relaxed);
        if let Some(shared) = upstream.share() {
            *lock(&self.upstreams) = vec![shared];
        }
    }

    pub async fn give_back(&self, upstream: Upstream) {
        if upstream.is_http2() {
            return;
        }
        settle().await;
        let mut upstreams = lock(&self.upstreams);
        if upstream.is_ready() && upstreams.len() < IDLE_UPSTREAMS {
            upstreams.push(upstream);
        }
    }
}
