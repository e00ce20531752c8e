//! Turns the kernel's records into events: names the sandbox, spells out the act, folds repeats.

mod describe;
mod fold;

use std::{collections::HashMap, time::Instant};

use agent_common::sandbox::PolicyKey;

use self::fold::Folder;
use crate::{discovery::Cgroup, kernel::Record, model::Event, policy::Compiled, sys};

/// What is in force.
pub trait Context {
    fn policy(&self, key: PolicyKey) -> Option<&Compiled>;
    fn sandboxes(&self) -> Vec<Cgroup>;
}

pub struct Pipeline {
    node: String,
    /// Kept until a sandbox's end has come through, which may be after its cgroup is gone.
    names: HashMap<u64, String>,
    folder: Folder,
    last_seq: u64,
}

impl Pipeline {
    pub fn new() -> Self {
        Self { node: sys::node_name(), names: HashMap::new(), folder: Folder::default(), last_seq: 0 }
    }

    pub fn name(&mut self, sandbox: Cgroup) {
        self.names.insert(sandbox.id, sandbox.path);
    }

    pub fn learn_names(&mut self, context: &impl Context) {
        self.names.extend(context.sandboxes().into_iter().map(|cgroup| (cgroup.id, cgroup.path)));
    }

    /// Forgets the sandboxes whose end was lost. Call it when no record is waiting.
    pub fn relearn_names(&mut self, context: &impl Context) {
        self.names.clear();
        self.learn_names(context);
    }

    pub fn take(&mut self, record: Record, context: &impl Context) -> Vec<Event> {
        let events = match record {
            Record::Birth(birth) => {
                self.names.insert(birth.sandbox, describe::string(&birth.path));
                Vec::new()
            }
            Record::End(end) => {
                self.names.remove(&end.sandbox);
                return self.flush_sandbox(end.sandbox);
            }
            Record::Violation(violation) => {
                if !self.names.contains_key(&violation.sandbox) {
                    self.learn_names(context);
                }
                let name = self
                    .names
                    .entry(violation.sandbox)
                    .or_insert_with(|| format!("cgroup-{}", violation.sandbox));
                let event = describe::event(&violation, &self.node, name, context.policy(violation.policy));
                event.and_then(|event| self.folder.add(event, Instant::now())).into_iter().collect()
            }
        };
        self.numbered(events)
    }

    /// The repeats that have waited long enough.
    pub fn flush_due(&mut self) -> Vec<Event> {
        let events = self.folder.take_due(Instant::now());
        self.numbered(events)
    }

    pub fn flush_sandbox(&mut self, sandbox: u64) -> Vec<Event> {
        let events = self.folder.take_of(Some(&sandbox.to_string()));
        self.numbered(events)
    }

    pub fn flush_all(&mut self) -> Vec<Event> {
        let events = self.folder.take_of(None);
        self.numbered(events)
    }

    fn numbered(&mut self, mut events: Vec<Event>) -> Vec<Event> {
        for event in &mut events {
            self.last_seq += 1;
            event.seq = self.last_seq;
        }
        events
    }
}
