//! Puts back the hooks that were removed or have fallen silent. They get the maps that are there, so nothing is forgotten.

use agent_common::hook::Hook;

use super::{Enforcer, Error};
use crate::kernel::Loader;

impl Enforcer {
    /// Far cheaper than a proof.
    pub fn lost_hooks(&self) -> Vec<Hook> {
        let spare = self.proof.spare_fork_counter();
        Hook::ALL
            .iter()
            .copied()
            .filter(|&hook| hook != spare && !self.set.has(hook) && !self.set.kernel_lacks(hook))
            .collect()
    }

    /// Goes by the last proof. Returns whether it changed anything.
    pub fn repair(&mut self) -> Result<bool, Error> {
        let mut broken = self.lost_hooks();
        if broken.is_empty() {
            let silent = self.proof.silent_hooks();
            // Without this one the probe is in no sandbox, and the proof says nothing of the others.
            broken =
                if silent.contains(&Hook::CgroupMade) { vec![Hook::CgroupMade] } else { silent.to_vec() };
            if std::mem::replace(&mut self.replaced, broken.clone()) == broken {
                return Ok(false);
            }
        }
        if broken.is_empty() {
            return Ok(false);
        }
        let mut loader = Loader::again(&self.set, self.cgroups.root())?;
        for hook in broken {
            let fault = if self.set.has(hook) { "has fallen silent" } else { "was removed" };
            if hook == Hook::ForkKprobe && self.set.has(hook) {
                // Kprobes can be switched off for the whole machine.
                self.set.detach(hook)?;
                loader.attach(Hook::ForkTracepoint)?;
            } else {
                loader.attach(hook)?;
            }
            tracing::warn!(
                "the hook {} {fault}, and did not enforce; it is attached anew",
                hook.facts().program
            );
            self.repairs += 1;
        }
        drop(loader);
        // Cgroups and processes that came meanwhile may have gone unseen.
        self.apply(self.policies.clone()).map(|()| true)
    }
}
