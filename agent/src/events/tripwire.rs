//! Counts one sandbox's violations towards one rule of `respond`. Times are in nanoseconds since boot.

use std::collections::VecDeque;

use agent_policy::Response;

/// Violations this close, as a part of the window, are kept as one. So a count of any size takes little memory.
const SLICES: u64 = 100;

#[derive(Default)]
pub struct Tripwire {
    /// When each slice began, and its count.
    slices: VecDeque<(u64, u64)>,
}

impl Tripwire {
    /// Returns whether that sets the rule off, and then begins anew. Those that came in a `span` before
    /// `time` count only as many as one window must have held.
    pub fn add(&mut self, rule: &Response, time: u64, span: u64, count: u64) -> bool {
        let window = rule.within.as_nanos() as u64;
        let count = count.div_ceil(span.div_ceil(window).max(1));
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

    const SECOND: u64 = 1_000_000_000;

    fn three_in_a_minute() -> Response {
        let rule = r#"{ "action": "freeze", "count": 3, "within": { "secs": 60, "nanos": 0 }, "source": "",
            "position": { "line": 1, "column": 1 }, "when": { "control": [], "reason": [], "severity": [], "action": [] } }"#;
        serde_json::from_str(rule).unwrap()
    }

    fn trips(seconds: &[u64]) -> Vec<u64> {
        let (rule, mut wire) = (three_in_a_minute(), Tripwire::default());
        seconds.iter().copied().filter(|second| wire.add(&rule, second * SECOND, 0, 1)).collect()
    }

    #[test]
    fn a_count_over_a_long_span_trips_only_if_some_minute_must_have_held_enough() {
        let trips = |count| Tripwire::default().add(&three_in_a_minute(), 900 * SECOND, 900 * SECOND, count);
        assert_eq!([30, 31].map(trips), [false, true]);
    }

    #[test]
    fn the_window_slides_and_a_trip_begins_it_anew() {
        assert_eq!(trips(&[0, 30, 60, 90, 120]), [0; 0]);
        assert_eq!(trips(&[0, 50, 70, 71, 72, 73, 74]), [71, 74]);
        assert_eq!(trips(&[5, 5, 5]), [5]);
    }
}
