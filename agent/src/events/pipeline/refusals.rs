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
    /// Whether its tool call was still running. If not, it comes from a server that a later call may have used.
    was_call_open: bool,
}

impl RecentRefusals {
    /// Adds the event if it is a refusal. Noise never displaces anything but noise.
    pub fn add(&mut self, event: &Event, was_call_open: bool) {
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
        self.entries.push_back(Entry { refusal, number: self.added, is_quiet, was_call_open });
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
        let is_its = |Entry { refusal, number, is_quiet, was_call_open }: &&Entry| {
            *number > since
                && (!was_call_open || refusal.tool_call_id.as_deref() == Some(id))
                && (!refusal.is_noise || (has_failed && !is_quiet))
        };
        self.entries.iter().filter(is_its).map(|entry| entry.refusal.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use agent_api::ToolCall;
    use agent_common::violation::Severity;

    use super::{super::deduplicate::tests::event, *};

    #[test]
    fn a_call_gets_its_own_refusals_and_a_servers_but_no_older_ones_and_no_parallel_calls() {
        let mut refusals = RecentRefusals::default();
        for (target, call, is_open) in
            [("/older", "a", true), ("/own", "a", true), ("/parallel", "b", true), ("/server", "c", false)]
        {
            let tool_call = Some(Arc::new(ToolCall::new(call, "", "")));
            refusals.add(&Event { tool_call, severity: Severity::Warning, ..event("1", target) }, is_open);
        }
        let targets = refusals.of_call("a", 1, false).into_iter().map(|refusal| refusal.target);
        assert_eq!(Vec::from_iter(targets), ["/own", "/server"]);
    }
}
