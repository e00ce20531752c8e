//! The harness of the scenarios and the demo. It changes the machine, so it runs only in a guest.

mod daemon;
mod peer;
mod process;
mod scene;
mod table;

pub use self::{
    daemon::{Daemon, Metrics},
    peer::{LINK_LOCAL, NODE, PRIVATE, PRIVATE_V6, PUBLIC, PUBLIC_V6, Peer},
    process::{Background, Place, Run, wait_for},
    scene::{BASE, HOST, Scene},
    table::{Case, case, routine},
};
