//! The metadata that events need about a sandbox and the containers in it.

use std::collections::BTreeMap;

use agent_api::{
    ContainerRef,
    why::{Question, Refusal},
};

use super::{
    Context,
    refusals::RecentRefusals,
    tool_calls::{OpenCall, ToolCalls},
};
use crate::workloads;
use agent_dataplane::Cgroup;

/// A sandbox's metadata. It is kept until the sandbox's end has been processed, which may be after its cgroup and its
/// policy are gone.
#[derive(Default)]
pub struct SandboxInfo {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// The digest of the last policy for which a lifecycle event was emitted.
    pub policy: String,
    /// In a pod, the container of each cgroup, by the low half of its id.
    pub containers: BTreeMap<u32, Option<String>>,
    pub tool_calls: ToolCalls,
    pub refusals: RecentRefusals,
}

impl SandboxInfo {
    /// The most cgroups to remember. Ids only grow and a removed cgroup soon has no more events, so the lowest id is
    /// evicted.
    const MAX_CGROUPS: usize = 256;

    pub fn add_cgroup(&mut self, id: u32, path: &str) {
        if self.containers.len() == Self::MAX_CGROUPS {
            self.containers.pop_first();
        }
        self.containers.insert(id, workloads::container_in_pod(path).map(str::to_owned));
    }

    pub fn answer(&mut self, question: &Question) -> Vec<Refusal> {
        match question {
            Question::Recent => return self.refusals.all(),
            Question::CallBegan { id, tool, command } => {
                self.tool_calls.begin(id, tool, command, self.refusals.added())
            }
            Question::CallEnded { id, has_failed } => {
                let of_call = |it: OpenCall| self.refusals.of_call(&it.call.id, it.since, *has_failed);
                return self.tool_calls.end(id).map(of_call).unwrap_or_default();
            }
            Question::TurnEnded => self.tool_calls.end_all(),
            Question::Ask { .. } | Question::StateOf(_) => {}
        }
        Vec::new()
    }

    pub fn container(&mut self, sandbox: u64, cgroup: u32, context: &impl Context) -> Option<ContainerRef> {
        context.workloads(|workloads| workloads.pod_at(&self.name).map(drop))?;
        if !self.containers.contains_key(&cgroup) {
            let inside = context.cgroups_in(&Cgroup { id: sandbox, path: self.name.clone() });
            let found = inside.into_iter().find(|found| found.id as u32 == cgroup);
            self.add_cgroup(cgroup, &found.map(|found| found.path).unwrap_or_default());
        }
        self.containers.get(&cgroup)?.as_deref().map(ContainerRef::unknown)
    }
}
