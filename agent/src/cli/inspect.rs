//! `paddock inspect`.

use std::{
    io::{self, Write},
    time::Duration,
};

use agent_api::{FindingSeverity, Inspection, Printable, json_line, parse_duration};
use anyhow::{Context, Result};
use tokio::time::timeout;

use super::{BAD_INPUT, FAILED, daemon_client, labels::Labels, output};
use crate::control::{ClientError, Reply, Request};

const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// The sandbox's or its container's id or name [default: every sandbox that has a process]
    sandbox: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Exit 1 if there is a finding of this severity or higher
    #[arg(long, default_value = "warning", value_name = "SEVERITY", value_parser = super::one_of::<FindingSeverity>(FindingSeverity::ALL.map(FindingSeverity::name)))]
    fail_on: FindingSeverity,
    /// Skip this check; repeatable
    #[arg(long, value_name = "CHECK", value_parser = clap::builder::PossibleValuesParser::new(crate::inspection::CHECKS.iter().map(|check| check.0)))]
    skip: Vec<String>,
    /// Report a sandbox that has been running for longer than this, such as 90m [default: the daemon's --max-age]
    #[arg(long, value_name = "AGE", value_parser = parse_duration)]
    max_age: Option<Duration>,
}

pub async fn run(options: Options) -> Result<u8> {
    let mut inspections = Vec::new();
    for sandbox in options.labels.names(options.sandbox).await? {
        let request = Request::Inspect { sandbox, max_age: options.max_age };
        let reply = timeout(REPLY_TIMEOUT, daemon_client().await?.ask(&request)).await;
        let Reply::Inspected(found) = reply.ok().context("timed out reading a process of the sandbox")??
        else {
            return Err(ClientError::Unexpected.into());
        };
        inspections.extend(found);
    }
    for inspection in &mut inspections {
        inspection.findings.retain(|finding| !options.skip.contains(&finding.check));
    }
    let out = &mut output::stdout();
    match &inspections[..] {
        _ if options.json => writeln!(out, "{}", json_line(&inspections))?,
        [] => writeln!(out, "no sandbox is running")?,
        all => all.iter().try_for_each(|inspection| print(out, inspection))?,
    }
    let mut findings = inspections.iter().flat_map(|inspection| &inspection.findings);
    Ok(if findings.any(|finding| finding.severity >= options.fail_on) {
        FAILED
    } else if inspections.iter().any(|inspection| !inspection.unchecked.is_empty()) {
        // A CI pipeline must not pass when some checks could not run.
        BAD_INPUT
    } else {
        0
    })
}

fn print(out: &mut impl Write, inspection: &Inspection) -> io::Result<()> {
    let sandbox = &inspection.sandbox;
    writeln!(out, "{} (id {}, policy {})", Printable(&sandbox.title()), sandbox.id, sandbox.policy)?;
    for finding in &inspection.findings {
        writeln!(out, "  {:<8} {}: {}", finding.severity.name(), finding.check, Printable(&finding.detail))?;
        writeln!(out, "           Remedy: {}", Printable(&finding.remedy))?;
    }
    inspection.unchecked.iter().try_for_each(|what| writeln!(out, "  NOT CHECKED: {}", Printable(what)))
}
