//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon    launcher    export
//! web       control     supervisor  metrics
//! enforcer  pipeline    inspection  gateway
//! policy    kernel      discovery   proxy    journal
//! model     sys
//! ```

pub mod cli;
mod control;
mod daemon;
mod discovery;
mod enforcer;
mod export;
mod gateway;
mod inspection;
#[allow(dead_code, unused_imports)]
mod journal;
mod kernel;
mod launcher;
mod metrics;
mod model;
mod pipeline;
mod policy;
mod proxy;
mod supervisor;
mod sys;
mod web;
