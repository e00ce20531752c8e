//! How long to wait before the next try.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(5);

/// It doubles, less up to a quarter by chance, so that a fleet does not come back all at once.
pub fn pause(failures: u32, retry_after: Option<Duration>) -> Duration {
    let full = FIRST.saturating_mul(2_u32.saturating_pow(failures - 1)).min(LONGEST_BACK_OFF);
    let chance = (RandomState::new().hash_one(failures) % 250) as u32;
    (full - full / 1000 * chance).max(retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER))
}
