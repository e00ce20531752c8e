//! System calls that have no safe wrapper, and small helpers over those that do.

#[expect(unsafe_code, reason = "this module exists to hold it")]
pub mod arch;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod attempts;
mod backoff;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod bpf;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod counters;
mod diag;
mod files;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod helper;
mod links;
pub mod mount_table;
mod mountinfo;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod mounts;
mod netlink;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod range_lock;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod raw;
mod routing;
mod runtime_socket;
mod sha256;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod start;
mod stat;
mod status;
#[expect(unsafe_code, reason = "this module exists to hold it")]
mod tcp;
mod trusted_path;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub use self::{
    attempts::{Attempt, IdleChild, Ipc},
    backoff::{backoff, parse_retry_after},
    bpf::{ProgramStats, RawMap, TracingLink, TracingProgram, load_btf, wait_for_running_programs},
    counters::persistent_counters,
    diag::{SocketOwner, holds_socket_at, owner_of_peer},
    files::AtomicFile,
    helper::isolate_helper,
    links::{follow_links, follow_links_below},
    mountinfo::{MountInfo, mount_points, mounts_of},
    mounts::{
        enter_mount_namespace, join_mount_namespace, make_read_only, mount_bpffs, set_idmap, user_namespace,
    },
    range_lock::RangeLock,
    raw::{
        CaughtSignal, SignalQueue, block_sigxfsz, enter_private_namespaces, return_free_memory,
        set_up_loopback, watch_readable,
    },
    routing::route_marked_packets_locally,
    runtime_socket::connect_on_node,
    sha256::Sha256,
    start::{Confinement, StartError, become_user, start_confined},
    stat::ProcessStat,
    status::ProcessStatus,
    tcp::{listen_saving_syns, listen_transparently, saved_syn},
    trusted_path::{
        NotRootOnly, check_changeable_only_by, check_root_only, resolve_checked, root_only_test_directory,
    },
};

/// The world-readable directory of what sandboxes get from Paddock, such as the certificate of the proxy's CA.
pub const TRUST_DIR: &str = "/run/paddock-trust";
/// The socket at which the daemon answers `paddock why`.
pub const WHY_SOCKET: &str = "/run/paddock-trust/why.sock";
/// Where hooks and containers find this program.
pub const SHARED_BINARY: &str = "/run/paddock-trust/bin/paddock";
/// The directory of the daemon's lock and control socket. Like the BPF pins, it does not survive a reboot.
pub const RUNTIME_DIR: &str = "/run/paddock";

/// An I/O error that names its file.
#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {path:?}: {cause}")]
pub struct FileError {
    verb: &'static str,
    path: PathBuf,
    pub cause: io::Error,
}

pub trait OnFile<T> {
    fn on_file(self, verb: &'static str, path: impl AsRef<Path>) -> Result<T, FileError>;
}

impl<T, E: Into<io::Error>> OnFile<T> for Result<T, E> {
    fn on_file(self, verb: &'static str, path: impl AsRef<Path>) -> Result<T, FileError> {
        self.map_err(|cause| FileError { verb, path: path.as_ref().to_owned(), cause: cause.into() })
    }
}

/// Treats `NotFound` as success, for removing something that may already be gone.
pub fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Creates a directory, and any missing parents, with mode 0700.
pub fn create_private_directory(path: impl AsRef<Path>) -> Result<(), FileError> {
    use std::os::unix::fs::DirBuilderExt;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).on_file("create", path)
}

/// Creates the directory and any missing parents with mode 0755, regardless of the umask.
pub fn create_public_directory(directory: &Path) -> Result<(), FileError> {
    use std::os::unix::fs::PermissionsExt;
    if let Some(parent) = directory.parent().filter(|parent| *parent != Path::new("") && !parent.exists()) {
        create_public_directory(parent)?;
    }
    fs::create_dir_all(directory).on_file("create", directory)?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))
        .on_file("set the permissions of", directory)
}

/// The subdirectories of `parent`; none if it is missing.
pub fn subdirectories_of(parent: &Path) -> Vec<fs::DirEntry> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).collect()
}

/// Encodes a device number in the kernel's internal format, which differs from that of stat(2).
pub fn kernel_device(major: u32, minor: u32) -> u32 {
    major << agent_common::files::MINOR_BITS | minor
}

/// The value of `kernel.threads-max`, which the kernel derives from the host's memory.
pub fn threads_max() -> Option<u32> {
    fs::read_to_string("/proc/sys/kernel/threads-max").ok()?.trim().parse().ok()
}

/// Polls `is_done`, and returns false if `limit` passes first.
pub fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(1);
    while !is_done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(pause);
        pause = Duration::from_millis(50).min(pause * 2);
    }
    true
}

/// Whether this process ignores the signal, as it does SIGHUP under `nohup`.
pub fn is_ignored(signal: rustix::process::Signal) -> bool {
    ProcessStatus::of("self").is_some_and(|status| status.ignores(signal))
}

pub fn node_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn booted_at() -> jiff::Timestamp {
    jiff::Timestamp::now() - time_since_boot()
}

pub fn time_since_boot() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Duration::new(now.tv_sec.cast_unsigned(), now.tv_nsec as u32)
}

/// The clock of the BPF programs.
pub fn nanos_since_boot() -> u64 {
    time_since_boot().as_nanos() as u64
}

/// The kernel's boot id. If that is unreadable, a timestamp replaces it, since it is safer to split one sandbox in two
/// than to merge two into one.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| jiff::Timestamp::now().to_string())
    });
    ID.trim()
}

/// Locks a mutex and ignores poisoning, so that a panic in one thread does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
