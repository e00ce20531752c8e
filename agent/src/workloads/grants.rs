//! A sandbox's grants, and the policies that they compile to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use agent_api::Scope;
use agent_common::grants::{Period, Schedule, ScheduleKey};
use agent_policy::{Compiled, PathPattern};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub scope: Scope,
    /// In nanoseconds since boot, so that a step of the wall clock does not move it.
    pub deadline: u64,
    pub by: String,
    pub note: Option<String>,
}

impl Grant {
    pub fn until(&self) -> Timestamp {
        agent_sys::booted_at() + Duration::from_nanos(self.deadline)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SandboxGrants {
    /// The id of the sandbox's cgroup. A later sandbox may have the same path.
    pub sandbox: u64,
    /// In the order of their deadlines.
    pub live: Vec<Grant>,
    /// Every path that a grant has let it write. What it wrote there must still not run once the grant has ended.
    pub was_writable: Vec<PathPattern>,
    /// `None` until it is compiled, and while no policy matches the sandbox.
    #[serde(skip)]
    pub widened: Option<Arc<Widened>>,
}

/// A policy, compiled for each period between two deadlines.
pub struct Widened {
    pub base: Arc<Compiled>,
    /// Each period's end, and its policy.
    pub periods: Vec<(u64, Arc<Compiled>)>,
    /// By grant, why this policy does not allow it.
    pub faults: BTreeMap<String, String>,
}

impl SandboxGrants {
    /// Compiles the grants into a policy, leaving out each that it does not allow.
    pub fn widen(&self, base: &Arc<Compiled>) -> Widened {
        let compile = |scopes: &[&Scope]| base.with_grants(scopes, &self.was_writable).map(Arc::new);
        let (mut periods, mut faults, mut scopes) = (Vec::new(), BTreeMap::new(), Vec::new());
        if !self.was_writable.is_empty() && base.needs_exec_hooks() {
            let last = compile(&[]).inspect_err(|cause| tracing::warn!("{}: {cause}", base.policy.name));
            periods.extend(last.map(|policy| (u64::MAX, policy)));
        }
        // From the last deadline back, each period has one grant more.
        for grant in self.live.iter().rev() {
            scopes.push(&grant.scope);
            match compile(&scopes) {
                Ok(policy) => {
                    periods.retain(|&(until, _)| until != grant.deadline);
                    periods.insert(0, (grant.deadline, policy));
                }
                Err(cause) => {
                    scopes.pop();
                    faults.insert(grant.id.clone(), cause);
                }
            }
        }
        Widened { base: Arc::clone(base), periods, faults }
    }

    /// Its entry in the kernel's map, if it needs one.
    pub fn schedule(&self) -> Option<(ScheduleKey, Schedule)> {
        let Widened { base, periods, .. } = self.widened.as_deref().filter(|it| !it.periods.is_empty())?;
        let mut schedule = Schedule::default();
        for (slot, (until, policy)) in schedule.periods.iter_mut().zip(periods) {
            *slot = Period { until: *until, policy: policy.key() };
        }
        Some((ScheduleKey { sandbox: self.sandbox, policy: base.key() }, schedule))
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.widened.iter().flat_map(|widened| &widened.periods).map(|(_, policy)| policy)
    }
}
