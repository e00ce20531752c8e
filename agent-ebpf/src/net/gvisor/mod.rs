//! The tc hooks on gVisor's network devices.
//!
//! gVisor has a network stack of its own and writes whole frames, which no cgroup hook sees. The agent
//! attaches these programs, and until then no frame is sent.

mod device_hooks;
pub mod filters;
mod frame;
mod redirect;
mod sni_check;
