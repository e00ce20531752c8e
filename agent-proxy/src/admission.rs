//! Per-sandbox quotas for connections, DNS lookups and decompression, so that no sandbox can starve the others.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use agent_api::ProcessRef;
use agent_common::programs::ProgramTags;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    limits::{LOOKUPS_PER_SANDBOX, Limits},
    lock,
    problem::Problem,
};

struct Usage {
    connections: usize,
    lookups: Arc<Semaphore>,
    decoding: Arc<Semaphore>,
    http2: Arc<Semaphore>,
}

#[derive(Default)]
struct Counts {
    connections: usize,
    usages: HashMap<u64, Usage>,
}

#[derive(Default)]
pub struct Admission(Arc<Mutex<Counts>>);

/// One connection's slot in the quotas, which is released on drop.
pub struct ConnectionSlot {
    pub sandbox: u64,
    pub process: Option<Arc<ProcessRef>>,
    pub programs: ProgramTags,
    pub lookups: Arc<Semaphore>,
    /// The address that the sandbox itself resolved the host of a redirected connection to.
    pub resolved: Option<SocketAddr>,
    /// The sandbox's memory for decoding, in bytes.
    pub decoding: Arc<Semaphore>,
    http2: Arc<Semaphore>,
    http2_permit: Option<OwnedSemaphorePermit>,
    counted: Arc<Counted>,
}

struct Counted {
    sandbox: u64,
    counts: Arc<Mutex<Counts>>,
}

impl Admission {
    pub fn admit(&self, sandbox: u64, limits: &Limits) -> Result<ConnectionSlot, Problem> {
        let mut counts = lock(&self.0);
        let own = counts.usages.get(&sandbox).map_or(0, |usage| usage.connections);
        if own >= limits.connections_per_sandbox {
            return Err(Problem::SandboxConnectionLimit);
        }
        let reserved = if own < limits.reserve_threshold { 0 } else { limits.connections / 4 };
        if counts.connections + reserved >= limits.connections {
            return Err(Problem::ProxyConnectionLimit);
        }
        if own == 0 {
            // A DNS lookup may outlive its connection, and counts against the quota until it ends.
            counts.usages.retain(|_, usage| usage.connections > 0 || Arc::strong_count(&usage.lookups) > 1);
        }
        counts.connections += 1;
        let unused = || Usage {
            connections: 0,
            lookups: Arc::new(Semaphore::new(LOOKUPS_PER_SANDBOX)),
            decoding: Arc::new(Semaphore::new(limits.decoding_bytes)),
            http2: Arc::new(Semaphore::new(limits.http2_connections_per_sandbox)),
        };
        let usage = counts.usages.entry(sandbox).or_insert_with(unused);
        usage.connections += 1;
        Ok(ConnectionSlot {
            sandbox,
            lookups: Arc::clone(&usage.lookups),
            process: None,
            programs: ProgramTags::NONE,
            resolved: None,
            decoding: Arc::clone(&usage.decoding),
            http2: Arc::clone(&usage.http2),
            http2_permit: None,
            counted: Arc::new(Counted { sandbox, counts: Arc::clone(&self.0) }),
        })
    }
}

impl ConnectionSlot {
    /// Counts the connection as one that speaks HTTP/2. Returns false if the sandbox has too many of those.
    pub fn claim_http2(&mut self) -> bool {
        self.http2_permit =
            self.http2_permit.take().or_else(|| Arc::clone(&self.http2).try_acquire_owned().ok());
        self.http2_permit.is_some()
    }

    pub fn release_http2(&mut self) {
        self.http2_permit = None;
    }

    /// A slot for an HTTP/2 stream. One stream at a time shares the connection's, as a request does in HTTP/1.1.
    pub fn for_stream(&self, limits: &Limits) -> Result<Self, Problem> {
        if Arc::strong_count(&self.counted) > 1 {
            let slot = Admission(Arc::clone(&self.counted.counts)).admit(self.sandbox, limits)?;
            return Ok(Self {
                resolved: self.resolved,
                process: self.process.clone(),
                programs: self.programs,
                ..slot
            });
        }
        Ok(Self {
            sandbox: self.sandbox,
            process: self.process.clone(),
            programs: self.programs,
            resolved: self.resolved,
            lookups: Arc::clone(&self.lookups),
            decoding: Arc::clone(&self.decoding),
            http2: Arc::clone(&self.http2),
            http2_permit: None,
            counted: Arc::clone(&self.counted),
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut counts = lock(&self.counts);
        counts.connections -= 1;
        counts.usages.entry(self.sandbox).and_modify(|usage| usage.connections -= 1);
    }
}
