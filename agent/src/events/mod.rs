//! Event processing: records from the kernel and requests from the proxy become events, trigger responses, and go to
//! the sinks.
//!
//! The `processor` does that work. The daemon runs it on a thread of its own, behind [`Events`].

mod counters;
mod pipeline;
mod processor;
mod responses;
mod sinks;
mod window_counter;

use std::{sync::Arc, time::Duration};

use agent_api::{Event, Lifecycle, Response, SandboxRef, Synced};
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
/// How long to wait for the journal. A hung disk must not keep an incident responder from reading the events in
/// memory.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);

/// Work for the events thread. Its second argument publishes events.
type Job = Box<dyn FnOnce(&mut Processor, &dyn Fn(Vec<Event>)) + Send>;

/// A handle on the events thread.
#[derive(Clone)]
pub struct Events {
    jobs: mpsc::UnboundedSender<Job>,
    /// `None` until the thread has started, and once it has ended.
    sinks: Arc<FairMutex<Option<Sinks>>>,
    pub reporter: Reporter,
}

/// The receiving ends of [`Events`]. The thread is started only once the reconciler has taken over from the previous
/// programs and collected their last records.
pub struct EventQueues {
    jobs: mpsc::UnboundedReceiver<Job>,
    requests: mpsc::Receiver<counters::Message>,
    events: Events,
}

impl EventQueues {
    pub async fn start(self, sinks: Sinks) -> Result<Worker> {
        let (
            Self { mut jobs, requests, events: Events { sinks: shared, reporter, .. } },
            (report_open, opened),
        ) = (self, oneshot::channel());
        *shared.lock() = Some(sinks);
        let worker = Worker::start("events", async move |mut stopped| {
            let _exit_on_panic = crate::worker::ExitOnPanic;
            let mut processor = match Processor::open(reporter, requests, true) {
                Ok(processor) => processor,
                Err(error) => return drop(report_open.send(Err(error))),
            };
            let _ = report_open.send(Ok(()));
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
    pub fn new(reconciler: Arc<Reconciler>) -> (Self, EventQueues) {
        let ((jobs, queue), (reporter, requests)) = (mpsc::unbounded_channel(), Reporter::new(reconciler));
        let events = Self { jobs, sinks: Arc::default(), reporter };
        (events.clone(), EventQueues { jobs: queue, requests, events })
    }

    /// Runs the job after everything that has happened so far is published. The job's own events are published before
    /// this returns.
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

    /// Resolves once the journal has stored everything that has happened so far, or has failed to.
    pub async fn sync(&self) -> Result<Synced> {
        self.after_catching_up(|processor| Ok((processor.take_dropped(None), ()))).await?;
        let (stored, state_dir) = self.with_sinks(Sinks::sync)?;
        let timed_out = |_| Err(format!("the journal took more than {} s to write", SYNC_TIMEOUT.as_secs()));
        Ok(Synced {
            state_dir,
            fault: tokio::time::timeout(SYNC_TIMEOUT, stored).await.unwrap_or_else(timed_out).err(),
        })
    }

    /// Applies a response to a sandbox. Returns false if the sandbox was already in that state.
    pub async fn respond(
        &self,
        sandbox: SandboxRef,
        response: Response,
        by: String,
        note: Option<String>,
    ) -> Result<bool> {
        let respond = move |processor: &mut Processor| {
            // What the sandbox did before the response must precede the response in the journal.
            let (earlier, events) =
                (processor.take_dropped(None), processor.respond(sandbox, response, by, note));
            let has_changed =
                events.as_ref().map(|events| !events.is_empty()).map_err(|error| anyhow::anyhow!("{error}"));
            Ok(([earlier, events.unwrap_or_default()].concat(), has_changed))
        };
        self.after_catching_up(respond).await?
    }

    /// Publishes a lifecycle event, after what the sandbox did before it.
    pub async fn note(&self, sandbox: SandboxRef, lifecycle: Lifecycle) -> Result<()> {
        self.after_catching_up(move |processor| {
            let events = processor.with_pipeline(|pipeline, context| {
                pipeline.take_lifecycle(lifecycle, Some(sandbox), context)
            });
            Ok((events, ()))
        })
        .await
    }

    /// Publishes the last events of a sandbox that has no processes left, and returns how many violations its events
    /// should add up to.
    pub async fn finish_sandbox(&self, sandbox: u64) -> Result<u64> {
        self.after_catching_up(move |processor| Ok(processor.finish_sandbox(sandbox)?)).await
    }

    /// Returns the containers whose cgroups were confined at creation since the last call.
    pub async fn take_created_containers(&self) -> Result<Vec<String>> {
        self.after_catching_up(|processor| {
            Ok((Vec::new(), std::mem::take(&mut processor.created_containers)))
        })
        .await
    }
}
