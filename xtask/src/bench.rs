//! Runs the benchmarks.

use anyhow::Result;
use xshell::cmd;

use crate::host::{Host, progress};

#[derive(clap::Subcommand)]
pub enum Subject {
    /// Events a second into the journal, and the time for a sandbox's timeline. Fails if a target is missed
    Journal {
        /// The sizes to measure at; ten million events take some 4 GiB in `target`
        #[arg(long, default_value = "1000000,10000000", value_name = "N,N")]
        events: String,
    },
}

pub fn run(host: &Host, subject: Subject) -> Result<()> {
    let Subject::Journal { events } = subject;
    progress("building the benchmark");
    Ok(cmd!(host.sh, "cargo bench --locked -p paddock --bench journal -- --events {events}").run()?)
}
