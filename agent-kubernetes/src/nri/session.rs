//! One connection of a plugin to the runtime: its registration, and then the runtime's requests.

use std::{convert::Infallible, io};

use anyhow::anyhow;
use prost::Message;
use tokio::net::UnixStream;

use super::{
    messages::{RegisterPluginRequest, Request, Response, Status},
    multiplexer::{Frame, MAX_MESSAGE_BYTES, Multiplexer, PLUGIN, REQUEST, RESPONSE, RUNTIME},
};

const FAILED_PRECONDITION: i32 = 9;

pub trait Plugin {
    const NAME: &str;
    /// Two digits. The runtime calls its plugins in this order.
    const INDEX: &str;

    /// Returns the response's payload. An error keeps the pod or container from starting.
    async fn handle(&mut self, request: &Request) -> anyhow::Result<Vec<u8>>;

    /// Whether the runtime has configured the plugin, but has yet to send its whole list of pods.
    fn awaits_list(&self) -> bool;
}

/// Serves the runtime until the connection ends, and returns the cause.
pub async fn run(stream: UnixStream, plugin: &mut impl Plugin) -> String {
    let Err(error) = serve(stream, plugin).await;
    let cause = describe(&error);
    if !plugin.awaits_list() {
        return cause;
    }
    format!(
        "{cause} before it had listed its containers; \
         look in its log, and for containers whose environments are too large for NRI"
    )
}

/// Any pod can make a request too large, so that must not end the connection.
async fn handle(plugin: &mut impl Plugin, frame: &Frame) -> anyhow::Result<Vec<u8>> {
    let mut request = Request::default();
    let decoded = request.merge(&*frame.body);
    if !frame.is_truncated {
        decoded?;
        return plugin.handle(&request).await;
    }
    // The method precedes the payload, so it has been decoded. An error here would make the runtime ignore the plugin,
    // and each pod is reported again when it next starts a container.
    if request.method == "Synchronize" {
        return plugin.handle(&Request { payload: Vec::new(), ..request }).await;
    }
    let limit = MAX_MESSAGE_BYTES >> 20;
    Err(anyhow!("the container's environment and other settings exceed NRI's limit of {limit} MiB"))
}

async fn serve<P: Plugin>(stream: UnixStream, plugin: &mut P) -> io::Result<Infallible> {
    let mut multiplexer = Multiplexer::new(stream);
    let registration = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".to_owned(),
        method: "RegisterPlugin".to_owned(),
        payload: RegisterPluginRequest { name: P::NAME.to_owned(), index: P::INDEX.to_owned() }
            .encode_to_vec(),
    };
    multiplexer.send(RUNTIME, 1, REQUEST, &registration).await?;
    loop {
        let frame = multiplexer.receive().await?;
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
        let response = match handle(plugin, &frame).await {
            Ok(payload) => Response { status: None, payload },
            // The message becomes part of a Kubernetes Event, which has little room.
            Err(cause) => Response {
                status: Some(Status {
                    code: FAILED_PRECONDITION,
                    message: format!("Paddock: {:.500}", cause.to_string()),
                }),
                payload: Vec::new(),
            },
        };
        multiplexer.send(PLUGIN, frame.stream_id, RESPONSE, &response).await?;
    }
}

/// Says why a connection could not be made, or has ended.
pub fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "there is no such socket; turn NRI on in the runtime".to_owned(),
        io::ErrorKind::UnexpectedEof => "the runtime closed the connection".to_owned(),
        _ => error.to_string(),
    }
}
