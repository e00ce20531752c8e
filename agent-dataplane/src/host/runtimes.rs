//! The programs that may set a sandbox up from inside it.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::{limits, runtime::Family};

use super::pids;
use crate::{Cgroup, CgroupTree, Cgroups, cgroup_of, host};

const FOLDERS: [&str; 6] = ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin"];
const PROGRAMS: [&str; 4] = ["runc", "crun", "runsc", "bwrap"];
const SYSTEMD: [&str; 3] =
    ["/usr/lib/systemd/systemd", "/lib/systemd/systemd", "/usr/lib/systemd/systemd-executor"];

/// Checks the value of `--runtime`.
pub fn runtime_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if !path.is_absolute() || path.file_name().is_none() || path.iter().any(|name| name == "..") {
        return Err("it must be a program's full path".to_owned());
    }
    if path.is_dir() {
        return Err("it is a folder".to_owned());
    }
    if path.iter().any(|name| name.len() > limits::RUNTIME_NAME_BYTES) {
        return Err(format!("a component has at most {} bytes", limits::RUNTIME_NAME_BYTES));
    }
    Ok(path)
}

fn family(path: &Path) -> Option<Family> {
    let name = path.file_name()?.to_str()?;
    match name {
        "systemd" => Some(Family::Systemd),
        "systemd-executor" => Some(Family::SystemdExecutor),
        _ if name.contains("runsc") => Some(Family::Runsc),
        _ if name.contains("runc") => Some(Family::Runc),
        _ if name.contains("crun") => Some(Family::Crun),
        _ => None,
    }
}

/// The usual ones and `extra`, installed or not, and where their symlinks lead today.
pub fn runtimes(extra: &[PathBuf]) -> BTreeMap<PathBuf, Family> {
    let usual = FOLDERS.iter().flat_map(|folder| PROGRAMS.map(|program| Path::new(folder).join(program)));
    let mut found = BTreeMap::new();
    for path in usual.chain(SYSTEMD.map(PathBuf::from)).chain(extra.iter().cloned()) {
        let listed = family(&path).unwrap_or(Family::Plain);
        if let Ok(real) = host::real_path(&path) {
            found.insert(real.clone(), family(&real).unwrap_or(listed));
        }
        found.entry(path).or_insert(listed);
    }
    found
}

/// The cgroups that hold a gofer, and nothing but a listed runsc and the programs that come with it.
pub fn running_gvisors(cgroups: &Cgroups, runtimes: &BTreeMap<PathBuf, Family>) -> Vec<Cgroup> {
    let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let mut programs = Vec::new();
    for (runsc, _) in runtimes.iter().filter(|(_, family)| **family == Family::Runsc) {
        let runsc = &host::reach(runsc);
        let companions = fs::read_dir(runsc.with_file_name("gvisor-bin")).into_iter().flatten().flatten();
        programs.extend(companions.map(|entry| entry.path()).chain([runsc.clone()]).filter_map(identity));
    }
    if programs.is_empty() {
        return Vec::new();
    }
    let host = identity("/proc/1/ns/mnt".into());
    let is_part = |pid: &u32| {
        let of = |entry: &str| identity(format!("/proc/{pid}/{entry}").into());
        of("exe").is_none_or(|program| programs.contains(&program) && of("ns/mnt") != host)
    };
    let runs_it = |pid: &u32| {
        identity(format!("/proc/{pid}/exe").into()).is_some_and(|program| programs.contains(&program))
    };
    let is_gofer = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"runsc-gofer\0"))
    };
    let paths = pids().filter(runs_it).filter(is_gofer).flat_map(cgroup_of);
    paths
        .filter(|path| cgroups.processes(path).iter().all(is_part))
        .filter_map(|path| cgroups.get(&path).ok()?)
        .collect()
}

/// Whether a program is installed in one of the usual folders.
pub fn is_installed(program: &str) -> bool {
    FOLDERS.iter().any(|folder| host::real_path(&Path::new(folder).join(program)).is_ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_symlinks_target_is_listed_too_and_its_own_name_tells_its_family() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().canonicalize().unwrap().join(name);
        for (link, target) in [("runc", "crun-1.21"), ("runc-new", "v1.4")] {
            fs::write(path(target), "").unwrap();
            symlink(target, path(link)).unwrap();
        }
        let found = runtimes(&[path("runc"), path("runc-new"), path("youki")]);
        assert_eq!(
            ["crun-1.21", "v1.4", "youki"].map(|name| found[&path(name)]),
            [Family::Crun, Family::Runc, Family::Plain]
        );
    }

    #[test]
    fn a_path_that_the_kernel_could_not_match_is_refused() {
        for text in ["runc", "/", "/usr", "/opt/../runc", &format!("/{}/runc", "a".repeat(95))] {
            assert!(runtime_path(text).is_err(), "{text}");
        }
        assert!(runtime_path("/opt/not-yet/runc").is_ok());
    }
}
