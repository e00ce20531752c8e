//! `paddock ask`, which runs inside a sandbox.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use agent_api::{
    Printable, RequestState, Scope, json_line, parse_duration,
    why::{Question, Receipt},
};
use anyhow::{Context, Result};

use super::{
    FAILED,
    grants::{destination, path},
    output,
};
use crate::why;

/// The exit code when `--wait` ends without an answer.
const UNANSWERED: u8 = 3;
const POLL_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("scope"))]
pub struct Options {
    /// Why it is needed, in at most 500 bytes. The operator reads this
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// Ask to connect to this host or address [default: whatever was refused last]
    #[arg(long, group = "scope", value_name = "HOST:PORT", value_parser = destination)]
    allow: Option<String>,
    /// Ask to read this path, and everything below it
    #[arg(long, group = "scope", value_name = "PATH", value_parser = path)]
    read: Option<String>,
    /// Ask to write this path, and everything below it
    #[arg(long, group = "scope", value_name = "PATH", value_parser = path)]
    write: Option<String>,
    /// How long it is needed, from 1s to 1h
    #[arg(long = "for", default_value = "10m", value_name = "AGE", value_parser = parse_duration)]
    duration: Duration,
    /// Wait this long for the answer. Exits 0 if approved, 1 if rejected, 3 if still unanswered
    #[arg(long, value_name = "AGE", num_args = 0..=1, default_missing_value = "10m", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

async fn receipt(question: &Question) -> Result<Receipt> {
    let answer =
        why::ask(question).await.map_err(|error| anyhow::anyhow!("{}", Printable(&format!("{error:#}"))))?;
    answer.request.context("the daemon gave an unexpected answer; it may be another version")
}

pub async fn run(Options { reason, allow, read, write, duration, wait, json }: Options) -> Result<u8> {
    let scope = allow.map(Scope::Allow).or(read.map(Scope::Read)).or(write.map(Scope::Write));
    let (started, question) = (Instant::now(), Question::Ask { scope, seconds: duration.as_secs(), reason });
    let mut latest = receipt(&question).await?;
    if wait.is_some() && !json {
        writeln!(output::stdout(), "{}", Printable(&describe(&latest)))?;
    }
    while latest.state == RequestState::Pending && wait.is_some_and(|wait| started.elapsed() < wait) {
        tokio::time::sleep(POLL_EVERY).await;
        latest = receipt(&Question::StateOf(latest.id)).await?;
    }
    let text = if json { json_line(&latest) } else { Printable(&describe(&latest)).to_string() };
    writeln!(output::stdout(), "{text}")?;
    Ok(match latest.state {
        RequestState::Pending if wait.is_some() => UNANSWERED,
        RequestState::Pending | RequestState::Approved { .. } => 0,
        RequestState::Rejected { .. } => FAILED,
    })
}

fn describe(Receipt { id, scope, state }: &Receipt) -> String {
    match state {
        RequestState::Pending => {
            format!("the request {id} to {scope} waits for an operator to run `paddock approve {id}`")
        }
        RequestState::Approved { until } => format!("approved: this sandbox may {scope} until {until:.0}"),
        RequestState::Rejected { note: None } => "rejected; do not ask for this again".to_owned(),
        RequestState::Rejected { note: Some(note) } => format!("rejected: {note}"),
    }
}
