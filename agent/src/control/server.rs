//! The daemon's end of the socket. Each connection is a task that passes commands to the daemon.

#[cfg(test)]
mod tests;

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use agent_api::{Event, Inspection, SandboxId, Status, Synced};
use agent_policy::Policy;
use agent_sys::{self, FileError, OnFile};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{
        broadcast::{
            self,
            error::{RecvError, TryRecvError},
        },
        mpsc, oneshot,
    },
};

use super::{Connection, Newcomer, Obeyed, Order, Page, Reply, Request, Start, socket_path};
use crate::{
    discovery::{self, Cgroup},
    gateway::Variables,
};

pub type Answer<T> = oneshot::Sender<Result<T, String>>;

pub enum Command {
    Status(Answer<Status>),
    Subscribe(Answer<Subscription>),
    Sync(Answer<Synced>),
    Reload(Answer<()>),
    Stop,
    StartRun(Box<Policy>, Answer<(Cgroup, Variables)>),
    Variables(Newcomer, Answer<Variables>),
    /// Answers with the number of its violations.
    FinishRun(Cgroup, Answer<u64>),
    /// Its launcher is gone. It stays confined for as long as it runs.
    AbandonRun(Cgroup),
    /// Takes a cgroup's path.
    IsSandboxed(String, Answer<bool>),
    Gate(Start, Answer<()>),
    Respond(Order, Answer<Obeyed>),
    Inspect((Option<String>, Option<Duration>), Answer<Vec<Inspection>>),
    Page(Answer<Page>),
    /// Takes a sandbox's id.
    PolicyOf(SandboxId, Answer<Box<Policy>>),
}

pub struct Subscription {
    pub recent: Vec<Arc<Event>>,
    pub live: broadcast::Receiver<Arc<Event>>,
    /// Queued apart, so that it crowds out no violation.
    pub activity: broadcast::Receiver<Arc<Event>>,
}

#[derive(Clone)]
pub struct Server {
    pub commands: mpsc::Sender<Command>,
    /// Events that a subscriber was too slow for.
    pub missed: Arc<AtomicU64>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Connection(#[from] io::Error),
    #[error("{0}")]
    Refused(String),
}

impl Server {
    /// Call only while holding the daemon's lock.
    pub fn bind() -> Result<UnixListener, FileError> {
        let path = socket_path();
        agent_sys::unless_missing(fs::remove_file(&path)).on_file("remove", &path)?;
        let listener = UnixListener::bind(&path).on_file("listen at", &path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).on_file("protect", path)?;
        Ok(listener)
    }

    pub async fn serve(self, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().converse(stream))),
                Err(error) => {
                    tracing::warn!("cannot accept a command: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Root inside a sandbox can reach the socket, and must not be able to free itself.
    async fn check_caller(&self, stream: &UnixStream) -> Result<(), Failure> {
        let pid = stream.peer_cred().ok().filter(|peer| peer.uid() == 0).and_then(|peer| peer.pid());
        match pid.and_then(|pid| discovery::cgroup_of(pid).ok()) {
            Some(cgroup) if !self.ask(|answer| Command::IsSandboxed(cgroup.clone(), answer)).await? => Ok(()),
            _ => Err(Failure::Refused(
                "the daemon takes commands only from root outside every sandbox".to_owned(),
            )),
        }
    }

    async fn converse(self, stream: UnixStream) {
        let caller = self.check_caller(&stream).await;
        let mut connection = Connection::new(stream);
        let outcome = match caller {
            Ok(()) => self.answer(&mut connection).await,
            Err(failure) => Err(failure),
        };
        let last_word = match outcome {
            Ok(reply) => reply,
            Err(failure) => Reply::Failed(failure.to_string()),
        };
        // A client that has left needs no answer.
        let _ = connection.send(&last_word).await;
    }

    async fn ask<T>(&self, command: impl FnOnce(Answer<T>) -> Command) -> Result<T, Failure> {
        let (answer, answered) = oneshot::channel();
        let _ = self.commands.send(command(answer)).await;
        answered.await.unwrap_or_else(|_| Err("the daemon is stopping".to_owned())).map_err(Failure::Refused)
    }

    async fn answer(&self, connection: &mut Connection) -> Result<Reply, Failure> {
        match connection.receive().await? {
            Request::Status => return Ok(Reply::Status(Box::new(self.ask(Command::Status).await?))),
            Request::Page => return Ok(Reply::Page(self.ask(Command::Page).await?)),
            Request::PolicyOf(id) => {
                return Ok(Reply::Policy(self.ask(|answer| Command::PolicyOf(id, answer)).await?));
            }
            Request::Reload => self.ask(Command::Reload).await?,
            Request::Gate(start) => self.ask(|answer| Command::Gate(start, answer)).await?,
            Request::Inspect { sandbox, max_age } => {
                return Ok(Reply::Inspected(
                    self.ask(|answer| Command::Inspect((sandbox, max_age), answer)).await?,
                ));
            }
            Request::Variables(newcomer) => {
                return Ok(Reply::Variables(self.ask(|answer| Command::Variables(newcomer, answer)).await?));
            }
            Request::Respond(order) => {
                let obeyed = self.ask(|answer| Command::Respond(order, answer)).await?;
                let fault = self.ask(Command::Sync).await?.fault;
                return Ok(Reply::Obeyed(Box::new(Obeyed { fault, ..obeyed })));
            }
            Request::Stop => {
                connection.send(&Reply::Done).await?;
                let _ = self.commands.send(Command::Stop).await;
            }
            Request::Sync => loop {
                connection.send(&Reply::Synced(self.ask(Command::Sync).await?)).await?;
                if !matches!(connection.receive().await?, Request::Sync) {
                    break;
                }
            },
            Request::Events { follow, activity: wants_activity, after } => {
                let Subscription { recent, mut live, activity } = self.ask(Command::Subscribe).await?;
                let activity = wants_activity.then_some(activity);
                let known = recent.iter().position(|event| Some((event.seq, event.time)) == after);
                for event in recent.into_iter().skip(known.map_or(0, |index| index + 1)) {
                    connection.send(&Reply::Event(event)).await?;
                }
                if follow {
                    self.forward(connection, &mut live, activity, |_| true).await?;
                }
            }
            Request::Run(policy) => {
                let live = self.ask(Command::Subscribe).await?.live;
                let (cgroup, variables) = self.ask(|answer| Command::StartRun(policy, answer)).await?;
                let outcome = self.accompany(connection, &cgroup, variables, live).await;
                if outcome.is_err() {
                    let _ = self.commands.send(Command::AbandonRun(cgroup)).await;
                }
                return outcome;
            }
            Request::Finish => return Err(Failure::Refused("no run was started".to_owned())),
        }
        Ok(Reply::Done)
    }

    async fn accompany(
        &self,
        connection: &mut Connection,
        cgroup: &Cgroup,
        variables: Variables,
        mut live: broadcast::Receiver<Arc<Event>>,
    ) -> Result<Reply, Failure> {
        let id = SandboxId::from(cgroup.id);
        connection.send(&Reply::Started { cgroup: cgroup.path.clone(), variables }).await?;
        self.forward(connection, &mut live, None, |event| event.sandbox.id == id).await?;
        let violations = self.ask(|answer| Command::FinishRun(cgroup.clone(), answer)).await?;
        for _ in 0..live.len() {
            match live.try_recv() {
                Ok(event) if event.sandbox.id == id => connection.send(&Reply::Event(event)).await?,
                Ok(_) | Err(TryRecvError::Lagged(_)) => {}
                Err(_) => break,
            }
        }
        Ok(Reply::Finished { violations })
    }

    /// Sends events until the client says anything, or leaves.
    async fn forward(
        &self,
        connection: &mut Connection,
        live: &mut broadcast::Receiver<Arc<Event>>,
        mut activity: Option<broadcast::Receiver<Arc<Event>>>,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<(), Failure> {
        loop {
            let (received, is_activity) = tokio::select! {
                biased;
                request = connection.receive::<Request>() => return Ok(request.map(drop)?),
                received = live.recv() => (received, false),
                Some(received) = async { Some(activity.as_mut()?.recv().await) } => (received, true),
            };
            match received {
                Ok(event) if is_wanted(&event) => connection.send(&Reply::Event(event)).await?,
                Ok(_) => {}
                Err(RecvError::Lagged(count)) => {
                    self.missed.fetch_add(if is_activity { 0 } else { count }, Ordering::Relaxed);
                    connection.send(&Reply::Missed(count)).await?;
                }
                Err(RecvError::Closed) => return Err(Failure::Refused("the daemon is stopping".to_owned())),
            }
        }
    }
}
