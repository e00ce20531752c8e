//! Runtimes that wait for the daemon's word before they start a container.

use std::time::{Duration, Instant};

use crate::{control::Answer, enforcer::Enforcer, model::EngineStatus};

/// An engine sends its event before it calls the runtime, so this passes only if something is wrong.
const WAIT_LIMIT: Duration = Duration::from_secs(30);

struct Waiting {
    container: String,
    since: Instant,
    answer: Answer<()>,
}

#[derive(Default)]
pub struct Gates(Vec<Waiting>);

impl Gates {
    pub fn add(&mut self, container: String, answer: Answer<()>) {
        self.0.push(Waiting { container, since: Instant::now(), answer });
    }

    /// Answers those that can be answered. In doubt a container does not start.
    pub fn settle(&mut self, enforcer: &Enforcer, engines: &[EngineStatus]) {
        for waiting in std::mem::take(&mut self.0) {
            match verdict(&waiting, enforcer, engines) {
                // A runtime that has left needs no answer.
                Some(verdict) => drop(waiting.answer.send(verdict)),
                None => self.0.push(waiting),
            }
        }
    }
}

fn verdict(waiting: &Waiting, enforcer: &Enforcer, engines: &[EngineStatus]) -> Option<Result<(), String>> {
    if !enforcer.proof().is_complete() {
        return Some(Err(format!("the daemon is not enforcing: {}", enforcer.proof().complaint())));
    }
    if !enforcer.selection().matches_containers() {
        return Some(Ok(()));
    }
    if let Some(container) = enforcer.container(&waiting.container) {
        let is_matched = enforcer.selection().claims_on(&container.guises()).next().is_some();
        let is_left_out = is_matched && enforcer.policy_of_container(&waiting.container).is_none();
        return Some(if is_left_out {
            Err("it could not be registered; the daemon's log says why".to_owned())
        } else {
            Ok(())
        });
    }
    (waiting.since.elapsed() > WAIT_LIMIT).then(|| {
        let engines: Vec<_> = engines.iter().map(ToString::to_string).collect();
        Err(format!("no engine has told the daemon its labels ({})", engines.join("; ")))
    })
}
