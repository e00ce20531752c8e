//! The records that the BPF programs send through ring buffers, and the counts of those that they dropped.

mod activity;
mod migration;
mod ring_buffers;

use std::task::{Context, Poll};

use agent_common::record::{self, Dropped, End, Header, NewCgroup, Tag, Violation};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub use self::{
    activity::{Activity, Components},
    ring_buffers::{Backlog, RingBuffers},
};
use crate::Result;

pub enum Record {
    Violation(Box<Violation>),
    Activity(Activity),
    NewCgroup(Box<NewCgroup>),
    End(End),
    /// gVisor has its network devices, and is waiting for their tc filters.
    NeedsFilters,
    /// A sandbox has asked for the transparent proxy.
    NeedsListener,
}

/// Counts of the records, left by earlier programs, that this build cannot parse.
#[derive(Clone, Copy)]
pub struct Unreadable {
    /// In nanoseconds since boot.
    pub since: u64,
    pub violations: u64,
    pub activity: u64,
}

pub trait Records {
    /// Takes the oldest pending record.
    fn next(&mut self) -> Option<Record>;
    /// Ready once there may be new records. The caller must then read until `next` returns `None`. A small amount of
    /// activity causes no wakeup, so the caller must also read periodically.
    fn poll_changed(&mut self, context: &mut Context<'_>) -> Poll<()>;
    /// Takes the counts of events dropped since the last call, for one sandbox or for all.
    fn take_dropped(&mut self, only: Option<u64>) -> Result<Vec<(u64, Dropped)>>;
    fn unreadable(&self) -> Option<Unreadable>;
}

/// The record's tag, or `None` for a record of another version.
fn tag(bytes: &[u8]) -> Option<Tag> {
    let (header, _) = Header::read_from_prefix(bytes).ok()?;
    Tag::from_index(header.tag).filter(|_| header.version == record::VERSION)
}

impl Record {
    fn parse(bytes: &[u8]) -> Option<Self> {
        Some(match tag(bytes)? {
            Tag::Violation => {
                // Most records are truncated before their second text.
                let mut violation = Box::new(Violation::new_zeroed());
                violation.as_mut_bytes().get_mut(..bytes.len())?.copy_from_slice(bytes);
                Self::Violation(violation)
            }
            Tag::Activity => Self::Activity(Activity::new(bytes)),
            Tag::NewCgroup => Self::NewCgroup(Box::new(NewCgroup::read_from_bytes(bytes).ok()?)),
            Tag::End => Self::End(End::read_from_bytes(bytes).ok()?),
            Tag::NeedsFilters => Self::NeedsFilters,
            Tag::NeedsListener => Self::NeedsListener,
        })
    }

    /// In nanoseconds since boot.
    fn time(&self) -> u64 {
        match self {
            Self::Violation(violation) => violation.header.time,
            Self::Activity(activity) => activity.time(),
            Self::NewCgroup(created) => created.header.time,
            Self::End(end) => end.header.time,
            Self::NeedsFilters | Self::NeedsListener => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use agent_common::{hook::Hook, rule::Fixed, violation::Kind};

    use super::*;

    fn record(tag: u8, version: u16, length: usize) -> Vec<u8> {
        let mut bytes = vec![7; length];
        Header { tag, version, ..Header::new_zeroed() }.write_to_prefix(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn the_tag_distinguishes_records_of_equal_size_and_other_versions_are_rejected() {
        let parse = |tag, version| Record::parse(&record(tag, version, size_of::<NewCgroup>()));
        assert!(matches!(parse(Tag::NewCgroup as u8, record::VERSION), Some(Record::NewCgroup(_))));
        assert!(matches!(parse(Tag::Activity as u8, record::VERSION), Some(Record::Activity(_))));
        assert!(parse(Tag::NewCgroup as u8, record::VERSION + 1).is_none());
        assert!(parse(Tag::COUNT as u8, record::VERSION).is_none());
    }

    #[test]
    fn a_violation_is_read_with_one_text_or_two() {
        let ends_of_texts =
            |length| match Record::parse(&record(Tag::Violation as u8, record::VERSION, length))? {
                Record::Violation(violation) => Some(violation.texts.map(|text| text.bytes.last().copied())),
                _ => panic!("{length} bytes are read as another record"),
            };
        assert_eq!(ends_of_texts(size_of::<Violation>()), Some([Some(7), Some(7)]));
        assert_eq!(ends_of_texts(Violation::WITH_ONE_TEXT), Some([Some(7), Some(0)]));
        assert_eq!(ends_of_texts(size_of::<Violation>() + 8), None);
    }

    /// The next build reads this build's pending records. Only append to these tables, or change `record::VERSION`.
    #[test]
    fn this_version_keeps_its_layouts_and_the_positions_in_its_tables() {
        let positions =
            [Hook::ForkTracepoint as usize, Fixed::SetIdProgram as usize, Kind::NetworkNoise as usize];
        let layouts = [
            offset_of!(Violation, verdict),
            Violation::TEXTS[1],
            offset_of!(NewCgroup, path),
            size_of::<End>(),
        ];
        assert_eq!((record::VERSION, positions, layouts), (1, [67, 58, 21], [96, 1224, 104, 88]));
    }
}
