//! Prepares a helper program that keeps this process's user, and none of its other privileges.

use std::{io, os::unix::process::CommandExt, process::Command};

use rustix::{
    fs::{Mode, OFlags},
    process::{Resource, Rlimit},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::raw::checked;

/// The program will lead a new session, so it has no terminal, and its process group has its pid. It gets no
/// capability and no inherited descriptor, dumps no core, and creates only private files.
pub fn isolate_helper(command: &mut Command) {
    // SAFETY: `enter` only makes system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
}

fn enter() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: it only marks descriptors, which stay open until the exec.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })?;
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // The daemon is shielded from the OOM killer, and its helper must not be.
    let score =
        rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(score, b"1000")?;
    // With this flag, root regains no capability at the exec.
    thread::set_no_new_privs(true)?;
    let none = CapabilitySet::empty();
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}
