//! The client of the API server, and its counters.

use std::{
    collections::HashMap,
    env,
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use agent_api::{ClusterStatus, from_bytes};
use agent_policy::resource;
use futures_util::FutureExt;
use hyper::{HeaderMap, Method, Request, Response, Uri, header};
use jiff::Timestamp;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tracing::{Dispatch, instrument::WithSubscriber};

use crate::{
    Error, PolicyStatus,
    object::RawObject,
    transport::{self, Body, Transport},
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The longest `Retry-After` that is obeyed. While a watch waits, new pods may start unconfined.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub type KubeRequest = Request<kube::client::Body>;

#[derive(Clone, Copy)]
pub struct Resource {
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Resource {
    pub const PODS: Self = Self::v1("", "Pod", "pods");
    pub const NODES: Self = Self::v1("", "Node", "nodes");
    pub const SECRETS: Self = Self::v1("", "Secret", "secrets");
    pub const EVENTS: Self = Self::v1("", "Event", "events");
    pub const ENDPOINT_SLICES: Self = Self::v1("discovery.k8s.io", "EndpointSlice", "endpointslices");
    pub const POLICIES: Self = Self {
        group: resource::GROUP,
        version: resource::VERSION,
        kind: resource::KIND,
        plural: resource::PLURAL,
    };

    const fn v1(group: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { group, version: "v1", kind, plural }
    }

    /// Builds a kube `Api` for this resource on top of a function that sends one request.
    pub fn api<F>(
        self,
        namespace: Option<&str>,
        send: impl Fn(KubeRequest) -> F + Send + 'static,
    ) -> Api<RawObject>
    where
        F: Future<Output = Result<Response<Body>, Error>> + Send + 'static,
    {
        let service = tower::service_fn(move |request| send(request).boxed());
        let client = kube::Client::new(tower::util::BoxService::new(service), "");
        match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &self),
            None => Api::all_with(client, &self),
        }
    }
}

/// A client of the API server. Clones share the connections and the counters.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    transport: Transport,
    namespace: String,
    address: Option<IpAddr>,
    counters: Mutex<ClusterStatus>,
    /// When the server wants the next request, by resource, so that a limit on Events delays no watch.
    retry_at: Mutex<HashMap<&'static str, Instant>>,
}

impl Client {
    /// Creates a client that authenticates as the pod's service account.
    pub fn in_cluster() -> Result<Self, Error> {
        let variable = |name| env::var(name).or(Err(Error::NotInCluster(name)));
        let (port, host) = (variable("KUBERNETES_SERVICE_PORT")?, variable("KUBERNETES_SERVICE_HOST")?);
        let host = host.trim_matches(['[', ']']);
        let url = if host.contains(':') {
            format!("https://[{host}]:{port}")
        } else {
            format!("https://{host}:{port}")
        };
        Self::new(&url, SERVICE_ACCOUNT.into())
    }

    /// `service_account` is a directory with the files `namespace`, `token` and `ca.crt`, as a pod has.
    pub fn new(url: &str, service_account: PathBuf) -> Result<Self, Error> {
        let parsed = url.parse::<Uri>().ok().filter(|url| url.scheme().is_some() && url.port().is_some());
        let host = parsed.as_ref().and_then(Uri::host).ok_or_else(|| Error::Address(url.to_owned()))?;
        let transport = Transport::new(url.trim_end_matches('/').to_owned(), service_account);
        Ok(Self(Arc::new(Shared {
            namespace: from_bytes(transport.read("namespace")?.trim_ascii()),
            address: host.trim_matches(['[', ']']).parse().ok(),
            counters: Mutex::default(),
            retry_at: Mutex::default(),
            transport,
        })))
    }

    /// The namespace that Paddock runs in.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// The API server's IP address; `None` if it is reached by DNS name.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.address
    }

    /// The client's counters. `sources` is left empty, as only the reader of the watch events knows their states.
    pub fn counters(&self) -> ClusterStatus {
        agent_sys::lock(&self.0.counters).clone()
    }

    /// Patches a SandboxPolicy's status. Fails with a conflict if the resource has changed since `version`.
    pub async fn set_policy_status(
        &self,
        name: &str,
        version: &str,
        status: &PolicyStatus,
    ) -> Result<(), Error> {
        let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": version }, "status": status }));
        let policies = self.api(Resource::POLICIES, None);
        unlogged(policies.patch_status(name, &PatchParams::default(), &patch)).await?;
        Ok(())
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut ClusterStatus)) {
        change(&mut agent_sys::lock(&self.0.counters));
    }

    pub(crate) fn api(&self, resource: Resource, namespace: Option<&str>) -> Api<RawObject> {
        let client = self.clone();
        resource.api(namespace, move |request| client.clone().send(resource, request))
    }

    /// Sends a request once any `Retry-After` has passed, and counts it once the server has responded.
    pub(crate) async fn send(
        self,
        resource: Resource,
        request: KubeRequest,
    ) -> Result<Response<Body>, Error> {
        let is_watch = transport::is_watch(&request);
        let verb = match *request.method() {
            Method::POST => "create",
            Method::PATCH => "patch",
            _ if is_watch => "watch",
            _ if request.uri().query().is_some() => "list",
            _ => "get",
        };
        let retry_at = agent_sys::lock(&self.0.retry_at).get(resource.plural).copied();
        if let Some(retry_at) = retry_at {
            sleep_until(retry_at).await;
        }
        let response = self.0.transport.send(request).await?;
        if let Some(wait) = retry_after(response.headers()) {
            agent_sys::lock(&self.0.retry_at).insert(resource.plural, Instant::now() + wait);
        }
        self.count(|counters| {
            let verbs = counters.requests.entry(resource.plural.to_owned()).or_default();
            *verbs.entry(verb.to_owned()).or_default() += 1;
        });
        transport::check(response, is_watch).await
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    Some(agent_sys::parse_retry_after(text, Timestamp::now())?.min(LONGEST_RETRY_AFTER))
}

/// Runs a call into kube with logging off. kube logs the whole of a response that it cannot decode, environments included.
pub async fn unlogged<T>(call: impl Future<Output = T>) -> T {
    call.with_subscriber(Dispatch::none()).await
}
