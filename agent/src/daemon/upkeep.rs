//! What the daemon does by the clock: tidying, and proving the controls again.

use tracing::{error, info, warn};

use super::Daemon;
use crate::enforcer;

impl Daemon {
    pub(super) fn tidy(&mut self) {
        match self.supervisor.enforcer.ledgers() {
            Ok(ledgers) => self.board.count(ledgers),
            Err(error) => warn!("{error}"),
        }
        // One that cannot be put back is tried again only at each proof.
        if self.complaint.borrow().is_none() && !self.supervisor.enforcer.lost_hooks().is_empty() {
            self.prove();
        }
        if !self.options.no_watch && self.sources.have_changed(&self.options) {
            info!("the policy files have changed");
            drop(self.reload());
        }
        if let Some(policies) = self.sources.follow_homes(&self.options)
            && let Err(error) = policies.and_then(|policies| self.apply(policies))
        {
            warn!("the policies do not follow a change to the home directories: {error:#}");
        }
        self.containers.note_births(std::mem::take(&mut self.supervisor.born_containers));
        self.containers.tidy(&mut self.supervisor.enforcer);
        self.cluster.iter_mut().for_each(|cluster| cluster.tidy(&mut self.supervisor.enforcer));
        if let Err(error) = self.supervisor.enforcer.refresh_node_addresses() {
            warn!("{error}");
        }
        for cgroup in self.runs.ended(self.supervisor.enforcer.cgroups()) {
            if let Err(error) = self.finish_run(&cgroup) {
                warn!("{error:#}");
            }
        }
    }

    fn prove_once(&mut self) {
        let proof = self.supervisor.enforcer.prove_again();
        let complaint = (!proof.is_complete()).then(|| proof.complaint());
        match (&complaint, self.complaint.send_replace(complaint.clone())) {
            (Some(complaint), _) => error!("NOT enforcing: {complaint}"),
            (None, Some(_)) => info!("every control is proven again"),
            (None, None) => {}
        }
    }

    pub(super) fn prove(&mut self) {
        self.prove_once();
        match self.supervisor.enforcer.repair() {
            Ok(true) => self.prove_once(),
            Ok(false) => {}
            Err(error) => error!("cannot put a hook back: {error}"),
        }
        if self.cluster.as_ref().is_some_and(|cluster| cluster.failure.is_some()) {
            self.apply_cluster();
        }
        self.outlets.publish(self.supervisor.review());
        let enforcer = &mut self.supervisor.enforcer;
        if let Err(error) =
            enforcer.set_runtimes(&self.options.runtime).and_then(|()| enforcer.guard_gvisors())
        {
            warn!("{error}");
        }
        enforcer::remove_abandoned(self.supervisor.enforcer.cgroups());
        agent_sys::return_free_memory();
    }
}
