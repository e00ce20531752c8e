//! Classifies paths into the areas that a draft may grant. It goes by path alone, since a container's directories are
//! not this machine's.

use super::exclusion::Exclusion;
use crate::{PathPattern, Preset, SECRETS, STARTUP_FILES, component_matches};

const SYSTEM: &[&str] = &[
    "bin", "boot", "dev", "efi", "etc", "gnu", "home", "host", "hostfs", "lib", "lib32", "lib64", "libx32",
    "media", "mnt", "nix", "opt", "ostree", "proc", "rootfs", "run", "sbin", "snap", "srv", "sys", "sysroot",
    "usr", "var", "*",
];
/// Name prefixes of the directories and sockets of services that control the host.
const HOST_SERVICES: &[&str] = &[
    "buildkit",
    "cloud",
    "cni",
    "container",
    "cri-",
    "crio",
    "dbus",
    "docker",
    "dpkg",
    "incus",
    "k3s",
    "kubelet",
    "libvirt",
    "lxd",
    "nri",
    "paddock",
    "podman",
    "rancher",
    "snap",
    "systemd",
];
/// Directories in a home that are on the user's `PATH`, or above one that is.
const PROGRAMS: [&str; 4] = ["bin", "go", "snap", "*"];
pub const CACHE: &str = ".cache";
/// Sockets that accept only log lines, not commands.
pub const LOG_SOCKETS: [&str; 4] = [
    "/dev/log",
    "/run/systemd/journal/dev-log",
    "/run/systemd/journal/socket",
    "/run/systemd/journal/stdout",
];

/// The kind of area that a path is in. Each number is the area's depth in components. A draft never grants more than the area.
#[derive(Clone, Copy, PartialEq)]
pub enum Area {
    /// File names in it change from run to run, so it is granted as a whole.
    Scratch(usize),
    Work(usize),
    /// A system directory on a host but a working directory in an image, so only a person can decide to grant it.
    Ambiguous,
    Closed(Exclusion),
}

pub fn components(path: &str) -> Vec<&str> {
    path.split('/').filter(|name| !name.is_empty()).collect()
}

pub fn area(names: &[&str]) -> Area {
    // A glob may stand for any of the names below.
    let names = &Vec::from_iter(names.iter().map(|&name| if name.contains('*') { "*" } else { name }))[..];
    let in_home = |depth: usize| match names.get(depth) {
        Some(&CACHE) => Area::Work(depth + 1),
        Some(name) if !name.starts_with('.') && !PROGRAMS.contains(name) => Area::Work(depth + 1),
        _ => Area::Closed(Exclusion::Settings),
    };
    match names {
        ["root", ..] => in_home(1),
        ["home", _, ..] => in_home(2),
        ["var", "home", _, ..] => in_home(3),
        ["tmp", ..] => Area::Scratch(1),
        ["var", "tmp", ..] => Area::Scratch(2),
        ["usr", "src", "app", ..] => Area::Work(3),
        ["media" | "mnt" | "srv", name, ..] if !name.starts_with('.') && !SYSTEM.contains(name) => {
            Area::Work(2)
        }
        ["dev", "shm", ..] => Area::Ambiguous,
        ["opt", name, ..]
        | ["usr", "src", name, ..]
        | ["usr", "local", "src", name, ..]
        | ["var", "cache" | "lib" | "log" | "www", name, ..]
            if !is_host_service(name) =>
        {
            Area::Ambiguous
        }
        [top, ..] if !top.starts_with('.') && !SYSTEM.contains(top) => Area::Work(1),
        _ => Area::Closed(Exclusion::System),
    }
}

fn is_host_service(name: &str) -> bool {
    name.contains('*') || HOST_SERVICES.iter().any(|start| name.starts_with(start))
}

/// Whether a Unix socket rule could cover the socket of a container engine, the daemon or the init system.
pub fn may_reach_host_service(rule: &str) -> bool {
    let names = components(rule.trim_start_matches('@'));
    let holds_all = matches!(names[..], [] | ["run" | "var"] | ["var", "run" | "lib"])
        || matches!(names[..], ["run", "user"] | ["run", "user", _] | ["run", "user", _, "bus"]);
    !LOG_SOCKETS.contains(&rule) && (holds_all || names.iter().any(|name| is_host_service(name)))
}

/// Whether this path, relative to a possible home or project directory, is in a start-up file, a configuration
/// directory or a secret.
pub fn starts_with_settings(names: &[&str]) -> bool {
    names.first() == Some(&".config")
        || STARTUP_FILES.iter().chain(SECRETS).any(|file| names.starts_with(&components(file)))
}

/// The preset whose cache holds the path.
pub fn preset_for(names: &[&str]) -> Option<Preset> {
    let (["root", rest @ ..] | ["home", _, rest @ ..]) = names else { return None };
    let holds = |preset: &Preset| {
        preset.caches().iter().any(|cache| {
            let cache = components(cache);
            cache.len() <= rest.len()
                && cache.iter().zip(rest).all(|(own, name)| component_matches(own, name))
        })
    };
    Preset::LANGUAGES.into_iter().find(holds)
}

/// Whether `pattern` covers the path. With `is_pattern`, a component of `names` that contains `*` matches anything too.
pub fn covers(pattern: &PathPattern, names: &[&str], is_pattern: bool) -> bool {
    let own = pattern.components();
    let fits =
        |(own, name): (&String, &&str)| component_matches(own, name) || (is_pattern && name.contains('*'));
    !pattern.is_floating() && own.len() <= names.len() && own.iter().zip(names).all(fits)
}

/// The pattern for exactly this path, unless its text could mislead a reader. A backslash may stand for a byte that is
/// not UTF-8.
pub fn literal(names: &[&str]) -> Result<PathPattern, Exclusion> {
    let is_plain = |name: &&str| {
        name.chars().all(|c| c.is_alphanumeric() || c == ' ' || (c.is_ascii_graphic() && c != '\\'))
            && !name.ends_with([' ', ','])
    };
    let pattern = PathPattern::literal(&format!("/{}", names.join("/"))).ok();
    pattern.filter(|_| names.iter().all(is_plain)).ok_or(Exclusion::Inexpressible)
}
