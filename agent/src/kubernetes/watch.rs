//! Lists a resource and then watches it, for good.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    News,
    api::{ANSWER_BYTES, Api, Error, Resource, Verb, broken, unreadable},
    objects::Metadata,
};
use crate::http_client::JsonLines;

/// A quiet watch may get no bookmark, so silence is no fault. It is renewed, in case a proxy has lost its other end.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);
/// A watch that ends sooner than this counts as a failure, so that no fault can make a tight loop.
const STEADY_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
pub enum Change<T> {
    Listed(Vec<T>),
    Put(T),
    Deleted(T),
}

impl<T> Change<T> {
    pub(super) fn map<U>(self, convert: impl Fn(T) -> U) -> Change<U> {
        match self {
            Self::Listed(all) => Change::Listed(all.into_iter().map(convert).collect()),
            Self::Put(one) => Change::Put(convert(one)),
            Self::Deleted(one) => Change::Deleted(convert(one)),
        }
    }
}

#[derive(Deserialize)]
struct Listing<T> {
    metadata: Metadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Happening {
    #[serde(rename = "type")]
    kind: String,
    object: Value,
}

pub(super) struct Follower {
    pub api: Arc<Api>,
    pub resource: Resource,
    /// On fields; empty for all.
    pub selector: String,
    pub news: mpsc::Sender<News>,
}

impl Follower {
    pub async fn follow<T: DeserializeOwned>(self, as_news: impl Fn(Change<T>) -> News) -> Infallible {
        let (mut version, mut failures) = (None, 0);
        loop {
            let (began, was_resuming) = (Instant::now(), version.is_some());
            let outcome = self.list_and_watch(&mut version, &as_news).await;
            let was_watching = version.is_some();
            failures = if began.elapsed() < STEADY_AFTER { failures + 1 } else { 0 };
            if let Err(error) = outcome {
                // A server whose store was restored says that the version is too large, as a timeout.
                let has_expired =
                    was_watching && (error.is(StatusCode::GONE) || error.is(StatusCode::GATEWAY_TIMEOUT));
                // An unreadable event would only come again.
                if has_expired || matches!(error, Error::Unreadable(_)) {
                    version = None;
                }
                if has_expired {
                    tracing::info!("listing {} again: {error}", self.resource.name);
                    self.api.counts().watches_expired += 1;
                    // The server is back, and a pod may be about to start.
                    failures = if was_resuming { 0 } else { failures };
                } else {
                    self.tell(News::State(self.resource.name, Some(error.to_string()))).await;
                }
            }
            if failures > 0 {
                sleep(agent_sys::backoff(failures)).await;
            }
        }
    }

    async fn tell(&self, news: News) {
        // It fails only when the daemon is stopping.
        let _ = self.news.send(news).await;
    }

    fn route(&self, query: &str) -> String {
        format!(
            "{}?fieldSelector={}&{query}",
            self.resource.route,
            utf8_percent_encode(&self.selector, NON_ALPHANUMERIC)
        )
    }

    async fn list_and_watch<T: DeserializeOwned>(
        &self,
        version: &mut Option<String>,
        as_news: &impl Fn(Change<T>) -> News,
    ) -> Result<(), Error> {
        let name = self.resource.name;
        if version.is_none() {
            // Pods may come from the server's cache, as for the kubelet. A stale list of policies could release some.
            let query = if name == Resource::PODS.name { "resourceVersion=0" } else { "" };
            let Listing { metadata, items } = self.api.ask(name, Verb::List, &self.route(query)).await?;
            let news = as_news(Change::Listed(items.unwrap_or_default()));
            self.tell(news).await;
            *version = Some(metadata.resource_version);
        }
        let query = format!(
            "watch=1&allowWatchBookmarks=true&resourceVersion={}",
            version.as_deref().unwrap_or_default()
        );
        let mut lines =
            JsonLines::new(self.api.open(name, Verb::Watch, &self.route(&query)).await?, ANSWER_BYTES);
        self.tell(News::State(name, None)).await;
        while let Some(line) =
            timeout(SILENCE_LIMIT, lines.next_line()).await.unwrap_or(Ok(None)).map_err(broken)?
        {
            let Happening { kind, object } = serde_json::from_slice(&line).map_err(unreadable)?;
            let reached = object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
            let change = match kind.as_str() {
                "ADDED" | "MODIFIED" => Some(Change::Put as fn(T) -> _),
                "DELETED" => Some(Change::Deleted as _),
                "ERROR" => {
                    let code =
                        object["code"].as_u64().and_then(|code| StatusCode::from_u16(code as u16).ok());
                    return Err(Error::refusal(code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), &object));
                }
                _ => None,
            };
            if let Some(change) = change {
                let news = as_news(change(serde_json::from_value(object).map_err(unreadable)?));
                self.tell(news).await;
            }
            *version = reached.or(version.take());
        }
        Ok(())
    }
}
