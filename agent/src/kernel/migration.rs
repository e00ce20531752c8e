//! Renumbers the records that the release 0.1.0 left in its ring buffers, so that an upgrade loses none.

use std::mem::offset_of;

use agent_common::{
    hook::Hook::{self, *},
    record::Violation,
    rule::FIRST_POLICY_RULE,
};

/// What `vocabulary` gave in that release. Its records have today's layout, and kinds and fixed rules have only been appended.
pub const RELEASE_VOCABULARY: u64 = 8_887_963_260_312_363_975;
const RELEASE_FIRST_POLICY_RULE: u16 = 46;
/// In its order. The two before `SocketCreate` stand in for hooks that sent no record.
#[rustfmt::skip]
const RELEASE_HOOKS: [Hook; 58] = [
    CgroupMade, CgroupRemoved, Executed, Renamed, Egress, Ingress, Connect4, Connect6, Sendmsg4, Sendmsg6, DeviceEgress,
    DeviceIngress, Open, Create, Mkdir, Symlink, Unlink, Rmdir, Link, Rename, Truncate, Receive, Chmod, Chown, SetTimes,
    SetXattr, RemoveXattr, SetAcl, RemoveAcl, SetFlags, Ioctl, Ioctl32, Open, Open, SocketCreate, SocketOption, SocketSend,
    UnixConnect, UnixSend, Capable, Signal, Fcntl, Perf, IoUring, PtraceAccess, PtraceMe, Bpf, Mount, Unmount, PivotRoot,
    MoveMount, Fork, ProcessBorn, ProcessMoved, ProcessExited, ProcessFreed, ForkKprobe, ForkTracepoint,
];

/// Takes a violation or an allowed act.
pub fn from_release(record: &mut [u8]) {
    if let Some(hook) = record.get_mut(offset_of!(Violation, hook)) {
        *hook = RELEASE_HOOKS.get(usize::from(*hook)).map_or(*hook, |&now| now as u8);
    }
    // The rule is the verdict's lower half.
    if let Some(bytes) = record.get_mut(offset_of!(Violation, verdict)..).and_then(<[u8]>::first_chunk_mut)
        && let Some(of_policy) = u16::from_le_bytes(*bytes).checked_sub(RELEASE_FIRST_POLICY_RULE)
    {
        *bytes = of_policy.saturating_add(FIRST_POLICY_RULE).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use agent_common::{
        rule::{Fixed, Verdict},
        violation::Kind,
    };
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    #[test]
    fn hooks_and_a_policys_rules_get_todays_numbers() {
        for (old, new) in [((46, 45), (Bpf, Fixed::Isolated.id())), ((12, 46), (Open, FIRST_POLICY_RULE))] {
            let mut record = Violation::new_zeroed();
            (record.hook, record.verdict) = (old.0, Verdict::refuse(Kind::Bpf, old.1));
            from_release(record.as_mut_bytes());
            assert_eq!((record.hook, record.verdict), (new.0 as u8, Verdict::refuse(Kind::Bpf, new.1)));
        }
    }
}
