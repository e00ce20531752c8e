//! Runs a process with limits on its time and its output, and leaves none of its process group behind.

use std::{io, pin::pin, process::ExitStatus, time::Duration};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Child,
    time::timeout,
};

/// How much of the end of standard error is kept.
const STDERR_BYTES: usize = 16 << 10;
/// How long the pipes are read after the exit. A daemon that the program has started may keep them open.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("failed ({0})")]
    Status(ExitStatus),
    #[error("did not finish within {0:?}")]
    Timeout(Duration),
    #[error("printed more than {0} bytes")]
    Long(usize),
    #[error("could not be read: {0}")]
    Io(#[from] io::Error),
}

/// A child that leads a process group, with pipes as its standard output and error. Dropping it kills the group.
pub struct Process {
    child: Child,
    group: Option<Pid>,
}

impl Drop for Process {
    fn drop(&mut self) {
        // It fails if the group is already empty.
        let _ = self.group.map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl Process {
    pub fn new(child: Child) -> Self {
        Self { group: child.id().and_then(|id| Pid::from_raw(id.cast_signed())), child }
    }

    /// Returns its standard output if it succeeds, and in any case the end of its standard error.
    pub async fn finish(mut self, time: Duration, bytes: usize) -> (Result<Vec<u8>, Failure>, Vec<u8>) {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let pipes = self.child.stdout.take().zip(self.child.stderr.take());
        let run = async {
            let (stdout, stderr) = pipes.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
            let mut reading = pin!(async {
                tokio::try_join!(read_at_most(stdout, bytes, &mut output), read_end(stderr, &mut errors))
            });
            let status = tokio::select! {
                read = &mut reading => read.map(|_| self.child.wait())?.await?,
                status = self.child.wait() => {
                    timeout(DRAIN_TIMEOUT, reading).await.ok().transpose()?;
                    status?
                }
            };
            if status.success() { Ok(()) } else { Err(Failure::Status(status)) }
        };
        let outcome = timeout(time, run).await.unwrap_or(Err(Failure::Timeout(time)));
        (outcome.map(|()| output), errors)
    }
}

async fn read_at_most(pipe: impl AsyncRead + Unpin, limit: usize, read: &mut Vec<u8>) -> Result<(), Failure> {
    let mut pipe = pipe.take(limit as u64 + 1);
    while pipe.read_buf(read).await? > 0 {}
    if read.len() > limit { Err(Failure::Long(limit)) } else { Ok(()) }
}

async fn read_end(mut pipe: impl AsyncRead + Unpin, end: &mut Vec<u8>) -> Result<(), Failure> {
    while pipe.read_buf(end).await? > 0 {
        end.drain(..end.len().saturating_sub(STDERR_BYTES));
    }
    Ok(())
}
