//! The seccomp filters. One has a single errno, so an allow-list that answers ENOSYS lies under
//! others that give the refusals a better one. Each kills a process that uses the i386 ABI, and
//! x32's numbers are on no list.

use std::collections::{BTreeMap, BTreeSet};

use agent_api::Mode;
use agent_policy::{Mount, Policy};
use libc::{CLONE_NEWNS, CLONE_NEWUSER};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use syscalls::Sysno;

use super::calls;

const OTHER_NAMESPACES: [i32; 6] = [
    CLONE_NEWUSER,
    libc::CLONE_NEWCGROUP,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWUTS,
];
/// Linux, its 32-bit name, both with the version 2.6, and the value that only asks.
const PERSONALITIES: [i32; 5] = [0, 8, 0x2_0000, 0x2_0008, -1];
const SOCKET_FAMILIES: [i32; 5] =
    [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET];
const OPEN_TREE_CLONE: i32 = 1;
/// Each call that takes a file's mode, with the places of that argument and of its flags.
const MODE_SETTERS: [(Sysno, u8, Option<u8>); 9] = [
    (Sysno::chmod, 1, None),
    (Sysno::fchmod, 1, None),
    (Sysno::fchmodat, 2, None),
    (Sysno::fchmodat2, 2, None),
    (Sysno::creat, 1, None),
    (Sysno::mknod, 1, None),
    (Sysno::mknodat, 2, None),
    (Sysno::open, 2, Some(1)),
    (Sysno::openat, 3, Some(2)),
];
const XATTR_SETTERS: [Sysno; 4] = [Sysno::setxattr, Sysno::fsetxattr, Sysno::lsetxattr, Sysno::setxattrat];

/// A call matches if all the tests of one of its cases hold. A call with no case always does.
type Calls = BTreeMap<Sysno, Vec<Vec<Test>>>;

/// On the low half of an argument, which is all that the kernel heeds of these.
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

fn always(calls: impl IntoIterator<Item = Sysno>) -> Calls {
    calls.into_iter().map(|call| (call, Vec::new())).collect()
}

/// What the policy permits or only watches, and so what the filter cannot leave to Paddock.
#[derive(Clone, Copy)]
pub struct Reach {
    nests: bool,
    audits_processes: bool,
    audits_network: bool,
}

impl Reach {
    pub fn of(policy: &Policy) -> Self {
        Self {
            nests: policy.process.mount == Mount::Nested,
            audits_processes: policy.modes.process == Mode::Audit,
            audits_network: policy.modes.network == Mode::Audit,
        }
    }

    /// In the order to install them: of two errnos, the later filter's wins.
    /// `bars_set_id` is for a sandbox whose files will belong to root or another user.
    pub fn filters(self, bars_set_id: bool) -> Result<Vec<BpfProgram>, BackendError> {
        let errno = |errno: i32| SeccompAction::Errno(errno.cast_unsigned());
        let mut passing: BTreeSet<_> = calls::passing().collect();
        let weighed = Sysno::iter().filter(|call| call.id() <= calls::NEWEST.id());
        let mut refused = always(weighed.filter(|call| !passing.contains(call)));
        refused.extend(self.narrowed());
        // These two keep their arguments in memory, out of a filter's sight. ENOSYS sends their
        // callers back to clone(2) and openat(2), but bubblewrap cannot do without openat2(2). A
        // set-id file from that stays empty: the kernel clears the bits of one that grows.
        if !self.nests {
            passing.remove(&Sysno::clone3);
            if bars_set_id {
                passing.remove(&Sysno::openat2);
            }
        }
        if bars_set_id {
            refused.extend(MODE_SETTERS.map(|(call, mode, flags)| (call, set_id_cases(mode, flags))));
        }

        let mut filters = vec![
            compile(always(passing), SeccompAction::Allow, errno(libc::ENOSYS))?,
            compile(refused, errno(libc::EPERM), SeccompAction::Allow)?,
        ];
        // In its own user namespace it could give a file capabilities, and they would hold outside.
        if bars_set_id && self.nests {
            filters.push(compile(always(XATTR_SETTERS), errno(libc::EOPNOTSUPP), SeccompAction::Allow)?);
        }
        Ok(filters)
    }

    /// The uses of passing calls that Paddock would not refuse.
    fn narrowed(self) -> Calls {
        let mut refused = Calls::from([
            (Sysno::personality, vec![is_none_of(0, &PERSONALITIES)]),
            (Sysno::open_tree, vec![vec![lacks(2, OPEN_TREE_CLONE)]]),
            (Sysno::open_tree_attr, vec![vec![lacks(2, OPEN_TREE_CLONE)]]),
        ]);
        if !self.nests {
            // Paddock fails a call that asks for a mount namespace too, and names the remedy.
            let mut clone: Vec<_> =
                OTHER_NAMESPACES.map(|flag| vec![has(0, flag), lacks(0, CLONE_NEWNS)]).into();
            let mut unshare = vec![vec![lacks(0, CLONE_NEWNS)]];
            if self.audits_processes {
                clone.push(vec![has(0, CLONE_NEWUSER)]);
                unshare.push(vec![has(0, CLONE_NEWUSER)]);
            }
            refused.extend([(Sysno::clone, clone), (Sysno::unshare, unshare)]);
        }
        // A ring's requests pass no filter.
        if self.audits_processes {
            refused.insert(Sysno::io_uring_setup, Vec::new());
        }
        if self.audits_network {
            refused.extend(
                [Sysno::socket, Sysno::socketpair].map(|call| (call, vec![is_none_of(0, &SOCKET_FAMILIES)])),
            );
        }
        refused
    }
}

fn set_id_cases(mode: u8, flags: Option<u8>) -> Vec<Vec<Test>> {
    let bits = [libc::S_ISUID, libc::S_ISGID].map(|bit| has(mode, bit.cast_signed()));
    let Some(flags) = flags else { return bits.map(|bit| vec![bit]).into() };
    // An open that makes no file may have anything in place of the mode.
    let when = |making| bits.clone().map(|bit| vec![has(flags, making), bit]);
    [when(libc::O_CREAT), when(libc::O_TMPFILE)].concat()
}

fn compile(
    calls: Calls,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram, BackendError> {
    let condition = |Test(argument, comparison, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.cast_unsigned().into())
    };
    let rule = |case: Vec<Test>| SeccompRule::new(case.into_iter().map(condition).collect::<Result<_, _>>()?);
    let mut rules = BTreeMap::new();
    for (call, cases) in calls {
        rules.insert(call.id().into(), cases.into_iter().map(rule).collect::<Result<_, _>>()?);
    }
    SeccompFilter::new(rules, otherwise, on_match, TargetArch::x86_64)?.try_into()
}
