//! Which tests run in which boot, and on which kernels.

use anyhow::{Context, Result};

use crate::guest::{
    Emulation::{self, Large, Parallel, Serial},
    Kernel::{self, Newest, Oldest, Stable},
};

/// Between them they load both BPF objects.
const OLDEST_AND_NEWEST: &[Kernel] = &[Oldest, Newest];

/// Tests of hooks that are too slow for `test` to run twice. `soak` runs them on the other kernels.
const ON_ONE_KERNEL: &[&str] = &[
    "container_layer::",
    "differential::",
    "exec::an_allowlist",
    "file_systems::",
    "grants::a_grant",
    "monitors::",
    "ordinary_work::",
    "responses::",
    "runtimes::",
    "upgrades::an_upgrade",
];

/// Kernel parameters that start with Ubuntu's list of security modules. It lacks `bpf`, so Paddock uses fmod_ret.
macro_rules! like_ubuntu {
    ($more:literal) => {
        concat!("lsm=landlock,lockdown,yama,integrity,apparmor ", $more)
    };
}

/// Where a boot's tests run, and what the guest provides.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// They run in the guest, with Paddock on the PATH.
    Scenarios,
    /// As `Scenarios`, in an arm64 guest, which has no compiler and no container engine.
    Arm64,
    /// They run in the guest, which has only Paddock's packages.
    Packages,
    /// They run on the host, and drive a daemon in the guest.
    EndToEnd,
    /// They run on the host, with the guest as a cluster's node.
    Cluster,
}

#[derive(Clone, Copy)]
pub struct BootKind {
    pub name: &'static str,
    pub kernels: &'static [Kernel],
    /// Prefixes of test names, in the order to run them. A test belongs to the boot kind with the longest matching prefix.
    tests: &'static [&'static str],
    /// Tests that belong to another kind, and run here too.
    repeats: &'static [&'static str],
    pub args: &'static str,
    pub emulation: Emulation,
    pub setup: Setup,
}

/// Every kind of boot. The longest-running come first, so that the short ones fill the gaps.
///
/// Loading the programs takes as long as five scenarios. So within a boot, those that start from `Fixture::clean`
/// come first, and the last of them leaves its programs loaded for the rest.
pub const KINDS: &[BootKind] = &[
    BootKind { setup: Setup::Cluster, ..on(&[Stable], "with-nri", &["chart::", "with_nri::"]) },
    // Any test that no other kind names is taken to depend on the kernel version.
    on(OLDEST_AND_NEWEST, "hooks", &["forks::a_kprobe", ""]),
    BootKind {
        args: "preempt=full",
        emulation: Parallel,
        ..on(
            &[Newest],
            "parallel",
            &[
                "reporting::a_flood_is_counted",
                "parallel::",
                "cluster_networks::no_race",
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
    // Debian's runsc has a working network only on 6.1. This is also the only boot that runs the fork tracepoint's
    // program through 6.1's verifier.
    on(
        &[Oldest],
        "docker",
        &[
            "forks::a_tracepoint_counts_where_kprobes_are_missing",
            "gvisor::",
            "docker::",
            "confined_starts::docker",
            "container_egress::",
            "package_managers::",
            "exec::in_a_container",
            "profiles::in_a_container",
            "remedies::in_a_container",
        ],
    ),
    BootKind {
        args: like_ubuntu!("preempt=voluntary"),
        repeats: &[
            "cluster_networks::a_socket_load",
            "escapes::",
            "exec::a_denied",
            "file_systems::ext4",
            "files::",
            "nested_mounts::no_mount",
            "network::private",
            "privileges::",
            "sockets::",
        ],
        ..on(
            &[Stable],
            "fmod-ret",
            &[
                "fmod_ret::without_the_mount_hooks",
                "fmod_ret::",
                "export::",
                "host_faults::",
                "journal::",
                "nested_nodes::",
                "presets::",
                "proxy::",
                "released_state::",
                "secret_commands::",
                "transparent_proxy::",
                "upstream_proxy::",
            ],
        )
    },
    on(&[Stable], "one-kernel", ON_ONE_KERNEL),
    on(
        &[Stable],
        "agents",
        &[
            "why::a_run_without",
            "agents::codex",
            "grants::",
            "programs::only_git",
            "profiles::",
            "remedies::",
            "why::",
        ],
    ),
    on(
        &[Newest],
        "podman",
        &["engine_limits::", "packaged_runtimes::", "confined_starts::podman", "podman::"],
    ),
    BootKind {
        args: "paddock.systemd=1",
        ..on(&[Stable], "systemd", &["systemd::the_shipped_unit", "systemd::"])
    },
    BootKind { setup: Setup::EndToEnd, ..on(&[Stable], "e2e", &["monitoring::", "page::", "routes::"]) },
    BootKind {
        setup: Setup::Packages,
        args: like_ubuntu!("preempt=voluntary paddock.systemd=1"),
        ..on(
            &[Stable],
            "installing",
            &["installing::", "boot::matched", "github_action::later_steps", "guides::"],
        )
    },
    BootKind {
        args: like_ubuntu!("preempt=full lockdown=integrity"),
        ..on(&[Stable], "without-lsm", &["without_lsm::", "without_lsm::lockdown"])
    },
];

/// What `soak` runs.
pub const SOAKS: &[BootKind] = &[
    BootKind {
        setup: Setup::Arm64,
        repeats: &[
            "activity::a_sandboxs_whole_history",
            "architecture::",
            "cluster_networks::a_socket_load",
            "commands::doctor",
            "escapes::",
            "file_systems::ext4",
            "files::",
            "forks::a_kprobe",
            "forks::max_",
            "nested_mounts::",
            "network::default_deny",
            "network::private",
            "privileges::bpf",
            "privileges::mounting",
            "privileges::ptrace",
            "run::with_a_daemon",
            "run_defaults::the_",
            "runtimes::start_exec_and_stop",
            "sessions::",
            "sockets::",
            "transparent_proxy::it_works",
        ],
        ..on(&[Stable], "arm64", &["arm64::"])
    },
    BootKind {
        setup: Setup::Arm64,
        args: like_ubuntu!("preempt=voluntary"),
        repeats: &["architecture::", "escapes::", "file_systems::ext4", "privileges::mounting", "sockets::"],
        ..on(&[Stable], "arm64-fmod-ret", &[])
    },
    BootKind { repeats: ON_ONE_KERNEL, ..on(OLDEST_AND_NEWEST, "other-kernels", &[]) },
    on(
        &[Oldest],
        "gvisor",
        &["gvisor::a_grant", "gvisor::a_running_container", "container_egress::gvisor_is_redirected"],
    ),
    BootKind {
        repeats: &["podman::"],
        ..soak("podman", &["engine_limits::past_the_limit", "packaged_runtimes::a_packaged_path"])
    },
    soak("proxy-clients", &["upstream_proxy::run_", "proxy_clients::"]),
    BootKind { emulation: Large, ..soak("claude-code", &["agents::claude_code"]) },
    BootKind { emulation: Large, ..soak("other-agents", &["agents::gemini_cli", "agents::opencode"]) },
    soak(
        "developer-tools",
        &[
            "agents::codex_soak",
            "developer_tools::",
            "exec::soak",
            "presets::cargo",
            "presets::npm",
            "presets::pip",
        ],
    ),
    soak("engines", &["confined_starts::soak", "grants::soak", "programs::soak"]),
    BootKind {
        setup: Setup::Packages,
        args: "paddock.systemd=1 paddock.soak=1",
        ..soak("confined-starts", &["confined_starts::the_package"])
    },
    soak("container-layer", &["container_layer::on_a_node", "package_managers::soak_"]),
    BootKind { repeats: &["engine_limits::nobody"], ..soak("enrolment", &[]) },
    BootKind { setup: Setup::Cluster, ..soak("cannot-enforce", &["cannot_enforce::"]) },
    BootKind { setup: Setup::Cluster, ..soak("pod-rules", &["pod_rules::"]) },
    BootKind { setup: Setup::Cluster, ..soak("pod-starts", &["pod_starts::"]) },
    BootKind {
        setup: Setup::Cluster,
        args: "paddock.systemd=1 paddock.soak=1",
        ..soak("without-nri", &["without_nri::"])
    },
    soak("churn", &["churn::"]),
    soak("limits", &["limits::"]),
    BootKind {
        args: "preempt=full paddock.soak=1",
        repeats: &["activity::a_flood", "forks::a_fork_bomb", "parallel::", "reporting::a_flood_is_counted"],
        emulation: Parallel,
        ..soak("races", &[])
    },
    BootKind {
        repeats: &["upgrades::an_upgrade"],
        ..soak("upgrades", &["grants::an_upgrade", "upgrade_from_release::", "upgrades::"])
    },
    BootKind {
        repeats: &["cluster_networks::no_race", "cluster_networks::a_service_address"],
        kernels: &[Oldest, Stable],
        emulation: Parallel,
        ..soak("cluster-networks", &["cluster_networks::an_earlier"])
    },
    BootKind { repeats: &["crashes::twenty_kills"], emulation: Parallel, ..soak("crashes", &["crashes::"]) },
    BootKind {
        args: like_ubuntu!("preempt=voluntary paddock.soak=1"),
        repeats: &["fmod_ret::the_back_end", "parallel::"],
        emulation: Parallel,
        ..soak("fmod-ret-parallel", &[])
    },
    BootKind {
        args: "paddock.systemd=1 paddock.soak=1",
        ..soak("socket-activation", &["socket_activation::"])
    },
    BootKind {
        setup: Setup::Packages,
        args: like_ubuntu!("preempt=voluntary paddock.systemd=1 paddock.soak=1"),
        ..soak("packages", &["installing::the_static_archive", "boot::", "github_action::"])
    },
    // Secure Boot sets this lockdown mode.
    BootKind {
        args: like_ubuntu!("preempt=voluntary lockdown=integrity paddock.soak=1"),
        repeats: &[
            "activity::",
            "audit::",
            "cluster_networks::a_",
            "cluster_networks::nat",
            "container_layer::the_layer",
            "file_systems::",
            "homes::",
            "monitors::",
            "nested_mounts::",
            "ordinary_work::",
            "responses::",
            "run_defaults::",
            "runtimes::",
            "sessions::",
        ],
        ..soak("fmod-ret-hooks", &[])
    },
    soak(
        "nested-nodes",
        &[
            "nested_nodes::two_nodes",
            "nested_nodes::commands",
            "nested_nodes::a_node_with_only",
            "nested_nodes::a_pod_unloads",
            "nested_nodes::a_wsl",
        ],
    ),
    // `paddock.node=1` runs the whole job in PID and cgroup namespaces of its own.
    BootKind {
        args: "paddock.node=1",
        repeats: &["escapes::", "network::", "privileges::", "runtimes::", "sockets::"],
        ..soak("on-a-nested-node", &[])
    },
    // As kind or k3d on Ubuntu.
    BootKind {
        args: like_ubuntu!("preempt=voluntary paddock.node=1"),
        repeats: &["with_nri::"],
        setup: Setup::Cluster,
        ..soak("nested-cluster", &[])
    },
];

const SOAK_ARGS: &str = "paddock.soak=1";

impl BootKind {
    pub fn is_soak(&self) -> bool {
        self.args.contains(SOAK_ARGS)
    }
}

const fn soak(name: &'static str, tests: &'static [&'static str]) -> BootKind {
    BootKind { args: SOAK_ARGS, ..on(&[Stable], name, tests) }
}

const fn on(kernels: &'static [Kernel], name: &'static str, tests: &'static [&'static str]) -> BootKind {
    BootKind { name, kernels, tests, repeats: &[], args: "", emulation: Serial, setup: Setup::Scenarios }
}

pub struct Boot {
    pub kind: &'static BootKind,
    pub kernel: Kernel,
    pub tests: Vec<String>,
}

/// The one of `kinds` that has this name, or all of them if there is no name.
pub fn named(kinds: &'static [BootKind], name: Option<&str>) -> Result<&'static [BootKind]> {
    let Some(name) = name else { return Ok(kinds) };
    let names = || Vec::from_iter(kinds.iter().map(|kind| kind.name)).join(", ");
    let kind = kinds.iter().find(|kind| kind.name == name);
    kind.map(std::slice::from_ref).with_context(|| format!("no boot is named {name}; there are {}", names()))
}

/// Assigns `tests` to boots. If `chosen` is not empty, each test runs once on each of those kernels, and on no other.
pub fn plan(kinds: &'static [BootKind], tests: &[String], chosen: &[Kernel]) -> Vec<Boot> {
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

/// The prefixes that match no test. Without this check, a renamed test would silently move to another boot.
pub fn unused_prefixes(all_tests: &[String]) -> Vec<&'static str> {
    let prefixes = KINDS.iter().chain(SOAKS).flat_map(|kind| [kind.tests, kind.repeats].concat());
    prefixes.filter(|prefix| !all_tests.iter().any(|test| test.starts_with(prefix))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(kinds: &'static [BootKind], tests: &[&str], chosen: &[Kernel]) -> Vec<String> {
        let boots = plan(kinds, &Vec::from_iter(tests.iter().map(|&test| test.to_owned())), chosen);
        boots
            .iter()
            .map(|boot| format!("{} {:?} {}", boot.kind.name, boot.kernel, boot.tests.join(" ")))
            .collect()
    }

    #[test]
    fn a_new_module_runs_with_both_bpf_objects_and_the_longest_prefix_decides() {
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
        let everywhere = ["hooks Oldest files::a", "hooks Newest files::a", "fmod-ret Stable files::a"];
        assert_eq!(planned(KINDS, &["files::a"], &[]), everywhere);
        assert_eq!(planned(KINDS, &["files::a"], &[Stable]), ["hooks Stable files::a"]);
    }

    #[test]
    fn the_soak_has_tests_of_its_own() {
        let tests = ["upgrade_from_release::a", "upgrades::an_upgrade"];
        assert_eq!(planned(KINDS, &tests, &[]), ["one-kernel Stable upgrades::an_upgrade"]);
        assert_eq!(
            planned(SOAKS, &tests, &[Newest]),
            [
                "other-kernels Newest upgrades::an_upgrade",
                "upgrades Newest upgrade_from_release::a upgrades::an_upgrade"
            ]
        );
    }

    #[test]
    fn a_prefix_that_names_no_test_is_found() {
        let unused = unused_prefixes(&["parallel::a".to_owned()]);
        assert!(unused.contains(&"forks::a_fork_bomb") && !unused.contains(&"parallel::"));
    }
}
