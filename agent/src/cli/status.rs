//! `paddock status`.

use std::io::{self, Write};

use anyhow::Result;

use super::{FAILED, daemon_client};
use crate::{
    control::{ClientError, Reply, Request},
    model::{PolicyStatus, Printable, SandboxStatus, Status, json_line},
};

pub async fn run(json: bool) -> Result<u8> {
    let Reply::Status(status) = daemon_client().await?.ask(&Request::Status).await? else {
        return Err(ClientError::Unexpected.into());
    };
    let out = &mut io::stdout().lock();
    if json {
        writeln!(out, "{}", json_line(&status))?;
    } else {
        print(out, &status)?;
    }
    Ok(if status.ready { 0 } else { FAILED })
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let readiness = if status.ready { "ready" } else { "NOT READY" };
    writeln!(out, "Paddock {} on {} is {readiness}", status.version, Printable(&status.node))?;
    writeln!(out, "\nControls, last probed at {:.0}", status.proven_at)?;
    for control in &status.controls {
        match control.up {
            true => writeln!(out, "  {:<8} proven", control.control)?,
            false => writeln!(
                out,
                "  {:<8} NOT ENFORCED: no proof of {}",
                control.control,
                control.unproven_hooks.join(", ")
            )?,
        }
    }
    writeln!(out, "\nPolicies")?;
    status.policies.iter().try_for_each(|policy| print_policy(out, policy))?;
    writeln!(out, "\nSandboxes{}", if status.sandboxes.is_empty() { "\n  none" } else { "" })?;
    status.sandboxes.iter().try_for_each(|sandbox| print_sandbox(out, sandbox))?;
    for (stage, count) in status.events_lost.iter().filter(|(_, count)| **count > 0) {
        writeln!(out, "\nEvents lost at the stage `{stage}`: {count}")?;
    }
    Ok(())
}

fn print_policy(out: &mut impl Write, policy: &PolicyStatus) -> io::Result<()> {
    let PolicyStatus { name, source, modes, counts, .. } = policy;
    writeln!(
        out,
        "  {name} ({}, from {}), violations: {}",
        modes.summary(),
        Printable(source),
        counts.total()
    )?;
    for entry in &policy.matches {
        match entry.sandboxes {
            0 => writeln!(out, "    {} matches nothing now", entry.cgroup)?,
            count => writeln!(out, "    {} matches {count}", entry.cgroup)?,
        }
    }
    policy
        .shadowed
        .iter()
        .try_for_each(|shadow| writeln!(out, "    SHADOWED at {} by {}", shadow.cgroup, shadow.by))
}

fn print_sandbox(out: &mut impl Write, entry: &SandboxStatus) -> io::Result<()> {
    let SandboxStatus { sandbox, processes, counts, .. } = entry;
    writeln!(out, "  {} (id {}, policy {})", Printable(&sandbox.name), sandbox.id, sandbox.policy)?;
    for state in ["enforcing", "auditing", "unproven"] {
        let controls: Vec<_> =
            entry.controls.iter().filter(|held| held.1 == state).map(|held| held.0.as_str()).collect();
        if !controls.is_empty() {
            writeln!(out, "    {state}: {}", controls.join(", "))?;
        }
    }
    writeln!(out, "    processes: {processes}, forks: {}, violations: {}", counts.forks, counts.total())?;
    if !entry.gated {
        writeln!(out, "    NOT GATED: it ran before it was confined, and keeps what it had open")?;
    }
    Ok(())
}
