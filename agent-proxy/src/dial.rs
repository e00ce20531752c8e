//! Opens upstream connections, and only to addresses that the sandbox's rules allow.

use std::{
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use agent_api::HostPort;
use agent_common::violation::Kind;
use hyper::StatusCode;
use rustls::{
    AlertDescription,
    pki_types::{CertificateDer, ServerName},
};
use tokio::{net::TcpStream, sync::Semaphore, task::JoinSet, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    Error, Host, Refusal, Report, Rules, UpstreamProxy,
    admission::ConnectionSlot,
    authority::{HTTP_1, HTTP_2},
    limits::{ADDRESSES, LOOKUPS_PER_SANDBOX, OPTIONAL_LOOKUP_TIMEOUT},
    problem::Problem,
    roots::client_trusting,
};

/// How long one address is tried before the next attempt starts, as RFC 8305 (Happy Eyeballs) advises.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub type Lookup = Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send>>;
pub type Resolver = Box<dyn Fn(String, u16) -> Lookup + Send + Sync>;

pub fn system_resolver() -> Resolver {
    Box::new(|name, port| Box::pin(async move { Ok(tokio::net::lookup_host((name, port)).await?.collect()) }))
}

/// The versions of HTTP that a server is offered in ALPN.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    OnlyHttp1,
    /// HTTP/2 is offered only to a server that has refused HTTP/1.1.
    Http1First,
    Both,
}

/// Where a connection leads, as far as the proxy knows.
#[derive(Clone, Copy)]
pub struct Route {
    /// None if only the upstream proxy could resolve the name.
    address: Option<SocketAddr>,
    /// Whether the upstream proxy was given the name, and so chose the address.
    is_by_name: bool,
}

impl Route {
    fn to(address: SocketAddr) -> Self {
        Self { address: Some(address), is_by_name: false }
    }

    /// Checks an open connection against rules that may have changed.
    pub fn check(&self, endpoint: &HostPort, rules: &dyn Rules, report: &mut Report) -> Result<(), Problem> {
        if let Some(address) = self.address {
            permitted(&endpoint.host, vec![address], rules, report)?;
        }
        if self.is_by_name && !rules.allows_every_public_address(&endpoint.host, endpoint.port) {
            return Err(Problem::forbidden(
                "the policy now restricts an address that the upstream proxy chose",
            ));
        }
        Ok(())
    }
}

pub struct Dialer {
    resolver: Resolver,
    tls_for_http1: TlsConnector,
    tls_for_both: TlsConnector,
    limit: Duration,
    upstream_proxy: Option<UpstreamProxy>,
    /// The quota for looking up the upstream proxy. A sandbox's own may be full of lookups that never end.
    own_lookups: Arc<Semaphore>,
}

impl Dialer {
    pub fn new(
        resolver: Resolver,
        roots: Vec<CertificateDer<'static>>,
        limit: Duration,
        upstream_proxy: Option<UpstreamProxy>,
    ) -> Result<Self, Error> {
        let config = client_trusting(roots)?;
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        let (tls_for_http1, tls_for_both) = (offering(&[HTTP_1]), offering(&[HTTP_2, HTTP_1]));
        let own_lookups = Arc::new(Semaphore::new(LOOKUPS_PER_SANDBOX));
        Ok(Self { resolver, tls_for_http1, tls_for_both, limit, upstream_proxy, own_lookups })
    }

    pub async fn connect(
        &self,
        endpoint: &HostPort,
        slot: &ConnectionSlot,
        rules: &dyn Rules,
        report: &mut Report,
    ) -> Result<(TcpStream, Route), Problem> {
        self.open(endpoint, false, slot, rules, report).await
    }

    /// Connects, and performs the TLS handshake, which fails unless the peer's certificate is valid for the host.
    pub async fn connect_tls(
        &self,
        endpoint: &HostPort,
        mut offer: Offer,
        slot: &ConnectionSlot,
        rules: &dyn Rules,
        report: &mut Report,
    ) -> Result<(TlsStream<TcpStream>, Route), Problem> {
        loop {
            let (stream, route) = self.open(endpoint, true, slot, rules, report).await?;
            let tls = if offer == Offer::Both { &self.tls_for_both } else { &self.tls_for_http1 };
            let handshake = async {
                let name = ServerName::try_from(endpoint.host.bare()).map_err(io::Error::other)?;
                match tls.connect(name, stream).await {
                    Err(error) if offer == Offer::Http1First && refuses_the_offer(&error) => Ok(None),
                    outcome => outcome.map(Some),
                }
            };
            match self.within("verifying TLS with", endpoint, handshake).await? {
                Some(stream) => return Ok((stream, route)),
                None => offer = Offer::Both,
            }
        }
    }

    /// With `is_verified`, nothing but a ClientHello is sent until the peer has shown a certificate for the host.
    async fn open(
        &self,
        endpoint: &HostPort,
        is_verified: bool,
        slot: &ConnectionSlot,
        rules: &dyn Rules,
        report: &mut Report,
    ) -> Result<(TcpStream, Route), Problem> {
        let HostPort { host, port } = endpoint;
        let lookup = self.within("looking up", endpoint, self.resolve(endpoint, &slot.lookups));
        // The sandbox's resolver may know names that the host's does not, such as a cluster's.
        let resolved = slot.resolved.filter(|&address| rules.address(host, address).is_ok());
        let Some(via) = self.upstream_proxy.as_ref().filter(|via| !via.is_bypassed(host, *port)) else {
            let by_lookup =
                async { self.open_directly(endpoint, permitted(host, lookup.await?, rules, report)?).await };
            // A redirected client cannot tell that an address is unreachable, and so never tries its other IP version.
            return match resolved {
                Some(address) => with_fallback(self.open_directly(endpoint, vec![address]), by_lookup).await,
                None => by_lookup.await,
            };
        };
        // Given a name, the upstream proxy may get another answer than the one that was checked here.
        let is_unrestricted = rules.allows_every_public_address(host, *port);
        let may_send_name = is_unrestricted && (is_verified || via.resolves_names);
        let found = if may_send_name {
            // Only a slow resolver excuses the check. A sandbox can fill its own quota at will.
            let turn = self.start_lookup(endpoint, &slot.lookups);
            let started =
                self.within("waiting for the sandbox's other lookups to look up", endpoint, turn).await?;
            let found = timeout(OPTIONAL_LOOKUP_TIMEOUT, started).await.ok().and_then(Result::ok);
            found.unwrap_or_else(|| Vec::from_iter(resolved))
        } else {
            let found = lookup.await.or_else(|problem| resolved.map(|address| vec![address]).ok_or(problem));
            found.map_err(|problem| unresolved(&problem, is_unrestricted))?
        };
        let count = found.len();
        let mut addresses =
            if may_send_name && count == 0 { found } else { permitted(host, found, rules, report)? };
        let is_direct = |address: &SocketAddr| via.is_bypassed(&Host::Address(address.ip()), *port);
        if addresses.iter().any(is_direct) {
            addresses.retain(is_direct);
            return self.open_directly(endpoint, addresses).await;
        }
        let targets = if may_send_name && addresses.len() == count {
            vec![(endpoint.clone(), Route { address: addresses.first().copied(), is_by_name: true })]
        } else {
            // Many upstream proxies have no IPv6, and they are asked for one address at a time.
            addresses.sort_by_key(SocketAddr::is_ipv6);
            let target =
                |to: SocketAddr| (HostPort { host: Host::Address(to.ip()), port: *port }, Route::to(to));
            addresses.into_iter().take(ADDRESSES).map(target).collect()
        };
        self.within("connecting through the upstream proxy to", endpoint, self.open_through(via, targets))
            .await
    }

    async fn open_directly(
        &self,
        endpoint: &HostPort,
        addresses: Vec<SocketAddr>,
    ) -> Result<(TcpStream, Route), Problem> {
        let (stream, address) = self.within("connecting to", endpoint, connect_to_any(addresses)).await?;
        Ok((stream, Route::to(address)))
    }

    /// Opens a tunnel to the first target that the upstream proxy can reach.
    async fn open_through(
        &self,
        via: &UpstreamProxy,
        targets: Vec<(HostPort, Route)>,
    ) -> io::Result<(TcpStream, Route)> {
        let unreachable = |cause| io::Error::other(format!("cannot reach the upstream proxy: {cause}"));
        // The operator chose this address, so the sandbox's rules do not apply to it.
        let addresses = self.resolve(via.endpoint(), &self.own_lookups).await.map_err(unreachable)?;
        let mut last_error = io::ErrorKind::AddrNotAvailable.into();
        for (target, route) in targets {
            let (mut stream, _) = connect_to_any(addresses.clone()).await.map_err(unreachable)?;
            let status = via.ask_for_tunnel(&mut stream, &target).await?;
            if status.is_success() {
                return Ok((stream, route));
            }
            let advice = match status {
                StatusCode::PROXY_AUTHENTICATION_REQUIRED => "; check the login in --upstream-proxy-auth",
                StatusCode::FORBIDDEN if !route.is_by_name && !via.resolves_names => {
                    "; if it accepts only names, see --upstream-proxy-resolves"
                }
                _ => "",
            };
            last_error = io::Error::other(format!("it answered {status} to CONNECT {target}{advice}"));
            if !status.is_server_error() {
                break;
            }
        }
        Err(last_error)
    }

    async fn within<T>(
        &self,
        step: &str,
        endpoint: &HostPort,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Problem> {
        let outcome =
            timeout(self.limit, work).await.map_err(|_| Problem::Timeout(format!("{step} {endpoint}")))?;
        outcome.map_err(|cause| Problem::Upstream(format!("{step} {endpoint} failed: {cause}")))
    }

    async fn resolve(&self, endpoint: &HostPort, quota: &Arc<Semaphore>) -> io::Result<Vec<SocketAddr>> {
        self.start_lookup(endpoint, quota).await?.await
    }

    /// Waits for room in the quota, and returns the lookup once it is running.
    async fn start_lookup(&self, endpoint: &HostPort, quota: &Arc<Semaphore>) -> io::Result<Lookup> {
        let port = endpoint.port;
        let name = match &endpoint.host {
            &Host::Address(address) => {
                return Ok(Box::pin(async move { Ok(vec![SocketAddr::new(address, port)]) }));
            }
            Host::Name(name) => name.clone(),
        };
        let permit = Arc::clone(quota).acquire_owned().await.map_err(io::Error::other)?;
        let lookup = (self.resolver)(name, port);
        // getaddrinfo cannot be cancelled, so its task keeps the permit even after the caller times out.
        let task = tokio::spawn(async move { (lookup.await, permit) });
        Ok(Box::pin(async move {
            let (found, _permit) = task.await?;
            Ok(found?.iter().map(|found| SocketAddr::new(found.ip().to_canonical(), port)).collect())
        }))
    }
}

fn refuses_the_offer(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)))
}

/// Explains why a name that this host cannot resolve is not left to the upstream proxy.
fn unresolved(problem: &Problem, is_unrestricted: bool) -> Problem {
    let reason = if is_unrestricted {
        "only with --upstream-proxy-resolves"
    } else {
        "only for a host that has a rule without `within`, in a policy that denies no `cidr`"
    };
    Problem::Upstream(format!("{problem}; the upstream proxy is left to resolve a name {reason}"))
}

/// Filters the addresses down to those that may be tried. Audit mode never opens the private network.
fn permitted(
    host: &Host,
    found: Vec<SocketAddr>,
    rules: &dyn Rules,
    report: &mut Report,
) -> Result<Vec<SocketAddr>, Problem> {
    let (mut allowed, mut audited, mut denied) = (Vec::new(), Vec::new(), Vec::<Refusal>::new());
    for address in found {
        match rules.address(host, address) {
            Ok(_) => allowed.push(address),
            Err(refusal) if refusal.kind == Kind::Unlisted && rules.is_audited() => {
                audited.push((address, refusal))
            }
            Err(refusal) => denied.push(refusal),
        }
    }
    if !allowed.is_empty() {
        return Ok(allowed);
    }
    if let Some((_, refusal)) = audited.first() {
        report.apply_verdict(Err(refusal.clone()), true)?;
        return Ok(audited.into_iter().map(|(address, _)| address).collect());
    }
    Err(match denied.into_iter().min_by_key(|refusal| refusal.kind != Kind::Metadata) {
        Some(most_severe) => Problem::Refused(most_severe),
        None => Problem::Upstream(format!("{host} has no address")),
    })
}

/// Starts `second` once `first` has failed or is slow. Returns the earlier success, or else the error of `first`.
async fn with_fallback<T, E>(
    first: impl Future<Output = Result<T, E>>,
    second: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let (mut first, mut second) = (pin!(first), pin!(second));
    let outcome = match timeout(CONNECTION_ATTEMPT_DELAY, &mut first).await {
        Ok(outcome) => outcome,
        Err(_still_trying) => tokio::select! {
            outcome = &mut first => outcome,
            outcome = &mut second => return if outcome.is_ok() { outcome } else { first.await },
        },
    };
    if outcome.is_ok() { outcome } else { second.await.or(outcome) }
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<(TcpStream, SocketAddr)> {
    let mut untried = addresses.into_iter().take(ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut last_error = io::ErrorKind::AddrNotAvailable.into();
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(async move {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Ok((stream, address))
            });
        }
        match timeout(CONNECTION_ATTEMPT_DELAY, attempts.join_next()).await {
            Ok(Some(attempt)) => match attempt? {
                Ok(connected) => return Ok(connected),
                Err(error) => last_error = error,
            },
            Ok(None) => return Err(last_error),
            Err(_still_trying) => {}
        }
    }
}
