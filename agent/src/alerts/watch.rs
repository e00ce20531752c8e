//! Finds alerts in the daemon's status: states that are wrong, and counters that have risen.

use std::{collections::BTreeMap, mem};

use agent_api::{EngineState, Event, Series, Status};
use agent_common::limits;
use serde::{Deserialize, Serialize};

use super::{
    catalogue::Name,
    sighting::{self, Sighting},
};

/// A slow reader of `events --follow` takes nothing from the record.
const HARMLESS_STAGE: &str = "subscriber";
/// These start at zero with each daemon.
const OWN_STAGES: [&str; 2] = ["journal", "otlp"];

type Counters = BTreeMap<String, u64>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Watch {
    /// The counters that outlast a daemon. The very first look only reads them, as their past is no news.
    lasting: Option<Counters>,
    #[serde(skip)]
    own: Counters,
    /// By policy, the violations that the last look found. Their events have had time to come by the next.
    awaited: Vec<(String, Series)>,
    /// The violations whose events came since the last look, and in the two spans before it.
    told: [Counters; 3],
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

    fn rise(&mut self, key: String, count: u64) -> Option<u64> {
        if count == 0 {
            return None;
        }
        let earlier = self.before.as_ref().map_or(count, |before| before.get(&key).copied().unwrap_or(0));
        self.now.insert(key, count);
        // One that fell has started again from zero.
        Some(count.checked_sub(earlier).unwrap_or(count)).filter(|&rise| rise > 0)
    }
}

impl Watch {
    pub fn hear(&mut self, event: &Event) {
        if let Some(series) = event.series() {
            *self.told[0].entry(key_of_series(&event.sandbox.policy, &series)).or_default() += series.count;
        }
    }

    /// A sandbox can use up its budget of events to hide an act, but the act is still counted.
    fn untold(&mut self) -> Vec<Sighting> {
        let mut found = Vec::new();
        for (policy, mut series) in mem::take(&mut self.awaited) {
            let key = key_of_series(&policy, &series);
            series.count =
                series.count.saturating_sub(self.told.iter().filter_map(|told| told.get(&key)).sum());
            if series.count > 0 {
                found.extend(sighting::of_series(&policy, &series));
            }
        }
        self.told.rotate_right(1);
        self.told[0].clear();
        found.into_iter().map(|one| one.annotate("cause", "it was counted, but its event was lost")).collect()
    }

    pub fn look(&mut self, status: &Status) -> Vec<Sighting> {
        let mut found = [states(status), self.untold()].concat();
        let mut lasting = Reading::after(self.lasting.take());
        let mut own = Reading::after(Some(mem::take(&mut self.own)));
        let repairs = own.rise("repairs".to_owned(), status.hooks_repaired);
        found.extend(repairs.map(|rise| Sighting::new(Name::HookRepaired, rise)));
        for (stage, &count) in status.events_lost.iter().filter(|(stage, _)| *stage != HARMLESS_STAGE) {
            let reading = if OWN_STAGES.contains(&stage.as_str()) { &mut own } else { &mut lasting };
            let lost = reading.rise(format!("lost {stage}"), count);
            found.extend(lost.map(|rise| Sighting::new(Name::EventsLost, rise).label("stage", stage)));
        }
        for policy in &status.policies {
            if let Some(rise) = own.rise(format!("unguarded {}", policy.name), policy.gaps.unguarded_starts) {
                let latest = status.gaps.iter().rfind(|gap| gap.sandbox.policy == policy.name);
                let sighting = Sighting::new(Name::UnguardedStart, rise).label("policy", &policy.name);
                found.push(sighting.annotate("sandbox", latest.map(|gap| gap.sandbox.title()).as_deref()));
            }
            for series in &policy.counts.violations {
                if let Some(count) = lasting.rise(key_of_series(&policy.name, series), series.count) {
                    self.awaited.push((policy.name.clone(), Series { count, ..*series }));
                }
            }
        }
        (self.lasting, self.own) = (Some(lasting.now), own.now);
        found
    }
}

fn key_of_series(policy: &str, Series { control, action, reason, severity, count: _ }: &Series) -> String {
    format!("{policy} {control} {action} {reason} {severity}")
}

pub fn fault(name: Name, cause: &str) -> Sighting {
    Sighting::new(name, 1).annotate("cause", cause)
}

fn states(status: &Status) -> Vec<Sighting> {
    let mut found = Vec::new();
    for control in status.controls.iter().filter(|control| !control.up) {
        let cause = format!("unproven hooks: {}", control.unproven_hooks.join(", "));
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
        let sighting = Sighting { count, ..fault(Name::SandboxNotCovered, &first.cause) };
        found.push(sighting.label("policy", policy).annotate("sandbox", &*first.sandbox.title()));
    }
    let failing = status.engines.iter().find(|engine| engine.state == EngineState::Failing);
    let mut sources = status.kubernetes.iter().flat_map(|cluster| &cluster.sources);
    let unfollowed = sources.find_map(|(name, fault)| Some(format!("{name}: {}", fault.as_ref()?)));
    let faults = [
        (Name::PolicyRejected, status.policy_rejected.clone()),
        (Name::JournalFault, status.journal.as_ref().and_then(|journal| journal.fault.clone())),
        (Name::OtlpFailing, status.otlp.as_ref().and_then(|otlp| otlp.fault.clone())),
        (Name::EngineFailing, failing.map(ToString::to_string)),
        (Name::KubernetesFailing, unfollowed),
    ];
    found.extend(faults.into_iter().filter_map(|(name, cause)| Some(fault(name, &cause?))));
    if let excess @ 1.. = status.sandboxes.len().saturating_sub(limits::SANDBOXES) {
        found.push(Sighting::new(Name::SandboxesOverLimit, excess as u64));
    }
    found
}
