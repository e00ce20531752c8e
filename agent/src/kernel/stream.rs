//! What the programs send up: records, and their own diagnostics.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
};

use agent_common::hook::Hook;
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use tokio::io::unix::AsyncFd;

use super::{Act, During, Error, ProgramSet, Record, maps};

/// One ring, behind what earlier sets left in theirs.
struct Source {
    left: VecDeque<Vec<u8>>,
    ring: RingBuf<MapData>,
    next: Option<Record>,
    taken: Option<&'static AtomicU64>,
}

impl Source {
    /// Returns whether there is a record now.
    fn fill(&mut self, parse: impl Fn(&[u8]) -> Option<Record>) -> bool {
        while self.next.is_none() {
            self.next = match self.left.pop_front() {
                Some(bytes) => parse(&bytes),
                None => match self.ring.next() {
                    Some(bytes) => parse(&bytes).inspect(|record| {
                        if let (Record::Violation(_), Some(taken)) = (record, self.taken) {
                            taken.fetch_add(1, Ordering::SeqCst);
                        }
                    }),
                    None => return false,
                },
            };
        }
        true
    }
}

pub struct Stream {
    wakers: [AsyncFd<OwnedFd>; 3],
    events: Source,
    activity: Source,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
}

impl Stream {
    /// Must be called inside a tokio runtime. `left` holds earlier sets' events and activity.
    /// `taken` counts each violation before it leaves the ring.
    pub fn open(
        set: &ProgramSet,
        left: [Vec<Vec<u8>>; 2],
        taken: Option<&'static AtomicU64>,
    ) -> Result<Self, Error> {
        const STEP: &str = "listen to the programs";
        let source = |name, left: Vec<_>| {
            Ok::<_, Error>(Source { left: left.into(), ring: maps::open(set, name)?, next: None, taken })
        };
        let [events, activity] = left;
        let (events, activity) = (source(maps::EVENTS, events)?, source(maps::ACTIVITY, activity)?);
        let diagnostics =
            EbpfLogger::init_from_id(set.program_id(Hook::CgroupMade.facts().program)?).during(STEP)?;
        let waker = |descriptor| agent_sys::watch_readable(descriptor).during(STEP);
        let wakers =
            [waker(events.ring.as_fd())?, waker(activity.ring.as_fd())?, waker(diagnostics.as_fd())?];
        Ok(Self { wakers, events, activity, diagnostics })
    }

    /// Waits until there may be something new. The caller must then read until `next` gives `None`.
    /// A little activity wakes nobody, so it must also read now and then unasked.
    pub async fn changed(&self) {
        let [events, activity, diagnostics] = &self.wakers;
        let ready = tokio::select! {
            ready = events.readable() => ready,
            ready = activity.readable() => ready,
            ready = diagnostics.readable() => ready,
        };
        if let Ok(mut ready) = ready {
            ready.clear_ready();
        }
    }

    /// Merges the rings by time, so that a sandbox's birth comes before its acts, and its end after them.
    pub fn next(&mut self) -> Option<Record> {
        let parse_activity = |bytes: &[u8]| Some(Record::Activity(Act::new(bytes)));
        // Each ring is looked at after the other's record was seen, or an earlier one could be missed.
        self.activity.fill(parse_activity);
        if self.events.fill(Record::of_event) {
            self.activity.fill(parse_activity);
        }
        match (&self.events.next, &self.activity.next) {
            (Some(event), Some(act)) if act.time() < event.time() => self.activity.next.take(),
            (Some(_), _) => self.events.next.take(),
            (None, Some(_)) => self.activity.next.take(),
            (None, None) => {
                self.diagnostics.flush();
                None
            }
        }
    }
}
