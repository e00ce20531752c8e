//! The daemon's NRI plugin. The runtime reports each pod and container to it, and starts one only after the reply.

mod adjustment;
mod gate;
mod messages;
mod multiplexer;
mod session;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use agent_api::Injection;
use prost::Message;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

pub use self::gate::{GATE_FILE_NAME, Gatekeeper, serve_gate};
use self::{
    messages::{
        ConfigureResponse, Container, CreateContainerResponse, Event, Pod, Request, StartRequest,
        StateChange, SynchronizeRequest, SynchronizeResponse,
    },
    session::Plugin,
};
use crate::{NRI, NriPod, PodSource, PodUpdate, WatchEvent, is_pod_uid};

/// The delay before reconnecting. Until the plugin is connected, no container is admitted.
const RETRY_AFTER: Duration = Duration::from_millis(500);
const IMAGE_ANNOTATIONS: [&str; 2] = ["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"];

pub async fn serve(socket: PathBuf, events: mpsc::Sender<WatchEvent>) {
    let mut last = String::new();
    loop {
        let mut plugin = Admission { events: &events, inventory: None, is_synchronized: false };
        let cause = match agent_sys::connect_on_node(&socket).await {
            Ok(stream) => session::run(stream, &mut plugin).await,
            Err(error) => session::describe(&error),
        };
        if plugin.is_synchronized || cause != last {
            plugin.emit(WatchEvent::SourceState(NRI, Some(format!("{}: {cause}", socket.display())))).await;
            last = cause;
        }
        sleep(RETRY_AFTER).await;
    }
}

struct Admission<'a> {
    events: &'a mpsc::Sender<WatchEvent>,
    /// The runtime's pods and containers received so far. A large list arrives in several `Synchronize` requests.
    /// It is set only while that list is due.
    inventory: Option<SynchronizeRequest>,
    is_synchronized: bool,
}

impl Plugin for Admission<'_> {
    const NAME: &'static str = "paddock";
    const INDEX: &'static str = "10";

    async fn handle(&mut self, request: &Request) -> anyhow::Result<Vec<u8>> {
        let payload = &*request.payload;
        let StartRequest { pod, container } = match request.method.as_str() {
            "Configure" => {
                self.inventory = Some(SynchronizeRequest::default());
                let events = [Event::RunPodSandbox, Event::CreateContainer];
                return Ok(ConfigureResponse::subscribing_to(&events).encode_to_vec());
            }
            "Synchronize" => return Ok(self.synchronize(payload).await?.encode_to_vec()),
            "StateChange" => StartRequest { pod: StateChange::decode(payload)?.pod, container: None },
            "RunPodSandbox" | "CreateContainer" => StartRequest::decode(payload)?,
            _ => StartRequest::default(),
        };
        let Some(pod) = pod else { return Ok(Vec::new()) };
        let source = if container.is_some() { PodSource::Runtime } else { PodSource::Start };
        let starts_in = Some(pod.cgroup().to_owned());
        let update = to_update(&pod, source, container.iter());
        let injection = self.report_and_wait(update.map(|update| NriPod { update, starts_in })).await?;
        let adjustment = container.map(|container| adjustment::of_admitted(&container, injection.as_ref()));
        Ok(CreateContainerResponse { adjustment }.encode_to_vec())
    }

    fn awaits_list(&self) -> bool {
        self.inventory.is_some()
    }
}

impl Admission<'_> {
    async fn emit(&self, event: WatchEvent) {
        // It fails only when the daemon is stopping.
        let _ = self.events.send(event).await;
    }

    async fn synchronize(&mut self, part: &[u8]) -> anyhow::Result<SynchronizeResponse> {
        let (inventory, part) = (self.inventory.get_or_insert_default(), SynchronizeRequest::decode(part)?);
        inventory.pods.extend(part.pods);
        // All the environments together could exceed the daemon's memory limit.
        let trim = |container| Container { env: Vec::new(), mounts: Vec::new(), ..container };
        inventory.containers.extend(part.containers.into_iter().map(trim));
        if part.has_more {
            return Ok(SynchronizeResponse { has_more: true });
        }
        let SynchronizeRequest { pods, containers, .. } = self.inventory.take().unwrap_or_default();
        let update = |pod: &Pod| {
            to_update(pod, PodSource::Runtime, containers.iter().filter(|container| container.pod == pod.id))
        };
        self.report_and_wait(Vec::from_iter(
            pods.iter().filter_map(update).map(|update| NriPod { update, starts_in: None }),
        ))
        .await?;
        self.is_synchronized = true;
        self.emit(WatchEvent::SourceState(NRI, None)).await;
        Ok(SynchronizeResponse { has_more: false })
    }

    async fn report_and_wait(
        &self,
        pods: impl IntoIterator<Item = NriPod>,
    ) -> anyhow::Result<Option<Injection>> {
        let (reply, replied) = oneshot::channel();
        self.emit(WatchEvent::Nri(Vec::from_iter(pods), reply)).await;
        replied.await.unwrap_or_else(|_| Err("the daemon is stopping".to_owned())).map_err(anyhow::Error::msg)
    }
}

/// Converts an NRI pod to a `PodUpdate`. Returns `None` for a static pod.
fn to_update<'a>(
    pod: &Pod,
    source: PodSource,
    containers: impl Iterator<Item = &'a Container>,
) -> Option<PodUpdate> {
    let container = |container: &Container| {
        let image = IMAGE_ANNOTATIONS.iter().find_map(|&key| container.annotations.get(key));
        PodUpdate::container(&container.id, &container.name, image.map_or("", String::as_str))
    };
    is_pod_uid(&pod.uid).then(|| PodUpdate {
        pod: pod.reference(),
        source,
        containers: containers.map(container).collect(),
        ..PodUpdate::default()
    })
}
