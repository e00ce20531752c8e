//! The error numbers that hooks return.

pub const EPERM: i32 = -1;
pub const EAGAIN: i32 = -11;
pub const EACCES: i32 = -13;
pub const EEXIST: i32 = -17;
