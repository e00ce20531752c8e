//! Asks the kernel, through sock_diag(7), whose socket is at the other end of a local TCP connection, or behind a
//! socket file.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::Path,
};

use rustix::net::netlink::SOCK_DIAG;
use zerocopy::{FromBytes, Immutable, IntoBytes, network_endian::U16};

use crate::netlink;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_CGROUP_ID: u16 = 21;
const UDIAG_SHOW_VFS: u32 = 2;
const UNIX_DIAG_VFS: u16 = 1;
/// The size of `unix_diag_msg`.
const UNIX_REPLY_BYTES: usize = 16;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

#[derive(Debug)]
pub struct SocketOwner {
    /// The id of the cgroup in which the socket was created.
    pub cgroup: u64,
    pub inode: u32,
}

/// `inet_diag_sockid`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `inet_diag_msg`
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    _state: [u8; 4],
    id: SocketId,
    _timer_queues_and_user: [u32; 4],
    inode: u32,
}

/// `unix_diag_req`
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct UnixRequest {
    family: u8,
    protocol_and_padding: [u8; 3],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// Finds the owner of the peer's socket. Fails unless that socket is open and in this network namespace.
pub fn owner_of_peer(own: SocketAddr, peer: SocketAddr) -> io::Result<SocketOwner> {
    let addresses = [peer, own].map(|end| end.ip().to_canonical());
    let ports = [peer, own].map(|end| U16::new(end.port()));
    let request = Request {
        family: if addresses[0].is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [0; 2],
        states: u32::MAX,
        id: SocketId { ports, addresses: addresses.map(octets), interface: 0, cookie: NO_COOKIE },
    };
    let body = ask(request.as_bytes())?;
    let (reply, attributes) = Reply::read_from_prefix(&body).map_err(|_| io::ErrorKind::InvalidData)?;
    // If there is no such connection, the kernel replies with a listener on the same port.
    if reply.id.ports != ports || reply.inode == 0 {
        return Err(io::ErrorKind::NotConnected.into());
    }
    let cgroup = attribute(attributes, INET_DIAG_CGROUP_ID)
        .ok_or_else(|| io::Error::other("the kernel did not report the socket's cgroup"))?;
    Ok(SocketOwner { cgroup, inode: reply.inode })
}

/// Whether the process has a Unix socket that is bound to this very file. It compares inodes, because any user can
/// give a socket any name. Fails if the kernel describes none of the process's Unix sockets.
pub fn holds_socket_at(pid: u32, file: &Path) -> io::Result<bool> {
    let file = fs::metadata(file)?;
    // `unix_diag_vfs` has the low half of the inode number, and the kernel's own encoding of the device.
    let wanted = [
        file.ino() as u32,
        crate::kernel_device(rustix::fs::major(file.dev()), rustix::fs::minor(file.dev())),
    ];
    let links = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().flat_map(|fd| fs::read_link(fd.path()));
    let inode = |link: &Path| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    let mut outcome = Err(io::Error::other("the kernel describes no Unix socket; it needs CONFIG_UNIX_DIAG"));
    for inode in links.filter_map(|link| inode(&link)) {
        let request = UnixRequest {
            family: libc::AF_UNIX as u8,
            protocol_and_padding: [0; 3],
            states: u32::MAX,
            inode,
            show: UDIAG_SHOW_VFS,
            cookie: NO_COOKIE,
        };
        let body = match ask(request.as_bytes()) {
            // It is of another family, or has been closed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            body => body?,
        };
        if body.get(UNIX_REPLY_BYTES..).and_then(|rest| attribute(rest, UNIX_DIAG_VFS)) == Some(wanted) {
            return Ok(true);
        }
        outcome = Ok(false);
    }
    outcome
}

/// Sends a request about one socket, and returns the reply without its header.
fn ask(request: &[u8]) -> io::Result<Vec<u8>> {
    netlink::request(&netlink::socket(Some(SOCK_DIAG))?, SOCK_DIAG_BY_FAMILY, 0, request)
}

fn attribute<T: FromBytes>(mut attributes: &[u8], wanted: u16) -> Option<T> {
    loop {
        let ([length, kind], value) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        if kind == wanted {
            return Some(T::read_from_prefix(value).ok()?.0);
        }
        attributes = attributes.get(usize::from(length).max(4).next_multiple_of(4)..)?;
    }
}
