//! Answers sandboxes, on a thread of its own. Every local user can connect, so each connection is bounded.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use agent_api::why::Question;
use agent_sys::OnFile;
use anyhow::Result;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{Greeting, SOCKET, answers::Sources, caller::Caller, receive, send};
use crate::{
    events::Reporter,
    grants::Grants,
    reconciler::{Reconciler, Sandbox},
    worker::Worker,
};

const QUESTION_BYTES: u64 = 32 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);
/// Agents make about ten tool calls at once. Each connection takes two descriptors.
const CONNECTIONS_PER_SANDBOX: usize = 16;
const CONNECTIONS: usize = 256;
/// How long a connection counts after its answer, which limits the load that a sandbox can put on the events thread.
const PAUSE: Duration = Duration::from_millis(50);

/// Listens in `directory`, in place of any earlier socket. Only a daemon has `grants`.
pub fn start(
    directory: &Path,
    reconciler: Arc<Reconciler>,
    reporter: Reporter,
    grants: Option<Arc<Grants>>,
) -> Result<Worker> {
    let path = directory.join(SOCKET);
    agent_sys::create_public_directory(directory)?;
    agent_sys::unless_missing(fs::remove_file(&path)).on_file("remove", &path)?;
    let listener = std::os::unix::net::UnixListener::bind(&path).on_file("listen at", &path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666)).on_file("set the permissions of", &path)?;
    listener.set_nonblocking(true)?;
    let server = Server {
        sources: Sources { reconciler, reporter, grants },
        quotas: HashMap::new(),
        all: Arc::new(Semaphore::new(CONNECTIONS)),
    };
    Ok(Worker::start("why", async move |stopped| {
        let Ok(listener) = UnixListener::from_std(listener) else { return };
        tokio::select! {
            () = server.serve(listener) => {}
            _ = stopped => {}
        }
    })?)
}

struct Server {
    sources: Sources,
    /// By sandbox, while it has a connection.
    quotas: HashMap<u64, Weak<Semaphore>>,
    all: Arc<Semaphore>,
}

struct Admitted {
    caller: Caller,
    sandbox: Sandbox,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Server {
    async fn serve(mut self, listener: UnixListener) {
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                sleep(PAUSE).await;
                continue;
            };
            match self.admit(&stream) {
                Ok(admitted) => {
                    let sources = self.sources.clone();
                    tokio::spawn(async move {
                        // The client reports a connection that ends without an answer.
                        let _ = timeout(TIMEOUT, answer(stream, &admitted, &sources)).await;
                        sleep(PAUSE).await;
                    });
                }
                // This does not wait, as the socket's buffer is empty.
                Err(cause) => _ = send(&mut stream, &Greeting::Err(cause.to_owned())).await,
            }
        }
    }

    fn admit(&mut self, stream: &UnixStream) -> Result<Admitted, &'static str> {
        const OUTSIDE: &str = "this process is not in a sandbox; outside one, use `paddock events`";
        const BUSY: &str = "too many questions at once; try again";
        let caller = Caller::of(stream).map_err(|_| OUTSIDE)?;
        let sandbox = caller
            .cgroup()
            .and_then(|cgroup| self.sources.reconciler.sandbox_at(&cgroup).ok()?)
            .ok_or(OUTSIDE)?;
        self.quotas.retain(|_, quota| quota.strong_count() > 0);
        let quota = self.quotas.get(&sandbox.cgroup.id).and_then(Weak::upgrade);
        let quota = quota.unwrap_or_else(|| Arc::new(Semaphore::new(CONNECTIONS_PER_SANDBOX)));
        self.quotas.insert(sandbox.cgroup.id, Arc::downgrade(&quota));
        // Half of the connections are kept for sandboxes that have none.
        let has_one = quota.available_permits() < CONNECTIONS_PER_SANDBOX;
        if has_one && self.all.available_permits() <= CONNECTIONS / 2 {
            return Err(BUSY);
        }
        let [own, of_all] = [quota, Arc::clone(&self.all)].map(|it| it.try_acquire_owned().map_err(|_| BUSY));
        Ok(Admitted { caller, sandbox, _permits: [own?, of_all?] })
    }
}

async fn answer(mut stream: UnixStream, admitted: &Admitted, sources: &Sources) -> std::io::Result<()> {
    let Admitted { caller, sandbox, .. } = admitted;
    send(&mut stream, &Greeting::Ok(caller.challenge.clone())).await?;
    let answer = match receive::<Question>(&mut stream, QUESTION_BYTES).await {
        Err(_) => Err("the question is malformed, too long, or of a newer version".to_owned()),
        Ok(_) if !caller.has_met_challenge() => {
            Err("the process that asks is not the one that connected".to_owned())
        }
        Ok(question) => sources.answer(sandbox, question).await.map_err(|error| format!("{error:#}")),
    };
    send(&mut stream, &answer).await
}
