//! Grants and the requests for them, as operators and sandboxes see them. Each change is journalled.
//!
//! The reconciler puts a grant into the kernel, which ends it on time whatever happens here.

mod mount_view;
mod paths;
mod requests;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use agent_api::{
    AccessRequest, Details, Lifecycle, Operation, Printable, RequestState, SandboxRef, Scope,
    check_grant_duration, hex,
    why::{Receipt, Refusal},
};
use agent_dataplane::Cgroup;
use agent_sys::{lock, nanos_since_boot};
use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use self::requests::Requests;
use crate::{
    events::Events,
    reconciler::{Reconciler, Sandbox, State},
    workloads::Grant,
};

/// How often the next deadline is looked for again. A timer does not run while the machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

/// Who gives an order, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operator {
    pub by: String,
    pub note: Option<String>,
}

/// A grant that was made or ended, or a request that was rejected.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub id: String,
    pub sandbox: SandboxRef,
    pub scope: Scope,
    /// The deadline of a new grant.
    pub until: Option<Timestamp>,
    /// Why a new grant may not be enough.
    pub caveat: Option<String>,
}

pub struct Grants {
    reconciler: Arc<Reconciler>,
    events: Events,
    requests: Mutex<Requests>,
    /// The daemon's policies and state, which no grant makes writable.
    own_paths: Vec<PathBuf>,
}

/// The id of a grant or a request. It is random, so that an order from before a restart cannot hit another.
fn new_id() -> Result<String> {
    let random = ring::rand::generate::<[u8; 4]>(&ring::rand::SystemRandom::new());
    Ok(hex(&random.map_err(|_| anyhow!("no random bytes"))?.expose()))
}

fn next_deadline(state: &State) -> Option<u64> {
    state.workloads.grants.values().filter_map(|grants| Some(grants.live.first()?.deadline)).min()
}

impl Grants {
    pub fn new(reconciler: Arc<Reconciler>, events: Events, own_paths: Vec<PathBuf>) -> Self {
        Self { reconciler, events, requests: Mutex::default(), own_paths }
    }

    pub async fn grant(
        &self,
        sandbox: SandboxRef,
        scopes: Vec<Scope>,
        duration: Duration,
        operator: Operator,
    ) -> Result<Vec<Change>> {
        let with_ids = scopes.into_iter().map(|scope| Ok((new_id()?, scope))).collect::<Result<_>>()?;
        self.add(sandbox, with_ids, duration, operator).await
    }

    async fn add(
        &self,
        sandbox: SandboxRef,
        scopes: Vec<(String, Scope)>,
        duration: Duration,
        operator: Operator,
    ) -> Result<Vec<Change>> {
        let cgroup = Cgroup { id: sandbox.id.cgroup().context("it has ended")?, path: sandbox.name.clone() };
        let duration = check_grant_duration(duration).map_err(|cause| anyhow!(cause))?;
        let (reconciler, at, all) = (Arc::clone(&self.reconciler), cgroup.clone(), scopes.clone());
        let own_paths = self.own_paths.clone();
        let check = move || {
            all.iter()
                .map(|(_, scope)| paths::check(&reconciler, &own_paths, &at, scope))
                .collect::<Result<Vec<_>>>()
        };
        let caveats = spawn_blocking(check).await??;

        let deadline = nanos_since_boot() + duration.as_nanos() as u64;
        let grant =
            |(id, scope)| Grant { id, scope, deadline, by: operator.by.clone(), note: operator.note.clone() };
        let grants = Vec::from_iter(scopes.into_iter().map(grant));
        self.reconciler.grant(cgroup, grants.clone()).await?;
        let mut changes = Vec::new();
        for (grant, caveat) in grants.into_iter().zip(caveats) {
            let until = Some(grant.until());
            changes.push(Change {
                id: grant.id,
                sandbox: sandbox.clone(),
                scope: grant.scope,
                until,
                caveat,
            });
        }
        self.journal(Operation::Grant, &changes, Some(&operator)).await.map(|()| changes)
    }

    /// Ends the grant with this id, or else every grant of the sandbox that `wanted` identifies.
    pub async fn revoke(&self, wanted: String, operator: Operator) -> Result<Vec<Change>> {
        let missing = format!("no grant has the id or the sandbox {wanted:?}; `paddock grants` lists them");
        let is_chosen = move |sandbox: &SandboxRef, grant: &Grant| {
            grant.id == wanted || sandbox.is_identified_by(&wanted)
        };
        let changes = self.end(is_chosen, Some(&operator)).await?;
        ensure!(!changes.is_empty(), missing);
        Ok(changes)
    }

    /// Ends grants and journals that, as revoked if there is an operator. If the maps fail, the reconciler retries.
    async fn end(
        &self,
        is_chosen: impl Fn(&SandboxRef, &Grant) -> bool + Send + 'static,
        operator: Option<&Operator>,
    ) -> Result<Vec<Change>> {
        let change = |(sandbox, grant): (SandboxRef, Grant)| {
            let until = Some(grant.until()).filter(|_| grant.deadline <= nanos_since_boot());
            Change { id: grant.id, sandbox, scope: grant.scope, until, caveat: None }
        };
        let (ended, outcome) = self.reconciler.end_grants(is_chosen).await?;
        let changes = Vec::from_iter(ended.into_iter().map(change));
        self.journal(operator.map_or(Operation::Expire, |_| Operation::Revoke), &changes, operator).await?;
        outcome.context("the BPF maps may still hold the grant, until a retry succeeds")?;
        Ok(changes)
    }

    /// Journals each grant that expires, and has the proxy close its connections. It never returns.
    pub async fn follow_deadlines(self: Arc<Self>) {
        let mut states = self.reconciler.watch();
        loop {
            let next = self.reconciler.read(next_deadline);
            let left = next.map(|deadline| Duration::from_nanos(deadline.saturating_sub(nanos_since_boot())));
            if left != Some(Duration::ZERO) {
                let changed = states.wait_for(|state| next_deadline(state) != next);
                drop(
                    tokio::time::timeout(left.map_or(Duration::MAX, |left| left.min(LONGEST_SLEEP)), changed)
                        .await,
                );
                continue;
            }
            if let Err(error) = self.end(|_, grant| grant.deadline <= nanos_since_boot(), None).await {
                tracing::warn!("a grant has ended, but cannot be removed: {error:#}");
                tokio::time::sleep(LONGEST_SLEEP).await;
            }
        }
    }

    async fn journal(
        &self,
        operation: Operation,
        changes: &[Change],
        operator: Option<&Operator>,
    ) -> Result<()> {
        for Change { id, sandbox, scope, until, .. } in changes {
            let (by, note) = operator.map(|it| (it.by.clone(), it.note.clone())).unzip();
            tracing::info!(
                "{operation} {id}: {} for {}",
                Printable(&scope.to_string()),
                Printable(&sandbox.title())
            );
            let details = Details::Grant { id: id.clone(), by, note: note.flatten(), until: *until };
            self.events.note(sandbox.clone(), Lifecycle::Grant(operation, scope.clone(), details)).await?;
        }
        Ok(())
    }

    /// The requests that wait for an operator, the oldest first. It blocks.
    pub fn pending(&self) -> Vec<AccessRequest> {
        let mut requests = lock(&self.requests);
        let cgroups = self.reconciler.dataplane.cgroups();
        requests.retain_sandboxes(|it| {
            let sandbox = it.id.cgroup().map(|id| Cgroup { id, path: it.name.clone() });
            sandbox.is_some_and(|sandbox| !cgroups.has_ended(&sandbox).unwrap_or(false))
        });
        requests.pending(Instant::now())
    }

    /// Files a sandbox's request. Without a scope, it is for the latest of its refusals.
    pub async fn ask(
        &self,
        sandbox: &Sandbox,
        scope: Option<Scope>,
        refusals: &[Refusal],
        seconds: u64,
        reason: String,
    ) -> Result<Receipt> {
        let scope = scope.map_or_else(|| requests::latest_scope(refusals), Ok)?;
        let request = requests::checked(
            AccessRequest {
                id: new_id()?,
                sandbox: self.reconciler.read(|state| state.reference(&sandbox.cgroup, &sandbox.policy)),
                scope,
                seconds,
                reason,
                time: Timestamp::now(),
            },
            &sandbox.policy.policy,
        )?;
        if let Some(earlier) = lock(&self.requests).admit(&request, Instant::now())? {
            return Ok(earlier);
        }
        // Nobody should be asked for what cannot be granted.
        let (policy, scope) = (Arc::clone(&sandbox.policy), request.scope.clone());
        let compiled = spawn_blocking(move || policy.with_grants(&[&scope], &[])).await?;
        compiled.map_err(|cause| anyhow!("no grant can allow this: {cause}"))?;

        let receipt = lock(&self.requests).add(request.clone(), Instant::now())?;
        let AccessRequest { id, sandbox, scope, reason, .. } = request;
        let details = Details::Grant { id, by: None, note: Some(reason), until: None };
        self.events.note(sandbox, Lifecycle::Grant(Operation::Ask, scope, details)).await.map(|()| receipt)
    }

    pub fn state_of(&self, sandbox: &Sandbox, id: &str) -> Result<Receipt> {
        lock(&self.requests).receipt(sandbox.cgroup.id.into(), id, Instant::now())
    }

    /// Grants a request, for as long as it asked unless there is a `duration`. It stays pending if that fails.
    pub async fn approve(
        &self,
        id: &str,
        duration: Option<Duration>,
        operator: Operator,
    ) -> Result<Vec<Change>> {
        let AccessRequest { id, sandbox, scope, seconds, .. } =
            lock(&self.requests).claim(id, Instant::now())?;
        let duration = duration.unwrap_or(Duration::from_secs(seconds));
        let changes = self.add(sandbox, vec![(id.clone(), scope)], duration, operator).await;
        let until = changes.iter().flatten().find_map(|change| change.until);
        let state = until.map_or(RequestState::Pending, |until| RequestState::Approved { until });
        lock(&self.requests).settle(&id, state, Instant::now());
        changes
    }

    pub async fn reject(&self, id: &str, operator: Operator) -> Result<Vec<Change>> {
        let AccessRequest { id, sandbox, scope, .. } = lock(&self.requests).claim(id, Instant::now())?;
        lock(&self.requests).settle(
            &id,
            RequestState::Rejected { note: operator.note.clone() },
            Instant::now(),
        );
        let changes = vec![Change { id, sandbox, scope, until: None, caveat: None }];
        self.journal(Operation::Reject, &changes, Some(&operator)).await.map(|()| changes)
    }
}
