//! Where events go: standard output, subscribers, and a short memory. None can hold the daemon up.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::broadcast;

use crate::{
    control::Subscription,
    model::{Event, json_line},
    sys,
};

/// More than the kernel's ring holds, so that only a stalled reader loses anything.
const QUEUED: usize = 4096;
const REMEMBERED: usize = 1000;
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

pub struct Outlets {
    lines: mpsc::SyncSender<(Bytes, u64)>,
    printer: JoinHandle<()>,
    unprinted: Arc<AtomicU64>,
    live: broadcast::Sender<Arc<Event>>,
    missed: Arc<AtomicU64>,
    recent: VecDeque<Arc<Event>>,
}

impl Outlets {
    pub fn new() -> Self {
        let (lines, queue) = mpsc::sync_channel::<(Bytes, u64)>(QUEUED);
        let unprinted = Arc::new(AtomicU64::new(0));
        let failed = Arc::clone(&unprinted);
        let printer = thread::spawn(move || {
            for (line, violations) in queue {
                if io::stdout().write_all(&line).is_err() {
                    failed.fetch_add(violations, Ordering::Relaxed);
                }
            }
        });
        Self {
            lines,
            printer,
            unprinted,
            live: broadcast::Sender::new(QUEUED),
            missed: Arc::default(),
            recent: VecDeque::new(),
        }
    }

    pub fn publish(&mut self, events: Vec<Event>) {
        for event in events.into_iter().map(Arc::new) {
            if self.lines.try_send(((json_line(&event) + "\n").into(), event.count)).is_err() {
                self.unprinted.fetch_add(event.count, Ordering::Relaxed);
            }
            // It fails only when nobody is subscribed.
            let _ = self.live.send(Arc::clone(&event));
            if self.recent.len() == REMEMBERED {
                self.recent.pop_front();
            }
            self.recent.push_back(event);
        }
    }

    pub fn subscribe(&self) -> Subscription {
        Subscription { recent: self.recent.iter().cloned().collect(), live: self.live.subscribe() }
    }

    /// For subscribers to count what they were too slow for.
    pub fn missed(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.missed)
    }

    pub fn losses(&self) -> [(String, u64); 2] {
        [("stdout", &self.unprinted), ("subscriber", &self.missed)]
            .map(|(stage, count)| (stage.to_owned(), count.load(Ordering::Relaxed)))
    }

    /// Gives standard output a moment to take what is queued.
    pub fn close(self) {
        drop(self.lines);
        sys::wait_until(CLOSE_LIMIT, || self.printer.is_finished());
    }
}
