//! The two shapes of a post.

use std::time::Duration;

use agent_common::violation::Action;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    book::{Alert, Pace},
    sighting::Pairs,
};

/// Alertmanager ends an alert by itself once this has passed without word of it, as when the daemon is gone.
const LEASE: Duration = Duration::from_mins(4);
/// Go's zero time, which a webhook gets for an end that is not known.
const NO_END: &str = "0001-01-01T00:00:00Z";

#[derive(Clone, Copy)]
pub enum Format {
    /// Its v2 API.
    Alertmanager,
    /// Version 4 of what Alertmanager posts to a webhook.
    Webhook,
}

impl Format {
    /// Alertmanager needs its leases renewed, and keeps repeats to itself. A webhook may pass each post on to a person.
    pub fn pace(self) -> Pace {
        match self {
            Self::Alertmanager => Pace { if_changed: Duration::from_secs(10), anyway: LEASE / 4 },
            Self::Webhook => Pace { if_changed: Duration::from_mins(5), anyway: Duration::from_hours(1) },
        }
    }

    pub fn encode(self, alerts: &[Alert], node: &str, now: Timestamp) -> Value {
        let entries = Value::from_iter(alerts.iter().map(|alert| self.entry(alert, node, now)));
        match self {
            Self::Alertmanager => entries,
            Self::Webhook => json!({
                "version": "4",
                "receiver": "paddock",
                "status": state(alerts.iter().all(|alert| alert.is_resolved(now))),
                "groupKey": format!("{{}}:{{instance={node:?}}}"),
                "groupLabels": { "instance": node },
                "commonLabels": common(alerts.iter().map(|alert| labels(alert, node))),
                "commonAnnotations": common(alerts.iter().map(annotations)),
                "externalURL": "",
                "truncatedAlerts": 0,
                "alerts": entries,
            }),
        }
    }

    fn entry(self, alert: &Alert, node: &str, now: Timestamp) -> Value {
        let is_resolved = alert.is_resolved(now);
        let mut entry = json!({
            "labels": labels(alert, node),
            "annotations": annotations(alert),
            // Alertmanager refuses an end before the start, which a clock that was set back would give.
            "startsAt": alert.began.min(alert.until).min(now),
        });
        entry["endsAt"] = match self {
            _ if is_resolved => json!(alert.until),
            Self::Alertmanager => json!(alert.until.max(now + LEASE)),
            Self::Webhook => json!(NO_END),
        };
        if matches!(self, Self::Webhook) {
            entry["status"] = state(is_resolved).into();
        }
        entry
    }
}

fn state(is_resolved: bool) -> &'static str {
    if is_resolved { "resolved" } else { "firing" }
}

fn labels(alert: &Alert, node: &str) -> Pairs {
    let facts = alert.name.facts();
    let fixed = [("alertname", facts.name), ("severity", facts.severity), ("instance", node)];
    alert
        .labels
        .clone()
        .into_iter()
        .chain(fixed.map(|(key, value)| (key.to_owned(), value.to_owned())))
        .collect()
}

fn annotations(alert: &Alert) -> Pairs {
    let outcome = match alert.labels.get("action") {
        Some(action) if action == Action::Audited.name() => " (only observed, NOT stopped)",
        Some(_) => " (stopped)",
        None => "",
    };
    let fixed = [
        ("summary", format!("{}{outcome}", alert.name.facts().summary)),
        ("count", alert.count.to_string()),
        ("runbook", alert.name.runbook()),
    ];
    alert.annotations.clone().into_iter().chain(fixed.map(|(key, value)| (key.to_owned(), value))).collect()
}

fn common(all: impl Iterator<Item = Pairs>) -> Pairs {
    let shared = |mut kept: Pairs, next: Pairs| {
        kept.retain(|key, value| next.get(key) == Some(value));
        kept
    };
    all.reduce(shared).unwrap_or_default()
}
