//! Requests to the API server, as the pod's service account.

use std::{
    env, fs,
    net::IpAddr,
    path::Path,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use agent_api::{ClusterStatus, Printable, from_bytes};
use agent_policy::resource;
use agent_sys::{self, FileError, OnFile};
use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};

use super::PolicyState;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A listing of a node's pods, or of policies at their limits, fits.
pub const ANSWER_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub struct Resource {
    pub name: &'static str,
    pub route: &'static str,
}

impl Resource {
    pub const PODS: Self = Self { name: "pods", route: "/api/v1/pods" };
    pub const POLICIES: Self =
        Self { name: resource::PLURAL, route: "/apis/paddock.internal/v1/sandboxpolicies" };
    pub const API_SERVERS: Self =
        Self { name: "endpointslices", route: "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices" };
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server answered {code}: {}", Printable(.message))]
    Refused { code: StatusCode, message: String },
    #[error("the API server gave no answer in {} s", .0.as_secs())]
    Silent(Duration),
    #[error("cannot talk to the API server: {0}")]
    Broken(String),
    #[error("the API server's answer is not what was asked for, at byte {0}")]
    Unreadable(usize),
}

pub fn broken(cause: impl ToString) -> Error {
    Error::Broken(cause.to_string())
}

impl Error {
    /// Takes a `Status` object.
    pub fn refusal(code: StatusCode, status: &Value) -> Self {
        Self::Refused { code, message: format!("{:.300}", status["message"].as_str().unwrap_or_default()) }
    }

    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }
}

pub enum Verb<'a> {
    Get,
    List,
    Watch,
    Create(&'a Value),
    /// A list is a JSON patch, and an object is merged.
    Patch(&'a Value),
}

pub struct Api {
    /// The one that Paddock runs in.
    pub namespace: String,
    host: String,
    port: u16,
    counts: Mutex<ClusterStatus>,
}

impl Api {
    pub fn in_cluster() -> Result<Self> {
        let variable = |name| {
            env::var(name).with_context(|| format!("--kubernetes-node is for a pod, and {name} is not set"))
        };
        let port =
            variable("KUBERNETES_SERVICE_PORT")?.parse().context("KUBERNETES_SERVICE_PORT is no port")?;
        let host = variable("KUBERNETES_SERVICE_HOST")?.trim_matches(['[', ']']).to_owned();
        let namespace = from_bytes(read("namespace")?.trim_ascii());
        Ok(Self { namespace, host, port, counts: Mutex::default() })
    }

    /// `None` if it is reached by name.
    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub fn counts(&self) -> MutexGuard<'_, ClusterStatus> {
        agent_sys::lock(&self.counts)
    }

    /// It fails with a conflict if the resource has changed since `version`.
    pub async fn set_state(&self, policy: &str, version: &str, state: &PolicyState) -> Result<(), Error> {
        let patch = serde_json::json!({ "metadata": { "resourceVersion": version }, "status": state });
        let route = format!("{}/{policy}/status", Resource::POLICIES.route);
        self.ask::<Value>(resource::PLURAL, Verb::Patch(&patch), &route).await.map(drop)
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        resource: &str,
        verb: Verb<'_>,
        route: &str,
    ) -> Result<T, Error> {
        let body = whole(self.open(resource, verb, route).await?).await?;
        serde_json::from_slice(&body).map_err(unreadable)
    }

    pub(super) async fn open(
        &self,
        resource: &str,
        verb: Verb<'_>,
        route: &str,
    ) -> Result<Response<Incoming>, Error> {
        let response = timeout(TIME_LIMIT, self.send(resource, verb, route))
            .await
            .or(Err(Error::Silent(TIME_LIMIT)))??;
        match response.status() {
            code if code.is_success() => Ok(response),
            code => Err(Error::refusal(
                code,
                &serde_json::from_slice(&whole(response).await?).unwrap_or_default(),
            )),
        }
    }

    /// The token and the CA are read each time, as the kubelet replaces them.
    async fn send(&self, resource: &str, verb: Verb<'_>, route: &str) -> Result<Response<Incoming>, Error> {
        let (name, method, body) = match verb {
            Verb::Get => ("get", Method::GET, None),
            Verb::List => ("list", Method::GET, None),
            Verb::Watch => ("watch", Method::GET, None),
            Verb::Create(body) => ("create", Method::POST, Some(body)),
            Verb::Patch(body) => ("patch", Method::PATCH, Some(body)),
        };
        let format = match body {
            Some(Value::Array(_)) => "application/json-patch+json",
            _ if method == Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let read = |name| read(name).map_err(broken);
        let authority = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        let request = Request::builder()
            .method(method)
            .uri(route)
            .header(header::HOST, format!("{authority}:{}", self.port))
            .header(header::AUTHORIZATION, [b"Bearer ", read("token")?.trim_ascii()].concat())
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, format)
            .header(header::USER_AGENT, concat!("paddock/", env!("CARGO_PKG_VERSION")))
            .body(Full::new(Bytes::from(body.map(Value::to_string).unwrap_or_default())))
            .map_err(broken)?;
        let roots = CertificateDer::pem_slice_iter(&read("ca.crt")?).flatten().collect();
        let (tls, server) = (
            tokio_rustls::TlsConnector::from(std::sync::Arc::new(
                agent_proxy::client_trusting(roots).map_err(broken)?,
            )),
            ServerName::try_from(self.host.clone()).map_err(broken)?,
        );

        let stream = TcpStream::connect((&*self.host, self.port)).await.map_err(broken)?;
        notice_loss(&stream).map_err(broken)?;
        let stream = tls.connect(server, stream).await.map_err(broken)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
        // It ends when the response is dropped, and the response reports its errors.
        tokio::spawn(connection);
        *self
            .counts()
            .requests
            .entry(resource.to_owned())
            .or_default()
            .entry(name.to_owned())
            .or_default() += 1;
        sender.send_request(request).await.map_err(broken)
    }
}

/// Otherwise a watch on a connection that is gone would look like a quiet one.
fn notice_loss(stream: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(stream, 3)?;
    sockopt::set_socket_keepalive(stream, true)
}

fn read(name: &str) -> Result<Vec<u8>, FileError> {
    let file = Path::new(ACCOUNT).join(name);
    fs::read(&file).on_file("read", file)
}

async fn whole(response: Response<Incoming>) -> Result<Bytes, Error> {
    let body = timeout(TIME_LIMIT, Limited::new(response.into_body(), ANSWER_BYTES).collect()).await;
    Ok(body.or(Err(Error::Silent(TIME_LIMIT)))?.map_err(broken)?.to_bytes())
}

/// It leaves out the text, which may hold a pod's environment.
pub fn unreadable(error: serde_json::Error) -> Error {
    Error::Unreadable(error.column())
}
