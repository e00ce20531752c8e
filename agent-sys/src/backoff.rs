//! Exponential backoff.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(30);

/// The wait after this many failures in a row. Jitter takes up to a quarter off, so that a fleet does not retry all at once.
pub fn backoff(failures: u32) -> Duration {
    let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
    let full = FIRST.saturating_mul(2_u32.saturating_pow(doublings)).min(LONGEST);
    let jitter = (RandomState::new().hash_one(failures) % 250) as u32;
    full - full / 1000 * jitter
}
