//! The way up: records from the kernel and requests from the proxy become events, set off responses, and go to the sinks.
//!
//! The `processor` does that work. The daemon runs it on a thread of its own, behind [`Events`].

mod counters;
mod pipeline;
mod processor;
mod responses;
mod sinks;
mod tripwire;

use std::{sync::Arc, time::Duration};

use agent_api::{Event, Response, SandboxRef, Synced};
use anyhow::{Context, Result};
use parking_lot::FairMutex;
use tokio::sync::{mpsc, oneshot};

pub use self::{
    counters::{Counters, Reporter},
    processor::Processor,
    sinks::{SinkStatus, Sinks, Subscription},
};
use crate::{reconciler::Reconciler, worker::Worker};

const STOPPING: &str = "the daemon is stopping";
/// A disk that hangs must not keep a responder from the events in memory.
const SYNC_LIMIT: Duration = Duration::from_secs(10);

/// Its second argument publishes events.
type Job = Box<dyn FnOnce(&mut Processor, &dyn Fn(Vec<Event>)) + Send>;

#[derive(Clone)]
pub struct Events {
    jobs: mpsc::UnboundedSender<Job>,
    /// `None` until the thread has started, and once it has ended.
    sinks: Arc<FairMutex<Option<Sinks>>>,
    pub reporter: Reporter,
}

/// The other end of [`Events`], until the reconciler has taken over from earlier programs and has their last records.
pub struct Waiting {
    jobs: mpsc::UnboundedReceiver<Job>,
    requests: mpsc::Receiver<agent_proxy::Report>,
    events: Events,
}

impl Waiting {
    pub async fn start(self, sinks: Sinks) -> Result<Worker> {
        let (Self { mut jobs, requests, events: Events { sinks: shared, reporter, .. } }, (tell, opened)) =
            (self, oneshot::channel());
        *shared.lock() = Some(sinks);
        let worker = Worker::start("events", async move |mut stopped| {
            let _vital = crate::worker::Vital;
            let mut processor = match Processor::open(reporter, requests, true) {
                Ok(processor) => processor,
                Err(error) => return drop(tell.send(Err(error))),
            };
            let _ = tell.send(Ok(()));
            let publish = |events| _ = shared.lock().as_mut().map(|sinks| sinks.publish(events));
            publish(processor.report_upgrade());
            loop {
                tokio::select! {
                    events = processor.next_events() => publish(events),
                    Some(job) = jobs.recv() => job(&mut processor, &publish),
                    _ = &mut stopped => break,
                }
            }
            publish(processor.flush_all());
            let sinks = shared.lock().take();
            sinks.into_iter().for_each(Sinks::close);
        })?;
        opened.await??;
        Ok(worker)
    }
}

impl Events {
    pub fn new(reconciler: Arc<Reconciler>) -> (Self, Waiting) {
        let ((jobs, queue), (reporter, requests)) = (mpsc::unbounded_channel(), Reporter::new(reconciler));
        let events = Self { jobs, sinks: Arc::default(), reporter };
        (events.clone(), Waiting { jobs: queue, requests, events })
    }

    /// The job runs once all that has happened so far is published, and its own events are before the answer.
    async fn after_catching_up<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Processor) -> Result<(Vec<Event>, T)> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.jobs.send(Box::new(|processor, publish| {
            publish(processor.catch_up());
            let _ = done.send(job(processor).map(|(events, answer)| (publish(events), answer).1));
        }));
        outcome.await.context(STOPPING)?
    }

    fn with_sinks<T>(&self, work: impl FnOnce(&Sinks) -> T) -> Result<T> {
        self.sinks.lock().as_ref().map(work).context(STOPPING)
    }

    pub fn status(&self) -> Result<SinkStatus> {
        self.with_sinks(Sinks::status)
    }

    pub async fn subscribe(&self) -> Result<Subscription> {
        self.after_catching_up(|_| Ok(Default::default()))
            .await
            .and_then(|()| self.with_sinks(Sinks::subscribe))
    }

    /// Resolves once the journal has all that has happened so far, or cannot store it.
    pub async fn sync(&self) -> Result<Synced> {
        self.after_catching_up(|processor| Ok((processor.take_dropped(None), ()))).await?;
        let (stored, state_dir) = self.with_sinks(Sinks::sync)?;
        let late = |_| Err(format!("the journal took more than {} s to write", SYNC_LIMIT.as_secs()));
        Ok(Synced {
            state_dir,
            fault: tokio::time::timeout(SYNC_LIMIT, stored).await.unwrap_or_else(late).err(),
        })
    }

    /// Returns false if the sandbox was like that already.
    pub async fn respond(
        &self,
        sandbox: SandboxRef,
        response: Response,
        by: String,
        note: Option<String>,
    ) -> Result<bool> {
        let respond = move |processor: &mut Processor| {
            // What it did before the order comes before it in the journal.
            let (earlier, events) =
                (processor.take_dropped(None), processor.respond(sandbox, response, by, note));
            let is_news =
                events.as_ref().map(|events| !events.is_empty()).map_err(|error| anyhow::anyhow!("{error}"));
            Ok(([earlier, events.unwrap_or_default()].concat(), is_news))
        };
        self.after_catching_up(respond).await?
    }

    /// Publishes the last events of an emptied sandbox, and gives how many violations all its events should add up to.
    pub async fn settle(&self, sandbox: u64) -> Result<u64> {
        self.after_catching_up(move |processor| Ok(processor.settle(sandbox)?)).await
    }

    /// The containers whose cgroups were born as sandboxes since the last call.
    pub async fn take_container_births(&self) -> Result<Vec<String>> {
        self.after_catching_up(|processor| Ok((Vec::new(), std::mem::take(&mut processor.container_births))))
            .await
    }
}
