//! Runs the proxy for a supervisor. It gets a thread of its own, so that neither holds up the other's work.

mod keeper;
mod rules;
mod variables;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use tokio::sync::mpsc;

use self::keeper::Channel;
pub use self::{
    keeper::Ask,
    rules::{PolicyRules, unreadable_secrets},
    variables::Variables,
};
use agent_proxy::{self, Keys, Proxy};

/// Past this, requests wait for the supervisor.
const QUEUED: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the proxy cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("cannot start the proxy: {0}")]
    Thread(#[from] io::Error),
    #[error(transparent)]
    Proxy(#[from] agent_proxy::Error),
}

pub struct Gateway {
    keys: Arc<Keys>,
    proxy: Arc<Proxy<Channel>>,
    pub addresses: Vec<SocketAddr>,
    /// Where sandboxes find the CA's certificate.
    trust: PathBuf,
    pub asks: mpsc::Receiver<Ask>,
}

impl Gateway {
    /// With no folder for them, the keys last as long as this process.
    pub fn start(addresses: &[SocketAddr], keys: Option<&Path>, trust: PathBuf) -> Result<Self, Error> {
        let listen = |&address: &SocketAddr| {
            agent_sys::listen_keeping_syns(address).map_err(|cause| Error::Listen(address, cause))
        };
        let listeners = addresses.iter().map(listen).collect::<Result<Vec<_>, _>>()?;
        let addresses = listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?;
        let keys = Arc::new(keys.map_or_else(Keys::ephemeral, Keys::open)?);
        keys.publish(&trust)?;

        let (channel, asks) = mpsc::channel(QUEUED);
        let proxy = Proxy::new(Arc::clone(&keys), Channel(channel))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for listener in listeners {
            let _inside = runtime.enter();
            runtime.spawn(Arc::clone(&proxy).serve(tokio::net::TcpListener::from_std(listener)?));
        }
        thread::Builder::new()
            .name("proxy".to_owned())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(Self { keys, proxy, addresses, trust, asks })
    }

    /// Ends the open connections that the policies now refuse.
    pub fn judge_again(&self) {
        self.proxy.judge_again();
    }
}
