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
    clock::Clock,
    files::Directory,
    fingerprint::Fingerprint,
    queue::{Batch, Queue},
    record::Description,
    store::Store,
    verify::verify,
};

/// How long an event waits for company. Each commit costs a flush of the disk and a checkpoint.
const LINGER: Duration = Duration::from_millis(200);
const REST_AFTER: Duration = Duration::from_secs(1);
/// How often an idle writer looks at its files.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// How long a disturbance stays a fault after the recovery, so that a scrape and its alert catch it.
const SHOW_DISTURBANCE: Duration = Duration::from_hours(1);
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
    clock: Clock,
    node: Description,
    /// With its files as the last commit left them.
    store: Option<(Store, Fingerprint)>,
    /// That of this writer's last commit.
    head: Option<Head>,
    has_opened: bool,
    /// Once, and again after each disturbance, or a failing disk would be filled with damaged journals.
    may_set_aside: bool,
    /// The next journal that opens is checked, and gets a gap.
    follows_damage: bool,
    /// Counted from the boot.
    disturbed_at: Option<Duration>,
    /// The daemon before this one ended while it could not write.
    follows_failure: bool,
    /// The gaps that the next commit must tell of: their stages and beginnings.
    outages: Vec<(GapStage, Timestamp)>,
    failure: Option<String>,
    /// Counted from the boot.
    ages_due: Duration,
    is_oversized: bool,
    logged: Option<(Head, Instant)>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, directory: Directory, limits: Limits, boot: &str, clock: Clock) -> Self {
        Self {
            follows_failure: directory.is_marked_unwritten(),
            shared,
            directory,
            limits,
            clock,
            node: Description::of_node(boot, &agent_sys::node_name()),
            store: None,
            has_opened: false,
            head: None,
            may_set_aside: true,
            follows_damage: false,
            disturbed_at: None,
            outages: Vec::new(),
            failure: None,
            ages_due: Duration::ZERO,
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
                        self.wait_for_work();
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

    fn wait_for_work(&mut self) {
        let next_look =
            Instant::now() + LOOK_EVERY.min(self.ages_due.saturating_sub((self.clock)().since_boot));
        let left = || next_look.saturating_duration_since(Instant::now());
        self.shared.wait_while(REST_AFTER.min(left()), |queue| queue.is_idle());
        let is_idle = self.shared.lock().is_idle();
        self.store.iter_mut().filter(|_| is_idle).for_each(|(store, _)| store.rest());
        self.shared.wait_while(left(), |queue| queue.is_idle());
        self.shared.wait_while(LINGER.min(left()), |queue| !queue.is_urgent(self.limits.step()));
    }

    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<(), Error> {
        let mut outcome = self.try_write(batch, is_last);
        // In the middle of a commit, SQLite may report a truncated file in any way.
        let is_cut = |(_, left): &(Store, Fingerprint)| !self.directory.fingerprint().may_grow_from(left);
        if outcome
            .as_ref()
            .is_err_and(|error| matches!(error, Error::Disturbed) || self.store.as_ref().is_some_and(is_cut))
        {
            self.note_disturbance();
            self.store = None;
            self.directory.discard_log_index();
            outcome = self.try_write(batch, is_last);
        }
        if let Err(error @ Error::Damaged(_)) = &outcome
            && self.may_set_aside
        {
            self.store = None;
            let aside = self.directory.set_aside()?;
            error!("{error}; it is kept in {aside:?}, and a new one begins");
            (self.may_set_aside, self.follows_damage, self.head) = (false, true, None);
            outcome = self.try_write(batch, is_last);
        }
        outcome
    }

    fn note_disturbance(&mut self) {
        error!("{}; enforcement goes on", Error::Disturbed);
        (self.may_set_aside, self.follows_damage) = (true, true);
        self.disturbed_at = Some((self.clock)().since_boot);
    }

    fn try_write(&mut self, batch: &Batch, is_last: bool) -> Result<(), Error> {
        let open = match self.store.take() {
            Some(open) => open,
            None => (self.open()?, self.directory.fingerprint()),
        };
        let (store, left) = self.store.insert(open);
        let found = self.directory.fingerprint();
        if found != *left {
            if found.has_only_unlinked_log_of(left) {
                // Its commits can still be saved through the open descriptor. If not, the head will tell.
                let _ = store.empty_log();
            }
            return Err(Error::Disturbed);
        }
        let now = (self.clock)();
        let outages = self.outages.iter().map(|&(stage, from)| self.node.gap(stage, 0, from, now.wall));
        let events = batch.events.iter().map(Arc::as_ref).chain(batch.gaps()).map(Event::clone);
        store.begin(&self.node.boot, now)?;
        outages.chain(events).try_for_each(|event| store.append(event))?;
        let ages_are_due = now.since_boot >= self.ages_due;
        if ages_are_due && !store.prune_by_age()? {
            self.ages_due = now.since_boot + AGE_EVERY.min(self.limits.age / 10);
        }
        self.is_oversized = store.prune_by_size()?;
        let database_bytes = store.pages("page_count")?;
        // The commit would hide a truncation behind a hole.
        if !self.directory.fingerprint().may_grow_from(left) {
            return Err(Error::Disturbed);
        }
        store.commit(now.wall, is_last)?;
        if ages_are_due || is_last {
            store.save_ages(&self.directory);
        }
        self.head = Some(store.head());
        // Otherwise the next round finds the difference.
        let found = self.directory.fingerprint();
        if found.may_follow(left, database_bytes, self.limits.room_for_log()) {
            *left = found;
        }
        Ok(())
    }

    fn open(&mut self) -> Result<Store, Error> {
        let store =
            Store::open(&self.directory, self.limits, &self.node.boot, (self.clock)(), !self.has_opened)?;
        if let Some(head) = &self.head
            && !store.contains(head)?
        {
            // Going on would give ids out twice, and readers that follow the journal would skip those events.
            if store.head().id > 0 {
                return Err(Error::Damaged("it was replaced, or has lost its latest commits".to_owned()));
            }
            if !self.follows_damage {
                self.note_disturbance();
            }
            self.head = None;
        }
        if self.follows_damage {
            // One journal's log over another's database can pass SQLite's own checks.
            verify(&store.db, None)?;
            self.follows_damage = false;
            self.note_outage(GapStage::Damaged, store.checkpointed_at());
        }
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
        let disturbed = self.disturbed_at.filter(|&at| (self.clock)().since_boot < at + SHOW_DISTURBANCE);
        let mut queue = self.shared.lock();
        queue.health.fault = damaged
            .map(|directory| format!("a damaged journal was set aside in {directory:?}"))
            .or(disturbed.map(|_| format!("{}, and it is written again", Error::Disturbed)));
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
            batch.events.first().map_or_else(|| (self.clock)().wall, |first| first.time),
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
