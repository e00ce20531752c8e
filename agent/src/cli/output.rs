//! A command's standard streams. A reader that has seen enough, as `head` does, is no error and changes no exit code.
//!
//! SIGPIPE stays ignored: it would cut a command's work short, and the daemon and `run` must outlive their readers.

use std::io::{self, ErrorKind, Write};

pub fn stdout() -> impl Write {
    Quiet(io::stdout())
}

pub fn stderr() -> impl Write {
    Quiet(io::stderr())
}

/// For a command that prints without end, and so uses the plain stream and stops at its error.
pub fn has_reader_left(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// Discards what nobody reads any more.
struct Quiet<W>(W);

fn unless_unread<T>(outcome: io::Result<T>, instead: T) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(instead) } else { Err(error) })
}

impl<W: Write> Write for Quiet<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_unread(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_unread(self.0.flush(), ())
    }
}
