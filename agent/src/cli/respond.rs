//! `freeze`, `isolate`, `kill` and `release`.

use std::io::Write;

use agent_api::{Printable, Response};
use anyhow::Result;

use super::{daemon_client, journal_location::notice, labels::Labels, output};
use crate::control::{ClientError, Reply, Request, ResponseOutcome, ResponseRequest};

#[derive(clap::Args)]
pub struct Options {
    /// The sandbox: its id, its name or the end of its name, or its container's name or id. Without it, the command
    /// applies to every sandbox that --label matches
    #[arg(required_unless_present = "label")]
    sandbox: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// A comment to record in the journal, such as the reason
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

/// A failure for one sandbox does not keep the response from the others.
pub async fn run(response: Response, Options { sandbox, labels, note }: Options) -> Result<()> {
    let mut outcome = Ok(());
    for sandbox in labels.names(sandbox).await?.into_iter().flatten() {
        if let Err(error) = respond(response, sandbox, note.clone()).await
            && let Err(earlier) = std::mem::replace(&mut outcome, Err(error))
        {
            notice(format_args!("{earlier:#}"));
        }
    }
    outcome
}

/// Who runs this command, for the journal.
pub fn operator_name() -> String {
    std::env::var("SUDO_USER").map_or_else(|_| "root".to_owned(), |user| format!("{user}, through sudo"))
}

async fn respond(response: Response, sandbox: String, note: Option<String>) -> Result<()> {
    let order = ResponseRequest { response, sandbox, by: operator_name(), note };
    let Reply::Responded(responded) = daemon_client().await?.ask(&Request::Respond(order)).await? else {
        return Err(ClientError::Unexpected.into());
    };
    let ResponseOutcome { sandbox, has_changed, fault } = *responded;
    let outcome = match (response, has_changed) {
        (Response::Freeze, true) => "is frozen",
        (Response::Freeze, false) => "was frozen already",
        (Response::Isolate, true) => "is isolated",
        (Response::Isolate, false) => "was isolated already",
        (Response::Kill, true) => "was killed",
        (Response::Kill, false) => "has no process",
        (Response::Release, true) => "is released",
        (Response::Release, false) => "was neither frozen nor isolated",
    };
    writeln!(output::stdout(), "{} {outcome}", Printable(&sandbox.title()))?;
    if let Some(fault) = fault.filter(|_| has_changed) {
        notice(format_args!("this response is not in the journal yet: {}", Printable(&fault)));
    }
    Ok(())
}
