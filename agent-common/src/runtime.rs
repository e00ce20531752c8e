//! The exemption of container runtimes, which set a sandbox up from inside it.
//!
//! A process that executes a listed program outside every sandbox is marked, and so are its forks.
//! The mark ends at any exec but the runtime's own. Unmarked means confined.

use crate::{limits, plain, table};

table! {
    /// Runtimes differ in which of their execs are their own.
    Family, name: &'static str {
        /// It executes nothing but the workload once it has left its cgroup, as bubblewrap does.
        Plain => "plain",
        /// The same, but it runs WebAssembly and the like with no exec, after it has renamed itself.
        Crun => "crun",
        /// Its first child executes `runc init`, from 1.4 on in the container's cgroup.
        Runc => "runc",
        /// Its first child executes the executor, from 256 on in the unit's cgroup.
        Systemd => "systemd",
        SystemdExecutor => "systemd-executor",
        /// It never executes the workload, but gVisor in its place.
        Runsc => "runsc",
        /// The kernel, the gofer and their helpers, which stay for good.
        Gvisor => "gVisor",
    }
}

impl Family {
    /// What maps hold where there is no family.
    pub const NONE: u32 = u32::MAX;
}

plain! {
    /// A component of a listed program's path. Paths are read from the file upwards.
    pub struct ProgramKey {
        /// The step of the component below; 0 for the file's own name.
        pub below: u64,
        pub name: [u8; limits::RUNTIME_NAME_BYTES + 2],
    }
}

plain! {
    pub struct ProgramStep {
        pub id: u32,
        /// Of the program whose path begins with this component.
        pub family: u32,
    }
}

plain! {
    pub struct Mark {
        /// Tells its process from a later one with the same id.
        pub process: u64,
        /// The address of the open file that it runs. An exec that went unseen leaves the mark void.
        pub program: u64,
        /// The address of the set of namespaces in which it was marked.
        pub namespaces: u64,
        /// The cgroup in which it was marked.
        pub cgroup: u64,
        /// The low halves of the ids of that cgroup and those above it, from the top.
        pub origin: [u32; limits::CGROUP_DEPTH as usize],
        pub family: u32,
        /// Since the last exec.
        pub forks: u32,
    }
}

/// What is known of a marked process that has just executed a program.
#[derive(Clone, Copy)]
pub struct Exec {
    pub family: u32,
    /// The file is on none of the process's mounts, as are the copies that runtimes make of themselves.
    pub is_sealed_copy: bool,
    pub namespaces: u64,
    pub cgroup: u64,
}

impl Mark {
    pub const NONE: Self = Self {
        process: 0,
        program: 0,
        namespaces: 0,
        cgroup: 0,
        origin: [0; _],
        family: Family::NONE,
        forks: 0,
    };

    /// A workload that ran before its policy may have executed a file with a runtime's name.
    #[inline(always)]
    pub fn counts_in(&self, sandbox: u64) -> bool {
        self.family != Family::NONE && self.origin.iter().all(|&id| id != sandbox as u32)
    }

    #[inline(always)]
    pub const fn is(&self, family: Family) -> bool {
        self.family == family as u32
    }

    /// gVisor forks again for each process of its workload, which could fill the map.
    #[inline(always)]
    pub const fn passes_to_forks(&self) -> bool {
        self.forks == 0 || !(self.is(Family::Runsc) || self.is(Family::Gvisor))
    }

    /// The family that it has after an exec, or `Family::NONE`.
    #[inline(always)]
    pub fn family_after(&self, exec: &Exec) -> u32 {
        // A workload may be /proc/self/exe, with the host's root and namespaces. But runc has forked
        // twice by then, and the others have left their cgroup.
        let is_untouched = self.forks <= 1 && self.namespaces == exec.namespaces;
        let is_itself = exec.family == self.family || (exec.family == Family::NONE && exec.is_sealed_copy);
        if self.is(Family::Systemd) && is_untouched && exec.family == Family::SystemdExecutor as u32 {
            return exec.family;
        }
        let is_at_home = self.cgroup == exec.cgroup;
        if self.is(Family::Gvisor) || (self.is(Family::Runsc) && !is_at_home) {
            return Family::Gvisor as u32;
        }
        let may_repeat =
            self.is(Family::Runc) || ((self.is(Family::Plain) || self.is(Family::Crun)) && is_at_home);
        if may_repeat && is_untouched && is_itself { self.family } else { Family::NONE }
    }
}

plain! {
    /// A cgroup that gVisor has entered.
    pub struct Gvisor {
        /// 1 while the agent has the census mark its processes, which are older than the programs.
        pub awaits_census: u64,
        /// 1 once a file has shown that its gofer is laid out as the programs expect.
        pub has_served: u64,
    }
}

plain! {
    /// A network namespace of gVisor's, on whose devices the programs are.
    pub struct GuardedNetwork {
        pub cgroup: u64,
        /// The ids of that cgroup and those above it, from the top. A packet has no cgroup of its own.
        pub ancestors: [u64; limits::CGROUP_DEPTH as usize],
    }
}

#[cfg(test)]
mod tests {
    use super::{Exec, Family, Family::*, Mark};

    const MOVED: Exec = Exec { family: Family::NONE, is_sealed_copy: false, namespaces: 1, cgroup: 9 };
    const SEALED: Exec = Exec { is_sealed_copy: true, ..MOVED };

    fn after(family: Family, forks: u32, exec: Exec) -> Option<Family> {
        let mark = Mark { family: family as u32, forks, namespaces: 1, cgroup: 2, ..Mark::NONE };
        Family::from_index(mark.family_after(&exec).try_into().ok()?)
    }

    fn of(family: Family) -> Exec {
        Exec { family: family as u32, ..MOVED }
    }

    #[test]
    fn a_mark_outlasts_the_runtimes_own_execs() {
        assert_eq!(after(Runc, 1, of(Runc)), Some(Runc));
        assert_eq!(after(Runc, 0, SEALED), Some(Runc));
        assert_eq!(after(Plain, 0, Exec { cgroup: 2, ..SEALED }), Some(Plain));
        assert_eq!(after(Systemd, 1, of(SystemdExecutor)), Some(SystemdExecutor));
        assert_eq!([after(Runsc, 1, MOVED), after(Gvisor, 0, MOVED)], [Some(Gvisor); 2]);
        assert_eq!(after(Runsc, 1, Exec { cgroup: 2, ..MOVED }), None);
    }

    #[test]
    fn it_ends_at_whatever_could_be_the_workload() {
        for family in [Plain, Crun, Runc, Systemd, SystemdExecutor] {
            assert_eq!(after(family, 0, MOVED), None, "{family:?}, another program");
            for exec in [SEALED, of(family), of(SystemdExecutor)] {
                assert_eq!(after(family, 2, exec), None, "{family:?}, after two forks");
                assert_eq!(after(family, 0, Exec { namespaces: 3, ..exec }), None, "{family:?}, elsewhere");
            }
        }
        for family in [Plain, Crun, Systemd, SystemdExecutor] {
            assert_eq!((after(family, 0, SEALED), after(family, 0, of(family))), (None, None), "{family:?}");
        }
    }

    #[test]
    fn it_is_void_in_a_sandbox_in_which_it_was_made() {
        let mut mark = Mark { family: Runc as u32, ..Mark::NONE };
        mark.origin[..2].copy_from_slice(&[7, 8]);
        assert_eq!([7, 8, 9].map(|sandbox| mark.counts_in(sandbox)), [false, false, true]);
        assert!(!Mark::NONE.counts_in(9));
    }
}
