//! `paddock events`.

use std::io::{self, Write};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::daemon_client;
use crate::{
    control::{Reply, Request},
    model::{Event, Printable, json_line},
};

#[derive(clap::Args)]
pub struct Options {
    /// One JSON object a line
    #[arg(long)]
    json: bool,
    /// Go on printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Only this sandbox: its id, its name, the end of its name, or its container's name or id
    #[arg(long, value_name = "S")]
    sandbox: Option<String>,
    /// Only from then on: a time such as 2026-01-31T12:00:00Z, or an age such as 10m
    #[arg(long, value_name = "T", value_parser = moment)]
    since: Option<Timestamp>,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = |age: SignedDuration| Timestamp::now().checked_sub(age.abs()).ok();
    text.parse()
        .ok()
        .or_else(|| ago(text.parse().ok()?))
        .ok_or("expected a time with its zone, or an age in s, m or h")
}

impl Options {
    fn wants(&self, event: &Event) -> bool {
        self.sandbox.as_ref().is_none_or(|wanted| event.sandbox.is_called(wanted))
            && self.since.is_none_or(|since| event.time >= since)
    }
}

pub async fn run(options: Options) -> Result<()> {
    let mut client = daemon_client().await?;
    client.send(&Request::Events { follow: options.follow }).await?;
    loop {
        match client.receive().await? {
            Reply::Event(event) if !options.wants(&event) => {}
            Reply::Event(event) if options.json => writeln!(io::stdout(), "{}", json_line(&event))?,
            Reply::Event(event) => {
                writeln!(io::stdout(), "{:.3} {} {event}", event.time, Printable(event.sandbox.title()))?
            }
            Reply::Missed(count) => {
                writeln!(io::stderr(), "paddock: {count} events came too fast to be shown")?
            }
            _ => return Ok(()),
        }
    }
}
