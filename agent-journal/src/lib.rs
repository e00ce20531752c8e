//! The journal: events in SQLite, redacted, hash-chained and pruned.
//!
//! Events pass from `queue` through `writer` into `store`. `chain` and `checkpoint` say how they are hashed, and
//! `verify` checks that. A [`Reader`] needs only the files.

mod ages;
mod candidates;
mod chain;
mod checkpoint;
mod clock;
mod error;
mod files;
mod filter;
mod fingerprint;
mod limits;
mod prune;
mod queue;
mod reader;
mod record;
pub mod report;
mod salvage;
mod sandbox_index;
mod schema;
mod selection;
mod store;
mod survey;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod verify;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod vfs;
mod writer;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::sync::oneshot;

pub use self::{
    error::Error,
    filter::Filter,
    limits::Limits,
    reader::{Entry, Extent, Reader, Sandbox, handle},
    verify::Verdict,
};
use agent_api::{Event, Health};

use self::{
    files::Directory,
    writer::{Shared, Writer},
};

pub const USUAL_STATE_DIR: &str = "/var/lib/paddock";
/// A disk that hangs must not keep the daemon from stopping.
const CLOSE_LIMIT: Duration = Duration::from_secs(10);
const STOPPED: &str = "the journal's writer has stopped";

/// Where a state directory has its journal.
pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("journal")
}

pub struct Journal {
    shared: Arc<Shared>,
    limits: Limits,
    writer: Option<JoinHandle<()>>,
}

impl Journal {
    /// Returns at once. Whatever goes wrong shows in [`Self::health`] and the log.
    pub fn start(state_dir: &Path, limits: Limits) -> Self {
        Self::start_in_boot(state_dir, limits, agent_sys::boot_id())
    }

    fn start_in_boot(state_dir: &Path, limits: Limits, boot: &str) -> Self {
        Self::start_with_clock(state_dir, limits, boot, clock::of_host())
    }

    fn start_with_clock(state_dir: &Path, limits: Limits, boot: &str, clock: clock::Clock) -> Self {
        let shared = Arc::<Shared>::default();
        let writer = Writer::new(Arc::clone(&shared), Directory::of(state_dir), limits, boot, clock);
        let farewell = Farewell(Arc::clone(&shared));
        let writer = thread::Builder::new().name("journal".to_owned()).spawn(move || {
            let _farewell = farewell;
            writer.run();
        });
        let writer =
            writer.inspect_err(|error| tracing::error!("cannot start the journal's writer: {error}"));
        Self { shared, limits, writer: writer.ok() }
    }

    /// Never waits for the disk. What does not fit the queue is counted, and becomes a gap.
    pub fn append(&self, event: Arc<Event>) {
        let mut queue = self.shared.lock();
        let news = |queue: &queue::Queue| (queue.is_idle(), queue.is_urgent(self.limits.step()));
        let before = news(&queue);
        queue.push(event);
        if news(&queue) != before {
            self.shared.news.notify_one();
        }
    }

    pub fn health(&self) -> Health {
        self.shared.lock().health.clone()
    }

    /// Resolves once all that was appended so far is committed, or with the reason why it is not.
    pub fn sync(&self) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let (waiter, outcome) = oneshot::channel();
        let mut queue = self.shared.lock();
        if !queue.is_closing {
            queue.add_waiter(waiter);
            self.shared.news.notify_one();
        }
        async { outcome.await.unwrap_or_else(|_| Err(STOPPED.to_owned())) }
    }

    /// Commits what is queued, and notes that nothing was cut short.
    pub fn close(mut self) {
        self.stop();
    }

    fn stop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.news.notify_one();
        if self
            .writer
            .take()
            .is_some_and(|writer| !agent_sys::wait_until(CLOSE_LIMIT, || writer.is_finished()))
        {
            tracing::warn!("the journal was not closed in time");
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.stop();
    }
}

/// However the writer ends, nobody is left waiting for it.
struct Farewell(Arc<Shared>);

impl Drop for Farewell {
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        queue.is_closing = true;
        queue.health.fault.get_or_insert_with(|| STOPPED.to_owned());
        queue.refuse_waiters(STOPPED);
    }
}
