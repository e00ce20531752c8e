//! The thread that commits what is queued, and rides out a full disk or a damaged file.

use std::{
    mem,
    sync::{Arc, Condvar, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use agent_api::GapStage;
use agent_api::{Event, Head};
use jiff::Timestamp;
use tracing::{error, info, warn};

use super::{
    Error, Limits,
    chain::Class,
    files::Directory,
    queue::{Batch, Queue},
    record::Description,
    store::Store,
};

/// How long an event waits for company. Each commit costs a flush of the disk and a checkpoint.
const LINGER: Duration = Duration::from_millis(200);
const REST_AFTER: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// Each look at the ages visits every sandbox.
const AGE_EVERY: Duration = Duration::from_mins(10);
/// Whoever collects the log then keeps heads away from the node.
const LOG_HEAD_EVERY: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Shared {
    queue: Mutex<Queue>,
    pub news: Condvar,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Queue> {
        agent_sys::lock(&self.queue)
    }

    fn wait_while(&self, limit: Duration, condition: impl FnMut(&mut Queue) -> bool) {
        drop(self.news.wait_timeout_while(self.lock(), limit, condition));
    }
}

pub struct Writer {
    shared: Arc<Shared>,
    directory: Directory,
    limits: Limits,
    node: Description,
    /// With its file's inode.
    store: Option<(Store, Option<u64>)>,
    has_opened: bool,
    has_set_aside: bool,
    /// The daemon before this one ended while it could not write.
    follows_failure: bool,
    /// The gaps that the next commit must tell of: their stages and beginnings.
    outages: Vec<(GapStage, Timestamp)>,
    failure: Option<String>,
    ages_due: Instant,
    is_oversized: bool,
    logged: Option<(Head, Instant)>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, directory: Directory, limits: Limits, boot: &str) -> Self {
        Self {
            follows_failure: directory.is_marked_unwritten(),
            shared,
            directory,
            limits,
            node: Description::of_node(boot, &agent_sys::node_name()),
            store: None,
            has_opened: false,
            has_set_aside: false,
            outages: Vec::new(),
            failure: None,
            ages_due: Instant::now(),
            is_oversized: false,
            logged: None,
        }
    }

    pub fn run(mut self) {
        agent_sys::survive_file_size_limit();
        let (step, mut pause) = (self.limits.step(), FIRST_RETRY);
        loop {
            let (batch, is_closing, is_last) = {
                let mut queue = self.shared.lock();
                (queue.take(step), queue.is_closing, queue.is_closing && queue.is_drained())
            };
            match self.write(&batch, is_last) {
                Ok(()) => {
                    pause = FIRST_RETRY;
                    self.succeed(batch);
                    self.log_head(is_last);
                    if is_last {
                        break;
                    }
                    if !self.is_oversized {
                        let until_due = self.ages_due.saturating_duration_since(Instant::now());
                        self.shared.wait_while(REST_AFTER.min(until_due), |queue| queue.is_idle());
                        let is_idle = self.shared.lock().is_idle();
                        self.store.iter_mut().filter(|_| is_idle).for_each(|(store, _)| store.rest());
                        self.shared
                            .wait_while(self.ages_due.saturating_duration_since(Instant::now()), |queue| {
                                queue.is_idle()
                            });
                        if Instant::now() < self.ages_due {
                            self.shared.wait_while(LINGER, |queue| !queue.is_urgent(step));
                        }
                    }
                }
                Err(error) => {
                    self.fail(batch, &error, is_closing);
                    if is_closing {
                        return;
                    }
                    self.shared.wait_while(pause, |queue| !queue.is_closing);
                    pause = LAST_RETRY.min(pause * 2);
                }
            }
        }
        if let Some(Err(error)) = self.store.map(|(store, _)| store.empty_log()) {
            warn!("{error}");
        }
    }

    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<(), Error> {
        match self.try_write(batch, is_last) {
            // Only once, or a failing disk would be filled with damaged journals.
            Err(error @ Error::Damaged(_)) if !self.has_set_aside => {
                self.store = None;
                let aside = self.directory.set_aside()?;
                self.has_set_aside = true;
                error!("{error}; it is kept in {aside:?}, and a new one begins");
            }
            Err(error @ Error::Vanished) => error!("{error}"),
            outcome => return outcome,
        }
        self.store = None;
        self.note_outage(GapStage::Damaged, Timestamp::UNIX_EPOCH);
        self.try_write(batch, is_last)
    }

    fn try_write(&mut self, batch: &Batch, is_last: bool) -> Result<(), Error> {
        let (store, inode) = match self.store.take() {
            Some(open) => open,
            None => (self.open()?, self.directory.inode()),
        };
        let (store, _) = self.store.insert((store, inode));
        if self.directory.inode() != inode {
            return Err(Error::Vanished);
        }
        let now = Timestamp::now();
        let outages = self.outages.iter().map(|&(stage, from)| self.node.gap(stage, 0, from, now));
        let events = batch.events.iter().map(Arc::as_ref).chain(batch.gaps()).map(Event::clone);
        store.begin()?;
        outages.chain(events).try_for_each(|event| store.append(event))?;
        if Instant::now() >= self.ages_due && !store.prune_by_age(now)? {
            self.ages_due = Instant::now() + AGE_EVERY.min(self.limits.age / 10);
        }
        self.is_oversized = store.prune_by_size()?;
        store.commit(now, is_last)
    }

    fn open(&mut self) -> Result<Store, Error> {
        let store = Store::open(&self.directory, self.limits, &self.node.boot, !self.has_opened)?;
        if !self.has_opened
            && let Some(from) = store.interrupted_at()
        {
            self.note_outage(GapStage::Daemon, from);
        }
        if mem::take(&mut self.follows_failure) {
            self.outages.retain(|&(stage, _)| stage != GapStage::Disk);
            self.note_outage(GapStage::Disk, store.checkpointed_at());
        }
        self.has_opened = true;
        if self.failure.is_some() {
            // The log's own room may be all that the disk has. If this fails, so will the commit.
            let _ = store.empty_log();
        }
        Ok(store)
    }

    fn note_outage(&mut self, stage: GapStage, from: Timestamp) {
        if self.outages.iter().all(|&(noted, _)| noted != stage) {
            self.outages.push((stage, from));
        }
    }

    fn succeed(&mut self, batch: Batch) {
        if !mem::take(&mut self.outages).is_empty() {
            self.directory.unmark_unwritten();
        }
        if self.failure.take().is_some() {
            info!("the journal is written again");
        }
        let (bytes, damaged) = (self.directory.bytes(), self.directory.set_aside_so_far().pop());
        let mut queue = self.shared.lock();
        queue.health.fault =
            damaged.map(|directory| format!("a damaged journal was set aside in {directory:?}"));
        queue.health.bytes = bytes;
        if let Some((store, _)) = &self.store {
            (queue.health.stored, queue.health.head) = (store.stored(), Some(store.head()));
        }
        let events = queue.stored(batch);
        drop(queue);
        drop(events);
    }

    fn log_head(&mut self, is_last: bool) {
        let Some(head) = self.store.as_ref().map(|(store, _)| store.head()) else { return };
        let is_due = |(last, at): &(Head, Instant)| *last != head && at.elapsed() >= LOG_HEAD_EVERY;
        if is_last || self.logged.as_ref().is_none_or(is_due) {
            info!("the journal's head is {head}");
            self.logged = Some((head, Instant::now()));
        }
    }

    fn fail(&mut self, batch: Batch, error: &Error, is_closing: bool) {
        self.store = None;
        self.note_outage(
            GapStage::Disk,
            batch.events.first().map_or_else(Timestamp::now, |first| first.time),
        );
        self.directory.mark_unwritten();
        let cause = error.to_string();
        if self.failure.replace(cause.clone()).is_none_or(|last| last != cause) {
            error!("{cause}; events are not being stored, and enforcement goes on");
        }
        let is_lasting = is_closing || matches!(error, Error::Newer { .. } | Error::Damaged(_));
        let keeps: fn(Class) -> bool = if is_lasting { |_| false } else { |class| !class.is_allowed_act() };
        let bytes = self.directory.bytes();
        let mut queue = self.shared.lock();
        queue.failed(batch, &cause, keeps);
        (queue.health.bytes, queue.health.fault) = (bytes, Some(cause));
    }
}
