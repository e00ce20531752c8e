//! Where events go: standard output, subscribers, and a short memory. None can hold the daemon up.

use std::{
    collections::VecDeque,
    io::{self, Write},
    path::{Path, PathBuf},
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
    sys::{self, FileError, OnFile},
};

/// More than the kernel's ring holds, so that only a stalled reader loses anything.
const QUEUED: usize = 4096;
const REMEMBERED: usize = 1000;
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

/// Counts of violations. They outlast a daemon, so that the next knows what it took from the kernel and never wrote.
#[derive(Clone, Copy)]
pub struct Accounts {
    pub unwritten: &'static AtomicU64,
    unprinted: &'static AtomicU64,
    lost_in_restarts: &'static AtomicU64,
}

impl Accounts {
    pub fn file() -> PathBuf {
        Path::new(sys::RUNTIME_DIR).join("accounts")
    }

    /// Also gives how many the last daemon lost, with those `left_unread` in its programs.
    pub fn open(left_unread: u64) -> Result<(Self, u64), FileError> {
        let [unwritten, unprinted, lost_in_restarts] =
            sys::lasting_counters(&Self::file()).on_file("use", Self::file())?;
        let lost = unwritten.load(Ordering::SeqCst) + left_unread;
        lost_in_restarts.fetch_add(lost, Ordering::SeqCst);
        unwritten.store(0, Ordering::SeqCst);
        Ok((Self { unwritten, unprinted, lost_in_restarts }, lost))
    }

    fn settle(self, violations: u64, was_printed: bool) {
        self.unprinted.fetch_add(if was_printed { 0 } else { violations }, Ordering::SeqCst);
        self.unwritten.fetch_sub(violations, Ordering::SeqCst);
    }
}

pub struct Outlets {
    lines: mpsc::SyncSender<(Bytes, u64)>,
    printer: JoinHandle<()>,
    accounts: Accounts,
    live: broadcast::Sender<Arc<Event>>,
    missed: Arc<AtomicU64>,
    recent: VecDeque<Arc<Event>>,
}

impl Outlets {
    pub fn new(accounts: Accounts) -> Self {
        let (lines, queue) = mpsc::sync_channel::<(Bytes, u64)>(QUEUED);
        let printer = thread::spawn(move || {
            for (line, violations) in queue {
                accounts.settle(violations, io::stdout().write_all(&line).is_ok());
            }
        });
        Self {
            lines,
            printer,
            accounts,
            live: broadcast::Sender::new(QUEUED),
            missed: Arc::default(),
            recent: VecDeque::new(),
        }
    }

    pub fn publish(&mut self, events: Vec<Event>) {
        for event in events.into_iter().map(Arc::new) {
            let violations = if event.is_violation() { event.count } else { 0 };
            if self.lines.try_send(((json_line(&event) + "\n").into(), violations)).is_err() {
                self.accounts.settle(violations, false);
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

    pub fn losses(&self) -> [(String, u64); 3] {
        [
            ("stdout", self.accounts.unprinted),
            ("restart", self.accounts.lost_in_restarts),
            ("subscriber", &self.missed),
        ]
        .map(|(stage, count)| (stage.to_owned(), count.load(Ordering::Relaxed)))
    }

    /// Gives standard output a moment to take what is queued.
    pub fn close(self) {
        drop(self.lines);
        sys::wait_until(CLOSE_LIMIT, || self.printer.is_finished());
    }
}
