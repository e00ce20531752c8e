//! Operations that run a file, or make memory executable.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
};

use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::call;

const PAGE: usize = 4096;

fn map(descriptor: i32, protection: i32, flags: i32) -> io::Result<i64> {
    call!(SYS_mmap, 0, PAGE, protection, flags, descriptor, 0)
}

/// A memfd with the content of a file.
fn copy_to_memfd(path: &str) -> io::Result<File> {
    let mut memfd = File::from(memfd_create("copy", MemfdFlags::empty())?);
    memfd.write_all(&fs::read(path)?).map(|()| memfd)
}

pub fn attempt(words: &[&str]) -> io::Result<()> {
    match *words {
        // The program prints the last line if the exec works, so it should be `act` or `echo 0`.
        ["exec", program, ref arguments @ ..] => {
            Err(Command::new(program).args(arguments).env_remove("ACT_CGROUP").exec())
        }
        ["exec-memfd", path, ref arguments @ ..] => {
            let memfd = copy_to_memfd(path)?;
            attempt(&[&["exec", &format!("/proc/self/fd/{}", memfd.as_raw_fd())], arguments].concat())
        }
        ["map", path] => map(File::open(path)?.as_raw_fd(), PROT_READ | PROT_EXEC, MAP_PRIVATE).map(drop),
        ["map-shared", path] => {
            map(File::open(path)?.as_raw_fd(), PROT_READ | PROT_EXEC, MAP_SHARED).map(drop)
        }
        ["map-memfd", path] => {
            map(copy_to_memfd(path)?.as_raw_fd(), PROT_READ | PROT_EXEC, MAP_PRIVATE).map(drop)
        }
        ["protect", path] => {
            let address = map(File::open(path)?.as_raw_fd(), PROT_READ, MAP_PRIVATE)?;
            call!(SYS_mprotect, address, PAGE, PROT_READ | PROT_EXEC).map(drop)
        }
        // What JIT compilers do: anonymous memory that is executable at once or later, and two views of one memfd.
        ["jit"] => {
            let memfd = File::from(memfd_create("jit", MemfdFlags::empty())?);
            memfd.set_len(PAGE as u64)?;
            map(-1, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS)?;
            map(memfd.as_raw_fd(), PROT_READ | PROT_EXEC, MAP_SHARED)?;
            let views = [
                (-1, MAP_PRIVATE | MAP_ANONYMOUS),
                (-1, MAP_SHARED | MAP_ANONYMOUS),
                (memfd.as_raw_fd(), MAP_SHARED),
            ];
            views.into_iter().try_for_each(|(descriptor, flags)| {
                let address = map(descriptor, PROT_READ | PROT_WRITE, flags)?;
                call!(SYS_mprotect, address, PAGE, PROT_READ | PROT_EXEC).map(drop)
            })
        }
        _ => panic!("no such act: {words:?}"),
    }
}
