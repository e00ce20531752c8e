//! What one sandbox's events add up to.

use std::collections::BTreeSet;

use agent_api::{Category, Details, Event, Head, Operation};
use agent_common::violation::Control;
use jiff::Timestamp;

use super::{
    ends::Ends,
    tally::{Outcome, Tally, Totals},
    timeline::Timeline,
    tree::{Tree, is_exec},
};
use crate::{Entry, Sandbox};

pub struct History {
    pub sandbox: Sandbox,
    /// The journal's, when this was read from it.
    pub head: Head,
    pub made: Timestamp,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub events: u64,
    /// Forks and exits are not among the acts.
    pub totals: Totals,
    pub tree: Tree,
    pub timeline: Timeline,
    pub programs: Tally,
    pub violations: Tally,
    pub destinations: Tally,
    pub files: Tally,
    pub policies: Ends<Event>,
    pub responses: Ends<Event>,
    pub gaps: Ends<Event>,
    /// The parts of `record` that one of its policies turned off.
    pub unrecorded: BTreeSet<String>,
}

impl History {
    pub fn new(sandbox: Sandbox, head: Head) -> Self {
        Self {
            timeline: Timeline::new(sandbox.first, sandbox.last),
            sandbox,
            head,
            made: Timestamp::now(),
            started: None,
            ended: None,
            events: 0,
            totals: Totals::default(),
            tree: Tree::default(),
            programs: Tally::default(),
            violations: Tally::default(),
            destinations: Tally::default(),
            files: Tally::default(),
            policies: Ends::new(5),
            responses: Ends::new(100),
            gaps: Ends::new(100),
            unrecorded: BTreeSet::new(),
        }
    }

    pub fn title(&self) -> String {
        let sandbox = &self.sandbox.sandbox;
        let id = sandbox.container.as_ref().map_or(sandbox.id.to_string(), |container| container.id.clone());
        if sandbox.title().is_empty() { id } else { sandbox.title().into_owned() }
    }

    /// A gap of the whole node does only if the sandbox may have been running then, or if its times are a guess.
    pub fn concerns(&self, entry @ Entry { event, boot, .. }: &Entry) -> bool {
        let Sandbox { first, last, .. } = self.sandbox;
        let may_go_on = self.ended.is_none() && *boot == self.sandbox.boot;
        !event.sandbox.is_nobody()
            || entry.is_unreadable()
            || (event.time >= first && (event.began() <= last || may_go_on))
    }

    /// Takes them in the order in which they were stored.
    pub fn add(&mut self, entry: Entry) {
        let event = &entry.event;
        self.events += 1;
        self.tree.add(event);
        match Outcome::of(event) {
            Some(outcome) => self.add_act(outcome, event),
            None => self.add_lifecycle(event),
        }
        self.timeline.add(entry);
    }

    fn add_act(&mut self, outcome: Outcome, event: &Event) {
        match event.control {
            Category::Process if is_exec(event) => self.programs.add(outcome, event),
            Category::Process => return,
            Category::Control(Control::Network | Control::Socket) => self.destinations.add(outcome, event),
            Category::Control(Control::File) => self.files.add(outcome, event),
            // The other controls have no section of their own.
            _ => {}
        }
        if event.is_violation() {
            self.violations.add(outcome, event);
        }
        self.totals.add(outcome, event.count);
    }

    fn add_lifecycle(&mut self, event: &Event) {
        match (&event.details, event.operation) {
            (Some(Details::Policy { policy, .. }), _) => {
                let parts = policy["record"].as_object().into_iter().flatten();
                self.unrecorded
                    .extend(parts.filter(|(_, is_on)| **is_on == false).map(|(part, _)| part.clone()));
                // Each daemon that starts tells of the policy again.
                if self.policies.iter().next_back().is_none_or(|last| last.details != event.details) {
                    self.policies.push(event.clone());
                }
            }
            (Some(Details::Response { .. }), _) => self.responses.push(event.clone()),
            (Some(Details::Gap { .. }), _) => self.gaps.push(event.clone()),
            (_, Operation::Start) => self.started = self.started.or(Some(event.time)),
            (_, Operation::End) => self.ended = Some(event.time),
            _ => {}
        }
    }
}
