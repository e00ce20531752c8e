//! The checks of `paddock inspect`, each with its message and its remedy.

use agent_api::FindingSeverity;

pub struct Check {
    pub name: &'static str,
    pub severity: FindingSeverity,
    /// The start of the message, before the list of what was found.
    pub summary: &'static str,
    pub remedy: &'static str,
}

/// Every check, the most severe first.
pub const ALL: [&Check; 17] = [
    &PRIVILEGED,
    &RUNTIME_SOCKET,
    &CREDENTIALS_MOUNTED,
    &HOST_NAMESPACES,
    &HOME_MOUNTED,
    &ROOT_USER,
    &CAPABILITIES,
    &WRITABLE_ROOT,
    &MOVABLE_VOLUME,
    &SECCOMP_OFF,
    &NO_MEMORY_LIMIT,
    &NO_CPU_LIMIT,
    &CREDENTIALS_IN_ENVIRONMENT,
    &PROXY,
    &LONG_LIVED,
    &NO_CONTAINER_LAYER,
    &SHARED_KERNEL,
];

/// The name and severity of every check, the most severe first.
pub const CHECKS: &[(&str, FindingSeverity)] = &{
    let mut checks = [("", FindingSeverity::Note); ALL.len()];
    let mut next = 0;
    while next < ALL.len() {
        checks[next] = (ALL[next].name, ALL[next].severity);
        next += 1;
    }
    checks
};

pub const PRIVILEGED: Check = Check {
    name: "privileged",
    severity: FindingSeverity::Critical,
    summary: "it is privileged",
    remedy: "Remove --privileged and --cap-add=ALL (systemd: User= and an empty CapabilityBoundingSet=).",
};

pub const RUNTIME_SOCKET: Check = Check {
    name: "runtime_socket",
    severity: FindingSeverity::Critical,
    summary: "it can see a container engine's socket",
    remedy: "Remove the -v that brings the socket in (systemd: InaccessiblePaths=).",
};

pub const CREDENTIALS_MOUNTED: Check = Check {
    name: "credentials_mounted",
    severity: FindingSeverity::Critical,
    summary: "it can see credentials",
    remedy: "Remove the -v or --secret that brings them in (systemd: ProtectHome=yes).",
};

pub const HOST_NAMESPACES: Check = Check {
    name: "host_namespaces",
    severity: FindingSeverity::Critical,
    summary: "it shares namespaces with the host",
    remedy: "Remove --pid=host, --network=host, --ipc=host and --uts=host (systemd: PrivatePIDs=, \
             PrivateNetwork=, PrivateIPC=, ProtectHostname=, PrivateMounts=).",
};

pub const HOME_MOUNTED: Check = Check {
    name: "home_mounted",
    severity: FindingSeverity::Warning,
    summary: "it can see a whole home directory",
    remedy: "Mount only the project, as in -v ~/project:/work (systemd: ProtectHome=tmpfs with BindPaths=).",
};

pub const ROOT_USER: Check = Check {
    name: "root_user",
    severity: FindingSeverity::Warning,
    summary: "it runs as root",
    remedy: "Start it with --user 1000:1000 (systemd: User= or DynamicUser=yes).",
};

pub const CAPABILITIES: Check = Check {
    name: "capabilities",
    severity: FindingSeverity::Warning,
    summary: "it has capabilities",
    remedy: "Start it with --cap-drop=ALL and no --cap-add (systemd: an empty CapabilityBoundingSet=).",
};

pub const WRITABLE_ROOT: Check = Check {
    name: "writable_root",
    severity: FindingSeverity::Warning,
    summary: "its root file system is writable",
    remedy: "Start it with --read-only and --tmpfs /tmp (systemd: ProtectSystem=strict).",
};

pub const MOVABLE_VOLUME: Check = Check {
    name: "movable_volume",
    severity: FindingSeverity::Warning,
    summary: "a volume's destination goes through a symlink, and changing that would move the volume at a restart",
    remedy: "Mount the volume at its real path in the image.",
};

pub const SECCOMP_OFF: Check = Check {
    name: "seccomp_off",
    severity: FindingSeverity::Warning,
    summary: "it runs without a seccomp filter",
    remedy: "Remove --security-opt seccomp=unconfined and --privileged (systemd: \
             SystemCallFilter=@system-service).",
};

pub const NO_MEMORY_LIMIT: Check = Check {
    name: "no_memory_limit",
    severity: FindingSeverity::Warning,
    summary: "no memory.max is set on or above its cgroup",
    remedy: "Start it with a limit such as --memory=4g (systemd: MemoryMax=4G).",
};

pub const NO_CPU_LIMIT: Check = Check {
    name: "no_cpu_limit",
    severity: FindingSeverity::Warning,
    summary: "no cpu.max is set on or above its cgroup",
    remedy: "Start it with a limit such as --cpus=2 (systemd: CPUQuota=200%).",
};

pub const CREDENTIALS_IN_ENVIRONMENT: Check = Check {
    name: "credentials_in_environment",
    severity: FindingSeverity::Warning,
    summary: "its environment seems to hold credentials",
    remedy: "Remove them from -e and --env-file (systemd: UnsetEnvironment=).",
};

pub const PROXY: Check = Check {
    name: "proxy",
    severity: FindingSeverity::Warning,
    summary: "it is set to use a proxy, which can forward anything if the policy allows it",
    remedy: "Unless the proxy is yours and filters, remove it from -e, or use Podman's --http-proxy=false \
             (systemd: UnsetEnvironment=).",
};

pub const LONG_LIVED: Check = Check {
    name: "long_lived",
    severity: FindingSeverity::Warning,
    summary: "it has been running for a long time",
    remedy: "Start a fresh sandbox for each task, with --rm and Podman's --timeout (systemd: \
             RuntimeMaxSec=).",
};

pub const NO_CONTAINER_LAYER: Check = Check {
    name: "no_container_layer",
    severity: FindingSeverity::Note,
    summary: "files.containerLayer has no effect on it",
    remedy: "Run it as a container, with runc or crun, an overlayfs storage driver and no --read-only. Otherwise list \
             the paths in files.write.",
};

pub const SHARED_KERNEL: Check = Check {
    name: "shared_kernel",
    severity: FindingSeverity::Note,
    summary: "it shares the host's kernel",
    remedy: "For hostile code, use gVisor (--runtime=runsc) or Kata Containers.",
};
