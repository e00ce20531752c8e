//! Accepts connections, finds out whose they are, and admits them or turns them away.

use std::{sync::Arc, time::Duration};

use rustls::pki_types::CertificateDer;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{
    Error, Keeper, Keys, Report,
    admission::{Admission, Seat},
    dial::{self, Dialer, Resolver},
    limits::{ARRIVALS, Limits},
    problem::Problem,
    roots,
    secret::Vault,
    session::Session,
    stream::{Activity, Stream},
    token::Pins,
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
    admission: Admission,
    arrivals: Arc<Semaphore>,
    partings: Semaphore,
}

impl<K: Keeper> Proxy<K> {
    pub fn new(keys: Arc<Keys>, keeper: K) -> Result<Arc<Self>, Error> {
        Self::with(keys, keeper, Limits::default(), dial::system_resolver(), roots::of_system())
    }

    pub(super) fn with(
        keys: Arc<Keys>,
        keeper: K,
        limits: Limits,
        resolver: Resolver,
        mut roots: Vec<CertificateDer<'static>>,
    ) -> Result<Arc<Self>, Error> {
        // An operator may have put the CA among the system's roots. It vouches for no upstream.
        roots.retain(|root| *root != keys.authority.certificate);
        Ok(Arc::new(Self {
            keeper,
            keys,
            limits,
            dialer: Dialer::new(resolver, roots, limits.connect_time)?,
            pins: Pins::default(),
            vault: Vault::default(),
            admission: Admission::default(),
            arrivals: Arc::new(Semaphore::new(ARRIVALS)),
            partings: Semaphore::new(ARRIVALS),
        }))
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
        let admitted = self.admit(&client).await;
        drop(arrival);
        let last_words = match admitted {
            Ok(seat) => return Session::run(self, seat, client).await,
            Err(problem) => problem.written_out(),
        };
        match self.partings.try_acquire() {
            Ok(_parting) => {
                Stream::new(client, &Activity::new()).part(&last_words, self.limits.parting_time).await
            }
            // A flood gets no time to read its answers. An empty socket takes them without a wait.
            Err(_) => _ = client.write_all(&last_words).await,
        }
    }

    async fn admit(&self, client: &TcpStream) -> Result<Seat, Problem> {
        let sandbox = timeout(self.limits.head_time, self.keeper.identify(client)).await;
        let sandbox = sandbox.ok().flatten().ok_or(Problem::Stranger)?;
        let seat = self.admission.admit(sandbox, &self.limits);
        if let Err(problem) = &seat {
            self.report_unread(sandbox, problem).await;
        }
        seat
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
