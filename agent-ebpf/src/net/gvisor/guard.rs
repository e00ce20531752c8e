//! Holds gVisor's frames back until the agent has attached the tc filters to its devices.

use agent_common::{
    record::{Header, Tag},
    sandbox::Settings,
};

use crate::{
    kernel::{self, Sock, Task},
    maps::{GUARDED_NETWORKS, Shared, ring_buffer::emit},
    sandbox::Sandbox,
};

/// What gVisor gets when it sends too early, and takes for a lost frame.
const ENOBUFS: i32 = -105;

/// Asks the agent to attach the filters. gVisor is handed its packet sockets just before its workload starts.
#[inline(always)]
pub fn ask_for_guard(sock: Sock) {
    // An earlier guard may have come before some of the devices.
    let _ = GUARDED_NETWORKS.remove(sock.network());
    // If this is lost, the agent finds the cgroup on its next round.
    emit(|request: &mut Header| *request = Header::new(Tag::NeedsFilters, kernel::now()));
}

/// The result of a send by gVisor on a packet socket.
#[inline(always)]
pub fn hold_until_guarded(sandbox: &Sandbox, sock: Sock) -> i32 {
    // A namespace's number is used again, and a cgroup's is not.
    let is_guarded = Shared::in_map(&GUARDED_NETWORKS, &sock.network())
        .is_some_and(|network| network.view().cgroup == Task::current().cgroup().id());
    if is_guarded || (sandbox.policy.has(Settings::AUDIT_NETWORK) && !sandbox.is_isolated()) {
        0
    } else {
        ENOBUFS
    }
}
