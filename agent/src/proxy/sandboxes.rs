//! Finds a sandbox that may use the proxy by its id, which is all that the kernel tells of it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use agent_sys::lock;

use crate::reconciler::{Reconciler, Sandbox};

pub struct Sandboxes {
    pub reconciler: Arc<Reconciler>,
    /// The sandboxes' cgroups, by id. A cgroup cannot be renamed, and its id is not used again.
    paths: Mutex<HashMap<u64, String>>,
    /// Held during a refresh, so that an older reading never replaces a newer one.
    refreshing: Mutex<()>,
}

impl Sandboxes {
    pub fn new(reconciler: Arc<Reconciler>) -> Self {
        Self { reconciler, paths: Mutex::default(), refreshing: Mutex::default() }
    }

    pub fn is_known(&self, id: u64) -> bool {
        lock(&self.paths).contains_key(&id)
    }

    /// Reads every sandbox from the kernel, and returns their ids. It blocks.
    pub fn refresh(&self) -> Vec<u64> {
        let _turn = lock(&self.refreshing);
        let bindings = or_log(self.reconciler.dataplane.bindings());
        let paths = &mut *lock(&self.paths);
        if let Some(bindings) = bindings {
            *paths = bindings.into_iter().map(|binding| (binding.sandbox.id, binding.sandbox.path)).collect();
        }
        paths.keys().copied().collect()
    }

    /// The sandbox, if it is known, still exists, and has a policy that needs the proxy.
    pub fn get(&self, id: u64) -> Option<Sandbox> {
        let path = lock(&self.paths).get(&id)?.clone();
        let sandbox = or_log(self.reconciler.sandbox_at(&path))??;
        (sandbox.cgroup.id == id && sandbox.policy.policy.needs_proxy()).then_some(sandbox)
    }
}

/// Logs an error and discards it. A sandbox that cannot be identified gets nothing.
pub fn or_log<T>(outcome: Result<T, impl std::fmt::Display>) -> Option<T> {
    outcome.inspect_err(|error| tracing::error!("{error}")).ok()
}
