//! Checks the TLS SNI or the HTTP `Host` of a connection that a host rule allowed, as other sites may share
//! the host's address.
//!
//! Segments pass while the parser reads them. The one that completes a name that is not allowed is dropped,
//! and so is all that follows.

use agent_common::{
    dns_cache::DnsCacheEntry,
    hosts::{self, HostName, table},
    network::{Endpoint, TCP},
    record::{Text, Violation},
    rule::{Fixed, NO_RULE, Verdict},
    sandbox::Settings,
    server_name::{self, Parser, QUIC_INITIAL_BYTES, Step},
    violation::Kind,
};
use aya_ebpf::bindings::__sk_buff;

use super::{proxy, targets::Destination, verdicts::with_host_rules};
use crate::{
    dns::cache,
    events::targets::Target,
    kernel,
    maps::Handshake,
    packet::{
        routes::evaluate_in_table,
        skb::{Skb, TcpHeader},
    },
    sandbox::Sandbox,
};

/// This and `OUT_OF_ORDER` are not final: the parser needs more data, or needs an earlier segment to be sent
/// again.
pub const PENDING: Verdict = Verdict::allow(NO_RULE);
pub const OUT_OF_ORDER: Verdict = Verdict::from_bits(u32::MAX);
pub const PASSED: Verdict = Verdict::allow(Fixed::ByName.id());
const NOT_ALLOWED: Verdict = Verdict::refuse(Kind::Unlisted, Fixed::UnlistedServerName.id());
const UNNAMED: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::NoServerName.id());
pub const UNREADABLE: Verdict = Verdict::refuse(Kind::NetworkOther, Fixed::UnreadableServerName.id());
pub const QUIC: Verdict = Verdict::refuse(Kind::NetworkNoise, Fixed::Quic.id());

pub const UNCHECKED: u32 = 0;
/// Only a host rule allows the connection, so it must name a host that the policy allows at that address.
pub const BY_NAME: u32 = 1;
/// An address rule allows the connection, but not to a host that must be reached through the proxy.
const BY_ADDRESS: u32 = 2;

// SAFETY: it holds only numbers.
pub static NEW_HANDSHAKE: Handshake = unsafe { core::mem::zeroed() };

/// A TCP segment or a datagram on its way out.
#[repr(C)]
pub struct Segment {
    pub to: Endpoint,
    /// Where its data starts in the packet.
    pub start: u32,
    /// The sequence number of its first byte of data.
    pub sequence: u32,
    pub flags: u32,
}

impl Segment {
    /// Takes the offset of the TCP or UDP header.
    #[inline(always)]
    pub fn new(skb: *mut __sk_buff, transport: u32, to: Endpoint) -> Self {
        const UDP_HEADER_BYTES: u32 = 8;
        if to.protocol != TCP.into() {
            return Self { to, start: transport + UDP_HEADER_BYTES, sequence: 0, flags: 0 };
        }
        let TcpHeader { sequence, bytes, flags } = Skb::<0>(skb).tcp_header(transport);
        Self {
            to,
            start: transport + bytes,
            sequence: sequence.wrapping_add((flags & TcpHeader::SYN != 0).into()),
            flags,
        }
    }

    #[inline(always)]
    pub fn opens(&self) -> bool {
        self.flags & (TcpHeader::SYN | TcpHeader::ACK) == TcpHeader::SYN
    }
}

/// Which check a destination that has just been allowed needs. A DNS cache entry may expire at any moment, so
/// in doubt it is `BY_NAME`.
#[inline(always)]
pub fn check_for(sandbox: &Sandbox, to: &Endpoint) -> u32 {
    let by_address = evaluate_in_table(sandbox.policy.key, to);
    let has_proxy = sandbox.policy.has(Settings::PROXY);
    if has_proxy && proxy::listens_at(to) {
        return UNCHECKED;
    }
    // The address of a name in /etc/hosts is in the policy's own table.
    if by_address.rule() == Fixed::ByName.id() {
        return BY_NAME;
    }
    if by_address.allows() {
        return if has_proxy { BY_ADDRESS } else { UNCHECKED };
    }
    // The sandbox's own servers need no rule, and an audited refusal has been reported already.
    let needs_no_name = to.address.is_loopback() || sandbox.policy.has(Settings::AUDIT_NETWORK);
    if needs_no_name && !with_host_rules(sandbox, to, by_address, || 0).allows() {
        UNCHECKED
    } else {
        BY_NAME
    }
}

global_function! {
    /// Resets the check at a SYN, as a socket can connect again. A retransmitted SYN changes nothing.
    pub fn begin_handshake(handshake: &mut Handshake, segment: &mut Segment; check: u32) -> u32 {
        if handshake.check != check || handshake.first_sequence != segment.sequence {
            let words = core::ptr::from_mut(handshake).cast::<u32>();
            // SAFETY: it holds only numbers. Volatile, as the programs have no `memset`.
            (0..size_of::<Handshake>() / 4).for_each(|index| unsafe { words.add(index).write_volatile(0) });
            (handshake.check, handshake.first_sequence, handshake.next_sequence) = (check, segment.sequence, segment.sequence);
            handshake.parser.is_on_web_port = server_name::is_web_port(segment.to.port).into();
            handshake.verdict = if check == UNCHECKED { PASSED } else { PENDING };
        }
        0
    }
}

/// The bytes of a segment that are still to be read.
struct Cursor {
    skb: *mut __sk_buff,
    offset: u32,
    end: u32,
    /// Fed after the last byte, if the stream ends there.
    line_breaks: u32,
    step: u32,
}

global_function! {
    /// Reads the bytes that are new, and gives the connection's verdict.
    pub fn read_segment(handshake: &mut Handshake, segment: &mut Segment, policy: &mut Settings; skb: *mut __sk_buff) -> u32 {
        /// The most names in one segment. A request has two if its target is a URL, and more if it repeats
        /// `Host`.
        const NAMES: u32 = 4;
        let (end, read_before) = (Skb::<0>(skb).length(), handshake.next_sequence.wrapping_sub(segment.sequence));
        let (length, ends) = (end.saturating_sub(segment.start), segment.flags & TcpHeader::FIN != 0);
        if handshake.verdict != PENDING {
            return handshake.verdict.bits();
        }
        if read_before.cast_signed() < 0 && (length != 0 || ends) {
            return OUT_OF_ORDER.bits();
        }
        if read_before > length || (read_before == length && !ends) {
            return PENDING.bits();
        }
        handshake.next_sequence = segment.sequence.wrapping_add(length);
        // What is checked must be what the server reads.
        let may_differ = segment.flags & TcpHeader::URGENT != 0 || kernel::shares_pages(kernel::address_of(skb));
        let cursor = Cursor { skb, offset: segment.start + read_before, end, line_breaks: if ends { 2 } else { 0 }, step: 0 };
        let state = &mut (cursor, handshake);
        let mut verdict = UNREADABLE;
        for _ in 0..if may_differ { 0 } else { NAMES + 1 } {
            kernel::bounded_loop(1 << 20, state, |(cursor, handshake)| read_byte(cursor, handshake));
            verdict = match state.0.step {
                step if step == Step::More as u32 => PENDING,
                step if step == Step::Done as u32 => PASSED,
                step if step == Step::Unnamed as u32 => UNNAMED,
                step if step == Step::Name as u32 => {
                    let by_name = evaluate_server_name(state.1, policy.key, &segment.to);
                    if by_name.allows() || (state.1.check == BY_ADDRESS && by_name == NOT_ALLOWED) {
                        continue;
                    }
                    by_name
                }
                _ => UNREADABLE,
            };
            break;
        }
        state.1.verdict = if state.1.check == BY_ADDRESS && verdict != PENDING { hosts::combined(PASSED, verdict) } else { verdict };
        state.1.verdict.bits()
    }
}

/// The verdict of the host rules on the name that the parser has read.
#[inline(always)]
pub fn evaluate_server_name(handshake: &mut Handshake, policy: u64, to: &Endpoint) -> Verdict {
    let of_host = table_of_server_name(handshake, policy);
    hosts::verdict(policy, of_host, |table| evaluate_in_table(table, to)).unwrap_or(NOT_ALLOWED)
}

/// Returns whether there is more to read before anything is to be checked.
#[inline(always)]
fn read_byte(cursor: &mut Cursor, handshake: &mut Handshake) -> bool {
    cursor.step = Step::More as u32;
    cursor.offset += skip_bytes(&raw mut handshake.parser, cursor.end.saturating_sub(cursor.offset));
    let byte = if cursor.offset < cursor.end {
        cursor.offset += 1;
        Skb::<0>(cursor.skb).load::<u8>(cursor.offset - 1)
    } else if cursor.line_breaks != 0 && handshake.parser.awaits_line_break() {
        cursor.line_breaks -= 1;
        Some(b'\n')
    } else {
        return false;
    };
    cursor.step =
        byte.map_or(Step::Malformed as u32, |byte| feed_byte(&raw mut handshake.parser, byte.into()));
    cursor.step == Step::More as u32
}

global_function! {
    fn skip_bytes(parser: &mut Parser; available: u32) -> u32 {
        parser.skip(available)
    }
}

global_function! {
    fn feed_byte(parser: &mut Parser; byte: u32) -> u32 {
        parser.feed(byte as u8) as u32
    }
}

global_function! {
    fn server_name_byte(parser: &mut Parser; index: u32) -> u32 {
        parser.name_byte(index).into()
    }
}

global_function! {
    fn copy_server_name(handshake: &mut Handshake, name: &mut HostName;) -> u32 {
        for (index, byte) in name.bytes.iter_mut().enumerate() {
            *byte = server_name_byte(&raw mut handshake.parser, index as u32) as u8;
        }
        0
    }
}

global_function! {
    fn table_of_server_name(handshake: &mut Handshake; policy: u64) -> u32 {
        let entry = &mut DnsCacheEntry::new(policy);
        copy_server_name(handshake, &raw mut entry.name);
        cache::host_rule(entry).map_or(table::NONE, |host| host.table)
    }
}

/// Whether a datagram could open a QUIC connection: it looks like that, or what the server reads may differ
/// from what it shows.
#[inline(always)]
pub fn may_be_quic(skb: *mut __sk_buff, segment: &Segment) -> bool {
    let skb = Skb::<0>(skb);
    skb.is_gso()
        || kernel::shares_pages(kernel::address_of(skb.0))
        || skb.load(segment.start).is_some_and(server_name::is_quic)
}

#[inline(always)]
pub fn is_long_enough_for_quic(skb: *mut __sk_buff) -> bool {
    Skb::<0>(skb).length() >= QUIC_INITIAL_BYTES
}

/// A refused connection, with the name that it asked for, or else the one that resolved to its address.
pub struct Server<'a> {
    pub destination: Destination<'a>,
    /// Null if the connection has no handshake state.
    pub handshake: *mut Handshake,
}

impl Target for Server<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        self.destination.describe(record);
        if record.verdict == NOT_ALLOWED || record.verdict.rule() == Fixed::OnlyByProxy.id() {
            write_server_name(self.handshake, &raw mut record.texts[0]);
        }
    }
}

global_function! {
    fn write_server_name(handshake: &mut Handshake, text: &mut Text;) -> u32 {
        text.length = size_of::<HostName>() as u32;
        copy_server_name(handshake, text.bytes.as_mut_ptr().cast())
    }
}
