//! The NRI plugin. The runtime tells it of each pod and container, and starts one only after the answer.

mod messages;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::PodRef;
use prost::Message;
use tokio::{
    net::UnixStream,
    sync::{mpsc, oneshot},
    time::sleep,
};

use self::{
    messages::{
        Beginning, Container, Inventory, InventoryTaken, Pod, Registration, Request, Response, StateChange,
        Status, Subscription,
    },
    wire::{PLUGIN, REQUEST, RESPONSE, RUNTIME, Wire},
};
use crate::{NRI, NriPod, PodSource, PodUpdate, WatchEvent, is_pod_uid};

/// Pods start ungated until it is back.
const RETRY_AFTER: Duration = Duration::from_millis(500);
const RUN_POD_SANDBOX: i32 = 1;
const CREATE_CONTAINER: i32 = 1 << 3;
const FAILED_PRECONDITION: i32 = 9;
const IMAGE_ANNOTATIONS: [&str; 2] = ["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"];

pub async fn serve(socket: PathBuf, events: mpsc::Sender<WatchEvent>) {
    let mut last = String::new();
    loop {
        let mut plugin = Plugin { events: &events, inventory: Inventory::default(), is_in: false };
        let Err(error) = plugin.converse(&socket).await;
        let cause = match error.kind() {
            io::ErrorKind::NotFound => "there is no such socket; turn NRI on in the runtime".to_owned(),
            io::ErrorKind::UnexpectedEof => "the runtime closed the connection".to_owned(),
            _ => error.to_string(),
        };
        if plugin.is_in || cause != last {
            plugin.emit(WatchEvent::SourceState(NRI, Some(format!("{}: {cause}", socket.display())))).await;
            last = cause;
        }
        sleep(RETRY_AFTER).await;
    }
}

struct Plugin<'a> {
    events: &'a mpsc::Sender<WatchEvent>,
    /// A large one comes in parts.
    inventory: Inventory,
    is_in: bool,
}

impl Plugin<'_> {
    async fn emit(&self, event: WatchEvent) {
        // It fails only when the daemon is stopping.
        let _ = self.events.send(event).await;
    }

    async fn converse(&mut self, socket: &Path) -> io::Result<Infallible> {
        let mut wire = Wire::new(UnixStream::connect(socket).await?);
        let registration = Request {
            service: "nri.pkg.api.v1alpha1.Runtime".to_owned(),
            method: "RegisterPlugin".to_owned(),
            payload: Registration { name: "paddock".to_owned(), index: "10".to_owned() }.encode_to_vec(),
        };
        wire.send(RUNTIME, 1, REQUEST, &registration).await?;
        loop {
            let frame = wire.receive().await?;
            if frame.connection == RUNTIME {
                match Response::decode(&*frame.body)?.status.filter(|status| status.code != 0) {
                    Some(status) => {
                        return Err(io::Error::other(format!(
                            "the runtime refused the plugin: {}",
                            status.message
                        )));
                    }
                    None => continue,
                }
            }
            let response = match self.answer(&Request::decode(&*frame.body)?).await {
                Ok(payload) => Response { status: None, payload },
                // The runtime reads an answer in one small piece.
                Err(cause) => Response {
                    status: Some(Status {
                        code: FAILED_PRECONDITION,
                        message: format!("Paddock: {:.500}", cause.to_string()),
                    }),
                    payload: Vec::new(),
                },
            };
            wire.send(PLUGIN, frame.call, RESPONSE, &response).await?;
        }
    }

    async fn answer(&mut self, request: &Request) -> anyhow::Result<Vec<u8>> {
        let payload = &*request.payload;
        let Beginning { pod, container } = match request.method.as_str() {
            "Configure" => {
                return Ok(Subscription { events: RUN_POD_SANDBOX | CREATE_CONTAINER }.encode_to_vec());
            }
            "Synchronize" => return Ok(self.take_inventory(payload).await?.encode_to_vec()),
            "StateChange" => Beginning { pod: StateChange::decode(payload)?.pod, container: None },
            "RunPodSandbox" | "CreateContainer" => Beginning::decode(payload)?,
            _ => Beginning::default(),
        };
        if let Some(pod) = pod {
            let source = if container.is_some() { PodSource::Runtime } else { PodSource::Start };
            let starts_in = Some(pod.linux.as_ref().map(|linux| linux.cgroup.clone()).unwrap_or_default());
            self.ask(describe(&pod, source, container.iter()).map(|update| NriPod { update, starts_in }))
                .await?;
        }
        Ok(Vec::new())
    }

    async fn take_inventory(&mut self, part: &[u8]) -> anyhow::Result<InventoryTaken> {
        self.inventory.has_more = false;
        self.inventory.merge(part)?;
        if self.inventory.has_more {
            return Ok(InventoryTaken { has_more: true });
        }
        let Inventory { pods, containers, .. } = std::mem::take(&mut self.inventory);
        let update = |pod: &Pod| {
            describe(pod, PodSource::Runtime, containers.iter().filter(|container| container.pod == pod.id))
        };
        self.ask(Vec::from_iter(
            pods.iter().filter_map(update).map(|update| NriPod { update, starts_in: None }),
        ))
        .await?;
        self.is_in = true;
        self.emit(WatchEvent::SourceState(NRI, None)).await;
        Ok(InventoryTaken { has_more: false })
    }

    async fn ask(&self, pods: impl IntoIterator<Item = NriPod>) -> anyhow::Result<()> {
        let (answer, answered) = oneshot::channel();
        self.emit(WatchEvent::Nri(Vec::from_iter(pods), answer)).await;
        answered
            .await
            .unwrap_or_else(|_| Err("the daemon is stopping".to_owned()))
            .map_err(anyhow::Error::msg)
    }
}

/// `None` for a static pod.
fn describe<'a>(
    pod: &Pod,
    source: PodSource,
    containers: impl Iterator<Item = &'a Container>,
) -> Option<PodUpdate> {
    let mut labels = pod.labels.clone();
    // The kubelet and containerd add these.
    labels.retain(|key, _| !key.starts_with("io.kubernetes.") && !key.starts_with("io.cri-containerd."));
    let container = |container: &Container| {
        let image = IMAGE_ANNOTATIONS.iter().find_map(|&key| container.annotations.get(key));
        PodUpdate::container(&container.id, &container.name, image.map_or("", String::as_str))
    };
    let Pod { uid, namespace, name, .. } = pod;
    let pod = PodRef {
        uid: uid.clone(),
        namespace: namespace.clone(),
        name: name.clone(),
        owner: String::new(),
        labels,
    };
    is_pod_uid(uid).then(|| PodUpdate {
        pod,
        source,
        containers: containers.map(container).collect(),
        ..PodUpdate::default()
    })
}
