//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon    launcher    export
//! web       alerts
//! control   supervisor  metrics     otlp     kubernetes
//! enforcer  pipeline    inspection  gateway  learning  post  report
//! kernel
//! policy    discovery   proxy       journal
//! model     sys
//! ```

mod alerts;
pub mod cli;
mod control;
mod daemon;
mod discovery;
mod enforcer;
mod export;
mod gateway;
mod inspection;
pub mod journal;
mod kernel;
mod kubernetes;
mod launcher;
mod learning;
#[cfg(test)]
mod manual;
mod metrics;
pub mod model;
mod otlp;
mod pipeline;
mod policy;
mod post;
mod proxy;
mod report;
mod supervisor;
mod sys;
mod web;

/// For tests, which write journals with the policy that was in force.
#[doc(hidden)]
pub use policy::parse as parse_policies;
