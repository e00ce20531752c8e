//! Which tests run in which boot, and on which kernels.

use crate::guest::{
    Emulation::{self, Parallel, Serial},
    Kernel::{self, Newest, Oldest, Stable},
};

/// Between them they load both BPF objects.
const OLDEST_AND_NEWEST: &[Kernel] = &[Oldest, Newest];

/// How a boot's tests meet the guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// They run in the guest, with Paddock on the PATH.
    Scenarios,
    /// They run in the guest, which has only Paddock's packages.
    Packages,
    /// They run on the host, and drive a daemon in the guest.
    Lab,
    /// They run on the host, with the guest as a cluster's node.
    Cluster,
}

#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    pub kernels: &'static [Kernel],
    /// Prefixes of test names, in the order to run them. A test belongs to the kind with the longest one that matches.
    tests: &'static [&'static str],
    /// Tests that belong to another kind, and run here too.
    repeats: &'static [&'static str],
    pub args: &'static str,
    pub emulation: Emulation,
    pub setup: Setup,
}

/// The longest come first, so that the short ones fill the gaps.
///
/// Loading the programs takes as long as five scenarios. So within a boot, those that start from `Scene::clean` come
/// first, and the last of them leaves its programs to the rest.
pub const KINDS: &[Kind] = &[
    Kind {
        setup: Setup::Cluster,
        args: "paddock.systemd=1",
        ..on(&[Oldest], "without-nri", &["without_nri::"])
    },
    Kind { setup: Setup::Cluster, ..on(&[Stable], "with-nri", &["with_nri::"]) },
    // Whatever no other kind names rests on the kernel.
    on(OLDEST_AND_NEWEST, "hooks", &["forks::a_kprobe", ""]),
    Kind {
        args: "preempt=full",
        emulation: Parallel,
        ..on(
            OLDEST_AND_NEWEST,
            "parallel",
            &[
                "reporting::a_flood_is_counted",
                "parallel::",
                "crashes::twenty_kills",
                "forks::a_fork_bomb",
                "activity::a_flood",
                "export::a_sandbox_that_races",
            ],
        )
    },
    // The rest need one kernel. Linux 6.12 loads the programs in half the time of the others.
    on(
        &[Stable],
        "commands",
        &[
            "forks::a_tracepoint",
            "commands::whatever_is_missing",
            "matching::a_match_that_covers_the_daemon",
            "lifecycle::a_wrong_policy",
            "run::without_a_daemon",
            "proxy::run_needs_no_daemon",
            "commands::unload",
            "commands::doctor",
            "run::a_command_stays_confined",
            "lifecycle::a_ready_daemon",
            "commands::",
            "lifecycle::",
            "reporting::",
            "run::",
            "run_as_developer::",
            "run_defaults::",
        ],
    ),
    // Debian's runsc gets its network only on 6.1. The tracepoint's program meets that verifier only here.
    on(
        &[Oldest],
        "docker",
        &[
            "forks::a_tracepoint_counts_where_kprobes_are_missing",
            "gvisor::one_that_ran_before",
            "gvisor::",
            "docker::",
            "egress_of_containers::",
        ],
    ),
    Kind {
        repeats: &[
            "escapes::",
            "file_systems::ext4",
            "files::",
            "network::private",
            "privileges::",
            "sockets::",
        ],
        ..on(
            &[Stable],
            "tools",
            &[
                "crashes::",
                "export::",
                "host_faults::",
                "journal::",
                "presets::",
                "proxy::",
                "released_state::",
            ],
        )
    },
    on(&[Stable], "endurance", &["churn::", "limits::", "upgrades::"]),
    on(&[Newest], "podman", &["engine_limits::", "podman::"]),
    Kind {
        args: "paddock.systemd=1",
        ..on(&[Stable], "systemd", &["systemd::the_shipped_unit", "systemd::"])
    },
    Kind { setup: Setup::Lab, ..on(&[Stable], "lab", &["monitoring::", "page::", "routes::"]) },
    Kind {
        setup: Setup::Packages,
        args: "paddock.systemd=1",
        ..on(&[Stable], "installing", &["installing::"])
    },
    Kind { args: "lsm=landlock,lockdown,yama", ..on(&[Stable], "without-lsm", &["without_lsm::"]) },
];

/// What `soak` runs.
pub const SOAKS: &[Kind] = &[
    Kind { repeats: &["podman::"], ..soak("podman", &[]) },
    Kind { repeats: &["engine_limits::nobody"], ..soak("enrolment", &[]) },
    Kind { repeats: &["churn::"], ..soak("churn", &[]) },
    Kind { repeats: &["upgrades::"], ..soak("upgrades", &["upgrade_from_release::"]) },
    Kind { repeats: &["crashes::"], emulation: Parallel, ..soak("crashes", &[]) },
];

const SOAK_ARGS: &str = "paddock.soak=1";

impl Kind {
    pub fn is_soak(&self) -> bool {
        self.args == SOAK_ARGS
    }
}

const fn soak(name: &'static str, tests: &'static [&'static str]) -> Kind {
    Kind { args: SOAK_ARGS, ..on(&[Stable], name, tests) }
}

const fn on(kernels: &'static [Kernel], name: &'static str, tests: &'static [&'static str]) -> Kind {
    Kind { name, kernels, tests, repeats: &[], args: "", emulation: Serial, setup: Setup::Scenarios }
}

pub struct Boot {
    pub kind: &'static Kind,
    pub kernel: Kernel,
    pub tests: Vec<String>,
}

/// With `chosen` kernels, each of `tests` runs once on each of them, and on no other.
pub fn plan(kinds: &'static [Kind], tests: &[String], chosen: &[Kernel]) -> Vec<Boot> {
    let mut boots = Vec::new();
    for kind in kinds {
        let own =
            kind.tests.iter().flat_map(|&prefix| tests.iter().filter(move |test| owner(test) == prefix));
        let is_run_anyway = |test: &str| kinds.iter().any(|kind| kind.tests.contains(&owner(test)));
        let repeated = tests.iter().filter(|test| {
            kind.repeats.iter().any(|prefix| test.starts_with(prefix))
                && (chosen.is_empty() || !is_run_anyway(test))
        });
        let tests = Vec::from_iter(own.chain(repeated).cloned());
        let kernels = if chosen.is_empty() { kind.kernels } else { chosen };
        if !tests.is_empty() {
            boots.extend(kernels.iter().map(|&kernel| Boot { kind, kernel, tests: tests.clone() }));
        }
    }
    boots
}

fn owner(test: &str) -> &'static str {
    let prefixes = KINDS.iter().chain(SOAKS).flat_map(|kind| kind.tests).copied();
    prefixes.filter(|prefix| test.starts_with(prefix)).max_by_key(|prefix| prefix.len()).unwrap_or_default()
}

/// A renamed test would silently leave its boot.
pub fn unused_prefixes(all_tests: &[String]) -> Vec<&'static str> {
    let prefixes = KINDS.iter().chain(SOAKS).flat_map(|kind| [kind.tests, kind.repeats].concat());
    prefixes.filter(|prefix| !all_tests.iter().any(|test| test.starts_with(prefix))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(kinds: &'static [Kind], tests: &[&str], chosen: &[Kernel]) -> Vec<String> {
        let boots = plan(kinds, &Vec::from_iter(tests.iter().map(|&test| test.to_owned())), chosen);
        boots
            .iter()
            .map(|boot| format!("{} {:?} {}", boot.kind.name, boot.kernel, boot.tests.join(" ")))
            .collect()
    }

    #[test]
    fn a_new_module_meets_both_objects_and_the_longest_prefix_decides() {
        assert_eq!(
            planned(KINDS, &["new::a", "forks::a_kprobe", "forks::a_tracepoint"], &[]),
            [
                "hooks Oldest forks::a_kprobe new::a",
                "hooks Newest forks::a_kprobe new::a",
                "commands Stable forks::a_tracepoint",
            ]
        );
    }

    #[test]
    fn a_chosen_kernel_runs_each_test_once() {
        let everywhere = ["hooks Oldest files::a", "hooks Newest files::a", "tools Stable files::a"];
        assert_eq!(planned(KINDS, &["files::a"], &[]), everywhere);
        assert_eq!(planned(KINDS, &["files::a"], &[Stable]), ["hooks Stable files::a"]);
    }

    #[test]
    fn the_soak_has_tests_of_its_own() {
        let tests = ["upgrade_from_release::a", "upgrades::a"];
        assert_eq!(planned(KINDS, &tests, &[]), ["endurance Stable upgrades::a"]);
        assert_eq!(
            planned(SOAKS, &tests, &[Newest]),
            ["upgrades Newest upgrade_from_release::a upgrades::a"]
        );
    }

    #[test]
    fn a_prefix_that_names_no_test_is_found() {
        let unused = unused_prefixes(&["parallel::a".to_owned()]);
        assert!(unused.contains(&"forks::a_fork_bomb") && !unused.contains(&"parallel::"));
    }
}
