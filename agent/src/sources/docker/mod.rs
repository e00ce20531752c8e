//! Docker and Podman as a source of workloads.

mod activation;
mod api;
pub(crate) mod client;
mod history;
mod starts;
mod version;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use agent_api::{EngineState, EngineStatus};
use jiff::Timestamp;
use tokio::{sync::mpsc, time::Instant};
use tracing::{info, warn};

pub use self::{client::DEFAULT_SOCKETS, starts::Starts};
use self::{
    client::{Change, Engine, EngineEvent},
    history::Step,
};
use crate::{
    events::Events,
    reconciler::Reconciler,
    worker::spawn_critical,
    workloads::{Container, Records, Workloads},
};

const QUEUED_EVENTS: usize = 256;

struct Source {
    reconciler: Arc<Reconciler>,
    records: Records,
    history: mpsc::UnboundedSender<(String, Step)>,
    /// By socket, up to when its events were handled.
    event_cursors: BTreeMap<String, Timestamp>,
    /// When an engine last reported each container.
    reported_at: HashMap<String, Instant>,
    /// The containers whose wrapper or hook has asked for admission, and whose start has not been reported yet.
    held: HashSet<String>,
    /// An earlier start may have been admitted by another daemon.
    began: Timestamp,
}

/// Starts the tasks that follow the sockets.
pub fn follow(sockets: &[PathBuf], reconciler: Arc<Reconciler>, records: Records, events: Events) -> Starts {
    let (sender, mut receiver) = mpsc::channel(QUEUED_EVENTS);
    let (now, earlier) = (Timestamp::now(), records.event_cursors());
    let (mut engines, mut event_cursors) = (Vec::new(), BTreeMap::new());
    for (index, path) in sockets.iter().enumerate() {
        let socket = path.display().to_string();
        let since =
            earlier.get(&socket).map_or(now, |&cursor| cursor.clamp(now - agent_sys::time_since_boot(), now));
        spawn_critical(Engine { socket: path.clone(), index, events: sender.clone() }.follow(since));
        event_cursors.insert(socket.clone(), since);
        engines.push(EngineStatus { socket, state: EngineState::Connecting, detail: String::new() });
    }
    records.set_event_cursors(&event_cursors);
    reconciler.annotate(|workloads| {
        workloads.engines = Arc::new(engines);
        for (id, container) in &workloads.containers.clone() {
            // No configured socket will ever report the removal of a container that came from another socket.
            workloads.set_removed(
                id,
                container.kept_under.is_none() && !event_cursors.contains_key(&container.socket),
            );
        }
    });
    let history = history::follow(Arc::clone(&reconciler), events);
    let (reported_at, held) = Default::default();
    let mut source = Source { reconciler, records, history, event_cursors, reported_at, held, began: now };
    let (starts, mut announcements) = Starts::new();
    spawn_critical(async move {
        loop {
            tokio::select! {
                Some((engine, event)) = receiver.recv() => source.take(engine, event).await,
                Some(announcement) = announcements.recv() => source.take_announcement(announcement),
                else => return,
            }
        }
    });
    starts
}

type Update = fn(&Reconciler, &str, &mut dyn FnMut(&mut Workloads));

impl Source {
    async fn take(&mut self, engine: usize, event: EngineEvent) {
        let workloads = self.reconciler.state().workloads;
        let socket = &workloads.engines[engine].socket;
        let at_once: Update = |reconciler, id, change| reconciler.update(id, change);
        match event {
            EngineEvent::State { state, detail } => {
                self.set_state(&workloads.engines[engine], engine, state, detail)
            }
            EngineEvent::CaughtUp(time) => {
                self.event_cursors.insert(socket.clone(), time);
                self.records.set_event_cursors(&self.event_cursors);
                self.reported_at.retain(|id, _| workloads.containers.contains_key(id));
            }
            EngineEvent::Described(container) => self.record_container(socket, container, at_once),
            EngineEvent::Listed { containers, since, done } => {
                self.take_listing(socket, containers, since).await;
                let registered = self.reconciler.register_listed();
                tokio::spawn(async move { registered.await.map(|()| done.send(())) });
            }
            EngineEvent::Changed { container, change, time } => {
                let id = container.now.id.clone();
                // The engine's full description is better than an event's attributes.
                let known = workloads.containers.get(&id).filter(|known| known.kept_under.is_none());
                let mut newer = known.unwrap_or(&container).clone();
                match change {
                    Change::Renamed => newer.now.name = container.now.name,
                    Change::Died => newer.pid = None,
                    Change::Created | Change::Started | Change::Removed => {}
                }
                self.record_container(socket, newer, at_once);
                match change {
                    Change::Started => {
                        self.check_was_held(&id, time);
                        let _ = self.history.send((id, Step::Started(time)));
                    }
                    Change::Died => _ = self.history.send((id, Step::Died(time))),
                    Change::Removed => self.reconciler.annotate(|workloads| workloads.set_removed(&id, true)),
                    Change::Created | Change::Renamed => {}
                }
            }
        }
    }

    fn set_state(&self, before: &EngineStatus, engine: usize, state: EngineState, detail: String) {
        let socket = before.socket.clone();
        match (before.state, state) {
            (was, now) if was == now && before.detail == detail => return,
            (was, now) if was == now => {}
            (_, EngineState::Connected) => info!("following {detail} at {socket}"),
            (EngineState::Connecting, EngineState::Missing) => {}
            (_, EngineState::Stopped) => info!("waiting for the engine at {socket}: {detail}"),
            _ => warn!(
                "containers at {socket} are matched only through the wrapper or the hook, but confined ones stay confined: {detail}"
            ),
        }
        self.reconciler
            .annotate(|it| Arc::make_mut(&mut it.engines)[engine] = EngineStatus { socket, state, detail });
    }

    /// Applies a listing that was taken at `since`. An event that has arrived since then takes precedence.
    async fn take_listing(&mut self, socket: &str, containers: Vec<Container>, since: Instant) {
        let is_newest = |source: &Self, id: &str| source.reported_at.get(id).is_none_or(|&at| at <= since);
        let listed = HashSet::<_>::from_iter(containers.iter().map(|container| &container.now.id));
        for (id, known) in &self.reconciler.state().workloads.containers {
            // Only its own socket can say that a container is gone. One that is running stays anyway.
            if (known.socket == socket || known.kept_under.is_some()) && is_newest(self, id) {
                self.reconciler.annotate(|workloads| workloads.set_removed(id, !listed.contains(id)));
            }
            tokio::task::consume_budget().await;
        }
        for container in containers {
            if is_newest(self, &container.now.id) {
                self.record_container(socket, container, |reconciler, id, change| {
                    reconciler.update_listed(id, change)
                });
            }
            tokio::task::consume_budget().await;
        }
    }

    fn record_container(&mut self, socket: &str, mut newer: Container, update: Update) {
        let (id, state) = (newer.now.id.clone(), self.reconciler.state());
        let before = state.workloads.containers.get(&id);
        // Two sockets may lead to one engine.
        let followed =
            before.map(|before| &before.socket).filter(|&socket| self.event_cursors.contains_key(socket));
        newer.socket = followed.map_or(socket, String::as_str).to_owned();
        update(&self.reconciler, &id, &mut |workloads| {
            let mut container = workloads.containers.get(&id).unwrap_or(&newer).clone();
            container.update(newer.clone());
            workloads.put_container(container);
            if followed.is_none() {
                workloads.set_removed(&id, false);
            }
        });
        let now = self.reconciler.state();
        let after = now.workloads.containers.get(&id);
        if let Some(after) = after.filter(|after| before.is_none_or(|before| !before.has_record_of(after))) {
            self.records.write_container(after);
        }
        if state.policy_for(&id).is_none() && now.policy_for(&id).is_some() {
            let _ = self.history.send((id.clone(), Step::Registered(Timestamp::now())));
        }
        self.reported_at.insert(id, Instant::now());
    }
}
