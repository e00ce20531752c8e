//! The egress proxy for HTTP and CONNECT. It checks the host, method and path of requests, and injects secrets.
//!
//! It knows nothing of policies or the kernel. A [`CallerSource`] identifies a connection's sandbox and supplies its
//! [`Rules`].
//! A connection passes from `server` to `session`, and each of its requests to `tunnel` or `forward`. In HTTP/2,
//! `http2_server` makes each stream a session of its own, whose bodies pass through `http2_inbox` and `http2_outbox`.
//! A connection that the kernel has redirected begins in `redirected`.

mod admission;
mod allowance;
mod authority;
mod body;
mod client_hello;
mod decompress;
mod dial;
mod encodings;
mod error;
mod files;
mod forward;
mod headers;
mod http2_inbox;
mod http2_outbox;
mod http2_responder;
mod http2_server;
mod http_server;
mod keys;
mod limits;
mod log_throttle;
mod messages;
mod path;
mod pin_file;
mod pins;
mod problem;
mod rate_limit;
mod redact;
mod redirected;
mod report;
mod response;
mod roots;
mod rules;
mod secret;
mod secret_source;
mod server;
mod server_name;
mod session;
mod stream;
mod target;
#[cfg(test)]
mod tests;
mod token;
pub mod trust_files;
mod tunnel;
mod upload;
mod upstream;
mod upstream_pool;
mod upstream_proxy;
mod websocket;

pub use agent_api::Host;

pub use self::{
    authority::provider as tls_provider,
    error::Error,
    files::read_private,
    keys::Keys,
    path::normalise as normalise_path,
    report::{Outcome, Report},
    roots::{client_trusting, of_system as system_roots},
    rules::{
        Caller, CallerSource, Credential, Decision, Identity, Inspection, OriginalDestination, Refusal, Rules,
    },
    secret_source::{SecretSource, SecretSupplier, SecretText, SuppliedSecret},
    server::Proxy,
    token::random,
    upstream_proxy::{UpstreamProxy, UpstreamProxyError},
};
use agent_sys::lock;
