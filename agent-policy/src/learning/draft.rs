//! Drafts the text of a policy from recorded events.

use std::{collections::HashMap, path::Path};

use agent_api::{Disposition, Event, Rule};
use agent_common::{
    limits,
    violation::{Kind, Severity},
};

use super::{
    Error, History, Outcome,
    attempt::{Attempt, ISOLATED},
    bounds::{Bounds, exact},
    evaluator::{BY_PROGRAM, Decision, Evaluator},
    exclusion::Exclusion,
    grants::{Grant, Grants},
    groups::Groups,
    render,
};
use crate::{AddressRule, Compiled, HostRule, NodeAddress, Policy, PortRange};

/// Returns the draft as YAML, validated as `paddock check` would.
pub fn draft(
    history: &History,
    name: Option<&str>,
    state_dir: &Path,
    node_addresses: &[NodeAddress],
) -> Result<String, Error> {
    let [in_force] = Vec::from_iter(&history.policy_names)[..] else {
        return Err(Error::SeveralPolicies(Vec::from_iter(history.policy_names.iter().cloned()).join(", ")));
    };
    let base = history.policies.last().cloned().unwrap_or_else(|| Policy::named(in_force, ""));
    let bounds = Bounds::new(&base, state_dir, node_addresses).map_err(Error::InForce)?;
    let mut grants = Grants::default();
    history.each_attempt(&base, |event, attempt| {
        if let Some(attempt) = attempt.ok().filter(|_| is_needed(event)) {
            bounds.grants_for(&attempt, event).into_iter().flatten().for_each(|grant| grants.add(grant));
        }
    })?;
    let policy = Policy { name: name.unwrap_or(in_force).to_owned(), ..grants.into_policy(&bounds) };

    // Evaluate the rendered text itself, so that the list of exclusions cannot differ from what `replay` reports.
    let compiled = checked(&render::rules(&policy, &HashMap::new()))?;
    let evaluator = Evaluator { policy: &compiled, node_addresses };
    let (mut left_out, mut uses) = (Groups::new(), HashMap::<Rule, u64>::new());
    history.each_attempt(&base, |event, attempt| {
        if attempt == Err(ISOLATED) {
            return left_out.add(Exclusion::Isolated, event, None, None);
        }
        let attempt = attempt.ok();
        let evaluated = attempt.as_ref().map(|attempt| (attempt, evaluator.evaluate(attempt, event)));
        match evaluated {
            Some((_, Ok(decision))) if decision.allows => {
                let count = uses.entry(decision.rule).or_default();
                *count = count.saturating_add(event.count);
            }
            Some((_, Ok(decision))) if Outcome::of(event, &decision) == Outcome::Routine => {}
            Some((attempt, Ok(decision))) => {
                let exclusion = exclusion(&bounds, attempt, event, &decision);
                left_out.add(
                    exclusion,
                    event,
                    Some(attempt),
                    question(attempt).filter(|_| exclusion == Exclusion::Private),
                );
            }
            Some((Attempt::Limit(..), Err(_))) => {}
            Some((attempt, Err(BY_PROGRAM))) => {
                if event.is_violation() {
                    left_out.add(Exclusion::Protected, event, Some(attempt), None);
                }
            }
            // The event lacks the address, or the requests in a tunnel, but the draft has rules for the host.
            Some((&Attempt::Proxied { name, port, .. }, Err(_)))
                if is_needed(event) && compiled.has_rule_at(name, port) => {}
            Some((_, Err(_))) | None => left_out.add(Exclusion::NotEvaluated, event, attempt.as_ref(), None),
        }
    })?;
    let text = [
        render::preface(history),
        render::rules(&policy, &uses),
        render::left_out(left_out.into_list()),
        render::dropped(&base, &compiled.policy),
    ];
    let text = text.concat();
    checked(&text).map(|_| text)
}

/// Whether the operation succeeded, and the workload may depend on it.
fn is_needed(event: &Event) -> bool {
    !event.is_violation() || (event.action == Disposition::Audited && event.severity != Severity::Noise)
}

fn checked(text: &str) -> Result<Compiled, Error> {
    if text.len() > limits::POLICY_FILE_BYTES {
        return Err(Error::TooLong);
    }
    crate::parse(text, "the draft")
        .and_then(|mut policies| Compiled::new(policies.remove(0)))
        .map_err(Error::Draft)
}

fn exclusion(bounds: &Bounds, attempt: &Attempt, event: &Event, decision: &Decision) -> Exclusion {
    match bounds.grants_for(attempt, event).as_deref() {
        Err(exclusion) => *exclusion,
        Ok(_) if !is_needed(event) => Exclusion::WasDenied,
        Ok([Grant::Resolver(_)]) => Exclusion::Resolver,
        Ok(_) if decision.kind == Some(Kind::ReadOnly) => Exclusion::Settings,
        Ok([Grant::ExistingHost(_) | Grant::ExistingRoot(_) | Grant::Profile(_)]) => Exclusion::Protected,
        Ok(_) => Exclusion::TooMany,
    }
}

/// The rule that would allow a private address, which the draft suggests in a comment.
fn question(attempt: &Attempt) -> Option<String> {
    let Attempt::Connect { to, protocol, name } = *attempt else { return None };
    let (prefix, protocol) = (to.ip().to_canonical().into(), Some(protocol));
    let ports = Vec::from_iter((to.port() != 0).then(|| PortRange::single(to.port())));
    Some(match name {
        Some(name) => {
            HostRule { within: vec![prefix], protocol, ..HostRule::new(exact(name)?, ports) }.to_string()
        }
        None => AddressRule { prefix, ports, protocol }.to_string(),
    })
}
