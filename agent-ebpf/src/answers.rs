//! Learns from a resolver's answer on its way in, before the program can read it.

use agent_common::{
    dns::{self, Expect, MALFORMED, Question, Record},
    leases::Lease,
    limits,
    rule::NO_RULE,
    sandbox::Settings,
};
use aya_ebpf::bindings::__sk_buff;

use crate::{
    leases,
    lookups::{Exchange, LENGTH_BYTES, Message, query_key},
    maps::{ANSWER_STREAMS, QUERIES, Shared},
    packets::TcpHeader,
    sandbox::Sandbox,
    shares::may_note,
};

/// An answer, and what it may do.
#[repr(C)]
pub struct Delivery {
    pub exchange: Exchange,
    policy: u64,
    pub opens: u32,
    is_doubtful: u32,
}

impl Delivery {
    #[inline(always)]
    pub fn new(sandbox: &Sandbox, exchange: Exchange, is_on_loopback: bool) -> Self {
        Self {
            exchange,
            policy: sandbox.policy.key,
            opens: sandbox.policy.has(Settings::HOSTS).into(),
            is_doubtful: (is_on_loopback && sandbox.policy.has(Settings::AUDIT_NETWORK)).into(),
        }
    }
}

/// Sequence numbers in a TCP stream of answers. A segment may start anywhere, also in bytes that the sandbox chose.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Framing {
    latest_message: u32,
    next_length: u32,
}

#[inline(always)]
pub fn learn_segment(delivery: &mut Delivery, skb: *mut __sk_buff, header: &TcpHeader) {
    let Exchange { sandbox, asker, start, end } = delivery.exchange;
    let opens = header.flags & TcpHeader::SYN != 0;
    let first = header.sequence.wrapping_add(opens.into());
    if opens && may_note(sandbox) == 1 {
        // A failure costs the stream's answers, and never opens anything.
        let _ =
            ANSWER_STREAMS.insert(asker, Framing { latest_message: header.sequence, next_length: first }, 0);
    }
    let Some(framing) = Shared::in_lru(&ANSWER_STREAMS, &asker) else { return };
    let offset =
        |sequence: u32| Some(sequence.wrapping_sub(first)).filter(|&ahead| ahead < end.saturating_sub(start));
    for _ in 0..limits::MESSAGES_PER_SEGMENT {
        let Framing { latest_message, next_length } = framing.get();
        if let Some(ahead) = offset(latest_message) {
            delivery.exchange.start = start + ahead;
            learn_answer(delivery, skb);
        }
        let Some(length) = offset(next_length).and_then(|ahead| dns::number(Message(skb), start + ahead))
        else {
            break;
        };
        let latest_message = next_length.wrapping_add(LENGTH_BYTES);
        framing.change(|framing| {
            *framing = Framing { latest_message, next_length: latest_message.wrapping_add(length.into()) }
        });
    }
}

verified_once! {
    /// Credits each address to the name that was asked for, so aliases need no following.
    pub fn learn_answer(delivery: &mut Delivery; skb: *mut __sk_buff) -> u32 {
        let mut question = Question { end: MALFORMED, id: 0, answers: 0 };
        if was_asked(&raw mut delivery.exchange, &raw mut question, skb) != 1 {
            return 0;
        }
        let mut record = Record { end: question.end, ..Record::NONE };
        for index in 0..limits::RECORDS_PER_ANSWER {
            if index == question.answers || read_next(&raw mut record, skb) != 1 {
                break;
            }
            learn_address(delivery, &raw mut record, skb);
        }
        0
    }
}

verified_once! {
    fn was_asked(exchange: &mut Exchange, question: &mut Question; skb: *mut __sk_buff) -> u32 {
        let lease = &mut Lease::new(0);
        let Some(found) = dns::question(Message(skb), exchange.start, Expect::Answer, &mut lease.name) else { return 0 };
        *question = found;
        // SAFETY: the value is one word, read at once.
        let asked_at = unsafe { QUERIES.get(query_key(exchange.asker, found.id, &mut lease.name)) }.copied();
        asked_at.is_some_and(|asked_at| leases::seconds() <= asked_at + limits::QUERY_SECONDS).into()
    }
}

verified_once! {
    fn read_next(record: &mut Record; skb: *mut __sk_buff) -> u32 {
        record.advance(Message(skb)).is_some().into()
    }
}

verified_once! {
    /// It reads the name again, as the stack has no room for it twice.
    fn learn_address(delivery: &mut Delivery, record: &mut Record; skb: *mut __sk_buff) -> u32 {
        if record.has_address == 0 {
            return 0;
        }
        let lease = &mut Lease::new(delivery.policy);
        if dns::read_name(Message(skb), &mut lease.name, delivery.exchange.start + dns::HEADER_BYTES) == MALFORMED {
            return 0;
        }
        if delivery.opens == 0 {
            leases::hint(lease, delivery.exchange.sandbox, record.address);
        } else {
            lease.rule = leases::host(lease).map_or(NO_RULE, |host| host.verdict.rule());
            lease.is_doubtful = delivery.is_doubtful as u16;
            leases::grant(lease, delivery.exchange.sandbox, record.address, record.seconds_to_live);
        }
        0
    }
}
