//! Derives alerts from the daemon's status: from unhealthy states, and from counters that have increased.

use std::{collections::BTreeMap, mem};

use agent_api::{EngineState, Event, Series, Status};
use agent_common::limits;
use serde::{Deserialize, Serialize};

use super::{
    catalogue::Name,
    occurrence::{self, Occurrence},
};

/// Losses at this stage raise no alert: a slow reader of `events --follow` removes nothing from the journal.
const IGNORED_STAGE: &str = "subscriber";
/// The stages whose counters start at zero with each daemon.
const PER_DAEMON_STAGES: [&str; 2] = ["journal", "otlp"];

type Counters = BTreeMap<String, u64>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StatusWatch {
    /// The last values of the counters that survive a restart. The very first check only records them, so that old
    /// counts raise no alert.
    #[serde(rename = "lasting")]
    persistent: Option<Counters>,
    /// The last values of the counters that start at zero with each daemon.
    #[serde(skip)]
    per_daemon: Counters,
    /// The violations that the last check found in the counters, by policy. Their events should have arrived by the
    /// next check.
    awaited: Vec<(String, Series)>,
    /// The violations whose events arrived since the last check, and in each of the two intervals before that.
    #[serde(rename = "told")]
    reported: [Counters; 3],
}

/// Compares counters with their last reading.
struct Reading {
    before: Option<Counters>,
    now: Counters,
}

impl Reading {
    fn after(before: Option<Counters>) -> Self {
        Self { before, now: Counters::new() }
    }

    fn increase(&mut self, key: String, count: u64) -> Option<u64> {
        if count == 0 {
            return None;
        }
        let earlier = self.before.as_ref().map_or(count, |before| before.get(&key).copied().unwrap_or(0));
        self.now.insert(key, count);
        // A counter that decreased has been reset to zero.
        Some(count.checked_sub(earlier).unwrap_or(count)).filter(|&increase| increase > 0)
    }
}

impl StatusWatch {
    pub fn count_event(&mut self, event: &Event) {
        if let Some(series) = event.series() {
            *self.reported[0].entry(key_of_series(&event.sandbox.policy, &series)).or_default() +=
                series.count;
        }
    }

    /// Finds the violations that were counted but whose events never arrived. A sandbox can exhaust its event budget
    /// to hide a violation, but the kernel still counts it.
    fn violations_without_events(&mut self) -> Vec<Occurrence> {
        let mut found = Vec::new();
        for (policy, mut series) in mem::take(&mut self.awaited) {
            let key = key_of_series(&policy, &series);
            series.count = series
                .count
                .saturating_sub(self.reported.iter().filter_map(|reported| reported.get(&key)).sum());
            if series.count > 0 {
                found.extend(occurrence::of_series(&policy, &series));
            }
        }
        self.reported.rotate_right(1);
        self.reported[0].clear();
        found
            .into_iter()
            .map(|one| one.annotate("cause", "the violation was counted, but its event was lost"))
            .collect()
    }

    pub fn check_status(&mut self, status: &Status) -> Vec<Occurrence> {
        let mut found = [unhealthy_states(status), self.violations_without_events()].concat();
        let mut persistent = Reading::after(self.persistent.take());
        let mut per_daemon = Reading::after(Some(mem::take(&mut self.per_daemon)));
        let repairs = per_daemon.increase("repairs".to_owned(), status.hooks_repaired);
        found.extend(repairs.map(|increase| Occurrence::new(Name::HookRepaired, increase)));
        let skipped = persistent.increase("skipped".to_owned(), status.skipped_runs);
        found.extend(skipped.map(|increase| Occurrence::new(Name::ChecksSkipped, increase)));
        for (stage, &count) in status.events_lost.iter().filter(|(stage, _)| *stage != IGNORED_STAGE) {
            let reading =
                if PER_DAEMON_STAGES.contains(&stage.as_str()) { &mut per_daemon } else { &mut persistent };
            let lost = reading.increase(format!("lost {stage}"), count);
            found.extend(
                lost.map(|increase| Occurrence::new(Name::EventsLost, increase).label("stage", stage)),
            );
        }
        for policy in &status.policies {
            if let Some(increase) =
                per_daemon.increase(format!("unconfined {}", policy.name), policy.gaps.unguarded_starts)
            {
                let latest = status.gaps.iter().rfind(|gap| gap.sandbox.policy == policy.name);
                let occurrence =
                    Occurrence::new(Name::UnguardedStart, increase).label("policy", &policy.name);
                found.push(occurrence.annotate("sandbox", latest.map(|gap| gap.sandbox.title()).as_deref()));
            }
            for series in &policy.counts.violations {
                if let Some(count) = persistent.increase(key_of_series(&policy.name, series), series.count) {
                    self.awaited.push((policy.name.clone(), Series { count, ..*series }));
                }
            }
        }
        (self.persistent, self.per_daemon) = (Some(persistent.now), per_daemon.now);
        found
    }
}

fn key_of_series(policy: &str, Series { control, action, reason, severity, count: _ }: &Series) -> String {
    format!("{policy} {control} {action} {reason} {severity}")
}

pub fn fault(name: Name, cause: &str) -> Occurrence {
    Occurrence::new(name, 1).annotate("cause", cause)
}

fn unhealthy_states(status: &Status) -> Vec<Occurrence> {
    let mut found =
        Vec::from_iter(status.cannot_enforce.iter().map(|cause| fault(Name::CannotEnforce, cause)));
    for control in status.controls.iter().filter(|control| !control.up && status.cannot_enforce.is_none()) {
        let cause = format!("these hooks failed the self-test: {}", control.unproven_hooks.join(", "));
        found.push(fault(Name::EnforcementLost, &cause).label("control", &control.control));
    }
    if let Some(cause) = status.not_ready.as_ref().filter(|_| found.is_empty()) {
        found.push(fault(Name::AgentNotReady, cause));
    }
    for (part, cause) in &status.faults {
        found.extend(cause.as_ref().map(|cause| fault(Name::AgentFault, cause).label("part", part)));
    }
    let mut not_covered = BTreeMap::new();
    for entry in &status.not_covered {
        not_covered.entry(&entry.sandbox.policy).or_insert((entry, 0)).1 += 1;
    }
    for (policy, (first, count)) in not_covered {
        let occurrence = Occurrence { count, ..fault(Name::SandboxNotCovered, &first.cause) };
        found.push(occurrence.label("policy", policy).annotate("sandbox", &*first.sandbox.title()));
    }
    for request in &status.requests {
        let mut scope = request.scope.to_string();
        agent_api::redact_text(&mut scope);
        found.push(occurrence::of_request(&request.id, &request.sandbox, &scope, Some(&request.reason)));
    }

    let failing = status.engines.iter().find(|engine| engine.state == EngineState::Failing);
    let mut sources = status.kubernetes.iter().flat_map(|cluster| &cluster.sources);
    let source_fault = sources.find_map(|(name, fault)| Some(format!("{name}: {}", fault.as_ref()?)));
    let faults = [
        (Name::PolicyRejected, status.policy_rejected.clone()),
        (Name::JournalFault, status.journal.as_ref().and_then(|journal| journal.fault.clone())),
        (Name::OtlpFailing, status.otlp.as_ref().and_then(|otlp| otlp.fault.clone())),
        (Name::EngineFailing, failing.map(ToString::to_string)),
        (Name::KubernetesFailing, source_fault),
    ];
    found.extend(faults.into_iter().filter_map(|(name, cause)| Some(fault(name, &cause?))));
    if let excess @ 1.. = status.sandboxes.len().saturating_sub(limits::SANDBOXES) {
        found.push(Occurrence::new(Name::SandboxesOverLimit, excess as u64));
    }
    found
}
