//! Lists a resource and then watches it indefinitely.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use agent_api::Printable;
use futures_util::StreamExt;
use hyper::{Response, StatusCode};
use kube::{
    Api,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, time::sleep};
use tracing::{info, warn};

use crate::{
    Client, Error, WatchEvent,
    client::{KubeRequest, Resource, unlogged},
    object::RawObject,
    throttle::Throttle,
    transport::{self, Body},
};

/// How long a watch lasts before it is renewed, in case a proxy has lost its upstream connection. An idle watch may get
/// no bookmark, so silence is not an error.
const WATCH_SECONDS: u32 = 600;

#[derive(Debug, PartialEq)]
pub enum Change<T> {
    /// The complete list. A list with an undecodable object is sent as `Applied` changes instead, so that no object
    /// looks deleted.
    Listed(Vec<T>),
    /// Added or modified.
    Applied(T),
    Deleted(T),
}

impl<T> Change<T> {
    pub(crate) fn map<U>(self, convert: impl Fn(T) -> U) -> Change<U> {
        match self {
            Self::Listed(all) => Change::Listed(all.into_iter().map(convert).collect()),
            Self::Applied(one) => Change::Applied(convert(one)),
            Self::Deleted(one) => Change::Deleted(convert(one)),
        }
    }
}

/// It sends events of the type `E`.
pub struct Watch<E> {
    source: Arc<Source<E>>,
    api: Api<RawObject>,
    config: watcher::Config,
}

/// The state that a watch shares with its requests.
struct Source<E> {
    client: Client,
    resource: Resource,
    events: mpsc::Sender<E>,
    wrap_state: WrapState<E>,
    throttle: Mutex<Throttle>,
}

/// Makes an event of the resource's name and its current error, which is `None` once the watch is open.
type WrapState<E> = fn(&'static str, Option<Error>) -> E;

impl Watch<WatchEvent> {
    pub fn new(
        client: &Client,
        resource: Resource,
        namespace: Option<&str>,
        events: &mpsc::Sender<WatchEvent>,
    ) -> Self {
        Self::with_states(client, resource, namespace, events, |name, error| {
            WatchEvent::SourceState(name, error.map(|error| error.to_string()))
        })
    }
}

impl<E: Send + 'static> Watch<E> {
    pub fn with_states(
        client: &Client,
        resource: Resource,
        namespace: Option<&str>,
        events: &mpsc::Sender<E>,
        wrap_state: WrapState<E>,
    ) -> Self {
        let source = Arc::new(Source {
            wrap_state,
            client: client.clone(),
            resource,
            events: events.clone(),
            throttle: Mutex::default(),
        });
        let sender = Arc::clone(&source);
        let api = resource.api(namespace, move |request| Arc::clone(&sender).send(request));
        Self { source, api, config: watcher::Config::default().timeout(WATCH_SECONDS) }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    /// Lists from the API server's watch cache to reduce load on etcd, as the kubelet does. The cache does not
    /// paginate, and kube does not use it for a list with a limit.
    pub fn listed_from_cache(self) -> Self {
        Self { config: watcher::Config { page_size: None, ..self.config.any_semantic() }, ..self }
    }

    pub fn spawn<T: DeserializeOwned + Send + 'static>(self, wrap: fn(Change<T>) -> E) {
        tokio::spawn(async move {
            while !self.source.events.is_closed() {
                tokio::select! {
                    () = self.list_and_watch(wrap) => {}
                    () = self.source.events.closed() => {}
                }
            }
        });
    }

    /// Lists and then watches. Returns when a new list is needed.
    async fn list_and_watch<T: DeserializeOwned>(&self, wrap: fn(Change<T>) -> E) {
        let source = &self.source;
        let mut stream = watcher(self.api.clone(), self.config.clone()).boxed();
        let mut listed: Vec<Option<T>> = Vec::new();
        while let Some(event) = unlogged(stream.next()).await {
            let mut changes = Vec::new();
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.push(source.decode(&object)),
                Ok(Event::InitDone) => changes = changes_of_list(std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => changes.extend(source.decode(&object).map(Change::Applied)),
                Ok(Event::Delete(object)) => match source.decode(&object) {
                    Some(object) => changes.push(Change::Deleted(object)),
                    None => return,
                },
                Err(error) => {
                    if source.report(error).await == Recovery::Relist {
                        return;
                    }
                }
            }
            for change in changes {
                source.emit(wrap(change)).await;
            }
        }
    }
}

fn changes_of_list<T>(listed: Vec<Option<T>>) -> Vec<Change<T>> {
    let is_complete = listed.iter().all(Option::is_some);
    let objects = listed.into_iter().flatten();
    if is_complete { vec![Change::Listed(objects.collect())] } else { objects.map(Change::Applied).collect() }
}

#[derive(PartialEq)]
enum Recovery {
    Resume,
    Relist,
}

impl<E> Source<E> {
    /// Sends a request after its backoff, and reports when a watch has opened, which kube's watcher does not.
    async fn send(self: Arc<Self>, request: KubeRequest) -> Result<Response<Body>, Error> {
        let is_watch = transport::is_watch(&request);
        let is_later_page = request.uri().query().is_some_and(|query| query.contains("&continue="));
        let wait = match &mut *agent_sys::lock(&self.throttle) {
            throttle if is_watch => throttle.before_watch(Instant::now()),
            _ if is_later_page => Duration::ZERO,
            throttle => throttle.before_list(Instant::now()),
        };
        sleep(wait).await;
        let response = self.client.clone().send(self.resource, request).await?;
        if is_watch {
            self.emit((self.wrap_state)(self.resource.plural, None)).await;
        }
        Ok(response)
    }

    async fn emit(&self, event: E) {
        // It fails only when the daemon is stopping.
        let _ = self.events.send(event).await;
    }

    fn decode<T: DeserializeOwned>(&self, object: &RawObject) -> Option<T> {
        let (kind, name) = (self.resource.kind, Printable(object.name()));
        object
            .decode()
            .inspect_err(|_| warn!("cannot read the {kind} {name}; it stays as it was last seen"))
            .ok()
    }

    /// Reports a watcher error and decides how to recover. kube's watcher relists by itself only after a 410 inside a
    /// watch.
    async fn report(&self, error: watcher::Error) -> Recovery {
        let was_listing = matches!(error, watcher::Error::InitialListFailed(_));
        let error = Error::from(error);
        // A server whose etcd was restored from a backup reports "resource version too large" as a 504 timeout.
        if !was_listing
            && matches!(error, Error::Status { code: StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT, .. })
        {
            info!("listing {} again: {error}", self.resource.plural);
            self.client.count(|counters| counters.watches_expired += 1);
            return Recovery::Relist;
        }
        // The event that was lost may have been a deletion. A reader that is refused may discard what it has.
        let needs_list = matches!(error, Error::Decode | Error::Status { code: StatusCode::FORBIDDEN, .. });
        self.emit((self.wrap_state)(self.resource.plural, Some(error))).await;
        if needs_list { Recovery::Relist } else { Recovery::Resume }
    }
}
