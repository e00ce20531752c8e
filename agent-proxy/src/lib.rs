//! The egress proxy: HTTP and CONNECT, judged by host, method and path, with secrets added on the way.
//!
//! It knows neither policies nor the kernel. A [`Keeper`] says whose connection it is and which [`Rules`] hold.
//! A connection passes from `server` to `session`, and each of its requests to `tunnel` or `forward`.

mod admission;
mod authority;
mod body;
mod claim;
mod dial;
mod error;
mod files;
mod forms;
mod forward;
mod headers;
mod hello;
mod keys;
mod limits;
mod pace;
mod path;
mod pin_file;
mod pins;
mod problem;
mod report;
mod roots;
mod rules;
mod scrub;
mod secret;
mod server;
mod server_name;
mod session;
mod stream;
mod tally;
mod target;
#[cfg(test)]
mod tests;
mod token;
mod tunnel;
mod upstream;
mod wire;

pub use agent_api::Host;

pub use self::{
    authority::provider as tls_provider,
    error::Error,
    files::read_private,
    keys::Keys,
    path::normalise as normalise_path,
    report::{Outcome, Report},
    roots::{client_trusting, of_system as system_roots},
    rules::{Caller, Credential, Keeper, Passage, Refusal, Rules, Ruling},
    secret::read_secret,
    server::Proxy,
    token::random,
};
use agent_sys::lock;
