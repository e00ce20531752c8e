//! The harness of the scenarios and the demo. It changes the machine, so it runs only in a guest.

mod bundle;
mod cluster;
mod daemon;
mod doors;
mod engines;
mod how_to;
mod internet;
mod journal;
mod lab;
mod looper;
mod mock_engine;
mod peer;
pub mod pinned;
mod process;
mod puppet;
mod scene;
mod soak;
mod table;
mod talk;

pub use self::{
    bundle::{BUNDLE, Bundle},
    cluster::{API_SERVICE, Cluster, Node, TOOLS, check_cluster},
    daemon::{Daemon, Metrics},
    doors::{CARD, open_doors},
    engines::{AGENT, AGENTS, Engine, ROOTFS, errnos},
    how_to::HowTo,
    internet::{GO_ON, Internet, OTHER_NAME_SERVER, REPOSITORIES, RESOLVER, SITES_CA, site},
    journal::{stored, stored_acts},
    lab::Lab,
    looper::Looper,
    mock_engine::MockEngine,
    peer::{LINK_LOCAL, NODE, PRIVATE, PRIVATE_V6, PUBLIC, PUBLIC_V6, Peer},
    process::{Background, Place, Run, wait_for},
    puppet::Puppet,
    scene::{BASE, HOST, Scene},
    soak::{altered_build, is_soak, other_build},
    table::{Case, case, routine},
    talk::Talk,
};
