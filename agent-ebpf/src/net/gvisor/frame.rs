//! Reads and rewrites an Ethernet frame on one of gVisor's devices.

use agent_common::{
    network::{Endpoint, FlowKey, ICMP, ICMPV6},
    packet::{Bytes, Packet},
};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, TC_ACT_STOLEN, TC_ACT_UNSPEC},
    helpers::generated as helper,
};

use crate::{
    dns::message::Exchange,
    kernel,
    packet::skb::{Skb, TcpHeader},
    sandbox::Sandbox,
};

/// Lets a frame go on, to another tool's filter if there is one.
pub const PASS: i32 = TC_ACT_UNSPEC;
/// Drops a frame without an error for the sender, which would cost it the rest of its batch.
pub const DROP: i32 = TC_ACT_STOLEN;

pub const ETHERNET_BYTES: u32 = 14;
pub const ARP: u32 = 0x0806;
const IPV4: u32 = 0x0800;
const IPV6: u32 = 0x86dd;

#[derive(Clone, Copy)]
pub struct Frame(pub *mut __sk_buff);

impl Frame {
    #[inline(always)]
    pub fn payload(self) -> Skb<ETHERNET_BYTES> {
        Skb(self.0)
    }

    #[inline(always)]
    pub fn network(self) -> u32 {
        kernel::network_of_packet(kernel::address_of(self.0))
    }

    #[inline(always)]
    pub fn kind(self) -> u32 {
        Skb::<0>(self.0).words(12).map_or(0, |[word]| u32::from_be(word) >> 16)
    }

    /// The offset of the TCP or UDP header. Only valid for a packet that is not disguised.
    #[inline(always)]
    pub fn transport_offset(self) -> u32 {
        if self.kind() == IPV4 { 20 } else { 40 }
    }

    /// The IP protocol, or 0 for a frame that is not IP.
    #[inline(always)]
    pub fn protocol(self) -> u8 {
        match self.kind() {
            IPV4 => self.payload().load(9).unwrap_or(0),
            IPV6 => self.payload().load(6).unwrap_or(0),
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        // SAFETY: this is the program's context.
        unsafe { (*self.0).mark }
    }

    /// Makes an outgoing frame arrive on its own device, with this packet mark.
    #[inline(always)]
    pub fn turn_round(self, mark: u32) -> i32 {
        // The source is the device's own hardware address.
        let Some(own) = Skb::<0>(self.0).load::<[u8; 6]>(6) else { return DROP };
        if !self.store(0, &own) {
            return DROP;
        }
        // SAFETY: this is the program's context.
        unsafe {
            (*self.0).mark = mark;
            helper::bpf_redirect((*self.0).ifindex, BPF_F_INGRESS.into()) as i32
        }
    }

    #[inline(always)]
    pub fn tcp_header(self) -> TcpHeader {
        self.payload().tcp_header(self.transport_offset())
    }

    /// A substitute for a socket's cookie, as there is no socket: the network namespace and the local port.
    #[inline(always)]
    pub fn sender(self, own: &Endpoint) -> u64 {
        1 << 63 | u64::from(own.port) << 32 | u64::from(self.network())
    }

    #[inline(always)]
    pub fn exchange(self, sandbox: &Sandbox, own: &Endpoint) -> Exchange {
        Exchange::new(
            sandbox.id,
            self.sender(own),
            self.0,
            ETHERNET_BYTES + self.transport_offset(),
            own.protocol,
        )
    }

    #[inline(always)]
    pub fn parse(self, packet: &mut Packet) -> bool {
        matches!(self.kind(), IPV4 | IPV6) && self.payload().parse(packet)
    }

    #[inline(always)]
    pub fn flow(self, own: &Endpoint, peer: &Endpoint) -> FlowKey {
        let (own_port, port) = if is_icmp(peer) { (0, 0) } else { (own.port, peer.port) };
        FlowKey {
            socket_cookie: 1 << 63 | u64::from(self.network()),
            peer: Endpoint { port, ..*peer },
            own_port: own_port.into(),
        }
    }

    #[inline(always)]
    fn store<T>(self, offset: u32, value: &T) -> bool {
        let bytes = core::ptr::from_ref(value).cast();
        // SAFETY: the size is that of `value`, and the helper checks the frame's bounds.
        unsafe { helper::bpf_skb_store_bytes(self.0, offset, bytes, size_of::<T>() as u32, 0) == 0 }
    }

    /// Turns a segment into the reset that a closed port sends. Merely dropped, it would hang its sender.
    #[inline(never)]
    pub fn reset(self, packet: &Packet) -> i32 {
        const CHECKSUM: u32 = 16;
        let transport = ETHERNET_BYTES + self.transport_offset();
        let Some([ports, sequence, acknowledged, flags]) = Skb::<0>(self.0).words(transport) else {
            return DROP;
        };
        let Some([first, second, third]) = Skb::<0>(self.0).words(0) else { return DROP };
        let reply = [
            ports.rotate_left(16),
            acknowledged,
            u32::from_be(sequence).wrapping_add(1).to_be(),
            (u32::from_be(flags) & 0xf000_0000 | (TcpHeader::RST | TcpHeader::ACK) << 16).to_be(),
        ];
        let [first, second, third] = [first, second, third].map(u32::from_be);
        let devices = [second << 16 | third >> 16, third << 16 | first >> 16, first << 16 | second >> 16];
        let (from, to) = (&packet.from.address.words, &packet.to.address.words);
        let is_swapped = if self.kind() == IPV4 {
            self.store(ETHERNET_BYTES + 12, &[to[3], from[3]])
        } else {
            self.store(ETHERNET_BYTES + 8, to) && self.store(ETHERNET_BYTES + 24, from)
        };
        if !(is_swapped && self.store(0, &devices.map(u32::to_be)) && self.store(transport, &reply)) {
            return DROP;
        }
        // SAFETY: this is the program's context, and the helpers check the frame's bounds.
        unsafe {
            // Swapping two fields leaves every checksum as it was.
            for (old, new) in [(sequence, reply[1]), (acknowledged, reply[2]), (flags, reply[3])] {
                helper::bpf_l4_csum_replace(self.0, transport + CHECKSUM, old.into(), new.into(), 4);
            }
            helper::bpf_redirect((*self.0).ifindex, BPF_F_INGRESS.into()) as i32
        }
    }
}

#[inline(always)]
pub fn is_icmp(end: &Endpoint) -> bool {
    matches!(end.protocol as u8, ICMP | ICMPV6)
}
