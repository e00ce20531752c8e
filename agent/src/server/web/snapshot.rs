//! One status for all pages. It is made only while one is open, and the less often the longer it takes.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use agent_api::{Holds, SandboxStatus, Status};
use agent_common::violation::{Action, Severity};
use jiff::Timestamp;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::problem::Problem;

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// One long wait for a busy daemon must not leave the page behind for minutes.
const LONGEST_REST: Duration = Duration::from_secs(20);
const REST_PER_WORK: u32 = 9;

pub struct Snapshot {
    pub taken: Timestamp,
    /// How long the daemon is left alone after it.
    pub rest: Duration,
    /// Its sandboxes have been moved out.
    pub status: Status,
    /// Those that need a look come first.
    pub sandboxes: Vec<SandboxStatus>,
}

/// Without noise.
pub fn violations(entry: &SandboxStatus, action: Action) -> u64 {
    let all = entry.counts.violations.iter();
    all.filter(|it| it.action == action && it.severity != Severity::Noise).map(|it| it.count).sum()
}

impl Snapshot {
    fn of(mut status: Status, rest: Duration) -> Self {
        let mut sandboxes = std::mem::take(&mut status.sandboxes);
        sandboxes.sort_by_cached_key(|entry| {
            let is_open = entry.controls.values().any(|it| matches!(it, Holds::NotCovered | Holds::Unproven));
            let count: u64 = Action::ALL.iter().map(|&action| violations(entry, action)).sum();
            (Reverse((is_open, !entry.restraints.is_empty(), count)), entry.sandbox.title().into_owned())
        });
        Self { taken: Timestamp::now(), rest, status, sandboxes }
    }
}

/// With the time until which it will do.
type Latest = (Instant, Result<Arc<Snapshot>, Problem>);

pub struct Snapshots {
    wanted: Arc<Notify>,
    latest: watch::Receiver<Latest>,
}

impl Snapshots {
    /// The work is a task's, so that a client that leaves half-way does not waste it.
    pub fn start<F: Future<Output = anyhow::Result<Status>> + Send>(
        status: impl Fn() -> F + Send + 'static,
    ) -> Self {
        let (wanted, none) = (Arc::<Notify>::default(), Err(Problem::unavailable("there is no status yet")));
        let (publisher, latest) = watch::channel((Instant::now(), none));
        let requests = Arc::clone(&wanted);
        tokio::spawn(async move {
            loop {
                requests.notified().await;
                let began = Instant::now();
                if began < publisher.borrow().0 {
                    continue;
                }
                let made = status().await;
                let rest = SHORTEST_REST.max(began.elapsed() * REST_PER_WORK).min(LONGEST_REST);
                let made = made.map(|status| Arc::new(Snapshot::of(status, rest)));
                drop(publisher.send_replace((Instant::now() + rest, made.map_err(Problem::unavailable))));
            }
        });
        Self { wanted, latest }
    }

    pub async fn get(&self) -> Result<Arc<Snapshot>, Problem> {
        let mut latest = self.latest.clone();
        if Instant::now() >= latest.borrow_and_update().0 {
            self.wanted.notify_one();
            latest.changed().await.map_err(Problem::unavailable)?;
        }
        latest.borrow().1.clone()
    }
}
