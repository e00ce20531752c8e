//! Which sandbox a cgroup belongs to, and what the kernel keeps for each.

use crate::{files::Node, limits, plain, rule::Fixed, table, violation::EventCounts};

/// A hash of a compiled policy. Entries under one key never change, so a switch of keys is atomic.
pub type PolicyKey = u64;
pub const NO_POLICY: PolicyKey = 0;

/// A policy's name, padded with zeros.
pub type PolicyName = [u8; limits::POLICY_NAME_BYTES + 1];
/// A path below the cgroup v2 root that starts with `/`, or only the last component of a container's cgroup.
/// It is padded with zeros.
pub type CgroupPath = [u8; limits::CGROUP_PATH_BYTES + 2];

plain! {
    /// The policies that apply to a cgroup and to its children. The agent has already resolved the priority
    /// between path selectors.
    pub struct Enrolment {
        /// The policy that makes this cgroup a sandbox.
        pub own: PolicyKey,
        /// The policy that makes each child a sandbox, unless the child has a policy of its own.
        pub children: PolicyKey,
        /// This and `children_rank` are the policies' positions in the order of priority. The lowest wins.
        pub own_rank: u32,
        pub children_rank: u32,
    }
}

impl Enrolment {
    pub const NONE: Self =
        Self { own: NO_POLICY, children: NO_POLICY, own_rank: u32::MAX, children_rank: u32::MAX };

    /// Applies the policy of the container whose cgroup this is, unless a path selector has a policy of
    /// higher priority. The agent cannot resolve that in advance, as it does not know where the engine will
    /// put the cgroup.
    #[inline(always)]
    pub const fn with_container(self, container: &Self, parent: &Self) -> Self {
        if container.own_rank < self.own_rank && container.own_rank <= parent.children_rank {
            Self { own: container.own, own_rank: container.own_rank, ..self }
        } else {
            self
        }
    }
}

/// The sandbox that a cgroup is in, and that sandbox's policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Membership {
    /// The id of the sandbox's own cgroup.
    pub sandbox: u64,
    pub policy: PolicyKey,
}

/// Finds the outermost sandbox among a cgroup and its ancestors. `ancestor` returns 0 past the last level.
///
/// The search starts at the root, so a process cannot escape it by nesting cgroups deeply inside a sandbox.
#[inline(always)]
pub fn find(
    ancestor: impl Fn(u32) -> u64,
    enrolment: impl Fn(u64) -> Option<Enrolment>,
) -> Option<Membership> {
    let mut inherited = NO_POLICY;
    for level in 1..limits::CGROUP_DEPTH + 1 {
        let sandbox = ancestor(level);
        if sandbox == 0 {
            break;
        }
        let Enrolment { own, children, .. } = enrolment(sandbox).unwrap_or(Enrolment::NONE);
        let policy = if own == NO_POLICY { inherited } else { own };
        if policy != NO_POLICY {
            return Some(Membership { sandbox, policy });
        }
        inherited = children;
    }
    None
}

plain! {
    /// The parts of a compiled policy other than its path, host and address rules.
    pub struct Settings {
        pub key: PolicyKey,
        /// The key of the policy's counters. It is a hash of the name, so that the counters survive a change
        /// of the rules.
        pub ledger: u64,
        pub name: PolicyName,
        /// The anchored automaton's state for `/`.
        pub root: Node,
        pub max_processes: u32,
        pub forks_per_second: u32,
        pub max_threads: u64,
        pub flags: u64,
    }
}

table! {
    /// What a policy's `process` section can allow, each with its bit of `Settings::flags`.
    Permission, flag: u64 {
        PtraceInside => 1 << 3,
        MountNested => 1 << 6,
    }
}

impl Settings {
    pub const AUDIT_FILES: u64 = 1;
    pub const AUDIT_NETWORK: u64 = 1 << 1;
    pub const AUDIT_PROCESS: u64 = 1 << 2;
    /// Some `**/` pattern has a `*` in a component.
    pub const FLOATING_GLOBS: u64 = 1 << 4;
    /// The self-test's policy. Its refusals are counted for their hook, and are not violations.
    pub const SELF_TEST: u64 = 1 << 5;
    /// The policy has a host rule.
    pub const HOSTS: u64 = 1 << 7;
    /// DNS lookups are allowed only for names on the allowlist.
    pub const ALLOWLISTED_LOOKUPS: u64 = 1 << 8;
    pub const PROXY: u64 = 1 << 9;
    pub const RECORD_PROCESSES: u64 = 1 << 10;
    pub const RECORD_ARGUMENTS: u64 = 1 << 11;
    pub const RECORD_FILES: u64 = 1 << 12;
    pub const RECORD_NETWORK: u64 = 1 << 13;
    /// The policy of a `paddock run`, whose sandbox shares the host's network and may write as a directory's
    /// owner.
    pub const RUN: u64 = 1 << 14;
    /// The policy has rules in `process.exec`.
    pub const EXEC_RULES: u64 = 1 << 15;
    /// `process.exec.deny` is not empty.
    pub const EXEC_DENY: u64 = 1 << 16;
    /// `process.exec.fromWritable: deny`.
    pub const NO_EXEC_FROM_WRITABLE: u64 = 1 << 17;
    /// Some network rule or credential has `programs`.
    pub const PROGRAMS: u64 = 1 << 18;
    /// `files.containerLayer: writable`.
    pub const CONTAINER_LAYER: u64 = 1 << 20;

    pub const NOTHING_ALLOWED: Self = Self {
        key: NO_POLICY,
        ledger: 0,
        name: [0; _],
        root: Node { secret_by: Fixed::Internal.id(), ..Node::plain(Node::FINAL) },
        max_processes: 0,
        forks_per_second: 0,
        max_threads: 0,
        flags: 0,
    };

    /// The flag that says that some `**/` pattern ends in a component of this length, modulo 32.
    #[inline(always)]
    pub const fn floating_length(length: u32) -> u64 {
        1 << (32 + length % 32)
    }

    #[inline(always)]
    pub const fn floating_lengths(&self) -> u32 {
        (self.flags >> 32) as u32
    }

    #[inline(always)]
    pub const fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub const fn permits(&self, permission: Permission) -> bool {
        self.has(permission.flag())
    }
}

plain! {
    /// A rate limiter's window: the number of uses in the second that began at `started`.
    pub struct Window {
        pub started: u64,
        pub used: u64,
    }
}

plain! {
    /// A sandbox's counters and rate limits. The programs create it on first use, and remove it with the
    /// cgroup.
    pub struct SandboxState {
        pub tally: EventCounts,
        pub processes: u64,
        /// Live threads besides each process's first.
        pub extra_threads: u64,
        pub fork_window: Window,
        pub event_window: Window,
        /// One window each for forks and exits, files, the network and execs, so that a flood of one cannot
        /// hide another.
        pub activity_windows: [Window; 4],
        /// Identifies the file that the sandbox last created and the thread that created it, until the
        /// sandbox changes another file.
        pub new_file: u64,
        pub new_file_at: u64,
        /// This and the next field are the address and the id of the mount namespace that the sandbox nested
        /// from. Both are 0 until it nests.
        pub first_namespace: u64,
        pub first_namespace_id: u64,
        /// How long the sandbox ran unconfined: the age in nanoseconds of its oldest process when a policy
        /// first applied, or 0 if it had none.
        pub ran_unconfined: u64,
    }
}

impl SandboxState {
    pub const NEW: Self = Self {
        tally: EventCounts::ZERO,
        processes: 0,
        extra_threads: 0,
        fork_window: Window { started: 0, used: 0 },
        event_window: Window { started: 0, used: 0 },
        activity_windows: [Window { started: 0, used: 0 }; _],
        new_file: 0,
        new_file_at: 0,
        first_namespace: 0,
        first_namespace_id: 0,
        ran_unconfined: 0,
    };
}

plain! {
    /// A live process's contribution to its sandbox's counts.
    pub struct Charge {
        pub sandbox: u64,
        /// Distinguishes the process from a later one with the same pid.
        pub process: u64,
        /// What it adds to its sandbox's `extra_threads`.
        pub extra_threads: u64,
    }
}

crate::table! {
    /// The maps that the programs add to, and that take no new entry once they are full. Each has a counter
    /// of failed inserts.
    FillableMap, name: &'static str {
        Enrolled => "ENROLLED",
        /// The quota for container cgroups that anyone but the host's root creates.
        Delegated => "DELEGATED",
        Sandboxes => "SANDBOXES",
        Processes => "PROCESSES",
        Marks => "MARKS",
        Gvisors => "GVISORS",
        /// The quota for the marks of runtimes that anyone but the host's root starts.
        UserMarks => "USER_MARKS",
        ProcessTags => "PROCESS_TAGS",
    }
}

/// The flags of the responses that are in force against a sandbox until it is released.
pub mod restraint {
    pub const FROZEN: u64 = 1;
    pub const ISOLATED: u64 = 1 << 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches a chain of cgroups whose ids are their levels.
    fn search(depth: u32, enrolled: &[(u64, PolicyKey, PolicyKey)]) -> Option<(u64, PolicyKey)> {
        let entry = |id| {
            enrolled.iter().find(|entry| entry.0 == id).map(|&(_, own, children)| Enrolment {
                own,
                children,
                ..Enrolment::NONE
            })
        };
        find(|level| if level <= depth { level.into() } else { 0 }, entry)
            .map(|found| (found.sandbox, found.policy))
    }

    #[test]
    fn the_outermost_match_governs_at_any_depth() {
        assert_eq!(search(1000, &[(2, 7, 0), (3, 8, 0)]), Some((2, 7)));
        assert_eq!(search(1, &[(2, 7, 0)]), None);
    }

    #[test]
    fn an_enrolled_parent_is_not_a_sandbox_itself() {
        assert_eq!(search(1, &[(1, 0, 7)]), None);
        assert_eq!(search(5, &[(1, 0, 7)]), Some((2, 7)));
        assert_eq!(search(5, &[(1, 0, 7), (2, 8, 0)]), Some((2, 8)));
    }

    #[test]
    fn a_container_gets_its_policy_only_if_no_path_selector_has_higher_priority() {
        let ranked = |own, rank| Enrolment { own, own_rank: rank, ..Enrolment::NONE };
        let parent = |rank| Enrolment { children: 7, children_rank: rank, ..Enrolment::NONE };
        let own = |by_path: Enrolment, parent| by_path.with_container(&ranked(8, 1), &parent).own;
        assert_eq!(
            [Enrolment::NONE, parent(2), parent(0)].map(|above| own(Enrolment::NONE, above)),
            [8, 8, NO_POLICY]
        );
        assert_eq!([ranked(9, 2), ranked(9, 0)].map(|by_path| own(by_path, Enrolment::NONE)), [8, 9]);
    }

    #[test]
    fn the_deepest_permitted_sandbox_is_found() {
        assert_eq!(search(20, &[(15, 0, 7)]), Some((16, 7)));
    }
}
