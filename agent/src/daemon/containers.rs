//! Acts on the engines' news: registers containers, notices those that ran unguarded, and forgets
//! those that are gone.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use jiff::Timestamp;
use tokio::{sync::mpsc, time::Instant};
use tracing::{error, info, warn};

use super::records::Records;
use crate::{
    discovery::{Change, Container, Engine, News},
    enforcer::Enforcer,
    model::{EngineState, EngineStatus, Printable, SandboxRef},
    sys,
};

/// Long enough for a removed container's last events, and for news of it that comes twice.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(60);
const QUEUED_NEWS: usize = 256;

struct Life {
    /// Of the socket that told of it; `None` for the last daemon's.
    source: Option<usize>,
    told_at: Instant,
    removed_at: Option<Instant>,
    started: Option<Timestamp>,
    /// It was registered only just now, so this run may have come first.
    may_have_slipped: bool,
}

impl Life {
    fn new() -> Self {
        Self {
            source: None,
            told_at: Instant::now(),
            removed_at: None,
            started: None,
            may_have_slipped: false,
        }
    }
}

pub struct Containers {
    pub engines: Vec<EngineStatus>,
    records: Records,
    lives: HashMap<String, Life>,
    /// Those whose cgroup was born a sandbox before any engine had told of them.
    born: HashMap<String, Instant>,
}

impl Containers {
    pub fn follow(
        sockets: &[PathBuf],
        records: Records,
        enforcer: &Enforcer,
    ) -> (Self, mpsc::Receiver<(usize, News)>) {
        let (news, next_news) = mpsc::channel(QUEUED_NEWS);
        let now = Timestamp::now();
        let since = records.heard().map_or(now, |heard| heard.clamp(now - sys::time_since_boot(), now));
        records.set_heard(since);
        let mut engines = Vec::new();
        for (index, socket) in sockets.iter().enumerate() {
            tokio::spawn(Engine { socket: socket.clone(), index, news: news.clone() }.follow(since));
            let socket = socket.display().to_string();
            engines.push(EngineStatus { socket, state: EngineState::Connecting, detail: String::new() });
        }
        let lives = enforcer.containers().map(|container| (container.now.id.clone(), Life::new())).collect();
        (Self { engines, records, lives, born: HashMap::new() }, next_news)
    }

    /// Whether an engine may yet tell of a container that is unknown.
    pub fn expects_news(&self) -> bool {
        self.engines
            .iter()
            .any(|engine| matches!(engine.state, EngineState::Connecting | EngineState::Connected))
    }

    /// The kernel has made sandboxes of these containers' new cgroups.
    pub fn note_births(&mut self, ids: Vec<String>) {
        for id in ids {
            match self.lives.get_mut(&id) {
                Some(life) => life.may_have_slipped = false,
                None => drop(self.born.insert(id, Instant::now())),
            }
        }
    }

    pub fn take(&mut self, source: usize, news: News, enforcer: &mut Enforcer) {
        match news {
            News::State { state, detail } => self.set_state(source, state, detail),
            News::Heard(time) => self.records.set_heard(time),
            News::Described(container) => self.learn(source, container, enforcer),
            News::Listed { ids, since } => {
                // Another engine's listing takes the mark off again, and a running container stays anyway.
                for (id, life) in &mut self.lives {
                    if life.source.is_none_or(|own| own == source)
                        && life.told_at <= since
                        && !ids.contains(id)
                    {
                        life.removed_at.get_or_insert_with(Instant::now);
                    }
                }
            }
            News::Happened { container, change, time } => {
                let id = container.now.id.clone();
                // What the engine has described in full is worth more than an event's attributes.
                let newer = match enforcer.container(&id) {
                    Some(known) if change == Change::Renamed => {
                        let mut renamed = known.clone();
                        renamed.now.name = container.now.name;
                        renamed
                    }
                    known => known.cloned().unwrap_or(container),
                };
                self.learn(source, newer, enforcer);
                self.follow_life(&id, change, time, enforcer);
            }
        }
    }

    fn set_state(&mut self, source: usize, state: EngineState, detail: String) {
        let engine = &mut self.engines[source];
        match (engine.state, state) {
            (before, now) if before == now => {}
            (_, EngineState::Connected) => info!("following {detail} at {}", engine.socket),
            (EngineState::Connecting, EngineState::Missing) => {}
            _ => warn!(
                "new containers at {} cannot be matched, and confined ones stay so: {detail}",
                engine.socket
            ),
        }
        (engine.state, engine.detail) = (state, detail);
    }

    fn learn(&mut self, source: usize, container: Container, enforcer: &mut Enforcer) {
        let id = container.now.id.clone();
        let before = enforcer.container(&id).cloned();
        let was_matched = enforcer.policy_of_container(&id).is_some();
        // The record comes first, so that nothing is registered that the next daemon would not know.
        let mut after = before.clone().unwrap_or_else(|| container.clone());
        after.update(container.clone());
        if before.is_none_or(|before| Container { pid: after.pid, ..before } != after) {
            self.records.write(&after);
        }
        if let Err(error) = enforcer.learn(container) {
            error!("the container {} is NOT confined: {error}", Printable(&after.now.name));
        }
        let life = self.lives.entry(id.clone()).or_insert_with(Life::new);
        if life.source.is_none() {
            life.removed_at = None;
        }
        (life.source, life.told_at) = (Some(source), Instant::now());
        if !was_matched && enforcer.policy_of_container(&id).is_some() {
            life.may_have_slipped = self.born.remove(&id).is_none() && !enforcer.has_caught(&id);
        }
    }

    fn follow_life(&mut self, id: &str, change: Change, time: Timestamp, enforcer: &mut Enforcer) {
        let Some(life) = self.lives.get_mut(id) else { return };
        match change {
            Change::Created | Change::Renamed => {}
            Change::Started => life.started = Some(time),
            Change::Removed => life.removed_at = Some(Instant::now()),
            Change::Died => {
                enforcer.note_stopped(id);
                if std::mem::take(&mut life.may_have_slipped)
                    && let Some(policy) = enforcer.policy_of_container(id)
                {
                    let sandbox = SandboxRef::without_cgroup(&policy.policy.name, enforcer.container_ref(id));
                    enforcer
                        .note_gap(sandbox, time.duration_since(life.started.unwrap_or(time)).unsigned_abs());
                }
            }
        }
    }

    pub fn tidy(&mut self, enforcer: &mut Enforcer) {
        self.born.retain(|_, at| at.elapsed() < KEPT_AFTER_REMOVAL);
        let mut due = Vec::new();
        for (id, life) in &mut self.lives {
            if let Some(at) = life.removed_at.as_mut().filter(|at| at.elapsed() > KEPT_AFTER_REMOVAL) {
                *at = Instant::now();
                due.push(id.clone());
            }
        }
        // One of the last daemon's may belong to an engine that has not answered yet.
        let all_have_answered = self
            .engines
            .iter()
            .all(|engine| matches!(engine.state, EngineState::Connected | EngineState::Missing));
        due.retain(|id| {
            let engine = enforcer.container(id).map(|container| &container.now.engine);
            let is_followed = |status: &EngineStatus| {
                status.state == EngineState::Connected && Some(&status.detail) == engine
            };
            self.lives[id].source.is_some() || (all_have_answered && self.engines.iter().any(is_followed))
        });
        if due.is_empty() {
            return;
        }
        for id in enforcer.forget_containers(due).inspect_err(|error| warn!("{error}")).unwrap_or_default() {
            self.lives.remove(&id);
            self.records.remove(&id);
        }
    }
}
