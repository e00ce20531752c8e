//! Identifies the process at the other end of a connection, and so its sandbox.
//!
//! `SO_PEERCRED` gives only a PID. The client could exit and leave the socket to its child, until a process of another
//! sandbox has that PID, and `SO_PEERPIDFD` needs Linux 6.5. So the client must also set its name to a random one that
//! it gets through the socket, and its name and cgroup are read through one descriptor, which stays with the process.

use std::{fs::File, io, os::fd::OwnedFd};

use agent_api::{from_bytes, hex};
use rustix::fs::{Mode, OFlags, open, openat};
use tokio::net::UnixStream;

pub struct Caller {
    process: OwnedFd,
    pub challenge: String,
}

impl Caller {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let pid = stream.peer_cred()?.pid().ok_or(io::ErrorKind::NotFound)?;
        let process = open(format!("/proc/{pid}"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let random = ring::rand::generate::<[u8; 5]>(&ring::rand::SystemRandom::new());
        let random = random.map_err(|_| io::Error::other("no random bytes"))?.expose();
        Ok(Self { process, challenge: format!("why-{}", hex(&random)) })
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        let (file, mut bytes) =
            (openat(&self.process, name, OFlags::CLOEXEC, Mode::empty()).ok()?, Vec::new());
        io::Read::read_to_end(&mut File::from(file), &mut bytes).ok().map(|_| bytes)
    }

    /// It is the client's only once `has_met_challenge`.
    pub fn cgroup(&self) -> Option<String> {
        agent_dataplane::cgroup_in(&self.read("cgroup")?).map(from_bytes)
    }

    pub fn has_met_challenge(&self) -> bool {
        self.read("comm").is_some_and(|name| name.trim_ascii_end() == self.challenge.as_bytes())
    }
}
