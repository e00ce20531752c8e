//! Reads the little of DNS that rules by name need: a message's one question, and an answer's addresses.
//!
//! Offsets count from the start of the packet, and `MALFORMED` stands for none.

use zerocopy::FromBytes;

use crate::{hosts::HostName, network::Address, plain};

pub const PORT: u16 = 53;
/// A NAT rule in the container moves its port 53 to a random one, which a workload can also use directly.
pub const DOCKER_RESOLVER: Address = Address::v4(0x7f00_000b_u32.to_be());
pub const HEADER_BYTES: u32 = 12;
pub const NAME_BYTES: u32 = 255;
pub const MALFORMED: u32 = 0;

const LABELS: u32 = 128;
const LABEL_BYTES: u8 = 63;
const COMPRESSED: u8 = 0xc0;
const TYPE_AND_CLASS_BYTES: u32 = 4;
const RECORD_HEADER_BYTES: u32 = 10;
const INTERNET: u16 = 1;
const A: u16 = 1;
const AAAA: u16 = 28;

const IS_ANSWER: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const FAILURE: u16 = 0x000f;
/// EDNS, and a signature.
const EXTRA_RECORDS: u16 = 2;

pub trait Wire: Copy {
    fn load<T: FromBytes>(self, offset: u32) -> Option<T>;

    /// The programs make functions of these two, so that each is verified once.
    #[inline(always)]
    fn name_end(self, start: u32) -> u32 {
        name_end(self, start)
    }

    #[inline(always)]
    fn read_character(self, name: &mut HostName, start: u32, length: u32, place: Place) -> Place {
        read_character(self, name, start, length, place)
    }
}

impl Wire for &[u8] {
    fn load<T: FromBytes>(self, offset: u32) -> Option<T> {
        Some(T::read_from_prefix(self.get(offset as usize..)?).ok()?.0)
    }
}

#[inline(always)]
pub fn number(wire: impl Wire, offset: u32) -> Option<u16> {
    wire.load(offset).map(u16::from_be)
}

/// A pointer to another name ends this one, and is not followed.
#[inline(always)]
pub fn name_end(wire: impl Wire, start: u32) -> u32 {
    let mut at = start;
    for _ in 0..LABELS {
        match wire.load(at) {
            Some(0) => return at + 1,
            Some(length @ 1..=LABEL_BYTES) => at += 1 + u32::from(length),
            Some(COMPRESSED..) => return at + 2,
            _ => break,
        }
    }
    MALFORMED
}

/// How far into a name the next byte and the next label are. It fits one register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(pub u32);

impl Place {
    const START: Self = Self(0);
    const END: Self = Self(u32::MAX - 1);
    const NOWHERE: Self = Self(u32::MAX);
}

/// It fails for what no host is called: a dot inside a label, for one, would pass for the border of two.
#[inline(always)]
pub fn read_character(wire: impl Wire, name: &mut HostName, start: u32, length: u32, place: Place) -> Place {
    let (at, next_label) = (place.0 & 0xffff, place.0 >> 16);
    let (character, next_label) = match wire.load(start + at) {
        _ if at == length => return Place::END,
        Some(bytes @ 1..=LABEL_BYTES) if at == next_label => {
            (if at == 0 { 0 } else { b'.' }, at + 1 + u32::from(bytes))
        }
        Some(byte) if at != next_label && HostName::allows(byte) => (byte.to_ascii_lowercase(), next_label),
        _ => return Place::NOWHERE,
    };
    name.set(length.wrapping_sub(at + 1), character);
    Place(next_label << 16 | (at + 1))
}

/// Returns where it ends. `name` must be empty.
#[inline(always)]
pub fn read_name(wire: impl Wire, name: &mut HostName, start: u32) -> u32 {
    let end = wire.name_end(start);
    // Without the zero that ends it.
    let length = end.wrapping_sub(start).wrapping_sub(1);
    let mut place = if (1..NAME_BYTES).contains(&length) { Place::START } else { return MALFORMED };
    for _ in 0..NAME_BYTES {
        place = wire.read_character(name, start, length, place);
        if place.0 >= Place::END.0 {
            break;
        }
    }
    if place == Place::END { end } else { MALFORMED }
}

plain! {
    pub struct Question {
        /// Where the records start.
        pub end: u32,
        pub id: u16,
        pub answers: u16,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    Query,
    /// One that reports no failure.
    Answer,
}

/// `None` unless the message at `start` is an ordinary one, about one host.
#[inline(always)]
pub fn question(wire: impl Wire, start: u32, expected: Expect, name: &mut HostName) -> Option<Question> {
    let header: [u16; 6] = wire.load(start)?;
    let [id, flags, questions, answers, authorities, extras] = header.map(u16::from_be);
    let is_expected = match expected {
        Expect::Query => {
            flags & (IS_ANSWER | OPCODE) == 0 && answers | authorities == 0 && extras <= EXTRA_RECORDS
        }
        Expect::Answer => flags & (IS_ANSWER | OPCODE | FAILURE) == IS_ANSWER,
    };
    if !is_expected || questions != 1 {
        return None;
    }
    let end = read_name(wire, name, start + HEADER_BYTES);
    (end != MALFORMED).then_some(Question { end: end + TYPE_AND_CLASS_BYTES, id, answers })
}

plain! {
    pub struct Record {
        pub end: u32,
        pub seconds_to_live: u32,
        /// 0 for an alias, and every other type.
        pub has_address: u32,
        pub address: Address,
    }
}

impl Record {
    pub const NONE: Self =
        Self { end: MALFORMED, seconds_to_live: 0, has_address: 0, address: Address { words: [0; 4] } };

    /// Becomes the record that starts at its end.
    #[inline(always)]
    pub fn advance(&mut self, wire: impl Wire) -> Option<()> {
        let header = Some(wire.name_end(self.end)).filter(|&end| end != MALFORMED)?;
        let [kind, class, life_high, life_low, length] = wire.load::<[u16; 5]>(header)?.map(u16::from_be);
        let data = header + RECORD_HEADER_BYTES;
        (self.end, self.has_address) = (data + u32::from(length), 1);
        self.seconds_to_live = u32::from(life_high) << 16 | u32::from(life_low);
        match (kind, class, length) {
            (A, INTERNET, 4) => self.address = Address::v4(wire.load(data)?),
            (AAAA, INTERNET, 16) => self.address = wire.load(data)?,
            _ => self.has_address = 0,
        }
        Some(())
    }
}

/// The labels at the start of `bytes`, whatever they hold, for showing a query that was refused.
pub fn labels(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::from_fn(move || {
        let (&length, rest) = bytes.split_first().filter(|(length, _)| (1..=LABEL_BYTES).contains(length))?;
        let label;
        (label, bytes) = rest.split_at(rest.len().min(length.into()));
        Some(label)
    })
}
