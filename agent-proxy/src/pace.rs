//! A token bucket for each sandbox, so that none can flood the queues of events that all share.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep};

use super::{limits::Limits, lock};

pub struct Pacer {
    interval: Duration,
    /// How long an empty bucket takes to fill.
    depth: Duration,
    /// When each sandbox's bucket is full again. A full one needs no entry.
    full_at: Mutex<HashMap<u64, Instant>>,
}

impl Pacer {
    pub fn new(limits: &Limits) -> Self {
        let interval = limits.request_interval;
        Self { interval, depth: interval * limits.request_burst, full_at: Mutex::default() }
    }

    /// The caller holds one of a bounded number of places, which bounds the wait too.
    pub async fn wait_for_turn(&self, sandbox: u64) {
        if let Some(wait) = self.book(sandbox, Instant::now(), Duration::MAX).filter(|wait| !wait.is_zero()) {
            sleep(wait).await;
        }
    }

    pub fn take_free_turn(&self, sandbox: u64) -> bool {
        self.book(sandbox, Instant::now(), Duration::ZERO).is_some()
    }

    /// Takes the sandbox's next turn and says how far off it is, unless that is beyond `patience`.
    pub fn book(&self, sandbox: u64, now: Instant, patience: Duration) -> Option<Duration> {
        let mut buckets = lock(&self.full_at);
        if !buckets.contains_key(&sandbox) {
            buckets.retain(|_, full_at| *full_at > now);
        }
        let full_at = buckets.get(&sandbox).map_or(now, |&full_at| full_at.max(now)) + self.interval;
        let wait = (full_at - now).saturating_sub(self.depth);
        (wait <= patience).then(|| {
            buckets.insert(sandbox, full_at);
            wait
        })
    }

    #[cfg(test)]
    pub fn buckets(&self) -> usize {
        lock(&self.full_at).len()
    }
}
