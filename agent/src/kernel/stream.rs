//! What the programs send up: records, and their own diagnostics.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
};

use agent_common::{
    hook::Hook,
    record::{Birth, End, Unguarded, Violation},
};
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use tokio::io::unix::AsyncFd;
use zerocopy::FromBytes;

use super::{During, Error, ProgramSet, maps};
use crate::sys;

pub enum Record {
    Violation(Box<Violation>),
    Birth(Box<Birth>),
    End(End),
    Unguarded,
}

pub struct Stream {
    wakers: [AsyncFd<OwnedFd>; 2],
    records: RingBuf<MapData>,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
    /// Counts each violation before it leaves the ring, which would have kept it through a crash.
    pub taken: Option<&'static AtomicU64>,
}

impl Stream {
    /// Must be called inside a tokio runtime.
    pub fn open(set: &ProgramSet) -> Result<Self, Error> {
        const STEP: &str = "listen to the programs";
        let records: RingBuf<_> = maps::open(set, maps::EVENTS)?;
        let diagnostics =
            EbpfLogger::init_from_id(set.program_id(Hook::CgroupMade.facts().program)?).during(STEP)?;
        let waker = |descriptor| sys::watch_readable(descriptor).during(STEP);
        Ok(Self {
            wakers: [waker(records.as_fd())?, waker(diagnostics.as_fd())?],
            records,
            diagnostics,
            taken: None,
        })
    }

    /// Waits until there may be something new. The caller must then read until `next` gives `None`.
    pub async fn changed(&self) {
        let [records, diagnostics] = &self.wakers;
        let ready = tokio::select! {
            ready = records.readable() => ready,
            ready = diagnostics.readable() => ready,
        };
        if let Ok(mut ready) = ready {
            ready.clear_ready();
        }
    }

    pub fn next(&mut self) -> Option<Record> {
        while let Some(item) = self.records.next() {
            let record = Violation::read_from_bytes(&item)
                .map(|violation| Record::Violation(Box::new(violation)))
                .or_else(|_| Birth::read_from_bytes(&item).map(|birth| Record::Birth(Box::new(birth))))
                .or_else(|_| End::read_from_bytes(&item).map(Record::End))
                .or_else(|_| Unguarded::read_from_bytes(&item).map(|_| Record::Unguarded));
            if let (Ok(Record::Violation(_)), Some(taken)) = (&record, self.taken) {
                taken.fetch_add(1, Ordering::SeqCst);
            }
            match record {
                Ok(record) => return Some(record),
                Err(_) => tracing::error!("the programs sent a record of unknown size {}", item.len()),
            }
        }
        self.diagnostics.flush();
        None
    }
}
