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
    /// The runtime has accepted the plugin.
    fn connected(&mut self);
    /// The runtime has a pod sandbox with this id, which may have stopped.
    fn pod_added(&mut self, id: &str, pod: &PodRef);
    fn pod_removed(&mut self, id: &str);
    /// Decides on a container that the daemon has not admitted. `cgroup` is its pod's, as the runtime names it.
    fn check(&mut self, pod: &PodRef, cgroup: &str) -> Result<(), String>;
}

/// The name that the gate must have in the runtime's directory of plugins: its index and its name.
pub const GATE_FILE_NAME: &str = "11-paddock-gate";

/// Serves the runtime until the connection ends, and returns the cause.
pub async fn serve_gate(stream: UnixStream, keeper: &mut impl Gatekeeper) -> String {
    let Err(error) = session::run(stream, &mut Gate(keeper)).await;
    session::describe(&error)
}

struct Gate<'a, K>(&'a mut K);

impl<K: Gatekeeper> Gate<'_, K> {
    fn follow(&mut self, event: i32, pod: Option<Pod>) {
        match pod {
            Some(pod) if event == Event::RunPodSandbox as i32 => self.0.pod_added(&pod.id, &pod.reference()),
            Some(pod) if event == Event::RemovePodSandbox as i32 => self.0.pod_removed(&pod.id),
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
                self.0.connected();
                let events = [Event::RunPodSandbox, Event::RemovePodSandbox, Event::CreateContainer];
                return Ok(ConfigureResponse::subscribing_to(&events).encode_to_vec());
            }
            "Synchronize" => {
                let SynchronizeRequest { pods, has_more, .. } = SynchronizeRequest::decode(payload)?;
                pods.iter().for_each(|pod| self.0.pod_added(&pod.id, &pod.reference()));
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
                    && !adjustment::is_admitted(&container)
                {
                    self.0.check(&pod.reference(), pod.cgroup()).map_err(anyhow::Error::msg)?;
                }
            }
            _ => {}
        }
        Ok(Vec::new())
    }
}
