//! The gate's NRI plugin. The runtime calls it after the daemon's, and shows it the container as the daemon left it.
//! So it knows whether the daemon has admitted a container, and never has to wait for the daemon.

use agent_api::PodRef;
use prost::Message;
use tokio::net::UnixStream;

use super::{
    adjustment,
    messages::{
        ConfigureResponse, Event, Pod, Request, StartRequest, StateChange, SynchronizeRequest,
        SynchronizeResponse,
    },
    session::{self, Plugin},
};

/// The decisions of the gate. The runtime waits for each call, so none may block.
pub trait Gatekeeper {
    /// The runtime has listed its pods, and now calls the plugin for each container.
    fn synchronized(&mut self);
    /// The runtime has a pod sandbox with this id, which may have stopped.
    fn pod_added(&mut self, id: &str, pod: &PodRef);
    fn pod_removed(&mut self, id: &str);
    /// The daemon has admitted a container.
    fn admitted(&mut self);
    /// Decides on a container that the daemon has not admitted. `cgroup` is its pod's, as the runtime names it.
    fn check(&mut self, pod: &PodRef, cgroup: &str) -> Result<(), String>;
}

/// The name that the gate must have in the runtime's directory of plugins: its index and its name.
pub const GATE_FILE_NAME: &str = "11-paddock-gate";

/// Serves the runtime until the connection ends, and returns the cause.
pub async fn serve_gate(stream: UnixStream, keeper: &mut impl Gatekeeper) -> String {
    session::run(stream, &mut Gate { keeper, awaits_list: false }).await
}

struct Gate<'a, K> {
    keeper: &'a mut K,
    awaits_list: bool,
}

impl<K: Gatekeeper> Gate<'_, K> {
    fn follow(&mut self, event: i32, pod: Option<Pod>) {
        match pod {
            Some(pod) if event == Event::RunPodSandbox as i32 => {
                self.keeper.pod_added(&pod.id, &pod.reference())
            }
            Some(pod) if event == Event::RemovePodSandbox as i32 => self.keeper.pod_removed(&pod.id),
            _ => {}
        }
    }
}

impl<K: Gatekeeper> Plugin for Gate<'_, K> {
    const NAME: &'static str = GATE_FILE_NAME.split_at(3).1;
    const INDEX: &'static str = GATE_FILE_NAME.split_at(2).0;

    async fn handle(&mut self, request: &Request) -> anyhow::Result<Vec<u8>> {
        let payload = &*request.payload;
        match request.method.as_str() {
            "Configure" => {
                self.awaits_list = true;
                let events = [Event::RunPodSandbox, Event::RemovePodSandbox, Event::CreateContainer];
                return Ok(ConfigureResponse::subscribing_to(&events).encode_to_vec());
            }
            "Synchronize" => {
                let SynchronizeRequest { pods, has_more, .. } = SynchronizeRequest::decode(payload)?;
                pods.iter().for_each(|pod| self.keeper.pod_added(&pod.id, &pod.reference()));
                self.awaits_list = has_more;
                if !has_more {
                    self.keeper.synchronized();
                }
                return Ok(SynchronizeResponse { has_more }.encode_to_vec());
            }
            "StateChange" => {
                let StateChange { event, pod } = StateChange::decode(payload)?;
                self.follow(event, pod);
            }
            "RunPodSandbox" => self.follow(Event::RunPodSandbox as i32, StartRequest::decode(payload)?.pod),
            "RemovePodSandbox" => {
                self.follow(Event::RemovePodSandbox as i32, StartRequest::decode(payload)?.pod)
            }
            // Of a container's steps, only this one can fail and be retried whatever the pod's `restartPolicy` is.
            "CreateContainer" => {
                if let StartRequest { pod: Some(pod), container: Some(container) } =
                    StartRequest::decode(payload)?
                {
                    if adjustment::is_admitted(&container) {
                        self.keeper.admitted();
                    } else {
                        self.keeper.check(&pod.reference(), pod.cgroup()).map_err(anyhow::Error::msg)?;
                    }
                }
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    fn awaits_list(&self) -> bool {
        self.awaits_list
    }
}
