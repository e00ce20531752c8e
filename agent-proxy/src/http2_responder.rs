//! Sends the response on a client's HTTP/2 stream.

use std::future::poll_fn;

use bytes::Bytes;
use h2::{Reason, server::SendResponse};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Body,
    header::{self, HeaderValue},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::sync::oneshot;

use super::{
    body::{self, Outgoing},
    headers,
    http_server::Reply,
    http2_inbox::Inbox,
    http2_outbox::Outbox,
    problem::OwnResponse,
    stream::Activity,
};

const ESCAPED_IN_GRPC_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

pub struct Responder {
    stream: SendResponse<Bytes>,
    response: oneshot::Receiver<Response<Outgoing>>,
    /// Resolves when the proxy starts to read a body for which the client awaits `100 Continue`.
    wants_body: oneshot::Receiver<()>,
    is_grpc: bool,
    is_head: bool,
}

impl Responder {
    pub fn new(request: &mut Request<Inbox>, stream: SendResponse<Bytes>) -> (Self, Reply) {
        let ((reply, response), (first_read, wants_body)) = (Reply::of_stream(), oneshot::channel());
        if headers::items(request.headers(), header::EXPECT) == ["100-continue"] {
            request.body_mut().on_first_read(first_read);
        }
        let (is_grpc, is_head) = (headers::is_grpc(request.headers()), request.method() == Method::HEAD);
        (Self { stream, response, wants_body, is_grpc, is_head }, reply)
    }

    /// Returns once the whole response has been written, or the stream has been reset.
    pub async fn run(&mut self, activity: &Activity) {
        if let Err(error) = self.respond(activity).await {
            // This tells the session that nobody waits for its response.
            self.response.close();
            self.stream.send_reset(error.reason().unwrap_or(Reason::INTERNAL_ERROR));
        }
    }

    pub fn cancel(&mut self) {
        self.stream.send_reset(Reason::CANCEL);
    }

    async fn respond(&mut self, activity: &Activity) -> Result<(), h2::Error> {
        let (mut head, body) = for_stream(self.await_response().await?, self.is_grpc)?.into_parts();
        head.headers.remove(header::CONNECTION);
        if let Some(length) = body.size_hint().exact().filter(|_| !body.is_end_stream()) {
            head.headers.entry(header::CONTENT_LENGTH).or_insert(length.into());
        }
        let (outbox, is_empty) = (Outbox::new(activity), self.is_head || body.is_end_stream());
        outbox.count_headers(&mut head.headers).await;
        let stream = self.stream.send_response(Response::from_parts(head, ()), is_empty)?;
        if is_empty {
            outbox.emptied().await;
        } else {
            outbox.send_body(stream, body).await;
        }
        Ok(())
    }

    async fn await_response(&mut self) -> Result<Response<Outgoing>, h2::Error> {
        loop {
            tokio::select! {
                biased;
                response = &mut self.response => return Ok(response.map_err(|_| Reason::CANCEL)?),
                reason = poll_fn(|cx| self.stream.poll_reset(cx)) => return Err(reason?.into()),
                Ok(()) = &mut self.wants_body, if !self.wants_body.is_terminated() => {
                    let mut interim = Response::new(());
                    *interim.status_mut() = StatusCode::CONTINUE;
                    self.stream.send_informational(interim)?;
                }
            }
        }
    }
}

/// Puts the proxy's own error responses in the form that the client acts on.
fn for_stream(response: Response<Outgoing>, is_grpc: bool) -> Result<Response<Outgoing>, h2::Error> {
    match response.extensions().get::<OwnResponse>() {
        // This tells the client that it is safe to send the request again.
        Some(own) if own.may_retry => Err(Reason::REFUSED_STREAM.into()),
        // A gRPC client shows neither the status nor the body of an ordinary response.
        Some(own) if is_grpc => {
            let code = match response.status() {
                StatusCode::FORBIDDEN => 7,                      // PERMISSION_DENIED
                StatusCode::PROXY_AUTHENTICATION_REQUIRED => 16, // UNAUTHENTICATED
                status if status.is_server_error() => 14,        // UNAVAILABLE
                _ => 13,                                         // INTERNAL
            };
            Ok(Response::builder()
                .header(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"))
                .header("grpc-status", code)
                .header(
                    "grpc-message",
                    utf8_percent_encode(own.text.trim_end(), ESCAPED_IN_GRPC_MESSAGE).to_string(),
                )
                .body(body::full("".into()))
                .map_err(|_| Reason::INTERNAL_ERROR)?)
        }
        _ => Ok(response),
    }
}
