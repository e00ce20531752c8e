//! From a history to the text of a policy.

use std::{collections::HashMap, net::IpAddr, path::Path};

use agent_api::{Disposition, Event, Rule};
use agent_common::{
    limits,
    violation::{Kind, Severity},
};

use super::{
    Error, History, Outcome,
    act::{Act, ISOLATED},
    bounds::{Bounds, exact},
    grants::{Grant, Grants},
    groups::Groups,
    judge::{Judge, Ruling},
    objection::Objection,
    render,
};
use crate::{AddressRule, Compiled, HostRule, Policy, PortRange};

/// The text has been checked as `paddock check` would.
pub fn draft(
    history: &History,
    name: Option<&str>,
    state_dir: &Path,
    node_addresses: &[IpAddr],
) -> Result<String, Error> {
    let [in_force] = Vec::from_iter(&history.policy_names)[..] else {
        return Err(Error::SeveralPolicies(Vec::from_iter(history.policy_names.iter().cloned()).join(", ")));
    };
    let base = history.policies.last().cloned().unwrap_or_else(|| Policy::named(in_force, ""));
    let bounds = Bounds::new(&base, state_dir, node_addresses).map_err(Error::InForce)?;
    let mut grants = Grants::default();
    history.each_act(|event, act| {
        if let Some(act) = act.ok().filter(|_| is_needed(event)) {
            bounds.grants_for(&act, event).into_iter().flatten().for_each(|grant| grants.add(grant));
        }
    })?;
    let policy = Policy { name: name.unwrap_or(in_force).to_owned(), ..grants.into_policy(&bounds) };

    // What is listed comes from the text itself, so that the list cannot differ from a replay's.
    let compiled = checked(&render::rules(&policy, &HashMap::new()))?;
    let judge = Judge { policy: &compiled, node_addresses };
    let (mut left_out, mut uses) = (Groups::new(), HashMap::<Rule, u64>::new());
    history.each_act(|event, act| {
        if act == Err(ISOLATED) {
            return left_out.add(Objection::Isolated, event, None, None);
        }
        let act = act.ok();
        let judged = act.as_ref().and_then(|act| Some((act, judge.rule_on(act, event).ok()?)));
        match judged {
            Some((_, ruling)) if ruling.allows => {
                let count = uses.entry(ruling.rule).or_default();
                *count = count.saturating_add(event.count);
            }
            Some((_, ruling)) if Outcome::of(event, &ruling) == Outcome::Routine => {}
            Some((act, ruling)) => {
                let objection = objection(&bounds, act, event, &ruling);
                left_out.add(
                    objection,
                    event,
                    Some(act),
                    question(act).filter(|_| objection == Objection::Private),
                );
            }
            None if matches!(act, Some(Act::Limit(..))) => {}
            None => left_out.add(Objection::Unjudged, event, act.as_ref(), None),
        }
    })?;
    let text = [
        render::preface(history),
        render::rules(&policy, &uses),
        render::left_out(left_out.into_list()),
        render::dropped(&base, &policy),
    ];
    let text = text.concat();
    checked(&text).map(|_| text)
}

/// Whether it took place, and may have been missed if it had not.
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

fn objection(bounds: &Bounds, act: &Act, event: &Event, ruling: &Ruling) -> Objection {
    match bounds.grants_for(act, event).as_deref() {
        Err(objection) => *objection,
        Ok(_) if !is_needed(event) => Objection::WasStopped,
        Ok([Grant::Resolver(_)]) => Objection::Resolver,
        Ok(_) if ruling.kind == Some(Kind::ReadOnly) => Objection::Settings,
        Ok([Grant::Listed(_) | Grant::ChosenRoot(_)]) => Objection::Protected,
        Ok(_) => Objection::TooMany,
    }
}

/// The rule that would open a private address, for a person to decide on.
fn question(act: &Act) -> Option<String> {
    let Act::Connect { to, protocol, name } = *act else { return None };
    let (prefix, protocol) = (to.ip().to_canonical().into(), Some(protocol));
    let ports = Vec::from_iter((to.port() != 0).then(|| PortRange::single(to.port())));
    Some(match name {
        Some(name) => {
            HostRule { within: vec![prefix], protocol, ..HostRule::new(exact(name)?, ports) }.to_string()
        }
        None => AddressRule { prefix, ports, protocol }.to_string(),
    })
}
