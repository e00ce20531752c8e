//! Judges a DNS query on its way out, and notes it, so that its answer is known.

use agent_common::{
    FromBytes,
    dns::{self, Expect, Place, Wire},
    hosts::{HostName, table},
    leases::Lease,
    limits,
    network::{Address, Endpoint, TCP, UDP},
    record::{self, Text, Violation},
    rule::{Fixed, NO_RULE, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{bindings::__sk_buff, helpers::generated as helper};

use crate::{
    kernel, leases,
    maps::QUERIES,
    packets::{self, Skb},
    report::{Destination, Target},
    sandbox::Sandbox,
    shares::may_note,
};

pub const PASSES: Verdict = Verdict::allow(NO_RULE);
/// Part of a query, which is held back without a report until its rest is written.
pub const UNFINISHED: Verdict = Verdict::from_bits(u32::MAX);
const UNLISTED: Verdict = Verdict::refuse(Kind::Unlisted, Fixed::UnlistedName.id());
pub const UNREADABLE: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::UnreadableQuery.id());
pub const FORGED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::ForgedAnswer.id());

const UDP_HEADER_BYTES: u32 = 8;
/// Over TCP, each message follows its length.
pub const LENGTH_BYTES: u32 = 2;

#[derive(Clone, Copy)]
pub struct Message(pub *mut __sk_buff);

impl Wire for Message {
    #[inline(always)]
    fn load<T: FromBytes>(self, offset: u32) -> Option<T> {
        Skb::<0>(self.0).load(offset)
    }

    #[inline(always)]
    fn name_end(self, start: u32) -> u32 {
        find_name_end(self.0, start)
    }

    #[inline(always)]
    fn read_character(self, name: &mut HostName, start: u32, length: u32, place: Place) -> Place {
        Place(copy_character(name, self.0, start, length, place.0))
    }
}

verified_once! {
    fn find_name_end(; skb: *mut __sk_buff, start: u32) -> u32 {
        dns::name_end(Message(skb), start)
    }
}

verified_once! {
    fn copy_character(name: &mut HostName; skb: *mut __sk_buff, start: u32, length: u32, place: u32) -> u32 {
        dns::read_character(Message(skb), name, start, length, Place(place)).0
    }
}

/// One message of a packet, and who is at its near end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Exchange {
    pub sandbox: u64,
    /// A socket's cookie, or what stands for one.
    pub asker: u64,
    pub start: u32,
    pub end: u32,
}

impl Exchange {
    /// Takes the offset of the UDP or TCP header.
    #[inline(always)]
    pub fn new(sandbox: u64, asker: u64, skb: *mut __sk_buff, transport: u32, protocol: u16) -> Self {
        let header =
            if protocol == UDP.into() { UDP_HEADER_BYTES } else { Skb::<0>(skb).tcp_header(transport).bytes };
        Self { sandbox, asker, start: transport + header, end: Skb::<0>(skb).length() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start >= self.end
    }
}

#[repr(C)]
pub struct QueryKey {
    asker: u64,
    id: u32,
    /// It only pairs an answer with a query: the answer's own name is what is judged.
    name_digest: u32,
}

#[inline(always)]
pub fn query_key(asker: u64, id: u16, name: &mut HostName) -> QueryKey {
    QueryKey { asker, id: id.into(), name_digest: digest_name(name) }
}

verified_once! {
    fn digest_name(name: &mut HostName;) -> u32 {
        // SAFETY: a lease keeps its name aligned, and any bytes make valid words.
        let word = |index| unsafe { core::ptr::from_ref(name).cast::<u64>().add(index).read_volatile() };
        let mix = |digest: u64, index| (digest.rotate_left(29) ^ word(index)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((0..size_of::<HostName>() / 8).fold(0, mix) >> 32) as u32
    }
}

#[inline(always)]
fn carries_dns(end: &Endpoint) -> bool {
    matches!(end.protocol as u8, TCP | UDP) && end.port == dns::PORT
}

#[inline(always)]
pub fn is_name_server(to: &Endpoint) -> bool {
    carries_dns(to) || (to.address.same(&dns::DOCKER_RESOLVER) && matches!(to.protocol as u8, TCP | UDP))
}

#[inline(always)]
pub fn is_resolver(sandbox: &Sandbox, end: &Endpoint) -> bool {
    carries_dns(end) && trusts(core::ptr::from_ref(&end.address).cast_mut(), sandbox.policy.key) == 1
}

verified_once! {
    fn trusts(address: &mut Address; policy: u64) -> u32 {
        let resolvers = policy | u64::from(table::RESOLVERS);
        (address.same(&dns::DOCKER_RESOLVER) || packets::has_prefix(resolvers, address.unwrapped())).into()
    }
}

/// Docker's resolver is everyone's, and containers can share a network namespace.
#[inline(always)]
pub fn poses_as_resolver(sandbox: &Sandbox, from: &Endpoint) -> bool {
    (sandbox.policy.has(Settings::HOSTS) || from.address.same(&dns::DOCKER_RESOLVER))
        && is_resolver(sandbox, from)
}

verified_once! {
    /// Notes the query, whatever the verdict: its answer may yet come, if that is only audited.
    pub fn judge_query(exchange: &mut Exchange; skb: *mut __sk_buff, policy: u64) -> u32 {
        let lease = &mut Lease::new(policy);
        let question = dns::question(Message(skb), exchange.start, Expect::Query, &mut lease.name);
        let Some(question) = question.filter(|question| question.end <= exchange.end) else {
            return UNREADABLE.bits();
        };
        if may_note(exchange.sandbox) == 1 {
            let _ = QUERIES.insert(query_key(exchange.asker, question.id, &mut lease.name), leases::seconds(), 0);
        }
        leases::host(lease).map_or(UNLISTED, |host| host.verdict).bits()
    }
}

/// New data must be whole queries. TCP takes a refused segment for unsent, so new data always starts at a message.
#[inline(always)]
pub fn judge_segment(exchange: &mut Exchange, skb: *mut __sk_buff, sandbox: &Sandbox) -> Verdict {
    let judge = |exchange: &mut Exchange| Verdict::from_bits(judge_query(exchange, skb, sandbox.policy.key));
    // Where nothing is held back, the length may have gone ahead in a segment of its own.
    if !holds_back(sandbox)
        && let verdict = judge(exchange)
        && verdict != UNREADABLE
    {
        return verdict;
    }
    let segment_end = exchange.end;
    for _ in 0..limits::MESSAGES_PER_SEGMENT {
        let Some(length) = dns::number(Message(skb), exchange.start) else { return UNFINISHED };
        exchange.start += LENGTH_BYTES;
        exchange.end = exchange.start + u32::from(length);
        if exchange.end > segment_end {
            return if length > limits::QUERY_BYTES { UNREADABLE } else { UNFINISHED };
        }
        let verdict = judge(exchange);
        if !verdict.allows() || exchange.end == segment_end {
            return verdict;
        }
        exchange.start = exchange.end;
    }
    UNREADABLE
}

#[inline(always)]
pub fn holds_back(sandbox: &Sandbox) -> bool {
    sandbox.policy.has(Settings::LISTED_LOOKUPS) && !sandbox.policy.has(Settings::AUDIT_NETWORK)
}

/// What a policy makes of a verdict on a query.
#[inline(always)]
pub fn filtered(sandbox: &Sandbox, verdict: Verdict) -> Verdict {
    if sandbox.policy.has(Settings::LISTED_LOOKUPS) { verdict } else { PASSES }
}

pub struct Query<'a> {
    pub skb: *mut __sk_buff,
    pub exchange: &'a Exchange,
    pub server: Destination<'a>,
}

impl Target for Query<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        self.server.describe_end(record);
        record.number = record::LOOKUP;
        copy_question(&raw mut record.texts[0], self.skb, self.exchange.start + dns::HEADER_BYTES);
    }
}

verified_once! {
    fn copy_question(text: &mut Text; skb: *mut __sk_buff, start: u32) -> u32 {
        let present = Skb::<0>(skb).length().saturating_sub(start).min(dns::NAME_BYTES);
        // The verifier must see the bounds on the very register that the helper gets.
        let length = (kernel::opaque(present.wrapping_sub(1)) & 0xff) + 1;
        // SAFETY: the length is within the text, and the helper checks the packet's bounds.
        if unsafe { helper::bpf_skb_load_bytes(skb.cast(), start, text.bytes.as_mut_ptr().cast(), length) } == 0 {
            text.length = length;
        }
        0
    }
}
