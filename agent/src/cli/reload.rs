//! `paddock reload`.

use std::io::Write;

use agent_api::Printable;
use anyhow::Result;

use super::{daemon_client, output};
use crate::control::{Reply, Request};

pub async fn run() -> Result<()> {
    daemon_client().await?.ask(&Request::Reload).await?;
    writeln!(output::stdout(), "reloaded")?;
    // The files are compared here, as a daemon in a pod cannot see them.
    let runs = async { daemon_client().await.ok()?.ask(&Request::FilesOfRuns).await.ok() }.await;
    let Some(Reply::FilesOfRuns(runs)) = runs else { return Ok(()) };
    for (run, file) in runs.iter().filter(|(_, file)| file.has_changed()) {
        writeln!(
            output::stdout(),
            "{} has changed, but the run {} keeps the policy that it started with; start it again to apply the change, \
             or widen it for a while with `paddock grant`",
            Printable(&file.path),
            Printable(run)
        )?;
    }
    Ok(())
}
