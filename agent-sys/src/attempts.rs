//! The syscalls of the self-test's probe that have no safe wrapper.

use std::{
    ffi::CStr,
    io::{self, PipeWriter},
    os::fd::{AsRawFd, BorrowedFd},
};

use libc::syscall;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::raw::checked;

const SYS_FILE_SETATTR: libc::c_long = 469;

/// A syscall for the probe to attempt. Any descriptor that it returns is left open, as the probe is about to exit.
pub enum Attempt<'a> {
    Truncate(&'a CStr),
    SetFileAttributes(&'a CStr),
    /// bpf(2) with a command that does not exist.
    Bpf,
    /// perf_event_open(2) with zeroed attributes.
    Perf,
    IoUring,
    /// Sets the caller's I/O scheduling class to the default.
    SetIoPriority,
    TraceMe,
    /// clone(2) with flags whose conflict the kernel detects only after it has allocated the child.
    FailingFork,
    SetSignalOwner(BorrowedFd<'a>, u32),
    SetIpHdrincl(BorrowedFd<'a>),
    ThreadKeyring,
    /// execveat(2) of an empty file, which fails if it is allowed too.
    Exec(BorrowedFd<'a>),
    /// mmap(2) with `PROT_EXEC`.
    MapAsCode(BorrowedFd<'a>),
    /// mmap(2) without it, and then mprotect(2) with it.
    ProtectAsCode(BorrowedFd<'a>),
    /// `IPC_STAT` on the object with this id.
    StatIpc(Ipc, i64),
    RemoveIpc(Ipc, i64),
}

/// A kind of System V IPC object.
#[derive(Clone, Copy, PartialEq)]
pub enum Ipc {
    Memory,
    Queue,
    Semaphores,
}

impl Ipc {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Queue, Self::Semaphores];

    /// Creates an object of this kind and returns its id. It lasts as long as the IPC namespace.
    pub fn create(self) -> io::Result<i64> {
        const OWNER_ONLY: libc::c_int = 0o600;
        // SAFETY: the arguments are numbers.
        checked(unsafe {
            match self {
                Self::Memory => syscall(libc::SYS_shmget, libc::IPC_PRIVATE, 1_usize, OWNER_ONLY),
                Self::Queue => syscall(libc::SYS_msgget, libc::IPC_PRIVATE, OWNER_ONLY),
                Self::Semaphores => syscall(libc::SYS_semget, libc::IPC_PRIVATE, 1, OWNER_ONLY),
            }
        })
    }

    /// # Safety
    /// `buffer` must be large enough for the struct that describes such an object.
    unsafe fn control(self, id: i64, command: libc::c_int, buffer: *mut u64) -> libc::c_long {
        // SAFETY: the caller guarantees that the only pointer is valid.
        unsafe {
            match self {
                Self::Memory => syscall(libc::SYS_shmctl, id, command, buffer),
                Self::Queue => syscall(libc::SYS_msgctl, id, command, buffer),
                Self::Semaphores => syscall(libc::SYS_semctl, id, 0, command, buffer),
            }
        }
    }
}

impl Attempt<'_> {
    pub fn run(self) -> io::Result<()> {
        const FILE_ATTR_BYTES: usize = 24;
        // A zeroed argument, as long as the longest struct below.
        let mut zeros = [0_u64; 16];
        let (zeros, none) = (zeros.as_mut_ptr(), 0_usize);
        // SAFETY: each pointer is to a C string, to `zeros` or to a new mapping, and the rest are numbers.
        let result = unsafe {
            let map = |file: BorrowedFd<'_>, protection: libc::c_int| {
                syscall(
                    libc::SYS_mmap,
                    none,
                    1_usize,
                    i64::from(protection),
                    i64::from(libc::MAP_PRIVATE),
                    i64::from(file.as_raw_fd()),
                    none,
                )
            };
            match self {
                Self::Exec(file) => {
                    let arguments = [c"probe".as_ptr(), std::ptr::null()];
                    syscall(
                        libc::SYS_execveat,
                        file.as_raw_fd(),
                        c"".as_ptr(),
                        arguments.as_ptr(),
                        zeros,
                        libc::AT_EMPTY_PATH,
                    )
                }
                Self::MapAsCode(file) => map(file, libc::PROT_EXEC),
                Self::ProtectAsCode(file) => syscall(
                    libc::SYS_mprotect,
                    map(file, libc::PROT_READ),
                    1_usize,
                    i64::from(libc::PROT_EXEC),
                ),
                Self::Truncate(path) => syscall(libc::SYS_truncate, path.as_ptr(), none),
                Self::SetFileAttributes(path) => {
                    syscall(SYS_FILE_SETATTR, libc::AT_FDCWD, path.as_ptr(), zeros, FILE_ATTR_BYTES, none)
                }
                Self::FailingFork => syscall(
                    libc::SYS_clone,
                    i64::from(libc::CLONE_NEWIPC | libc::CLONE_SYSVSEM),
                    none,
                    none,
                    none,
                    none,
                ),
                Self::ThreadKeyring => {
                    syscall(libc::SYS_keyctl, libc::KEYCTL_GET_KEYRING_ID, libc::KEY_SPEC_THREAD_KEYRING, 1)
                }
                Self::StatIpc(kind, id) => kind.control(id, libc::IPC_STAT, zeros),
                Self::RemoveIpc(kind, id) => kind.control(id, libc::IPC_RMID, zeros),
                // No command has this number. Its higher bits are flags, one of which makes newer kernels read two more arguments.
                Self::Bpf => syscall(libc::SYS_bpf, 0xffff, none, none, none, none),
                Self::Perf => syscall(libc::SYS_perf_event_open, zeros, none, -1, -1, none),
                Self::IoUring => syscall(libc::SYS_io_uring_setup, 1, zeros),
                Self::SetIoPriority => syscall(libc::SYS_ioprio_set, 1, none, none),
                Self::TraceMe => syscall(libc::SYS_ptrace, i64::from(libc::PTRACE_TRACEME), none, none, none),
                Self::SetSignalOwner(file, pid) => {
                    syscall(libc::SYS_fcntl, file.as_raw_fd(), libc::F_SETOWN, pid)
                }
                Self::SetIpHdrincl(socket) => syscall(
                    libc::SYS_setsockopt,
                    socket.as_raw_fd(),
                    libc::SOL_IP,
                    libc::IP_HDRINCL,
                    zeros,
                    4,
                ),
            }
        };
        checked(result).map(drop)
    }
}

/// Runs `child` in a new process, which then exits. `child` may only make syscalls.
pub(crate) fn fork(child: impl FnOnce()) -> io::Result<Option<Pid>> {
    // SAFETY: the child makes only system calls, which is safe after a fork.
    let pid = checked(unsafe { libc::fork() })?;
    if pid == 0 {
        child();
        // SAFETY: it ends the process at once, without the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }
    Ok(Pid::from_raw(pid as i32))
}

/// A child that does nothing, and exits when this is dropped.
pub struct IdleChild {
    pid: Option<Pid>,
    exit_pipe: Option<PipeWriter>,
}

impl IdleChild {
    pub fn fork() -> io::Result<Self> {
        let (reader, exit_pipe) = io::pipe()?;
        let mut exit_pipe = Some(exit_pipe);
        let pid = fork(|| {
            exit_pipe = None;
            let _ = rustix::io::read(&reader, &mut [0]);
        })?;
        Ok(Self { pid, exit_pipe })
    }
}

impl Drop for IdleChild {
    fn drop(&mut self) {
        self.exit_pipe = None;
        let _ = waitpid(self.pid, WaitOptions::empty());
    }
}
