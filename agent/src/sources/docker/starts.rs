//! What the runtime wrapper and the OCI hook report of the containers that are about to start.

use agent_api::{ContainerRef, Printable};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use super::Source;
use crate::workloads::{Container, is_container_id};

pub struct Announcement {
    id: String,
    description: Option<ContainerRef>,
    done: oneshot::Sender<()>,
}

pub struct Starts(mpsc::UnboundedSender<Announcement>);

impl Starts {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Announcement>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Returns once a described container is stored, and registered if a policy matches it.
    pub async fn announce(&self, id: String, description: Option<ContainerRef>) -> Result<()> {
        let is_valid = description.as_ref().is_none_or(|it| it.id == id && is_container_id(&id));
        ensure!(is_valid, "{} is not the id of the container that was described", Printable(&id));
        let (done, stored) = oneshot::channel();
        let _ = self.0.send(Announcement { id, description, done });
        stored.await.context("the daemon is stopping")
    }
}

impl Source {
    pub(super) fn take_announcement(&mut self, Announcement { id, description, done }: Announcement) {
        let workloads = self.reconciler.state().workloads;
        self.held.retain(|id| workloads.containers.contains_key(id));
        if let Some(now) = description {
            let known = workloads.containers.get(&id).filter(|known| known.kept_under.is_none());
            let newer = Container { now, ..known.cloned().unwrap_or_default() };
            let socket = newer.socket.clone();
            self.record_container(&socket, newer, |reconciler, id, change| reconciler.update(id, change));
            // No socket may ever report its removal. It is kept while it runs, and described again at its next start.
            if !self.event_cursors.contains_key(&socket) {
                self.reconciler.annotate(|workloads| workloads.set_removed(&id, true));
            }
        }
        self.held.insert(id);
        let _ = done.send(());
    }

    /// Notes a matched container that started without asking, whatever the cause.
    pub(super) fn check_was_held(&mut self, id: &str, started: Timestamp) {
        if !self.held.remove(id) && started > self.began && self.reconciler.state().policy_for(id).is_some() {
            let container = self.reconciler.state().workloads.container_ref(id);
            self.records.set_last_not_held(started, &container);
            self.reconciler.annotate(|it| it.last_not_held = Some(container.clone()));
        }
    }
}
