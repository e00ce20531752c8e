//! Shares connections and look-ups out, so that no sandbox can take those that others need.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::Semaphore;

use super::{
    limits::{LOOKUPS_PER_SANDBOX, Limits},
    lock,
    problem::Problem,
};

struct Share {
    connections: usize,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct Counts {
    connections: usize,
    shares: HashMap<u64, Share>,
}

#[derive(Default)]
pub struct Admission(Arc<Mutex<Counts>>);

/// One connection's place, which is free again when this is dropped.
pub struct Seat {
    pub sandbox: u64,
    pub lookups: Arc<Semaphore>,
    counts: Arc<Mutex<Counts>>,
}

impl Admission {
    pub fn admit(&self, sandbox: u64, limits: &Limits) -> Result<Seat, Problem> {
        let mut counts = lock(&self.0);
        let own = counts.shares.get(&sandbox).map_or(0, |share| share.connections);
        if own >= limits.connections_per_sandbox {
            return Err(Problem::Crowded);
        }
        let reserved = if own < limits.modest_connections { 0 } else { limits.connections / 4 };
        if counts.connections + reserved >= limits.connections {
            return Err(Problem::Full);
        }
        if own == 0 {
            // A look-up may outlast its connection, and counts until it ends.
            counts.shares.retain(|_, share| share.connections > 0 || Arc::strong_count(&share.lookups) > 1);
        }
        counts.connections += 1;
        let unused = || Share { connections: 0, lookups: Arc::new(Semaphore::new(LOOKUPS_PER_SANDBOX)) };
        let share = counts.shares.entry(sandbox).or_insert_with(unused);
        share.connections += 1;
        Ok(Seat { sandbox, lookups: Arc::clone(&share.lookups), counts: Arc::clone(&self.0) })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = lock(&self.counts);
        counts.connections -= 1;
        counts.shares.entry(self.sandbox).and_modify(|share| share.connections -= 1);
    }
}
