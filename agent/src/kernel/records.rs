//! Reads the programs' records, and tells whether another build's can be read.

use agent_common::{
    hook::Hook,
    record::{Birth, End, Unguarded, Violation},
    rule::Fixed,
    violation::Kind,
};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub enum Record {
    Violation(Box<Violation>),
    /// An allowed act, and the arguments of an execution.
    Activity(Box<Violation>, Vec<u8>),
    Birth(Box<Birth>),
    End(End),
    Unguarded,
}

impl Record {
    pub(super) fn of_event(bytes: &[u8]) -> Option<Self> {
        Violation::read_from_bytes(bytes)
            .map(|violation| Self::Violation(Box::new(violation)))
            .or_else(|_| Birth::read_from_bytes(bytes).map(|birth| Self::Birth(Box::new(birth))))
            .or_else(|_| End::read_from_bytes(bytes).map(Self::End))
            .or_else(|_| Unguarded::read_from_bytes(bytes).map(|_| Self::Unguarded))
            .inspect_err(|_| tracing::error!("the programs sent a record of unknown size {}", bytes.len()))
            .ok()
    }

    pub(super) fn of_activity(bytes: &[u8]) -> Self {
        let mut act = Box::new(Violation::new_zeroed());
        let length = bytes.len().min(size_of::<Violation>());
        act.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
        let mut arguments = Vec::new();
        if act.hook == Hook::Executed as u8 {
            arguments.extend(bytes.iter().skip(Violation::TEXTS[0] + act.texts[0].length as usize));
        }
        Self::Activity(act, arguments)
    }

    /// In nanoseconds since boot.
    pub(super) fn time(&self) -> u64 {
        match self {
            Self::Violation(act) | Self::Activity(act, _) => act.time,
            Self::Birth(birth) => birth.time,
            Self::End(end) => end.time,
            Self::Unguarded => 0,
        }
    }
}

/// A hash of the records' layouts, and of the tables that their numbers refer to.
pub fn vocabulary() -> u64 {
    fn layout<T: FromBytes + std::fmt::Debug>() -> String {
        let offsets = Vec::from_iter((0..size_of::<T>()).map(|offset| offset as u8));
        format!("{:?}", T::read_from_bytes(&offsets).ok())
    }
    let tables = format!("{:?}", (Hook::ALL, Fixed::ALL, Kind::ALL));
    let words = [layout::<Violation>(), layout::<Birth>(), layout::<End>(), layout::<Unguarded>(), tables];
    let digest: [u8; 32] = Sha256::digest(words.concat()).into();
    let [first, ..]: [u64; 4] = zerocopy::transmute!(digest);
    first
}
