//! What differs between processor architectures.

mod x86_64;

pub use self::x86_64::syscall_number;
