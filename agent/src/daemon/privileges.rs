//! Gives up the capabilities that the daemon has no use for. `deploy/paddock.service` says what each of the rest is for.

use std::io;

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};

const NEEDED: CapabilitySet = CapabilitySet::BPF
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::SYS_ADMIN)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::NET_RAW);

/// It acts on this thread and those that it starts, so call it before any other exists.
pub fn reduce(listens_on_low_port: bool) -> io::Result<()> {
    let kept = if listens_on_low_port { NEEDED | CapabilitySet::NET_BIND_SERVICE } else { NEEDED };
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        // This needs a capability of its own. Failing that, the next line still keeps the probe from regaining any.
        if !kept.contains(capability) {
            let _ = remove_capability_from_bounding_set(capability);
        }
    }
    set_no_new_privs(true)?;
    let held = capabilities(None)?.permitted & kept;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: held, permitted: held, inheritable: CapabilitySet::empty() },
    )?)
}
