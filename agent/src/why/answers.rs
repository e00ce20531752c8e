//! Composes the answer to a sandbox's question.

use std::{collections::BTreeSet, sync::Arc};

use agent_api::why::{Answer, Question};
use agent_policy::{NetworkDefault, PathList, Policy};
use anyhow::{Context, Result, ensure};

use crate::{
    events::Reporter,
    grants::Grants,
    reconciler::{Reconciler, Sandbox},
};

const LISTED: usize = 12;

#[derive(Clone)]
pub struct Sources {
    pub reconciler: Arc<Reconciler>,
    pub reporter: Reporter,
    pub grants: Option<Arc<Grants>>,
}

impl Sources {
    pub async fn answer(&self, sandbox: &Sandbox, question: Question) -> Result<Answer> {
        let refusals = async |question| {
            self.reporter.ask(sandbox.cgroup.id, question).await.context("Paddock is stopping")
        };
        let grants =
            || self.grants.as_ref().context("this run was started without the daemon, so nobody can answer");
        let request = match question {
            Question::Ask { scope, seconds, reason } => {
                ensure!(
                    !sandbox.policy.policy.ask.is_empty(),
                    "the policy has no `ask`, so this sandbox may not make requests"
                );
                grants()?.ask(sandbox, scope, &refusals(Question::Recent).await?, seconds, reason).await?
            }
            Question::StateOf(id) => grants()?.state_of(sandbox, &id)?,
            question => {
                let policy = &self.reconciler.granted_policy(sandbox)?.policy;
                let may_ask = if self.grants.is_some() { policy.ask.clone() } else { Vec::new() };
                return Ok(Answer { refusals: refusals(question).await?, may_ask, ..allowed_by(policy) });
            }
        };
        Ok(Answer { request: Some(request), ..Answer::default() })
    }
}

/// What the sandbox may do instead.
fn allowed_by(policy: &Policy) -> Answer {
    let first = |all: Vec<String>| {
        let mut seen = BTreeSet::new();
        let mut all = all.into_iter().filter(|it| seen.insert(it.clone()));
        let listed = Vec::from_iter(all.by_ref().take(LISTED));
        let more = Some(all.count()).filter(|&more| more > 0).map(|more| format!("and {more} more"));
        listed.into_iter().chain(more).collect()
    };
    let hosts = policy.hosts.iter().map(|rule| &rule.value.host);
    let hosts = hosts.chain(policy.credentials.iter().map(|credential| &credential.value.host));
    let public = (policy.default == NetworkDefault::Public).then(|| "any public address".to_owned());
    let addresses = policy.allow.iter().map(|rule| rule.prefix.to_string());
    Answer {
        writable: first(policy.listed(PathList::Write).map(ToString::to_string).collect()),
        reachable: first(public.into_iter().chain(hosts.map(ToString::to_string)).chain(addresses).collect()),
        ..Answer::default()
    }
}
