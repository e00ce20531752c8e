//! Turns the kernel's records into events: names the sandbox, spells out the act, folds repeats.

mod describe;
mod fold;
mod requests;
mod waiting;

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use agent_common::sandbox::PolicyKey;

use self::{fold::Folder, waiting::WaitingRoom};
use crate::{
    discovery::Cgroup,
    kernel::Record,
    model::{ContainerRef, Event, until_zero},
    policy::Compiled,
    proxy::Report,
    sys,
};

/// What is in force.
pub trait Context {
    fn policy(&self, key: PolicyKey) -> Option<&Compiled>;
    fn sandboxes(&self) -> Vec<Cgroup>;
    fn container(&self, id: &str) -> Option<&ContainerRef>;
    /// Takes a cgroup's path.
    fn labels(&self, sandbox: &str) -> Option<&BTreeMap<String, String>>;
    /// Whether an engine may yet tell of one that is unknown.
    fn expects_containers(&self) -> bool;
}

pub struct Pipeline {
    node: String,
    /// Kept until a sandbox's end has come through, which may be after its cgroup is gone.
    names: HashMap<u64, String>,
    folder: Folder,
    waiting: WaitingRoom,
    last_seq: u64,
}

impl Pipeline {
    pub fn new() -> Self {
        Self {
            node: sys::node_name(),
            names: HashMap::new(),
            folder: Folder::default(),
            waiting: WaitingRoom::default(),
            last_seq: 0,
        }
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
                self.names.insert(birth.sandbox, until_zero(&birth.path));
                Vec::new()
            }
            Record::End(end) => {
                self.names.remove(&end.sandbox);
                return self.flush_sandbox(end.sandbox, context);
            }
            Record::Unguarded => Vec::new(),
            Record::Violation(violation) => {
                if !self.names.contains_key(&violation.sandbox) {
                    self.learn_names(context);
                }
                let name = self
                    .names
                    .entry(violation.sandbox)
                    .or_insert_with(|| format!("cgroup-{}", violation.sandbox));
                let event = describe::event(&violation, &self.node, name, context.policy(violation.policy));
                let Some(mut event) = event else { return Vec::new() };
                event.sandbox.labels = context.labels(name).cloned().unwrap_or_default();
                self.folder.add(event, Instant::now()).into_iter().collect()
            }
        };
        self.send(Vec::new(), events, context)
    }

    pub fn take_request(&mut self, report: Report, context: &impl Context) -> Vec<Event> {
        let event = self.folder.add(requests::event(report, &self.node), Instant::now());
        self.send(Vec::new(), event.into_iter().collect(), context)
    }

    /// The repeats and the nameless events that have waited long enough.
    pub fn flush_due(&mut self, context: &impl Context) -> Vec<Event> {
        let now = Instant::now();
        let (released, repeats) = (self.waiting.release(context, Some(now)), self.folder.take_due(now));
        self.send(released, repeats, context)
    }

    pub fn flush_sandbox(&mut self, sandbox: u64, context: &impl Context) -> Vec<Event> {
        let events = self.folder.take_of(Some(&sandbox.to_string()));
        self.send(Vec::new(), events, context)
    }

    pub fn flush_all(&mut self, context: &impl Context) -> Vec<Event> {
        let mut events = self.waiting.pass(self.folder.take_of(None), context, Instant::now());
        events.extend(self.waiting.release(context, None));
        self.send(events, Vec::new(), context)
    }

    /// Numbers `events`, and those of the `fresh` ones that need not wait.
    fn send(&mut self, mut events: Vec<Event>, fresh: Vec<Event>, context: &impl Context) -> Vec<Event> {
        events.extend(self.waiting.pass(fresh, context, Instant::now()));
        for event in &mut events {
            self.last_seq += 1;
            event.seq = self.last_seq;
        }
        events
    }
}
