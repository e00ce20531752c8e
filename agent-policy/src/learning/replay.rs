//! Evaluates recorded events against a policy, and compares the result with what happened.

use std::{cmp::Reverse, collections::BTreeMap};

use agent_api::{Disposition, Event};
use agent_common::violation::Severity;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    Error, Group, History,
    evaluator::{Decision, Evaluator},
    groups::Groups,
};
use crate::{Compiled, NodeAddress, Policy};

/// How the result differs from what happened. The most important outcomes come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It was allowed or audited, and would now be refused.
    NewlyStopped,
    NewlyAllowed,
    /// It was audited, and would no longer be a violation.
    Granted,
    /// The event does not record enough to evaluate it.
    Unjudged,
    /// Newly stopped, but with the severity `noise`: programs carry on without it.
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

    pub(super) fn of(event: &Event, decision: &Decision) -> Self {
        match (event.action == Disposition::Denied, event.is_violation(), decision.allows) {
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
    /// Sorted by outcome, and then by descending count.
    pub groups: Vec<ReplayGroup>,
    pub caveats: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct ReplayGroup {
    pub outcome: Outcome,
    pub control: &'static str,
    /// The rule that decides, or why the events cannot be evaluated.
    pub rule: String,
    #[serde(flatten)]
    pub group: Group,
}

pub fn replay(history: &History, policy: &Compiled, node_addresses: &[NodeAddress]) -> Result<Replay, Error> {
    let evaluator = Evaluator { policy, node_addresses };
    let (mut groups, mut totals) =
        (Groups::new(), BTreeMap::from(Outcome::ALL.map(|outcome| (outcome, 0_u64))));
    history.each_attempt(&policy.policy, |event, attempt| {
        let (outcome, rule, remedy) = match attempt
            .as_ref()
            .map_err(|cause| *cause)
            .and_then(|attempt| evaluator.evaluate(attempt, event))
        {
            Ok(decision) => (Outcome::of(event, &decision), decision.rule.to_string(), decision.remedy),
            Err(cause) => (Outcome::Unjudged, cause.to_owned(), None),
        };
        totals.entry(outcome).and_modify(|total| *total = total.saturating_add(event.count));
        groups.add((outcome, event.control.name(), rule), event, attempt.as_ref().ok(), remedy);
    })?;
    let groups = groups.into_list().into_iter();
    let mut groups = Vec::from_iter(groups.map(|((outcome, control, rule), group)| ReplayGroup {
        outcome,
        control,
        rule,
        group,
    }));
    groups.sort_by_key(|evaluated| (evaluated.outcome, Reverse(evaluated.group.count)));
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
        Vec::from_iter(spots.map(|what| format!("Not evaluated: the policy {what} are not recorded.")));
    if policy.modes.summary() != "enforce" {
        caveats
            .push("The policy is not entirely in enforce mode, but was evaluated as if it were.".to_owned());
    }
    caveats
}
