//! A mock API server on loopback. The test takes each request and answers it, so nothing depends on timing.

use std::{
    convert::Infallible,
    fmt::Display,
    fs,
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    HeaderMap, Method, Request, Response, Uri,
    body::{Frame, Incoming},
    http::response::Builder,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::Client;

/// This timeout only turns a test that hangs into one that fails.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct MockApiServer {
    url: String,
    account: TempDir,
    incoming: mpsc::UnboundedReceiver<MockRequest>,
    unclaimed: Vec<MockRequest>,
    _server: JoinSet<()>,
}

/// A request that awaits its response. Dropping it breaks the connection.
pub struct MockRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// The JSON body, or null if there is none.
    pub body: Value,
    /// The client's end of the connection.
    pub peer: SocketAddr,
    response: oneshot::Sender<(Builder, mpsc::UnboundedReceiver<Bytes>)>,
}

/// An open watch. Dropping it ends the response.
pub struct MockWatch(mpsc::UnboundedSender<Bytes>);

impl MockApiServer {
    /// Starts a server without TLS. Paddock's namespace is `paddock`.
    pub async fn start() -> Self {
        Self::start_with(None).await
    }

    pub async fn start_with(tls: Option<Arc<Mutex<TlsAcceptor>>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().expect("an address"));
        let account = TempDir::new().expect("a directory");
        for (name, content) in [("namespace", "paddock"), ("token", "token"), ("ca.crt", "")] {
            fs::write(account.path().join(name), content).expect("a file");
        }
        let ((requests, incoming), mut server) = (mpsc::unbounded_channel(), JoinSet::new());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, peer)) = listener.accept().await {
                let (requests, tls) =
                    (requests.clone(), tls.as_ref().map(|tls| agent_sys::lock(tls).clone()));
                connections.spawn(async move {
                    let Some(tls) = tls else { return serve(stream, peer, requests).await };
                    if let Ok(stream) = tls.accept(stream).await {
                        serve(stream, peer, requests).await;
                    }
                });
            }
        });
        Self { url, account, incoming, unclaimed: Vec::new(), _server: server }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn service_account(&self) -> &Path {
        self.account.path()
    }

    pub fn client(&self) -> Client {
        Client::new(&self.url, self.service_account().to_owned()).expect("a client")
    }

    /// The next request for a resource, such as `pods`. Requests for other resources stay queued.
    pub async fn request(&mut self, resource: &str) -> MockRequest {
        loop {
            if let Some(at) = self.unclaimed.iter().position(|request| request.is_for(resource)) {
                return self.unclaimed.remove(at);
            }
            let request = timeout(TIMEOUT, self.incoming.recv()).await.ok().flatten();
            self.unclaimed.push(request.unwrap_or_else(|| panic!("no request for {resource}")));
        }
    }

    /// Whether a request for the resource has arrived and is still unanswered.
    pub fn has_request(&mut self, resource: &str) -> bool {
        self.unclaimed.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
        self.unclaimed.iter().any(|request| request.is_for(resource))
    }

    /// Answers a list with these objects, and opens the watch that follows.
    pub async fn list_and_watch(&mut self, resource: &str, objects: &[impl Display]) -> MockWatch {
        self.request(resource).await.list(&json!({ "resourceVersion": "1" }), objects);
        self.request(resource).await.watch()
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    requests: mpsc::UnboundedSender<MockRequest>,
) {
    let service = service_fn(|request: Request<Incoming>| async {
        let ((head, body), (response, responded)) = (request.into_parts(), oneshot::channel());
        let body = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
        let _ = requests.send(MockRequest {
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            body,
            peer,
            response,
        });
        let (head, mut chunks) = responded.await?;
        let frames = stream::poll_fn(move |context| {
            chunks.poll_recv(context).map(|chunk| chunk.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))))
        });
        anyhow::Ok(head.body(StreamBody::new(frames))?)
    });
    let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

impl MockRequest {
    fn is_for(&self, resource: &str) -> bool {
        self.uri.path().split('/').any(|part| part == resource)
    }

    /// A parameter of the query, as it was encoded.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn respond(self, status: u16, body: impl Display) {
        self.open(status).send_line(body);
    }

    pub fn list(self, metadata: &Value, objects: &[impl Display]) {
        assert_eq!(self.parameter("watch"), None, "expected a list");
        let items = Vec::from_iter(objects.iter().map(ToString::to_string)).join(",");
        self.respond(
            200,
            format!(r#"{{"kind":"List","apiVersion":"v1","metadata":{metadata},"items":[{items}]}}"#),
        );
    }

    pub fn watch(self) -> MockWatch {
        assert_eq!(self.parameter("watch"), Some("true"), "expected a watch");
        self.open(200)
    }

    /// Answers 429 with a `Retry-After`, as an overloaded API server does.
    pub fn throttle(self, seconds: u64) {
        self.open_with(Response::builder().status(429).header("retry-after", seconds));
    }

    fn open(self, status: u16) -> MockWatch {
        self.open_with(Response::builder().status(status))
    }

    fn open_with(self, head: Builder) -> MockWatch {
        let (chunks, body) = mpsc::unbounded_channel();
        let _ = self.response.send((head, body));
        MockWatch(chunks)
    }
}

impl MockWatch {
    /// `kind` is `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`. An object needs a `resourceVersion`.
    pub fn send(&self, kind: &str, object: impl Display) {
        self.send_line(format!(r#"{{"type":"{kind}","object":{object}}}"#));
    }

    /// Whether the client has ended the watch.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub fn send_line(&self, line: impl Display) {
        let _ = self.0.send(format!("{line}\n").into());
    }
}
