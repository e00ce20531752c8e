//! The capabilities that reach past a sandbox. Many system calls have no hook but their check.

use crate::{
    rule::{Fixed, Verdict},
    table,
    violation::Kind,
};

table! {
    Capability, facts: (&'static str, u32) {
        NetAdmin => ("CAP_NET_ADMIN", 12),
        SysModule => ("CAP_SYS_MODULE", 16),
        SysRawio => ("CAP_SYS_RAWIO", 17),
        SysPacct => ("CAP_SYS_PACCT", 20),
        SysAdmin => ("CAP_SYS_ADMIN", 21),
        SysBoot => ("CAP_SYS_BOOT", 22),
        SysTime => ("CAP_SYS_TIME", 25),
        SysTtyConfig => ("CAP_SYS_TTY_CONFIG", 26),
        AuditControl => ("CAP_AUDIT_CONTROL", 30),
        MacOverride => ("CAP_MAC_OVERRIDE", 32),
        MacAdmin => ("CAP_MAC_ADMIN", 33),
        Syslog => ("CAP_SYSLOG", 34),
        Perfmon => ("CAP_PERFMON", 38),
        Bpf => ("CAP_BPF", 39),
        CheckpointRestore => ("CAP_CHECKPOINT_RESTORE", 40),
    }
}

impl Capability {
    pub const fn bit(self) -> u64 {
        1 << self.facts().1
    }

    /// A bit for each of them.
    pub const REFUSED: u64 = {
        let (mut bits, mut index) = (0, 0);
        while index < Self::COUNT {
            bits |= Self::ALL[index].bit();
            index += 1;
        }
        bits
    };
}

/// What a system call's check of a capability means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Role {
    Other,
    /// A hook of its own decides, and can name the target.
    OwnHook,
    MakesNamespace,
    /// It copies a mount or changes its flags.
    ChangesMount,
    /// It builds a file system of any type, which may write before any hook runs.
    MakesFileSystem,
    EntersNamespace,
    /// It changes the whole machine.
    Administers,
    /// Programs try a privileged option, and go on without it.
    SocketOption,
    /// As a parent does to map the ids of its child's user namespace.
    Writes,
    /// It can put a filter on the caller, which takes rights away.
    Restricts,
}

table! {
    /// The agent supplies their numbers, which differ by architecture.
    Call, facts: (&'static str, Role) {
        Mount => ("mount", Role::OwnHook),
        Umount => ("umount2", Role::OwnHook),
        PivotRoot => ("pivot_root", Role::OwnHook),
        MoveMount => ("move_mount", Role::OwnHook),
        Bpf => ("bpf", Role::OwnHook),
        PerfEventOpen => ("perf_event_open", Role::OwnHook),
        Clone => ("clone", Role::MakesNamespace),
        Clone3 => ("clone3", Role::MakesNamespace),
        Unshare => ("unshare", Role::MakesNamespace),
        OpenTree => ("open_tree", Role::ChangesMount),
        OpenTreeAttr => ("open_tree_attr", Role::ChangesMount),
        MountSetattr => ("mount_setattr", Role::ChangesMount),
        Fsopen => ("fsopen", Role::MakesFileSystem),
        Fspick => ("fspick", Role::MakesFileSystem),
        Fsconfig => ("fsconfig", Role::MakesFileSystem),
        Fsmount => ("fsmount", Role::MakesFileSystem),
        Setns => ("setns", Role::EntersNamespace),
        Swapon => ("swapon", Role::Administers),
        Swapoff => ("swapoff", Role::Administers),
        Sethostname => ("sethostname", Role::Administers),
        Setdomainname => ("setdomainname", Role::Administers),
        Setsockopt => ("setsockopt", Role::SocketOption),
        Getsockopt => ("getsockopt", Role::SocketOption),
        Write => ("write", Role::Writes),
        Seccomp => ("seccomp", Role::Restricts),
        Prctl => ("prctl", Role::Restricts),
        LandlockRestrictSelf => ("landlock_restrict_self", Role::Restricts),
        Execve => ("execve", Role::Other),
        Execveat => ("execveat", Role::Other),
    }
}

/// The verdict on a refused capability, given as its bit.
#[inline(always)]
pub fn refusal(capability: u64, role: Role) -> Verdict {
    // The kernel asks about these in passing, on the way to an answer that ordinary work accepts.
    const OFTEN_PROBED: u64 = Capability::SysAdmin.bit()
        | Capability::Perfmon.bit()
        | Capability::Bpf.bit()
        | Capability::MacAdmin.bit()
        | Capability::CheckpointRestore.bit();
    let escape = |kind| Verdict::refuse(kind, Fixed::Capability.id());
    match role {
        Role::MakesNamespace | Role::ChangesMount => Verdict::refuse(Kind::Mount, Fixed::MountDenied.id()),
        Role::MakesFileSystem => Verdict::refuse(Kind::Mount, Fixed::MountOutsideNest.id()),
        Role::EntersNamespace | Role::Administers => escape(Kind::Escape),
        Role::SocketOption => escape(Kind::EscapeProbe),
        _ if capability & OFTEN_PROBED != 0 => escape(Kind::EscapeProbe),
        _ => escape(Kind::Escape),
    }
}
