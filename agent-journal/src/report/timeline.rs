//! Events by time. Each kind has its own room, so that a flood of one leaves the others in view.

use agent_api::Details;
use jiff::Timestamp;

use super::{
    ends::Ends,
    tally::{Outcome, Totals, is_critical},
    tree::is_fork,
};
use crate::Entry;

/// How many of each kind are kept at either end.
const EACH: usize = 250;
pub const SLICES: usize = 96;

pub struct Timeline {
    /// Critical violations, observed ones, stopped ones, allowed acts, and what was noted.
    kinds: [Ends<(u64, Entry)>; 5],
    seen: u64,
    span: (Timestamp, Timestamp),
    /// The acts in equal parts of the span.
    pub slices: [Totals; SLICES],
}

pub struct Moment<'a> {
    /// The events that were left out between this one and the one stored before it.
    pub left_out_before: u64,
    pub entry: &'a Entry,
}

impl Timeline {
    pub fn new(first: Timestamp, last: Timestamp) -> Self {
        let kinds = std::array::from_fn(|_| Ends::new(EACH));
        Self { kinds, seen: 0, span: (first, last), slices: [Totals::default(); SLICES] }
    }

    /// Forks and exits that went well are left to the tree.
    pub fn add(&mut self, entry: Entry) {
        let event = &entry.event;
        if is_fork(event) || matches!(event.details, Some(Details::Exit { code: Some(0), signal: None })) {
            return;
        }
        let outcome = Outcome::of(event);
        if let Some(outcome) = outcome.filter(|_| !matches!(event.details, Some(Details::Exit { .. }))) {
            let since_start = |time: Timestamp| time.duration_since(self.span.0).as_nanos();
            let slice = since_start(event.time) * SLICES as i128 / since_start(self.span.1).max(1);
            self.slices[slice.clamp(0, SLICES as i128 - 1) as usize].add(outcome, event.count);
        }
        let kind = if is_critical(event) { 0 } else { outcome.map_or(4, |outcome| 1 + outcome as usize) };
        self.kinds[kind].push((self.seen, entry));
        self.seen += 1;
    }

    pub fn left_out(&self) -> u64 {
        self.kinds.iter().map(Ends::left_out).sum()
    }

    pub fn moments(&self) -> Vec<Moment<'_>> {
        let mut kept: Vec<_> = self.kinds.iter().flat_map(Ends::iter).collect();
        kept.sort_by_key(|(number, _)| number);
        let mut next = 0;
        let mut moments = Vec::from_iter(kept.into_iter().map(|(number, entry)| Moment {
            left_out_before: number - std::mem::replace(&mut next, number + 1),
            entry,
        }));
        // Folded repeats are stored a moment after their time.
        moments.sort_by_key(|moment| moment.entry.event.time);
        moments
    }
}
