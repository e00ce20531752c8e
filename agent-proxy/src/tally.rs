//! Counts something that a client can repeat at will, so that the log gets only a line now and then.

use std::{mem, sync::Mutex};

use tokio::time::Instant;

use super::{limits::WARNING_INTERVAL, lock};

#[derive(Default)]
struct Unlogged {
    count: u64,
    quiet_until: Option<Instant>,
}

#[derive(Default)]
pub struct Tally(Mutex<Unlogged>);

impl Tally {
    /// Counts one. If a line is due, gives the count since the last.
    pub fn add(&self, now: Instant) -> Option<u64> {
        let mut unlogged = lock(&self.0);
        unlogged.count += 1;
        if unlogged.quiet_until.is_some_and(|end| now < end) {
            return None;
        }
        unlogged.quiet_until = Some(now + WARNING_INTERVAL);
        Some(mem::take(&mut unlogged.count))
    }
}
