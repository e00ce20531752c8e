//! Prometheus metrics. Each scrape is built from a fresh status, so a sandbox's series disappear when it does.

#[cfg(test)]
mod reference;
mod sandboxes;

use agent_api::{
    AlertStatus, ClusterStatus, EngineState, Health, OtlpStatus, Response, Restraint, SandboxRef, Series,
    Status,
};
use agent_common::limits;
use bytes::Bytes;
use prometheus::{
    CounterVec, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder, core::Collector,
};

use crate::inspection::CHECKS;

#[derive(Default)]
struct Families {
    registry: Registry,
    /// Every family, for generating the reference page. A registry returns only the families that have a series.
    #[cfg(test)]
    registered: std::cell::RefCell<Vec<Box<dyn Collector>>>,
}

impl Families {
    fn register<C: Collector + Clone + 'static>(&self, family: C) -> Result<C> {
        self.registry.register(Box::new(family.clone()))?;
        #[cfg(test)]
        self.registered.borrow_mut().push(Box::new(family.clone()));
        Ok(family)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        self.register(IntCounterVec::new(Opts::new(name, help).namespace("paddock"), labels)?)
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        self.register(IntGaugeVec::new(Opts::new(name, help).namespace("paddock"), labels)?)
    }
}

const SERIES_LABELS: [&str; 4] = ["control", "action", "reason", "severity"];

fn add_violations(family: &IntCounterVec, owner: &[&str], violations: &[Series]) {
    for Series { control, action, reason, severity, count } in violations {
        family
            .with_label_values(
                &[owner, &[control.name(), action.name(), reason.name(), severity.name()]].concat(),
            )
            .inc_by(*count);
    }
}

pub fn render(status: &Status) -> Result<Bytes> {
    Ok(TextEncoder::new().encode_to_string(&families(status)?.registry.gather())?.into())
}

fn families(status: &Status) -> Result<Families> {
    let families = Families::default();
    add_health(&families, status)?;
    status.journal.iter().try_for_each(|health| add_journal(&families, health))?;
    add_policies(&families, status)?;
    add_coverage(&families, status)?;
    add_responses(&families, status)?;
    add_grants(&families, status)?;
    sandboxes::add(&families, status)?;
    status.otlp.iter().try_for_each(|otlp| add_otlp(&families, otlp))?;
    status.alerts.iter().try_for_each(|alerts| add_alerts(&families, alerts))?;
    status.kubernetes.iter().try_for_each(|cluster| add_cluster(&families, cluster))?;
    Ok(families)
}

fn add_health(families: &Families, status: &Status) -> Result<()> {
    let build = families.gauge(
        "build_info",
        "Always 1. The labels give the daemon's version and how it counts forks.",
        &["version", "fork_counter"],
    )?;
    build.with_label_values(&[&status.version, &status.fork_counter]).set(1);
    let backend = families.gauge(
        "backend_info",
        "Always 1. The label says how the LSM hooks are attached: `bpf_lsm` or `fmod_ret`.",
        &["backend"],
    )?;
    if status.cannot_enforce.is_none() {
        backend.with_label_values(&[&status.backend]).set(1);
    }
    let skipped = families.counter(
        "skipped_runs_total",
        "Runs of a hook's program that the kernel skipped. Each one allowed an operation without a check.",
        &[],
    )?;
    skipped.with_label_values::<&str>(&[]).inc_by(status.skipped_runs);
    let boot = families.gauge(
        "boot_time_seconds",
        "When the node booted, in Unix time. A reboot resets every counter.",
        &[],
    )?;
    boot.with_label_values::<&str>(&[]).set(agent_sys::booted_at().as_second());
    let ready = families.gauge(
        "ready",
        "1 while the daemon is ready: each control passed the self-test, and the BPF maps are up to date and not full.",
        &[],
    )?;
    ready.with_label_values::<&str>(&[]).set(status.ready.into());
    let cannot_enforce = families.gauge(
        "cannot_enforce",
        "1 on a Kubernetes node where the daemon could load no programs, and otherwise absent. The label includes the remedy.",
        &["cause"],
    )?;
    status.cannot_enforce.iter().for_each(|cause| cannot_enforce.with_label_values(&[cause]).set(1));
    let faults = families.gauge(
        "fault",
        "1 while a component that enforcement does not depend on is failing: `credentials`, `http`, `proxy` or `state_dir`.",
        &["part"],
    )?;
    status
        .faults
        .iter()
        .for_each(|(part, fault)| faults.with_label_values(&[part]).set(fault.is_some().into()));
    let failed_inserts = families.counter(
        "map_insert_failures_total",
        "Inserts into a BPF map that failed for lack of capacity or memory.",
        &["map"],
    )?;
    status
        .failed_inserts
        .iter()
        .for_each(|(map, &count)| failed_inserts.with_label_values(&[map]).inc_by(count));
    let up = families.gauge(
        "control_up",
        "1 if every hook of the control passed the last self-test.",
        &["control"],
    )?;
    for control in &status.controls {
        up.with_label_values(&[&control.control]).set(control.up.into());
    }
    let repaired = families.counter(
        "hooks_repaired_total",
        "Hooks that were detached or stopped working, and that this daemon reattached.",
        &[],
    )?;
    repaired.with_label_values::<&str>(&[]).inc_by(status.hooks_repaired);
    let rejected = families.gauge(
        "policy_rejected",
        "1 while a policy file or a SandboxPolicy is rejected and the last good policies stay in force.",
        &[],
    )?;
    rejected.with_label_values::<&str>(&[]).set(status.policy_rejected.is_some().into());
    let excess = families.gauge(
        "sandboxes_over_limit",
        "Sandboxes beyond the node's limit. They are confined, but cannot fork.",
        &[],
    )?;
    excess
        .with_label_values::<&str>(&[])
        .set(status.sandboxes.len().saturating_sub(limits::SANDBOXES) as i64);
    let lost = families.counter(
        "events_lost_total",
        "Violations that were counted but whose events were dropped, and events of any kind that the journal could not store.",
        &["stage"],
    )?;
    for (stage, count) in &status.events_lost {
        lost.with_label_values(&[stage]).inc_by(*count);
    }
    let unrecorded = families.counter(
        "activity_lost_total",
        "Allowed operations that the kernel dropped for lack of space in the ring buffer.",
        &[],
    )?;
    unrecorded.with_label_values::<&str>(&[]).inc_by(status.activity_lost);
    Ok(())
}

/// The head's hash is shown only by `status` and the log: as a label, it would create a series for each commit.
fn add_journal(families: &Families, health: &Health) -> Result<()> {
    let head = health.head.as_ref().map_or(0, |head| head.id);
    for (name, help, value) in [
        (
            "journal_up",
            "0 while the journal has a fault, which `paddock status` describes.",
            health.fault.is_none().into(),
        ),
        ("journal_events", "Events that are stored and not yet pruned.", health.stored),
        ("journal_bytes", "Disk space that the journal uses.", health.bytes),
        (
            "journal_head",
            "The number of the journal's latest checkpoint. It decreases only if the journal is truncated or replaced.",
            head,
        ),
    ] {
        families.gauge(name, help, &[])?.with_label_values::<&str>(&[]).set(value.cast_signed());
    }
    Ok(())
}

fn add_otlp(families: &Families, otlp: &OtlpStatus) -> Result<()> {
    let sent = families.counter("otlp_sent_events_total", "Events that the collector accepted.", &[])?;
    sent.with_label_values::<&str>(&[]).inc_by(otlp.sent);
    let backlog = families.gauge(
        "otlp_backlog_events",
        "Events in the journal that are waiting to be sent to the collector.",
        &[],
    )?;
    backlog.with_label_values::<&str>(&[]).set(otlp.backlog.cast_signed());
    let up = families.gauge("otlp_up", "0 if the latest attempt to send events failed.", &[])?;
    up.with_label_values::<&str>(&[]).set(otlp.fault.is_none().into());
    Ok(())
}

fn add_alerts(families: &Families, alerts: &AlertStatus) -> Result<()> {
    let up = families.gauge("alerts_up", "0 if the latest attempt to post alerts failed.", &[])?;
    up.with_label_values::<&str>(&[]).set(alerts.fault.is_none().into());
    let firing =
        families.gauge("alerts_firing", "The daemon's own alerts that are not yet resolved.", &[])?;
    firing.with_label_values::<&str>(&[]).set(alerts.firing.cast_signed());
    let abandoned = families.counter(
        "alerts_abandoned_total",
        "Notifications, firing or resolved, that were dropped because the receiver never accepted them.",
        &[],
    )?;
    abandoned.with_label_values::<&str>(&[]).inc_by(alerts.abandoned);
    Ok(())
}

fn add_cluster(families: &Families, cluster: &ClusterStatus) -> Result<()> {
    let up = families.gauge(
        "kubernetes_up",
        "1 while this API server watch, or the NRI connection, is working.",
        &["source"],
    )?;
    for (source, fault) in &cluster.sources {
        up.with_label_values(&[source]).set(fault.is_none().into());
    }
    let requests = families.counter(
        "kubernetes_requests_total",
        "Requests to the API server.",
        &["resource", "verb"],
    )?;
    for (resource, verbs) in &cluster.requests {
        verbs.iter().for_each(|(verb, &count)| requests.with_label_values(&[resource, verb]).inc_by(count));
    }
    for (name, help, count) in [
        (
            "kubernetes_watches_expired_total",
            "Watches that could not resume, so that their objects were listed again.",
            cluster.watches_expired,
        ),
        (
            "kubernetes_events_withheld_total",
            "Kubernetes Events for pods that exceeded the rate limit or could not be posted.",
            cluster.events_withheld,
        ),
    ] {
        families.counter(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(count);
    }
    Ok(())
}

fn add_policies(families: &Families, status: &Status) -> Result<()> {
    let labels = [&["policy"][..], &SERIES_LABELS].concat();
    let violations = families.counter(
        "violations_total",
        "Operations that a policy refused, or would have refused in enforce mode. The kernel or the proxy counts each one.",
        &labels,
    )?;
    let forks = families.counter(
        "forks_total",
        "Processes created in the policy's sandboxes. Threads do not count.",
        &["policy"],
    )?;
    let sandboxes = families.gauge("sandboxes", "Sandboxes that the policy governs.", &["policy", "mode"])?;
    let started_unconfined = families.gauge(
        "sandboxes_not_gated",
        "Live sandboxes that ran before they were confined.",
        &["policy"],
    )?;
    let shadowed = families.gauge(
        "policy_shadowed",
        "1 if another policy governs some cgroups that this policy matches.",
        &["policy"],
    )?;
    let requests = families.counter(
        "proxy_requests_total",
        "Requests and tunnels that the proxy received, for policies that need it.",
        &["policy", "action"],
    )?;
    for policy in &status.policies {
        let name = policy.name.as_str();
        for (action, &count) in &policy.proxy_requests {
            requests.with_label_values(&[name, action]).inc_by(count);
        }
        add_violations(&violations, &[name], &policy.counts.violations);
        forks.with_label_values(&[name]).inc_by(policy.counts.forks);
        sandboxes.with_label_values(&[name, policy.modes.summary()]).set(0);
        started_unconfined.with_label_values(&[name]).set(0);
        shadowed.with_label_values(&[name]).set((!policy.shadowed.is_empty()).into());
    }
    for entry in &status.sandboxes {
        sandboxes.with_label_values(&[&entry.sandbox.policy, entry.modes.summary()]).inc();
        started_unconfined.with_label_values(&[&entry.sandbox.policy]).add((!entry.gated).into());
    }
    Ok(())
}

fn add_coverage(families: &Families, status: &Status) -> Result<()> {
    let engines =
        families.gauge("container_engines", "Sockets of Docker and Podman, by their state.", &["state"])?;
    EngineState::ALL.iter().for_each(|state| engines.with_label_values(&[state.name()]).set(0));
    status.engines.iter().for_each(|engine| engines.with_label_values(&[engine.state.name()]).inc());

    let not_covered = families.gauge(
        "sandboxes_not_covered",
        "Sandboxes that a policy matches but no control covers.",
        &["policy"],
    )?;
    let starts = families.counter(
        "unguarded_starts_total",
        "Sandboxes that ran before they were confined, including those that have ended.",
        &["policy"],
    )?;
    let seconds = Opts::new("unguarded_seconds_total", "How long sandboxes ran before they were confined.");
    let seconds = families.register(CounterVec::new(seconds.namespace("paddock"), &["policy"])?)?;
    for policy in &status.policies {
        not_covered.with_label_values(&[&policy.name]).set(0);
        starts.with_label_values(&[&policy.name]).inc_by(policy.gaps.unguarded_starts);
        seconds.with_label_values(&[&policy.name]).inc_by(policy.gaps.unguarded_seconds);
    }
    status.not_covered.iter().for_each(|entry| not_covered.with_label_values(&[&entry.sandbox.policy]).inc());

    let findings = families.gauge(
        "findings",
        "Sandboxes in which a check of `inspect` found something.",
        &["policy", "check", "severity"],
    )?;
    for policy in &status.policies {
        CHECKS.iter().for_each(|(check, severity)| {
            findings.with_label_values(&[&policy.name, *check, severity.name()]).set(0)
        });
    }
    for entry in &status.sandboxes {
        for (check, severity) in entry.findings.iter().flatten() {
            findings.with_label_values(&[&entry.sandbox.policy, check, severity.name()]).inc();
        }
    }
    Ok(())
}

fn add_grants(families: &Families, status: &Status) -> Result<()> {
    let grants = families.gauge("grants", "Grants that are in force.", &["policy"])?;
    let requests = families.gauge(
        "access_requests",
        "Requests from `paddock ask` that wait for an answer.",
        &["policy"],
    )?;
    for policy in &status.policies {
        let is_its = |sandbox: &SandboxRef| sandbox.policy == policy.name;
        let in_force = status.grants.iter().filter(|grant| grant.fault.is_none() && is_its(&grant.sandbox));
        grants.with_label_values(&[&policy.name]).set(in_force.count() as i64);
        let waiting = status.requests.iter().filter(|request| is_its(&request.sandbox));
        requests.with_label_values(&[&policy.name]).set(waiting.count() as i64);
    }
    Ok(())
}

fn add_responses(families: &Families, status: &Status) -> Result<()> {
    let responses = families.counter(
        "responses_total",
        "Freezes, isolations, kills and releases, by operators and by `respond` rules.",
        &["policy", "response"],
    )?;
    let restrained = families.gauge(
        "sandboxes_restrained",
        "Sandboxes that are frozen or isolated.",
        &["policy", "restraint"],
    )?;
    for policy in &status.policies {
        for response in Response::ALL {
            let count = policy.responses.get(&response).copied().unwrap_or(0);
            responses.with_label_values(&[&policy.name, response.name()]).inc_by(count);
        }
        Restraint::ALL
            .iter()
            .for_each(|restraint| restrained.with_label_values(&[&policy.name, restraint.name()]).set(0));
    }
    for entry in &status.sandboxes {
        entry.restraints.iter().for_each(|restraint| {
            restrained.with_label_values(&[&entry.sandbox.policy, restraint.name()]).inc()
        });
    }
    Ok(())
}
