//! The latest value of one secret, which a task writes and requests read.

use std::time::Duration;

use agent_api::Printable;
use agent_proxy::SecretText;
use agent_sys::time_since_boot;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

/// How long the last good value is used while its source fails. It outlasts a short outage, but a secret that has been
/// withdrawn must not be sent for ever.
pub const GRACE: Duration = Duration::from_hours(1);
/// How long a request waits for a first value. It is longer than the timeouts of both sources.
const LONGEST_WAIT: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Contents {
    value: Option<SecretText>,
    /// The latest failure, and the time since boot at which the failures began.
    fault: Option<(String, Duration)>,
}

impl Contents {
    /// What a request gets at this time since boot, or `None` if nothing has been fetched yet.
    pub fn at(&self, now: Duration) -> Option<Result<SecretText, String>> {
        match (&self.value, &self.fault) {
            (Some(value), Some((_, since))) if now < *since + GRACE => Some(Ok(value.clone())),
            (_, Some((cause, _))) => Some(Err(cause.clone())),
            (value, None) => value.clone().map(Ok),
        }
    }
}

pub struct Cache {
    /// The source, for the log.
    title: String,
    pub contents: watch::Sender<Contents>,
    /// Asks for a refresh now.
    pub refresh: Notify,
    /// Signals that a request has found no value.
    pub missed: Notify,
}

impl Cache {
    pub fn new(title: String) -> Self {
        Self { title, contents: watch::Sender::default(), refresh: Notify::new(), missed: Notify::new() }
    }

    /// It waits only until the first attempt to fetch the secret has ended.
    pub async fn current(&self) -> Result<SecretText, String> {
        let mut contents = self.contents.subscribe();
        let fetched = timeout(LONGEST_WAIT, contents.wait_for(|it| it.at(Duration::ZERO).is_some())).await;
        let outcome = fetched.ok().and_then(|contents| contents.ok()?.at(time_since_boot()));
        let outcome = outcome.unwrap_or_else(|| Err(format!("{} has not been read yet", self.title)));
        outcome.inspect_err(|_| self.missed.notify_one())
    }

    /// Whether a request would get a value, and the latest failure.
    pub fn health(&self) -> (bool, Option<String>) {
        let contents = self.contents.borrow();
        (
            matches!(contents.at(time_since_boot()), Some(Ok(_))),
            contents.fault.clone().map(|(cause, _)| cause),
        )
    }

    pub fn request_refresh(&self) {
        self.refresh.notify_one();
    }

    /// Asks for a refresh, and waits until an attempt has ended.
    pub async fn retry(&self) {
        let mut contents = self.contents.subscribe();
        self.request_refresh();
        // After a timeout, the earlier failure stands.
        let _ = timeout(LONGEST_WAIT, contents.changed()).await;
    }

    pub fn store(&self, value: SecretText) {
        if self.contents.send_replace(Contents { value: Some(value), fault: None }).fault.is_some() {
            tracing::info!("the secret from {} is current again", Printable(&self.title));
        }
    }

    /// Records a failure. The last good value stays in use for a while.
    pub fn fail(&self, cause: String) {
        self.contents.send_modify(|contents| self.set_fault(contents, cause));
    }

    /// Records that the secret is gone.
    pub fn withdraw(&self, cause: String) {
        self.contents.send_modify(|contents| {
            contents.value = None;
            self.set_fault(contents, cause);
        });
    }

    fn set_fault(&self, contents: &mut Contents, cause: String) {
        let (before, since) = contents.fault.take().unzip();
        if before.as_ref() != Some(&cause) {
            tracing::warn!("cannot get a credential's secret: {}", Printable(&cause));
        }
        contents.fault = Some((cause, since.unwrap_or_else(time_since_boot)));
    }
}
