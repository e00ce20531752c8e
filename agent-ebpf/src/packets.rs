//! Reads a packet, and judges a destination by the maps.

use agent_common::{
    network::{self, Address, Endpoint, PortKey, PrefixKey, Route, Routes},
    packet::{self, Packet},
    rule::{Fixed, Verdict},
    violation::Kind,
};
use aya_ebpf::{bindings::__sk_buff, btf_maps::lpm_trie::Key, helpers::generated as helper};

use crate::{
    maps::{NODE_ADDRESSES, PORTS, PREFIXES},
    sandbox::Sandbox,
};

pub const DISGUISED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::Disguised.id());
pub const NOWHERE: Endpoint = Endpoint { address: Address { words: [0; 4] }, port: 0, protocol: 0 };
pub const UNREAD: Packet = Packet { from: NOWHERE, to: NOWHERE, disguised: true };

struct Maps;

impl Routes for Maps {
    #[inline(always)]
    fn by_prefix(&self, key: PrefixKey) -> Option<Route> {
        PREFIXES.get(&Key::new(PrefixKey::ALL_BITS, key)).copied()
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
pub fn judge(sandbox: &Sandbox, to: &Endpoint) -> Verdict {
    Verdict::from_bits(judge_endpoint(core::ptr::from_ref(to).cast_mut(), sandbox.policy.key))
}

/// A program's context, and the offset at which its data has the IP header.
#[derive(Clone, Copy)]
pub struct Skb<const IP_HEADER: u32 = 0>(pub *mut __sk_buff);

impl<const IP_HEADER: u32> packet::Bytes for Skb<IP_HEADER> {
    #[inline(always)]
    fn words<const N: usize>(&self, offset: u32) -> Option<[u32; N]> {
        let mut words = [0; N];
        // SAFETY: the size is that of `words`, and the helper checks the packet's bounds.
        let failure = unsafe {
            helper::bpf_skb_load_bytes(
                self.0.cast(),
                IP_HEADER + offset,
                words.as_mut_ptr().cast(),
                4 * N as u32,
            )
        };
        (failure == 0).then_some(words)
    }
}

impl<const IP_HEADER: u32> Skb<IP_HEADER> {
    #[inline(never)]
    pub fn parse(self, packet: &mut Packet) -> bool {
        *packet = packet::parse(&self).unwrap_or(UNREAD);
        !packet.disguised
    }
}
