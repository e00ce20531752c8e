//! What the gate's pod learns for itself, so that a change while the daemon is away holds pods too.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use agent_api::PodRef;
use agent_kubernetes::{Change, Client, PodUpdate, SandboxPolicy, Sources, WatchEvent};
use agent_policy::FilesFingerprint;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::matches::Matches;
use crate::{sources::kubernetes::parse_spec, worker::spawn_critical};

const POLL_FILES_EVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct View {
    /// The matches of each SandboxPolicy, by its name.
    resources: BTreeMap<String, Matches>,
    files: Matches,
    /// The node's pods, by uid. The runtime has only the labels that a pod started with.
    pods: BTreeMap<String, PodRef>,
    listed: BTreeSet<&'static str>,
}

impl View {
    /// Follows the API server and the policy files. The files have been read when this returns.
    pub fn follow(client: Client, node: &str, paths: Vec<PathBuf>) -> watch::Receiver<Self> {
        let ((view, receiver), namespace) = (watch::channel(Self::default()), client.namespace().to_owned());
        let (of_files, mut seen) = (view.clone(), None);
        let mut read_files = move || {
            let now = Some(FilesFingerprint::of(&paths));
            if now == seen {
                return;
            }
            seen = now;
            match agent_policy::load_matches(&paths) {
                Ok(policies) => {
                    of_files.send_modify(|view| view.files = Matches::by_labels_only(&namespace, &policies))
                }
                Err(error) => warn!("keeping the last good policy files: {error}"),
            }
        };
        read_files();
        spawn_critical(async move {
            loop {
                sleep(POLL_FILES_EVERY).await;
                read_files();
            }
        });
        let (_, mut events) = Sources::watch_for_gate(&client, node);
        spawn_critical(async move {
            while let Some(event) = events.recv().await {
                view.send_modify(|view| view.take(client.namespace(), event));
            }
        });
        receiver
    }

    pub fn matches(&self) -> impl Iterator<Item = &Matches> {
        self.resources.values().chain([&self.files])
    }

    pub fn pod(&self, uid: &str) -> Option<&PodRef> {
        self.pods.get(uid)
    }

    pub fn has_listed_all(&self) -> bool {
        Sources::WATCHED_BY_GATE.iter().all(|source| self.listed.contains(source))
    }

    pub fn take(&mut self, namespace: &str, event: WatchEvent) {
        let resource = |SandboxPolicy { metadata, spec, status }| {
            // The daemon falls back on the last good spec if it rejects the current one.
            let specs = [spec].into_iter().chain(status.last_good.map(|good| good.spec));
            let parse = |spec: String| parse_spec(&metadata.name, &spec);
            let matches = Matches::by_labels_only(namespace, &Vec::from_iter(specs.filter_map(parse)));
            (metadata.name, matches)
        };
        match event {
            WatchEvent::Policies(change) => apply(&mut self.resources, change, resource),
            WatchEvent::Pods(change) => {
                apply(&mut self.pods, change, |PodUpdate { pod, .. }| (pod.uid.clone(), pod))
            }
            WatchEvent::SourceState(source, None) => _ = self.listed.insert(source),
            WatchEvent::SourceState(source, Some(fault)) => warn!("cannot follow {source}: {fault}"),
            _ => {}
        }
    }
}

fn apply<T, V>(map: &mut BTreeMap<String, V>, change: Change<T>, entry: impl Fn(T) -> (String, V)) {
    match change {
        Change::Listed(all) => *map = all.into_iter().map(entry).collect(),
        Change::Applied(one) => map.extend([entry(one)]),
        Change::Deleted(one) => drop(map.remove(&entry(one).0)),
    }
}
