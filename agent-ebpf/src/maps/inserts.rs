//! Counts the inserts that a map had no space or no memory for.

use agent_common::sandbox::FillableMap;

use super::{definitions::FAILED_INSERTS, shared::Shared};
use crate::kernel::EEXIST;

/// Takes the outcome of an insert, and returns whether the map has the key now.
#[inline(always)]
pub fn counting_failure(map: FillableMap, outcome: Result<(), i32>) -> bool {
    let has_key = matches!(outcome, Ok(()) | Err(EEXIST));
    if !has_key && let Some(failures) = Shared::in_array(&FAILED_INSERTS, map as u32) {
        failures.add(1);
    }
    has_key
}
