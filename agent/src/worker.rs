//! A thread of its own for a sender, so that a slow receiver holds up nothing else.

use std::{
    io,
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::sync::oneshot;

const CLOSE_LIMIT: Duration = Duration::from_secs(2);

pub struct Worker {
    stop: Option<oneshot::Sender<()>>,
    thread: JoinHandle<()>,
}

impl Worker {
    /// `work` is given a channel that closes when it should end.
    pub fn start(
        name: &str,
        work: impl AsyncFnOnce(oneshot::Receiver<()>) + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread =
            thread::Builder::new().name(name.to_owned()).spawn(move || runtime.block_on(work(stopped)))?;
        Ok(Self { stop: Some(stop), thread })
    }

    pub fn close(&mut self, limit: Duration) {
        self.stop = None;
        agent_sys::wait_until(limit, || self.has_stopped());
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }
}

/// Gives the last requests a moment to leave. The next daemon sends those that did not.
impl Drop for Worker {
    fn drop(&mut self) {
        self.close(CLOSE_LIMIT);
    }
}
