//! Gathers the changes that one process makes to files in a row. An event for each would cost more than the change.

use std::{
    collections::{BTreeMap, HashMap},
    hash::BuildHasher,
};

use agent_api::{Change, Operation, Target};
use agent_dataplane::Activity;
use foldhash::quality::RandomState;

use super::deduplicate::{MAX_OPEN, WINDOW};

/// A reader expands a whole burst to get at one change.
const LONGEST: usize = 256;
/// Of its targets. A sandbox's share of a small journal must hold many bursts.
const MOST_BYTES: usize = 16 << 10;

pub struct Burst {
    pub last: Activity,
    began: u64,
    bytes: usize,
    /// With their times, up to the last one.
    changes: Vec<(u64, Operation, Target)>,
}

impl Burst {
    fn takes(&self, act: &Activity) -> bool {
        self.changes.len() < LONGEST
            && self.bytes < MOST_BYTES
            && (self.last.time()..=self.began + u64::from(Change::EARLIEST)).contains(&act.time())
            && (self.last.grounds(), self.last.process()) == (act.grounds(), act.process())
    }

    /// Takes out all the changes but the last.
    pub fn take_earlier(&mut self) -> Vec<Change> {
        let end = self.last.time();
        self.changes.pop();
        let change = |(time, operation, target): (u64, _, _)| Change {
            before: (end - time) as u32,
            operation,
            target,
        };
        self.changes.drain(..).map(change).collect()
    }
}

#[derive(Default)]
pub struct Bursts {
    /// By sandbox.
    open: BTreeMap<u64, Burst>,
    /// When each act was first made, by its hash. Two acts with one hash only make the second wait.
    firsts: HashMap<u64, u64, RandomState>,
    hasher: RandomState,
}

impl Bursts {
    /// Repeats are counted instead.
    pub fn is_repeat(&mut self, act: &Activity, target: &Target) -> bool {
        let (time, process) = (act.time(), act.process());
        let hook = act.hook().map(|hook| hook as u8);
        let hash = self.hasher.hash_one((
            act.sandbox(),
            hook,
            process.uid,
            u128::from_ne_bytes(process.comm),
            target,
        ));
        let is_repeat = self.firsts.get(&hash).is_some_and(|&first| is_within_window(first, time));
        if !is_repeat && self.firsts.len() < MAX_OPEN {
            self.firsts.insert(hash, time);
        }
        is_repeat
    }

    /// `now` is in nanoseconds since boot.
    pub fn forget_firsts(&mut self, now: u64) {
        self.firsts.retain(|_, first| is_within_window(*first, now));
        self.firsts.shrink_to(2 * self.firsts.len());
    }

    /// Gives the burst that this change has ended, if any.
    pub fn add(&mut self, act: Activity, operation: Operation, target: Target) -> Option<Burst> {
        let (sandbox, bytes, change) = (act.sandbox(), target.text().len(), (act.time(), operation, target));
        match self.open.get_mut(&sandbox).filter(|burst| burst.takes(&act)) {
            Some(burst) => {
                burst.last = act;
                burst.bytes += bytes;
                burst.changes.push(change);
                None
            }
            None => self
                .open
                .insert(sandbox, Burst { began: act.time(), bytes, last: act, changes: vec![change] }),
        }
    }

    pub fn end(&mut self, sandbox: u64) -> Option<Burst> {
        self.open.remove(&sandbox)
    }

    pub fn end_all(&mut self) -> Vec<Burst> {
        let mut bursts = Vec::from_iter(std::mem::take(&mut self.open).into_values());
        bursts.sort_by_key(|burst| burst.began);
        bursts
    }
}

fn is_within_window(first: u64, time: u64) -> bool {
    u128::from(time.saturating_sub(first)) < WINDOW.as_nanos()
}
