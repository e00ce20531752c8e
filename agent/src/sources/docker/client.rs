//! Follows Docker or Podman through its socket. Each socket has its own task, so one that is missing or unresponsive
//! blocks nothing else.

use std::{convert::Infallible, path::PathBuf, time::Duration};

use hyper::{Response, StatusCode, body::Incoming};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};

use agent_api::EngineState;

use super::{activation::Service, api, version};
use crate::http_client::{Client, Error, JsonLines, with_timeout};
use crate::workloads::{Container, DOCKER, PODMAN, is_container_id};

pub const DEFAULT_SOCKETS: [&str; 2] = ["/run/docker.sock", "/run/podman/podman.sock"];

const RETRY_AFTER: Duration = Duration::from_secs(1);
const PING_EVERY: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// An engine answers for a container only once it has finished starting or stopping it.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// A listing of ten thousand containers fits.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
const QUEUED_INSPECTIONS: usize = 4096;
/// `{"type":["container"]}`
const ONLY_CONTAINERS: &str = "%7B%22type%22%3A%5B%22container%22%5D%7D";

pub enum EngineEvent {
    State {
        state: EngineState,
        detail: String,
    },
    /// Every container that the engine had at `since`.
    Listed {
        containers: Vec<Container>,
        since: Instant,
        /// Signalled once they are confined.
        done: oneshot::Sender<()>,
    },
    Described(Container),
    /// An engine event. It has fewer details than `Described`, but arrives before the container starts, however
    /// short-lived that is.
    Changed {
        container: Container,
        change: Change,
        time: Timestamp,
    },
    /// The engine answered a ping, so all its events up to this time have arrived.
    CaughtUp(Timestamp),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Created,
    Started,
    Renamed,
    Died,
    Removed,
}

pub struct Engine {
    pub socket: PathBuf,
    /// Distinguishes its events from those of other sockets.
    pub index: usize,
    pub events: mpsc::Sender<(usize, EngineEvent)>,
}

/// An engine that has answered a ping.
struct Session<'a> {
    source: &'a Engine,
    client: Client,
    /// `docker` or `podman`.
    engine: &'static str,
    /// The negotiated API version, such as `/v1.45`.
    prefix: String,
}

/// The one route without a version, because it tells the version.
async fn ping(client: &Client) -> Result<Response<Incoming>, Error> {
    with_timeout(PING_TIMEOUT, client.get("http://localhost/_ping")).await
}

impl Engine {
    /// Follows the engine, and reconnects after each failure. Starts with the events from `since` on, as far as the
    /// engine has kept them.
    pub async fn follow(self, mut since: Timestamp) {
        let (mut last_event, mut woken, mut was_desktop) = (Timestamp::MIN, None, false);
        while !self.events.is_closed() {
            let service = match woken.take() {
                None => Service::behind(&self.socket).await,
                woken => woken,
            };
            let client = service.as_ref().map_or_else(|| Client::unix(self.socket.clone()), Service::client);
            let Err(error) = self.run_session(client, was_desktop, &mut since, &mut last_event).await;
            was_desktop = matches!(error, Error::DockerDesktop);
            let state = match error {
                Error::NoSocket => EngineState::Missing,
                Error::Stopped(_) => EngineState::Stopped,
                _ => EngineState::Failing,
            };
            self.send(EngineEvent::State { state, detail: error.to_string() }).await;
            match service.filter(|_| state == EngineState::Stopped) {
                Some(service) => woken = service.wait().await,
                None => sleep(RETRY_AFTER).await,
            }
        }
    }

    async fn send(&self, event: EngineEvent) {
        // It fails only when the daemon is stopping.
        let _ = self.events.send((self.index, event)).await;
    }

    async fn run_session(
        &self,
        client: Client,
        was_desktop: bool,
        since: &mut Timestamp,
        last_event: &mut Timestamp,
    ) -> Result<Infallible, Error> {
        let headers = ping(&client).await?.into_parts().0.headers;
        let engine = if headers.contains_key("libpod-api-version") { PODMAN } else { DOCKER };
        let session = Session { source: self, client, engine, prefix: version::route_prefix(&headers)? };
        if was_desktop {
            session.refuse_docker_desktop().await?;
        }
        let url = session.url(&format!("/events?since={}&filters={ONLY_CONTAINERS}", since.as_second()));
        let events = with_timeout(RESPONSE_TIMEOUT, session.client.get(&url)).await?;
        let events = JsonLines::new(events, MAX_RESPONSE_BYTES);
        let (to_inspect, next_to_inspect) = mpsc::channel(QUEUED_INSPECTIONS);
        tokio::select! {
            ended = session.read_events(events, last_event, to_inspect) => ended,
            ended = session.describe_all(next_to_inspect) => ended,
            ended = session.keep_pinging(since) => ended,
        }
    }
}

impl Session<'_> {
    fn url(&self, route: &str) -> String {
        format!("http://localhost{}{route}", self.prefix)
    }

    async fn get_json<T: DeserializeOwned>(&self, route: &str) -> Result<T, Error> {
        self.client.get_json(&self.url(route), MAX_RESPONSE_BYTES).await
    }

    /// Docker Desktop serves its socket from a local proxy, so the peer's PID does not show that the engine is elsewhere.
    async fn refuse_docker_desktop(&self) -> Result<(), Error> {
        match with_timeout(RESPONSE_TIMEOUT, self.get_json::<api::Info>("/info")).await {
            Ok(info) if info.is_docker_desktop() => Err(Error::DockerDesktop),
            // A filtering proxy may forbid this route. Containers that run elsewhere are still listed as not covered.
            Ok(_) | Err(Error::Status(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn keep_pinging(&self, since: &mut Timestamp) -> Result<Infallible, Error> {
        loop {
            let earlier = Timestamp::now();
            sleep(PING_EVERY).await;
            ping(&self.client).await?;
            *since = earlier;
            self.source.send(EngineEvent::CaughtUp(earlier)).await;
        }
    }

    async fn read_events(
        &self,
        mut events: JsonLines,
        last_event: &mut Timestamp,
        to_inspect: mpsc::Sender<String>,
    ) -> Result<Infallible, Error> {
        let mut replayed_until = Some(*last_event);
        loop {
            let event: api::Event = events.next().await?;
            let change = match event.action.as_str() {
                "create" => Change::Created,
                "start" => Change::Started,
                "rename" => Change::Renamed,
                "die" | "died" => Change::Died,
                "destroy" | "remove" => Change::Removed,
                _ => continue,
            };
            let time =
                Timestamp::from_nanosecond(event.nanoseconds.into()).unwrap_or_else(|_| Timestamp::now());
            // A new connection replays some events that the previous one delivered.
            replayed_until = replayed_until.filter(|&until| time <= until);
            if replayed_until.is_some() {
                continue;
            }
            *last_event = time;
            let container = event.container(self.engine);
            let id = container.now.id.clone();
            if is_container_id(&id) {
                self.source.send(EngineEvent::Changed { container, change, time }).await;
                // Matching needs only the event, so a full queue costs only details.
                if change == Change::Started {
                    let _ = to_inspect.try_send(id);
                }
            }
        }
    }

    async fn describe_all(&self, mut to_inspect: mpsc::Receiver<String>) -> Result<Infallible, Error> {
        // Events are already being read, as a container may start while this waits.
        if self.engine == DOCKER {
            self.refuse_docker_desktop().await?;
        }
        let (engine, since) = (self.engine, Instant::now());
        let mut listing: Vec<api::Summary> =
            with_timeout(RESPONSE_TIMEOUT, self.get_json("/containers/json?all=1")).await?;
        listing.retain(|summary| is_container_id(&summary.id));
        let incomplete = listing.iter().filter(|summary| !summary.is_complete());
        let incomplete: Vec<_> = incomplete.map(|summary| summary.id.clone()).collect();
        let containers = listing.into_iter().map(|summary| summary.container(engine)).collect();
        let (done, confined) = oneshot::channel();
        self.source.send(EngineEvent::Listed { containers, since, done }).await;
        let _ = confined.await;
        self.source
            .send(EngineEvent::State { state: EngineState::Connected, detail: engine.to_owned() })
            .await;
        for id in incomplete {
            self.describe(&id).await;
        }
        while let Some(id) = to_inspect.recv().await {
            self.describe(&id).await;
        }
        std::future::pending().await
    }

    async fn describe(&self, id: &str) {
        let engine = self.engine;
        let details = async {
            let details: api::Details = self.get_json(&format!("/containers/{id}/json")).await?;
            let mut runtime = None;
            if engine == PODMAN {
                let url = format!("http://localhost/v4.0.0/libpod/containers/{id}/json");
                runtime =
                    Some(self.client.get_json::<api::PodmanDetails>(&url, MAX_RESPONSE_BYTES).await?.runtime);
            }
            Ok(details.container(engine, runtime))
        };
        match with_timeout(RESPONSE_TIMEOUT, details).await {
            Ok(container) if container.now.id == id => {
                self.source.send(EngineEvent::Described(container)).await
            }
            Ok(_) | Err(Error::Status(StatusCode::NOT_FOUND)) => {}
            Err(error) => tracing::warn!("{engine} did not describe the container {id}: {error}"),
        }
    }
}
