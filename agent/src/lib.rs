//! Paddock's host agent. Imports point down this list only:
//!
//! ```text
//! cli
//! daemon    launcher    export      report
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
pub mod journal;
mod kernel;
mod launcher;
mod metrics;
pub mod model;
mod pipeline;
mod policy;
mod proxy;
mod report;
mod supervisor;
mod sys;
mod web;
