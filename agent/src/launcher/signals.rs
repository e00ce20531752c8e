//! The signals that the launcher catches, so that none ends or stops it with the sandbox left as it is.

use std::io;

use agent_sys::{self, Arrival, SignalQueue};
use rustix::process::Signal;

/// As shells report it.
pub const KILLED_BY_SIGNAL: i32 = 128;
const ENDING: [Signal; 6] =
    [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2];
pub const STOPPING: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];

pub struct Signals(pub SignalQueue);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let queue = SignalQueue::new()?;
        heeded(&ENDING).try_for_each(|signal| queue.catch(signal))?;
        Ok(Self(queue))
    }

    /// For as long as there is a sandbox to freeze.
    pub fn catch_stops(&self) -> io::Result<()> {
        heeded(&STOPPING).chain([Signal::CONT]).try_for_each(|signal| self.0.catch(signal))
    }

    pub fn release_stops(&self) -> io::Result<()> {
        heeded(&STOPPING).try_for_each(|signal| self.0.release(signal))
    }

    /// The exit code, if a signal has come that would have ended the launcher.
    pub fn interruption(&self) -> Option<u8> {
        std::iter::from_fn(|| self.0.take()).find_map(exit_code)
    }

    /// Waits for such a signal.
    pub async fn interrupted(&self) -> io::Result<u8> {
        loop {
            if let Some(code) = exit_code(self.0.next().await?) {
                return Ok(code);
            }
        }
    }
}

/// A handler would end the ignoring, for the command too.
fn heeded(signals: &[Signal]) -> impl Iterator<Item = Signal> {
    signals.iter().copied().filter(|&signal| !agent_sys::is_ignored(signal))
}

fn exit_code(Arrival { signal, .. }: Arrival) -> Option<u8> {
    ENDING.contains(&signal).then(|| (KILLED_BY_SIGNAL + signal.as_raw()) as u8)
}
