//! Finds the journal for a command that reads it.

use std::{
    fmt,
    io::{self, Write},
    path::PathBuf,
};

use agent_api::{Printable, Synced};
use agent_journal::USUAL_STATE_DIR;
use anyhow::Result;

use crate::control::{Client, ClientError, Reply, Request};

#[derive(clap::Args)]
pub struct Place {
    /// Read this state folder, or copy of a journal's folder, and ask no daemon [default: the daemon's, or /var/lib/paddock]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
}

impl Place {
    /// `None` if a folder is given, or no daemon runs.
    pub async fn daemon(&self) -> Result<Option<Client>, ClientError> {
        if self.state_dir.is_some() { Ok(None) } else { Client::connect().await }
    }

    pub fn without_daemon(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| USUAL_STATE_DIR.into())
    }

    /// The state folder, once its daemon has stored what it can.
    pub async fn find(&self) -> Result<PathBuf> {
        let Some(mut client) = self.daemon().await? else { return Ok(self.without_daemon()) };
        let Synced { state_dir, fault } = sync(&mut client).await?;
        if let Some(fault) = fault {
            note(format_args!("{}; the latest events are not in the journal", Printable(&fault)));
        }
        Ok(state_dir)
    }
}

pub async fn sync(client: &mut Client) -> Result<Synced, ClientError> {
    match client.ask(&Request::Sync).await? {
        Reply::Synced(synced) => Ok(synced),
        _ => Err(ClientError::Unexpected),
    }
}

pub fn note(text: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "paddock: {text}");
}
