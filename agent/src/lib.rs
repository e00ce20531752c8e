//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon      launcher    export
//! server      control
//! sources
//! status      proxy       inspection
//! events
//! reconciler  alerts      otlp
//! workloads
//! state_dir   http_client worker
//! ```

mod alerts;
pub mod cli;
mod control;
mod daemon;
mod events;
mod export;
mod http_client;
mod inspection;
mod launcher;
#[cfg(test)]
mod manual;
mod otlp;
mod proxy;
mod reconciler;
mod server;
mod sources;
mod state_dir;
mod status;
mod worker;
mod workloads;
