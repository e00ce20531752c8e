//! The headers that the proxy removes or sets.

use hyper::{
    HeaderMap,
    header::{self, HeaderName},
};

const HOP_BY_HOP: [&str; 5] = ["connection", "keep-alive", "te", "transfer-encoding", "upgrade"];

/// Headers that make a server act on a different method, path or host than the one that was checked.
pub const OVERRIDES: [&str; 10] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-method",
    "x-original-url",
    "x-original-uri",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
    "forwarded",
];

/// Headers with which an echoed secret could come back in pieces, or in an encoding that the redactor does not match.
pub const REDACTION_BYPASSES: [&str; 9] = [
    "range",
    "if-range",
    "request-range",
    "x-ms-range",
    "accept-charset",
    "accept-encoding",
    "grpc-accept-encoding",
    "connect-accept-encoding",
    "sec-websocket-extensions",
];

/// Headers that the proxy sets or drops in every request.
pub const MANAGED: [&str; 4] = ["host", "content-length", "expect", "trailer"];

pub fn is_hop_by_hop(name: &HeaderName) -> bool {
    HOP_BY_HOP.contains(&name.as_str()) || name.as_str().starts_with("proxy-")
}

/// The items of a header that holds a list, in lower case.
pub fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).into_iter();
    let items = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    items.map(|item| String::from_utf8_lossy(item.trim_ascii()).to_ascii_lowercase()).collect()
}

/// The `Content-Type` in lower case, without its parameters or a suffix such as `+proto`.
pub fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split([';', '+']).next().unwrap_or_default().trim_ascii().to_ascii_lowercase()
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    media_type(headers) == "application/grpc"
}

/// Joins the `Cookie` headers, which HTTP/2 may split and HTTP/1.1 may not.
pub fn join_cookies(headers: &mut HeaderMap) {
    let parts = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(header::HeaderValue::as_bytes));
    if parts.len() > 1
        && let Ok(joined) = parts.join(&b"; "[..]).try_into()
    {
        headers.insert(header::COOKIE, joined);
    }
}

pub fn remove_if(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    let unwanted: Vec<_> = headers.keys().filter(|name| is_unwanted(name)).cloned().collect();
    for name in unwanted {
        headers.remove(name);
    }
}

/// Removes the named headers, also when spelled with `_` for `-`, which CGI and similar interfaces treat as the same.
pub fn remove(headers: &mut HeaderMap, names: &[&str]) {
    remove_if(headers, |name| names.contains(&name.as_str().replace('_', "-").as_str()));
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = items(headers, header::CONNECTION);
    remove_if(headers, |name| is_hop_by_hop(name) || named.iter().any(|item| item == name.as_str()));
}

/// Whether there is a transfer coding other than `chunked`. hyper would pass it on undecoded, as if it were the
/// content.
pub fn has_unknown_framing(headers: &HeaderMap) -> bool {
    let codings = items(headers, header::TRANSFER_ENCODING);
    !codings.is_empty() && codings != ["chunked"]
}

/// Whether the upgrade is to WebSocket. No other is forwarded: after an upgrade to HTTP/2, requests would go unchecked.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    items(headers, header::UPGRADE) == ["websocket"]
}

pub fn mark_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, header::HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, header::HeaderValue::from_static("websocket"));
}
