//! Acts on the engines' news: registers containers, notices those that ran unguarded, and forgets
//! those that are gone.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use agent_api::{EngineState, EngineStatus, SandboxRef};
use jiff::Timestamp;
use tokio::{sync::mpsc, time::Instant};
use tracing::{error, info, warn};

use super::{life::Life, records::Records};
use crate::{
    discovery::{Change, Container, Engine, News},
    enforcer::Enforcer,
};

/// Long enough for a removed container's last events, and for news of it that comes twice.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(60);
/// An engine's socket may be away for a while, and tell of them afterwards.
const UNKNOWN_BIRTHS_KEPT: Duration = Duration::from_secs(3600);
const QUEUED_NEWS: usize = 256;

pub struct Containers {
    pub engines: Vec<EngineStatus>,
    records: Records,
    heard: BTreeMap<String, Timestamp>,
    lives: HashMap<String, Life>,
    /// Those whose cgroup was born confined before any engine had told of them.
    unknown: HashMap<String, Life>,
}

impl Containers {
    pub fn follow(
        sockets: &[PathBuf],
        records: Records,
        enforcer: &Enforcer,
    ) -> (Self, mpsc::Receiver<(usize, News)>) {
        let (news, next_news) = mpsc::channel(QUEUED_NEWS);
        let (now, earlier) = (Timestamp::now(), records.heard());
        let (mut engines, mut heard) = (Vec::new(), BTreeMap::new());
        for (index, path) in sockets.iter().enumerate() {
            let socket = path.display().to_string();
            let since = earlier
                .get(&socket)
                .map_or(now, |&heard| heard.clamp(now - agent_sys::time_since_boot(), now));
            tokio::spawn(Engine { socket: path.clone(), index, news: news.clone() }.follow(since));
            heard.insert(socket.clone(), since);
            engines.push(EngineStatus { socket, state: EngineState::Connecting, detail: String::new() });
        }
        records.set_heard(&heard);
        let life = |container: &Container| {
            // No socket will ever say that this one is gone.
            let is_unfollowed = container.kept_under.is_none() && !heard.contains_key(&container.socket);
            (container.now.id.clone(), Life { removed_at: is_unfollowed.then(Instant::now), ..Life::new() })
        };
        let lives = enforcer.containers().map(life).collect();
        (Self { engines, records, heard, lives, unknown: HashMap::new() }, next_news)
    }

    /// Whether an engine may yet tell of a container that is unknown.
    pub fn expects_news(&self) -> bool {
        self.engines
            .iter()
            .any(|engine| matches!(engine.state, EngineState::Connecting | EngineState::Connected))
    }

    /// The kernel has confined these containers' new cgroups.
    pub fn note_births(&mut self, ids: Vec<String>) {
        for id in ids {
            match self.lives.get_mut(&id) {
                Some(life) => life.note_birth(),
                None => self.unknown.entry(id).or_insert_with(Life::new).note_birth(),
            }
        }
    }

    pub fn take(&mut self, source: usize, news: News, enforcer: &mut Enforcer) {
        match news {
            News::State { state, detail } => self.set_state(source, state, detail),
            News::Heard(time) => {
                self.heard.insert(self.engines[source].socket.clone(), time);
                self.records.set_heard(&self.heard);
            }
            News::Described(container) => self.learn(source, vec![container], enforcer),
            News::Listed { mut containers, since } => {
                self.note_missing(source, &containers, since, enforcer);
                // An event that has come meanwhile is newer.
                containers
                    .retain(|listed| self.lives.get(&listed.now.id).is_none_or(|life| life.told_at <= since));
                self.learn(source, containers, enforcer);
            }
            News::Happened { container, change, time } => {
                let id = container.now.id.clone();
                // What the engine has described in full is worth more than an event's attributes.
                let known = enforcer.container(&id).filter(|known| known.kept_under.is_none());
                let mut newer = known.unwrap_or(&container).clone();
                if change == Change::Renamed {
                    newer.now.name = container.now.name;
                }
                self.learn(source, vec![newer], enforcer);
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

    /// Only its own socket can say that a container is gone. One that is running stays anyway.
    fn note_missing(&mut self, source: usize, listed: &[Container], since: Instant, enforcer: &Enforcer) {
        let listed: HashSet<_> = listed.iter().map(|container| &container.now.id).collect();
        let is_own =
            |known: &&Container| known.socket == self.engines[source].socket || known.kept_under.is_some();
        for known in enforcer.containers().filter(is_own) {
            if let Some(life) = self.lives.get_mut(&known.now.id).filter(|life| life.told_at <= since) {
                life.removed_at =
                    (!listed.contains(&known.now.id)).then(|| life.removed_at.unwrap_or_else(Instant::now));
            }
        }
    }

    fn learn(&mut self, source: usize, mut containers: Vec<Container>, enforcer: &mut Enforcer) {
        for container in &mut containers {
            let (id, before) = (container.now.id.clone(), enforcer.container(&container.now.id));
            let life = self
                .lives
                .entry(id.clone())
                .or_insert_with(|| self.unknown.remove(&id).unwrap_or_else(Life::new));
            life.told_at = Instant::now();
            container.socket = match before.filter(|before| self.heard.contains_key(&before.socket)) {
                Some(before) => before.socket.clone(),
                None => {
                    life.removed_at = None;
                    self.engines[source].socket.clone()
                }
            };
            let mut after = before.unwrap_or(container).clone();
            after.update(container.clone());
            if before.is_none_or(|before| *before != Container { pid: before.pid, ..after.clone() }) {
                self.records.write(&after);
            }
        }
        let registered =
            enforcer.learn(containers).inspect_err(|error| error!("containers are NOT confined: {error}"));
        for (id, is_caught) in registered.unwrap_or_default() {
            self.lives.entry(id).and_modify(|life| life.note_registration(Timestamp::now(), is_caught));
        }
    }

    fn follow_life(&mut self, id: &str, change: Change, time: Timestamp, enforcer: &mut Enforcer) {
        let Some(life) = self.lives.get_mut(id) else { return };
        match change {
            Change::Created | Change::Renamed => {}
            Change::Started => life.note_start(time),
            Change::Removed => life.removed_at = Some(Instant::now()),
            Change::Died => {
                enforcer.note_stopped(id);
                if let Some(unguarded) = life.note_end(time)
                    && let Some(policy) = enforcer.policy_of_tenant(id)
                {
                    enforcer.note_gap(
                        SandboxRef::without_cgroup(&policy.policy.name, enforcer.container_ref(id)),
                        unguarded,
                    );
                }
            }
        }
    }

    pub fn tidy(&mut self, enforcer: &mut Enforcer) {
        self.unknown.retain(|_, life| life.told_at.elapsed() < UNKNOWN_BIRTHS_KEPT);
        let mut due = Vec::new();
        for (id, life) in &mut self.lives {
            if let Some(at) = life.removed_at.as_mut().filter(|at| at.elapsed() > KEPT_AFTER_REMOVAL) {
                *at = Instant::now();
                due.push(id.clone());
            }
        }
        if due.is_empty() {
            return;
        }
        for id in enforcer.forget_tenants(due).inspect_err(|error| warn!("{error}")).unwrap_or_default() {
            self.lives.remove(&id);
            self.records.remove(&id);
        }
    }
}
