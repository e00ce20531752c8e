//! A TCP listener that saves the SYN packet of each connection (`TCP_SAVE_SYN`).

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::fd::{AsRawFd, BorrowedFd},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::raw::checked;

const BACKLOG: i32 = 1024;
/// More than the longest IP and TCP headers without extensions.
const SYN_BYTES: usize = 256;

/// Listens on an address that need not exist yet, because a container engine creates its bridge after the daemon has
/// started.
pub fn listen_saving_syns(address: SocketAddr) -> io::Result<TcpListener> {
    listen(address, &[])
}

/// As `listen_saving_syns`, for a listener that may also be given connections to other machines' addresses.
pub fn listen_transparently(address: SocketAddr) -> io::Result<TcpListener> {
    listen(address, &[(libc::SOL_IP, libc::IP_TRANSPARENT)])
}

/// `flags` are the levels and names of more socket options to turn on.
fn listen(address: SocketAddr, flags: &[(i32, i32)]) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_ip_freebind(&socket, true)?;
    let on: libc::c_int = 1;
    for &(level, name) in flags.iter().chain(&[(libc::SOL_TCP, libc::TCP_SAVE_SYN)]) {
        // SAFETY: the size is that of `on`.
        checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), 4) })?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// The connection's SYN packet, starting at its IP header. It is empty if the kernel answered with a SYN cookie.
pub fn saved_syn(connection: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
    let (mut syn, mut length) = (vec![0_u8; SYN_BYTES], SYN_BYTES as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which `syn` has.
    checked(unsafe {
        libc::getsockopt(
            connection.as_raw_fd(),
            libc::SOL_TCP,
            libc::TCP_SAVED_SYN,
            syn.as_mut_ptr().cast(),
            &raw mut length,
        )
    })?;
    syn.truncate(length as usize);
    Ok(syn)
}
