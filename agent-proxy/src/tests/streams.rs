//! The two ends of an HTTP/2 connection, driven frame by frame.

use std::future::poll_fn;

use bytes::Bytes;
use h2::{RecvStream, SendStream, client::ResponseFuture, server::SendResponse};
use hyper::{HeaderMap, Request, Response, http::response};
use tokio::{sync::mpsc, task::JoinHandle};

use super::{
    fixture::Fixture,
    peer::{Peer, with_timeout},
};

pub const GRPC: [(&str, &str); 2] = [("content-type", "application/grpc+proto"), ("te", "trailers")];

pub fn header_map(headers: &[(&str, &str)]) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// A gRPC message.
pub fn message(flags: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    [&[flags][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

pub fn send(stream: &mut SendStream<Bytes>, data: impl AsRef<[u8]>, is_last: bool) {
    stream.send_data(Bytes::copy_from_slice(data.as_ref()), is_last).unwrap();
}

pub async fn next(body: &mut RecvStream) -> Option<Result<Bytes, h2::Error>> {
    let data = with_timeout(body.data()).await;
    if let Some(Ok(data)) = &data {
        _ = body.flow_control().release_capacity(data.len());
    }
    data
}

/// Fails unless exactly these bytes arrive, without waiting for anything that is sent later.
pub async fn expect(body: &mut RecvStream, expected: impl AsRef<[u8]>) {
    let mut bytes = Vec::new();
    while bytes.len() < expected.as_ref().len() {
        bytes.extend(next(body).await.unwrap().unwrap());
    }
    assert_eq!(bytes.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
}

/// The status, and the whole body.
pub async fn text(response: ResponseFuture) -> (u16, String) {
    let (head, mut body) = head(response).await;
    let mut bytes = Vec::new();
    while let Some(data) = next(&mut body).await {
        bytes.extend(data.unwrap());
    }
    (head.status.as_u16(), String::from_utf8(bytes).unwrap())
}

pub async fn head(response: ResponseFuture) -> (response::Parts, RecvStream) {
    with_timeout(response).await.unwrap().into_parts()
}

pub struct Client {
    sender: h2::client::SendRequest<Bytes>,
    pub connection: JoinHandle<Result<(), h2::Error>>,
    pings: h2::PingPong,
    port: u16,
}

impl Client {
    pub async fn over(peer: Peer, port: u16) -> Self {
        Self::with(&h2::client::Builder::new(), peer, port).await
    }

    pub async fn with(settings: &h2::client::Builder, peer: Peer, port: u16) -> Self {
        let (sender, mut connection) = settings.handshake(peer.0).await.unwrap();
        Self { sender, pings: connection.ping_pong().unwrap(), connection: tokio::spawn(connection), port }
    }

    /// Starts a request such as `GET /path`. A target that is only a path is for `api.test`.
    pub async fn start(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        is_last: bool,
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let (method, target) = line.split_once(' ').unwrap();
        let origin = if target.starts_with('/') { "https://api.test:PORT" } else { "" };
        let uri = format!("{origin}{target}").replace("PORT", &self.port.to_string());
        let mut request =
            Request::builder().method(method).uri(uri).version(hyper::Version::HTTP_2).body(()).unwrap();
        *request.headers_mut() = header_map(headers);
        with_timeout(poll_fn(|cx| self.sender.poll_ready(cx))).await.unwrap();
        self.sender.send_request(request, is_last).unwrap()
    }

    /// Returns once the proxy has read all that was sent before. A ping can overtake other frames, but not twice.
    pub async fn ping(&mut self) {
        for _ in 0..2 {
            with_timeout(self.pings.ping(h2::Ping::opaque())).await.unwrap();
        }
    }

    pub async fn get(&mut self, target: &str) -> ResponseFuture {
        self.start(&format!("GET {target}"), &[], true).await.0
    }
}

/// A request as the server received it.
pub struct Call {
    pub request: Request<RecvStream>,
    pub responder: SendResponse<Bytes>,
}

impl Call {
    pub fn respond(&mut self, headers: &[(&str, &str)], is_last: bool) -> SendStream<Bytes> {
        let mut response = Response::new(());
        *response.headers_mut() = header_map(headers);
        self.responder.send_response(response, is_last).unwrap()
    }

    pub fn reply(mut self, body: &str) {
        send(&mut self.respond(&[], false), body, true);
    }
}

pub struct Server {
    calls: mpsc::UnboundedReceiver<Call>,
    /// A message makes it send GOAWAY.
    pub go_away: mpsc::UnboundedSender<()>,
}

impl Server {
    pub async fn over(peer: Peer) -> Self {
        Self::with(&h2::server::Builder::new(), peer).await
    }

    pub async fn with(settings: &h2::server::Builder, peer: Peer) -> Self {
        let mut connection = with_timeout(settings.handshake(peer.0)).await.unwrap();
        let ((sender, calls), (go_away, mut asked)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    Some(()) = asked.recv() => connection.graceful_shutdown(),
                    accepted = connection.accept() => match accepted {
                        Some(Ok((request, responder))) => _ = sender.send(Call { request, responder }),
                        _ => return,
                    },
                }
            }
        });
        Self { calls, go_away }
    }

    pub async fn call(&mut self) -> Call {
        with_timeout(self.calls.recv()).await.unwrap()
    }

    pub async fn assert_closed(&mut self) {
        assert!(with_timeout(self.calls.recv()).await.is_none());
    }
}

impl Fixture {
    pub async fn http2_client(&self) -> Client {
        Client::over(self.inspected_offering("api.test", &["h2", "http/1.1"]).await, self.port).await
    }

    pub async fn http2_server(&self) -> Server {
        Server::over(self.server().await.accept_tls_for("api.test", &self.public_ca, &["h2"]).await.unwrap())
            .await
    }
}
