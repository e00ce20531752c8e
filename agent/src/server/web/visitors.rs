//! Tells whether a connection comes from a sandbox. The kernel lets one through in audit mode, where its
//! policy lists this address, and by way of the proxy.

use std::{collections::HashMap, fs, io, net::SocketAddr, path::Path, sync::Arc};

use agent_sys::{self, SocketOwner};
use tokio::sync::{Mutex, OnceCell};

use crate::server::Services;
use agent_dataplane::{CgroupTree, Cgroups};

const REMEMBERED_CGROUPS: usize = 1024;

enum Socket {
    /// The daemon connects to itself only as the proxy.
    Own,
    InCgroup(String),
}

/// One connection.
pub struct Visitor {
    own: SocketAddr,
    peer: SocketAddr,
    socket: OnceCell<Option<Socket>>,
}

impl Visitor {
    pub fn new(own: SocketAddr, peer: SocketAddr) -> Self {
        Self { own, peer, socket: OnceCell::new() }
    }
}

pub struct Visitors {
    services: Arc<Services>,
    /// Its lock keeps a crowd of connections to one thread.
    finder: Arc<Mutex<Finder>>,
}

impl Visitors {
    pub fn new(cgroups: Cgroups, services: Arc<Services>) -> Self {
        Self { services, finder: Arc::new(Mutex::new(Finder { cgroups, paths: HashMap::new() })) }
    }

    /// False for a caller that cannot be placed, such as another machine; the token alone admits that.
    /// The kernel is asked each time, as a reload may have made a sandbox of the cgroup.
    pub async fn is_sandbox(&self, visitor: &Visitor) -> bool {
        let (own, peer) = (visitor.own, visitor.peer);
        let find = async || {
            let mut finder = Arc::clone(&self.finder).lock_owned().await;
            let found = tokio::task::spawn_blocking(move || finder.socket(own, peer)).await.ok()?;
            found.inspect_err(|error| tracing::debug!("cannot place the caller at {peer}: {error}")).ok()
        };
        match visitor.socket.get_or_init(find).await {
            Some(Socket::Own) => true,
            Some(Socket::InCgroup(path)) => {
                let path = path.clone();
                self.services.blocking(move |it| Ok(it.reconciler.is_sandboxed(&path))).await.unwrap_or(true)
            }
            None => false,
        }
    }
}

struct Finder {
    cgroups: Cgroups,
    /// A cgroup cannot be renamed, and its id is not used again.
    paths: HashMap<u64, String>,
}

impl Finder {
    fn socket(&mut self, own: SocketAddr, peer: SocketAddr) -> io::Result<Socket> {
        let SocketOwner { cgroup, inode } = agent_sys::owner_of_peer(own, peer)
            .map_err(|error| io::Error::other(format!("sock_diag does not find its socket ({error})")))?;
        if is_own_socket(inode)? { Ok(Socket::Own) } else { self.path(cgroup).map(Socket::InCgroup) }
    }

    fn path(&mut self, id: u64) -> io::Result<String> {
        if let Some(path) = self.paths.get(&id) {
            return Ok(path.clone());
        }
        let all = self.cgroups.get("").map_err(io::Error::other)?.map(|root| self.cgroups.tree(&root));
        let found = all.into_iter().flatten().find(|cgroup| cgroup.id == id);
        let path = found.ok_or_else(|| io::Error::other("its cgroup is gone"))?.path;
        let path = if path.is_empty() { "/".to_owned() } else { path };
        if self.paths.len() >= REMEMBERED_CGROUPS {
            self.paths.clear();
        }
        self.paths.insert(id, path.clone());
        Ok(path)
    }
}

fn is_own_socket(inode: u32) -> io::Result<bool> {
    let name = format!("socket:[{inode}]");
    for descriptor in fs::read_dir("/proc/self/fd")? {
        match fs::read_link(descriptor?.path()) {
            Ok(target) if target == Path::new(&name) => return Ok(true),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}
