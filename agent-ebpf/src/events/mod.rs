//! Counts violations, and writes the records of violations and of allowed activity to the ring buffers.

pub mod activity;
mod counters;
mod dropped;
mod header;
pub mod paths;
pub mod targets;
pub mod violations;
