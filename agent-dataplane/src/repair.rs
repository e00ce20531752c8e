//! Reattaches the hooks that were removed or no longer fire. They reuse the existing maps, so no state is lost.

use std::sync::Mutex;

use agent_common::hook::Hook;

use crate::{Backend, Cgroups, ProgramSet, Result, SelfTest, loader::Loader};

pub struct Repairs {
    /// The hook that counts forks: the kprobe or the tracepoint.
    fork_counter: Mutex<Hook>,
    /// The failing hooks that were last replaced, so that a repair that does not help is not retried after each
    /// self-test.
    replaced: Mutex<Vec<Hook>>,
}

impl Repairs {
    pub fn new(set: &ProgramSet) -> Self {
        Self { fork_counter: set.fork_counter().into(), replaced: Mutex::default() }
    }

    pub fn lost_hooks(&self, set: &ProgramSet) -> Vec<Hook> {
        let needed = Hook::needed_with(*agent_sys::lock(&self.fork_counter), set.is_with_exec());
        needed.filter(|&hook| !set.has(hook) && !set.kernel_lacks(hook)).collect()
    }

    /// Forgets the replaced hooks that have passed this self-test, so that they may be replaced again.
    pub fn forget_passed(&self, self_test: &SelfTest) {
        agent_sys::lock(&self.replaced).retain(|&hook| !self_test.has_passed(hook));
    }

    pub fn repair(
        &self,
        set: &ProgramSet,
        backend: Backend,
        cgroups: &Cgroups,
        last: &SelfTest,
    ) -> Result<u64> {
        let mut broken = self.lost_hooks(set);
        if broken.is_empty() {
            let silent = last.silent_hooks();
            // Without this hook the probe is in no sandbox, so the self-test says nothing about the other hooks.
            broken = if silent.contains(&Hook::CgroupCreated) {
                vec![Hook::CgroupCreated]
            } else {
                silent.to_vec()
            };
            let earlier = std::mem::replace(&mut *agent_sys::lock(&self.replaced), broken.clone());
            if broken.is_empty() || broken == earlier {
                return Ok(0);
            }
        }
        let mut loader = Loader::for_existing_set(set, backend, cgroups.root())?;
        for &hook in &broken {
            let fault = if set.has(hook) { "stopped firing" } else { "was removed" };
            if hook == Hook::ForkKprobe && set.has(hook) {
                // Kprobes can be switched off for the whole machine.
                set.detach(hook)?;
                *agent_sys::lock(&self.fork_counter) = Hook::ForkTracepoint;
                loader.attach(Hook::ForkTracepoint)?;
            } else {
                loader.attach(hook)?;
            }
            tracing::warn!(
                "the hook {} {fault}, and did not enforce; it has been reattached",
                hook.facts().program
            );
        }
        Ok(broken.len() as u64)
    }
}
