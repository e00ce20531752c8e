//! Puts back the hooks whose pins were removed. They get the maps that are there, so nothing is forgotten.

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

    pub fn repair(&mut self) -> Result<(), Error> {
        let lost = self.lost_hooks();
        if lost.is_empty() {
            return Ok(());
        }
        let mut loader = Loader::again(&self.set, self.cgroups.root())?;
        for hook in lost {
            loader.attach(hook)?;
            tracing::warn!("the hook {} was removed, and did not enforce until now", hook.facts().program);
            self.repairs += 1;
        }
        drop(loader);
        // Cgroups and processes that came meanwhile may have gone unseen.
        self.apply(self.policies.clone())
    }
}
