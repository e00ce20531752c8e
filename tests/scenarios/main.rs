//! Scenarios that drive the real binary on a real kernel. `cargo xtask test` runs each in a process
//! of its own, one after another, in a guest.

#![cfg(test)]

mod audit;
mod commands;
mod files;
mod forks;
mod lifecycle;
mod matching;
mod network;
mod ordinary_work;
mod privileges;
mod reporting;
mod run;
mod without_lsm;
