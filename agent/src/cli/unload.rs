//! `paddock unload`.

use std::{io::Write, path::Path, time::Duration};

use agent_api::Printable;
use agent_dataplane::{Missing, Pins, Requirement};
use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

use super::output;
use crate::{
    control::{Client, ClientError, Request},
    daemon::Lock,
    pod_gate::Installation,
    sources::expected_policies::Locations,
};

/// A daemon that is still starting cannot be asked to stop until it has loaded its programs.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// This process cannot see its node's programs. It would miss them, or remove another system's.
#[derive(Debug, thiserror::Error)]
#[error("cannot unload from here: {0}")]
pub struct OutOfReach(Missing);

fn check_requirements() -> Result<()> {
    Requirement::Root.check()?;
    Ok(Missing::check_own_pins().map_err(OutOfReach)?)
}

pub async fn run(nri_plugin_dir: &Path) -> Result<()> {
    check_requirements()?;
    let _lock = stop_daemon().await?;
    Locations { is_unloaded: true, ..Locations::read() }.publish();
    if let Some(gate) = Installation::find(nri_plugin_dir) {
        gate.remove()?;
        writeln!(output::stdout(), "removed the gate from {}", nri_plugin_dir.display())?;
    }
    match agent_dataplane::unload()? {
        0 => writeln!(output::stdout(), "nothing was loaded")?,
        programs => writeln!(output::stdout(), "unloaded {programs} programs; nothing is confined any more")?,
    }
    Ok(())
}

pub async fn preview(nri_plugin_dir: &Path) -> Result<()> {
    check_requirements()?;
    let (sets, out) = (Pins::sets(), &mut output::stdout());
    if let Some(mut client) = Client::connect().await? {
        let status = client.status().await?;
        writeln!(out, "would stop the daemon")?;
        for sandbox in status.sandboxes.iter().map(|entry| &entry.sandbox) {
            writeln!(out, "would release {} from policy {}", Printable(&sandbox.title()), sandbox.policy)?;
        }
    } else if sets.is_empty() {
        writeln!(out, "nothing is loaded")?;
    }
    if Installation::find(nri_plugin_dir).is_some() {
        writeln!(out, "would remove the gate from {}", nri_plugin_dir.display())?;
    }
    for set in sets {
        writeln!(out, "would unload the {} programs of {}", set.program_ids().len(), set.name())?;
    }
    Ok(())
}

/// Stops the daemon and takes its lock. Without its programs it could report nothing accurate.
async fn stop_daemon() -> Result<Lock> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(lock) = Lock::take()? {
            return Ok(lock);
        }
        if let Some(mut client) = Client::connect().await? {
            match client.ask(&Request::Stop).await {
                Ok(_) | Err(ClientError::Gone) => {}
                Err(error) => return Err(error.into()),
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
    bail!("the daemon did not stop. Remedy: kill it, and run this command again")
}
