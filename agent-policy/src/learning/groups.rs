//! Counts acts that are alike, in bounded memory.

use std::collections::BTreeMap;

use agent_api::Event;
use agent_common::violation::Reason;
use serde::Serialize;

use super::act::Act;

const GROUPS: usize = 10_000;
/// Changes further down are counted with the folder at this depth.
const FOLDER_DEPTH: usize = 3;

#[derive(Debug, Serialize)]
pub struct Group {
    /// What its acts share: a folder, a destination or a target. Empty once there are too many groups.
    pub subject: String,
    pub count: u64,
    /// These three are of its first act.
    pub operation: String,
    pub target: String,
    pub remedy: Option<String>,
    /// Whether any of its acts has another target.
    pub has_others: bool,
}

pub struct Groups<K>(BTreeMap<(K, String), Group>);

impl<K: Ord> Groups<K> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn add(&mut self, kind: K, event: &Event, act: Option<&Act>, remedy: Option<String>) {
        let target = match act {
            Some(Act::Connect { name: Some(name), .. }) => format!("{} ({name})", event.target),
            _ => event.target.to_string(),
        };
        let mut key = (kind, subject(event, act));
        // A flood of names must not hide an act of another kind.
        if self.0.len() >= GROUPS && !self.0.contains_key(&key) {
            key.1.clear();
        }
        let group = self.0.entry(key).or_insert_with_key(|(_, subject)| Group {
            subject: subject.clone(),
            count: 0,
            operation: event.operation.to_string(),
            target: target.clone(),
            remedy,
            has_others: false,
        });
        group.count = group.count.saturating_add(event.count);
        group.has_others |= group.target != target;
    }

    pub fn into_list(self) -> Vec<(K, Group)> {
        self.0.into_iter().map(|((kind, _), group)| (kind, group)).collect()
    }
}

fn subject(event: &Event, act: Option<&Act>) -> String {
    match act {
        Some(Act::File { paths, .. }) if event.reason != Reason::Secret => {
            let folder = |path: &&str| {
                let end = path.match_indices('/').take(FOLDER_DEPTH + 1).last().map_or(0, |(at, _)| at);
                path[..=end].to_owned()
            };
            let mut folders = Vec::from_iter(paths.iter().map(folder));
            folders.dedup();
            folders.join(" -> ")
        }
        Some(Act::Connect { to, protocol, name: Some(name) }) => format!("{name}:{}/{protocol}", to.port()),
        Some(Act::Proxied { name, port, .. }) => format!("{name}:{port}"),
        _ => event.target.to_string(),
    }
}

impl Group {
    /// It holds a sandbox's text.
    pub fn title(&self) -> String {
        let others = match (self.has_others, self.subject.as_str()) {
            (false, _) => String::new(),
            (true, "") => ", and others".to_owned(),
            (true, subject) => format!(", and others at {subject}"),
        };
        format!("{} {}{others}", self.operation, self.target)
    }
}
