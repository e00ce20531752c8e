//! The web UI's JSON API. Responses are built on the blocking pool, a few at a time, and never on the daemon's
//! main thread.

use std::{sync::Arc, time::Duration};

use agent_api::{Restraint, SandboxStatus, json_line};
use agent_common::violation::Action;
use axum::{
    Router,
    extract::{Path, Query, State},
    http::header,
    response::{IntoResponse, Response},
    routing::get,
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    Dashboard,
    feed::FeedFilter,
    history::SandboxHistory,
    lock,
    problem::Problem,
    snapshot::{Snapshots, violations},
    trends::Range,
};
use crate::server::Services;

const PAGE_SIZE: usize = 50;
const TIMEOUT: Duration = Duration::from_secs(30);
/// The pause after a request that makes the journal commit, before the next such request.
const COOLDOWN: Duration = Duration::from_millis(250);

struct Api {
    services: Arc<Services>,
    dashboard: Arc<Dashboard>,
    snapshots: Snapshots,
    /// The concurrency limits for reading memory, for reading the journal, and for inspections, which can hang.
    memory_permits: Arc<Semaphore>,
    journal_permits: Arc<Semaphore>,
    inspection_permits: Arc<Semaphore>,
}

type Shared = State<Arc<Api>>;
type ApiResult = Result<Response, Problem>;

pub fn routes(services: Arc<Services>, dashboard: Arc<Dashboard>) -> Router {
    let [memory_permits, journal_permits, inspection_permits] =
        [2, 1, 2].map(|permits| Arc::new(Semaphore::new(permits)));
    let source = Arc::clone(&services);
    let api = Api {
        snapshots: Snapshots::start(move || {
            let source = Arc::clone(&source);
            async move { source.status().await }
        }),
        services,
        dashboard,
        memory_permits,
        journal_permits,
        inspection_permits,
    };
    Router::new()
        .route("/overview", get(overview))
        .route("/events", get(events))
        .route("/sandboxes", get(sandboxes))
        .route("/sandboxes/{handle}", get(sandbox))
        .route("/sandboxes/{handle}/inspection", get(inspection))
        .route("/sandboxes/{handle}/events/{seq}/{time}", get(event))
        .with_state(Arc::new(api))
}

/// Runs the work under a permit. The work keeps the permit even if the client disconnects, and for `cooldown` after
/// it ends.
async fn with_permit(
    permits: &Arc<Semaphore>,
    cooldown: Duration,
    work: impl Future<Output = ApiResult> + Send + 'static,
) -> ApiResult {
    let answer = async {
        let permit = Arc::clone(permits).acquire_owned().await.map_err(Problem::unavailable)?;
        let work = tokio::spawn(async move {
            let answer = work.await;
            if !cooldown.is_zero() {
                tokio::spawn(async move { (tokio::time::sleep(cooldown).await, drop(permit)) });
            }
            answer
        });
        work.await.map_err(Problem::unavailable)?
    };
    let timed_out =
        |_| Err(Problem::unavailable(format!("no answer within {} s; try again", TIMEOUT.as_secs())));
    tokio::time::timeout(TIMEOUT, answer).await.unwrap_or_else(timed_out)
}

async fn blocking(work: impl FnOnce() -> Result<Value, Problem> + Send + 'static) -> ApiResult {
    let text = tokio::task::spawn_blocking(move || work().map(|value| json_line(&value))).await;
    Ok(([(header::CONTENT_TYPE, "application/json")], text.map_err(Problem::unavailable)??).into_response())
}

impl Api {
    async fn in_memory(self: Arc<Self>, work: impl FnOnce(&Self) -> Value + Send + 'static) -> ApiResult {
        with_permit(&Arc::clone(&self.memory_permits), Duration::ZERO, blocking(move || Ok(work(&self))))
            .await
    }

    /// Runs work on the journal. It is passed the sandbox's history, and the reason why the latest events may be
    /// missing, if there is one.
    async fn with_history(
        self: Arc<Self>,
        handle: String,
        work: impl FnOnce(&Self, Result<SandboxHistory, Problem>, Option<String>) -> Result<Value, Problem>
        + Send
        + 'static,
    ) -> ApiResult {
        with_permit(&Arc::clone(&self.journal_permits), COOLDOWN, async move {
            let synced = self.services.events.sync().await.map_err(Problem::unavailable)?;
            blocking(move || work(&self, SandboxHistory::open(&synced.state_dir, &handle), synced.fault))
                .await
        })
        .await
    }

    fn handle(&self, entry: &SandboxStatus) -> String {
        agent_journal::handle(&entry.sandbox, &self.dashboard.boot)
    }

    fn row(&self, entry: &SandboxStatus) -> Value {
        let [denied, audited] = [Action::Denied, Action::Audited].map(|action| violations(entry, action));
        json!({ "handle": self.handle(entry), "denied": denied, "audited": audited, "status": entry })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Span {
    #[serde(default)]
    range: Range,
}

async fn overview(State(api): Shared, Query(Span { range }): Query<Span>) -> ApiResult {
    let snapshot = api.snapshots.get().await?;
    api.in_memory(move |Api { dashboard, services, .. }| {
        let (now, all) = (Timestamp::now(), &snapshot.sandboxes);
        let count_with = |restraint| all.iter().filter(|entry| entry.restraints.contains(&restraint)).count();
        let chart = lock(&dashboard.counters).chart(range, now);
        let [top_sandboxes, top_targets] = lock(&dashboard.rankings).of(range, now);
        json!({
            "started": dashboard.started,
            "taken": snapshot.taken,
            "complaint": services.reconciler.readiness().err(),
            "status": snapshot.status,
            "sandboxes": {
                "all": all.len(),
                "audited": all.iter().filter(|entry| entry.modes.summary() != "enforce").count(),
                "frozen": count_with(Restraint::Frozen),
                "isolated": count_with(Restraint::Isolated),
                "processes": all.iter().map(|entry| entry.processes).sum::<u64>(),
            },
            "chart": chart,
            "top_sandboxes": top_sandboxes,
            "top_targets": top_targets,
        })
    })
    .await
}

async fn events(State(api): Shared, Query(wanted): Query<FeedFilter>) -> ApiResult {
    api.in_memory(move |Api { dashboard, .. }| {
        let feed = lock(&dashboard.feed);
        let (items, last, missed) = (feed.after(wanted.after), feed.last, feed.missed);
        drop(feed);
        let (items, matched) = wanted.select(items);
        json!({ "started": dashboard.started, "last": last, "missed": missed, "matched": matched, "items": items })
    })
    .await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Search {
    q: String,
    offset: usize,
}

async fn sandboxes(State(api): Shared, Query(Search { q, offset }): Query<Search>) -> ApiResult {
    let snapshot = api.snapshots.get().await?;
    api.in_memory(move |api| {
        let q = q.to_lowercase();
        let found = Vec::from_iter(snapshot.sandboxes.iter().filter(|entry| {
            let sandbox = &entry.sandbox;
            let title = sandbox.title();
            let names = [&*title, &sandbox.name, &sandbox.policy, entry.modes.summary()];
            let mut words = names.into_iter().chain(entry.restraints.iter().map(|it| it.name()));
            words.any(|word| word.to_lowercase().contains(&q))
        }));
        let offset = offset.min(found.len().saturating_sub(1) / PAGE_SIZE * PAGE_SIZE);
        let rows = Vec::from_iter(found.iter().skip(offset).take(PAGE_SIZE).map(|entry| api.row(entry)));
        json!({ "taken": snapshot.taken, "matched": found.len(), "offset": offset, "limit": PAGE_SIZE, "rows": rows })
    })
    .await
}

async fn sandbox(State(api): Shared, Path(handle): Path<String>) -> ApiResult {
    let snapshot = api.snapshots.get().await?;
    api.with_history(handle.clone(), move |api, stored, fault| {
        let entry = snapshot.sandboxes.iter().find(|entry| api.handle(entry) == handle);
        let (live, id) = entry.map(|it| (api.row(it), it.sandbox.id)).unzip();
        let grants = Vec::from_iter(snapshot.status.grants.iter().filter(|it| Some(it.sandbox.id) == id));
        let requests = Vec::from_iter(snapshot.status.requests.iter().filter(|it| Some(it.sandbox.id) == id));
        let (history, fault) = match stored.and_then(|stored| stored.history()) {
            Ok(history) => (history, fault),
            Err(problem) if live.is_some() => (Value::Null, Some(problem.1)),
            Err(problem) => return Err(problem),
        };
        Ok(json!({
            "taken": snapshot.taken, "live": live, "history": history, "fault": fault, "grants": grants,
            "requests": requests,
        }))
    })
    .await
}

async fn event(State(api): Shared, Path((handle, seq, time)): Path<(String, u64, Timestamp)>) -> ApiResult {
    api.with_history(handle.clone(), move |api, stored, fault| {
        let stored = stored.as_ref().map_err(Problem::clone);
        // The feed has it even if the journal could not store it.
        let recent = lock(&api.dashboard.feed).find(&handle, seq, time);
        let event = recent.map_or_else(|| stored.clone()?.event(seq, time), Ok)?;
        let (ancestry, fault) = match stored.and_then(|stored| stored.ancestry(&event)) {
            Ok(ancestry) => (ancestry, fault),
            Err(problem) => (Vec::new(), Some(problem.1)),
        };
        Ok(json!({ "event": event, "ancestry": ancestry, "fault": fault }))
    })
    .await
}

async fn inspection(State(api): Shared, Path(handle): Path<String>) -> ApiResult {
    let gone = || Problem::missing("only a sandbox that is running can be inspected");
    let snapshot = api.snapshots.get().await?;
    let live = snapshot.sandboxes.iter().find(|entry| api.handle(entry) == handle).ok_or_else(gone)?;
    let (services, id) = (Arc::clone(&api.services), live.sandbox.id);
    // An inspection needs a status, so it has the same cooldown as a snapshot.
    with_permit(&api.inspection_permits, snapshot.cooldown, async move {
        let all = services.inspect(Some(id.to_string()), None).await;
        let found = all.map_err(Problem::unavailable)?.into_iter().find(|found| found.sandbox.id == id);
        let found = found.ok_or_else(gone)?;
        blocking(move || Ok(json!(found))).await
    })
    .await
}
