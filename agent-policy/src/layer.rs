//! `files.containerLayer`. Only the kernel knows which mount a file is on, so what is here goes by paths.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PathList, PathPattern, Policy, builtin::CERTIFICATE_BUNDLES, component_matches};

/// Directories that belong to package managers, and those in which they lock and keep their state.
const PACKAGE_DIRECTORIES: &[&str] = &[
    "/bin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/opt",
    "/sbin",
    "/usr",
    "/var/cache/apk",
    "/var/cache/apt",
    "/var/cache/debconf",
    "/var/cache/dnf",
    "/var/lib/apt",
    "/var/lib/dnf",
    "/var/lib/dpkg",
    "/var/lib/rpm",
    "/var/log/apt",
    "/var/log/dpkg.log",
];
/// Images keep their application in these.
const SOURCE_DIRECTORIES: [&str; 2] = ["/usr/local/src", "/usr/src"];
/// Every engine mounts something at these paths.
const ENGINE_MOUNTS: [&str; 6] = ["/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/proc", "/sys"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ContainerLayer {
    #[default]
    Listed,
    Writable,
}

impl ContainerLayer {
    pub const KEY: &str = "files.containerLayer";

    pub(crate) fn is_listed(&self) -> bool {
        *self == Self::Listed
    }
}

impl Policy {
    /// Whether the key is in effect. `paddock run` starts no container.
    pub fn has_writable_layer(&self) -> bool {
        self.container_layer == ContainerLayer::Writable && !self.is_of_run
    }

    /// A `**/` secret, such as `**/*.pem`, that matches the names of CA bundles.
    pub(crate) fn secret_matching_bundles(&self) -> Option<&PathPattern> {
        self.listed(PathList::Secret).find(|secret| {
            matches!(secret.components(), [name] if secret.is_floating()
                && CERTIFICATE_BUNDLES.iter().any(|bundle| component_matches(name, bundle)))
        })
    }
}

/// Whether a change to this path is most likely part of installing a package, which no list of paths could cover.
pub fn is_of_packages(path: &Path) -> bool {
    let is_in = |directories: &[&str]| directories.iter().any(|directory| path.starts_with(directory));
    is_in(PACKAGE_DIRECTORIES) && !is_in(&SOURCE_DIRECTORIES)
}

pub fn is_engine_mount(path: &Path) -> bool {
    ENGINE_MOUNTS.iter().any(|mount| path.starts_with(mount))
}
