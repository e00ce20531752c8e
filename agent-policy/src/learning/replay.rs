//! What a policy would have made of a history.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

use agent_api::{Disposition, Event};
use agent_common::violation::Severity;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    Error, Group, History,
    groups::Groups,
    judge::{Judge, Ruling},
};
use crate::{Compiled, Policy};

/// In the order of their weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It got through, allowed or audited, and would not.
    NewlyStopped,
    NewlyAllowed,
    /// It was audited, and would be no violation.
    Granted,
    Unjudged,
    /// Newly stopped, but programs go on without.
    Routine,
    StillStopped,
    StillAllowed,
}

impl Outcome {
    pub const ALL: [Self; 7] = [
        Self::NewlyStopped,
        Self::NewlyAllowed,
        Self::Granted,
        Self::Unjudged,
        Self::Routine,
        Self::StillStopped,
        Self::StillAllowed,
    ];

    pub(super) fn of(event: &Event, ruling: &Ruling) -> Self {
        match (event.action == Disposition::Denied, event.is_violation(), ruling.allows) {
            (true, _, true) => Self::NewlyAllowed,
            (true, _, false) => Self::StillStopped,
            (false, true, true) => Self::Granted,
            (false, false, true) => Self::StillAllowed,
            (false, true, false) if event.severity == Severity::Noise => Self::Routine,
            (false, _, false) => Self::NewlyStopped,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Replay {
    pub policy: String,
    pub sandboxes: usize,
    pub from: Timestamp,
    pub until: Timestamp,
    pub totals: BTreeMap<Outcome, u64>,
    /// By outcome, and then the largest first.
    pub groups: Vec<Judged>,
    pub caveats: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Judged {
    pub outcome: Outcome,
    pub control: &'static str,
    /// The policy's rule, or why it cannot be judged.
    pub rule: String,
    #[serde(flatten)]
    pub group: Group,
}

pub fn replay(history: &History, policy: &Compiled, node_addresses: &[IpAddr]) -> Result<Replay, Error> {
    let judge = Judge { policy, node_addresses };
    let (mut groups, mut totals) =
        (Groups::new(), BTreeMap::from(Outcome::ALL.map(|outcome| (outcome, 0_u64))));
    history.each_act(|event, act| {
        let (outcome, rule, remedy) =
            match act.as_ref().map_err(|doubt| *doubt).and_then(|act| judge.rule_on(act, event)) {
                Ok(ruling) => (Outcome::of(event, &ruling), ruling.rule.to_string(), ruling.remedy),
                Err(doubt) => (Outcome::Unjudged, doubt.to_owned(), None),
            };
        totals.entry(outcome).and_modify(|total| *total = total.saturating_add(event.count));
        groups.add((outcome, event.control.name(), rule), event, act.as_ref().ok(), remedy);
    })?;
    let groups = groups.into_list().into_iter();
    let mut groups = Vec::from_iter(groups.map(|((outcome, control, rule), group)| Judged {
        outcome,
        control,
        rule,
        group,
    }));
    groups.sort_by_key(|judged| (judged.outcome, Reverse(judged.group.count)));
    Ok(Replay {
        policy: policy.policy.name.clone(),
        sandboxes: history.sandboxes,
        from: history.from,
        until: history.until,
        caveats: history.caveats.iter().cloned().chain(blind_spots(history, &policy.policy)).collect(),
        totals,
        groups,
    })
}

fn blind_spots(history: &History, policy: &Policy) -> Vec<String> {
    let spots = policy.blind_spots(&history.policies).into_iter();
    let mut caveats =
        Vec::from_iter(spots.map(|what| format!("Not judged: the policy {what} are not recorded.")));
    if policy.modes.summary() != "enforce" {
        caveats.push("The policy is not all in enforce mode, and was judged as if it were.".to_owned());
    }
    caveats
}
