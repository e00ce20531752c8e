//! The read-only HTTP routes: metrics and health for anyone, and the live page for those whom `access` admits.
//!
//! `board` keeps the recent past in memory, `snapshot` shares one status among all pages, and `past` reads
//! the journal. `api` serves those three to the scripts in `assets`.

mod access;
mod api;
mod assets;
mod board;
mod connections;
mod feed;
mod past;
mod problem;
mod snapshot;
#[cfg(test)]
mod tests;
mod token;
mod trends;
mod visitors;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    middleware,
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
};

use self::visitors::Visitors;
pub use self::{
    access::{Access, Options},
    board::Board,
    token::Token,
};
use agent_sys::lock;

use crate::{
    control::{Answer, Command},
    discovery::Cgroups,
    metrics,
};

/// How the routes reach the daemon.
#[derive(Clone)]
pub struct Source {
    pub questions: mpsc::Sender<Command>,
    /// Why the controls are not all proven, if they are not.
    pub complaint: watch::Receiver<Option<String>>,
}

impl Source {
    async fn ask<T>(&self, question: impl FnOnce(Answer<T>) -> Command) -> Result<T, String> {
        let (answer, answered) = oneshot::channel();
        // If the daemon has stopped listening, the answer's sender is dropped, which is handled below.
        let _ = self.questions.send(question(answer)).await;
        answered.await.unwrap_or_else(|_| Err("the daemon is stopping".to_owned()))
    }
}

pub async fn serve(
    listener: TcpListener,
    source: Source,
    access: Access,
    board: Arc<Board>,
    cgroups: Cgroups,
) {
    let gate = Arc::new((access, Visitors::new(cgroups, source.clone())));
    let page = Router::new()
        .route("/", get(|| async { assets::page() }))
        .nest("/api/v1", api::routes(source.clone(), board))
        .route_layer(middleware::from_fn_with_state(gate, access::guard))
        // They hold no data, and the form that asks for the token is among them.
        .route("/assets/{name}", get(assets::serve))
        .layer(middleware::map_response(access::add_headers));
    let routes = Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .with_state(source);
    connections::serve(listener, routes.merge(page)).await;
}

async fn ready(State(source): State<Source>) -> Response {
    match &*source.complaint.borrow() {
        None => "ready\n".into_response(),
        Some(complaint) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {complaint}\n")).into_response()
        }
    }
}

async fn scrape(State(source): State<Source>) -> Response {
    let status = source.ask(Command::Status).await;
    match status.and_then(|status| metrics::render(&status).map_err(|error| error.to_string())) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, cause).into_response(),
    }
}
