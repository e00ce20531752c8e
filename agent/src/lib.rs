//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon    launcher
//! web       control     supervisor  metrics
//! enforcer  pipeline    inspection  export
//! policy    kernel      discovery
//! model     sys
//! ```

pub mod cli;
mod control;
mod daemon;
mod discovery;
mod enforcer;
mod export;
mod inspection;
mod kernel;
mod launcher;
mod metrics;
mod model;
mod pipeline;
mod policy;
mod supervisor;
mod sys;
mod web;
