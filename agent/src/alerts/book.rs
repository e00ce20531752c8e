//! The alerts that are open, and what the receiver knows of each.

use std::{collections::BTreeMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    catalogue::{Name, Trigger},
    sighting::{Pairs, Sighting},
};

/// Past this many alerts of one name, new ones lose their `sandbox` label, and past twice as many all but `action`.
/// So a flood is bounded, still counted, and crowds out no alert of another name.
pub const DETAILED: usize = 50;
/// How long a state's alert outlasts it. That spans several looks, and keeps it from flapping.
const LINGER: Duration = Duration::from_mins(1);
/// Lets the repeats of an act, and the alerts of one incident, leave together.
const GATHER: Duration = Duration::from_secs(2);
const GIVE_UP_AFTER: Duration = Duration::from_hours(1);
/// Less than this is the time between reading two clocks.
const SMALLEST_STEP: SignedDuration = SignedDuration::from_secs(2);

/// How often a receiver hears of an alert that goes on firing.
#[derive(Clone, Copy)]
pub struct Pace {
    pub if_changed: Duration,
    pub anyway: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Alert {
    pub name: Name,
    pub labels: Pairs,
    /// Those of its first act, or of the latest look at its state.
    pub annotations: Pairs,
    pub count: u64,
    pub began: Timestamp,
    pub until: Timestamp,
    /// False while it is short of its trigger.
    has_fired: bool,
    /// When the receiver last took it, and with what count.
    told: Option<(Timestamp, u64)>,
}

impl Alert {
    /// One that the receiver has yet to take stays open, as Alertmanager tells nobody of an alert that comes resolved.
    pub fn is_resolved(&self, now: Timestamp) -> bool {
        self.told.is_some() && now >= self.until
    }

    fn shift(&mut self, by: SignedDuration) {
        for time in [&mut self.began, &mut self.until].into_iter().chain(self.told.as_mut().map(|(at, _)| at))
        {
            *time = time.checked_add(by).unwrap_or(*time);
        }
    }

    fn is_due(&self, pace: Pace, now: Timestamp) -> bool {
        let is_stale = |(at, count): (Timestamp, u64)| {
            // The clock may have been set back.
            now < at || now >= at + if count == self.count { pace.anyway } else { pace.if_changed }
        };
        self.has_fired && (self.is_resolved(now) || self.told.is_none_or(is_stale))
    }
}

pub struct Book {
    hold: Duration,
    open: BTreeMap<Name, BTreeMap<Pairs, Alert>>,
    /// Alerts, or their ends, that the receiver never took.
    pub abandoned: u64,
    /// By the wall clock that the alerts' times refer to.
    booted_at: Option<Timestamp>,
}

impl Book {
    pub fn new(hold: Duration) -> Self {
        Self { hold, open: BTreeMap::new(), abandoned: 0, booted_at: None }
    }

    pub fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.open.values().flat_map(BTreeMap::values)
    }

    pub fn firing(&self) -> u64 {
        self.alerts().filter(|alert| alert.has_fired).count() as u64
    }

    /// Moves the alerts along when the wall clock is set, so that none is given up early or fires without end.
    pub fn follow_clock(&mut self, booted_at: Timestamp) {
        let step = booted_at.duration_since(*self.booted_at.get_or_insert(booted_at));
        if step.abs() >= SMALLEST_STEP {
            self.booted_at = Some(booted_at);
            self.open.values_mut().flat_map(BTreeMap::values_mut).for_each(|alert| alert.shift(step));
        }
    }

    /// The clock may have been set since it was saved. So one that seems too old, or from the future, has just ended.
    pub fn restore(&mut self, mut alert: Alert, now: Timestamp) {
        let ends_in = alert.until.duration_since(now);
        let plausible = if ends_in.is_negative() { GIVE_UP_AFTER } else { self.life(alert.name) + GATHER };
        if ends_in.unsigned_abs() >= plausible {
            alert.shift(-ends_in);
        }
        self.open.entry(alert.name).or_default().insert(alert.labels.clone(), alert);
    }

    fn life(&self, name: Name) -> Duration {
        match name.facts().trigger {
            Trigger::Acts(_) => self.hold,
            Trigger::State(_) => LINGER,
        }
    }

    pub fn raise(&mut self, Sighting { name, mut labels, annotations, count }: Sighting, now: Timestamp) {
        let until = now + self.life(name);
        let open = self.open.entry(name).or_default();
        if open.len() >= DETAILED && !open.contains_key(&labels) {
            labels.remove("sandbox");
        }
        if open.len() >= 2 * DETAILED && !open.contains_key(&labels) {
            labels.retain(|key, _| key == "action");
        }
        let alert = open.entry(labels).or_insert_with_key(|labels| Alert {
            name,
            labels: labels.clone(),
            annotations: annotations.clone(),
            count: 0,
            began: now,
            until,
            has_fired: false,
            told: None,
        });
        match name.facts().trigger {
            Trigger::Acts(enough) => {
                alert.count = alert.count.saturating_add(count);
                alert.has_fired |= alert.count >= enough;
                // A trickle must not add up to a burst.
                if alert.has_fired {
                    alert.until = until;
                }
            }
            Trigger::State(long_enough) => {
                (alert.count, alert.annotations, alert.until) = (count, annotations, until);
                alert.has_fired |= now >= alert.began + long_enough;
            }
        }
    }

    /// Forgets what came to nothing or is too old to tell, and gives what the receiver should hear.
    pub fn due(&mut self, pace: Pace, is_last_chance: bool, now: Timestamp) -> Vec<Alert> {
        for open in self.open.values_mut() {
            open.retain(|_, alert| {
                let is_kept =
                    now < alert.until + if alert.has_fired { GIVE_UP_AFTER } else { Duration::ZERO };
                self.abandoned += u64::from(alert.has_fired && !is_kept);
                is_kept
            });
        }
        let due = || self.alerts().filter(|alert| alert.is_due(pace, now));
        let is_fresh = |alert: &Alert| (alert.began..alert.began + GATHER).contains(&now);
        if is_last_chance || !due().all(is_fresh) { due().cloned().collect() } else { Vec::new() }
    }

    /// The receiver took `sent`, as it was at the time `at`.
    pub fn settle(&mut self, sent: &Alert, at: Timestamp) {
        let life = self.life(sent.name);
        let open = self.open.entry(sent.name).or_default();
        let Some(alert) = open.get_mut(&sent.labels) else { return };
        if !sent.is_resolved(at) {
            if alert.told.replace((at, sent.count)).is_none() {
                alert.until = alert.until.max(at + life);
            }
        } else if alert.until == sent.until {
            open.remove(&sent.labels);
        } else {
            // It was raised again while its end was on the way.
            (alert.began, alert.told) = (at, None);
        }
    }
}
