//! The exemption of container runtimes, which set a sandbox up from inside its cgroup.
//!
//! A process that executes a known runtime's program outside every sandbox gets a `Mark`, which its forks
//! inherit. The mark ends at any exec other than the runtime's own. A process without a mark is confined.
//!
//! An engine may move its monitor into a sandbox before the monitor runs the runtime. So a monitor has a mark
//! too, and passes it to the programs that it runs on the host's side of a container.

use crate::{limits, plain, table};

table! {
    /// A kind of runtime. The kinds differ in which of their execs still run the runtime and not the
    /// workload.
    Family, name: &'static str {
        /// Executes nothing but the workload once it has left its cgroup, as bubblewrap does.
        Plain => "plain",
        /// As `Plain`, but it can also run WebAssembly and the like without an exec, after it has renamed
        /// itself.
        Crun => "crun",
        /// Its first child executes `runc init`. From runc 1.4 on, that happens in the container's cgroup.
        Runc => "runc",
        /// Its first child executes `systemd-executor`. From systemd 256 on, that happens in the unit's
        /// cgroup.
        Systemd => "systemd",
        SystemdExecutor => "systemd-executor",
        /// Never executes the workload, but executes gVisor in its place.
        Runsc => "runsc",
        /// gVisor's kernel, its gofer and their helpers, which run for as long as the sandbox does.
        Gvisor => "gVisor",
        /// conmon, which lives as long as its container. It executes the runtime and the engine's exit
        /// command, and never the workload.
        Monitor => "monitor",
        /// Any other program that a monitor runs on the host's side, directly or not: an exit command, a
        /// runtime's wrapper or an OCI hook.
        Helper => "helper",
        /// taskset, through which CRI-O may start a monitor. It is exempt from nothing, but a monitor that it
        /// executes counts as executed where it was.
        Launcher => "launcher",
    }
}

impl Family {
    /// The value that maps hold for no family.
    pub const NONE: u32 = u32::MAX;
}

plain! {
    /// One component of the path of a runtime's program. Paths are matched from the file upwards.
    pub struct ProgramKey {
        /// The `ProgramStep::id` of the component below this one, or 0 for the file's own name.
        pub below: u64,
        /// Empty for a wildcard, which matches any directory that has no key of its own.
        pub name: [u8; limits::RUNTIME_NAME_BYTES + 2],
    }
}

plain! {
    pub struct ProgramStep {
        pub id: u32,
        /// The family of the program whose path begins with this component.
        pub family: u32,
        /// 1 if that path counts only when nobody but the host's root can change any part of it.
        pub is_root_only: u32,
    }
}

/// Whether only the host's root can change a file, or the entries of a directory. An ACL that lets someone
/// write shows in the group's bits.
#[inline(always)]
pub const fn is_root_only(owner: u32, mode: u32) -> bool {
    owner == 0 && mode & 0o022 == 0
}

plain! {
    /// Marks a process as a container runtime's.
    pub struct Mark {
        /// Distinguishes the process from a later one with the same pid.
        pub process: u64,
        /// The address of the `struct file` that the process runs. After an exec that no hook saw, this no
        /// longer matches and the mark is void.
        pub program: u64,
        /// The address of the `struct nsproxy` that the process had when it was marked.
        pub namespaces: u64,
        /// The cgroup in which it was marked.
        pub cgroup: u64,
        /// The address of the `struct pid` of the session in which it was marked.
        pub session: u64,
        /// If it descends from a monitor, the address of the monitor's mount namespace, and otherwise 0. The
        /// cgroup and the session are then the monitor's too.
        pub monitor_mounts: u64,
        /// The low 32 bits of the ids of the cgroup in which the first mark of its lineage was set, and of
        /// that cgroup's ancestors, from the top.
        pub origin: [u32; limits::CGROUP_DEPTH as usize],
        pub family: u32,
        /// The number of forks since the last exec.
        pub forks: u32,
        /// The process's id on the node. The key of `MARKS` is the kernel's, which differs in a PID namespace.
        pub node_pid: u64,
        /// If it descends from a monitor, the id of `session` on the node, for the daemon to compare.
        pub node_session: u32,
        /// 1 if the host's root did not begin its lineage, so that it counts towards a quota.
        pub is_users: u32,
    }
}

/// What is known of a marked process that has just executed a program.
#[derive(Clone, Copy)]
pub struct Exec {
    pub family: u32,
    /// The file is on none of the process's mounts, like the sealed copies that runtimes make of their own
    /// binary.
    pub is_sealed_copy: bool,
    pub namespaces: u64,
    pub cgroup: u64,
    pub session: u64,
    pub node_session: u32,
    /// The address of the mount namespace.
    pub mounts: u64,
}

impl Mark {
    pub const NONE: Self = Self {
        process: 0,
        program: 0,
        namespaces: 0,
        cgroup: 0,
        session: 0,
        monitor_mounts: 0,
        origin: [0; _],
        family: Family::NONE,
        forks: 0,
        node_pid: 0,
        node_session: 0,
        is_users: 0,
    };

    /// Whether the mark is valid in a sandbox. It is void if it was set inside that sandbox, as a workload
    /// that ran before its policy applied may have executed a file at a runtime's path.
    #[inline(always)]
    pub fn counts_in(&self, sandbox: u64) -> bool {
        self.family != Family::NONE && self.origin.iter().all(|&id| id != sandbox as u32)
    }

    #[inline(always)]
    pub const fn is(&self, family: Family) -> bool {
        self.family == family as u32
    }

    /// Whether a fork inherits the mark. gVisor's is inherited only once, as it forks again for each process
    /// of its workload, which could fill the map.
    #[inline(always)]
    pub const fn passes_to_forks(&self) -> bool {
        !self.is(Family::Launcher)
            && (self.forks == 0 || !(self.is(Family::Runsc) || self.is(Family::Gvisor)))
    }

    /// Whether a process is still in the cgroup and the session of its mark. No workload is: even a container
    /// that shares its runtime's cgroup and namespaces gets a session of its own.
    #[inline(always)]
    pub const fn is_in_place(&self, cgroup: u64, session: u64) -> bool {
        self.cgroup == cgroup && self.session == session
    }

    /// Updates the mark after an exec. Its family is then `Family::NONE` if the exec has ended it.
    ///
    /// Other CPUs read the mark meanwhile, so the family is written once, last, and after `barrier`.
    #[inline(always)]
    pub fn follow(&mut self, exec: &Exec, barrier: impl FnOnce()) {
        let is_runtime = exec.family != Family::NONE && exec.family != Family::Launcher as u32;
        let on_host = if is_runtime { exec.family } else { Family::Helper as u32 };
        let mut family = Family::NONE;
        if self.is(Family::Monitor) {
            (self.cgroup, self.session, self.monitor_mounts) = (exec.cgroup, exec.session, exec.mounts);
            (family, self.namespaces, self.node_session) = (on_host, exec.namespaces, exec.node_session);
        } else if self.family != Family::NONE {
            // A network helper visits the container's network namespace, so only the mounts are compared.
            let is_beside_monitor = self.monitor_mounts != 0
                && self.monitor_mounts == exec.mounts
                && self.is_in_place(exec.cgroup, exec.session);
            family = self.own_family_after(exec);
            if family == Family::NONE && is_beside_monitor {
                (family, self.namespaces) = (on_host, exec.namespaces);
            }
        }
        self.forks = 0;
        barrier();
        self.family = family;
    }

    /// The family that it has after an exec of a part of the same runtime, or else `Family::NONE`.
    #[inline(always)]
    fn own_family_after(&self, exec: &Exec) -> u32 {
        // A workload may be /proc/self/exe, with the host's root and namespaces. But runc has forked
        // twice by then, and the others have left their cgroup or their session.
        let is_before_setup = self.forks <= 1 && self.namespaces == exec.namespaces;
        let is_itself = exec.family == self.family || (exec.family == Family::NONE && exec.is_sealed_copy);
        if self.is(Family::Systemd) && is_before_setup && exec.family == Family::SystemdExecutor as u32 {
            return exec.family;
        }
        if self.is(Family::Launcher) && is_before_setup && exec.family == Family::Monitor as u32 {
            return exec.family;
        }
        if self.is(Family::Gvisor) || (self.is(Family::Runsc) && self.cgroup != exec.cgroup) {
            return Family::Gvisor as u32;
        }
        let is_in_place = self.is_in_place(exec.cgroup, exec.session);
        let may_repeat =
            self.is(Family::Runc) || ((self.is(Family::Plain) || self.is(Family::Crun)) && is_in_place);
        if may_repeat && is_before_setup && is_itself { self.family } else { Family::NONE }
    }
}

plain! {
    /// A cgroup that gVisor has entered.
    pub struct Gvisor {
        /// 1 while the agent has the task iterator mark gVisor's processes, which are older than the
        /// programs.
        pub awaits_census: u64,
        /// 1 once the open of a file has shown that the gofer's mounts are laid out as the programs expect.
        pub has_served: u64,
    }
}

plain! {
    /// A network namespace of gVisor's whose devices have the tc filters attached.
    pub struct FilteredNetwork {
        pub cgroup: u64,
        /// The ids of that cgroup and its ancestors, from the top. They are stored because gVisor's packets
        /// have no cgroup of their own.
        pub ancestors: [u64; limits::CGROUP_DEPTH as usize],
        /// 1 if gVisor uses its own network stack, and the host's has been set up to serve the proxy.
        pub is_routed_to_proxy: u64,
    }
}

#[cfg(test)]
mod tests {
    use super::{Exec, Family, Family::*, Mark};

    const MOVED: Exec = Exec {
        family: Family::NONE,
        is_sealed_copy: false,
        namespaces: 1,
        cgroup: 9,
        session: 0,
        node_session: 0,
        mounts: 1,
    };
    const SEALED: Exec = Exec { is_sealed_copy: true, ..MOVED };

    fn after(family: Family, forks: u32, exec: Exec) -> Option<Family> {
        after_each(family, &[(forks, exec)])
    }

    /// The family after a series of execs, each of which follows that many forks.
    fn after_each(family: Family, execs: &[(u32, Exec)]) -> Option<Family> {
        let mut mark = Mark { family: family as u32, namespaces: 1, cgroup: 2, ..Mark::NONE };
        for (forks, exec) in execs {
            mark.forks += forks;
            mark.follow(exec, || ());
        }
        Family::from_index(mark.family.try_into().ok()?)
    }

    fn of(family: Family) -> Exec {
        Exec { family: family as u32, ..MOVED }
    }

    #[test]
    fn a_mark_survives_the_runtimes_own_execs() {
        assert_eq!(after(Runc, 1, of(Runc)), Some(Runc));
        assert_eq!(after(Runc, 0, SEALED), Some(Runc));
        assert_eq!(after(Plain, 0, Exec { cgroup: 2, ..SEALED }), Some(Plain));
        assert_eq!(after(Systemd, 1, of(SystemdExecutor)), Some(SystemdExecutor));
        assert_eq!([after(Runsc, 1, MOVED), after(Gvisor, 0, MOVED)], [Some(Gvisor); 2]);
        assert_eq!(after(Runsc, 1, Exec { cgroup: 2, ..MOVED }), None);
    }

    #[test]
    fn a_mark_ends_at_any_exec_that_could_be_the_workload() {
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
    fn what_a_monitor_runs_on_the_hosts_side_is_marked() {
        assert_eq!(after(Monitor, 2, of(Crun)), Some(Crun));
        assert_eq!(after_each(Monitor, &[(2, of(Crun)), (0, SEALED)]), Some(Crun));
        assert_eq!(after_each(Monitor, &[(2, of(Crun)), (1, MOVED)]), Some(Helper), "a hook");
        assert_eq!(after_each(Monitor, &[(2, MOVED), (0, of(Runc))]), Some(Runc), "a wrapper");
        let back_from_setns = Exec { namespaces: 3, ..MOVED };
        assert_eq!(after_each(Monitor, &[(2, MOVED), (1, back_from_setns)]), Some(Helper), "netavark's nft");
        let restarted = Exec { session: 5, ..of(Crun) };
        assert_eq!(after_each(Monitor, &[(2, MOVED), (1, of(Monitor)), (2, restarted)]), Some(Crun));
    }

    #[test]
    fn a_launcher_passes_its_mark_only_to_a_monitor() {
        assert_eq!(after(Launcher, 0, of(Monitor)), Some(Monitor));
        for exec in [MOVED, SEALED, of(Runc), of(Launcher), Exec { namespaces: 3, ..of(Monitor) }] {
            assert_eq!(after(Launcher, 0, exec), None);
        }
        assert!(!Mark { family: Launcher as u32, ..Mark::NONE }.passes_to_forks());
        assert_eq!(after(Monitor, 2, of(Launcher)), Some(Helper), "a wrapper");
    }

    #[test]
    fn a_workload_under_a_monitor_gets_no_mark_even_if_it_differs_in_one_way_only() {
        for runtime in [of(Crun), of(Plain), of(Runc), MOVED] {
            let forks = if runtime.family == Runc as u32 { 2 } else { 1 };
            for program in [MOVED, SEALED, of(Monitor), runtime] {
                let (cgroup, session, namespaces, mounts) = (3, 3, 3, 3);
                for workload in [
                    Exec { cgroup, ..program },
                    Exec { session, ..program },
                    Exec { namespaces, mounts, ..program },
                ] {
                    assert_eq!(after_each(Monitor, &[(2, runtime), (forks, workload)]), None);
                    assert_eq!(after_each(Monitor, &[(2, runtime), (forks, workload), (0, program)]), None);
                }
            }
        }
    }

    #[test]
    fn a_mark_is_void_in_the_sandbox_in_which_it_was_set() {
        let mut mark = Mark { family: Runc as u32, ..Mark::NONE };
        mark.origin[..2].copy_from_slice(&[7, 8]);
        assert_eq!([7, 8, 9].map(|sandbox| mark.counts_in(sandbox)), [false, false, true]);
        assert!(!Mark::NONE.counts_in(9));
    }
}
