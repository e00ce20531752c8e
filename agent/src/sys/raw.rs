//! The unsafe calls that set processes and descriptors up.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::io::{Interest, unix::AsyncFd};

pub(super) fn checked(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into()).filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

pub fn enter_private_namespaces() -> io::Result<()> {
    // SAFETY: the descriptor table stays shared, so no thread sees a descriptor change.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }?)
}

/// Brings up the loopback device of a new network namespace, with one more address.
pub fn set_up_loopback(extra: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let configure = |name: &[u8], request, value| {
        let mut interface = libc::ifreq { ifr_name: [0; _], ifr_ifru: value };
        interface.ifr_name.iter_mut().zip(name).for_each(|(slot, &byte)| *slot = byte as libc::c_char);
        // SAFETY: both requests read one `ifreq`.
        checked(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw const interface) }).map(drop)
    };
    let mut address = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; _] };
    address.sa_data[2..6].copy_from_slice(&extra.octets().map(|byte| byte as libc::c_char));
    configure(b"lo", libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })?;
    configure(b"lo:1", libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr: address })
}

/// Must be called inside a tokio runtime.
pub fn watch_readable(descriptor: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    let own = descriptor.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}
