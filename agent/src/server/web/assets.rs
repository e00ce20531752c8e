//! The page's files, which are part of the binary.

use agent_common::violation::Control;
use axum::{
    extract::Path,
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "api.js",
    "chart.js",
    "dom.js",
    "drawer.js",
    "event.js",
    "feed.js",
    "grants.js",
    "keys.js",
    "link.js",
    "main.js",
    "overview.js",
    "parts.js",
    "sandbox.js",
    "sandboxes.js",
    "theme.js",
    "token.js",
    "base.css",
    "dashboard.css",
    "drawer.css",
    "icon.svg"
];

/// The page's HTML. Its scripts take the list of controls from the filter's options.
pub fn page() -> Response {
    let options = String::from_iter(Control::ALL.iter().map(|control| format!("<option>{control}</option>")));
    Html(include_str!("assets/index.html").replace("<!-- controls -->", &options)).into_response()
}

pub async fn serve(Path(wanted): Path<String>) -> Response {
    let Some((name, content)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    ([(header::CONTENT_TYPE, kind)], *content).into_response()
}
