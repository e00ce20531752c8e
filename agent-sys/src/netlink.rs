//! Sends a netlink(7) request to the kernel, and reads the one message that answers it.

use std::{io, os::fd::OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// Opens a socket. `None` is rtnetlink.
pub fn socket(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?)
}

/// Returns the reply without its header. `flags` are added to `NLM_F_REQUEST`.
pub fn request(socket: &OwnedFd, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<u8>> {
    let (length, flags) = ((size_of::<Header>() + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
    let header = Header { length, kind, flags, sequence_and_port: [0; 2] };
    rustix::net::send(socket, &[header.as_bytes(), body].concat(), SendFlags::empty())?;
    // The kernel queues its reply before `send` returns.
    let mut answer = [0; 4096];
    let (length, _) = rustix::net::recv(socket, &mut answer[..], RecvFlags::DONTWAIT)?;
    let (header, body) =
        Header::read_from_prefix(&answer[..length]).map_err(|_| io::ErrorKind::InvalidData)?;
    match i32::read_from_prefix(body) {
        // An acknowledgement is an error message with the code 0.
        Ok((error @ ..0, _)) if i32::from(header.kind) == libc::NLMSG_ERROR => {
            Err(io::Error::from_raw_os_error(-error))
        }
        _ => Ok(body.to_vec()),
    }
}
