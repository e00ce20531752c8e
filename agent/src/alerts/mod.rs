//! Posts alerts to an Alertmanager or a webhook, for nodes that no Prometheus watches.
//!
//! Events and statuses raise alerts in a bounded `book`, which is the only queue. A thread of its own posts what is
//! due, so neither the receiver nor the disk can hold the daemon up.

mod book;
mod catalogue;
mod courier;
mod format;
mod memory;
mod sighting;
#[cfg(test)]
mod tests;
mod watch;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

pub use self::courier::Courier;
use agent_api::{AlertStatus, Event, Status, parse_age};

use self::{format::Format, memory::Shared};
use crate::{
    http_client::{self, Endpoint, Url},
    worker::Worker,
};

/// Longer than a container's first event waits for its name.
const LOOK_EVERY: Duration = Duration::from_secs(10);
const STATUS_LIMIT: Duration = Duration::from_secs(30);

type StatusRequests = mpsc::Sender<oneshot::Sender<Result<Status, String>>>;

#[derive(clap::Args)]
#[group(id = "alerts")]
pub struct Options {
    /// Post alerts to this Alertmanager; without a path, to /api/v2/alerts
    #[arg(long, value_name = "URL", group = "alert_receiver")]
    alertmanager: Option<Url>,
    /// Post alerts to this URL instead, as Alertmanager posts to a webhook
    #[arg(long, value_name = "URL", group = "alert_receiver")]
    alert_webhook: Option<Url>,
    /// Headers for the receiver, a `Name: value` on each line, in a file for root alone
    #[arg(long, value_name = "FILE", requires = "alert_receiver")]
    pub alert_headers: Option<PathBuf>,
    /// How long an alert fires after its last violation
    #[arg(long, default_value = "5m", value_name = "AGE", value_parser = parse_hold, requires = "alert_receiver")]
    alert_hold: Duration,
}

fn parse_hold(text: &str) -> Result<Duration, &'static str> {
    let hold = parse_age(text)?;
    let is_sound = (Duration::from_secs(5)..=Duration::from_hours(24)).contains(&hold);
    is_sound.then_some(hold).ok_or("expected an age from 5s to 24h")
}

impl Options {
    /// Finds what is wrong with them, and starts nothing.
    pub fn check(&self, state_dir: &Path) -> Result<Option<Courier>, http_client::Error> {
        let (url, format) = match (self.alertmanager.clone(), self.alert_webhook.clone()) {
            (Some(url), _) => (url.or_path("/api/v2/alerts"), Format::Alertmanager),
            (_, Some(url)) => (url, Format::Webhook),
            (None, None) => return Ok(None),
        };
        let receiver = Endpoint::new(url, self.alert_headers.clone())?;
        Ok(Some(Courier::new(receiver, format, state_dir, self.alert_hold)))
    }
}

pub struct Alerter {
    shared: Shared,
    endpoint: String,
    worker: Worker,
}

impl Alerter {
    pub fn start(mut courier: Courier, requests: StatusRequests) -> io::Result<Self> {
        courier.recall(courier.shared.now());
        let (shared, endpoint) = (courier.shared.clone(), courier.endpoint());
        let watched = shared.clone();
        let worker = Worker::start("alerts", async move |stopped| {
            tokio::spawn(keep_watch(watched, requests));
            courier.run(stopped).await;
        })?;
        Ok(Self { shared, endpoint, worker })
    }

    pub fn note(&self, event: &Event) {
        self.shared.note(event, self.shared.now());
    }

    pub fn status(&self) -> AlertStatus {
        let memory = self.shared.lock();
        let stopped = self.worker.has_stopped().then(|| "the sender has stopped".to_owned());
        AlertStatus {
            endpoint: self.endpoint.clone(),
            firing: memory.book.firing(),
            abandoned: memory.book.abandoned,
            fault: stopped.or_else(|| memory.fault.clone()),
        }
    }
}

async fn keep_watch(shared: Shared, requests: StatusRequests) {
    loop {
        let (answer, answered) = oneshot::channel();
        let ask = async {
            requests.send(answer).await.ok()?;
            answered.await.ok()
        };
        let status = match tokio::time::timeout(STATUS_LIMIT, ask).await {
            Ok(Some(status)) => status,
            Ok(None) => return,
            Err(_) => Err(format!("it gave no status in {} s", STATUS_LIMIT.as_secs())),
        };
        let now = shared.now();
        shared.lock().look(status.as_ref(), now);
        drop(status);
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
