//! End-to-end tests: real browsers, monitoring programs and Kubernetes components on the host, against a real daemon
//! in a guest. `cargo xtask test` runs each in turn.

#![cfg(test)]

mod cannot_enforce;
mod chart;
mod monitoring;
mod page;
mod pod_rules;
mod pod_starts;
mod routes;
mod with_nri;
mod without_nri;
