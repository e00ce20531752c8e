//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon    launcher    export
//! web       alerts
//! control   supervisor  metrics     otlp
//! enforcer  pipeline    inspection  gateway
//! kernel
//! discovery
//! http_client  worker
//! ```

mod alerts;
pub mod cli;
mod control;
mod daemon;
mod discovery;
mod enforcer;
mod export;
mod gateway;
mod http_client;
mod inspection;
mod kernel;
mod launcher;
#[cfg(test)]
mod manual;
mod metrics;
mod otlp;
mod pipeline;
mod supervisor;
mod web;
mod worker;
