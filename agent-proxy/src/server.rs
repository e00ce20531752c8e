//! Accepts connections, finds out whose they are, and admits them or turns them away.

use std::{sync::Arc, time::Duration};

use rustls::pki_types::CertificateDer;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Error, Keeper, Keys, Report,
    admission::Admission,
    dial::{self, Dialer, Resolver},
    limits::{ARRIVALS, Limits, PINNED_TOKENS},
    pace::Pacer,
    pins::{self, Clock, Pins},
    problem::Problem,
    roots,
    secret::Vault,
    session::Session,
    stream::{Activity, Stream},
    tally::Tally,
};

/// After a failure to accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub struct Proxy<K> {
    pub(super) keeper: K,
    pub(super) keys: Arc<Keys>,
    pub(super) limits: Limits,
    pub(super) dialer: Dialer,
    pub(super) pins: Pins,
    pub(super) vault: Vault,
    pub(super) pacer: Pacer,
    pub(super) changes: watch::Sender<()>,
    admission: Admission,
    arrivals: Arc<Semaphore>,
    partings: Semaphore,
    waiting_rejects: Semaphore,
    strangers: Tally,
    unreported_rejects: Tally,
}

impl<K: Keeper> Proxy<K> {
    pub fn new(keys: Arc<Keys>, keeper: K) -> Result<Arc<Self>, Error> {
        Self::with(
            keys,
            keeper,
            Limits::default(),
            dial::system_resolver(),
            pins::system_clock(),
            roots::of_system(),
        )
    }

    pub(super) fn with(
        keys: Arc<Keys>,
        keeper: K,
        limits: Limits,
        resolver: Resolver,
        clock: Clock,
        mut roots: Vec<CertificateDer<'static>>,
    ) -> Result<Arc<Self>, Error> {
        // An operator may have put the CA among the system's roots. It vouches for no upstream.
        roots.retain(|root| *root != keys.authority.certificate);
        Ok(Arc::new(Self {
            keeper,
            pins: Pins::open(keys.folder.clone(), PINNED_TOKENS, clock),
            keys,
            limits,
            dialer: Dialer::new(resolver, roots, limits.connect_time)?,
            vault: Vault::default(),
            pacer: Pacer::new(&limits),
            changes: watch::Sender::new(()),
            admission: Admission::default(),
            arrivals: Arc::new(Semaphore::new(ARRIVALS)),
            partings: Semaphore::new(ARRIVALS),
            waiting_rejects: Semaphore::new(limits.waiting_rejects),
            strangers: Tally::default(),
            unreported_rejects: Tally::default(),
        }))
    }

    /// Has each open connection ask for its rules again.
    pub fn judge_again(&self) {
        self.changes.send_replace(());
    }

    /// Never returns. Dropping it stops accepting, and leaves open connections to run on.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    let Ok(arrival) = Arc::clone(&self.arrivals).acquire_owned().await else { return };
                    tokio::spawn(Arc::clone(&self).receive(client, arrival));
                }
                Err(error) => {
                    tracing::warn!("the proxy cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn receive(self: Arc<Self>, mut client: TcpStream, arrival: OwnedSemaphorePermit) {
        _ = client.set_nodelay(true);
        let sandbox = timeout(self.limits.head_time, self.keeper.identify(&client)).await.ok().flatten();
        let problem = match sandbox.map(|sandbox| (sandbox, self.admission.admit(sandbox, &self.limits))) {
            Some((_, Ok(seat))) => {
                drop(arrival);
                return Session::run(self, seat, client).await;
            }
            Some((sandbox, Err(problem))) => {
                self.report_reject(sandbox, &problem, arrival).await;
                problem
            }
            None => {
                drop(arrival);
                let address = client.peer_addr().map_or("a lost address".to_owned(), |peer| peer.to_string());
                self.log_stranger(&address);
                Problem::Stranger
            }
        };
        let last_words = problem.written_out();
        match self.partings.try_acquire() {
            Ok(_parting) => {
                Stream::new(client, &Activity::new()).part(&last_words, self.limits.parting_time).await
            }
            // A flood gets no time to read its answers. An empty socket takes them without a wait.
            Err(_) => _ = client.write_all(&last_words).await,
        }
    }

    /// Such a connection has no seat, so nothing else bounds how many wait for a turn.
    async fn report_reject(&self, sandbox: u64, problem: &Problem, arrival: OwnedSemaphorePermit) {
        if self.pacer.take_free_turn(sandbox) {
            return self.report_unread(sandbox, problem).await;
        }
        // Other sandboxes' connections must not wait behind this one.
        drop(arrival);
        if let Ok(_place) = self.waiting_rejects.try_acquire() {
            self.pacer.wait_for_turn(sandbox).await;
            self.report_unread(sandbox, problem).await;
        } else if let Some(count) = self.unreported_rejects.add(Instant::now()) {
            tracing::warn!(
                "the proxy turned away {count} connection(s) with no event, the last from sandbox {sandbox}"
            );
        }
    }

    /// An event needs a sandbox, so the log is the only trace.
    pub(super) fn log_stranger(&self, source: &str) {
        if let Some(count) = self.strangers.add(Instant::now()) {
            tracing::warn!("the proxy refused {count} unknown caller(s), the last from {source}");
        }
    }

    /// Reports a request that was refused before its target was known.
    pub(super) async fn report_unread(&self, sandbox: u64, problem: &Problem) {
        if let Some(caller) = self.keeper.caller(sandbox).await {
            let mut report = Report::new(caller.sandbox);
            report.fail(problem);
            self.keeper.report(report).await;
        }
    }
}
