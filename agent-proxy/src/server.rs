//! Accepts connections, identifies their sandboxes, and admits or rejects them.

use std::{sync::Arc, time::Duration};

use agent_api::ProcessRef;
use agent_common::programs::ProgramTags;
use rustls::pki_types::CertificateDer;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    CallerSource, Error, Identity, Keys, Report, UpstreamProxy,
    admission::Admission,
    dial::{self, Dialer, Resolver},
    limits::{Limits, PENDING_CONNECTIONS, PINNED_TOKENS},
    log_throttle::LogThrottle,
    pins::{self, Clock, Pins},
    problem::Problem,
    rate_limit::RateLimiter,
    roots,
    secret::SecretStore,
    session::Session,
    stream::{Activity, Stream},
};

/// The pause after `accept` fails, which usually means that file descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub struct Proxy<K> {
    pub(super) callers: K,
    pub(super) keys: Arc<Keys>,
    pub(super) limits: Limits,
    pub(super) dialer: Dialer,
    pub(super) pins: Pins,
    pub(super) secrets: SecretStore,
    pub(super) rate_limiter: RateLimiter,
    pub(super) changes: watch::Sender<()>,
    admission: Admission,
    pending: Arc<Semaphore>,
    lingering: Semaphore,
    waiting_rejects: Semaphore,
    unknown_callers: LogThrottle,
    unreported_rejects: LogThrottle,
}

impl<K: CallerSource> Proxy<K> {
    pub fn new(
        keys: Arc<Keys>,
        callers: K,
        upstream_proxy: Option<UpstreamProxy>,
    ) -> Result<Arc<Self>, Error> {
        Self::with(
            keys,
            callers,
            Limits::default(),
            dial::system_resolver(),
            pins::system_clock(),
            roots::of_system(),
            upstream_proxy,
        )
    }

    pub(super) fn with(
        keys: Arc<Keys>,
        callers: K,
        limits: Limits,
        resolver: Resolver,
        clock: Clock,
        mut roots: Vec<CertificateDer<'static>>,
        upstream_proxy: Option<UpstreamProxy>,
    ) -> Result<Arc<Self>, Error> {
        // An operator may have added the proxy's CA to the system's roots. It must not be trusted for upstreams.
        roots.retain(|root| *root != keys.authority.certificate);
        Ok(Arc::new(Self {
            callers,
            pins: Pins::open(keys.directory.clone(), PINNED_TOKENS, clock),
            keys,
            limits,
            dialer: Dialer::new(resolver, roots, limits.connect_timeout, upstream_proxy)?,
            secrets: SecretStore::default(),
            rate_limiter: RateLimiter::new(&limits),
            changes: watch::Sender::new(()),
            admission: Admission::default(),
            pending: Arc::new(Semaphore::new(PENDING_CONNECTIONS)),
            lingering: Semaphore::new(PENDING_CONNECTIONS),
            waiting_rejects: Semaphore::new(limits.waiting_rejects),
            unknown_callers: LogThrottle::default(),
            unreported_rejects: LogThrottle::default(),
        }))
    }

    /// Makes every open connection check itself against the current rules.
    pub fn recheck_connections(&self) {
        self.changes.send_replace(());
    }

    /// Accepts connections forever. Dropping the future stops accepting, and leaves open connections running.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    let Ok(pending_permit) = Arc::clone(&self.pending).acquire_owned().await else { return };
                    tokio::spawn(Arc::clone(&self).receive(client, pending_permit));
                }
                Err(error) => {
                    tracing::warn!("the proxy cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn receive(self: Arc<Self>, mut client: TcpStream, pending_permit: OwnedSemaphorePermit) {
        _ = client.set_nodelay(true);
        let identity = timeout(self.limits.head_timeout, self.callers.identify(&client)).await.ok().flatten();
        let admit = |identity: Identity| (self.admission.admit(identity.sandbox, &self.limits), identity);
        let problem = match identity.map(admit) {
            Some((Ok(mut slot), Identity { original, process, programs, .. })) => {
                (slot.process, slot.programs) = (process, programs);
                drop(pending_permit);
                return Session::run(self, slot, original, client).await;
            }
            Some((Err(problem), identity)) => {
                self.report_reject(identity, &problem, pending_permit).await;
                problem
            }
            None => {
                drop(pending_permit);
                let address =
                    client.peer_addr().map_or("an unknown address".to_owned(), |peer| peer.to_string());
                self.log_unknown_caller(&address);
                Problem::UnknownCaller
            }
        };
        let final_bytes = problem.to_bytes();
        match self.lingering.try_acquire() {
            Ok(_permit) => {
                Stream::new(client, &Activity::new())
                    .close_gracefully(&final_bytes, self.limits.linger_timeout)
                    .await
            }
            // In a flood, connections are not drained before closing. The write does not block, as the socket's
            // buffer is empty.
            Err(_) => _ = client.write_all(&final_bytes).await,
        }
    }

    /// Reports a rejected connection, subject to the rate limit. It holds no slot, so `waiting_rejects` bounds how
    /// many wait.
    async fn report_reject(
        &self,
        identity: Identity,
        problem: &Problem,
        pending_permit: OwnedSemaphorePermit,
    ) {
        let Identity { sandbox, process, .. } = identity;
        if self.rate_limiter.try_acquire(sandbox) {
            return self.report_unread(sandbox, process, problem).await;
        }
        // Other sandboxes' connections must not wait behind this one.
        drop(pending_permit);
        if let Ok(_place) = self.waiting_rejects.try_acquire() {
            self.rate_limiter.acquire(sandbox).await;
            self.report_unread(sandbox, process, problem).await;
        } else if let Some(count) = self.unreported_rejects.add(Instant::now()) {
            tracing::warn!(
                "the proxy rejected {count} connection(s) without recording an event, the last from sandbox {sandbox}"
            );
        }
    }

    /// Logs a connection from an unknown caller. An event needs a sandbox, so the log is the only trace.
    pub(super) fn log_unknown_caller(&self, source: &str) {
        if let Some(count) = self.unknown_callers.add(Instant::now()) {
            tracing::warn!("the proxy refused {count} unknown caller(s), the last from {source}");
        }
    }

    /// Reports a request that was refused before its target was known.
    pub(super) async fn report_unread(
        &self,
        sandbox: u64,
        process: Option<Arc<ProcessRef>>,
        problem: &Problem,
    ) {
        if let Some(caller) = self.callers.caller(sandbox, ProgramTags::NONE).await {
            let mut report = Report::new(caller.sandbox, process);
            report.fail(problem);
            self.callers.report(report).await;
        }
    }
}
