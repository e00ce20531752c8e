//! The BPF maps, the types that they store, and access to values that CPUs share.

mod definitions;
mod inserts;
pub mod ring_buffer;
mod seqlock;
pub mod shared;
mod values;

pub use self::{definitions::*, inserts::*, seqlock::*, shared::*, values::*};
