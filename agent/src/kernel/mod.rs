//! Everything that touches BPF: loading, pinning, maps and the ring buffer. Only this imports aya.

mod act;
mod btf;
mod devices;
mod layouts;
mod loader;
mod maps;
mod migration;
mod object;
mod pins;
mod records;
mod requirements;
mod stream;
mod succession;

use std::error::Error as StdError;

pub use self::{
    act::{Act, Names},
    devices::{DEVICE_HOOKS, detach_from_device},
    loader::Loader,
    maps::Maps,
    object::object_id,
    pins::{Pins, ProgramSet},
    records::{Record, vocabulary},
    requirements::{Missing, Requirement},
    stream::Stream,
    succession::Leftovers,
};
use agent_sys::FileError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("this kernel is not supported: {0}. Paddock needs x86-64 Linux 6.1 or later")]
    Unsupported(String),
    #[error("the kernel refused the program `{program}`: {cause}{}", log.as_deref().unwrap_or_default())]
    Refused { program: &'static str, cause: String, log: Option<String> },
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: String },
}

/// Names the step that failed. aya's errors keep their detail in their sources.
trait During<T> {
    fn during(self, step: impl ToString) -> Result<T, Error>;
}

impl<T, E: StdError> During<T> for Result<T, E> {
    fn during(self, step: impl ToString) -> Result<T, Error> {
        self.map_err(|error| Error::Step { step: step.to_string(), cause: causes(&error) })
    }
}

fn causes(error: &dyn StdError) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Lets aya copy a type that zerocopy has checked.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(T);

#[expect(unsafe_code, reason = "aya's trait can be implemented nowhere else")]
// SAFETY: the two bounds say that every byte of `T` is initialised, and that any bytes are a `T`.
unsafe impl<T: zerocopy::FromBytes + zerocopy::IntoBytes + Copy + 'static> aya::Pod for Plain<T> {}
