//! Paddock's host agent. Its modules form layers, and a module imports only from the layers below it:
//!
//! ```text
//! cli
//! daemon      launcher    export      boot        github_action  admission
//! server      control
//! sources
//! status      proxy       inspection  why
//! grants
//! events
//! reconciler  alerts      otlp        engines     pod_gate
//! workloads
//! state_dir   http_client worker      shared_files
//! ```

mod admission;
mod alerts;
mod boot;
pub mod cli;
mod control;
mod daemon;
mod engines;
mod events;
mod export;
mod github_action;
mod grants;
mod http_client;
mod inspection;
mod launcher;
#[cfg(test)]
mod manual;
mod otlp;
mod pod_gate;
mod proxy;
mod reconciler;
mod server;
mod shared_files;
mod sources;
mod state_dir;
mod status;
#[cfg(test)]
mod testing;
mod why;
mod worker;
mod workloads;
