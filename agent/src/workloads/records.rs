//! Saves the workloads in the state directory, so that a restarted daemon can match and name them while their source
//! is unavailable.
//!
//! A workload whose record is lost is still in the kernel's maps, and stays confined.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use agent_api::{ContainerRef, json_line};
use agent_dataplane::{Cgroup, CgroupTree};
use agent_policy::{Compiled, Policy};
use agent_sys::AtomicFile;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::{Container, Map, Pod, Run, SandboxGrants, Workloads, is_container_id};
use crate::state_dir::{StateDir, read_versioned};

const EVENT_CURSORS: &str = "containers/heard";
const NOT_HELD: &str = "containers/not-held";
const PODS: &str = "kubernetes/pods.json";
const GRANTS: &str = "grants.json";
const RUN_PREFIX: &str = "run-";

#[derive(Deserialize)]
struct StoredContainer {
    container: Container,
}

#[derive(Deserialize)]
struct StoredPods {
    content: Vec<Pod>,
}

#[derive(Deserialize)]
struct StoredRun {
    policy: Policy,
}

#[derive(Deserialize)]
struct StoredGrants {
    /// Deadlines and the ids of cgroups hold only within one boot.
    boot: String,
    sandboxes: BTreeMap<String, SandboxGrants>,
}

#[derive(Clone)]
pub struct Records(pub StateDir);

fn container_file(id: &str) -> String {
    format!("containers/{id}.json")
}

fn run_file(cgroup: &str) -> String {
    format!("{}/{}.json", Records::RUNS, cgroup.rsplit('/').next().unwrap_or(cgroup))
}

/// The pods that are under a policy, for a process other than the daemon. Empty if their record is lost.
pub fn stored_pods(state_dir: &Path) -> Vec<Pod> {
    read_versioned::<StoredPods>(&state_dir.join(PODS)).map(|stored| stored.content).unwrap_or_default()
}

impl Records {
    /// The subdirectory that holds the policies of `paddock run`.
    pub const RUNS: &str = "runs";

    /// Chooses the cgroup path for a new run. The next daemon recognises a run by that name.
    pub fn new_run_cgroup(cgroups: &dyn CgroupTree) -> String {
        format!("{}/{RUN_PREFIX}{:x}", cgroups.own_cgroup(), Timestamp::now().as_microsecond())
    }

    /// Reads the workloads that the previous daemon saved, and removes the records of runs that have ended.
    pub fn read(&self, cgroups: &dyn CgroupTree, wants_pods: bool) -> Result<Workloads, agent_policy::Error> {
        let mut workloads = Workloads { last_not_held: self.last_not_held(), ..Workloads::default() };
        for name in self.0.list("containers") {
            let id = name.strip_suffix(".json").filter(|id| is_container_id(id));
            if let Some(StoredContainer { container }) = id.and_then(|id| self.0.read(&container_file(id))) {
                workloads.put_container(container);
            }
        }
        let pods = wants_pods.then(|| self.0.read::<StoredPods>(PODS)).flatten().into_iter();
        workloads.pods =
            pods.flat_map(|stored| stored.content).map(|pod| (pod.now.uid.clone(), pod)).collect();

        let grants = self.0.read::<StoredGrants>(GRANTS).filter(|stored| stored.boot == agent_sys::boot_id());
        workloads.grants = grants.into_iter().flat_map(|stored| stored.sandboxes).collect();

        let own = cgroups.own_cgroup();
        let prefix = format!("{own}/{RUN_PREFIX}");
        for Cgroup { path, .. } in cgroups.children(own).into_iter().filter(|it| it.path.starts_with(&prefix))
        {
            let file = run_file(&path);
            let stored =
                self.0.read::<StoredRun>(&file).map(|run| run.policy.restored_from(&self.0.path(&file)));
            let stored = stored.and_then(|policy| Compiled::new(policy).ok());
            let policy = stored.map(Ok).unwrap_or_else(|| {
                tracing::warn!("{path} gets the strictest policy, as its own cannot be read");
                Compiled::new(Policy::named("run", "built-in"))
            })?;
            workloads.runs.insert_mut(path, Run { policy: Arc::new(policy), is_abandoned: true });
        }
        for name in self.0.list(Self::RUNS).iter().filter_map(|name| name.strip_suffix(".json")) {
            if name.starts_with(RUN_PREFIX) && !workloads.runs.contains_key(&format!("{own}/{name}")) {
                self.remove_run(name);
            }
        }
        Ok(workloads)
    }

    /// Reads one container's record, for a process other than the daemon.
    pub fn read_container(state_dir: &Path, id: &str) -> Option<Container> {
        read_versioned(&state_dir.join(container_file(id)))
            .ok()
            .map(|StoredContainer { container }| container)
    }

    pub fn write_container(&self, container: &Container) {
        self.0.write(
            &container_file(&container.now.id),
            json!({ "container": container }),
            AtomicFile::UNSYNCED,
        );
    }

    pub fn remove_container(&self, id: &str) {
        self.0.remove(&container_file(id));
    }

    /// Saves the pods that are under a policy.
    pub fn write_pods(&self, pods: &Map<Pod>) {
        let placed =
            Vec::from_iter(pods.values().filter(|pod| pod.placed_by.is_some() || pod.kept_under.is_some()));
        self.0.write(PODS, json!({ "content": placed }), AtomicFile::UNSYNCED);
    }

    pub fn write_grants(&self, grants: &Map<SandboxGrants>) {
        let content = json!({ "boot": agent_sys::boot_id(), "sandboxes": BTreeMap::from_iter(grants) });
        self.0.write(GRANTS, content, AtomicFile::UNSYNCED);
    }

    pub fn write_run(&self, cgroup: &str, policy: &Policy) {
        self.0.write(&run_file(cgroup), json!({ "policy": policy }), AtomicFile::UNSYNCED);
    }

    pub fn remove_run(&self, cgroup: &str) {
        self.0.remove(&run_file(cgroup));
    }

    /// The last matched container of this boot that started without the runtime wrapper or the OCI hook.
    fn last_not_held(&self) -> Option<ContainerRef> {
        let (started, container): (Timestamp, _) =
            serde_json::from_slice(&fs::read(self.0.path(NOT_HELD)).ok()?).ok()?;
        (started > Timestamp::now() - agent_sys::time_since_boot()).then_some(container)
    }

    pub fn set_last_not_held(&self, started: Timestamp, container: &ContainerRef) {
        self.0.write_bytes(
            NOT_HELD,
            json!([started, container]).to_string().into_bytes(),
            AtomicFile::UNSYNCED,
        );
    }

    /// Up to when the events of each engine's socket were handled.
    pub fn event_cursors(&self) -> BTreeMap<String, Timestamp> {
        fs::read(self.0.path(EVENT_CURSORS))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub fn set_event_cursors(&self, times: &BTreeMap<String, Timestamp>) {
        self.0.write_bytes(EVENT_CURSORS, json_line(times).into_bytes(), AtomicFile::UNSYNCED);
    }
}

#[cfg(test)]
mod tests {
    use agent_dataplane::{Dataplane, fake::Fake};

    use super::*;

    #[tokio::test]
    async fn a_start_that_was_not_held_is_remembered_until_a_reboot() {
        let (state, fake) = (tempfile::tempdir().unwrap(), Fake::default());
        let records = Records(StateDir::open(state.path()).unwrap());
        for (started, is_kept) in [(Timestamp::now(), true), (Timestamp::UNIX_EPOCH, false)] {
            records.set_last_not_held(started, &ContainerRef::default());
            records.0.flush().await;
            assert_eq!(records.read(fake.cgroups(), false).unwrap().last_not_held.is_some(), is_kept);
        }
    }

    #[tokio::test]
    async fn records_of_format_1_open_and_damaged_ones_are_skipped() {
        let (state, id, fake) = (tempfile::tempdir().unwrap(), "ab".repeat(32), Fake::default());
        let records = Records(StateDir::open(state.path()).unwrap());
        let container =
            json!({ "id": id, "engine": "docker", "name": "a", "image": "b", "labels": { "c": "d" } });
        let container = json!({ "now": container, "formerly": [], "declared": null, "socket": "/s" });
        let pod = json!({ "uid": "u", "namespace": "n", "name": "p", "owner": "", "labels": {} });
        let files = [
            (container_file(&id), json!({ "format": 1, "container": container })),
            (PODS.to_owned(), json!({ "format": 1, "content": [{ "now": pod, "placed_by": { "a": "b" } }] })),
        ];
        files.iter().for_each(|(name, json)| {
            records.0.write_bytes(name, json.to_string().into(), AtomicFile::UNSYNCED)
        });
        records.0.flush().await;
        let read = records.read(fake.cgroups(), true).unwrap();
        assert_eq!(read.containers[&id].now.labels["c"], "d");
        assert_eq!(read.pods["u"].placed_by.as_ref().unwrap()["a"], "b");

        records.write_container(&read.containers[&id]);
        records.write_pods(&read.pods);
        records.0.flush().await;
        let again = records.read(fake.cgroups(), true).unwrap();
        assert_eq!((&again.containers, &again.pods), (&read.containers, &read.pods));

        files.iter().for_each(|(name, _)| fs::write(records.0.path(name), "[").unwrap());
        assert_eq!(records.read(fake.cgroups(), true).unwrap().ids().count(), 0);
    }
}
