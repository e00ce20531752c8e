//! `paddock status`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use agent_api::{
    CredentialStatus, EngineState, Health, PolicyStatus, Printable, SandboxStatus, Status, json_line,
};
use anyhow::Result;

use super::{FAILED, daemon_client, grants, output};

pub async fn run(json: bool) -> Result<u8> {
    let status = daemon_client().await?.status().await?;
    let out = &mut output::stdout();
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
    status.not_ready.iter().try_for_each(|cause| writeln!(out, "  {}", Printable(cause)))?;
    if !status.backend.is_empty() {
        writeln!(out, "Back end: {}", status.backend)?;
    }
    writeln!(out, "\nControls, last self-test at {:.0}", status.proven_at)?;
    for control in &status.controls {
        match control.up {
            true => writeln!(out, "  {:<8} passed the self-test", control.control)?,
            false if status.cannot_enforce.is_some() => {
                writeln!(out, "  {:<8} NOT ENFORCED", control.control)?
            }
            false => writeln!(
                out,
                "  {:<8} NOT ENFORCED: the self-test failed for {}",
                control.control,
                control.unproven_hooks.join(", ")
            )?,
        }
    }
    if status.skipped_runs > 0 {
        writeln!(out, "  the kernel skipped {} checks, and allowed those operations", status.skipped_runs)?;
    }
    if status.hooks_repaired > 0 {
        writeln!(
            out,
            "  {} hooks were removed or stopped firing, and have been reattached",
            status.hooks_repaired
        )?;
    }
    if let Some(rejection) = &status.policy_rejected {
        writeln!(
            out,
            "\nPolicy change REJECTED, so the last good policies are in force\n  {}",
            Printable(rejection)
        )?;
    }
    writeln!(out, "\nPolicies")?;
    status.policies.iter().try_for_each(|policy| print_policy(out, policy))?;
    writeln!(out, "\nSandboxes{}", if status.sandboxes.is_empty() { "\n  none" } else { "" })?;
    status.sandboxes.iter().try_for_each(|sandbox| print_sandbox(out, sandbox))?;
    print_section(out, "Grants", status.grants.iter().map(grants::grant_line))?;
    print_section(out, "Requests that wait for an answer", status.requests.iter().map(grants::request_line))?;

    let needs_engines = status.policies.iter().any(|policy| !policy.container_matches.is_empty());
    let engines =
        status.engines.iter().filter(|engine| needs_engines || engine.state != EngineState::Missing);
    print_section(out, "Container engines", engines.map(ToString::to_string))?;
    print_section(out, "Containers CAN START UNCONFINED", status.start_warnings.iter().cloned())?;
    let sources = status.kubernetes.iter().flat_map(|cluster| &cluster.sources);
    let source = |(name, fault): (&String, &Option<String>)| match fault {
        Some(fault) => format!("{name} is NOT being watched: {fault}"),
        None => format!("{name} is being watched"),
    };
    let warnings = status.kubernetes.iter().flat_map(|cluster| &cluster.warnings);
    let warnings = warnings.map(|warning| format!("WARNING: {warning}"));
    print_section(out, "Kubernetes", sources.map(source).chain(warnings))?;
    let not_covered = status.not_covered.iter();
    print_section(
        out,
        "NOT COVERED",
        not_covered.map(|entry| {
            format!("{} (policy {}): {}", entry.sandbox.title(), entry.sandbox.policy, entry.cause)
        }),
    )?;
    let gaps = status.gaps.iter();
    print_section(
        out,
        "Ran unconfined",
        gaps.map(|gap| {
            format!("{} (policy {}) for {:.3} s", gap.sandbox.title(), gap.sandbox.policy, gap.seconds)
        }),
    )?;
    let faults =
        status.faults.iter().filter_map(|(part, fault)| Some(format!("{part}: {}", fault.as_ref()?)));
    print_section(out, "FAULTS, which do not affect enforcement", faults)?;
    let failed = status.failed_inserts.iter().filter(|(_, count)| **count > 0);
    print_section(out, "Failed inserts, by BPF map", failed.map(|(map, count)| format!("{map}: {count}")))?;
    print_section(out, "Journal", status.journal.iter().flat_map(journal_lines))?;
    if let Some(otlp) = &status.otlp {
        writeln!(out, "\nOTLP to {}: {} events sent, {} waiting", otlp.endpoint, otlp.sent, otlp.backlog)?;
        otlp.fault.iter().try_for_each(|fault| writeln!(out, "  FAILING: {}", Printable(fault)))?;
    }
    if let Some(alerts) = &status.alerts {
        writeln!(
            out,
            "\nAlerts to {}: {} firing, {} given up",
            alerts.endpoint, alerts.firing, alerts.abandoned
        )?;
        alerts.fault.iter().try_for_each(|fault| writeln!(out, "  FAILING: {}", Printable(fault)))?;
    }
    for (stage, count) in status.events_lost.iter().filter(|(_, count)| **count > 0) {
        writeln!(out, "\nEvents lost at the stage `{stage}`: {count}")?;
    }
    Ok(())
}

fn journal_lines(health: &Health) -> impl Iterator<Item = String> {
    let size = format!("events: {}, on disk: {:.1} MiB", health.stored, health.bytes as f64 / 1_048_576.0);
    let head = health.head.as_ref().map(|head| format!("head: {head}"));
    let fault =
        health.fault.as_ref().map(|fault| format!("FAULT, which does not affect enforcement: {fault}"));
    [Some(size), head, fault].into_iter().flatten()
}

fn print_section(out: &mut impl Write, title: &str, lines: impl Iterator<Item = String>) -> io::Result<()> {
    for (index, line) in lines.enumerate() {
        if index == 0 {
            writeln!(out, "\n{title}")?;
        }
        writeln!(out, "  {}", Printable(&line))?;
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
    let by_path = policy.matches.iter().map(|entry| (&entry.cgroup, entry.sandboxes));
    let by_container = policy.container_matches.iter().map(|entry| (&entry.container, entry.sandboxes));
    let by_pod = policy.pod_matches.iter().map(|entry| (&entry.pod, entry.sandboxes));
    for (selector, count) in by_path.chain(by_container).chain(by_pod) {
        match count {
            0 => writeln!(out, "    {selector} matches nothing now")?,
            count => writeln!(out, "    {selector} matches {count}")?,
        }
    }
    if !policy.resolvers.is_empty() {
        let addresses = Vec::from_iter(policy.resolvers.iter().map(ToString::to_string));
        writeln!(out, "    resolvers: {}", addresses.join(", "))?;
    }
    policy.resolver_warning.iter().try_for_each(|warning| writeln!(out, "    WARNING: {warning}"))?;
    for CredentialStatus { host, source, available, fault } in &policy.credentials {
        let state = match (available, fault) {
            (true, None) => String::new(),
            (false, None) => ", not read yet".to_owned(),
            (true, Some(fault)) => format!(", STALE, so its last good value is sent: {fault}"),
            (false, Some(fault)) => format!(", FAILING: {fault}"),
        };
        writeln!(out, "    {}", Printable(&format!("credential for {host} from {source}{state}")))?;
    }
    policy.shadowed.iter().try_for_each(|shadow| {
        writeln!(out, "    SHADOWED at {} by {}", Printable(&shadow.cgroup), shadow.by)
    })
}

fn print_sandbox(out: &mut impl Write, entry: &SandboxStatus) -> io::Result<()> {
    let SandboxStatus { sandbox, processes, counts, .. } = entry;
    writeln!(out, "  {} (id {}, policy {})", Printable(&sandbox.name), sandbox.id, sandbox.policy)?;
    if let Some(container) = sandbox.container.as_ref().filter(|container| !container.engine.is_empty()) {
        let (name, image) = (Printable(&container.name), Printable(&container.image));
        writeln!(out, "    {} container {name} ({:.12}), image {image}", container.engine, container.id)?;
        if !container.labels.is_empty() {
            writeln!(out, "    labels: {}", json_line(&container.labels))?;
        }
    }
    if let Some(pod) = &sandbox.pod {
        let owner = if pod.owner.is_empty() { String::new() } else { format!(" of {}", pod.owner) };
        let containers = Vec::from_iter(entry.containers.iter().map(|entry| entry.container.name.as_str()));
        writeln!(
            out,
            "    {}",
            Printable(&format!("pod {pod}{owner}, containers: {}", containers.join(", ")))
        )?;
    }
    for state in entry.controls.values().collect::<BTreeSet<_>>() {
        let controls: Vec<_> =
            entry.controls.iter().filter(|held| held.1 == state).map(|held| held.0.as_str()).collect();
        writeln!(out, "    {}: {}", state.description(), controls.join(", "))?;
    }
    for restraint in &entry.restraints {
        writeln!(out, "    {}, until `paddock release`", restraint.name().to_uppercase())?;
    }
    entry.caveat.iter().try_for_each(|caveat| writeln!(out, "    {}", Printable(caveat)))?;
    writeln!(out, "    processes: {processes}, forks: {}, violations: {}", counts.forks, counts.total())?;
    if !entry.gated {
        writeln!(
            out,
            "    UNCONFINED START: it ran for {:.3} s before it was confined, and keeps what it had open",
            entry.unguarded_seconds
        )?;
    }
    Ok(())
}
