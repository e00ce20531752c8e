//! Asks from inside a sandbox.

use std::{
    ffi::CString,
    path::{Path, PathBuf},
    time::Duration,
};

use agent_api::why::{Answer, Question};
use anyhow::{Context, Result, anyhow};
use tokio::{net::UnixStream, time::timeout};

use super::{Greeting, SOCKET, receive, send};

const ANSWER_BYTES: u64 = 1 << 20;
/// An agent waits this long at each tool call if the daemon hangs.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Call it on the main thread, whose name is the process's.
pub async fn ask(question: &Question) -> Result<Answer> {
    let name = rustix::thread::name()?;
    let answer = timeout(TIMEOUT, exchange(question)).await;
    rustix::thread::set_name(&name)?;
    answer.ok().context("Paddock does not answer")?
}

async fn exchange(question: &Question) -> Result<Answer> {
    let path = socket();
    let mut stream = UnixStream::connect(&path).await.with_context(|| {
        format!("no daemon is running, or this sandbox cannot reach it; cannot connect to {}", path.display())
    })?;
    let challenge =
        receive::<Greeting>(&mut stream, ANSWER_BYTES).await.context("Paddock does not answer")?;
    rustix::thread::set_name(&CString::new(challenge.map_err(|cause| anyhow!(cause))?)?)?;
    send(&mut stream, question).await?;
    let answer = receive::<Result<Answer, String>>(&mut stream, ANSWER_BYTES).await;
    answer.context("Paddock does not answer")?.map_err(|cause| anyhow!(cause))
}

/// A run without the daemon has a socket of its own, in a directory that is named after its cgroup.
fn socket() -> PathBuf {
    let cgroup = agent_dataplane::cgroup_of("self").unwrap_or_default();
    let of_run =
        Path::new(agent_sys::TRUST_DIR).join(cgroup.rsplit('/').next().unwrap_or_default()).join(SOCKET);
    if of_run.exists() { of_run } else { agent_sys::WHY_SOCKET.into() }
}
