//! What the page remembers of the recent past, so that each visitor sees the same.

use std::{
    collections::HashSet,
    io,
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

use agent_api::Event;
use agent_common::violation::Action;
use agent_dataplane::Dataplane;
use agent_journal::{self, Filter, Reader};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::{
    feed::Feed,
    lock,
    trends::{Counters, Leaders},
};

/// How much of the journal a new daemon's board starts with.
const RECALLED: (usize, SignedDuration) = (10_000, SignedDuration::from_hours(24));
const COUNT_EVERY: std::time::Duration = std::time::Duration::from_secs(2);

pub struct Board {
    pub(super) boot: String,
    pub(super) started: Timestamp,
    pub(super) feed: Mutex<Feed>,
    pub(super) leaders: Mutex<Leaders>,
    pub(super) counters: Mutex<Counters>,
}

impl Default for Board {
    fn default() -> Self {
        Self {
            boot: agent_sys::boot_id().to_owned(),
            started: Timestamp::now(),
            feed: Mutex::default(),
            leaders: Mutex::default(),
            counters: Mutex::default(),
        }
    }
}

impl Board {
    /// Must be called inside a tokio runtime.
    pub fn start(
        live: Receiver<Arc<Event>>,
        state_dir: &Path,
        dataplane: Arc<dyn Dataplane>,
    ) -> io::Result<Arc<Self>> {
        let board = Arc::<Self>::default();
        board.follow(live, state_dir)?;
        let counting = Arc::clone(&board);
        // The kernel's totals are exact even when events are lost.
        let count = move || match dataplane.policy_counters() {
            Ok(all) => lock(&counting.counters)
                .add(all.iter().map(|(&name, it)| (name, it.total())).collect(), Timestamp::now()),
            Err(error) => tracing::warn!("{error}"),
        };
        count();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(COUNT_EVERY).await;
                count();
            }
        });
        Ok(board)
    }

    /// Takes in the journal's latest violations, and then the live ones, on a thread of its own.
    fn follow(self: &Arc<Self>, mut live: Receiver<Arc<Event>>, state_dir: &Path) -> io::Result<()> {
        let (board, state_dir) = (Arc::clone(self), state_dir.to_owned());
        let work = move || {
            // The page tells of a journal's fault, and a first daemon has no journal yet.
            let recalled = board.recall(&state_dir).unwrap_or_default();
            loop {
                match live.blocking_recv() {
                    Ok(event) if !event.is_violation() || recalled.contains(&(event.seq, event.time)) => {}
                    Ok(event) => board.add(Event::clone(&event), &board.boot),
                    Err(RecvError::Lagged(count)) => lock(&board.feed).missed += count,
                    Err(RecvError::Closed) => return,
                }
            }
        };
        thread::Builder::new().name("page".to_owned()).spawn(work).map(drop)
    }

    fn recall(&self, state_dir: &Path) -> Result<HashSet<(u64, Timestamp)>, agent_journal::Error> {
        let filter = Filter {
            since: self.started.checked_sub(RECALLED.1).ok(),
            action: Action::ALL.iter().map(|&action| action.into()).collect(),
            ..Filter::default()
        };
        let reader = Reader::open(state_dir)?;
        let (mut selection, mut recalled) = (reader.select(&filter, 0)?, HashSet::new());
        selection.keep_ends(0, RECALLED.0);
        for entry in selection.flatten().filter(|entry| !entry.is_unreadable()) {
            recalled.insert((entry.event.seq, entry.event.time));
            self.add(entry.event, &entry.boot);
        }
        Ok(recalled)
    }

    pub(super) fn add(&self, event: Event, boot: &str) {
        let handle = agent_journal::handle(&event.sandbox, boot);
        lock(&self.leaders).add(&event, &handle, Timestamp::now());
        lock(&self.feed).add(event, handle);
    }
}
