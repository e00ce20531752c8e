//! Which folders a draft may open. They go by name alone, since a container's are not this machine's.

use super::objection::Objection;
use crate::{PathPattern, Preset, SECRETS, STARTUP_FILES, component_matches};

const SYSTEM: &[&str] = &[
    "bin", "boot", "dev", "efi", "etc", "gnu", "home", "host", "hostfs", "lib", "lib32", "lib64", "libx32",
    "media", "mnt", "nix", "opt", "ostree", "proc", "rootfs", "run", "sbin", "snap", "srv", "sys", "sysroot",
    "usr", "var", "*",
];
/// How the names start of the folders and sockets through which a host is run.
const MANAGERS: &[&str] = &[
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
/// In a home, and on its user's `PATH` or above what is.
const PROGRAMS: [&str; 4] = ["bin", "go", "snap", "*"];
pub const CACHE: &str = ".cache";
/// They take log lines, and no orders.
pub const LOG_SOCKETS: [&str; 4] = [
    "/dev/log",
    "/run/systemd/journal/dev-log",
    "/run/systemd/journal/socket",
    "/run/systemd/journal/stdout",
];

/// Each number says how many components name the area, which is the most that a draft opens.
#[derive(Clone, Copy, PartialEq)]
pub enum Area {
    /// Names in it change from run to run, so it is opened whole.
    Scratch(usize),
    Work(usize),
    /// The system's on a host and a workplace in an image, so only a person can open it.
    Doubtful,
    Closed(Objection),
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
        _ => Area::Closed(Objection::Settings),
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
        ["dev", "shm", ..] => Area::Doubtful,
        ["opt", name, ..]
        | ["usr", "src", name, ..]
        | ["usr", "local", "src", name, ..]
        | ["var", "cache" | "lib" | "log" | "www", name, ..]
            if !is_managers(name) =>
        {
            Area::Doubtful
        }
        [top, ..] if !top.starts_with('.') && !SYSTEM.contains(top) => Area::Work(1),
        _ => Area::Closed(Objection::System),
    }
}

fn is_managers(name: &str) -> bool {
    name.contains('*') || MANAGERS.iter().any(|start| name.starts_with(start))
}

/// Whether a rule for Unix sockets could lead to an engine's, the daemon's or the init system's.
pub fn may_reach_manager(rule: &str) -> bool {
    let names = components(rule.trim_start_matches('@'));
    let holds_all = matches!(names[..], [] | ["run" | "var"] | ["var", "run" | "lib"])
        || matches!(names[..], ["run", "user"] | ["run", "user", _] | ["run", "user", _, "bus"]);
    !LOG_SOCKETS.contains(&rule) && (holds_all || names.iter().any(|name| is_managers(name)))
}

/// Whether these components, in a folder that may serve as a home or a project, are obeyed or secret.
pub fn starts_with_settings(names: &[&str]) -> bool {
    names.first() == Some(&".config")
        || STARTUP_FILES.iter().chain(SECRETS).any(|file| names.starts_with(&components(file)))
}

/// The preset whose cache holds the path.
pub fn preset_for(names: &[&str]) -> Option<Preset> {
    let (["root", rest @ ..] | ["home", _, rest @ ..]) = names else { return None };
    let holds = |preset: &Preset| preset.caches().iter().any(|cache| rest.starts_with(&components(cache)));
    Preset::OF_TOOLS.into_iter().find(holds)
}

/// A `*` among `names` stands for any, too.
pub fn covers(pattern: &PathPattern, names: &[&str], is_pattern: bool) -> bool {
    let own = pattern.components();
    let fits =
        |(own, name): (&String, &&str)| component_matches(own, name) || (is_pattern && name.contains('*'));
    !pattern.is_floating() && own.len() <= names.len() && own.iter().zip(names).all(fits)
}

/// The pattern for exactly this path, if it reads as what it is. A backslash may stand for a byte that is not UTF-8.
pub fn literal(names: &[&str]) -> Result<PathPattern, Objection> {
    let is_plain = |name: &&str| {
        name.chars().all(|c| c.is_alphanumeric() || c == ' ' || (c.is_ascii_graphic() && c != '\\'))
            && !name.ends_with([' ', ','])
    };
    let pattern = PathPattern::literal(&format!("/{}", names.join("/"))).ok();
    pattern.filter(|_| names.iter().all(is_plain)).ok_or(Objection::Unnameable)
}
