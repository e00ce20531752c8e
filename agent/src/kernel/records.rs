//! Reads the programs' records, and tells whether another build's can be read.

use agent_common::{
    hook::Hook,
    record::{Birth, End, Unguarded, Violation},
    rule::Fixed,
    violation::Kind,
};
use agent_sys::Sha256;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Act;

const VIOLATION_SIZES: [usize; 2] = [Violation::WITH_ONE_TEXT, size_of::<Violation>()];

pub enum Record {
    Violation(Box<Violation>),
    Activity(Act),
    Birth(Box<Birth>),
    End(End),
    Unguarded,
}

impl Record {
    pub(super) fn of_event(bytes: &[u8]) -> Option<Self> {
        if VIOLATION_SIZES.contains(&bytes.len()) {
            let mut violation = Box::new(Violation::new_zeroed());
            violation.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
            return Some(Self::Violation(violation));
        }
        Birth::read_from_bytes(bytes)
            .map(|birth| Self::Birth(Box::new(birth)))
            .or_else(|_| End::read_from_bytes(bytes).map(Self::End))
            .or_else(|_| Unguarded::read_from_bytes(bytes).map(|_| Self::Unguarded))
            .inspect_err(|_| tracing::error!("the programs sent a record of unknown size {}", bytes.len()))
            .ok()
    }

    /// In nanoseconds since boot.
    pub(super) fn time(&self) -> u64 {
        match self {
            Self::Violation(act) => act.time,
            Self::Activity(act) => act.time(),
            Self::Birth(birth) => birth.time,
            Self::End(end) => end.time,
            Self::Unguarded => 0,
        }
    }
}

/// A hash of the records' layouts and sizes, and of the tables that their numbers refer to.
pub fn vocabulary() -> u64 {
    fn layout<T: FromBytes + std::fmt::Debug>() -> String {
        let offsets = Vec::from_iter((0..size_of::<T>()).map(|offset| offset as u8));
        format!("{:?}", T::read_from_bytes(&offsets).ok())
    }
    let tables = format!("{:?}", (Hook::ALL, Fixed::ALL, Kind::ALL, VIOLATION_SIZES));
    let words = [layout::<Violation>(), layout::<Birth>(), layout::<End>(), layout::<Unguarded>(), tables];
    let digest = Sha256::digest(words.concat());
    let [first, ..]: [u64; 4] = zerocopy::transmute!(digest);
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_is_read_with_one_text_or_two_and_at_no_other_size() {
        let ends_of_texts = |length: usize| match Record::of_event(&vec![7; length])? {
            Record::Violation(violation) => Some(violation.texts.map(|text| text.bytes.last().copied())),
            _ => panic!("{length} bytes are read as another record"),
        };
        assert_eq!(ends_of_texts(size_of::<Violation>()), Some([Some(7), Some(7)]));
        assert_eq!(ends_of_texts(Violation::WITH_ONE_TEXT), Some([Some(7), Some(0)]));
        assert_eq!(ends_of_texts(Violation::WITH_ONE_TEXT + 8), None);
    }
}
