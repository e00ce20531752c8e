//! The files of Docker and Podman on this host: their containers' bundles and records, and their configuration.
//!
//! Nothing here uses an engine's API. An engine locks a container while it starts it, dockerd restarts containers
//! before it serves its API, and Podman needs no service at all.

mod bolt;
mod bundle;
mod links;
mod processes;
mod records;
mod settings;
mod warnings;

pub use self::{
    bundle::Bundle,
    links::{link, unlink},
    processes::flag_values,
    warnings::{HOOK_DIRECTORIES, warnings},
};
