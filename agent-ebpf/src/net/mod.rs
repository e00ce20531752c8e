//! The hooks on packets and sockets, and the verdict on a destination.

mod activity;
mod cgroup;
mod connections;
mod flows;
mod gvisor;
mod programs;
mod proxy;
mod requested;
mod sni;
mod socket_hooks;
mod sockets;
mod targets;
mod verdicts;
