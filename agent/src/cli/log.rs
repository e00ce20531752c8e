//! The log on standard error.

use std::io::{self, Write};

use tracing::{Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, prelude::*};

pub fn start(level: LevelFilter) {
    subscriber(level, io::stderr).init();
}

fn subscriber<W: Write>(
    level: LevelFilter,
    output: impl Fn() -> W + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    // At debug level aya logs every relocation, and hyper every connection.
    let libraries = ["aya::", "aya_obj", "hyper_util"].map(|target| (target, level.min(LevelFilter::WARN)));
    // A sandbox could make h2 warn once for each frame that it sends.
    let libraries = libraries.into_iter().chain([("h2", LevelFilter::OFF)]);
    let lines = tracing_subscriber::fmt::layer().with_writer(move || Redacting(output()));
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(Targets::new().with_default(level).with_targets(libraries))
}

/// Redacts each line, as an error may quote a sandbox's path or a server's answer. `tracing` writes a line in one call.
struct Redacting<W>(W);

impl<W: Write> Write for Redacting<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut text = String::from_utf8_lossy(line).into_owned();
        agent_api::redact_text(&mut text);
        self.0.write_all(text.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_redacted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (output, token) = (file.reopen().unwrap(), "a1".repeat(18));
        tracing::subscriber::with_default(
            subscriber(LevelFilter::WARN, move || output.try_clone().unwrap()),
            || {
                tracing::warn!("cannot read /ws/ghp_{token} for https://me:{token}@a.test/?key={token}");
            },
        );
        let log = std::fs::read_to_string(file.path()).unwrap();
        assert!(log.ends_with("cannot read /ws/ghp_*** for https://***@a.test/?key=***\n"), "{log}");
    }
}
