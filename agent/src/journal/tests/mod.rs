//! Journals in temporary folders, and events to fill them with.

mod bursts;
mod directory;
mod faults;
mod pruning;
mod reading;
mod tampering;
mod versions;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use tempfile::TempDir;

use super::{Entry, Filter, Journal, Limits, Reader, Verdict};
use crate::model::{Details, Event, Head, ProcessRef, SandboxRef};

pub const SMALL: Limits = Limits { size: 1 << 20, age: std::time::Duration::from_hours(24) };

/// `act` is the action, the control and the operation.
pub fn event(sandbox: &str, act: &str, target: &str) -> Event {
    let [action, control, operation] =
        act.split(' ').map(str::to_owned).collect::<Vec<_>>().try_into().unwrap();
    let process =
        ProcessRef { pid: 41, ppid: 40, uid: 1000, comm: "sh".to_owned(), started: 7, parent_started: 5 };
    Event {
        version: Event::VERSION,
        seq: 1,
        time: Timestamp::now(),
        node: "node.test".to_owned(),
        sandbox: SandboxRef {
            id: format!("id-{sandbox}"),
            name: format!("/sandboxes/{sandbox}"),
            policy: "agent".to_owned(),
            container: None,
            pod: None,
            labels: BTreeMap::new(),
        },
        process: (action != Event::NOTED).then_some(process),
        control,
        operation,
        action,
        reason: "other".to_owned(),
        severity: "warning".to_owned(),
        target: target.to_owned(),
        host: None,
        proxy: None,
        rule: String::new(),
        remedy: None,
        count: 1,
        details: None,
    }
}

pub fn denied(sandbox: &str, target: &str) -> Event {
    event(sandbox, "denied file create", target)
}

pub fn allowed(sandbox: &str, target: &str) -> Event {
    event(sandbox, "allowed file write", target)
}

pub fn exec(sandbox: &str, args: &[&str]) -> Event {
    let details = Details::Exec { args: args.iter().map(|&arg| arg.to_owned()).collect(), truncated: false };
    Event { details: Some(details), ..event(sandbox, "allowed process exec", args[0]) }
}

pub fn policy(sandbox: &str, root: &str) -> Event {
    let policy = Arc::new(serde_json::json!({ "name": "agent", "write": [root] }));
    let details = Details::Policy { digest: format!("digest-{}", root.len()), policy };
    Event { details: Some(details), ..event(sandbox, "noted sandbox policy", "agent") }
}

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

/// Returns the head that commits to them.
pub fn store(journal: &Journal, events: impl IntoIterator<Item = Event>) -> Head {
    events.into_iter().for_each(|event| journal.append(Arc::new(event)));
    wait(journal.sync()).unwrap();
    journal.health().head.unwrap()
}

pub struct State(TempDir);

impl State {
    /// It is in memory if it can be, as each commit flushes the disk.
    pub fn empty() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    pub fn with(events: impl IntoIterator<Item = Event>) -> Self {
        let state = Self::empty();
        store(&state.start(Limits::default()), events);
        state
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn start(&self, limits: Limits) -> Journal {
        Journal::start(self.path(), limits)
    }

    /// As a reader finds the journal just after its writer has started.
    pub fn create_without_commit(&self) {
        super::files::Folder::of(self.path()).open_to_write().unwrap();
    }

    pub fn reader(&self) -> Reader {
        Reader::open(self.path()).unwrap()
    }

    fn file(&self) -> PathBuf {
        self.path().join("journal/journal.db")
    }

    pub fn sql(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.file()).unwrap()
    }

    fn entries(&self, filter: &Filter) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.reader().each(filter, |entry| entries.push(entry)).unwrap();
        entries
    }

    fn events(&self) -> Vec<Event> {
        self.entries(&Filter::default()).into_iter().map(|entry| entry.event).collect()
    }

    fn targets(&self) -> Vec<String> {
        self.events().into_iter().map(|event| event.target).collect()
    }

    fn copy(&self) -> Self {
        let copy = Self::empty();
        std::fs::create_dir(copy.path().join("journal")).unwrap();
        std::fs::copy(self.file(), copy.file()).unwrap();
        copy
    }

    fn fault(&self, kept: Option<&Head>) -> Option<String> {
        match self.reader().verify(kept).unwrap() {
            Verdict::Intact { .. } => None,
            Verdict::Broken(fault) => Some(fault),
        }
    }
}
