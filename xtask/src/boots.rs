//! Which scenarios run in which boot.

use crate::guest::Kernel;

pub struct Kind {
    pub name: &'static str,
    /// The scenarios of these modules; none stands for all the rest.
    modules: &'static [&'static str],
    pub args: &'static str,
    /// What is slow under emulation, and rests little on the kernel, gets only one. `None` stands for all.
    pub kernel: Option<Kernel>,
}

/// The longest come first, so that the short ones fill the gaps.
pub const KINDS: [Kind; 6] = [
    // Debian's runsc gets its network only on 6.1.
    Kind {
        name: "docker",
        modules: &["docker", "egress_of_containers", "gvisor"],
        args: "",
        kernel: Some(Kernel::Oldest),
    },
    Kind { name: "scenarios", modules: &[], args: "", kernel: None },
    Kind { name: "systemd", modules: &["systemd"], args: "paddock.systemd=1", kernel: Some(Kernel::Stable) },
    Kind { name: "podman", modules: &["engine_limits", "podman"], args: "", kernel: Some(Kernel::Newest) },
    Kind {
        name: "tools",
        modules: &["crashes", "export", "presets", "proxy"],
        args: "",
        kernel: Some(Kernel::Stable),
    },
    Kind { name: "without-lsm", modules: &["without_lsm"], args: "lsm=landlock,lockdown,yama", kernel: None },
];

impl Kind {
    pub fn runs(&self, scenario: &str) -> bool {
        let is_listed = |kind: &Self| kind.modules.contains(&scenario.split("::").next().unwrap_or_default());
        if self.modules.is_empty() { !KINDS.iter().any(is_listed) } else { is_listed(self) }
    }
}
