//! What the launcher says on standard error. A thread writes it, as the command can keep that stream full.

use std::{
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

use crate::model::Event;

/// Bounds the memory that a stalled reader costs.
const MOST_UNWRITTEN: usize = 4096;
const LOOK_EVERY: Duration = Duration::from_millis(2);

static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static WRITER: LazyLock<Sender<String>> = LazyLock::new(|| {
    let (writer, lines) = mpsc::channel::<String>();
    // If it cannot start, the channel closes and `say` does the writing.
    let _ = thread::Builder::new().spawn(move || lines.iter().for_each(|line| write(&line)));
    writer
});

pub fn say(message: impl Display) {
    UNWRITTEN.fetch_add(1, Ordering::SeqCst);
    if let Err(SendError(line)) = WRITER.send(format!("paddock: {message}\n")) {
        write(&line);
    }
}

/// One write, so that the command's own output cannot land inside the line.
fn write(line: &str) {
    // With standard error closed there is nobody to tell.
    let _ = io::stderr().write_all(line.as_bytes());
    UNWRITTEN.fetch_sub(1, Ordering::SeqCst);
}

/// Waits until all that was said is written, or `limit` passes.
pub async fn flush(limit: Duration) {
    let written = async {
        while UNWRITTEN.load(Ordering::SeqCst) > 0 {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    };
    let _ = tokio::time::timeout(limit, written).await;
}

#[derive(Default)]
pub struct Reporter {
    shown: u64,
}

impl Reporter {
    pub fn show(&mut self, event: &Event) {
        if event.is_violation() && UNWRITTEN.load(Ordering::SeqCst) < MOST_UNWRITTEN {
            self.shown += event.count;
            say(event);
        }
    }

    pub fn conclude(&self, violations: u64) {
        if violations > self.shown {
            say(format_args!("{} more violations came too fast to be shown", violations - self.shown));
        }
    }
}
