//! The read-only HTTP routes.

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot, watch},
};

use crate::{metrics, model::Status};

/// How the routes reach the daemon.
#[derive(Clone)]
pub struct Source {
    pub status: mpsc::Sender<oneshot::Sender<Result<Status, String>>>,
    /// Why the controls are not all proven, if they are not.
    pub complaint: watch::Receiver<Option<String>>,
}

pub async fn serve(listener: TcpListener, source: Source) {
    let routes = Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .with_state(source);
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("the HTTP server stopped: {error}");
    }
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
    let (answer, answered) = oneshot::channel();
    // If the daemon has stopped listening, the answer's sender is dropped, which is handled below.
    let _ = source.status.send(answer).await;
    let status = answered.await.unwrap_or_else(|_| Err("the daemon is stopping".to_owned()));
    match status.and_then(|status| metrics::render(&status).map_err(|error| error.to_string())) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, cause).into_response(),
    }
}
