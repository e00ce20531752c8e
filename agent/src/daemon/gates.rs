//! Runtimes that wait for the daemon's word before they start a container.

use std::time::{Duration, Instant};

use agent_api::{EngineState, EngineStatus};

use crate::{
    control::{Answer, Start},
    discovery::{self, Container},
    enforcer::Enforcer,
};

/// An engine sends its event before it calls the runtime, so this passes only if something is wrong.
const WAIT_LIMIT: Duration = Duration::from_secs(30);

struct Waiting {
    start: Start,
    since: Instant,
    answer: Answer<()>,
}

#[derive(Default)]
pub struct Gates(Vec<Waiting>);

impl Gates {
    pub fn add(&mut self, start: Start, answer: Answer<()>) {
        self.0.push(Waiting { start, since: Instant::now(), answer });
    }

    /// Answers those that can be answered. In doubt a container does not start.
    pub fn settle(&mut self, enforcer: &mut Enforcer, engines: &[EngineStatus]) {
        for waiting in std::mem::take(&mut self.0) {
            match verdict(&waiting, enforcer, engines) {
                // A runtime that has left needs no answer.
                Some(verdict) => drop(waiting.answer.send(verdict)),
                None => self.0.push(waiting),
            }
        }
    }
}

fn verdict(
    waiting: &Waiting,
    enforcer: &mut Enforcer,
    engines: &[EngineStatus],
) -> Option<Result<(), String>> {
    if !enforcer.proof().is_complete() {
        return Some(Err(format!("the daemon is not enforcing: {}", enforcer.proof().complaint())));
    }
    if enforcer.selection().for_pods().next().is_some() {
        let Some(pid) = waiting.start.pid else {
            return Some(Err("the wrapper cannot tell which pod it is in; use `paddock hook`".to_owned()));
        };
        match discovery::cgroup_of(pid) {
            Ok(cgroup) => {
                if let Some(uid) = discovery::lineage(&cgroup).find_map(discovery::pod_uid) {
                    return pod_verdict(&uid, &cgroup, waiting, enforcer);
                }
            }
            Err(error) => return Some(Err(error.to_string())),
        }
    }
    if !enforcer.selection().matches_containers() {
        return Some(Ok(()));
    }
    if let Some(container) =
        enforcer.container(&waiting.start.container).filter(|known| known.kept_under.is_none())
    {
        if enforcer.selection().claims_on(&container.guises()).next().is_some() {
            return Some(check_matched(container.clone(), waiting.start.pid, enforcer));
        }
        // Its labels and image never change, but it may have been renamed while its engine was away.
        let is_current = |engine: &EngineStatus| {
            engine.socket == container.socket && engine.state == EngineState::Connected
        };
        if !enforcer.selection().matches_names() || engines.iter().any(is_current) {
            return Some(Ok(()));
        }
    }
    (waiting.since.elapsed() > WAIT_LIMIT).then(|| {
        let engines: Vec<_> = engines.iter().map(ToString::to_string).collect();
        Err(format!("no engine has told the daemon of it ({})", engines.join("; ")))
    })
}

fn pod_verdict(
    uid: &str,
    cgroup: &str,
    waiting: &Waiting,
    enforcer: &Enforcer,
) -> Option<Result<(), String>> {
    if !enforcer.pods.known.contains_key(uid) {
        return (waiting.since.elapsed() > WAIT_LIMIT)
            .then(|| Err("the daemon has not heard of its pod".to_owned()));
    }
    Some(match enforcer.policy_for(uid) {
        Some(policy) if !enforcer.is_sandboxed(cgroup) => {
            Err(format!("policy {policy} matches its pod, which is not confined"))
        }
        _ => Ok(()),
    })
}

fn check_matched(container: Container, pid: Option<u32>, enforcer: &mut Enforcer) -> Result<(), String> {
    // A stopped container may have made room for others.
    enforcer.learn(vec![container]).map_err(|error| error.to_string())?;
    match pid.map(discovery::cgroup_of).transpose().map_err(|error| error.to_string())? {
        Some(cgroup) if !enforcer.is_sandboxed(&cgroup) => {
            Err(format!("a policy matches it, but its cgroup {cgroup:?} is not its own"))
        }
        _ => Ok(()),
    }
}
