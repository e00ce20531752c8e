//! Works through the journal in rounds. A round that fails is made again from the cursor, after a backoff.

use std::{
    mem,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::{Details, Event, GapStage, Lifecycle, OtlpStatus, Printable, SandboxRef};
use agent_journal::{self, Filter, Reader};
use jiff::Timestamp;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};
use tracing::{info, warn};

use super::{
    collector::{self, Setback},
    cursor::Cursor,
    encode::Batch,
};
use crate::http_client::{Endpoint, backoff};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Shipper {
    pub(super) status: watch::Sender<OtlpStatus>,
    endpoint: Endpoint,
    state_dir: PathBuf,
    with_activity: bool,
    cursor: Option<Cursor>,
    reader: Option<Reader>,
}

impl Shipper {
    pub(super) fn new(endpoint: Endpoint, state_dir: &Path, with_activity: bool) -> Self {
        let status =
            watch::Sender::new(OtlpStatus { endpoint: endpoint.url.to_string(), ..Default::default() });
        Self { status, endpoint, state_dir: state_dir.to_owned(), with_activity, cursor: None, reader: None }
    }

    pub(super) async fn run(mut self, mut stop: oneshot::Receiver<()>) {
        let (mut failures, mut last_cause) = (0_u32, None);
        loop {
            let wait = match self.round().await {
                Ok(()) => {
                    failures = 0;
                    // A round with nothing to send has not cleared it.
                    let is_over = last_cause.take() == self.status.borrow().fault;
                    if is_over {
                        self.set_fault(None);
                    }
                    LOOK_EVERY
                }
                Err(setback) => {
                    failures = failures.saturating_add(1);
                    last_cause = Some(setback.cause);
                    self.set_fault(last_cause.clone());
                    backoff(failures, setback.retry_after)
                }
            };
            if timeout(wait, &mut stop).await.is_ok() {
                break;
            }
        }
        if failures == 0 {
            let _ = self.round().await;
        }
    }

    /// Deals with all that is stored by now.
    pub(super) async fn round(&mut self) -> Result<(), Setback> {
        let reader = match self.reader.take().filter(|reader| !reader.is_stale()) {
            Some(reader) => reader,
            None => match Reader::open(&self.state_dir) {
                // Its writer is about to make it, or reports why not.
                Err(agent_journal::Error::Missing(_)) => return Ok(()),
                opened => opened?,
            },
        };
        // A journal is known by the time of its first commit, so an empty one would later seem to be replaced.
        if reader.extent()?.head.id == 0 {
            return Ok(());
        }
        let filter = Filter { without_activity: !self.with_activity, ..Filter::default() };
        let start = self.cursor_in(&reader, &filter).await?;
        let mut cursor = start.clone();
        let mut batch = Batch::default();
        let selection = reader.select(&filter, cursor.id)?;
        let last_id = selection.extent.last_id;
        cursor.stored = self.count(&selection.extent);
        self.status.send_modify(|status| status.backlog = cursor.backlog());
        if let Some(kept) = &mut self.cursor {
            kept.stored = cursor.stored;
        }
        for entry in selection {
            match entry? {
                // It also counts events that were sent before they were pruned.
                entry if entry.is_pruning() => {}
                // The gap below has their number.
                entry if entry.is_unreadable() => {
                    warn!("some events cannot be sent to the collector, as the journal is damaged")
                }
                entry => {
                    (cursor.id, cursor.time) = (entry.id, entry.event.time);
                    cursor.settled += 1;
                    if self.wants(&entry.event) {
                        batch.add(&entry.event, &format!("{}-{}", cursor.journal.as_nanosecond(), entry.id));
                    }
                }
            }
            if batch.is_full() {
                self.settle(mem::take(&mut batch), &cursor, 0).await?;
            }
        }
        let missing = cursor.backlog();
        if missing > 0 {
            add_gap(&mut batch, &start, missing);
        }
        self.settle(batch, &Cursor { id: last_id, settled: cursor.stored, ..cursor }, missing).await?;
        self.reader = Some(reader);
        Ok(())
    }

    fn wants(&self, event: &Event) -> bool {
        self.with_activity
            || event.is_violation()
            || matches!(event.details, Some(Details::Response { .. } | Details::Gap { .. }))
    }

    fn count(&self, extent: &agent_journal::Extent) -> u64 {
        extent.events.saturating_sub(if self.with_activity { 0 } else { extent.activity })
    }

    /// Where to go on in this journal.
    async fn cursor_in(&mut self, reader: &Reader, filter: &Filter) -> Result<Cursor, Setback> {
        let extent = reader.extent()?;
        let kept = self.cursor.clone().or_else(|| Cursor::load(&self.state_dir));
        let (mut batch, mut missing) = (Batch::default(), 0);
        let (id, time) = match kept {
            Some(kept) if kept.journal != extent.began || kept.id > extent.last_id => {
                missing = kept.backlog();
                add_gap(&mut batch, &kept, missing);
                (0, extent.began)
            }
            Some(kept) if kept.with_activity == self.with_activity => {
                return Ok(self.cursor.insert(kept).clone());
            }
            Some(kept) => (kept.id, kept.time),
            None => (0, extent.began),
        };
        // What was pruned before it was to be sent is no loss.
        let selection = reader.select(filter, id)?;
        let stored = self.count(&selection.extent);
        let (mut left, mut is_readable) = (0, true);
        for entry in selection {
            let entry = entry?;
            is_readable &= !entry.is_unreadable();
            left += u64::from(!entry.is_pruning());
        }
        let settled = if is_readable { stored.saturating_sub(left) } else { 0 };
        let cursor =
            Cursor { journal: extent.began, id, time, with_activity: self.with_activity, stored, settled };
        let is_replaced = batch.count > 0;
        self.settle(batch, &cursor, missing).await?;
        if is_replaced {
            warn!("the journal was replaced, and the new one is sent to the collector from its start");
        }
        Ok(cursor)
    }

    /// Sends the batch, and only then moves the cursor. `missing` events were gone before their turn.
    async fn settle(&mut self, batch: Batch, cursor: &Cursor, missing: u64) -> Result<(), Setback> {
        let mut rejected = 0;
        if batch.count > 0 {
            let receipt = collector::deliver(&self.endpoint, batch.request(), batch.count).await?;
            rejected = receipt.rejected;
            self.set_fault(receipt.complaint);
        }
        self.status.send_modify(|status| {
            status.sent += batch.count - rejected;
            status.lost += rejected + missing;
            status.backlog = cursor.backlog();
        });
        // Mere activity moves the id on every second, which is not worth a write.
        let kept = self.cursor.replace(cursor.clone()).map(|kept| Cursor { id: cursor.id, ..kept });
        if kept.as_ref() != Some(cursor)
            && let Err(error) = cursor.save(&self.state_dir)
        {
            self.set_fault(Some(format!("a restart would send events again: {error}")));
        }
        Ok(())
    }

    fn set_fault(&self, fault: Option<String>) {
        if self.status.borrow().fault != fault {
            match &fault {
                Some(fault) => warn!("sending events to {}: {}", self.endpoint.url, Printable(fault)),
                None => info!("events reach {} again", self.endpoint.url),
            }
            self.status.send_modify(|status| status.fault = fault);
        }
    }
}

/// Tells the collector of events after `cursor` that it will never get.
fn add_gap(batch: &mut Batch, cursor: &Cursor, count: u64) {
    let gap = Lifecycle::Gap { stage: GapStage::Otlp, count, from: cursor.time };
    let gap = gap.event(SandboxRef::default(), &agent_sys::node_name(), Timestamp::now());
    batch.add(&gap, &format!("{}-{}-gap", cursor.journal.as_nanosecond(), cursor.id));
}
