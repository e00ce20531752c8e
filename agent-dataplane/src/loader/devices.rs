//! Puts the programs for gVisor on network devices, and takes them off.
//!
//! They are tc filters, since Linux 6.1 has no links for them. A filter lasts as long as its device.

use agent_common::hook::{Attach, Hook};
use aya::programs::{
    Link, SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
};

use crate::{Error, ProgramSet, error::During};

/// Ingress comes first, so that no peer goes unnoticed while replies are already judged.
pub const DEVICE_HOOKS: [Hook; 2] = [Hook::DeviceIngress, Hook::DeviceEgress];
/// Every build uses the same place, so that a new program replaces the old in one step.
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle::new(0x70, 0xadd0);

fn side(hook: Hook) -> TcAttachType {
    if hook.facts().attach == Attach::DeviceIngress { TcAttachType::Ingress } else { TcAttachType::Egress }
}

impl ProgramSet {
    /// The device is one of the calling thread's network namespace.
    pub(crate) fn attach_to_device(&self, hook: Hook, device: &str) -> Result<(), Error> {
        let step = format!("put a tc filter on {device}, for which the kernel needs sch_ingress and cls_bpf");
        let mut program = SchedClassifier::from_pin(self.pin(hook.facts().program)).during(&step)?;
        // It may be there already. If it could not be added, the filter fails too.
        let _ = tc::qdisc_add_clsact(device);
        let place = NlOptions { priority: PRIORITY, handle: HANDLE, classid: None };
        let link = match program.attach_with_options(device, side(hook), TcAttachOptions::Netlink(place)) {
            Ok(link) => link,
            Err(_) => {
                let earlier = SchedClassifierLink::attached(device, side(hook), PRIORITY, HANDLE, None)
                    .during(&step)?;
                program.attach_to_link(earlier).during(&step)?
            }
        };
        // Dropping it would remove the filter.
        std::mem::forget(program.take_link(link).during(&step)?);
        Ok(())
    }
}

/// Leaves other tools' filters alone.
pub fn detach_from_device(device: &str) {
    for hook in DEVICE_HOOKS.into_iter().rev() {
        // The device may have gone, or never have had the filter.
        let _ = SchedClassifierLink::attached(device, side(hook), PRIORITY, HANDLE, None).map(Link::detach);
    }
}
