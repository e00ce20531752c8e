//! The record of an allowed act: a `Violation` that is cut off behind its last name. These come by the
//! thousand, so the fields that sort them are read where they lie.

use std::mem::offset_of;

use agent_common::{
    hook::Hook,
    record::{Process, Text, Violation},
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub struct Activity(Vec<u8>);

/// The components of a path, as a `Text` has them, wherever that lies.
#[derive(Clone, Copy)]
pub struct Components<'a> {
    pub bytes: &'a [u8],
    pub is_partial: bool,
    pub is_served: bool,
}

impl<'a> From<&'a Text> for Components<'a> {
    fn from(text: &'a Text) -> Self {
        let bytes = &text.bytes[..Text::CAPACITY.min(text.length as usize)];
        Self { bytes, is_partial: text.partial != 0, is_served: text.served != 0 }
    }
}

impl Activity {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    /// Shorter than asked for, if the record ends before.
    fn bytes(&self, start: usize, length: usize) -> &[u8] {
        let rest = self.0.get(start..).unwrap_or_default();
        &rest[..length.min(rest.len())]
    }

    fn field<T: FromBytes>(&self, offset: usize) -> T {
        T::read_from_bytes(self.bytes(offset, size_of::<T>())).unwrap_or_else(|_| T::new_zeroed())
    }

    pub fn time(&self) -> u64 {
        self.field(offset_of!(Violation, header.time))
    }

    pub fn sandbox(&self) -> u64 {
        self.field(offset_of!(Violation, sandbox))
    }

    pub fn hook(&self) -> Option<Hook> {
        Hook::from_index(self.field(offset_of!(Violation, hook)))
    }

    pub fn process(&self) -> Process {
        self.field(offset_of!(Violation, process))
    }

    /// The policy's key, and the verdict with its rule.
    pub fn grounds(&self) -> (u64, u32) {
        (self.field(offset_of!(Violation, policy)), self.field(offset_of!(Violation, verdict)))
    }

    pub fn components(&self, index: usize) -> Components<'_> {
        let text = offset_of!(Violation, texts) + index * size_of::<Text>();
        let length = self.field::<u32>(text + offset_of!(Text, length)) as usize;
        Components {
            bytes: self.bytes(Violation::TEXTS[index], length.min(Text::CAPACITY)),
            is_partial: self.field::<u16>(text + offset_of!(Text, partial)) != 0,
            is_served: self.field::<u16>(text + offset_of!(Text, served)) != 0,
        }
    }

    /// Those of an execution.
    pub fn arguments(&self) -> &[u8] {
        self.bytes(Violation::TEXTS[0] + self.components(0).bytes.len(), usize::MAX)
    }

    pub fn whole(&self) -> Violation {
        let (mut whole, bytes) = (Violation::new_zeroed(), self.bytes(0, size_of::<Violation>()));
        whole.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        whole
    }
}
