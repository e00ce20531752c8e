//! Counts one sandbox's violations towards one rule of `respond`. Times are in nanoseconds since boot.

use std::collections::VecDeque;

use crate::policy::Response;

/// Violations this close, as a part of the window, are kept as one. So a count of any size takes little memory.
const SLICES: u64 = 100;

#[derive(Default)]
pub struct Tripwire {
    /// When each slice began, and its count.
    slices: VecDeque<(u64, u64)>,
}

impl Tripwire {
    /// Returns whether that sets the rule off, and then begins anew.
    pub fn add(&mut self, rule: &Response, time: u64, count: u64) -> bool {
        let window = rule.within.as_nanos() as u64;
        self.slices.retain(|&(began, _)| time < began + window);
        match self.slices.back_mut() {
            Some((began, sum)) if time < *began + window / SLICES => *sum += count,
            _ => self.slices.push_back((time, count)),
        }
        let is_tripped = self.slices.iter().map(|&(_, count)| count).sum::<u64>() >= rule.count;
        if is_tripped {
            self.slices.clear();
        }
        is_tripped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which three in a minute set it off.
    fn trips(seconds: &[u64]) -> Vec<u64> {
        let rule = r#"{ "action": "freeze", "count": 3, "within": { "secs": 60, "nanos": 0 }, "source": "",
            "position": { "line": 1, "column": 1 }, "when": { "control": [], "reason": [], "severity": [], "action": [] } }"#;
        let (rule, mut wire) = (serde_json::from_str(rule).unwrap(), Tripwire::default());
        seconds.iter().copied().filter(|second| wire.add(&rule, second * 1_000_000_000, 1)).collect()
    }

    #[test]
    fn the_window_slides_and_a_trip_begins_it_anew() {
        assert_eq!(trips(&[0, 30, 60, 90, 120]), [0; 0]);
        assert_eq!(trips(&[0, 50, 70, 71, 72, 73, 74]), [71, 74]);
        assert_eq!(trips(&[5, 5, 5]), [5]);
    }
}
