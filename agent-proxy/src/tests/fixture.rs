//! The test fixture: a proxy with rules that the test sets, a resolver that knows only loopback, and a listener as
//! its upstream.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use agent_api::{ContainerRef, Rule, SandboxRef};
use agent_common::{programs::ProgramTags, violation::Kind};
use base64::{Engine, engine::general_purpose::STANDARD};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use super::peer::{Message, Peer, with_timeout};
use crate::{dial::Resolver, limits::Limits, *};

pub const SECRET: &str = "sk-Test/0123+456789=abc";
pub const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct MockState {
    /// The sandbox that the next connection is attributed to.
    pub sandbox: Option<u64>,
    /// Where the next connection was going, if it is to count as redirected.
    pub original: Option<OriginalDestination>,
    pub identified: usize,
    pub container: Option<ContainerRef>,
    /// None refuses every host.
    pub inspection: Option<Inspection>,
    pub is_audited: bool,
    pub refused_path: Option<&'static str>,
    /// How far the proxy's clock is ahead.
    pub time_skipped: Duration,
    pub refused_addresses: Vec<(Ipv4Addr, Kind)>,
    /// The credentials for `api.test`.
    pub credentials: Vec<Credential>,
    pub restricts_addresses: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub lookups: Vec<String>,
    pub reports: Vec<Report>,
}

#[derive(Clone)]
struct Mock(Arc<Mutex<MockState>>);

pub fn redacted() -> String {
    "*".repeat(SECRET.len())
}

pub fn refusal(kind: Kind, rule: &str) -> Refusal {
    Refusal { kind, rule: Rule::Text(rule.to_owned()), remedy: Some("add a line".to_owned()) }
}

pub fn allowed(rule: &str) -> Outcome {
    Outcome::Allowed { rule: Rule::Text(rule.to_owned()) }
}

pub fn sandbox(id: u64) -> SandboxRef {
    SandboxRef {
        labels: Default::default(),
        id: id.into(),
        name: format!("/sandboxes/{id}"),
        policy: "p".to_owned(),
        container: None,
        pod: None,
    }
}

pub fn write_private(path: &Path, content: impl AsRef<[u8]>) {
    fs::write(path, content).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

pub fn bearer(file: &Path) -> Credential {
    let [name, header, prefix] = ["api", "Authorization", "Bearer "].map(str::to_owned);
    Credential {
        name,
        source: SecretSource::File(file.to_owned()),
        header,
        prefix,
        username: None,
        is_only_key: false,
    }
}

pub fn presenting(token: &str) -> String {
    format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(format!("paddock:{token}")))
}

impl Rules for Mock {
    fn is_audited(&self) -> bool {
        lock(&self.0).is_audited
    }

    fn inspection(&self, _: &Host, _: u16) -> Result<(Inspection, Rule), Refusal> {
        Ok((
            lock(&self.0).inspection.ok_or(refusal(Kind::Unlisted, "no host"))?,
            Rule::Text("host".to_owned()),
        ))
    }

    fn request(&self, _: &Host, _: u16, method: &str, path: &str) -> Decision {
        let is_refused = method == "DELETE"
            || path.starts_with("/admin")
            || (method, path) == ("POST", "/read-only")
            || lock(&self.0).refused_path == Some(path);
        if is_refused { Err(refusal(Kind::Unlisted, "no path")) } else { Ok(Rule::Text("path".to_owned())) }
    }

    fn address(&self, _: &Host, to: SocketAddr) -> Decision {
        assert!(to.ip().is_loopback());
        let refused =
            lock(&self.0).refused_addresses.iter().copied().find(|(address, _)| to.ip() == *address);
        refused.map_or(Ok(Rule::Text("address".to_owned())), |(_, kind)| Err(refusal(kind, "no address")))
    }

    fn allows_every_public_address(&self, host: &Host, _: u16) -> bool {
        matches!(host, Host::Name(_)) && !lock(&self.0).restricts_addresses
    }

    fn has_same_rules(&self, host: &Host, other: &Host) -> bool {
        host == other
    }

    fn credentials(&self, host: &Host, _: u16) -> Vec<Credential> {
        if host.bare() == "api.test" { lock(&self.0).credentials.clone() } else { Vec::new() }
    }
}

impl CallerSource for Mock {
    async fn identify(&self, _: &TcpStream) -> Option<Identity> {
        let mut state = lock(&self.0);
        state.identified += 1;
        Some(Identity {
            sandbox: state.sandbox?,
            process: None,
            programs: ProgramTags::NONE,
            original: state.original.clone(),
        })
    }

    async fn caller(&self, id: u64, _: ProgramTags) -> Option<Caller> {
        let sandbox = SandboxRef { container: lock(&self.0).container.clone(), ..sandbox(id) };
        Some(Caller { sandbox, rules: Arc::new(self.clone()) })
    }

    async fn report(&self, report: Report) {
        // The delay lets a response that does not wait for its report arrive first, and fail the test.
        tokio::time::sleep(Duration::from_millis(2)).await;
        lock(&self.0).reports.push(report);
    }
}

fn resolver(mock: Mock) -> Resolver {
    Box::new(move |name, port| {
        let mut state = lock(&mock.0);
        let found = state.addresses.iter().map(|&address| SocketAddr::from((address, port))).collect();
        state.lookups.push(name.clone());
        Box::pin(async move {
            match name.as_str() {
                "missing.test" => Err(io::Error::other("no such name")),
                "slow.test" => std::future::pending().await,
                _ => Ok(found),
            }
        })
    })
}

pub struct Fixture {
    mock: Mock,
    running: Arc<Proxy<Mock>>,
    pub proxy: SocketAddr,
    pub upstream: TcpListener,
    pub port: u16,
    pub keys: Arc<Keys>,
    /// The CA that upstreams get their certificates from.
    pub public_ca: Keys,
    pub directory: TempDir,
}

impl Fixture {
    pub async fn new(inspection: Inspection) -> Self {
        Self::limited(inspection, Limits::default()).await
    }

    pub async fn limited(inspection: Inspection, limits: Limits) -> Self {
        Self::with_keys(inspection, limits, Keys::ephemeral().unwrap()).await
    }

    pub async fn with_keys(inspection: Inspection, limits: Limits, keys: Keys) -> Self {
        Self::build(inspection, limits, keys, None).await
    }

    pub async fn build(
        inspection: Inspection,
        limits: Limits,
        keys: Keys,
        via: Option<UpstreamProxy>,
    ) -> Self {
        let addresses = vec![Ipv4Addr::LOCALHOST];
        let state =
            MockState { sandbox: Some(1), inspection: Some(inspection), addresses, ..MockState::default() };
        let mock = Mock(Arc::new(Mutex::new(state)));
        let (keys, public_ca) = (Arc::new(keys), Keys::ephemeral().unwrap());
        let roots = [&public_ca, &keys].map(|keys| keys.authority.certificate.clone()).into();
        let state = Arc::clone(&mock.0);
        let clock = Box::new(move || token::time_in(lock(&state).time_skipped));
        let proxy =
            Proxy::with(Arc::clone(&keys), mock.clone(), limits, resolver(mock.clone()), clock, roots, via)
                .unwrap();
        let bind = async || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (listener, upstream) = (bind().await, bind().await);
        let (address, port) = (listener.local_addr().unwrap(), upstream.local_addr().unwrap().port());
        tokio::spawn(Arc::clone(&proxy).serve(listener));
        Self {
            mock,
            running: proxy,
            proxy: address,
            upstream,
            port,
            keys,
            public_ca,
            directory: TempDir::new().unwrap(),
        }
    }

    pub async fn with_credential() -> Self {
        Self::new(Inspection::Inspected).await.add_credential()
    }

    pub fn add_credential(self) -> Self {
        self.state().credentials = vec![bearer(&self.directory.path().join("secret"))];
        self.set_secret(SECRET);
        self
    }

    pub fn set_secret(&self, secret: &str) {
        write_private(&self.directory.path().join("secret"), format!("{secret}\n"));
    }

    pub fn state(&self) -> MutexGuard<'_, MockState> {
        lock(&self.mock.0)
    }

    pub fn lookups(&self) -> usize {
        self.state().lookups.len()
    }

    pub fn change_policy(&self, change: impl FnOnce(&mut MockState)) {
        change(&mut self.state());
        self.running.recheck_connections();
    }

    /// Takes the single report that was sent since the last call.
    #[track_caller]
    pub fn report(&self) -> Report {
        let mut reports = std::mem::take(&mut self.state().reports);
        assert_eq!(reports.len(), 1, "{reports:?}");
        assert!(!format!("{reports:?}").contains(SECRET));
        reports.remove(0)
    }

    pub async fn next_report(&self) -> Report {
        self.until(|state| !state.reports.is_empty()).await;
        self.report()
    }

    pub async fn until(&self, holds: impl Fn(&MockState) -> bool) {
        while !holds(&self.state()) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    #[track_caller]
    pub fn assert_denied(&self, text: &str) {
        let report = self.report();
        assert!(
            matches!(&report.outcome, Outcome::Denied(refusal) if refusal.rule.to_string().contains(text)),
            "{report:?}"
        );
    }

    /// Replaces `PORT` with the upstream's port.
    pub fn fill(&self, text: &str) -> String {
        text.replace("PORT", &self.port.to_string())
    }

    /// A request for `api.test`. Each header ends in CRLF.
    pub fn request(&self, start: &str, headers: &str) -> String {
        self.fill(&format!("{start} HTTP/1.1\r\nHost: api.test:PORT\r\n{headers}\r\n"))
    }

    pub async fn client(&self, text: &str) -> Peer {
        let mut client = Peer::new(TcpStream::connect(self.proxy).await.unwrap());
        client.send(self.fill(text)).await;
        client
    }

    pub async fn ask(&self, text: &str) -> Message {
        self.client(text).await.message().await
    }

    pub async fn tunnel(&self, host: &str, headers: &str) -> Peer {
        let mut client = self.client(&format!("CONNECT {host}:PORT HTTP/1.1\r\n{headers}\r\n")).await;
        client.message().await.assert(200, "");
        client
    }

    /// A client inside an inspected tunnel, with a good token.
    pub async fn inspected(&self, host: &str) -> Peer {
        self.inspected_offering(host, &[]).await
    }

    pub async fn inspected_offering(&self, host: &str, protocols: &[&str]) -> Peer {
        let client = self.tunnel(host, &presenting(&self.keys.token("/sandboxes/1", HOUR))).await;
        let client = client.start_tls_offering(host, &self.keys, protocols).await.unwrap();
        assert_eq!(with_timeout(self.next_report()).await.outcome, allowed("host"));
        client
    }

    pub async fn server(&self) -> Peer {
        Peer::new(with_timeout(self.upstream.accept()).await.unwrap().0)
    }

    pub async fn tls_server(&self, host: &str) -> Peer {
        self.server().await.accept_tls(host, &self.public_ca).await.unwrap()
    }

    /// Sends one inspected request. Returns the client, the server and the request as the server received it.
    pub async fn exchange(&self, start: &str, headers: &str) -> (Peer, Peer, Message) {
        let mut client = self.inspected("api.test").await;
        client.send(self.request(start, headers)).await;
        let mut server = self.tls_server("api.test").await;
        let request = server.head().await;
        (client, server, request)
    }
}
