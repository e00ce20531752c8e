//! All that alerting knows. It outlasts the daemon, so that the next one posts and resolves this one's alerts.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use agent_api::{Event, Status};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    book::{Alert, Book},
    catalogue::Name,
    sighting,
    watch::{self, Watch},
};

pub struct Memory {
    pub book: Book,
    watch: Watch,
    /// What went wrong with the latest post.
    pub fault: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "format")]
pub enum Stored {
    #[serde(rename = "1")]
    First { alerts: Vec<Alert>, watch: Watch },
}

impl Memory {
    pub fn look(&mut self, status: Result<&Status, &String>, now: Timestamp) {
        let found = match status {
            Ok(status) => self.watch.look(status),
            Err(cause) => vec![watch::fault(Name::AgentDown, cause)],
        };
        found.into_iter().for_each(|sighting| self.book.raise(sighting, now));
    }

    pub fn stored(&self) -> Stored {
        Stored::First { alerts: self.book.alerts().cloned().collect(), watch: self.watch.clone() }
    }

    pub fn restore(&mut self, Stored::First { alerts, watch }: Stored, now: Timestamp) {
        alerts.into_iter().for_each(|alert| self.book.restore(alert, now));
        self.watch = watch;
    }
}

/// The daemon's loop takes this lock, so nobody holds it over a write or a post.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<Memory>>);

impl Shared {
    pub fn new(hold: Duration) -> Self {
        Self(Arc::new(Mutex::new(Memory { book: Book::new(hold), watch: Watch::default(), fault: None })))
    }

    /// The wall clock, which the open alerts follow.
    pub fn now(&self) -> Timestamp {
        let mut memory = self.lock();
        memory.book.follow_clock(agent_sys::booted_at());
        Timestamp::now()
    }

    pub fn note(&self, event: &Event, now: Timestamp) {
        let sightings = sighting::of_event(event);
        if !sightings.is_empty() {
            let mut memory = self.lock();
            memory.watch.hear(event);
            sightings.into_iter().for_each(|sighting| memory.book.raise(sighting, now));
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Memory> {
        agent_sys::lock(&self.0)
    }
}
