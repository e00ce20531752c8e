//! The launcher's messages on standard error. A separate thread writes them, as the command can keep that stream full.

use std::{
    collections::VecDeque,
    fmt::Display,
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, SendError, Sender},
    },
    thread,
    time::Duration,
};

use agent_api::{Event, Printable};
use agent_common::violation::Severity;
use rustix::termios::{LocalModes, tcgetattr};

/// Bounds the memory that a stalled reader costs.
const MAX_UNWRITTEN: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static WRITER: LazyLock<Sender<String>> = LazyLock::new(|| {
    let (writer, lines) = mpsc::channel::<String>();
    // If it cannot start, the channel closes and `notice` does the writing.
    let _ = thread::Builder::new().spawn(move || lines.iter().for_each(|line| write(&line)));
    writer
});

pub fn notice(message: impl Display) {
    UNWRITTEN.fetch_add(1, Ordering::SeqCst);
    if let Err(SendError(line)) = WRITER.send(format!("paddock: {message}\n")) {
        write(&line);
    }
}

/// One write, so that the command's own output cannot land inside the line.
fn write(line: &str) {
    // If standard error is closed, there is nowhere to report the failure.
    let _ = io::stderr().write_all(line.as_bytes());
    UNWRITTEN.fetch_sub(1, Ordering::SeqCst);
}

/// Waits until every queued message is written, or `limit` passes.
pub async fn flush(limit: Duration) {
    let written = async {
        while UNWRITTEN.load(Ordering::SeqCst) > 0 {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let _ = tokio::time::timeout(limit, written).await;
}

/// Warns about files that the run left behind and that no rule could have prevented.
pub fn list_leftovers(leftovers: &[String]) {
    const MAX_LISTED: usize = 50;
    leftovers
        .iter()
        .take(MAX_LISTED)
        .for_each(|leftover| notice(format_args!("check before use: {}", Printable(leftover))));
    if let Some(more @ 1..) = leftovers.len().checked_sub(MAX_LISTED) {
        notice(format_args!("check before use: {more} more such paths"));
    }
}

#[derive(Default)]
pub struct Reporter {
    /// The number of violations that were shown or held back.
    seen: u64,
    /// The latest violations of severity `noise`. Programs work without what they only probe for, so these are shown
    /// only if the command fails.
    held_back: VecDeque<String>,
    /// Violations that wait for a full-screen program to leave the terminal, as they would garble its display.
    deferred: Vec<String>,
}

/// Whether standard error is a terminal in raw mode. A shell's line editor leaves signals on, and so is not.
fn is_terminal_raw() -> bool {
    tcgetattr(io::stderr())
        .is_ok_and(|terminal| !terminal.local_modes.intersects(LocalModes::ICANON | LocalModes::ISIG))
}

impl Reporter {
    pub fn show(&mut self, event: &Event) {
        const MAX_HELD_BACK: usize = 10;
        if !event.is_violation() || UNWRITTEN.load(Ordering::SeqCst) + self.deferred.len() >= MAX_UNWRITTEN {
            return;
        }
        self.seen += event.count;
        if event.severity != Severity::Noise {
            self.deferred.push(event.to_string());
            if !is_terminal_raw() {
                self.deferred.drain(..).for_each(notice);
            }
            return;
        }
        if self.held_back.len() == MAX_HELD_BACK {
            self.held_back.pop_front();
        }
        self.held_back.push_back(event.to_string());
    }

    pub fn finish(&self, violations: u64, has_succeeded: bool) {
        self.deferred.iter().for_each(notice);
        self.held_back.iter().filter(|_| !has_succeeded).for_each(notice);
        if violations > self.seen {
            notice(format_args!("{} more violations came too fast to be shown", violations - self.seen));
        }
    }
}
