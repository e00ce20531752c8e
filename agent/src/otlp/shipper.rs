//! Exports the journal in rounds. A round that fails is retried from the cursor, after a backoff.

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
    collector::{self, DeliveryFailure},
    cursor::Cursor,
    encode::Batch,
};
use crate::http_client::{Endpoint, backoff};

const POLL_EVERY: Duration = Duration::from_secs(1);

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
                    // A round with nothing to send has not cleared the fault.
                    let is_over = last_cause.take() == self.status.borrow().fault;
                    if is_over {
                        self.set_fault(None);
                    }
                    POLL_EVERY
                }
                Err(failure) => {
                    failures = failures.saturating_add(1);
                    last_cause = Some(failure.cause);
                    self.set_fault(last_cause.clone());
                    backoff(failures, failure.retry_after)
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

    /// Exports everything that is stored so far.
    pub(super) async fn round(&mut self) -> Result<(), DeliveryFailure> {
        let reader = match self.reader.take().filter(|reader| !reader.is_stale()) {
            Some(reader) => reader,
            None => match Reader::open(&self.state_dir) {
                // The journal's writer is about to create it, or reports why it cannot.
                Err(agent_journal::Error::Missing(_)) => return Ok(()),
                opened => opened?,
            },
        };
        // A journal is identified by the time of its first commit, so an empty one would later seem to have been
        // replaced.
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
        if let Some(saved) = &mut self.cursor {
            saved.stored = cursor.stored;
        }
        for entry in selection {
            match entry? {
                // A pruning entry is skipped, because it also counts events that were sent before they were pruned.
                entry if entry.is_pruned_gap() => {}
                // The gap that is added below counts these events.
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
                self.send_and_advance(mem::take(&mut batch), &cursor, 0).await?;
            }
        }
        let missing = cursor.backlog();
        if missing > 0 {
            add_gap(&mut batch, &start, missing);
        }
        self.send_and_advance(batch, &Cursor { id: last_id, settled: cursor.stored, ..cursor }, missing)
            .await?;
        self.reader = Some(reader);
        Ok(())
    }

    fn wants(&self, event: &Event) -> bool {
        self.with_activity
            || event.is_violation()
            || matches!(
                event.details,
                Some(Details::Response { .. } | Details::Grant { .. } | Details::Gap { .. })
            )
    }

    fn count(&self, extent: &agent_journal::Extent) -> u64 {
        extent.events.saturating_sub(if self.with_activity { 0 } else { extent.activity })
    }

    /// Finds the position from which to resume in this journal.
    async fn cursor_in(&mut self, reader: &Reader, filter: &Filter) -> Result<Cursor, DeliveryFailure> {
        let extent = reader.extent()?;
        let saved = self.cursor.clone().or_else(|| Cursor::load(&self.state_dir));
        let (mut batch, mut missing) = (Batch::default(), 0);
        let (id, time) = match saved {
            Some(saved) if saved.journal != extent.began || saved.id > extent.last_id => {
                missing = saved.backlog();
                add_gap(&mut batch, &saved, missing);
                (0, extent.began)
            }
            Some(saved) if saved.with_activity == self.with_activity => {
                return Ok(self.cursor.insert(saved).clone());
            }
            Some(saved) => (saved.id, saved.time),
            None => (0, extent.began),
        };
        // Events that were pruned before the export was due to cover them do not count as lost.
        let selection = reader.select(filter, id)?;
        let stored = self.count(&selection.extent);
        let (mut left, mut is_readable) = (0, true);
        for entry in selection {
            let entry = entry?;
            is_readable &= !entry.is_unreadable();
            left += u64::from(!entry.is_pruned_gap());
        }
        let settled = if is_readable { stored.saturating_sub(left) } else { 0 };
        let cursor =
            Cursor { journal: extent.began, id, time, with_activity: self.with_activity, stored, settled };
        let is_replaced = batch.count > 0;
        self.send_and_advance(batch, &cursor, missing).await?;
        if is_replaced {
            warn!("the journal was replaced, and the new one is sent to the collector from its start");
        }
        Ok(cursor)
    }

    /// Sends the batch, and only then advances the cursor. `missing` counts the events that were gone before they
    /// could be sent.
    async fn send_and_advance(
        &mut self,
        batch: Batch,
        cursor: &Cursor,
        missing: u64,
    ) -> Result<(), DeliveryFailure> {
        let mut rejected = 0;
        if batch.count > 0 {
            let receipt = collector::deliver(&self.endpoint, batch.request(), batch.count).await?;
            rejected = receipt.rejected;
            self.set_fault(receipt.error_text);
        }
        self.status.send_modify(|status| {
            status.sent += batch.count - rejected;
            status.lost += rejected + missing;
            status.backlog = cursor.backlog();
        });
        // Allowed activity advances the id every second, which alone is not worth a write.
        let saved = self.cursor.replace(cursor.clone()).map(|saved| Cursor { id: cursor.id, ..saved });
        if saved.as_ref() != Some(cursor)
            && let Err(error) = cursor.save(&self.state_dir)
        {
            self.set_fault(Some(format!(
                "cannot save the export position, so a restart would send events again: {error}"
            )));
        }
        Ok(())
    }

    fn set_fault(&self, fault: Option<String>) {
        if self.status.borrow().fault != fault {
            match &fault {
                Some(fault) => warn!("problem sending events to {}: {}", self.endpoint.url, Printable(fault)),
                None => info!("events are reaching {} again", self.endpoint.url),
            }
            self.status.send_modify(|status| status.fault = fault);
        }
    }
}

/// Adds a gap event, which reports the events after `cursor` that the collector will never get.
fn add_gap(batch: &mut Batch, cursor: &Cursor, count: u64) {
    let gap = Lifecycle::Gap { stage: GapStage::Otlp, count, from: cursor.time };
    let gap = gap.event(SandboxRef::default(), &agent_sys::node_name(), Timestamp::now());
    batch.add(&gap, &format!("{}-{}-gap", cursor.journal.as_nanosecond(), cursor.id));
}
