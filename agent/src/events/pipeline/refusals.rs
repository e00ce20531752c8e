//! A sandbox's latest refusals, which it may ask for with `paddock why`.

use std::collections::VecDeque;

use agent_api::{Disposition, Event, why::Refusal};
use agent_common::rule::Fixed;

const KEPT: usize = 32;

#[derive(Default)]
pub struct RecentRefusals {
    entries: VecDeque<Entry>,
    /// How many have been added. It orders them against the start of a tool call.
    added: u64,
}

struct Entry {
    refusal: Refusal,
    number: u64,
    /// Whether it is the agent's own telemetry, which explains no tool's failure.
    is_quiet: bool,
}

impl RecentRefusals {
    /// Adds the event if it is a refusal. Noise never displaces anything but noise.
    pub fn add(&mut self, event: &Event) {
        if event.action != Disposition::Denied {
            return;
        }
        let mut refusal = Refusal::of(event);
        let is_repeat = |Entry { refusal: it, .. }: &Entry| {
            Refusal { time: refusal.time, count: refusal.count, ..it.clone() } == refusal
        };
        let same = self.entries.iter().position(|it| it.refusal.target == refusal.target && is_repeat(it));
        if let Some(earlier) = same.and_then(|index| self.entries.remove(index)) {
            refusal.count += earlier.refusal.count;
        }
        self.added += 1;
        let is_quiet = event.rule.fixed() == Some(Fixed::Quiet);
        self.entries.push_back(Entry { refusal, number: self.added, is_quiet });
        if self.entries.len() > KEPT {
            self.entries.remove(self.entries.iter().position(|it| it.refusal.is_noise).unwrap_or(0));
        }
    }

    pub fn added(&self) -> u64 {
        self.added
    }

    pub fn all(&self) -> Vec<Refusal> {
        self.entries.iter().map(|entry| entry.refusal.clone()).collect()
    }

    /// The refusals of a call that began when `since` had been added. One that could not be attributed may be its too.
    pub fn of_call(&self, id: &str, since: u64, has_failed: bool) -> Vec<Refusal> {
        let is_its = |Entry { refusal, number, is_quiet }: &&Entry| {
            refusal.tool_call_id.as_ref().map_or(*number > since, |own| own == id)
                && (!refusal.is_noise || (has_failed && !is_quiet))
        };
        self.entries.iter().filter(is_its).map(|entry| entry.refusal.clone()).collect()
    }
}
