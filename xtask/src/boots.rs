//! Which scenarios run in which boot.

use crate::guest::{Emulation, Kernel};

#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    /// The scenarios of these modules; none stands for all the rest.
    modules: &'static [&'static str],
    pub args: &'static str,
    pub emulation: Emulation,
    /// What is slow under emulation, and rests little on the kernel, gets only one. `None` stands for all.
    pub kernel: Option<Kernel>,
}

/// The longest come first, so that the short ones fill the gaps.
pub const KINDS: [Kind; 8] = [
    Kind { name: "scenarios", modules: &[], args: "", emulation: Emulation::Parallel, kernel: None },
    // Debian's runsc gets its network only on 6.1.
    on(Kernel::Oldest, "docker", &["docker", "egress_of_containers", "gvisor"]).under(Emulation::Parallel),
    // These load the programs again and again, which takes 6.12 half as long as the others.
    on(Kernel::Stable, "commands", &["commands", "lifecycle", "reporting", "run", "run_defaults"]),
    on(Kernel::Stable, "tools", &["crashes", "export", "journal", "presets", "proxy"])
        .under(Emulation::Parallel),
    on(Kernel::Stable, "endurance", &["churn", "limits", "upgrades"]),
    on(Kernel::Newest, "podman", &["engine_limits", "podman"]),
    Kind { args: "paddock.systemd=1", ..on(Kernel::Stable, "systemd", &["systemd"]) },
    Kind { args: "lsm=landlock,lockdown,yama", ..on(Kernel::Stable, "without-lsm", &["without_lsm"]) },
];

/// Its guest has no Paddock but what a scenario installs.
pub const INSTALLING: Kind =
    Kind { args: "paddock.systemd=1", ..on(Kernel::Stable, "installing", &["installing"]) };

/// Its tests run on the host.
pub const LAB: Kind = on(Kernel::Oldest, "lab", &[]).under(Emulation::Parallel);

/// The same, with the guest as a cluster's node.
pub const CLUSTERS: [Kind; 2] = [
    on(Kernel::Stable, "with-nri", &["with_nri"]).under(Emulation::Parallel),
    Kind { args: "paddock.systemd=1", ..on(Kernel::Oldest, "without-nri", &["without_nri"]) }
        .under(Emulation::Parallel),
];

/// What `soak` runs, a boot for each.
pub const SOAKS: [Kind; 4] = [
    soak("podman", &["podman"]),
    soak("churn", &["churn"]),
    soak("upgrades", &["upgrades"]),
    soak("crashes", &["crashes"]),
];

const fn soak(name: &'static str, modules: &'static [&'static str]) -> Kind {
    Kind { args: "paddock.soak=1", ..on(Kernel::Stable, name, modules) }
}

const fn on(kernel: Kernel, name: &'static str, modules: &'static [&'static str]) -> Kind {
    Kind { name, modules, args: "", emulation: Emulation::Serial, kernel: Some(kernel) }
}

impl Kind {
    pub fn runs(&self, scenario: &str) -> bool {
        let is_listed = |kind: &Self| kind.modules.contains(&scenario.split("::").next().unwrap_or_default());
        if self.modules.is_empty() {
            !KINDS.iter().chain(&CLUSTERS).chain([&INSTALLING]).any(is_listed)
        } else {
            is_listed(self)
        }
    }

    /// Parallel CPUs show races, but spin for each other on a busy host. So what runs on every kernel gets them on one.
    pub fn emulation_on(&self, kernel: Kernel) -> Emulation {
        if self.kernel.is_none() && kernel != Kernel::Oldest { Emulation::Serial } else { self.emulation }
    }

    pub const fn under(self, emulation: Emulation) -> Self {
        Self { emulation, ..self }
    }

    pub fn is_cluster(&self) -> bool {
        CLUSTERS.iter().any(|cluster| cluster.name == self.name)
    }
}
