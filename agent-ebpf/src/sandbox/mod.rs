//! Which sandbox a task, a socket or a cgroup is in, and the state and limits that each sandbox has.

mod cgroup_cache;
mod cgroup_hooks;
pub mod epoch;
mod grants;
pub mod isolation;
mod lookup;
pub mod nesting;
mod origin;
pub mod proxy_listeners;
pub mod quota;
pub mod rate_limit;
pub mod tags;

pub use self::{
    lookup::{Sandbox, id_of},
    origin::Origin,
};
