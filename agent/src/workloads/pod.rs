//! What is known of a pod, and the names that the kubelet gives its cgroup and its containers'.

use agent_api::{ContainerRef, Labels, PodRef};
use agent_dataplane::lineage;
use agent_kubernetes::{PodSource, PodUpdate, is_pod_uid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::container::is_container_id;

/// What runtimes put before a container's id.
const CONTAINER_PREFIXES: [&str; 4] = ["", "cri-containerd-", "crio-", "docker-"];
const QOS_LEVELS: [&str; 3] = ["kubepods", "kubepods-burstable", "kubepods-besteffort"];
/// How many containers of each name are kept: the current one, and the previous one, whose last events may still
/// arrive.
const RUNS_PER_NAME: usize = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    /// Its current name, owner and labels.
    pub now: PodRef,
    /// The labels by which it came under its policy. They keep matching, so that a change of labels cannot release
    /// it.
    pub placed_by: Option<Labels>,
    /// The policy that the kernel had it under, if its record was lost.
    pub kept_under: Option<String>,
    /// Oldest first.
    pub containers: Vec<ContainerRef>,
    pub runtime_class: String,
    /// It is a static pod: the kubelet runs it from a file, under a different uid from its mirror pod in the API
    /// server.
    pub is_static: bool,
    /// How long the kernel found it to have run unconfined, in nanoseconds, if only its pause container had run.
    #[serde(rename = "excused")]
    pub pause_only_nanos: u64,
    /// The cgroup that was taken for that pause container.
    pub pause_cgroup: Option<String>,
    /// When it was found that more than its pause container had run unconfined.
    #[serde(rename = "ran_free_at")]
    pub ran_unconfined_at: Option<Timestamp>,
    /// The time up to which its ended containers have been checked for unconfined starts.
    pub reviewed_until: Option<Timestamp>,
    /// When it was confined, or `None` while it is under no policy.
    #[serde(skip)]
    pub confined_since: Option<Timestamp>,
    /// The ids of the containers that the API server reports as running.
    #[serde(skip)]
    pub running: Vec<String>,
    /// Its labels no longer select its policy, but it stays under it.
    #[serde(skip)]
    pub is_held: bool,
}

impl Pod {
    /// A placeholder for a workload that the kernel has under this cgroup name, but whose stored record is lost.
    pub fn orphan(cgroup_name: &str, policy: String) -> Option<Self> {
        let now = PodRef { uid: pod_uid(cgroup_name)?, ..PodRef::default() };
        Some(Self { now, kept_under: Some(policy), ..Self::default() })
    }

    pub fn update(&mut self, update: &PodUpdate) {
        if self.confined_since.is_none()
            && update.runs.iter().any(|&(start, _)| start >= agent_sys::booted_at())
        {
            self.ran_unconfined_at = Some(Timestamp::now());
        }
        let is_starting_unconfined = update.source == PodSource::Start && self.confined_since.is_none();
        if update.source == PodSource::ApiServer {
            self.now.clone_from(&update.pod);
            self.running.clone_from(&update.running);
            self.runtime_class.clone_from(&update.runtime_class);
            self.is_static = update.is_static;
        } else if self.now.name.is_empty() || is_starting_unconfined {
            self.now = PodRef { owner: std::mem::take(&mut self.now.owner), ..update.pod.clone() };
        }
        for container in &update.containers {
            match self.containers.iter_mut().find(|known| known.id == container.id) {
                Some(known) if known.image.is_empty() => known.clone_from(container),
                Some(_) => {}
                None => self.containers.push(container.clone()),
            }
            let has_same_name = |known: &ContainerRef| known.name == container.name;
            if self.containers.iter().filter(|known| has_same_name(known)).count() > RUNS_PER_NAME {
                self.containers.iter().position(has_same_name).map(|oldest| self.containers.remove(oldest));
            }
        }
    }

    /// Whether it has run unconfined since the last boot. Earlier runs do not count, because a reboot gives it a new
    /// cgroup.
    pub fn has_run_unconfined(&self) -> bool {
        self.ran_unconfined_at.is_some_and(|at| at >= agent_sys::booted_at())
    }

    /// Whether a cgroup is, or lies in, that of a container from the pod's spec.
    pub fn has_container_at(&self, cgroup: &str) -> bool {
        self.containers.iter().any(|container| cgroup.contains(&container.id))
    }

    pub fn container(&self, id: &str) -> Option<&ContainerRef> {
        self.containers.iter().find(|container| container.id == id)
    }
}

/// The pod whose own cgroup this is, with either driver.
pub fn pod_uid(cgroup: &str) -> Option<String> {
    let name = cgroup.rsplit('/').next()?;
    let uid = match name.strip_suffix(".slice") {
        Some(unit) => unit.rsplit_once("-pod")?.1.replace('_', "-"),
        None => name.strip_prefix("pod")?.to_owned(),
    };
    is_pod_uid(&uid).then_some(uid)
}

/// The container of a pod that a cgroup is, or lies in.
pub fn container_in_pod(cgroup: &str) -> Option<&str> {
    lineage(cgroup).find_map(|path| {
        let name = path.rsplit('/').next()?;
        let name = name.strip_suffix(".scope").unwrap_or(name);
        CONTAINER_PREFIXES
            .iter()
            .filter_map(|prefix| name.strip_prefix(prefix))
            .find(|id| is_container_id(id))
    })
}

/// Every name that a pod's cgroup can have on this node. A slice's name repeats the kubelet's
/// `--cgroup-root`, which `sibling`, a cgroup in any other pod, shows.
pub fn pod_cgroup_names(uid: &str, sibling: &str) -> Vec<String> {
    let root = sibling.split('/').find_map(|name| name.strip_suffix("kubepods.slice")).unwrap_or_default();
    let slices = QOS_LEVELS.map(|level| format!("{root}{level}-pod{}.slice", uid.replace('-', "_")));
    [format!("pod{uid}")].into_iter().chain(slices).collect()
}

/// systemd puts the slice `a-b.slice` at `/a.slice/a-b.slice`. Empty for any other name.
pub fn slice_path(name: &str) -> String {
    let Some(unit) = name.strip_suffix(".slice") else { return String::new() };
    let ends = unit.match_indices('-').map(|(end, _)| end).chain([unit.len()]);
    ends.map(|end| format!("/{}.slice", &unit[..end])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0b9c1f52-7d1e-4c3a-9e55-2f6a8d4b7c10";

    #[test]
    fn a_slices_name_gives_its_path() {
        let paths = ["kubepods-burstable-pod1_2.slice", "pod1-2"].map(slice_path);
        assert_eq!(paths, ["/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice", ""]);
    }

    #[test]
    fn each_name_of_a_pods_cgroup_leads_back_to_it_below_any_root() {
        let names =
            pod_cgroup_names(UID, "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/x");
        assert_eq!(names[2], "kubelet-kubepods-burstable-pod0b9c1f52_7d1e_4c3a_9e55_2f6a8d4b7c10.slice");
        for name in names.iter().chain(&pod_cgroup_names(UID, "/")) {
            assert_eq!(pod_uid(&format!("/kubepods/{name}")).as_deref(), Some(UID));
            assert_eq!(pod_uid(&format!("/kubepods/{name}/child")), None);
        }
        assert_eq!(pod_uid(&format!("/kubepods/pod{}", UID.replace('-', ""))), None);
    }

    #[test]
    fn a_container_is_known_under_each_runtimes_name_and_its_monitor_is_not() {
        let id = "ab".repeat(32);
        for name in [id.clone(), format!("cri-containerd-{id}.scope"), format!("crio-{id}.scope/container")] {
            assert_eq!(container_in_pod(&format!("/kubepods/pod{UID}/{name}")), Some(id.as_str()));
        }
        assert_eq!(container_in_pod(&format!("/kubepods/pod{UID}/crio-conmon-{id}.scope")), None);
    }

    #[test]
    fn only_a_run_of_this_boot_that_ended_unconfined_counts() {
        let after = |start, confined_since| {
            let mut pod = Pod { confined_since, ..Pod::default() };
            pod.update(&PodUpdate { runs: vec![(start, start)], ..PodUpdate::default() });
            pod.has_run_unconfined()
        };
        let (now, long_ago) = (Timestamp::now(), Timestamp::UNIX_EPOCH);
        assert_eq!(
            [after(now, None), after(long_ago, None), after(now, Some(long_ago))],
            [true, false, false]
        );
    }

    #[test]
    fn a_container_that_keeps_crashing_leaves_its_last_two_runs() {
        let mut pod = Pod::default();
        for (id, name) in [("1", "side"), ("2", "main"), ("3", "main"), ("4", "main"), ("4", "main")] {
            pod.update(&PodUpdate {
                containers: vec![PodUpdate::container(id, name, "")],
                ..PodUpdate::default()
            });
        }
        assert_eq!(Vec::from_iter(pod.containers.iter().map(|container| &container.id)), ["1", "3", "4"]);
    }
}
