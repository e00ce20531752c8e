//! `grant`, `grants` and `revoke`, and `requests`, `approve` and `reject`.

use std::{io::Write, time::Duration};

use agent_api::{AccessRequest, GrantStatus, Printable, Scope, json_line, parse_grant_duration};
use agent_policy::{Destination, PathPattern};
use anyhow::Result;
use jiff::SignedDuration;

use super::{daemon_client, journal_location::notice, labels::Labels, output, respond::operator_name};
use crate::{
    control::{ClientError, GrantOrder, Reply, Request},
    grants::{Change, Operator},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("scopes").required(true).multiple(true))]
pub struct GrantOptions {
    /// The sandbox: its id, its name or the end of its name, or its container's name or id. Without it, the command
    /// applies to every sandbox that --label matches
    #[arg(required_unless_present = "label")]
    sandbox: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// Allow connections to this host, address or prefix, optionally on one port or range. May be repeated
    #[arg(long, group = "scopes", value_name = "HOST[:PORT]", value_parser = destination)]
    allow: Vec<String>,
    /// Allow reading this path, as the sandbox sees it, and everything below it but secrets. May be repeated
    #[arg(long, group = "scopes", value_name = "PATH", value_parser = path)]
    read: Vec<String>,
    /// Allow writing there too. May be repeated
    #[arg(long, group = "scopes", value_name = "PATH", value_parser = path)]
    write: Vec<String>,
    /// How long the grant lasts, from 1s to 24h
    #[arg(long = "for", default_value = "10m", value_name = "AGE", value_parser = parse_grant_duration)]
    duration: Duration,
    #[command(flatten)]
    note: Note,
}

#[derive(clap::Args)]
pub struct Note {
    /// A comment to record in the journal, such as the reason
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

#[derive(clap::Args)]
pub struct RevokeOptions {
    /// The id of a grant, or a sandbox to end all of its grants
    #[arg(value_name = "ID|SANDBOX")]
    wanted: String,
    #[command(flatten)]
    note: Note,
}

#[derive(clap::Args)]
pub struct ApproveOptions {
    /// The id of the request
    id: String,
    /// How long the grant lasts, from 1s to 24h [default: as long as the sandbox asked for]
    #[arg(long = "for", value_name = "AGE", value_parser = parse_grant_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    note: Note,
}

#[derive(clap::Args)]
pub struct RejectOptions {
    /// The id of the request
    id: String,
    /// A comment for the journal, which the sandbox is told too
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

#[derive(clap::Args)]
pub struct ListOptions {
    /// Print one JSON object for each
    #[arg(long)]
    json: bool,
}

pub fn destination(text: &str) -> Result<String, String> {
    text.parse::<Destination>().map(|_| text.to_owned())
}

pub fn path(text: &str) -> Result<String, String> {
    match PathPattern::literal(text) {
        Ok(path) => Ok(path.to_string()),
        Err(_) if !text.starts_with('/') => Err("write the full path, as the sandbox sees it".to_owned()),
        Err(cause) => Err(cause.to_string()),
    }
}

/// Carries out an order, and prints a line for each change.
async fn order(order: GrantOrder, note: Option<String>, outcome: impl Fn(&Change) -> String) -> Result<()> {
    let request = Request::Grants(order, Operator { by: operator_name(), note });
    let Reply::Granted { changes, fault } = daemon_client().await?.ask(&request).await? else {
        return Err(ClientError::Unexpected.into());
    };
    for change in &changes {
        writeln!(output::stdout(), "{}: {}", change.id, Printable(&outcome(change)))?;
        change.caveat.iter().for_each(|caveat| notice(format_args!("{}: {caveat}", change.id)));
    }
    fault.iter().for_each(|fault| notice(format_args!("this is not stored yet: {}", Printable(fault))));
    Ok(())
}

fn granted(Change { sandbox, scope, until, .. }: &Change) -> String {
    format!("{} may {} until {:.0}", sandbox.title(), scope.quoted(), until.unwrap_or_default())
}

pub async fn grant(options: GrantOptions) -> Result<()> {
    let GrantOptions { sandbox, labels, allow, read, write, duration, note: Note { note } } = options;
    let (allow, read) = (allow.into_iter().map(Scope::Allow), read.into_iter().map(Scope::Read));
    let scopes = Vec::from_iter(allow.chain(read).chain(write.into_iter().map(Scope::Write)));
    for sandbox in labels.names(sandbox).await?.into_iter().flatten() {
        order(GrantOrder::Grant { sandbox, scopes: scopes.clone(), duration }, note.clone(), granted).await?;
    }
    Ok(())
}

pub async fn revoke(RevokeOptions { wanted, note: Note { note } }: RevokeOptions) -> Result<()> {
    let revoked =
        |it: &Change| format!("{} no longer has the grant to {}", it.sandbox.title(), it.scope.quoted());
    order(GrantOrder::Revoke(wanted), note, revoked).await
}

pub async fn approve(ApproveOptions { id, duration, note: Note { note } }: ApproveOptions) -> Result<()> {
    order(GrantOrder::Approve { id, duration }, note, granted).await
}

pub async fn reject(RejectOptions { id, note }: RejectOptions) -> Result<()> {
    let rejected =
        |it: &Change| format!("rejected the request of {} to {}", it.sandbox.title(), it.scope.quoted());
    order(GrantOrder::Reject(id), note, rejected).await
}

/// A grant as one line, which is not escaped.
pub fn grant_line(GrantStatus { id, sandbox, scope, until, by, note, fault }: &GrantStatus) -> String {
    let note = note.as_ref().map(|note| format!(": {}", json_line(note))).unwrap_or_default();
    let fault = fault.as_ref().map(|fault| format!("; NOT IN FORCE: {fault}")).unwrap_or_default();
    format!("{id}: {} may {} until {until:.0}, by {by}{note}{fault}", sandbox.title(), scope.quoted())
}

/// A request as one line, which is not escaped. What the sandbox chose is quoted, so that it cannot pass for the rest.
pub fn request_line(AccessRequest { id, sandbox, scope, seconds, reason, time }: &AccessRequest) -> String {
    let duration = SignedDuration::from_secs(seconds.cast_signed());
    let (sandbox, scope, reason) = (sandbox.title(), scope.quoted(), json_line(reason));
    format!("{id}: at {time:.0}, {sandbox} asked for {duration:#} to {scope}; it claims: {reason}")
}

fn list<T: serde::Serialize>(
    all: &[T],
    options: &ListOptions,
    line: fn(&T) -> String,
    none: &str,
) -> Result<()> {
    if all.is_empty() && !options.json {
        writeln!(output::stdout(), "{none}")?;
    }
    for one in all {
        let text = if options.json { json_line(one) } else { Printable(&line(one)).to_string() };
        writeln!(output::stdout(), "{text}")?;
    }
    Ok(())
}

pub async fn list_grants(options: &ListOptions) -> Result<()> {
    list(&daemon_client().await?.status().await?.grants, options, grant_line, "no sandbox has a grant")
}

pub async fn list_requests(options: &ListOptions) -> Result<()> {
    list(&daemon_client().await?.status().await?.requests, options, request_line, "no request is waiting")
}
