//! Reads a packet, and judges a destination by the maps.

use agent_common::{
    FromBytes, hosts,
    network::{self, Address, Endpoint, PortKey, PrefixKey, Route, Routes},
    packet::{self, Packet},
    rule::{Fixed, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{
    bindings::{__sk_buff, bpf_sock},
    btf_maps::lpm_trie::Key,
    helpers::generated as helper,
};

use crate::{
    leases,
    maps::{NODE_ADDRESSES, PORTS, PREFIXES},
    proxy, recent,
    sandbox::Sandbox,
};

pub const DISGUISED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::Disguised.id());
pub const NOWHERE: Endpoint = Endpoint { address: Address { words: [0; 4] }, port: 0, protocol: 0 };
pub const UNREAD: Packet = Packet { from: NOWHERE, to: NOWHERE, disguised: true };

#[inline(always)]
fn longest_prefix(key: PrefixKey) -> Option<Route> {
    PREFIXES.get(&Key::new(PrefixKey::ALL_BITS, key)).copied()
}

struct Maps;

impl Routes for Maps {
    #[inline(always)]
    fn by_prefix(&self, key: PrefixKey) -> Option<Route> {
        // For a `None`, LLVM would save a register that holds nothing, which the verifier refuses.
        Some(recent::route(&key, || longest_prefix(key)))
    }

    #[inline(always)]
    fn by_port(&self, key: PortKey) -> Option<Route> {
        PORTS.get(&Key::new(PortKey::ALL_BITS, key)).copied()
    }

    #[inline(always)]
    fn is_node_address(&self, address: &Address) -> bool {
        NODE_ADDRESSES.get_ptr(address).is_some()
    }
}

verified_once! {
    fn judge_endpoint(to: &mut Endpoint; policy: u64) -> u32 {
        network::verdict(&Maps, policy, to).bits()
    }
}

#[inline(always)]
pub fn has_prefix(table: u64, address: Address) -> bool {
    longest_prefix(PrefixKey::new(table, address)).is_some()
}

#[inline(always)]
pub fn judge_in_table(table: u64, to: &Endpoint) -> Verdict {
    Verdict::from_bits(judge_endpoint(core::ptr::from_ref(to).cast_mut(), table))
}

/// By the address rules alone. A peer that only a name admits is then noted when it answers, and so outlasts the lease.
#[inline(always)]
pub fn judge_sender(sandbox: &Sandbox, from: &Endpoint) -> Verdict {
    judge_in_table(sandbox.policy.key, from)
}

#[inline(always)]
pub fn judge(sandbox: &Sandbox, to: &Endpoint) -> Verdict {
    if sandbox.policy.has(Settings::PROXY) && proxy::listens_at(to) {
        return proxy::OPEN;
    }
    let verdict = judge_in_table(sandbox.policy.key, to);
    // An address rule must not be a way round the proxy, so the names have their say on that too.
    if !sandbox.policy.has(if verdict.allows() { Settings::PROXY } else { Settings::HOSTS }) {
        return verdict;
    }
    let to = core::ptr::from_ref(to).cast_mut();
    let by_name = Verdict::from_bits(leases::judge_by_names(
        to,
        sandbox.policy_pointer(),
        sandbox.id,
        verdict.bits(),
        leases::seconds(),
    ));
    hosts::combined(verdict, by_name)
}

/// Gives the leases that last past `now` their say on a refusal.
#[inline(always)]
pub fn by_names(sandbox: &Sandbox, to: &Endpoint, verdict: Verdict, now: impl FnOnce() -> u32) -> Verdict {
    if verdict.allows() || !sandbox.policy.has(Settings::HOSTS) {
        return verdict;
    }
    let to = core::ptr::from_ref(to).cast_mut();
    Verdict::from_bits(leases::judge_by_names(
        to,
        sandbox.policy_pointer(),
        sandbox.id,
        verdict.bits(),
        now(),
    ))
}

pub struct TcpHeader {
    pub sequence: u32,
    pub bytes: u32,
    pub flags: u32,
}

impl TcpHeader {
    pub const FIN: u32 = 0x01;
    pub const SYN: u32 = 0x02;
    pub const RST: u32 = 0x04;
    pub const ACK: u32 = 0x10;
    pub const URGENT: u32 = 0x20;

    #[inline(always)]
    pub fn opens(&self) -> bool {
        self.flags & (Self::SYN | Self::ACK) == Self::SYN
    }
}

/// A program's context, and the offset at which its data has the IP header.
#[derive(Clone, Copy)]
pub struct Skb<const IP_HEADER: u32 = 0>(pub *mut __sk_buff);

impl<const IP_HEADER: u32> packet::Bytes for Skb<IP_HEADER> {
    #[inline(always)]
    fn words<const N: usize>(&self, offset: u32) -> Option<[u32; N]> {
        self.load(offset)
    }
}

impl<const IP_HEADER: u32> Skb<IP_HEADER> {
    #[inline(always)]
    pub fn load<T: FromBytes>(self, offset: u32) -> Option<T> {
        let mut value = T::new_zeroed();
        let (to, size) = ((&raw mut value).cast(), size_of::<T>() as u32);
        // SAFETY: the size is that of `value`, which any bytes make valid, and the helper checks the packet's bounds.
        let failure = unsafe { helper::bpf_skb_load_bytes(self.0.cast(), IP_HEADER + offset, to, size) };
        (failure == 0).then_some(value)
    }

    /// Null if it has none.
    #[inline(always)]
    pub fn sock(self) -> *mut bpf_sock {
        // SAFETY: this is the program's context, and the helper gets a socket that is not null.
        unsafe {
            let sock = (*self.0).__bindgen_anon_2.sk;
            if sock.is_null() { sock } else { helper::bpf_sk_fullsock(sock) }
        }
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        // SAFETY: this is the program's context.
        unsafe { (*self.0).len }
    }

    /// Whether the kernel will cut it into several packets.
    #[inline(always)]
    pub fn is_batch(self) -> bool {
        // SAFETY: this is the program's context.
        unsafe { (*self.0).gso_size != 0 }
    }

    /// One that is cut short passes for a SYN, which is the most closely judged.
    #[inline(always)]
    pub fn tcp_header(self, transport: u32) -> TcpHeader {
        let [sequence, _, rest] = self
            .load(transport + 4)
            .map_or([0, 0, TcpHeader::SYN << 16], |words: [u32; 3]| words.map(u32::from_be));
        TcpHeader { sequence, bytes: (rest >> 28) * 4, flags: rest >> 16 }
    }

    #[inline(never)]
    pub fn parse(self, packet: &mut Packet) -> bool {
        *packet = packet::parse(&self).unwrap_or(UNREAD);
        !packet.disguised
    }
}
