//! What the DNS and the network code share: reading a packet, and looking up an address in a policy's rules.

pub mod routes;
pub mod skb;
