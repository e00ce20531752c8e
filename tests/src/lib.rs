//! The test harness for the scenarios, the end-to-end tests and the demo. It changes the machine, so it runs only in
//! a guest, or drives one from the host.

mod btf;
mod bundle;
mod cluster;
mod connection;
mod daemon;
mod default_setup;
pub mod developer;
mod e2e_fixture;
mod engines;
mod fixture;
mod guest_agent;
mod how_to;
mod internet;
mod journal;
mod mock_engine;
mod mock_model;
mod nested_node;
mod peer;
pub mod pinned;
mod pod_network;
mod port_forwards;
mod process;
mod soak;
mod table;
mod workload;

pub use self::{
    btf::with_kernel_functions_renamed,
    bundle::{BUNDLE, Bundle},
    cluster::{API_SERVICE, Cluster, ControlPlane, Node, TOOLS, check_cluster},
    connection::Connection,
    daemon::{Daemon, Metrics},
    default_setup::DefaultSetup,
    e2e_fixture::E2eFixture,
    engines::{AGENT, AGENTS, Engine, ROOTFS, errnos, make_rootfs},
    fixture::{BASE, Fixture, HOST},
    guest_agent::GuestAgent,
    how_to::HowTo,
    internet::{
        Internet, MOCKED_HOSTS, OTHER_NAME_SERVER, REPOSITORIES, RESOLVER, RESUME_FILE, SITES_CA, site,
    },
    journal::{journal_events, journal_operations},
    mock_engine::MockEngine,
    mock_model::MockModel,
    nested_node::NestedNode,
    peer::{LINK_LOCAL, NODE, PRIVATE, PRIVATE_V6, PUBLIC, PUBLIC_V6, Peer},
    pod_network::PodNetwork,
    port_forwards::{GUEST_IP, enable_port_forwards},
    process::{Background, Run, Shell, wait_for},
    soak::{is_soak, other_build, patched_build},
    table::{Case, case, counted_only},
    workload::Workload,
};
