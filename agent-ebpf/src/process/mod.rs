//! The hooks on processes: forks, execs, signals, capabilities, ptrace and IPC.

mod accounting;
mod activity;
pub mod escape_hooks;
mod exec_hook;
mod fork_hooks;
mod ipc_hooks;
mod privilege_hooks;
mod threads;
