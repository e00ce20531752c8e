//! Accepts connections, and bounds what slow or idle clients can hold.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, http::Request};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, task::JoinHandle};

use super::visitors::Visitor;

/// Past this many the oldest that waits for no answer is closed, so that no crowd keeps a scrape out or takes the daemon's descriptors.
pub const CONNECTIONS: usize = 256;
/// For a request's head, and so also between two requests.
const IDLE_LIMIT: Duration = Duration::from_secs(90);

pub async fn serve(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<(JoinHandle<_>, Arc<AtomicBool>)>::new();
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let Ok(own) = stream.local_addr() else { continue };
        open.retain(|(connection, _)| !connection.is_finished());
        if open.len() >= CONNECTIONS {
            let idle = open.iter().position(|(_, is_busy)| !is_busy.load(Relaxed));
            open.remove(idle.unwrap_or(0)).inspect(|(connection, _)| connection.abort());
        }
        let (visitor, routes) = (Arc::new(Visitor::new(own, peer)), TowerToHyperService::new(routes.clone()));
        let is_busy = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&is_busy);
        let answer = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(Arc::clone(&visitor));
            flag.store(true, Relaxed);
            let (response, flag) = (routes.call(request), Arc::clone(&flag));
            async move { response.await.inspect(|_| flag.store(false, Relaxed)) }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        open.push_back((tokio::spawn(http.serve_connection(TokioIo::new(stream), answer)), is_busy));
    }
}
