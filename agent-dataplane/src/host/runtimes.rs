//! Finds the container runtimes: the executables that may set a sandbox up from inside it.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::{limits, runtime::Family};

use super::{
    pids,
    root_only::{Tree, WILDCARD},
};
use crate::{Cgroup, CgroupTree, Cgroups, cgroup_of, host};

const BIN_DIRECTORIES: [&str; 6] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin"];
const PROGRAMS: [&str; 7] = ["runc", "crun", "runsc", "bwrap", "conmon", "conmonrs", "taskset"];
const SYSTEMD: [&str; 3] =
    ["/usr/lib/systemd/systemd", "/lib/systemd/systemd", "/usr/lib/systemd/systemd-executor"];
/// Where distributions keep their own copies. A wildcard stands for the directory of one version: after an upgrade,
/// running shims go on using the old ones.
const PACKAGED: [&str; 14] = [
    "/home/containerd/usr/local/sbin/runsc",
    "/snap/docker/*/bin/runc",
    "/snap/microk8s/*/bin/runc",
    "/usr/lib/cri-o-runc/sbin/runc",
    "/usr/libexec/crio/conmon",
    "/usr/libexec/crio/conmonrs",
    "/usr/libexec/crio/crun",
    "/usr/libexec/crio/runc",
    "/usr/libexec/podman/conmon",
    "/usr/local/lib/podman/conmon",
    "/usr/local/libexec/podman/conmon",
    "/var/lib/k0s/bin/runc",
    "/var/lib/rancher/k3s/data/*/bin/runc",
    "/var/lib/rancher/rke2/data/*/bin/runc",
];

/// What a registered path stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Runtime {
    pub family: Family,
    /// The path counts only if nobody but the host's root can change any part of it.
    pub is_root_only: bool,
}

/// Checks the value of `--runtime`.
pub fn runtime_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if !path.is_absolute() || path.file_name().is_none() || path.iter().any(|name| name == "..") {
        return Err("it must be the absolute path of an executable, without `..`".to_owned());
    }
    if path.ends_with(WILDCARD) {
        return Err(format!("`{WILDCARD}` may stand for a directory, but not for the executable"));
    }
    if path.is_dir() {
        return Err("it is a directory".to_owned());
    }
    if path.iter().any(|name| name.len() > limits::RUNTIME_NAME_BYTES) {
        return Err(format!("each path component must be at most {} bytes long", limits::RUNTIME_NAME_BYTES));
    }
    Ok(path)
}

fn family(path: &Path) -> Option<Family> {
    let name = path.file_name()?.to_str()?;
    match name {
        "systemd" => Some(Family::Systemd),
        "systemd-executor" => Some(Family::SystemdExecutor),
        "taskset" => Some(Family::Launcher),
        _ if name.contains("conmon") => Some(Family::Monitor),
        _ if name.contains("runsc") => Some(Family::Runsc),
        _ if name.contains("runc") => Some(Family::Runc),
        _ if name.contains("crun") => Some(Family::Crun),
        _ => None,
    }
}

/// The default runtimes and `extra`, whether installed or not, plus the current targets of their symlinks.
pub fn runtimes(extra: &[PathBuf]) -> BTreeMap<PathBuf, Runtime> {
    let (tree, mut found) = (Tree::of_host(), BTreeMap::new());
    for (path, is_root_only) in listed(extra) {
        let link_family = family(&path).unwrap_or(Family::Plain);
        let real = if is_root_only { tree.resolve(&path).ok() } else { host::real_path(&path).ok() };
        // taskset may be a link to BusyBox, which is a shell too.
        let real = real.filter(|real| link_family != Family::Launcher || family(real) == Some(link_family));
        for path in real.into_iter().chain([path]) {
            let runtime = Runtime { family: family(&path).unwrap_or(link_family), is_root_only };
            found.entry(path).or_insert(runtime).is_root_only &= is_root_only;
        }
    }
    found
}

/// Each path or pattern of a runtime, and whether it counts only if nobody but root can change it. Whoever can write
/// a standard directory controls root's commands anyway, and an exact path in `extra` is the operator's choice.
fn listed(extra: &[PathBuf]) -> impl Iterator<Item = (PathBuf, bool)> {
    let usual = BIN_DIRECTORIES
        .iter()
        .flat_map(|directory| PROGRAMS.map(|program| Path::new(directory).join(program)));
    let usual = usual.chain(SYSTEMD.map(PathBuf::from)).map(|path| (path, false));
    let extra = extra.iter().map(|path| (path.clone(), path.iter().any(|name| name == WILDCARD)));
    usual.chain(PACKAGED.map(|path| (path.into(), true))).chain(extra)
}

/// The runtimes that exist now. The error of an untrusted one is the part of its path that another user can change.
pub fn installed_runtimes(extra: &[PathBuf]) -> BTreeMap<PathBuf, Result<Family, PathBuf>> {
    let (tree, mut found) = (Tree::of_host(), BTreeMap::new());
    for (pattern, Runtime { family, is_root_only }) in runtimes(extra) {
        for path in tree.expand(&pattern) {
            let Ok(real) = host::real_path(&path) else { continue };
            match if is_root_only { tree.resolve(&path).err() } else { None } {
                Some(foreign) => drop(found.entry(path).or_insert(Err(foreign))),
                None if real == path => drop(found.insert(real, Ok(family))),
                None => {}
            }
        }
    }
    found
}

/// Whether the process calls itself a gofer, which is gVisor's file server. Its root is the container's.
pub fn is_gofer(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"runsc-gofer\0"))
}

/// The cgroups that contain a gofer, and no process other than a registered runsc and its companion executables.
pub fn running_gvisors(cgroups: &Cgroups, extra: &[PathBuf]) -> Vec<Cgroup> {
    let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let mut programs = Vec::new();
    for (runsc, _) in installed_runtimes(extra).iter().filter(|(_, family)| **family == Ok(Family::Runsc)) {
        let runsc = &host::accessible_path(runsc);
        let companions = fs::read_dir(runsc.with_file_name("gvisor-bin")).into_iter().flatten().flatten();
        programs.extend(companions.map(|entry| entry.path()).chain([runsc.clone()]).filter_map(identity));
    }
    if programs.is_empty() {
        return Vec::new();
    }
    let host = identity("/proc/1/ns/mnt".into());
    let is_part_of_gvisor = |pid: &u32| {
        let of = |entry: &str| identity(format!("/proc/{pid}/{entry}").into());
        of("exe").is_none_or(|program| programs.contains(&program) && of("ns/mnt") != host)
    };
    let runs_gvisor = |pid: &u32| {
        identity(format!("/proc/{pid}/exe").into()).is_some_and(|program| programs.contains(&program))
    };
    let paths = pids().filter(runs_gvisor).filter(|&pid| is_gofer(pid)).flat_map(cgroup_of);
    paths
        .filter(|path| cgroups.processes(path).iter().all(is_part_of_gvisor))
        .filter_map(|path| cgroups.get(&path).ok()?)
        .collect()
}

/// Whether a program is installed in one of the standard directories.
pub fn is_installed(program: &str) -> bool {
    BIN_DIRECTORIES.iter().any(|directory| host::real_path(&Path::new(directory).join(program)).is_ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_symlinks_target_is_included_and_its_name_determines_its_family() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().canonicalize().unwrap().join(name);
        for (link, target) in [("runc", "crun-1.21"), ("runc-new", "v1.4")] {
            fs::write(path(target), "").unwrap();
            symlink(target, path(link)).unwrap();
        }
        let found = runtimes(&[path("runc"), path("runc-new"), path("youki")]);
        assert_eq!(
            ["crun-1.21", "v1.4", "youki"].map(|name| found[&path(name)].family),
            [Family::Crun, Family::Runc, Family::Plain]
        );
    }

    #[test]
    fn a_multi_call_binary_is_no_launcher() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().canonicalize().unwrap().join(name);
        fs::write(path("busybox"), "").unwrap();
        symlink("busybox", path("taskset")).unwrap();
        assert!(!runtimes(&[path("taskset")]).contains_key(&path("busybox")));
    }

    #[test]
    fn packaged_paths_and_patterns_are_root_only_unless_the_operator_names_the_path() {
        let (k0s, pattern) = (Path::new("/var/lib/k0s/bin/runc"), Path::new("/opt/k3s/data/*/bin/runc"));
        let found = runtimes(&[pattern.into()]);
        assert!(found[k0s].is_root_only && found[pattern].is_root_only);
        assert!(!runtimes(&[k0s.into()])[k0s].is_root_only);
    }

    #[test]
    fn a_path_that_the_kernel_could_not_match_is_refused() {
        for text in ["runc", "/", "/usr", "/opt/../runc", "/opt/*", &format!("/{}/runc", "a".repeat(95))] {
            assert!(runtime_path(text).is_err(), "{text}");
        }
        assert!(runtime_path("/opt/not-yet/runc").is_ok());
    }
}
