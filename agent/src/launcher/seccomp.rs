//! The seccomp filters. A filter has a single errno, so an allowlist that returns ENOSYS is installed first, and
//! further filters give known syscalls a better errno. Each kills a process that uses the 32-bit ABI, and x32 syscall
//! numbers are not on the allowlist.

use std::{
    collections::{BTreeMap, BTreeSet},
    env::consts::ARCH,
};

use agent_api::Mode;
use agent_policy::{Mount, Policy};
use libc::{CLONE_NEWNS, CLONE_NEWUSER};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use syscalls::Sysno;

use super::allowed_syscalls;

const OTHER_NAMESPACES: [i32; 5] =
    [libc::CLONE_NEWCGROUP, libc::CLONE_NEWIPC, libc::CLONE_NEWNET, libc::CLONE_NEWPID, libc::CLONE_NEWUTS];
/// `PER_LINUX` and `PER_LINUX32`, both also with `UNAME26`, and the value that only queries.
const PERSONALITIES: [i32; 5] = [0, 8, 0x2_0000, 0x2_0008, -1];
const SOCKET_FAMILIES: [i32; 5] =
    [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET];
const OPEN_TREE_CLONE: i32 = 1;
/// Each syscall that takes a file mode, with the indexes of its mode and flags arguments. arm64 lacks four of them.
const MODE_SETTERS: [(&str, u8, Option<u8>); 9] = [
    ("chmod", 1, None),
    ("fchmod", 1, None),
    ("fchmodat", 2, None),
    ("fchmodat2", 2, None),
    ("creat", 1, None),
    ("mknod", 1, None),
    ("mknodat", 2, None),
    ("open", 2, Some(1)),
    ("openat", 3, Some(2)),
];
const XATTR_SETTERS: [Sysno; 4] = [Sysno::setxattr, Sysno::fsetxattr, Sysno::lsetxattr, Sysno::setxattrat];

/// Syscalls, each with its cases. A syscall matches if all the tests of one case hold, or if it has no cases.
type SyscallRules = BTreeMap<Sysno, Vec<Vec<Test>>>;

/// A comparison on the low 32 bits of an argument, which is all that the kernel uses of these arguments.
#[derive(Clone)]
struct Test(u8, SeccompCmpOp, i32);

fn has(argument: u8, bits: i32) -> Test {
    Test(argument, SeccompCmpOp::MaskedEq(bits.cast_unsigned().into()), bits)
}

fn lacks(argument: u8, bits: i32) -> Test {
    Test(argument, SeccompCmpOp::MaskedEq(bits.cast_unsigned().into()), 0)
}

fn is_none_of(argument: u8, values: &[i32]) -> Vec<Test> {
    values.iter().map(|&value| Test(argument, SeccompCmpOp::Ne, value)).collect()
}

fn always(syscalls: impl IntoIterator<Item = Sysno>) -> SyscallRules {
    syscalls.into_iter().map(|syscall| (syscall, Vec::new())).collect()
}

/// What the policy allows or only audits. The filter cannot rely on the BPF hooks to deny these.
#[derive(Clone, Copy)]
pub struct FilterConfig {
    allows_nested_mounts: bool,
    audits_processes: bool,
    audits_network: bool,
}

impl FilterConfig {
    pub fn of(policy: &Policy) -> Self {
        Self {
            allows_nested_mounts: policy.process.mount == Mount::Nested,
            audits_processes: policy.modes.process == Mode::Audit,
            audits_network: policy.modes.network == Mode::Audit,
        }
    }

    /// Returns the filters in installation order: of two errnos, the later filter's wins. `forbids_set_id` is for a
    /// sandbox whose files will belong to root or another user.
    pub fn filters(self, forbids_set_id: bool) -> Result<Vec<BpfProgram>, BackendError> {
        let errno = |errno: i32| SeccompAction::Errno(errno.cast_unsigned());
        let mut allowed: BTreeSet<_> = allowed_syscalls::allowed().collect();
        let known = Sysno::iter().filter(|syscall| syscall.id() <= allowed_syscalls::NEWEST.id());
        let mut refused = always(known.filter(|syscall| !allowed.contains(syscall)));
        refused.extend(self.denied_uses());
        // These two pass their arguments in memory, which seccomp cannot read. ENOSYS makes callers fall back to
        // clone(2) and openat(2), but bubblewrap needs openat2(2). A set-id file created with that stays empty: the
        // kernel clears the bits when the file grows.
        if !self.allows_nested_mounts {
            allowed.remove(&Sysno::clone3);
            if forbids_set_id {
                allowed.remove(&Sysno::openat2);
            }
        }
        if forbids_set_id {
            let rule =
                |&(name, mode, flags): &(&str, _, _)| Some((name.parse().ok()?, set_id_cases(mode, flags)));
            refused.extend(MODE_SETTERS.iter().filter_map(rule));
        }

        let mut filters = vec![
            compile(always(allowed), SeccompAction::Allow, errno(libc::ENOSYS))?,
            compile(refused, errno(libc::EPERM), SeccompAction::Allow)?,
        ];
        // In its own user namespace the sandbox could set file capabilities, which would also apply outside.
        if forbids_set_id && self.allows_nested_mounts {
            filters.push(compile(always(XATTR_SETTERS), errno(libc::EOPNOTSUPP), SeccompAction::Allow)?);
        }
        Ok(filters)
    }

    /// Returns the uses of allowlisted syscalls that seccomp must deny, because the BPF hooks would not.
    fn denied_uses(self) -> SyscallRules {
        let mut refused = SyscallRules::from([
            (Sysno::personality, vec![is_none_of(0, &PERSONALITIES)]),
            (Sysno::open_tree, vec![vec![lacks(2, OPEN_TREE_CLONE)]]),
            (Sysno::open_tree_attr, vec![vec![lacks(2, OPEN_TREE_CLONE)]]),
        ]);
        if !self.allows_nested_mounts {
            // The hooks deny a clone with a user namespace, and any syscall that asks for a mount namespace. Unlike
            // seccomp, they report the remedy.
            let mut clone: Vec<_> =
                OTHER_NAMESPACES.map(|flag| vec![has(0, flag), lacks(0, CLONE_NEWNS | CLONE_NEWUSER)]).into();
            let mut unshare = vec![vec![lacks(0, CLONE_NEWNS)]];
            if self.audits_processes {
                clone.push(vec![has(0, CLONE_NEWUSER)]);
                unshare.push(vec![has(0, CLONE_NEWUSER)]);
            }
            refused.extend([(Sysno::clone, clone), (Sysno::unshare, unshare)]);
        }
        // io_uring requests bypass seccomp.
        if self.audits_processes {
            refused.insert(Sysno::io_uring_setup, Vec::new());
        }
        if self.audits_network {
            refused.extend(
                [Sysno::socket, Sysno::socketpair]
                    .map(|syscall| (syscall, vec![is_none_of(0, &SOCKET_FAMILIES)])),
            );
        }
        refused
    }
}

fn set_id_cases(mode: u8, flags: Option<u8>) -> Vec<Vec<Test>> {
    let bits = [libc::S_ISUID, libc::S_ISGID].map(|bit| has(mode, bit.cast_signed()));
    let Some(flags) = flags else { return bits.map(|bit| vec![bit]).into() };
    // The mode argument of an open that creates no file may hold anything.
    let when = |create_flag| bits.clone().map(|bit| vec![has(flags, create_flag), bit]);
    [when(libc::O_CREAT), when(libc::O_TMPFILE)].concat()
}

fn compile(
    syscalls: SyscallRules,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram, BackendError> {
    let condition = |Test(argument, comparison, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.cast_unsigned().into())
    };
    let rule = |case: Vec<Test>| SeccompRule::new(case.into_iter().map(condition).collect::<Result<_, _>>()?);
    let mut rules = BTreeMap::new();
    for (syscall, cases) in syscalls {
        rules.insert(syscall.id().into(), cases.into_iter().map(rule).collect::<Result<_, _>>()?);
    }
    SeccompFilter::new(rules, otherwise, on_match, ARCH.try_into()?)?.try_into()
}

#[cfg(test)]
mod tests {
    use syscalls::{aarch64::Sysno as Arm64, x86_64::Sysno as X86_64};

    use super::*;

    #[test]
    fn each_mode_setter_is_a_syscall() {
        let lacking = |has: fn(&str) -> bool| {
            Vec::from_iter(MODE_SETTERS.iter().map(|it| it.0).filter(|name| !has(name)))
        };
        assert_eq!(lacking(|name| name.parse::<X86_64>().is_ok()), [""; 0]);
        assert_eq!(lacking(|name| name.parse::<Arm64>().is_ok()), ["chmod", "creat", "mknod", "open"]);
    }
}
