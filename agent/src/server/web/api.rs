//! The page's data. It is put together on blocking threads, a few at a time, and never on the daemon's.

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
    Board,
    feed::Wanted,
    lock,
    past::Past,
    problem::Problem,
    snapshot::{Snapshots, violations},
    trends::Range,
};
use crate::server::Services;

const SANDBOXES: usize = 50;
const PATIENCE: Duration = Duration::from_secs(30);
/// After a question that costs the daemon a commit, before the next.
const REST: Duration = Duration::from_millis(250);

struct Api {
    services: Arc<Services>,
    board: Arc<Board>,
    snapshots: Snapshots,
    /// The turns at what is in memory, at the journal, and at inspecting, which can hang.
    quick: Arc<Semaphore>,
    reading: Arc<Semaphore>,
    inspecting: Arc<Semaphore>,
}

type Shared = State<Arc<Api>>;
type Answer = Result<Response, Problem>;

pub fn routes(services: Arc<Services>, board: Arc<Board>) -> Router {
    let [quick, reading, inspecting] = [2, 1, 2].map(|turns| Arc::new(Semaphore::new(turns)));
    let source = Arc::clone(&services);
    let api = Api {
        snapshots: Snapshots::start(move || {
            let source = Arc::clone(&source);
            async move { source.status().await }
        }),
        services,
        board,
        quick,
        reading,
        inspecting,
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

/// The work keeps its turn even if the client leaves, and for `rest` after its end.
async fn in_turn(
    turns: &Arc<Semaphore>,
    rest: Duration,
    work: impl Future<Output = Answer> + Send + 'static,
) -> Answer {
    let answer = async {
        let turn = Arc::clone(turns).acquire_owned().await.map_err(Problem::unavailable)?;
        let work = tokio::spawn(async move {
            let answer = work.await;
            if !rest.is_zero() {
                tokio::spawn(async move { (tokio::time::sleep(rest).await, drop(turn)) });
            }
            answer
        });
        work.await.map_err(Problem::unavailable)?
    };
    let late = |_| Err(Problem::unavailable(format!("no answer within {} s; try again", PATIENCE.as_secs())));
    tokio::time::timeout(PATIENCE, answer).await.unwrap_or_else(late)
}

async fn blocking(work: impl FnOnce() -> Result<Value, Problem> + Send + 'static) -> Answer {
    let text = tokio::task::spawn_blocking(move || work().map(|value| json_line(&value))).await;
    Ok(([(header::CONTENT_TYPE, "application/json")], text.map_err(Problem::unavailable)??).into_response())
}

impl Api {
    async fn quickly(self: Arc<Self>, work: impl FnOnce(&Self) -> Value + Send + 'static) -> Answer {
        in_turn(&Arc::clone(&self.quick), Duration::ZERO, blocking(move || Ok(work(&self)))).await
    }

    /// The work gets the sandbox's past, and why the latest of it may be missing.
    async fn with_past(
        self: Arc<Self>,
        handle: String,
        work: impl FnOnce(&Self, Result<Past, Problem>, Option<String>) -> Result<Value, Problem> + Send + 'static,
    ) -> Answer {
        in_turn(&Arc::clone(&self.reading), REST, async move {
            let synced = self.services.events.sync().await.map_err(Problem::unavailable)?;
            blocking(move || work(&self, Past::open(&synced.state_dir, &handle), synced.fault)).await
        })
        .await
    }

    fn handle(&self, entry: &SandboxStatus) -> String {
        agent_journal::handle(&entry.sandbox, &self.board.boot)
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

async fn overview(State(api): Shared, Query(Span { range }): Query<Span>) -> Answer {
    let snapshot = api.snapshots.get().await?;
    api.quickly(move |Api { board, services, .. }| {
        let (now, all) = (Timestamp::now(), &snapshot.sandboxes);
        let held = |restraint| all.iter().filter(|entry| entry.restraints.contains(&restraint)).count();
        let chart = lock(&board.counters).chart(range, now);
        let [top_sandboxes, top_targets] = lock(&board.leaders).of(range, now);
        json!({
            "started": board.started,
            "taken": snapshot.taken,
            "complaint": services.reconciler.readiness().err(),
            "status": snapshot.status,
            "sandboxes": {
                "all": all.len(),
                "audited": all.iter().filter(|entry| entry.modes.summary() != "enforce").count(),
                "frozen": held(Restraint::Frozen),
                "isolated": held(Restraint::Isolated),
                "processes": all.iter().map(|entry| entry.processes).sum::<u64>(),
            },
            "chart": chart,
            "top_sandboxes": top_sandboxes,
            "top_targets": top_targets,
        })
    })
    .await
}

async fn events(State(api): Shared, Query(wanted): Query<Wanted>) -> Answer {
    api.quickly(move |Api { board, .. }| {
        let feed = lock(&board.feed);
        let (items, last, missed) = (feed.after(wanted.after), feed.last, feed.missed);
        drop(feed);
        let (items, matched) = wanted.choose(items);
        json!({ "started": board.started, "last": last, "missed": missed, "matched": matched, "items": items })
    })
    .await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Search {
    q: String,
    offset: usize,
}

async fn sandboxes(State(api): Shared, Query(Search { q, offset }): Query<Search>) -> Answer {
    let snapshot = api.snapshots.get().await?;
    api.quickly(move |api| {
        let q = q.to_lowercase();
        let found = Vec::from_iter(snapshot.sandboxes.iter().filter(|entry| {
            let sandbox = &entry.sandbox;
            let title = sandbox.title();
            let names = [&*title, &sandbox.name, &sandbox.policy, entry.modes.summary()];
            let mut words = names.into_iter().chain(entry.restraints.iter().map(|it| it.name()));
            words.any(|word| word.to_lowercase().contains(&q))
        }));
        let offset = offset.min(found.len().saturating_sub(1) / SANDBOXES * SANDBOXES);
        let rows = Vec::from_iter(found.iter().skip(offset).take(SANDBOXES).map(|entry| api.row(entry)));
        json!({ "taken": snapshot.taken, "matched": found.len(), "offset": offset, "limit": SANDBOXES, "rows": rows })
    })
    .await
}

async fn sandbox(State(api): Shared, Path(handle): Path<String>) -> Answer {
    let snapshot = api.snapshots.get().await?;
    api.with_past(handle.clone(), move |api, past, fault| {
        let live = snapshot.sandboxes.iter().find(|entry| api.handle(entry) == handle).map(|it| api.row(it));
        let (history, fault) = match past.and_then(|past| past.history()) {
            Ok(history) => (history, fault),
            Err(problem) if live.is_some() => (Value::Null, Some(problem.1)),
            Err(problem) => return Err(problem),
        };
        Ok(json!({ "taken": snapshot.taken, "live": live, "history": history, "fault": fault }))
    })
    .await
}

async fn event(State(api): Shared, Path((handle, seq, time)): Path<(String, u64, Timestamp)>) -> Answer {
    api.with_past(handle.clone(), move |api, past, fault| {
        let past = past.as_ref().map_err(Problem::clone);
        // The feed has it even if the journal could not store it.
        let recent = lock(&api.board.feed).find(&handle, seq, time);
        let event = recent.map_or_else(|| past.clone()?.event(seq, time), Ok)?;
        let (ancestry, fault) = match past.and_then(|past| past.ancestry(&event)) {
            Ok(ancestry) => (ancestry, fault),
            Err(problem) => (Vec::new(), Some(problem.1)),
        };
        Ok(json!({ "event": event, "ancestry": ancestry, "fault": fault }))
    })
    .await
}

async fn inspection(State(api): Shared, Path(handle): Path<String>) -> Answer {
    let gone = || Problem::missing("only a sandbox that is running can be inspected");
    let snapshot = api.snapshots.get().await?;
    let live = snapshot.sandboxes.iter().find(|entry| api.handle(entry) == handle).ok_or_else(gone)?;
    let (services, id) = (Arc::clone(&api.services), live.sandbox.id);
    // It costs the daemon a status, and so rests for as long as a snapshot does.
    in_turn(&api.inspecting, snapshot.rest, async move {
        let all = services.inspect(Some(id.to_string()), None).await;
        let found = all.map_err(Problem::unavailable)?.into_iter().find(|found| found.sandbox.id == id);
        let found = found.ok_or_else(gone)?;
        blocking(move || Ok(json!(found))).await
    })
    .await
}
