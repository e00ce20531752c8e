//! Sets up policy routing for TPROXY, through rtnetlink(7), in a network namespace that has no address or route.

use std::{io, os::fd::OwnedFd};

use rustix::net::netdevice;
use zerocopy::IntoBytes;

use crate::netlink;

const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FR_ACT_TO_TBL: u8 = 1;
/// Each number is that of a routing table, and the priority of the rule that selects it. Replies come first,
/// because the reverse path check has the packet's mark if `src_valid_mark` is set, as Tailscale and WireGuard do.
const REPLY_TABLE: u8 = 174;
const MARKED_TABLE: u8 = 175;

/// Does what these commands do, for IPv4 and for IPv6 if the device has it. Doing it twice changes nothing.
///
/// ```text
/// ip link set DEVICE arp off
/// ip rule add iif lo table 174
/// ip route add default dev DEVICE table 174
/// ip rule add fwmark MARK table 175
/// ip route add local default dev lo table 175
/// ```
///
/// Only locally generated packets get the first route, so a namespace that has forwarding on still forwards nothing.
pub fn route_marked_packets_locally(mark: u32, device: &str) -> io::Result<()> {
    let socket = netlink::socket(None)?;
    let (device, loopback) =
        (netdevice::name_to_index(&socket, device)?, netdevice::name_to_index(&socket, "lo")?);
    // `ifinfomsg`: the family and type, the index, the flags, and which flags to change.
    let no_arp = libc::IFF_NOARP as u32;
    request(&socket, libc::RTM_SETLINK, [0, device, no_arp, no_arp].as_bytes(), &[])?;

    let add_all = |family: i32| {
        let add_route = |table, kind, scope, device: u32| {
            let rtmsg = [family as u8, 0, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
            request(&socket, libc::RTM_NEWROUTE, &rtmsg, &[(libc::RTA_OIF, device.as_bytes())])
        };
        let add_rule = |table: u8, selector| {
            let fib_rule_hdr = [family as u8, 0, 0, 0, table, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
            request(
                &socket,
                libc::RTM_NEWRULE,
                &fib_rule_hdr,
                &[selector, (FRA_PRIORITY, u32::from(table).as_bytes())],
            )
        };
        add_route(REPLY_TABLE, libc::RTN_UNICAST, libc::RT_SCOPE_LINK, device)?;
        add_route(MARKED_TABLE, libc::RTN_LOCAL, libc::RT_SCOPE_HOST, loopback)?;
        add_rule(MARKED_TABLE, (FRA_FWMARK, mark.as_bytes()))?;
        add_rule(REPLY_TABLE, (FRA_IIFNAME, b"lo\0"))
    };
    add_all(libc::AF_INET)?;
    match add_all(libc::AF_INET6) {
        // IPv6 is disabled on the device, or in the kernel.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EACCES | libc::EOPNOTSUPP)) => Ok(()),
        outcome => outcome,
    }
}

/// Sends one request and reads its acknowledgement. It is no error if what the request creates exists.
fn request(socket: &OwnedFd, kind: u16, fixed: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
    let mut body = fixed.to_vec();
    for (kind, value) in attributes {
        body.extend([[4 + value.len() as u16, *kind].as_bytes(), value].concat());
        body.resize(body.len().next_multiple_of(4), 0);
    }
    match netlink::request(socket, kind, libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL, &body) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome.map(drop),
    }
}
