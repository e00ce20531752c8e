//! Turns a server's response into the client's. If the request had a credential, it is decoded and redacted.

use std::sync::Arc;

use agent_api::Origin;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{
    HeaderMap, Response, StatusCode, Version,
    body::Body,
    header::{self, HeaderName, HeaderValue},
};
use tokio::sync::Semaphore;

use super::{
    body::{BodyError, Filter, Outgoing, Received, Unsearchable},
    decompress::{Coding, Decoder, EvenPieces},
    headers,
    limits::{BUFFER_BYTES, CONTENT_CODINGS},
    messages::{Framing, MessageDecoder, Position},
    problem::Problem,
    redact::Redactor,
};

/// The headers that name the compression of each message in a stream.
const MESSAGE_CODINGS: [&str; 2] = ["grpc-encoding", "connect-content-encoding"];
/// The headers that describe the compressed bytes. Their length would show how well a guess compressed with the secret.
const OF_COMPRESSED_BYTES: [&str; 5] =
    ["content-length", "content-md5", "content-digest", "repr-digest", "digest"];
/// The media types, besides those with a `Framing`, in which a client waits for each event.
const EVENT_STREAMS: [&str; 8] = [
    "text/event-stream",
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
    "application/x-jsonlines",
    "application/json-seq",
    "application/stream",
    "application/grpc-web-text",
];

/// Checks the framing, and removes what belongs to the connection with the server.
pub fn accept(
    response: Response<Received>,
    origin: &Origin,
    asked_for_websocket: bool,
) -> Result<Response<Outgoing>, Problem> {
    let (mut head, body) = response.into_parts();
    let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if headers::has_unknown_framing(&head.headers) {
        return Err(Problem::Upstream(format!("{origin} used a transfer coding other than chunked")));
    }
    if is_upgrade && !(asked_for_websocket && headers::is_websocket(&head.headers)) {
        return Err(Problem::Upstream(format!("{origin} switched to a protocol that was not asked for")));
    }
    if head.headers.contains_key(header::TRANSFER_ENCODING) {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    headers::remove_hop_by_hop(&mut head.headers);
    if is_upgrade {
        headers::mark_websocket(&mut head.headers);
    }
    head.version = Version::HTTP_11;
    Ok(Response::from_parts(head, body))
}

/// Announces gRPC's trailers to an HTTP/1.1 client, which gets only those that the head names.
pub fn announce_grpc_trailers(headers: &mut HeaderMap) {
    if headers::is_grpc(headers) && !headers.contains_key("grpc-status") {
        headers.remove(header::CONTENT_LENGTH);
        let names = HeaderValue::from_static("grpc-status, grpc-message, grpc-status-details-bin");
        headers.append(header::TRAILER, names);
    }
}

/// Decodes and redacts the response. `quota` is the sandbox's memory for decoding.
pub async fn redact(
    response: Response<Outgoing>,
    redactor: Redactor,
    quota: &Arc<Semaphore>,
) -> Result<Response<Outgoing>, BodyError> {
    let (mut head, mut body) = response.into_parts();
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        && head.headers.contains_key(header::SEC_WEBSOCKET_EXTENSIONS)
    {
        return Err(Unsearchable::WebSocket("a WebSocket extension that was not offered").into());
    }
    let codings = Coding::take_from(&mut head.headers, header::CONTENT_ENCODING)?;
    let mut message_codings = Vec::new();
    for name in MESSAGE_CODINGS {
        message_codings.extend(Coding::take_from(&mut head.headers, HeaderName::from_static(name))?);
    }
    if codings.len() > CONTENT_CODINGS || message_codings.len() > 1 {
        return Err(Unsearchable::Layers.into());
    }
    let is_compressed = !codings.is_empty() || !message_codings.is_empty();
    if is_compressed {
        headers::remove(&mut head.headers, &OF_COMPRESSED_BYTES);
    }
    // A body whose length is known was complete before it was sent, so nobody waits for a part of it.
    let is_whole = is_compressed && body.size_hint().exact().is_some_and(|length| length > 0);
    for coding in codings.into_iter().rev() {
        body = Decoder::new(coding, quota).apply(body);
    }
    let mut framing = Framing::of(&head.headers);
    if let Some(coding) = message_codings.pop() {
        body = MessageDecoder::new(coding, quota).apply(body);
        framing = Some(Framing::Grpc);
    }
    let has_events =
        framing.is_some() || EVENT_STREAMS.contains(&headers::media_type(&head.headers).as_str());
    if is_whole {
        body = started(EvenPieces::default().apply(body)).await?;
    } else if is_compressed && !has_events {
        body = EvenPieces::default().apply(body);
    }
    redactor.redact_head(&mut head);
    Ok(Response::from_parts(head, Redaction { redactor, position: framing.map(Position::new) }.apply(body)))
}

/// Waits for the first piece, so that a body that is not in its declared encoding gets an error response.
async fn started(mut body: Outgoing) -> Result<Outgoing, BodyError> {
    let first = body.frame().await.transpose()?;
    Ok(StreamBody::new(stream::iter(first.map(Ok)).chain(BodyStream::new(body))).boxed_unsync())
}

struct Redaction {
    redactor: Redactor,
    position: Option<Position>,
}

impl Filter for Redaction {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Unsearchable> {
        if input.is_empty() {
            return Ok(Bytes::new());
        }
        let piece = input.split_to(input.len().min(BUFFER_BYTES));
        // A message that ends inside the piece needs no help: the next one starts with a byte that ends the word.
        if let Some(position) = &mut self.position {
            position.pass(&piece)?;
            if position.is_between_messages() && input.is_empty() {
                return Ok(self.redactor.end_message(&piece));
            }
        }
        Ok(self.redactor.push(&piece))
    }

    fn finish(&mut self) -> Result<Bytes, Unsearchable> {
        Ok(self.redactor.finish())
    }

    fn edit_trailers(&self, trailers: &mut HeaderMap) {
        self.redactor.redact_headers(trailers);
    }
}
