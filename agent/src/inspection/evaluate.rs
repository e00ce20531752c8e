//! Turns facts into findings. Nothing here reads a file.

use std::{io, path::Path, time::Duration};

use agent_policy::POD_SECRET_DIRECTORIES;
use agent_sys::mount_table::{FileLocation, MountTable};

use super::{
    Subject, capabilities,
    checks::{self, Check},
    environment::SuspectVariables,
    host::{Host, HostPath},
    layer,
    limits::Limits,
    process::{Details, Process},
    report::{Report, sanitise_path},
};

/// Podman may mount this directory of its own unasked. What `--secret` adds is a mount below it.
const PODMAN_DEFAULT: &str = "userdata/run/secrets";

pub fn process(process: &Process, details: &Details, subject: &Subject, host: &Host, report: &mut Report) {
    let mut is_in_host_user_namespace = false;
    if let (Some(own), Some(host)) =
        (or_unchecked("namespaces", &details.namespaces, report), &host.namespaces)
    {
        own.shared_with(host).for_each(|kind| report.add(&checks::HOST_NAMESPACES, kind));
        is_in_host_user_namespace = own.user == host.user;
    }
    if let Some(status) = or_unchecked("user, capabilities and seccomp", &details.status, report) {
        if is_in_host_user_namespace
            && status.permitted & capabilities::PRIVILEGED == capabilities::PRIVILEGED
        {
            report.add(&checks::PRIVILEGED, process);
        }
        if status.is_root {
            report.add(&checks::ROOT_USER, process);
        }
        if !status.has_seccomp {
            report.add(&checks::SECCOMP_OFF, process);
        }
        capabilities::names(status.permitted).for_each(|name| report.add(&checks::CAPABILITIES, name));
    }
    if let Some(suspects) = or_unchecked("environment", &details.environment, report) {
        environment(suspects, report);
    }
    if let Some(table) = details.mounts.as_ref().and_then(|table| or_unchecked("mounts", table, report)) {
        mounts(table, host, |host_path| host_path.place.clone(), report);
        let has_layer =
            subject.asks_for_layer && layer::evaluate(table, subject.declared.as_ref(), host, report);
        match table.serving(Path::new("/")) {
            Some(root) if root.is_writable && !has_layer => {
                report.add(&checks::WRITABLE_ROOT, "/ is mounted read-write")
            }
            Some(_) => {}
            None => report.unchecked("its root file system: a chroot keeps it out of the mount table"),
        }
    }
}

pub fn environment(suspects: &SuspectVariables, report: &mut Report) {
    suspects.credentials.iter().for_each(|name| report.add(&checks::CREDENTIALS_IN_ENVIRONMENT, name));
    suspects.proxies.iter().for_each(|name| report.add(&checks::PROXY, name));
}

/// Reports the host's sockets, secrets and homes that `table` exposes. `location_of` must identify them in the same terms
/// as `table` does.
pub fn mounts(
    table: &MountTable,
    host: &Host,
    location_of: fn(&HostPath) -> Option<FileLocation>,
    report: &mut Report,
) {
    for (check, host_paths) in [
        (&checks::RUNTIME_SOCKET, &host.sockets),
        (&checks::CREDENTIALS_MOUNTED, &host.secrets),
        (&checks::HOME_MOUNTED, &host.homes),
    ] {
        for host_path in host_paths {
            if let Some(name) = location_of(host_path).and_then(|place| table.path_of(&place)) {
                add_exposed_path(check, &host_path.name, &name, report);
            }
        }
    }
    for secret in &host.secrets {
        let Some(place) = location_of(secret) else { continue };
        for (part, mount) in table.parts_of(&place) {
            add_exposed_path(&checks::CREDENTIALS_MOUNTED, &secret.name.join(part), &mount.point, report);
        }
    }
    for mount in table.visible() {
        if POD_SECRET_DIRECTORIES.iter().any(|directory| mount.point.starts_with(directory))
            && !mount.source.path.ends_with(PODMAN_DEFAULT)
        {
            report.add(&checks::CREDENTIALS_MOUNTED, sanitise_path(&mount.point));
        }
    }
}

pub fn limits(cgroup: &Path, limits: &Limits, report: &mut Report) {
    for (check, what, is_limited) in [
        (&checks::NO_MEMORY_LIMIT, "the memory limit", &limits.memory),
        (&checks::NO_CPU_LIMIT, "the CPU limit", &limits.cpu),
    ] {
        if or_unchecked(what, is_limited, report) == Some(&false) {
            report.add(check, sanitise_path(cgroup));
        }
    }
}

pub fn age(oldest: &Process, since_boot: Duration, max_age: Duration, report: &mut Report) {
    let age = since_boot.saturating_sub(oldest.started);
    if age > max_age {
        let age = match age.as_secs() {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds => format!("{} h", seconds / 3600),
        };
        report.add(&checks::LONG_LIVED, format_args!("{oldest} started {age} ago"));
    }
}

fn add_exposed_path(check: &Check, on_host: &Path, inside: &Path, report: &mut Report) {
    if on_host == inside {
        report.add(check, sanitise_path(on_host));
    } else {
        report.add(check, format_args!("{} as {}", sanitise_path(on_host), sanitise_path(inside)));
    }
}

fn or_unchecked<'a, T>(what: &str, fact: &'a io::Result<T>, report: &mut Report) -> Option<&'a T> {
    fact.as_ref().inspect_err(|error| report.unchecked(format_args!("{what}: {error}"))).ok()
}
