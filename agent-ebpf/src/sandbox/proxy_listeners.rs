//! Asks the agent to make the transparent proxy listen in a sandbox's network namespaces.

use agent_common::{
    record::{Header, Tag},
    sandbox::Settings,
};
use aya_ebpf::bindings::BPF_NOEXIST;

use super::lookup::Sandbox;
use crate::{
    kernel::{self, Task},
    maps::{LISTENER_REQUESTS, PROXY_NETWORKS, ring_buffer::emit},
};

/// Asks for a listener in the current task's network namespace, if its policy needs one. Called before a program
/// starts, this spares its first connection the second that TCP waits before it sends a SYN again.
#[inline(always)]
pub fn prepare(sandbox: &Sandbox) {
    if sandbox.policy.has(Settings::PROXY) && PROXY_NETWORKS.get_ptr(Task::current().network()).is_none() {
        request_listener(sandbox.id);
    }
}

global_function! {
    /// A sandbox has one request at a time, so it cannot fill the ring buffer with them.
    pub fn request_listener(; sandbox: u64) -> u32 {
        if LISTENER_REQUESTS.insert(sandbox, 1, BPF_NOEXIST.into()).is_ok()
            && !emit(|request: &mut Header| *request = Header::new(Tag::NeedsListener, kernel::now()))
        {
            let _ = LISTENER_REQUESTS.remove(sandbox);
        }
        0
    }
}
