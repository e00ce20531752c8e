//! Where events go: the journal, standard output, alerts, Kubernetes, subscribers, and a short memory. None can hold the daemon up.

#[cfg(test)]
mod tests;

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

use agent_api::{Event, Status, Synced, json_line};
use agent_journal::{Journal, Limits};
use agent_sys::{self, FileError, OnFile};
use bytes::Bytes;
use tokio::sync::broadcast;

use crate::{
    alerts::Alerter,
    control::{Answer, Subscription},
};

/// More than the kernel's ring holds, so that only a stalled reader loses anything.
const QUEUED: usize = 4096;
const REMEMBERED: usize = 1000;
const CLOSE_LIMIT: Duration = Duration::from_secs(2);
/// A disk that hangs must not keep a responder from the events in memory.
const SYNC_LIMIT: Duration = Duration::from_secs(10);

/// Counts of violations. They outlast a daemon, so that the next knows what it took from the kernel and never wrote.
#[derive(Clone, Copy)]
pub struct Accounts {
    pub unwritten: &'static AtomicU64,
    unprinted: &'static AtomicU64,
    lost_in_restarts: &'static AtomicU64,
}

impl Accounts {
    pub fn file() -> PathBuf {
        Path::new(agent_sys::RUNTIME_DIR).join("accounts")
    }

    /// Also gives how many the last daemon lost.
    pub fn open() -> Result<(Self, u64), FileError> {
        let [unwritten, unprinted, lost_in_restarts] =
            agent_sys::lasting_counters(&Self::file()).on_file("use", Self::file())?;
        let accounts = Self { unwritten, unprinted, lost_in_restarts };
        Ok((accounts, accounts.write_off(unwritten.load(Ordering::SeqCst))))
    }

    /// For violations that were taken, and whose events will never be written.
    pub fn write_off(self, violations: u64) -> u64 {
        self.lost_in_restarts.fetch_add(violations, Ordering::SeqCst);
        self.unwritten.fetch_sub(violations, Ordering::SeqCst);
        violations
    }

    fn settle(self, violations: u64, was_printed: bool) {
        self.unprinted.fetch_add(if was_printed { 0 } else { violations }, Ordering::SeqCst);
        self.unwritten.fetch_sub(violations, Ordering::SeqCst);
    }
}

pub struct Outlets {
    pub alerter: Option<Alerter>,
    pub notices: Option<agent_kubernetes::EventRecorder>,
    journal: Journal,
    state_dir: PathBuf,
    lines: mpsc::SyncSender<(Bytes, u64)>,
    printer: JoinHandle<()>,
    accounts: Accounts,
    live: broadcast::Sender<Arc<Event>>,
    activity: broadcast::Sender<Arc<Event>>,
    missed: Arc<AtomicU64>,
    recent: VecDeque<Arc<Event>>,
}

impl Outlets {
    pub fn new(accounts: Accounts, state_dir: &Path, limits: Limits) -> Self {
        Self::printing_to(io::stdout(), accounts, state_dir, limits)
    }

    fn printing_to(
        mut output: impl Write + Send + 'static,
        accounts: Accounts,
        state_dir: &Path,
        limits: Limits,
    ) -> Self {
        let (lines, queue) = mpsc::sync_channel::<(Bytes, u64)>(QUEUED);
        let printer = thread::spawn(move || {
            for (line, violations) in queue {
                accounts.settle(violations, output.write_all(&line).is_ok());
            }
        });
        Self {
            alerter: None,
            notices: None,
            journal: Journal::start(state_dir, limits),
            state_dir: std::path::absolute(state_dir).unwrap_or_else(|_| state_dir.to_owned()),
            lines,
            printer,
            accounts,
            live: broadcast::Sender::new(QUEUED),
            activity: broadcast::Sender::new(QUEUED),
            missed: Arc::default(),
            recent: VecDeque::new(),
        }
    }

    pub fn publish(&mut self, events: Vec<Event>) {
        for event in events.into_iter().map(Arc::new) {
            self.journal.append(Arc::clone(&event));
            self.alerter.iter().for_each(|alerter| alerter.note(&event));
            self.notices.iter().for_each(|notices| notices.record(&event));
            if event.is_activity() {
                self.show_activity(&event);
                continue;
            }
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

    fn show_activity(&self, event: &Event) {
        if self.activity.receiver_count() > 0 {
            event.clone().expand().into_iter().for_each(|event| _ = self.activity.send(Arc::new(event)));
        }
    }

    pub fn subscribe(&self) -> Subscription {
        Subscription {
            recent: self.recent.iter().cloned().collect(),
            live: self.live.subscribe(),
            activity: self.activity.subscribe(),
        }
    }

    /// Answers once all that was published is stored, or cannot be.
    pub fn sync(&self, to: Answer<Synced>) {
        let (stored, state_dir) = (self.journal.sync(), self.state_dir.clone());
        tokio::spawn(async move {
            let late = |_| Err(format!("the journal took more than {} s to write", SYNC_LIMIT.as_secs()));
            let fault = tokio::time::timeout(SYNC_LIMIT, stored).await.unwrap_or_else(late).err();
            // A client that has left needs no answer.
            let _ = to.send(Ok(Synced { state_dir, fault }));
        });
    }

    /// For subscribers to count what they were too slow for.
    pub fn missed(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.missed)
    }

    pub fn add_to(&self, status: &mut Status) {
        let health = self.journal.health();
        status.events_lost.extend(self.losses());
        status.events_lost.insert("journal".to_owned(), health.lost);
        status.journal = Some(health);
        self.alerter.iter().for_each(|alerter| alerter.add_to(status));
    }

    fn losses(&self) -> [(String, u64); 3] {
        [
            ("stdout", self.accounts.unprinted),
            ("restart", self.accounts.lost_in_restarts),
            ("subscriber", &self.missed),
        ]
        .map(|(stage, count)| (stage.to_owned(), count.load(Ordering::Relaxed)))
    }

    /// Gives the journal and standard output a moment to take what is queued.
    pub fn close(self) {
        drop(self.lines);
        self.journal.close();
        agent_sys::wait_until(CLOSE_LIMIT, || self.printer.is_finished());
    }
}
