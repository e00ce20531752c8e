//! Every check, with its words and its remedy.

use agent_api::Gravity;

pub struct Check {
    pub name: &'static str,
    pub gravity: Gravity,
    /// Comes before the list of what was found.
    pub lead: &'static str,
    pub remedy: &'static str,
}

/// The gravest come first.
pub const ALL: [&Check; 15] = [
    &PRIVILEGED,
    &RUNTIME_SOCKET,
    &CREDENTIALS_MOUNTED,
    &HOST_NAMESPACES,
    &HOME_MOUNTED,
    &ROOT_USER,
    &CAPABILITIES,
    &WRITABLE_ROOT,
    &SECCOMP_OFF,
    &NO_MEMORY_LIMIT,
    &NO_CPU_LIMIT,
    &CREDENTIALS_IN_ENVIRONMENT,
    &PROXY,
    &LONG_LIVED,
    &SHARED_KERNEL,
];

/// The name and gravity of every check, gravest first.
pub const CHECKS: &[(&str, Gravity)] = &{
    let mut checks = [("", Gravity::Note); ALL.len()];
    let mut next = 0;
    while next < ALL.len() {
        checks[next] = (ALL[next].name, ALL[next].gravity);
        next += 1;
    }
    checks
};

pub const PRIVILEGED: Check = Check {
    name: "privileged",
    gravity: Gravity::Critical,
    lead: "it is privileged",
    remedy: "Remove --privileged and --cap-add=ALL (systemd: User= and an empty CapabilityBoundingSet=).",
};

pub const RUNTIME_SOCKET: Check = Check {
    name: "runtime_socket",
    gravity: Gravity::Critical,
    lead: "it can see a container engine's socket",
    remedy: "Remove the -v that brings the socket in (systemd: InaccessiblePaths=).",
};

pub const CREDENTIALS_MOUNTED: Check = Check {
    name: "credentials_mounted",
    gravity: Gravity::Critical,
    lead: "it can see credentials",
    remedy: "Remove the -v or --secret that brings them in (systemd: ProtectHome=yes).",
};

pub const HOST_NAMESPACES: Check = Check {
    name: "host_namespaces",
    gravity: Gravity::Critical,
    lead: "it shares namespaces with the host",
    remedy: "Remove --pid=host, --network=host, --ipc=host and --uts=host (systemd: PrivatePIDs=, \
             PrivateNetwork=, PrivateIPC=, ProtectHostname=, PrivateMounts=).",
};

pub const HOME_MOUNTED: Check = Check {
    name: "home_mounted",
    gravity: Gravity::Warning,
    lead: "it can see a whole home folder",
    remedy: "Mount only the project, as in -v ~/project:/work (systemd: ProtectHome=tmpfs with BindPaths=).",
};

pub const ROOT_USER: Check = Check {
    name: "root_user",
    gravity: Gravity::Warning,
    lead: "it runs as root",
    remedy: "Start it with --user 1000:1000 (systemd: User= or DynamicUser=yes).",
};

pub const CAPABILITIES: Check = Check {
    name: "capabilities",
    gravity: Gravity::Warning,
    lead: "it has capabilities",
    remedy: "Start it with --cap-drop=ALL and no --cap-add (systemd: an empty CapabilityBoundingSet=).",
};

pub const WRITABLE_ROOT: Check = Check {
    name: "writable_root",
    gravity: Gravity::Warning,
    lead: "its root file system is writable",
    remedy: "Start it with --read-only and --tmpfs /tmp (systemd: ProtectSystem=strict).",
};

pub const SECCOMP_OFF: Check = Check {
    name: "seccomp_off",
    gravity: Gravity::Warning,
    lead: "it runs without a seccomp filter",
    remedy: "Remove --security-opt seccomp=unconfined and --privileged (systemd: \
             SystemCallFilter=@system-service).",
};

pub const NO_MEMORY_LIMIT: Check = Check {
    name: "no_memory_limit",
    gravity: Gravity::Warning,
    lead: "no memory.max is set on or above its cgroup",
    remedy: "Start it with a limit such as --memory=4g (systemd: MemoryMax=4G).",
};

pub const NO_CPU_LIMIT: Check = Check {
    name: "no_cpu_limit",
    gravity: Gravity::Warning,
    lead: "no cpu.max is set on or above its cgroup",
    remedy: "Start it with a limit such as --cpus=2 (systemd: CPUQuota=200%).",
};

pub const CREDENTIALS_IN_ENVIRONMENT: Check = Check {
    name: "credentials_in_environment",
    gravity: Gravity::Warning,
    lead: "its environment seems to hold credentials",
    remedy: "Remove them from -e and --env-file (systemd: UnsetEnvironment=).",
};

pub const PROXY: Check = Check {
    name: "proxy",
    gravity: Gravity::Warning,
    lead: "it is set to use a proxy, which can forward anything if the policy allows it",
    remedy: "Unless the proxy is yours and filters, remove it from -e, or use Podman's --http-proxy=false \
             (systemd: UnsetEnvironment=).",
};

pub const LONG_LIVED: Check = Check {
    name: "long_lived",
    gravity: Gravity::Warning,
    lead: "it has been running for long",
    remedy: "Start a fresh sandbox for each task, with --rm and Podman's --timeout (systemd: \
             RuntimeMaxSec=).",
};

pub const SHARED_KERNEL: Check = Check {
    name: "shared_kernel",
    gravity: Gravity::Note,
    lead: "it shares the host's kernel",
    remedy: "For hostile code, use gVisor (--runtime=runsc) or Kata Containers.",
};
