//! `paddock unload`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

use crate::{
    control::{Client, ClientError, Request},
    daemon::Lock,
    enforcer,
    kernel::Requirement,
};

/// A daemon that is still starting cannot be asked to stop until it has loaded its programs.
const STOP_LIMIT: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub async fn run() -> Result<()> {
    Requirement::Root.check()?;
    let _lock = stop_daemon().await?;
    match enforcer::unload()? {
        0 => writeln!(io::stdout(), "nothing was loaded")?,
        programs => writeln!(io::stdout(), "unloaded {programs} programs; nothing is confined any more")?,
    }
    Ok(())
}

/// A daemon without its programs would have nothing true to report.
async fn stop_daemon() -> Result<Lock> {
    let deadline = Instant::now() + STOP_LIMIT;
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
        sleep(RETRY_AFTER).await;
    }
    bail!("the daemon does not stop; end it, and run this again")
}
