//! The sandboxes of `paddock run`, whose cgroups the reconciler creates and removes itself.

use std::{collections::BTreeSet, sync::Arc};

use agent_api::NAME_LABEL;
use agent_common::limits;
use agent_dataplane::Key;
use agent_policy::{Compiled, Policy, ResolvConf};

use super::{Error, Result, Worker, plan};
use crate::workloads::Run;

impl Worker {
    pub fn start_run(&mut self, cgroup: &str, policy: Policy) -> Result<u64> {
        let reconciler = Arc::clone(&self.reconciler);
        reconciler.readiness().map_err(Error::NotReady)?;
        if let Some(name) = policy.labels.get(NAME_LABEL) {
            self.maintain_runs();
            let has_it = |run: &Run| run.policy.policy.labels.get(NAME_LABEL) == Some(name);
            if reconciler.state().workloads.runs.values().any(has_it) {
                return Err(Error::NameInUse(name.clone()));
            }
        }
        self.refresh_resolvers();
        let policy = Arc::new(Compiled::new(policy)?);
        if BTreeSet::from_iter(reconciler.state().in_force().chain([&policy]).map(|it| it.key())).len()
            > limits::POLICIES
        {
            return Err(Error::TooManyPolicies);
        }
        self.refresh_host_config()?;
        self.config.records.iter().for_each(|records| records.write_run(cgroup, &policy.policy));
        let run = Run { policy: Arc::clone(&policy), is_abandoned: false };
        reconciler.annotate(|workloads| workloads.runs.insert_mut(cgroup.to_owned(), run));

        let mut start = || {
            self.load_policy(&policy)?;
            let enrolment = plan::of_cgroup(&reconciler.state(), cgroup);
            reconciler.write_now(
                &mut reconciler.pending.lock(),
                Key::Selector(cgroup.to_owned()),
                Some(enrolment),
            )?;
            let id = reconciler.dataplane.cgroups().create(cgroup)?.id;
            reconciler.admit(None, Some(cgroup)).map(|()| id)
        };
        start().inspect_err(|_| {
            if self.end_run(cgroup).is_err() {
                reconciler
                    .annotate(|workloads| workloads.runs.get_mut(cgroup).map(|run| run.is_abandoned = true));
            }
        })
    }

    pub(super) fn end_run(&mut self, cgroup: &str) -> Result<()> {
        let (reconciler, dataplane) = (&self.reconciler, &self.reconciler.dataplane);
        let Some(Run { policy, .. }) = reconciler.state().workloads.runs.get(cgroup).cloned() else {
            return Ok(());
        };
        dataplane.cgroups().remove(cgroup)?;
        reconciler.write_now(&mut reconciler.pending.lock(), Key::Selector(cgroup.to_owned()), None)?;
        reconciler.annotate(|workloads| {
            workloads.runs.remove_mut(cgroup);
            workloads.past_runs.insert_mut(policy.policy.name.clone(), Arc::clone(&policy));
            if let Some(first) = workloads
                .past_runs
                .keys()
                .next()
                .filter(|_| workloads.past_runs.size() > limits::POLICIES)
                .cloned()
            {
                workloads.past_runs.remove_mut(&first);
            }
        });
        self.config.records.iter().for_each(|records| records.remove_run(cgroup));
        let state = reconciler.state();
        if !state.is_switching && !state.in_force().any(|other| other.key() == policy.key()) {
            dataplane.unload_policy(&policy).inspect_err(|_| self.has_stray_rules = true)?;
        }
        Ok(())
    }

    /// Ends the abandoned runs in which no process is left, and keeps the others' resolvers up to date.
    pub(super) fn maintain_runs(&mut self) {
        for (cgroup, run) in &self.reconciler.state().workloads.runs {
            if run.is_abandoned
                && !self.reconciler.dataplane.cgroups().is_populated(cgroup)
                && let Err(error) = self.end_run(cgroup)
            {
                tracing::warn!("{error}");
            }
        }
        self.refresh_resolvers();
    }

    pub(super) fn refresh_resolvers(&mut self) {
        let (now, state) = (ResolvConf::of_host(), self.reconciler.state());
        if now == self.resolv_conf {
            return;
        }
        let (mut runs, mut has_changed) = (state.workloads.runs.clone(), false);
        for (cgroup, run) in &state.workloads.runs {
            match Compiled::new(run.policy.policy.clone()) {
                Ok(policy) if policy.key() == run.policy.key() => {}
                Ok(policy) => {
                    runs.insert_mut(cgroup.clone(), Run { policy: Arc::new(policy), ..run.clone() });
                    has_changed = true;
                }
                Err(error) => tracing::warn!("{cgroup} keeps its previous DNS resolvers: {error}"),
            }
        }
        match if has_changed { self.switch(state.policies, runs) } else { Ok(()) } {
            Ok(()) => self.resolv_conf = now,
            Err(error) => tracing::warn!(
                "the sandboxes of `paddock run` keep their previous DNS resolvers for now: {error}"
            ),
        }
    }
}
